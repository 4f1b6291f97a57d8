//! Puts a streamed chat completion together, in the form that a whole one has.

use std::pin::pin;

use futures_util::StreamExt;
use http::{HeaderMap, StatusCode};
use serde_json::{Map, Value, json};

use super::endpoint::MAX_REPLY_BYTES;
use crate::json::parse_untrusted;
use crate::net::{self, Arriving, NetError, Response};
use crate::secret::{Scrubber, StreamScrubber};

type Object = Map<String, Value>;

/// Fields that arrive in pieces. Servers repeat the others, such as `role`, `id` and `name`.
const JOINED: &[&str] = &["content", "refusal", "reasoning", "reasoning_content", "arguments"];

/// Each token comes in a few hundred bytes of its own.
const MAX_STREAM_BYTES: usize = 16 * MAX_REPLY_BYTES;

/// Gives `sink` the text as it comes, and returns the response that the whole reply would have been.
pub async fn read(
    arriving: Arriving,
    scrubber: &Scrubber,
    sink: &(impl Fn(&str) + Sync),
) -> Result<Response, NetError> {
    let mut events = pin!(arriving.events(net::up_to(MAX_STREAM_BYTES)));
    let (mut assembly, mut text) = (Assembly::default(), StreamScrubber::new(scrubber));
    loop {
        match events.next().await.transpose()?.as_deref().map(str::trim) {
            Some("[DONE]") => break,
            None if assembly.has_ended() => break,
            None => return Err(NetError::Lost("the stream ended before the reply did".to_owned())),
            Some("") => {}
            Some(data) => {
                let chunk = parse_untrusted(data)
                    .map_err(|_| NetError::Lost("a part of the stream is not JSON".to_owned()))?;
                sink(&text.push(&assembly.add(chunk)));
            }
        }
    }
    sink(&text.finish());
    let body = scrubber.bytes(assembly.into_body().to_string().as_bytes()).into_owned();
    if body.len() > MAX_REPLY_BYTES {
        return Err(NetError::TooLarge);
    }
    Ok(Response { status: StatusCode::OK, headers: HeaderMap::new(), body })
}

#[derive(Default)]
struct Assembly {
    message: Object,
    /// Each with the index that the server gave it.
    calls: Vec<(Value, Object)>,
    finish_reason: Value,
    usage: Value,
    error: Value,
}

impl Assembly {
    /// Returns the text that this chunk adds to the reply.
    fn add(&mut self, mut chunk: Value) -> String {
        let mut take =
            |pointer: &str| chunk.pointer_mut(pointer).map(Value::take).filter(|it| !it.is_null());
        for (pointer, kept) in [
            ("/usage", &mut self.usage),
            ("/error", &mut self.error),
            ("/choices/0/finish_reason", &mut self.finish_reason),
        ] {
            if let Some(value) = take(pointer) {
                *kept = value;
            }
        }
        let Some(Value::Object(mut delta)) = take("/choices/0/delta") else { return String::new() };
        if let Some(Value::Array(calls)) = delta.shift_remove("tool_calls") {
            for call in calls {
                self.add_call(call);
            }
        }
        if let Some(Value::Array(parts)) = delta.get("content") {
            let text: String = parts.iter().filter_map(|part| part["text"].as_str()).collect();
            delta.insert("content".to_owned(), text.into());
        }
        let text = delta.get("content").and_then(Value::as_str).unwrap_or_default().to_owned();
        merge(&mut self.message, delta);
        text
    }

    /// Some servers leave the index out, or give 0 for every call. A new id is a new call all the same.
    fn add_call(&mut self, piece: Value) {
        let Value::Object(mut piece) = piece else { return };
        let index = piece.shift_remove("index").unwrap_or_default();
        let id = piece.get("id").filter(|id| id.as_str().is_some_and(|it| !it.is_empty()));
        let is_named = |call: &Object| {
            call.get("function")
                .is_some_and(|it| it["name"].as_str().is_some_and(|it| !it.is_empty()))
        };
        let open =
            self.calls.iter_mut().rfind(|(known, _)| *known == index).filter(
                |(_, call)| match id {
                    Some(id) => call.get("id").is_none_or(|known| known == id),
                    None => !(index.is_null() && is_named(&piece) && is_named(call)),
                },
            );
        match open {
            Some((_, call)) => merge(call, piece),
            None => self.calls.push((index, piece)),
        }
    }

    /// Whether the server has said that the reply is over. Otherwise the stream was cut.
    fn has_ended(&self) -> bool {
        !self.finish_reason.is_null() || !self.error.is_null()
    }

    fn into_body(mut self) -> Value {
        self.message.insert(
            "tool_calls".to_owned(),
            self.calls.into_iter().map(|(_, call)| call).collect(),
        );
        let choice = json!({ "message": self.message, "finish_reason": self.finish_reason });
        json!({ "choices": [choice], "usage": self.usage, "error": self.error })
    }
}

fn merge(whole: &mut Object, piece: Object) {
    for (key, value) in piece {
        match (whole.get_mut(&key), value) {
            (_, Value::Null) => {}
            (Some(Value::String(text)), Value::String(more))
                if JOINED.contains(&key.as_str()) || more.is_empty() =>
            {
                text.push_str(&more);
            }
            (Some(Value::Array(items)), Value::Array(more)) => items.extend(more),
            (Some(Value::Object(fields)), Value::Object(more)) => merge(fields, more),
            (_, value) => drop(whole.insert(key, value)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn calls(pieces: &[Value]) -> Vec<String> {
        let mut assembly = Assembly::default();
        for piece in pieces {
            assembly.add(json!({ "choices": [{ "delta": { "tool_calls": [piece] } }] }));
        }
        let show = |(_, call): &(Value, Object)| {
            ["name", "arguments"].map(|key| call["function"][key].as_str().unwrap()).concat()
        };
        assembly.calls.iter().map(show).collect()
    }

    #[test]
    fn calls_are_told_apart_by_index_by_id_or_by_name() {
        let start = |index: Value, id: Value, name: &str| json!({ "index": index, "id": id, "function": { "name": name, "arguments": "{" } });
        let end = |index: Value| json!({ "index": index, "id": "", "function": { "name": "", "arguments": "}" } });
        let (zero, one, none) = (|| json!(0), || json!(1), || Value::Null);
        for pieces in [
            [
                start(zero(), json!("x"), "a"),
                start(one(), json!("y"), "b"),
                end(zero()),
                end(one()),
            ],
            [
                start(zero(), json!("x"), "a"),
                end(zero()),
                start(zero(), json!("y"), "b"),
                end(zero()),
            ],
            [start(none(), none(), "a"), end(none()), start(none(), none(), "b"), end(none())],
        ] {
            assert_eq!(calls(&pieces), ["a{}", "b{}"]);
        }
    }
}
