//! Adds a piece of a streamed message to what has come so far.

use serde_json::Value;

use crate::services::model::protocol::Object;

/// Fields that arrive in pieces. Servers repeat the others, such as `role`, `id` and `signature`.
const JOINED: &[&str] = &[
    "content",
    "refusal",
    "reasoning",
    "reasoning_content",
    "reasoning_text",
    "text",
    "summary",
    "thinking",
];

pub(super) fn merge(whole: &mut Object, piece: Object) {
    for (key, value) in piece {
        match (whole.get_mut(&key), value) {
            (_, Value::Null) => {}
            (Some(Value::String(text)), Value::String(more))
                if JOINED.contains(&key.as_str()) || more.is_empty() =>
            {
                text.push_str(&more);
            }
            (Some(Value::Array(blocks)), Value::Array(more)) => add_blocks(blocks, more),
            (None, Value::Array(more)) => {
                let mut blocks = Vec::new();
                add_blocks(&mut blocks, more);
                whole.insert(key, blocks.into());
            }
            (Some(Value::Object(fields)), Value::Object(more)) => merge(fields, more),
            (_, value) => drop(whole.insert(key, value)),
        }
    }
}

fn add_blocks(blocks: &mut Vec<Value>, pieces: Vec<Value>) {
    for piece in pieces {
        add_block(blocks, piece);
    }
}

/// A block of reasoning comes in pieces, and then its signature, which holds only for the whole.
fn add_block(blocks: &mut Vec<Value>, piece: Value) {
    let goes_on = |open: &Value| {
        let is_text = ["reasoning.text", "reasoning.summary", "thinking"]
            .iter()
            .any(|it| open["type"] == *it);
        let is_signed = open["signature"].as_str().is_some_and(|it| !it.is_empty());
        let is_unlike = |key: &&str| {
            !piece[*key].is_null() && !open[*key].is_null() && piece[*key] != open[*key]
        };
        is_text
            && !["type", "index", "id"].iter().any(is_unlike)
            && (!is_signed || piece["signature"] == open["signature"])
    };
    match (blocks.last_mut().filter(|open| goes_on(open)), piece) {
        (Some(Value::Object(open)), Value::Object(piece)) => merge(open, piece),
        (_, piece) => blocks.push(piece),
    }
}
