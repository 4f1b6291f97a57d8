//! Carrying out one call, at most once.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::claim::{self, Claim};
use super::gate::{self, Asked};
use super::tools::Tools;
use super::view::new_run_id;
use crate::base::error::Error;
use crate::base::manifest::Limit;
use crate::base::time;
use crate::base::types::{SideEffect, ToolStatus, Verdict, WaitKind};
use crate::services::capability::RunContext;
use crate::services::tool::{Kind, Tool};
use crate::storage::journal::Halt;
use crate::storage::record::{
    Amendment, ChildStopped, Delegated, Doubt, Facts, Record, Response, Ruling, Start, Stop,
    ToolCall, ToolResult, Wait, Withheld,
};

pub enum Settled {
    Done(ToolResult),
    Waits(Vec<Wait>),
    /// Its child's model is down.
    Stops(Stop),
}

/// What starts a call's child run, or goes on with it.
#[async_trait::async_trait]
pub trait Delegator: Sync {
    async fn see_through(&self, call: &RuledCall<'_>, child: Child) -> Result<Settled, Halt>;
}

/// A child, as far as its parent has recorded it.
pub struct Child {
    pub delegated: Delegated,
    pub last_stop: Option<ChildStopped>,
    pub amendment: Amendment,
}

pub struct RuledCall<'a> {
    pub run: &'a Arc<RunContext>,
    pub start: &'a Start,
    /// A replay has neither of these.
    pub tools: Option<&'a Tools>,
    pub delegator: Option<&'a dyn Delegator>,
    pub number: u32,
    pub call: &'a ToolCall,
    pub ruling: Ruling,
}

enum Next<'t> {
    Run(Box<Ready<'t>>),
    GoOnWith(Box<Child>),
}

/// A call that only its claim can still keep from running.
struct Ready<'t> {
    tool: &'t Tool,
    claim: Claim,
    amendment: Amendment,
}

impl<'t> RuledCall<'t> {
    pub async fn carry_out(&self) -> Result<Settled, Halt> {
        let Ready { tool, claim, amendment } = match self.settle_without_running()? {
            Break(settled) => return Ok(settled),
            Continue(Next::GoOnWith(child)) => return self.delegate(*child).await,
            Continue(Next::Run(ready)) => *ready,
        };
        let (journal, name) = (&self.run.journal, &self.call.tool);
        let (writes, is_counted) = (gate::writes(tool, &claim.ruling), claim.in_ledger.is_some());
        let (bound, edited) = (claim.ruling.bound.clone(), amendment.apply(&self.call.arguments));
        journal.budget.check_room()?;
        journal.budget.charge(Duration::ZERO)?;
        let writing = if is_counted { Some(journal.writing.lock().await) } else { None };
        match claim.start(journal, self.number).await? {
            Some(ruling) if ruling.holds() => return Ok(Settled::Waits(vec![ruling.wait()])),
            Some(ruling) => return self.refuse(&ruling),
            None if tool.reaches_outside => journal.commit().await?,
            None => {}
        }

        let (started, stand_in) = (Instant::now(), self.tools.and_then(|it| it.stand_in.as_ref()));
        // A gateway's caller keeps its own conversation.
        let handoff = tool.kind == Kind::Agent { handoff: true } && self.start.call.is_none();
        if matches!(tool.kind, Kind::Agent { .. })
            && !stand_in.is_some_and(|it| it.has_a_result_for(name))
        {
            drop(writing);
            let delegated = Delegated {
                call_id: self.call.id.clone(),
                tool: name.clone(),
                child_run_id: new_run_id(),
                handoff,
            };
            journal.note(self.number, None, delegated.clone());
            return self.delegate(Child { delegated, last_stop: None, amendment }).await;
        }
        journal.reporter.waiting_for(&format!("running {name}"));
        let arguments = tool.schema.with_whole_numbers(bound.apply(&edited));
        // The process may have stood still since its last commit.
        journal.check_lease()?;
        let outcome = match stand_in {
            Some(stand_in) => stand_in.call(tool, &arguments, self.run, self.number).await?,
            None => tool.runner.call(name, &arguments, self.run, self.number).await?,
        };
        // A write's start is stored by now, and only its result can say that it did not happen.
        if let (true, Err(why)) = (outcome.host_had_no_room && !is_counted, &outcome.result) {
            return Err(Error::Host(why.clone()).into());
        }
        if let Some(why) = outcome.uncertain.filter(|_| writes) {
            return Ok(Settled::Waits(vec![self.doubt(why, outcome.limit).wait()]));
        }
        let attachments = self.run.keep_attachments(self.number, outcome.attachments);
        let result = match outcome.result {
            Ok(content) => self.result(
                ToolStatus::Ok,
                attachments.iter().fold(content, |text, it| it.as_attached(&text)),
            ),
            Err(content) => self.result(ToolStatus::Error, content),
        };
        let (limit, stand_in, untrusted) =
            (outcome.limit, outcome.stand_in, tool.untrusted || !attachments.is_empty());
        let note = amendment.note(&self.call.arguments);
        let result = ToolResult {
            note,
            attachments,
            plain: outcome.plain,
            acted: outcome.acted,
            stand_in,
            untrusted,
            limit,
            answers: handoff && result.status == ToolStatus::Ok,
            ..result
        };
        let result = journal.record(self.number, Some(started.elapsed()), result);
        if is_counted || tool.reaches_outside {
            journal.commit().await?;
        }
        Ok(Settled::Done(result?))
    }

    async fn delegate(&self, child: Child) -> Result<Settled, Halt> {
        let missing = || Error::Host("a replay can't start a run".to_owned());
        self.delegator.ok_or_else(missing)?.see_through(self, child).await
    }

    /// Whether it is a read that nothing can hold, and that so may go on beside others.
    pub fn is_a_plain_read(&self) -> bool {
        let Some(tools) = self.tools.filter(|_| self.ruling.verdict == Some(Verdict::Allow)) else {
            return false;
        };
        tools.review(Asked::of(self.run, self.call), &self.ruling, None).is_ok_and(
            |(tool, claim)| {
                tool.stands_alone()
                    && tools.policy.class_of(tool) == SideEffect::Read
                    && claim.in_ledger.is_none()
                    && claim.ruling.verdict == Some(Verdict::Allow)
            },
        )
    }

    /// By what is recorded, by its ruling or by a person.
    fn settle_without_running(&self) -> Result<ControlFlow<Settled, Next<'t>>, Halt> {
        let (journal, id) = (&self.run.journal, &self.call.id);
        let (mut has_begun, mut has_asked_the_model, mut doubt, mut again) =
            (false, false, None, None);
        let (mut delegated, mut last_stop) = (None, None);
        for record in journal.recorded_call(self.number)? {
            match record {
                Record::ToolResult(result) => return Ok(Break(Settled::Done(result))),
                Record::ToolStarted(_) | Record::MemoryWrite(_) => has_begun = true,
                Record::ToolInDoubt(recorded) => doubt = Some(recorded),
                Record::ModelCall(_) => has_asked_the_model = true,
                Record::Ruling(ruling) => again = Some(ruling),
                Record::Delegated(it) => delegated = Some(it),
                Record::ChildStopped(it) => last_stop = Some(it),
                _ => {}
            }
        }
        // Nothing else may be recorded after this, and a replay ends here.
        journal.recorded::<ToolResult>(&Facts::Call { call_id: id })?;
        let (tools, ruling) = (Tools::present(self.tools)?, again.as_ref().unwrap_or(&self.ruling));
        let response = journal.response(WaitKind::Approval, id);
        let approval = response.as_ref().and_then(Response::approved);
        if let Some(delegated) = delegated {
            let amendment = approval.cloned().unwrap_or_default();
            return Ok(Continue(Next::GoOnWith(Child { delegated, last_stop, amendment }.into())));
        }

        // A call that was cut short is made again only if it could change nothing.
        let settled = if has_begun {
            self.settle_doubt(doubt, approval)
        } else if has_asked_the_model {
            let why =
                "the host stopped while it was running, and its model calls are not made twice";
            self.finish(self.result(ToolStatus::Error, why.to_owned()))
        } else if ruling.verdict.is_none() {
            self.finish(self.result(ToolStatus::Error, ruling.why.clone()))
        } else if ruling.verdict == Some(Verdict::Deny) {
            self.refuse(ruling)
        } else if let (Some(Response::Approval { expired: true, .. }), Some(at)) =
            (&response, ruling.expires_at())
        {
            self.deny(claim::expired(ruling.clone(), at))
        } else if let Some((status, content)) = response.as_ref().and_then(Response::for_agent) {
            self.finish(ToolResult { denied_by_person: true, ..self.result(status, content) })
        } else if let Some(at) = ruling.expired(time::now()) {
            self.deny(claim::expired(ruling.clone(), at))
        } else if ruling.holds() && approval.is_none() {
            Ok(Settled::Waits(vec![ruling.wait()]))
        } else {
            match tools.review(Asked::of(self.run, self.call), ruling, approval) {
                Ok((tool, claim)) => {
                    let amendment = approval.cloned().unwrap_or_default();
                    return Ok(Continue(Next::Run(Ready { tool, claim, amendment }.into())));
                }
                Err(obstacle) => self.deny(ruling.clone().denied(obstacle.into_why(), None)),
            }
        };
        settled.map(Break)
    }

    fn settle_doubt(
        &self,
        doubt: Option<Doubt>,
        approval: Option<&Amendment>,
    ) -> Result<Settled, Halt> {
        let doubt = doubt.unwrap_or_else(|| {
            self.doubt("the host stopped while it was running".to_owned(), None)
        });
        let said = self.run.journal.response(WaitKind::InDoubt, &self.call.id);
        let Some((status, content)) = said.and_then(|it| it.for_agent()) else {
            return Ok(Settled::Waits(vec![doubt.wait()]));
        };
        let note = approval.and_then(|it| it.note(&self.call.arguments));
        self.finish(ToolResult { note, limit: doubt.limit, ..self.result(status, content) })
    }

    /// Records a new ruling, which denies the call.
    fn deny(&self, ruling: Ruling) -> Result<Settled, Halt> {
        self.refuse(&self.run.journal.record(self.number, None, ruling)?)
    }

    fn refuse(&self, ruling: &Ruling) -> Result<Settled, Halt> {
        let refusal = self.result(ToolStatus::Refused, claim::refusal(ruling));
        // A gateway gives its caller the result of the call that this one repeats.
        let passes_on =
            self.run.identity.is_call && matches!(ruling.withheld, Some(Withheld::Repeat { .. }));
        let tool = self.tools.and_then(|it| it.toolbox.get(&self.call.tool));
        let untrusted = passes_on && tool.is_some_and(|it| it.untrusted);
        self.finish(ToolResult { withheld: ruling.withheld.clone(), untrusted, ..refusal })
    }

    fn finish(&self, result: ToolResult) -> Result<Settled, Halt> {
        Ok(Settled::Done(self.run.journal.record(self.number, None, result)?))
    }

    /// Only a person can say what became of a write that was cut short.
    fn doubt(&self, why: String, limit: Option<Limit>) -> Doubt {
        let doubt =
            Doubt { call_id: self.call.id.clone(), tool: self.call.tool.clone(), why, limit };
        self.run.journal.note(self.number, None, doubt.clone());
        doubt
    }

    fn result(&self, status: ToolStatus, content: String) -> ToolResult {
        ToolResult::of(self.call, status, content)
    }
}
