//! A case's `history`: chat messages as earlier turns, and back.

use serde_json::{Value, json};

use super::transcript::Transcript;
use crate::base::types::{StopReason, ToolStatus};
use crate::services::tool::Toolbox;
use crate::storage::record::{History, PastCall, Record, TranscriptCall, Turn, with_note};

/// Each of the user's messages starts a turn. A tool's result is as untrusted as in a real thread.
pub fn from_messages(messages: &[Value], toolbox: &Toolbox) -> Result<History, String> {
    let mut given = History::default();
    for (_, record) in Transcript::of_messages(messages, None)?.events() {
        match (record, given.turns.last_mut()) {
            (Record::TranscriptMessage(message), _) if message.role == "system" => {
                return Err(
                    "it has a system message. The instructions come from the manifest".to_owned()
                );
            }
            (Record::TranscriptMessage(message), _) if message.role == "user" => {
                let (run_id, calls, answer, reasoning) = Default::default();
                let (goal, stop_reason) = (message.content, StopReason::Blocked);
                given.turns.push(Turn {
                    attachments: Vec::new(),
                    memory: Vec::new(),
                    run_id,
                    goal,
                    calls,
                    answer,
                    stop_reason,
                    reasoning,
                });
            }
            (Record::TranscriptMessage(message), Some(turn)) => {
                (turn.answer, turn.stop_reason) = (Some(message.content), StopReason::Success);
            }
            (
                Record::TranscriptCall(TranscriptCall { tool, arguments, status, content }),
                Some(turn),
            ) => {
                given.untrusted |=
                    status.is_some() && toolbox.get(&tool).is_none_or(|it| it.untrusted);
                let content = content.unwrap_or_default();
                turn.calls.push(PastCall {
                    attachments: Vec::new(),
                    tool: Some(tool),
                    arguments,
                    status,
                    content,
                    note: None,
                });
                (turn.answer, turn.stop_reason) = (None, StopReason::Blocked);
            }
            _ => return Err("it must start with a message from the user".to_owned()),
        }
    }
    Ok(given)
}

pub fn to_messages(turns: &[Turn]) -> Vec<Value> {
    let mut messages = Vec::new();
    for turn in turns {
        messages.push(json!({ "role": "user", "content": turn.goal }));
        for PastCall { tool, arguments, status, content, note, .. } in &turn.calls {
            let content = with_note(note.as_deref(), content.clone());
            let id = format!("past_{}", messages.len());
            let Some(tool) = tool else {
                messages.push(json!({ "role": "assistant", "content": arguments }));
                messages.extend(status.map(|_| json!({ "role": "user", "content": content })));
                continue;
            };
            let call = json!({ "id": id, "function": { "name": tool, "arguments": arguments } });
            messages.push(json!({ "role": "assistant", "tool_calls": [call] }));
            messages.extend(status.map(|it| json!({ "role": "tool", "tool_call_id": id, "content": content, "is_error": it != ToolStatus::Ok })));
        }
        messages
            .extend(turn.answer.iter().map(|text| json!({ "role": "assistant", "content": text })));
    }
    messages
}
