//! Credentials, and what is taken out of text before anyone or anything else gets it.
//!
//! A known secret is *scrubbed*: destroyed wherever it turns up. Other sensitive text is *masked*
//! in the store, with the original *sealed* beside it so that a run can go on and be replayed.

mod credentials;
mod mask;
mod placeholders;
mod redact;
mod run_credentials;
mod scrub;
mod seal;
mod signature;
mod spellings;
mod stream;

pub use credentials::{Credentials, Exposed};
pub use mask::Masker;
pub use placeholders::{is_masking_of, same_but_for_secrets};
pub use redact::{Parts, Payload, Redacted, Redactor};
pub use run_credentials::RunCredentials;
pub use scrub::{Learned, Scrubbed, Scrubber};
pub use seal::SealingKey;
pub use signature::SigningKey;
pub use stream::StreamScrubber;

use serde_json::Value;

/// Rewrites each string, number and nested key for which `edit` has a replacement. The outermost
/// keys are the host's own field names, so they stay. Returns whether anything changed.
fn edit_text(value: &mut Value, edit: &impl Fn(&str) -> Option<String>) -> bool {
    match value {
        Value::Object(fields) => {
            fields.values_mut().fold(false, |any, it| edit_nested(it, edit) | any)
        }
        other => edit_nested(other, edit),
    }
}

fn edit_nested(value: &mut Value, edit: &impl Fn(&str) -> Option<String>) -> bool {
    let replacement = match value {
        Value::Null | Value::Bool(_) => None,
        Value::Number(number) => edit(&number.to_string()),
        Value::String(text) => edit(text),
        Value::Array(items) => {
            return items.iter_mut().fold(false, |any, it| edit_nested(it, edit) | any);
        }
        Value::Object(fields) => {
            let edits_a_key = fields.keys().any(|key| edit(key).is_some());
            if edits_a_key {
                let renamed = |(key, it): (String, Value)| (edit(&key).unwrap_or(key), it);
                *fields = std::mem::take(fields).into_iter().map(renamed).collect();
            }
            return edit_text(value, edit) | edits_a_key;
        }
    };
    replacement.map(|text| *value = Value::String(text)).is_some()
}
