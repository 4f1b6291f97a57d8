//! The verdict `planned`: once a run has read untrusted content, it writes only what the user's request calls for,
//! and only to where the user or a source that no stranger can set has said.

mod earlier;
mod plan;
mod planner;
mod provenance;
mod rule;
mod text;

use std::collections::HashMap;

pub use rule::{Candidate, settle, used};

use super::tools::Tools;
use crate::base::error::Result;
use crate::base::types::{EventType, Verdict};
use crate::services::capability::RunContext;
use crate::storage::journal::Halt;
use crate::storage::record::{Flow, PlanMade, Record, Ruling, Start, ToolCall, ToolResult};
use earlier::Earlier;
use planner::Planning;
use provenance::{Provenance, SeenCall};
use rule::Trial;

/// What one pass through a run has seen. It is made anew from the records each time that the run goes on.
pub struct Tracker<'a> {
    run: &'a RunContext,
    start: &'a Start,
    /// Absent where nothing is `planned`, and in a replay.
    tools: Option<&'a Tools>,
    provenance: Provenance,
    /// The calls that have no result yet, each with its place among this run's.
    open: HashMap<String, usize>,
    made: Option<PlanMade>,
    /// What the user asked in earlier turns, once those runs have been read.
    earlier_goals: Option<Vec<String>>,
    /// How many of the provenance's calls are theirs.
    earlier_calls: usize,
    has_delegated: bool,
}

impl<'a> Tracker<'a> {
    pub fn new(run: &'a RunContext, start: &'a Start, tools: Option<&'a Tools>) -> Self {
        let (tools, mut provenance) =
            (tools.filter(|it| it.policy.uses_planned()), Provenance::default());
        tools.and(start.users_words()).inspect(|words| provenance.add_words(words));
        Self {
            run,
            start,
            tools,
            provenance,
            open: HashMap::new(),
            made: None,
            earlier_goals: None,
            earlier_calls: 0,
            has_delegated: false,
        }
    }

    /// Goes through the plan and its model call, if they are recorded before the next ruling.
    pub fn catch_up(&mut self) -> Result<()> {
        for record in
            self.run.journal.recorded_while(&[EventType::ModelCall, EventType::PlanMade])?
        {
            if let Record::PlanMade(made) = record {
                self.made = Some(made);
            }
        }
        Ok(())
    }

    /// Turns policy's `planned` into a ruling, or into the entries of which the call needs one to be free.
    pub async fn rule(
        &mut self,
        call: &ToolCall,
        number: u32,
        mut ruling: Ruling,
    ) -> Result<(Ruling, Vec<Candidate>), Halt> {
        let Some(tools) = self.tools else { return Ok((ruling, Vec::new())) };
        let (clean, planned) =
            (!self.run.journal.taint.is_unvetted(), ruling.verdict == Some(Verdict::Planned));
        if clean || !planned {
            ruling.flow = clean.then(|| Flow { clean, planned, ..Flow::default() }.into());
            if planned {
                ruling.verdict = Some(Verdict::Allow);
                ruling.why = format!("{}, and the run has read no untrusted content", ruling.why);
            }
            return Ok((ruling, Vec::new()));
        }
        let (run, start) = (self.run, self.start);
        if self.earlier_goals.is_none() {
            let Earlier { provenance, goals } =
                Earlier::load(run, start, tools, self.has_delegated).await?;
            (self.earlier_calls, self.earlier_goals) = (provenance.calls.len(), Some(goals));
            self.provenance.put_after(provenance);
        }
        let earlier = self.earlier_goals.as_deref().unwrap_or_default();
        let made = match &mut self.made {
            Some(made) => made,
            none => none.insert(
                Box::pin(Planning { run, start, tools, earlier, call: number }.plan()).await?,
            ),
        };
        let trial = Trial {
            run_id: &run.journal.run_id,
            start,
            made,
            provenance: &self.provenance,
            flows: &tools.policy.flows,
        };
        Ok(trial.rule(ruling, &call.arguments))
    }

    pub fn note_ruling(&mut self, call: &ToolCall, ruling: &Ruling) {
        let place = || format!("step {}", self.run.journal.cursor.lock().step);
        if let Some(seen) = self.tools.and_then(|_| SeenCall::new(call, ruling, place(), true)) {
            self.open.insert(call.id.clone(), self.provenance.calls.len() - self.earlier_calls);
            self.provenance.calls.push(seen);
        }
    }

    pub fn note_result(&mut self, result: &ToolResult) {
        if let Some(index) = self.open.remove(&result.call_id) {
            self.provenance.calls[self.earlier_calls + index].result =
                Some((result.status, result.content.clone()));
        }
        // What the child has read and written counts from here on, so the other runs are read again.
        if result.child_run_id.is_some() {
            self.provenance.calls.drain(..std::mem::take(&mut self.earlier_calls));
            (self.earlier_goals, self.has_delegated) = (None, true);
        }
    }

    /// A person's answer to the agent's question.
    pub fn note_answer(&mut self, answer: &str) {
        if self.tools.is_some() && self.start.is_told_by_its_user() {
            self.provenance.add_words(answer);
        }
    }
}
