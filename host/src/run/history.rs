//! A thread's earlier turns, as a packet carries them.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Answer, Decision, ToolResult};
use crate::capability::RunContext;
use crate::capability::bindings::agent as wit;
use crate::error::Result;
use crate::model::{Completion, PastReasoning};
use crate::store::RunSummary;
use crate::trace::{self, Line};
use crate::vocabulary::{EventType, StopReason, ToolStatus};

const TURNS_READ_AT_ONCE: usize = 16;

/// What a message costs besides its text.
const MESSAGE_BYTES: usize = 16;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct History {
    /// The oldest first.
    pub turns: Vec<Turn>,
    /// How many older turns did not fit, or were erased.
    pruned_turns: usize,
    /// How many tool results of the included turns did not fit.
    pruned_results: usize,
    /// Whether any turn of the thread has read untrusted content, even one that was pruned.
    untrusted: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Turn {
    /// Absent for a turn that an eval case gives.
    pub run_id: Option<String>,
    pub goal: String,
    pub calls: Vec<PastCall>,
    pub answer: Option<String>,
    pub stop_reason: StopReason,
    /// The agent does not see it. The host gives it back to the model that it came from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reasoning: Vec<PastReasoning>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PastCall {
    /// Absent for a question.
    pub tool: Option<String>,
    pub arguments: Value,
    pub status: Option<ToolStatus>,
    pub content: String,
}

/// Turns that an eval case gives in place of a stored thread's.
#[derive(Debug, Clone)]
pub struct GivenTurns {
    pub turns: Vec<Turn>,
    pub untrusted: bool,
}

impl History {
    /// The latest turns that fit in `tokens`.
    pub async fn recall(
        run: &RunContext,
        given: Option<&GivenTurns>,
        tokens: usize,
    ) -> Result<Self> {
        let mut room = tokens.saturating_mul(trace::Usage::BYTES_PER_TOKEN);
        if let Some(GivenTurns { turns, untrusted }) = given {
            let mut history =
                Self { pruned_turns: turns.len(), untrusted: *untrusted, ..Self::default() };
            turns.iter().rev().all(|turn| history.take(turn.clone(), &mut room));
            history.turns.reverse();
            return Ok(history);
        }

        let (store, journal) = (&run.outside()?.store, &run.journal);
        let (count, untrusted) = store.thread_so_far(&journal.run_id).await?;
        let mut history = Self { pruned_turns: count as usize, untrusted, ..Self::default() };
        let mut oldest = journal.run_id.clone();
        'pages: while history.pruned_turns > 0 {
            let page = store.turns_before(&oldest, TURNS_READ_AT_ONCE).await?;
            let Some((last, _)) = page.last() else { break };
            oldest.clone_from(&last.run_id);
            for (summary, records) in page {
                let lines = trace::originals(&summary.run_id, &records, &journal.redactor)?;
                if !history.take(Turn::read(summary, &lines)?, &mut room) {
                    break 'pages;
                }
            }
        }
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

    pub fn reasoning(&self) -> Vec<PastReasoning> {
        self.turns.iter().flat_map(|turn| turn.reasoning.clone()).collect()
    }

    /// What the trace's packet says of it. The texts are in the runs that it refers to.
    pub fn outline(&self) -> Value {
        json!({
            "turns": self.turns.iter().map(|turn| &turn.run_id).collect::<Vec<_>>(),
            "prunedTurns": self.pruned_turns,
            "prunedResults": self.pruned_results,
            "untrusted": self.untrusted,
        })
    }
}

impl Turn {
    fn read(summary: RunSummary, lines: &[Line]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Started {
            goal: String,
        }

        let stop_reason = summary.stop_reason.unwrap_or(StopReason::Interrupted);
        let mut turn = Self {
            run_id: Some(summary.run_id),
            goal: String::new(),
            calls: Vec::new(),
            answer: None,
            stop_reason,
            reasoning: Vec::new(),
        };
        let mut last_reply: Option<Completion> = None;
        let (mut ids, mut results) = (Vec::new(), HashMap::new());
        let mut add = |id, tool, arguments| {
            ids.push(id);
            turn.calls.push(PastCall { tool, arguments, status: None, content: String::new() });
        };
        for line in lines {
            match line.kind {
                EventType::RunStarted => turn.goal = trace::parse::<Started>(line)?.goal,
                EventType::ModelCall => last_reply = Some(trace::parse(line)?),
                EventType::Decision => {
                    match trace::parse(line)? {
                        Decision::Call { calls } => {
                            let led_to = calls
                                .first()
                                .map(|it| PastReasoning::call(&it.tool, &it.arguments.to_string()));
                            turn.reasoning.extend(
                                last_reply
                                    .take()
                                    .zip(led_to)
                                    .and_then(|(reply, it)| PastReasoning::of(reply, it)),
                            );
                            for call in calls {
                                add(call.id, Some(call.tool), call.arguments);
                            }
                        }
                        Decision::Ask { call_id, question } => add(call_id, None, question.into()),
                        Decision::Answer { answer } if stop_reason == StopReason::Success => {
                            // Servers want it back only for a turn that had calls.
                            let reply = last_reply.take().filter(|_| !turn.reasoning.is_empty());
                            turn.reasoning.extend(reply.and_then(|it| {
                                PastReasoning::of(it, PastReasoning::answer(&answer))
                            }));
                            turn.answer = Some(answer);
                        }
                        Decision::Answer { .. } | Decision::Stop { .. } => {}
                    }
                }
                EventType::ToolResult => {
                    let ToolResult { call_id, status, content, .. } = trace::parse(line)?;
                    results.insert(call_id, (status, content));
                }
                _ => {
                    let id = trace::parse::<Value>(line)?["callId"]
                        .as_str()
                        .unwrap_or_default()
                        .to_owned();
                    results.insert(id, (ToolStatus::Ok, trace::parse::<Answer>(line)?.text));
                }
            }
        }
        for (id, call) in ids.iter().zip(&mut turn.calls) {
            if let Some((status, content)) = results.remove(id) {
                (call.status, call.content) = (Some(status), content);
            }
        }
        Ok(turn)
    }

    fn bytes(&self) -> usize {
        let call = |call: &PastCall| {
            call.tool.as_ref().map_or(0, String::len)
                + call.arguments.to_string().len()
                + call.content.len()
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
        let call = |PastCall { tool, arguments, status, content }| wit::PastCall {
            tool,
            arguments: arguments.to_string(),
            status: status.map(Into::into),
            content,
        };
        Self {
            goal: turn.goal,
            calls: turn.calls.into_iter().map(call).collect(),
            answer: turn.answer,
            stop_reason: turn.stop_reason.to_string(),
        }
    }
}
