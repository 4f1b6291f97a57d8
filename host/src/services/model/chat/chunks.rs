//! Puts a streamed chat completion together, in the form that a whole one has.

use serde_json::{Value, json};

use super::calls::Calls;
use super::merge::merge;
use super::{Assembly, Object, text_of};

/// Fields of a piece that are no part of the message, and that servers refuse in one.
const OF_THE_PIECE: &[&str] = &["channel", "index", "logprobs", "token_id", "token_ids"];

#[derive(Default)]
pub struct Chunks {
    message: Object,
    calls: Calls,
    has_had_a_delta: bool,
    finish_reason: Value,
    usage: Value,
    error: Value,
}

impl Assembly for Chunks {
    fn add(&mut self, mut chunk: Value) -> String {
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

    fn has_ended(&self) -> bool {
        !self.error.is_null()
    }

    fn is_whole(&self) -> bool {
        !self.finish_reason.is_null()
    }

    fn may_end_with_done(&self) -> bool {
        true
    }

    fn into_body(mut self: Box<Self>) -> Value {
        self.message.insert("tool_calls".to_owned(), self.calls.into_json());
        let choice = json!({ "message": self.message, "finish_reason": self.finish_reason });
        json!({ "choices": [choice], "usage": self.usage, "error": self.error })
    }
}

impl Chunks {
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
            delta.insert("content".to_owned(), text_of(parts).into());
        }
        let text = delta.get("content").and_then(Value::as_str).unwrap_or_default().to_owned();
        merge(&mut self.message, delta);
        text
    }
}
