//! Carrying out one call, at most once.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::tools::Tools;
use crate::base::error::Error;
use crate::base::manifest::Limit;
use crate::base::types::{SideEffect, ToolStatus, Verdict, WaitKind};
use crate::services::capability::RunContext;
use crate::services::tool::Tool;
use crate::storage::journal::Halt;
use crate::storage::record::{
    Doubt, Facts, Record, Response, Ruling, ToolCall, ToolResult, ToolStarted, Wait,
};

pub enum Settled {
    Done(ToolResult),
    Waits(Wait),
}

pub struct RuledCall<'a> {
    pub run: &'a Arc<RunContext>,
    pub number: u32,
    pub call: &'a ToolCall,
    pub ruling: Ruling,
}

impl RuledCall<'_> {
    pub async fn carry_out(&self, tools: Option<&Tools>) -> Result<Settled, Halt> {
        let tool = match self.settle_without_running(tools)? {
            Break(settled) => return Ok(settled),
            Continue(tool) => tool,
        };
        let (journal, name, writes) = (&self.run.journal, &self.call.tool, self.writes(tool));
        journal.budget.check_room()?;
        journal.budget.charge(Duration::ZERO)?;
        let _writing = if writes { Some(journal.writing.lock().await) } else { None };
        if writes {
            let started = ToolStarted { call_id: self.call.id.clone(), tool: name.clone() };
            journal.note(self.number, None, started);
            journal.sync().await?;
        } else if tool.reaches_outside {
            journal.commit().await?;
        }

        journal.reporter.waiting_for(&format!("running {name}"));
        let (started, runner) = (Instant::now(), tools.and_then(|it| it.stand_in.as_ref()));
        let arguments =
            tool.schema.with_whole_numbers(self.ruling.bound.apply(&self.call.arguments));
        let outcome =
            runner.unwrap_or(&tool.runner).call(name, &arguments, self.run, self.number).await?;
        // A write's start is stored by now, and only its result can say that it did not happen.
        if let (true, Err(why)) = (outcome.host_had_no_room && !writes, &outcome.result) {
            return Err(Error::Host(why.clone()).into());
        }
        if let Some(why) = outcome.uncertain.filter(|_| writes) {
            return Ok(Settled::Waits(
                self.wait(WaitKind::InDoubt, self.doubt(why, outcome.limit).why),
            ));
        }
        let result = match outcome.result {
            Ok(content) => self.result(ToolStatus::Ok, content),
            Err(content) => self.result(ToolStatus::Error, content),
        };
        let (limit, stand_in, untrusted) = (outcome.limit, outcome.stand_in, tool.untrusted);
        let result = ToolResult { stand_in, untrusted, limit, ..result };
        let result = journal.record(self.number, Some(started.elapsed()), result);
        if writes || tool.reaches_outside {
            journal.commit().await?;
        }
        Ok(Settled::Done(result?))
    }

    /// By what is recorded, by its ruling or by a person. Otherwise it goes on, with the tool to run.
    fn settle_without_running<'t>(
        &self,
        tools: Option<&'t Tools>,
    ) -> Result<ControlFlow<Settled, &'t Tool>, Halt> {
        let journal = &self.run.journal;
        let (mut has_begun, mut has_asked_the_model, mut doubt) = (false, false, None);
        for record in journal.recorded_call(self.number)? {
            match record {
                Record::ToolResult(result) => return Ok(Break(Settled::Done(result))),
                Record::ToolStarted(_) | Record::MemoryWrite(_) => has_begun = true,
                Record::ToolInDoubt(recorded) => doubt = Some(recorded),
                Record::ModelCall(_) => has_asked_the_model = true,
                _ => {}
            }
        }
        // Nothing else may be recorded after this, and a replay ends here.
        journal.recorded::<ToolResult>(&Facts::Call { call_id: &self.call.id })?;
        let tools = Tools::present(tools)?;
        let finish =
            |result| Ok(Break(Settled::Done(journal.record(self.number, None, result)?)));
        // One path for each kind of wait: a person has not said yet, has said what came of it, or lets it run.
        let wait = |kind, why, limit| match journal.response(kind, &self.call.id) {
            None => Some(Ok(Break(Settled::Waits(self.wait(kind, why))))),
            Some(response) => response.for_agent().map(|(status, content)| {
                let denied_by_person = status == ToolStatus::Refused;
                finish(ToolResult { denied_by_person, limit, ..self.result(status, content) })
            }),
        };

        // A call that was cut short is made again only if it could change nothing.
        if has_begun {
            let cut_short = || self.doubt("the host stopped while it was running".to_owned(), None);
            let Doubt { why, limit, .. } = doubt.unwrap_or_else(cut_short);
            let never =
                || Err(Error::Host("a write that has begun can't run again".to_owned()).into());
            return wait(WaitKind::InDoubt, why, limit).unwrap_or_else(never);
        }
        if has_asked_the_model {
            let why =
                "the host stopped while it was running, and its model calls are not made twice";
            return finish(self.result(ToolStatus::Error, why.to_owned()));
        }
        if self.ruling.verdict.is_none() {
            return finish(self.result(ToolStatus::Error, self.ruling.why.clone()));
        }
        let (mut verdict, mut why) = tools.review(&self.ruling, &self.call.arguments);
        let tool = tools.toolbox.get(&self.call.tool).filter(|_| verdict != Verdict::Deny);
        if verdict == Verdict::Allow
            && self.run.outside()?.is_overtaken
            && tool.is_some_and(|it| self.writes(it))
        {
            let because = "a later turn of its thread has overtaken this one, so what it writes may be out of date";
            (verdict, why) = (Verdict::ApprovalRequired, because.to_owned());
        }
        // A denial stands, whatever the policy has become since.
        let response = journal.response(WaitKind::Approval, &self.call.id);
        let is_denied = matches!(response, Some(Response::Approval { approved: false, .. }));
        if (is_denied || verdict == Verdict::ApprovalRequired)
            && let Some(settled) = wait(WaitKind::Approval, why.clone(), None)
        {
            return settled;
        }
        tool.map_or_else(|| finish(self.result(ToolStatus::Refused, why)), |it| Ok(Continue(it)))
    }

    fn writes(&self, tool: &Tool) -> bool {
        [Some(tool.spec.side_effect), self.ruling.side_effect].contains(&Some(SideEffect::Write))
    }

    /// Only a person can say what became of a write that was cut short.
    fn doubt(&self, why: String, limit: Option<Limit>) -> Doubt {
        let doubt =
            Doubt { call_id: self.call.id.clone(), tool: self.call.tool.clone(), why, limit };
        self.run.journal.note(self.number, None, doubt.clone());
        doubt
    }

    pub fn wait(&self, kind: WaitKind, why: String) -> Wait {
        Wait { call_id: self.call.id.clone(), kind, why }
    }

    fn result(&self, status: ToolStatus, content: String) -> ToolResult {
        let (call_id, tool) = (self.call.id.clone(), self.call.tool.clone());
        let (denied_by_person, stand_in, untrusted, limit) = Default::default();
        ToolResult { call_id, tool, status, content, denied_by_person, stand_in, untrusted, limit }
    }
}
