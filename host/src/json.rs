//! JSON from guests and models, and digests of ours.

use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

/// Half of what `serde_json` reads, so that a value still parses inside an event inside a bundle.
const MAX_DEPTH: usize = 64;

/// Parses JSON that the host will embed in JSON of its own.
pub fn parse_untrusted(text: &str) -> Result<Value, String> {
    let value = serde_json::from_str(text).map_err(|error| error.to_string())?;
    if depth(&value) > MAX_DEPTH {
        return Err(format!("nested more than {MAX_DEPTH} deep"));
    }
    Ok(value)
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// For the host's own types, whose maps all have string keys.
pub fn to_value(value: &impl Serialize) -> Value {
    serde_json::to_value(value).expect("the host's types serialise as JSON")
}

pub fn to_raw(value: &Value) -> Arc<RawValue> {
    serde_json::value::to_raw_value(value).expect("a JSON value serialises").into()
}

pub fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("the host's types serialise as JSON")
}

pub fn digest_of(value: &impl Serialize) -> String {
    digest(&to_bytes(value))
}

/// BLAKE3, in hex.
pub fn digest(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex().to_string()
}
