//! The context packet: what an agent is given at each step, and what was left out.

use crate::base::attachment::AttachmentRef;
use crate::base::types::{Tier, ToolStatus};
use crate::services::capability::RunContext;
use crate::services::capability::bindings::agent as wit;
use crate::storage::journal::{Effects, Halt};
use crate::storage::record::{EarlierTurns, Facts, History, Observed, Packet, Recall, Start};

/// What came of a call, or a person's answer.
pub struct Observation {
    pub call_id: String,
    pub tool: Option<String>,
    pub status: ToolStatus,
    pub content: String,
    pub attachments: Vec<AttachmentRef>,
}

pub struct Packets<'a> {
    start: &'a Start,
    run: &'a RunContext,
    readable: &'a [Tier],
    recall: Recall,
    /// The run's count of writes at the last recall. Memory is chosen again only after a new one.
    recalled_at: Option<usize>,
    /// The agent's copy of the last packet.
    pub context: wit::Context,
    /// The delegate that has the conversation as this turn begins.
    pub handed_to: Option<String>,
}

impl<'a> Packets<'a> {
    pub fn new(start: &'a Start, run: &'a RunContext, readable: &'a [Tier]) -> Self {
        run.attachments.lock().add(&start.attachments, None);
        let context = wit::Context {
            run_id: run.journal.run_id.clone(),
            step: 0,
            goal: start.goal.clone(),
            instructions: super::context::fill(&start.instructions, &start.identity.context),
            state_summary: String::new(),
            observations: Vec::new(),
            tools: start.tools.iter().map(Into::into).collect(),
            memory: Vec::new(),
            history: Vec::new(),
            budget_tokens: start.context_tokens,
            attachments: start.attachments.iter().map(Into::into).collect(),
            output_schema: start.output_schema.as_ref().map(ToString::to_string),
        };
        Self {
            start,
            run,
            readable,
            recall: Recall::default(),
            recalled_at: None,
            context,
            handed_to: None,
        }
    }

    /// Records the next packet.
    pub async fn build(
        &mut self,
        step: u32,
        state_summary: String,
        observations: Vec<Observation>,
    ) -> Result<(), Halt> {
        let journal = &self.run.journal;
        let is_first_of_a_turn = step == 1
            && self.start.converses()
            && (self.start.identity.thread.is_some() || !self.start.history.is_empty());
        let history = if is_first_of_a_turn { Some(self.load_history().await?) } else { None };
        let writes = Some(journal.budget.used().writes);
        if self.recalled_at != writes && !self.readable.is_empty() {
            (self.recall, self.recalled_at) = (self.recall().await?, writes);
            self.context.memory =
                self.recall.found.entries.iter().cloned().map(Into::into).collect();
        }

        let Recall { found, included, omitted, omitted_counts } = &self.recall;
        let mut memory_refs: Vec<String> = found.entries.iter().map(|it| it.id.clone()).collect();
        memory_refs.sort_unstable();
        let packet = Packet {
            run_id: journal.run_id.clone(),
            goal: self.start.goal.clone(),
            state_summary,
            observations: observations.iter().map(Observation::outline).collect(),
            tools_disclosed: self.start.tools.iter().map(|tool| tool.name.clone()).collect(),
            memory_refs,
            memory_reasons: included.clone(),
            omitted_refs: omitted.clone(),
            omitted_counts: omitted_counts.clone(),
            lexical_only: found.lexical_only.clone(),
            not_reranked: found.not_reranked.clone(),
            history,
        };
        (self.context.step, self.context.state_summary) =
            (step, journal.witness(0, packet)?.state_summary);
        let for_agent = |Observation { tool, status, content, attachments, .. }| {
            self.run.attachments.lock().add(&attachments, None);
            let attachments = attachments.iter().map(Into::into).collect();
            wit::Observation { tool, status: status.into(), content, attachments }
        };
        self.context.observations = observations.into_iter().map(for_agent).collect();
        Ok(())
    }

    async fn load_history(&mut self) -> Result<EarlierTurns, Halt> {
        let journal = &self.run.journal;
        let live = async { Ok((History::recall(self.run, self.start).await?, Effects::default())) };
        let live = journal.budget.before_deadline(Box::pin(live));
        let history = journal.exchange(0, Facts::None {}, live).await?;
        self.run.conversation.lock().remember(history.reasoning());
        for turn in history.turns.iter().rev() {
            for references in turn.calls.iter().map(|it| &it.attachments).chain([&turn.attachments])
            {
                self.run.attachments.lock().add(references, turn.run_id.as_ref());
            }
        }
        let outline = history.outline();
        self.handed_to = history.handed_to;
        self.context.history = history.turns.into_iter().map(Into::into).collect();
        Ok(outline)
    }

    async fn recall(&self) -> Result<Recall, Halt> {
        let live = async {
            let reader = self.run.reader(self.readable).await?;
            let recall = reader.recall(&self.start.goal, self.start.packet).await?;
            let effects = Effects::reading(&recall.found);
            Ok((recall, effects))
        };
        let journal = &self.run.journal;
        journal.exchange(0, Facts::None {}, journal.budget.before_deadline(Box::pin(live))).await
    }
}

impl Observation {
    fn outline(&self) -> Observed {
        let bytes = self.content.len();
        let summary = match &self.tool {
            Some(tool) => format!("{tool}: {}, {bytes} bytes", self.status),
            None if self.status == ToolStatus::Error => "the answer was given back".to_owned(),
            None => format!("a person answered, {bytes} bytes"),
        };
        Observed { summary, call_id: self.call_id.clone() }
    }
}
