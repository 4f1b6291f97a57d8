//! Puts a streamed chat completion together, in the form that a whole one has.

use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use http::{HeaderMap, StatusCode};
use serde_json::{Map, Value, json};

use super::calls::Calls;
use super::merge::merge;
use super::{MAX_REPLY_BYTES, wire};
use crate::base::json::{parse_untrusted, with_lone_halves};
use crate::base::net::{self, Arriving, NetError, Response};
use crate::base::secret::{Scrubber, StreamScrubber};

type Object = Map<String, Value>;

/// Fields of a piece that are no part of the message, and that servers refuse in one.
const OF_THE_PIECE: &[&str] = &["channel", "index", "logprobs", "token_id", "token_ids"];
/// Each token comes in a few hundred bytes of its own.
const MAX_STREAM_BYTES: usize = 16 * MAX_REPLY_BYTES;
/// While a reply is put together, the last 2,048 private code points stand for the halves of UTF-16 pairs.
const FIRST_HALF: u32 = 0x10_F800;

/// Gives `sink` the text as it comes, and returns the response that the whole reply would have been.
pub async fn read(
    arriving: Arriving,
    longest_silence: Duration,
    scrubber: &Scrubber,
    sink: &(impl Fn(&str) + Sync),
) -> Result<Response, NetError> {
    let mut events = pin!(arriving.events(longest_silence, net::up_to(MAX_STREAM_BYTES)));
    let (mut assembly, mut text) = (Assembly::default(), StreamScrubber::new(scrubber));
    while assembly.error.is_null() {
        let Some(event) = events.next().await.transpose()? else {
            if assembly.finish_reason.is_null() {
                return Err(NetError::Lost("the stream ended before the reply did".to_owned()));
            }
            break;
        };
        match event.data.as_deref().map(str::trim).unwrap_or_default() {
            "[DONE]" => break,
            "" => {}
            data => {
                let chunk =
                    parse_untrusted(&wire::with_exact_arguments(&with_lone_halves(data, stand_in)));
                match (chunk, event.event.as_deref()) {
                    (chunk, Some("error")) => assembly.fail(chunk.unwrap_or_else(|_| data.into())),
                    (Ok(chunk), _) => sink(&text.push(&assembly.add(chunk))),
                    (Err(_), _) => {
                        return Err(NetError::Lost("a part of the stream is not JSON".to_owned()));
                    }
                }
            }
        }
    }
    sink(&(text.push(&join_halves(&assembly.held_half)) + &text.finish()));
    // The server had taken the request, so an error that does not say otherwise is the server's own.
    let status = match &assembly.error {
        Value::Null => StatusCode::OK,
        error => net::status_in(error).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
    };
    let body =
        scrubber.bytes(join_halves(&assembly.into_body().to_string()).as_bytes()).into_owned();
    if body.len() > MAX_REPLY_BYTES {
        return Err(NetError::TooLarge);
    }
    Ok(Response { status, headers: HeaderMap::new(), body })
}

fn stand_in(half: u16) -> char {
    char::from_u32(FIRST_HALF + u32::from(half & 0x7ff)).unwrap_or(char::REPLACEMENT_CHARACTER)
}

fn half_behind(character: char) -> Option<u16> {
    u16::try_from(u32::from(character).checked_sub(FIRST_HALF)?).ok().map(|it| 0xd800 + it)
}

/// A server in JavaScript may put the two halves of an emoji in two pieces.
fn join_halves(text: &str) -> String {
    let mut units = Vec::with_capacity(text.len());
    for character in text.chars() {
        match half_behind(character) {
            Some(half) => units.push(half),
            None => units.extend_from_slice(character.encode_utf16(&mut [0; 2])),
        }
    }
    String::from_utf16_lossy(&units)
}

#[derive(Default)]
struct Assembly {
    message: Object,
    calls: Calls,
    /// The end of the text so far, if that is the first half of a pair.
    held_half: String,
    has_had_a_delta: bool,
    finish_reason: Value,
    usage: Value,
    error: Value,
}

impl Assembly {
    fn fail(&mut self, mut said: Value) {
        self.error =
            said.get_mut("error").map(Value::take).filter(|it| !it.is_null()).unwrap_or(said);
    }

    /// Returns the text that this chunk adds to the reply.
    fn add(&mut self, mut chunk: Value) -> String {
        if !chunk["error"].is_null() || chunk["object"] == "error" {
            self.fail(chunk);
            return String::new();
        }
        if chunk["usage"].is_object() {
            self.usage = chunk["usage"].take();
        }
        // With `n` among the parameters, other choices come in between.
        let choices = chunk.get_mut("choices").and_then(Value::as_array_mut).into_iter().flatten();
        let mut choices = choices.filter_map(Value::as_object_mut);
        let Some(choice) =
            choices.find(|it| it.get("index").and_then(Value::as_u64).unwrap_or(0) == 0)
        else {
            return String::new();
        };
        let mut take = |key| choice.shift_remove(key).filter(|it| !it.is_null() && it != "");
        if let Some(reason) = take("finish_reason") {
            self.finish_reason = reason;
        }
        if let Some(error) = take("error") {
            self.error = error;
        }
        // A whole message stands in for the deltas, or else repeats them.
        let delta = take("delta").or_else(|| take("message").filter(|_| !self.has_had_a_delta));
        let Some(Value::Object(delta)) = delta else { return String::new() };
        self.has_had_a_delta = true;
        self.add_delta(delta)
    }

    fn add_delta(&mut self, mut delta: Object) -> String {
        delta.retain(|key, _| !OF_THE_PIECE.contains(&key.as_str()));
        if let Some(Value::Array(calls)) = delta.shift_remove("tool_calls") {
            for call in calls {
                if let Value::Object(piece) = call {
                    self.calls.add(piece);
                }
            }
        }
        if let Some(Value::Array(parts)) = delta.get("content") {
            delta.insert("content".to_owned(), wire::text_of(parts).into());
        }
        let mut text = std::mem::take(&mut self.held_half);
        text.push_str(delta.get("content").and_then(Value::as_str).unwrap_or_default());
        if text.chars().next_back().and_then(half_behind).is_some_and(|half| half < 0xdc00) {
            self.held_half.extend(text.pop());
        }
        merge(&mut self.message, delta);
        join_halves(&text)
    }

    fn into_body(mut self) -> Value {
        self.message.insert("tool_calls".to_owned(), self.calls.into_json());
        let choice = json!({ "message": self.message, "finish_reason": self.finish_reason });
        json!({ "choices": [choice], "usage": self.usage, "error": self.error })
    }
}
