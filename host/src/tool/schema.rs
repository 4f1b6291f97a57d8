//! Checks a call's arguments against its tool's JSON Schema.

use jsonschema::Validator;
use serde_json::Value;

const MAX_ERRORS_SHOWN: usize = 5;

pub struct Schema(Validator);

impl Schema {
    /// A `$ref` to a file or a URL is an error: nothing is fetched.
    pub fn new(schema: &Value) -> Result<Self, String> {
        if !schema.is_object() {
            return Err("it must be a JSON object".to_owned());
        }
        jsonschema::options().offline().build(schema).map(Self).map_err(|cause| cause.to_string())
    }

    /// Says what is wrong, so that a model can put it right.
    pub fn check(&self, arguments: &Value) -> Result<(), String> {
        if self.0.is_valid(arguments) {
            return Ok(());
        }
        // Masked, because the value may be large, and the agent has it already.
        let describe = |error: jsonschema::ValidationError| match error.instance_path().as_str() {
            "" => error.masked().to_string(),
            path => format!("at {path}: {}", error.masked()),
        };
        Err(self
            .0
            .iter_errors(arguments)
            .take(MAX_ERRORS_SHOWN)
            .map(describe)
            .collect::<Vec<_>>()
            .join("; "))
    }
}
