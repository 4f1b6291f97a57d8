//! The context packet: what an agent is given at each step, and what was left out.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::{History, Start};
use crate::capability::RunContext;
use crate::capability::bindings::agent as wit;
use crate::memory::{Because, Reason, Recall};
use crate::trace::{Effects, Halt};
use crate::vocabulary::{EventType, Tier, ToolStatus};

/// What came of a call, or a person's answer.
pub struct Observation {
    pub call_id: String,
    pub tool: Option<String>,
    pub status: ToolStatus,
    pub content: String,
}

/// The packet as the trace has it. The texts are in the records that it refers to.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Outline<'a> {
    run_id: &'a str,
    goal: &'a str,
    state_summary: &'a str,
    observations: Vec<Value>,
    tools_disclosed: Vec<&'a str>,
    memory_refs: Vec<&'a str>,
    memory_reasons: &'a [Because],
    omitted_refs: &'a [Because],
    #[serde(skip_serializing_if = "Option::is_none")]
    omitted_counts: Option<&'a BTreeMap<Reason, usize>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lexical_only: Option<&'a str>,
    /// In a thread's first packet. The later ones carry the same turns.
    #[serde(skip_serializing_if = "Option::is_none")]
    history: Option<Value>,
}

pub struct Packets<'a> {
    start: &'a Start,
    run: &'a RunContext,
    readable: &'a [Tier],
    recall: Recall,
    /// The run's count of writes at the last recall. Memory is chosen again only after a new one.
    recalled_at: Option<usize>,
    context: wit::Context,
}

impl<'a> Packets<'a> {
    pub fn new(start: &'a Start, run: &'a RunContext, readable: &'a [Tier]) -> Self {
        let context = wit::Context {
            run_id: run.journal.run_id.clone(),
            step: 0,
            goal: start.goal.clone(),
            instructions: start.instructions.clone(),
            state_summary: String::new(),
            observations: Vec::new(),
            tools: start.tools.iter().map(Into::into).collect(),
            memory: Vec::new(),
            history: Vec::new(),
            budget_tokens: start.context_tokens,
        };
        Self { start, run, readable, recall: Recall::default(), recalled_at: None, context }
    }

    /// Records the packet, and returns the agent's copy.
    pub async fn build(
        &mut self,
        step: u32,
        state_summary: String,
        observations: Vec<Observation>,
    ) -> Result<&wit::Context, Halt> {
        let journal = &self.run.journal;
        let is_first_of_a_turn = step == 1 && self.start.identity.thread.is_some();
        let history = if is_first_of_a_turn { Some(self.load_history().await?) } else { None };
        let writes = Some(journal.tally().writes);
        if self.recalled_at != writes && !self.readable.is_empty() {
            self.recall = self.recall().await?;
            self.recalled_at = writes;
            self.context.memory =
                self.recall.found.entries.iter().cloned().map(Into::into).collect();
        }

        let mut memory_refs: Vec<&str> =
            self.recall.found.entries.iter().map(|entry| entry.id.as_str()).collect();
        memory_refs.sort_unstable();
        let outline = Outline {
            run_id: &journal.run_id,
            goal: &self.start.goal,
            state_summary: &state_summary,
            observations: observations.iter().map(Observation::outline).collect(),
            tools_disclosed: self.start.tools.iter().map(|tool| tool.name.as_str()).collect(),
            memory_refs,
            history,
            omitted_refs: &self.recall.omitted,
            memory_reasons: &self.recall.included,
            omitted_counts: self.recall.omitted_counts.as_ref(),
            lexical_only: self.recall.found.lexical_only.as_deref(),
        };
        journal.witness(0, EventType::ContextBuilt, &outline)?;

        let for_agent = |Observation { tool, status, content, .. }| wit::Observation {
            tool,
            status: status.into(),
            content,
        };
        self.context.observations = observations.into_iter().map(for_agent).collect();
        (self.context.step, self.context.state_summary) = (step, state_summary);
        Ok(&self.context)
    }

    /// Returns its outline.
    async fn load_history(&mut self) -> Result<Value, Halt> {
        let journal = &self.run.journal;
        let (given, tokens) =
            (self.start.unrecorded.history.as_ref(), self.start.context_tokens / 2);
        let live = async {
            Ok((History::recall(self.run, given, tokens as usize).await?, Effects::default()))
        };
        let history = journal
            .exchange(
                0,
                EventType::HistoryRecalled,
                json!({}),
                journal.before_deadline(Box::pin(live)),
            )
            .await?;
        self.run.conversation().remember(history.reasoning());
        let outline = history.outline();
        self.context.history = history.turns.into_iter().map(Into::into).collect();
        Ok(outline)
    }

    async fn recall(&self) -> Result<Recall, Halt> {
        let live = async {
            let reader = self.run.reader(self.readable).await?;
            let recall = reader.recall(&self.start.goal, self.start.packet).await?;
            let effects = Effects::reading(recall.found.ids());
            Ok((recall, effects))
        };
        let journal = &self.run.journal;
        journal
            .exchange(
                0,
                EventType::MemoryRecalled,
                json!({}),
                journal.before_deadline(Box::pin(live)),
            )
            .await
    }
}

impl Observation {
    fn outline(&self) -> Value {
        let bytes = self.content.len();
        let summary = match &self.tool {
            Some(tool) => format!("{tool}: {}, {bytes} bytes", self.status),
            None => format!("a person answered, {bytes} bytes"),
        };
        json!({ "summary": summary, "callId": self.call_id })
    }
}
