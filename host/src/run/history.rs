//! Choosing a thread's earlier turns for a packet.

use super::fates::Fates;
use crate::base::error::{Error, Result};
use crate::base::types::{EventType, StopReason};
use crate::services::capability::RunContext;
use crate::services::capability::bindings::agent as wit;
use crate::services::tool::HAND_BACK;
use crate::storage::journal;
use crate::storage::record::{
    Decision, Delegated, EarlierTurns, Heading, History, Line, PastCall, PastReasoning, Record,
    Start, ToolResult, Turn, Usage, with_note,
};
use crate::storage::store::RunSummary;

const TURNS_READ_AT_ONCE: usize = 16;

/// What a message costs besides its text.
const MESSAGE_BYTES: usize = 16;

impl History {
    /// Turns take up to half of what the agent may send its model.
    fn room(context_tokens: u32) -> usize {
        (context_tokens as usize / 2).saturating_mul(Usage::BYTES_PER_TOKEN)
    }

    /// The latest of these turns that fit.
    pub(crate) fn fitting(turns: &[Turn], context_tokens: u32) -> Self {
        let (mut history, mut room) =
            (Self { pruned_turns: turns.len(), ..Self::default() }, Self::room(context_tokens));
        turns.iter().rev().all(|turn| history.take(turn.clone(), &mut room));
        history.cut_in_steps();
        history.turns.reverse();
        history
    }

    /// The latest of the run's earlier turns that fit.
    pub(super) async fn recall(run: &RunContext, start: &Start) -> Result<Self> {
        if let Some(Self { turns, untrusted, .. }) = &run.outside()?.given_turns {
            return Ok(Self {
                untrusted: *untrusted,
                ..Self::fitting(turns, start.context_tokens)
            });
        } else if !start.history.is_empty() {
            return Ok(Self { turns: start.history.clone(), untrusted: true, ..Self::default() });
        }

        let mut room = Self::room(start.context_tokens);
        let (store, journal) = (&run.outside()?.store, &run.journal);
        let this_turn = start.root(&journal.run_id);
        let (count, untrusted, unvetted) =
            store.thread_so_far(this_turn, run.identity.owner()).await?;
        let mut history =
            Self { pruned_turns: count as usize, untrusted, unvetted, ..Self::default() };
        let (mut oldest, mut holders) = (this_turn.to_owned(), None);
        'pages: while history.pruned_turns > 0 {
            let page =
                store.turns_before(&oldest, run.identity.owner(), TURNS_READ_AT_ONCE).await?;
            let Some((last, _)) = page.last() else { break };
            oldest.clone_from(&last.run_id);
            for (summary, records) in page {
                let lines = journal::originals(&summary.run_id, &records, &journal.redactor)?;
                let (turn, with) = history.with_handoffs(run, summary, &lines).await?;
                holders.get_or_insert(with);
                if !history.take(turn, &mut room) {
                    break 'pages;
                }
            }
        }
        let (holders, own) =
            (holders.unwrap_or_default(), start.parent.as_ref().map_or(&[][..], |it| &it.path));
        let next = holders.strip_prefix(own).and_then(<[_]>::first);
        history.handed_to =
            next.filter(|name| start.tools.iter().any(|it| it.name == **name)).cloned();
        history.cut_in_steps();
        // It takes only the room that the turns have left. Where it does not fit, it goes back empty.
        for reasoning in history.turns.iter_mut().flat_map(|turn| turn.reasoning.iter_mut().rev()) {
            match room.checked_sub(reasoning.text.len()) {
                Some(left) => room = left,
                None => reasoning.text.clear(),
            }
        }
        history.turns.reverse();
        Ok(history)
    }

    /// The turn with each handoff's calls in its place, and the line of delegates that it left the conversation with.
    async fn with_handoffs(
        &mut self,
        run: &RunContext,
        summary: RunSummary,
        lines: &[Line],
    ) -> Result<(Turn, Vec<String>)> {
        let ((mut turn, ids), mut holders) = (Turn::read(summary, lines)?, None);
        let handoffs = lines
            .iter()
            .filter(|it| it.kind == EventType::Delegated)
            .flat_map(Line::read::<Delegated>);
        for handoff in handoffs.filter(|it| it.handoff).rev().collect::<Vec<_>>() {
            let Some(place) = ids.iter().position(|it| *it == handoff.call_id) else { continue };
            let child = match run.outside()?.store.run(&handoff.child_run_id).await {
                Err(Error::NotFound(_)) => continue,
                found => found?,
            };
            self.unvetted |= child.counts.unvetted;
            let theirs =
                journal::originals(&handoff.child_run_id, &child.records, &run.journal.redactor)?;
            let (mut own, below) =
                Box::pin(self.with_handoffs(run, child.summary, &theirs)).await?;
            let mut results = lines
                .iter()
                .filter(|it| it.kind == EventType::ToolResult)
                .flat_map(Line::read::<ToolResult>);
            let keeps_it = results.all(|it| it.call_id != handoff.call_id || it.answers);
            holders.get_or_insert(if keeps_it {
                [vec![handoff.tool], below].concat()
            } else {
                Vec::new()
            });
            own.calls.retain(|it| it.tool.as_deref() != Some(HAND_BACK));
            turn.calls.splice(place..=place, own.calls);
            turn.reasoning.extend(own.reasoning);
        }
        Ok((turn, holders.unwrap_or_default()))
    }

    /// Leaves out up to a quarter more of the oldest turns, which are last so far. The next few turns then start with
    /// the same one, and a provider's cache still holds for them.
    fn cut_in_steps(&mut self) {
        let step = 1 << (self.turns.len() / 4).max(1).ilog2();
        let more = self.pruned_turns.next_multiple_of(step) - self.pruned_turns;
        self.turns.truncate(self.turns.len() - more);
        self.pruned_turns += more;
    }

    /// Adds an older turn if it fits, without its longest results if that is what it takes.
    fn take(&mut self, mut turn: Turn, room: &mut usize) -> bool {
        let mut longest_first: Vec<usize> = (0..turn.calls.len()).collect();
        longest_first.sort_by_key(|index| std::cmp::Reverse(turn.calls[*index].content.len()));
        let (mut bytes, mut pruned) = (turn.bytes(), 0);
        for index in longest_first {
            let content = &mut turn.calls[index].content;
            let note = format!("[left out: {} bytes]", content.len());
            if bytes > *room && note.len() < content.len() {
                (bytes, pruned) = (bytes - content.len() + note.len(), pruned + 1);
                *content = note;
            }
        }
        let Some(left) = room.checked_sub(bytes) else { return false };
        *room = left;
        self.pruned_results += pruned;
        self.pruned_turns = self.pruned_turns.saturating_sub(1);
        self.turns.push(turn);
        true
    }

    pub(super) fn reasoning(&self) -> Vec<PastReasoning> {
        self.turns.iter().flat_map(|turn| turn.reasoning.clone()).collect()
    }

    /// What the trace's packet says of it. The texts are in the runs that it refers to.
    pub(super) fn outline(&self) -> EarlierTurns {
        let Self { pruned_turns, pruned_results, untrusted, .. } = *self;
        let turns = self.turns.iter().map(|turn| turn.run_id.clone()).collect();
        EarlierTurns { turns, pruned_turns, pruned_results, untrusted }
    }
}

impl Turn {
    /// With the id of each of its calls.
    fn read(summary: RunSummary, lines: &[Line]) -> Result<(Self, Vec<String>)> {
        let stop_reason = summary.stop_reason.unwrap_or(StopReason::Interrupted);
        let (goal, attachments, memory, calls, answer, reasoning) = Default::default();
        let mut turn = Self {
            run_id: Some(summary.run_id),
            goal,
            attachments,
            memory,
            calls,
            answer,
            stop_reason,
            reasoning,
        };
        let (mut ids, mut fates, mut last_reply) = (Vec::new(), Fates::default(), None);
        let mut add = |id, tool, arguments| {
            ids.push(id);
            turn.calls.push(PastCall {
                tool,
                arguments,
                status: None,
                content: String::new(),
                note: None,
                attachments: Vec::new(),
            });
        };
        for line in lines {
            if line.kind == EventType::RunStarted {
                Heading { goal: turn.goal, attachments: turn.attachments, .. } =
                    line.read::<Box<Heading>>().map(|it| *it)?;
                continue;
            }
            match line.record()? {
                Record::ContextBuilt(packet) if line.step == 1 => {
                    turn.memory = packet.memory_reasons.into_iter().map(|it| it.id).collect();
                }
                Record::ModelCall(call) if !call.for_plan => last_reply = Some(call.completion),
                Record::Decision(Decision::Call { calls }) => {
                    if let (Some(reply), Some(first)) = (last_reply.take(), calls.first()) {
                        let led_to = PastReasoning::call(&first.tool, &first.arguments.to_string());
                        turn.reasoning.extend(PastReasoning::of(reply, led_to));
                    }
                    for call in calls {
                        add(call.id, Some(call.tool), call.arguments);
                    }
                }
                Record::Decision(Decision::Ask { call_id, question }) => {
                    add(call_id, None, question.into());
                }
                Record::Decision(Decision::Answer { answer })
                    if stop_reason == StopReason::Success =>
                {
                    // Servers want it back only for a turn that had calls.
                    if let Some(reply) = last_reply.take().filter(|_| !turn.reasoning.is_empty()) {
                        turn.reasoning
                            .extend(PastReasoning::of(reply, PastReasoning::answer(&answer)));
                    }
                    turn.answer = Some(answer);
                }
                other => fates.learn(other),
            }
        }
        for (id, call) in ids.iter().zip(&mut turn.calls) {
            fates.tell(id, call);
        }
        Ok((turn, ids))
    }

    fn bytes(&self) -> usize {
        let call = |call: &PastCall| {
            call.tool.as_ref().map_or(0, String::len)
                + call.arguments.to_string().len()
                + call.content.len()
                + call.note.as_ref().map_or(0, String::len)
                + 2 * MESSAGE_BYTES
        };
        self.goal.len()
            + self.answer.as_ref().map_or(0, String::len)
            + 2 * MESSAGE_BYTES
            + self.calls.iter().map(call).sum::<usize>()
    }
}

impl From<Turn> for wit::Turn {
    fn from(turn: Turn) -> Self {
        let call =
            |PastCall { tool, arguments, status, content, note, attachments }| wit::PastCall {
                attachments: attachments.iter().map(Into::into).collect(),
                tool,
                arguments: arguments.to_string(),
                status: status.map(Into::into),
                content: with_note(note.as_deref(), content),
            };
        Self {
            goal: turn.goal,
            memory: turn.memory,
            attachments: turn.attachments.iter().map(Into::into).collect(),
            calls: turn.calls.into_iter().map(call).collect(),
            answer: turn.answer,
            stop_reason: turn.stop_reason.to_string(),
        }
    }
}
