//! An answer that must fit a JSON Schema.

use serde_json::Value;

use crate::base::error::{Result, bad_input};
use crate::base::json;
use crate::services::tool::Schema;

/// How often a wrong answer is given back.
pub const RETRIES: u32 = 2;
const MAX_SCHEMA_KIB: usize = 256;

pub fn compile(schema: &Value) -> Result<Schema> {
    if json::to_bytes(schema).len() > MAX_SCHEMA_KIB << 10 {
        return Err(bad_input!(
            "the output schema is larger than the limit of {MAX_SCHEMA_KIB} KiB"
        ));
    }
    Schema::new(schema).map_err(|cause| bad_input!("the output schema is not valid: {cause}"))
}

/// Models often put JSON in a Markdown fence.
pub fn unfenced(answer: &str) -> &str {
    let inside = answer.trim().strip_prefix("```").and_then(|it| it.strip_suffix("```"));
    inside.map_or(answer, |it| {
        it.strip_prefix("json").or(it.strip_prefix("JSON")).unwrap_or(it).trim()
    })
}

pub fn parse(answer: &str) -> Result<Value, String> {
    json::parse_untrusted(unfenced(answer)).map_err(|cause| format!("it is not JSON: {cause}"))
}

/// Says what is wrong, so that a model can put it right.
pub fn check(schema: &Schema, answer: &str) -> Result<(), String> {
    let output = parse(answer)?;
    match json::first_inexact_number(answer) {
        Some(_) => Err("it has a number with more digits than can be kept".to_owned()),
        None => schema
            .check(&output)
            .map_err(|cause| format!("its values don't fit the schema: {cause}")),
    }
}
