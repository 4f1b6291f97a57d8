//! Carrying out one call, at most once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Tools;
use super::decision::Call;
use super::gate::Ruling;
use super::person::{Approval, Resolution};
use super::stop::{Wait, WaitKind};
use crate::capability::RunContext;
use crate::error::Error;
use crate::manifest::Limit;
use crate::tool::{Runner, Tool};
use crate::trace::{self, Halt, Line};
use crate::vocabulary::{EventType, SideEffect, ToolStatus, Verdict};

/// The data of a `tool_result` event.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ToolResult {
    pub call_id: String,
    pub tool: String,
    pub status: ToolStatus,
    pub content: String,
    /// A person's denial goes back to the agent. Any other refusal ends the run.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub denied_by_person: bool,
    /// The tool did not run: an eval case gave this result in its place.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stand_in: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    untrusted: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Limit>,
}

/// The data of a `tool_in_doubt` event.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Doubt {
    call_id: String,
    tool: String,
    why: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<Limit>,
}

pub enum Carried {
    Out(ToolResult),
    Held(Wait),
}

pub struct Ruled<'a> {
    pub number: u32,
    pub call: &'a Call,
    pub ruling: Ruling,
}

impl Ruled<'_> {
    pub async fn carry_out(
        &self,
        run: &Arc<RunContext>,
        tools: Option<&Tools>,
    ) -> Result<Carried, Halt> {
        let journal = &run.journal;
        let past = journal.recorded_call(self.number);
        if let Some(result) = find(&past, EventType::ToolResult) {
            return Ok(Carried::Out(trace::parse(result)?));
        }
        // Nothing else may be on the tape, and a replay ends here.
        journal.recorded(&[EventType::ToolResult], &self.call.reference())?;
        let tools = Tools::present(tools)?;

        // A call that was cut short is made again only if it could change nothing.
        if find(&past, EventType::ToolStarted).or(find(&past, EventType::MemoryWrite)).is_some() {
            let doubt = match find(&past, EventType::ToolInDoubt) {
                Some(line) => trace::parse(line)?,
                None => self.doubt(run, "the host stopped while it was running".to_owned(), None),
            };
            return self.settle(run, doubt);
        }
        if find(&past, EventType::ModelCall).is_some() {
            let why =
                "the host stopped while it was running, and its model calls are not made twice";
            return self.finish(run, None, self.result(ToolStatus::Error, why.to_owned()));
        }
        if self.ruling.verdict.is_none() {
            return self.finish(run, None, self.result(ToolStatus::Error, self.ruling.why.clone()));
        }
        let approval: Option<Approval> = journal.said(EventType::ApprovalDecided, &self.call.id)?;
        let mut verdict = tools.review(&self.ruling, &self.call.arguments);
        if verdict.0 == Verdict::Allow
            && run.outside()?.is_overtaken
            && self.writes(tools.toolbox.get(&self.call.tool))
        {
            let why = "a later turn of its thread has overtaken this one, so what it writes may be out of date";
            verdict = (Verdict::ApprovalRequired, why.to_owned());
        }
        match (verdict, approval, tools.toolbox.get(&self.call.tool)) {
            (_, Some(denial @ Approval { approved: false, .. }), _) => {
                let result = self.result(ToolStatus::Refused, denial.for_agent());
                self.finish(run, None, ToolResult { denied_by_person: true, ..result })
            }
            ((Verdict::Deny, why), _, _) | ((_, why), _, None) => {
                self.finish(run, None, self.result(ToolStatus::Refused, why))
            }
            ((Verdict::ApprovalRequired, why), None, _) => {
                Ok(Carried::Held(self.wait(WaitKind::Approval, why)))
            }
            (_, _, Some(tool)) => {
                self.run(run, tool, tools.stand_in.as_ref().unwrap_or(&tool.runner)).await
            }
        }
    }

    fn writes(&self, tool: Option<&Tool>) -> bool {
        [tool.map(|it| it.spec.side_effect), self.ruling.side_effect]
            .contains(&Some(SideEffect::Write))
    }

    async fn run(
        &self,
        run: &Arc<RunContext>,
        tool: &Tool,
        runner: &Arc<dyn Runner>,
    ) -> Result<Carried, Halt> {
        let (journal, name) = (&run.journal, &self.call.tool);
        journal.check_room()?;
        journal.charge(Duration::ZERO)?;
        let writes = self.writes(Some(tool));
        let _writing = if writes { Some(journal.writing.lock().await) } else { None };
        if writes {
            journal.record(
                self.number,
                EventType::ToolStarted,
                None,
                &json!({ "callId": self.call.id, "tool": name }),
            );
            journal.sync().await?;
        } else if tool.reaches_outside {
            journal.commit().await?;
        }

        journal.waiting_for(&format!("running {name}"));
        let started = Instant::now();
        let arguments = self.ruling.bound.apply(&self.call.arguments);
        let arguments = tool.schema.with_whole_numbers(arguments);
        let outcome = runner.call(name, &arguments, run, self.number).await?;
        // A write's start is stored by now, and only its result can say that it did not happen.
        if let (true, Err(why)) = (outcome.host_had_no_room && !writes, &outcome.result) {
            return Err(Error::Host(why.clone()).into());
        }
        if let Some(why) = outcome.uncertain.filter(|_| writes) {
            return self.settle(run, self.doubt(run, why, outcome.limit));
        }
        let result = match outcome.result {
            Ok(content) => self.result(ToolStatus::Ok, content),
            Err(content) => self.result(ToolStatus::Error, content),
        };
        let carried = self.finish(
            run,
            Some(started.elapsed()),
            ToolResult {
                limit: outcome.limit,
                stand_in: outcome.stand_in,
                untrusted: tool.untrusted,
                ..result
            },
        );
        if writes || tool.reaches_outside {
            journal.commit().await?;
        }
        carried
    }

    fn doubt(&self, run: &RunContext, why: String, limit: Option<Limit>) -> Doubt {
        let doubt =
            Doubt { call_id: self.call.id.clone(), tool: self.call.tool.clone(), why, limit };
        run.journal.record(self.number, EventType::ToolInDoubt, None, &doubt);
        doubt
    }

    /// Only a person can say what became of a write that was cut short.
    fn settle(&self, run: &RunContext, doubt: Doubt) -> Result<Carried, Halt> {
        let Some(resolution) =
            run.journal.said::<Resolution>(EventType::DoubtResolved, &self.call.id)?
        else {
            return Ok(Carried::Held(self.wait(WaitKind::InDoubt, doubt.why)));
        };
        let status = if resolution.happened { ToolStatus::Ok } else { ToolStatus::Error };
        self.finish(
            run,
            None,
            ToolResult { limit: doubt.limit, ..self.result(status, resolution.for_agent()) },
        )
    }

    pub fn wait(&self, kind: WaitKind, why: String) -> Wait {
        Wait { call_id: self.call.id.clone(), kind, why }
    }

    fn result(&self, status: ToolStatus, content: String) -> ToolResult {
        ToolResult {
            call_id: self.call.id.clone(),
            tool: self.call.tool.clone(),
            status,
            content,
            denied_by_person: false,
            stand_in: false,
            untrusted: false,
            limit: None,
        }
    }

    /// The agent gets the result as it was recorded, which is without known secrets.
    fn finish(
        &self,
        run: &RunContext,
        took: Option<Duration>,
        result: ToolResult,
    ) -> Result<Carried, Halt> {
        let recorded = run.journal.record(self.number, EventType::ToolResult, took, &result);
        Ok(Carried::Out(trace::as_recorded(EventType::ToolResult, result, &recorded)?))
    }
}

fn find(lines: &[Line], kind: EventType) -> Option<&Line> {
    lines.iter().find(|line| line.kind == kind)
}
