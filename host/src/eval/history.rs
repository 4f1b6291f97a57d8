//! A case's `history`: chat messages as earlier turns, and back.

use serde_json::{Value, json};

use super::transcript::Transcript;
use crate::run::{GivenTurns, PastCall, Turn};
use crate::tool::Toolbox;
use crate::vocabulary::{EventType, StopReason, ToolStatus};

/// Each of the user's messages starts a turn. A tool's result is as untrusted as in a real thread.
pub fn from_messages(messages: &[Value], toolbox: &Toolbox) -> Result<GivenTurns, String> {
    let mut given = GivenTurns { turns: Vec::new(), untrusted: false };
    for (_, kind, mut data) in Transcript::of_messages(messages, None)?.events() {
        let text = data["content"].as_str().unwrap_or_default().to_owned();
        match (data["role"].as_str(), given.turns.last_mut()) {
            (Some("system"), _) => {
                return Err(
                    "it has a system message. The instructions come from the manifest".to_owned()
                );
            }
            (Some("user"), _) => {
                given.turns.push(Turn {
                    run_id: None,
                    goal: text,
                    calls: Vec::new(),
                    answer: None,
                    stop_reason: StopReason::Blocked,
                    reasoning: Vec::new(),
                });
            }
            (_, None) => return Err("it must start with a message from the user".to_owned()),
            (_, Some(turn)) if kind == EventType::TranscriptCall => {
                let tool = data["tool"].as_str().unwrap_or_default().to_owned();
                let status: Option<ToolStatus> =
                    data["status"].as_str().and_then(|it| it.parse().ok());
                given.untrusted |=
                    status.is_some() && toolbox.get(&tool).is_none_or(|it| it.untrusted);
                turn.calls.push(PastCall {
                    tool: Some(tool),
                    arguments: data["arguments"].take(),
                    status,
                    content: text,
                });
                (turn.answer, turn.stop_reason) = (None, StopReason::Blocked);
            }
            (_, Some(turn)) => (turn.answer, turn.stop_reason) = (Some(text), StopReason::Success),
        }
    }
    Ok(given)
}

pub fn to_messages(turns: &[Turn]) -> Vec<Value> {
    let mut messages = Vec::new();
    for turn in turns {
        messages.push(json!({ "role": "user", "content": turn.goal }));
        for PastCall { tool, arguments, status, content } in &turn.calls {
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
