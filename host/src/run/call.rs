//! Carrying out one call, at most once.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::claim::{self, Claim};
use super::gate::{self, Asked};
use super::tools::Tools;
use crate::base::error::Error;
use crate::base::manifest::Limit;
use crate::base::time;
use crate::base::types::{ToolStatus, Verdict, WaitKind};
use crate::services::capability::RunContext;
use crate::services::tool::Tool;
use crate::storage::journal::Halt;
use crate::storage::record::{
    Amendment, Doubt, Facts, Record, Response, Ruling, ToolCall, ToolResult, Wait, Withheld,
};

pub enum Settled {
    Done(ToolResult),
    Waits(Wait),
}

pub struct RuledCall<'a> {
    pub run: &'a Arc<RunContext>,
    /// A replay has none.
    pub tools: Option<&'a Tools>,
    pub number: u32,
    pub call: &'a ToolCall,
    pub ruling: Ruling,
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
            Continue(ready) => ready,
        };
        let (journal, name) = (&self.run.journal, &self.call.tool);
        let (writes, is_counted) = (gate::writes(tool, &claim.ruling), claim.in_ledger.is_some());
        let (bound, edited) = (claim.ruling.bound.clone(), amendment.apply(&self.call.arguments));
        journal.budget.check_room()?;
        journal.budget.charge(Duration::ZERO)?;
        let _writing = if is_counted { Some(journal.writing.lock().await) } else { None };
        match claim.start(journal, self.number).await? {
            Some(ruling) if ruling.holds() => return Ok(Settled::Waits(ruling.wait())),
            Some(ruling) => return self.refuse(&ruling),
            None if tool.reaches_outside => journal.commit().await?,
            None => {}
        }

        journal.reporter.waiting_for(&format!("running {name}"));
        let (started, runner) = (Instant::now(), self.tools.and_then(|it| it.stand_in.as_ref()));
        let arguments = tool.schema.with_whole_numbers(bound.apply(&edited));
        // The process may have stood still since its last commit.
        journal.check_lease()?;
        let outcome =
            runner.unwrap_or(&tool.runner).call(name, &arguments, self.run, self.number).await?;
        // A write's start is stored by now, and only its result can say that it did not happen.
        if let (true, Err(why)) = (outcome.host_had_no_room && !is_counted, &outcome.result) {
            return Err(Error::Host(why.clone()).into());
        }
        if let Some(why) = outcome.uncertain.filter(|_| writes) {
            return Ok(Settled::Waits(self.doubt(why, outcome.limit).wait()));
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
            ..result
        };
        let result = journal.record(self.number, Some(started.elapsed()), result);
        if is_counted || tool.reaches_outside {
            journal.commit().await?;
        }
        Ok(Settled::Done(result?))
    }

    /// By what is recorded, by its ruling or by a person.
    fn settle_without_running(&self) -> Result<ControlFlow<Settled, Ready<'t>>, Halt> {
        let (journal, id) = (&self.run.journal, &self.call.id);
        let (mut has_begun, mut has_asked_the_model, mut doubt, mut again) =
            (false, false, None, None);
        for record in journal.recorded_call(self.number)? {
            match record {
                Record::ToolResult(result) => return Ok(Break(Settled::Done(result))),
                Record::ToolStarted(_) | Record::MemoryWrite(_) => has_begun = true,
                Record::ToolInDoubt(recorded) => doubt = Some(recorded),
                Record::ModelCall(_) => has_asked_the_model = true,
                Record::Ruling(ruling) => again = Some(ruling),
                _ => {}
            }
        }
        // Nothing else may be recorded after this, and a replay ends here.
        journal.recorded::<ToolResult>(&Facts::Call { call_id: id })?;
        let (tools, ruling) = (Tools::present(self.tools)?, again.as_ref().unwrap_or(&self.ruling));
        let response = journal.response(WaitKind::Approval, id);
        let approval = response.as_ref().and_then(Response::approved);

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
            Ok(Settled::Waits(ruling.wait()))
        } else {
            match tools.review(Asked::of(self.run, self.call), ruling, approval) {
                Ok((tool, claim)) => {
                    return Ok(Continue(Ready {
                        tool,
                        claim,
                        amendment: approval.cloned().unwrap_or_default(),
                    }));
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
            return Ok(Settled::Waits(doubt.wait()));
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
        let (call_id, tool) = (self.call.id.clone(), self.call.tool.clone());
        let (note, withheld, denied_by_person, stand_in, untrusted, limit) = Default::default();
        ToolResult {
            call_id,
            tool,
            status,
            content,
            note,
            withheld,
            denied_by_person,
            plain: None,
            acted: false,
            attachments: Vec::new(),
            stand_in,
            untrusted,
            limit,
        }
    }
}
