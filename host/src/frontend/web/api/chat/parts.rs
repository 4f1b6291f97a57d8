//! A turn as the AI SDK's messages, and the names that its stream shares with them.

use serde_json::{Map, Value, json};

use super::{metadata, notice, text_of};
use crate::{Citation, Said, StopReason, ToolStatus, Turn, WaitKind};

/// What a call shows whose run was cancelled or refused before it had a result.
pub const NO_RESULT: &str = "The run ended before this call had a result.";

/// Of the assistant's message. After a question, the same run goes on in another.
pub fn message_id(run_id: &str, answers: Option<&str>) -> String {
    answers.map_or_else(|| run_id.to_owned(), |question| format!("{run_id}-{question}"))
}

/// Each run numbers its calls from 1.
pub fn tool_call_id(run_id: &str, call_id: &str) -> String {
    format!("{run_id}/{call_id}")
}

pub fn output(content: String) -> Value {
    serde_json::from_str(&content).unwrap_or(content.into())
}

pub fn edit(call: &mut Value, edits: Map<String, Value>) {
    if let Some(input) = call["input"].as_object_mut() {
        input.extend(edits);
    }
}

/// A held call speaks for itself.
pub fn last_words(
    run_id: &str,
    stop_reason: Option<StopReason>,
    waits_for: Option<WaitKind>,
) -> Option<String> {
    notice(run_id, stop_reason, waits_for).filter(|_| waits_for != Some(WaitKind::Approval))
}

pub fn has_ended(stop_reason: Option<StopReason>) -> bool {
    !matches!(stop_reason, None | Some(StopReason::Blocked | StopReason::Interrupted))
}

fn text(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}

/// As a part of a message, and as a chunk of its stream.
pub fn source(Citation { id, title, url, .. }: &Citation) -> Value {
    let title = title.as_ref().unwrap_or(id);
    match url {
        Some(url) => json!({ "type": "source-url", "sourceId": id, "url": url, "title": title }),
        None => {
            json!({ "type": "source-document", "sourceId": id, "mediaType": "text/plain", "title": title })
        }
    }
}

pub fn messages(Turn { run_id, stop_reason, waits_for, said, .. }: Turn) -> Vec<Value> {
    // Each has its id, the user's words, and the parts of the reply.
    let mut exchanges: Vec<(String, String, Vec<Value>)> = Vec::new();
    for (_, said) in said {
        match (said, exchanges.last_mut()) {
            (Said::Message { text, answers, .. }, _) => {
                exchanges.push((message_id(&run_id, answers.as_deref()), text, Vec::new()));
            }
            (said, Some((_, _, parts))) => add(parts, &run_id, said),
            _ => {}
        }
    }
    if let Some((_, _, parts)) = exchanges.last_mut() {
        let is_open =
            |it: &&mut Value| it["state"].as_str().is_some_and(|it| !it.starts_with("output"));
        for part in parts.iter_mut().filter(is_open).filter(|_| has_ended(stop_reason)) {
            fail(part, NO_RESULT);
        }
        parts.extend(last_words(&run_id, stop_reason, waits_for).map(|it| text(&it)));
    }
    let message = |id: String, role, parts: Value| json!({ "id": id, "role": role, "content": text_of(&parts), "parts": parts, "metadata": metadata(&run_id, stop_reason) });
    let both = |(id, words, parts): (String, String, Vec<Value>)| {
        let asked = message(format!("{id}-user"), "user", json!([text(&words)]));
        // The SDK takes no message with no parts.
        [asked]
            .into_iter()
            .chain((!parts.is_empty()).then(|| message(id, "assistant", parts.into())))
    };
    exchanges.into_iter().flat_map(both).collect()
}

fn add(parts: &mut Vec<Value>, run_id: &str, said: Said) {
    let id = match &said {
        Said::Reply(reply) => return parts.push(text(reply)),
        Said::Cited(citations) => return parts.extend(citations.iter().map(source)),
        Said::Call { call_id, tool, arguments, .. } => {
            return parts.push(json!({
                "type": format!("tool-{tool}"), "toolCallId": tool_call_id(run_id, call_id),
                "state": "input-available", "input": arguments, "providerExecuted": true,
            }));
        }
        Said::Held { call_id, .. }
        | Said::Decided { call_id, .. }
        | Said::Result { call_id, .. } => tool_call_id(run_id, call_id),
        _ => return,
    };
    let Some(part) = parts.iter_mut().rfind(|it| it["toolCallId"] == id) else { return };
    match said {
        Said::Held { .. } => {
            (part["state"], part["approval"]) = ("approval-requested".into(), json!({ "id": id }));
        }
        Said::Decided { approved, edits, .. } => {
            edit(part, edits);
            part["state"] = if approved { "approval-responded" } else { "output-denied" }.into();
            part["approval"] = json!({ "id": id, "approved": approved });
        }
        Said::Result { .. } if part["state"] == "output-denied" => {}
        Said::Result { status: ToolStatus::Ok, content, .. } => {
            drop_open_approval(part);
            (part["state"], part["output"]) = ("output-available".into(), output(content));
        }
        Said::Result { content, .. } => fail(part, &content),
        _ => {}
    }
}

fn fail(part: &mut Value, why: &str) {
    drop_open_approval(part);
    (part["state"], part["errorText"]) = ("output-error".into(), why.into());
}

/// Beside an output, the SDK takes only an approval that was given.
fn drop_open_approval(part: &mut Value) {
    if let Some(part) = part
        .as_object_mut()
        .filter(|it| it.get("approval").is_some_and(|it| it["approved"] != true))
    {
        part.shift_remove("approval");
    }
}
