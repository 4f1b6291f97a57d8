//! Seeing a child run through, as one call of its parent's.
//!
//! Only the parent drives a child. What the child waits for, the parent waits for too. A person's word is stored in
//! the parent, under the parent's lease, and is passed down from there. So after any crash it is enough to resume the root.

use std::time::{Duration, Instant};

use super::call::{Child, Delegator, RuledCall, Settled};
use super::continuation::Continuation;
use super::ending::Stopped;
use super::environment::Environment;
use super::view::{Recording, Waiting};
use crate::base::error::{Error, Result};
use crate::base::manifest::Limit;
use crate::base::run_error::RunError;
use crate::base::types::{StopReason, ToolStatus};
use crate::storage::journal::Halt;
use crate::storage::record::{
    ChildStopped, ChildsWait, Decision, Delegated, Record, Row, Stop, ToolResult, Usage, Wait,
    WaitEnded, split_call_id,
};
use crate::storage::store::{Counts, LedgerEntry, StoredRun};

#[async_trait::async_trait]
impl Delegator for Environment {
    async fn see_through(&self, call: &RuledCall<'_>, child: Child) -> Result<Settled, Halt> {
        let (journal, started) = (&call.run.journal, Instant::now());
        journal.commit().await?;
        let said = journal.said_to_child(&call.call.id);
        let has_had_a_word = said.is_some();
        if self
            .store
            .summary(&child.delegated.child_run_id)
            .await
            .is_ok_and(|it| it.stop_reason.is_none())
        {
            // This process may have just dropped its lease.
            self.store.pay_what_is_owed().await;
        }
        let driven = match self.store.run(&child.delegated.child_run_id).await {
            Err(Error::NotFound(_)) => Box::pin(self.begin_child(call, &child)).await,
            stored => Box::pin(self.go_on_with_child(call, &child, &stored?, said)).await,
        };
        driven.map_err(|cause| {
            Error::Host(format!(
                "the agent `{}` can't go on: {}",
                call.call.tool,
                Error::from(cause)
            ))
        })?;

        let stored = self.store.run(&child.delegated.child_run_id).await?;
        let (run, known) = (
            Recording::unsealed(&stored, &self.redactor)?,
            child.last_stop.as_ref().map_or(0, |it| it.records),
        );
        let stop = run.last_stop().map(Row::read::<Stop>).transpose()?;
        let stop = stop
            .unwrap_or_else(|| Stop::new(StopReason::Interrupted, "its stop could not be stored"));
        if stored.summary.records != known || has_had_a_word {
            journal.note(
                call.number,
                None,
                how_it_stands(&child.delegated, (&run, &stored.counts), &stop, known),
            );
        }
        let why = format!(
            "the agent `{}` stopped with {}: {}",
            call.call.tool,
            stop.reason,
            stop.why.as_deref().unwrap_or_default()
        );
        let result = match stop.reason {
            StopReason::Interrupted => return Err(Error::Host(why).into()),
            _ if run.outage().is_some() => {
                return Ok(Settled::Stops(Stop::new(StopReason::AgentFailure, why)));
            }
            StopReason::Blocked => {
                let waits = run.waiting(stop.waiting).into_iter();
                return Ok(Settled::Waits(
                    waits.map(|it| for_the_parent(&child.delegated, it)).collect(),
                ));
            }
            _ => self.result_of(call, &child, (&run, &stop), why),
        };
        let result = journal.record(call.number, Some(started.elapsed()), result)?;
        journal.commit().await?;
        Ok(Settled::Done(result))
    }
}

impl Environment {
    async fn begin_child(
        &self,
        call: &RuledCall<'_>,
        Child { delegated, amendment, .. }: &Child,
    ) -> Result<(), RunError> {
        let (own, agent, start) =
            self.team.hire(self, (&call.run.journal.run_id, call.start), delegated).await?;
        let arguments = amendment.apply(&call.call.arguments);
        let mut start = start.under(
            (call.run, call.start),
            delegated,
            arguments["goal"].as_str().unwrap_or_default(),
        )?;
        let mut own =
            own.driven_by(call.run, delegated)?.with_credentials(self.credentials.clone())?;
        if delegated.handoff && agent.sees_attachments() {
            own = own.with_attachments_of(call.run)?;
        } else {
            start.attachments.clear();
        }
        let stopped = own.begin(&delegated.child_run_id, start, Some(&agent)).await?;
        self.report_child(&stopped, call);
        Ok(())
    }

    /// Does nothing to one that has ended, or that still waits.
    async fn go_on_with_child(
        &self,
        call: &RuledCall<'_>,
        child: &Child,
        stored: &StoredRun,
        said: Option<WaitEnded>,
    ) -> Result<(), RunError> {
        let (run, mut relay) =
            (Recording::unsealed(stored, &self.redactor)?, Continuation::resume().by("its parent"));
        (relay.is_relayed, relay.credentials) = (true, self.credentials.clone());
        // A child that has gone on since has had it, though the parent did not live to record that.
        let said = said.filter(|_| {
            child.last_stop.as_ref().is_some_and(|it| it.records == stored.summary.records)
        });
        let Some(record) = said.map_or_else(|| relay.to_record(&run), |it| Ok(Some(it.into())))?
        else {
            return Ok(());
        };
        let (own, agent) = self.team.recall(self, &child.delegated, stored, &*run.start()?).await?;
        match own
            .driven_by(call.run, &child.delegated)?
            .proceed(stored, run, Some(&agent), (record, relay))
            .await
        {
            // Since it was approved. It goes on waiting, as a run's own call would.
            Err(
                RunError::NowDenied { .. }
                | RunError::ToolChanged { .. }
                | RunError::BadEdit { .. },
            ) => Ok(()),
            stopped => stopped.map(|it| self.report_child(&it, call)),
        }
    }

    fn report_child(&self, stopped: &Stopped, call: &RuledCall) {
        if call.start.eval_case.is_none() {
            self.team.report(stopped, self);
        }
    }

    fn result_of(
        &self,
        call: &RuledCall,
        child: &Child,
        (run, stop): (&Recording, &Stop),
        why: String,
    ) -> ToolResult {
        let (budget, name) = (&call.run.journal.budget, &call.call.tool);
        let failed = |status, why| ToolResult {
            plain: Some(format!("The agent stopped with {}.", stop.reason)),
            ..ToolResult::of(call.call, status, why)
        };
        let result = match (stop.reason, run.last_decision()) {
            (StopReason::Success, Some(Decision::Answer { answer })) if stop.handed_back => {
                ToolResult::of(
                    call.call,
                    ToolStatus::Ok,
                    format!("The agent `{name}` has handed the conversation back: {answer}"),
                )
            }
            (StopReason::Success, Some(Decision::Answer { answer })) => {
                match budget.check(Limit::ResultBytes, answer.len()) {
                    Ok(()) => ToolResult {
                        answers: child.delegated.handoff,
                        ..ToolResult::of(call.call, ToolStatus::Ok, answer)
                    },
                    Err(breach) => {
                        failed(ToolStatus::Error, format!("the answer of `{name}` {breach}"))
                    }
                }
            }
            // A denial ends the parent too, or it could try again and again through its delegates.
            (StopReason::Refused, _) => failed(ToolStatus::Refused, why),
            _ => failed(ToolStatus::Error, why),
        };
        let is_out_of_tokens = |limit: &Limit| {
            *limit == Limit::Tokens && budget.check(*limit, budget.used().tokens.total()).is_err()
        };
        ToolResult {
            limit: stop.limit.filter(is_out_of_tokens),
            child_run_id: Some(run.id.clone()),
            untrusted: self.tools.toolbox.get(name).is_none_or(|it| it.untrusted),
            note: child.amendment.note(&call.call.arguments),
            ..result
        }
    }

    /// Turns down what could not be acted on, here or in the child that it is for. Returns what to store with it.
    pub(crate) async fn check_said(
        &self,
        run: &Recording,
        said: &mut Record,
        continuation: &Continuation,
    ) -> Result<Option<LedgerEntry>, RunError> {
        if let Record::WaitEnded(ended) = said
            && let Some((own, below)) = split_call_id(&ended.call_id)
        {
            let delegated = run.each::<Delegated>().find(|it| it.call_id == own);
            if let Some(delegated) = delegated.filter(|_| !continuation.is_relayed) {
                let (stored, continuation) =
                    (self.store.run(&delegated.child_run_id).await?, continuation.for_child(below));
                let child = Recording::unsealed(&stored, &self.redactor)?;
                let (own, _) =
                    self.team.recall(self, &delegated, &stored, &*child.start()?).await?;
                if let Some(mut record) = continuation.to_record(&child)? {
                    Box::pin(own.check_said(&child, &mut record, &continuation)).await?;
                    // It now has the edits, and any change of the tool that was accepted.
                    if let Record::WaitEnded(checked) = record {
                        ended.response = checked.response;
                    }
                }
            }
            return Ok(None);
        }
        self.tools.check_approval(&self.store, run, said, continuation.accepts_changes).await
    }
}

/// `known` is how many of the child's records the parent has counted.
fn how_it_stands(
    child: &Delegated,
    (run, counts): (&Recording, &Counts),
    stop: &Stop,
    known: u32,
) -> ChildStopped {
    let mut usage = Usage::default();
    run.lines.iter().filter(|it| it.seq >= known).for_each(|it| usage.add(it.usage()));
    let millis = |took: Duration| took.as_millis().try_into().unwrap_or(u64::MAX);
    let Delegated { call_id, tool, child_run_id, .. } = child.clone();
    ChildStopped {
        call_id,
        tool,
        child_run_id,
        stop_reason: stop.reason,
        records: run.lines.last().map_or(0, |it| it.seq + 1),
        usage,
        untrusted: counts.untrusted,
        unvetted: counts.unvetted,
        outage_ms: run.outage().map(|it| millis(it.took)),
        citations: stop.citations.clone(),
    }
}

fn for_the_parent(child: &Delegated, waiting: Waiting) -> Wait {
    let Waiting {
        call_id,
        kind,
        tool,
        arguments,
        question,
        why,
        expires_at,
        totals,
        editable,
        hold,
        child_run_id,
    } = waiting;
    let child_run_id = child_run_id.unwrap_or_else(|| child.child_run_id.clone());
    let shown = ChildsWait { child_run_id, tool, arguments, question, totals, editable, hold };
    Wait {
        call_id: format!("{}.{call_id}", child.call_id),
        kind,
        why,
        expires_at,
        child: Some(shown.into()),
    }
}
