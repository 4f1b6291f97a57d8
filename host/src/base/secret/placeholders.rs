//! Whether redacted data could have come from some other data.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

static SCRUBBED: LazyLock<Regex> = LazyLock::new(|| gap(&regex::escape(super::scrub::REPLACEMENT)));
static MASKED: LazyLock<Regex> = LazyLock::new(|| gap(r"\[[^\[\]]*:[0-9a-f]{12}\]"));

fn gap(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

/// Equal, but for where either has had a secret scrubbed. Which secrets are known can change between
/// two passes through a run.
pub fn same_but_for_secrets(a: &Value, b: &Value) -> bool {
    a == b || fits(a, b, &SCRUBBED) || fits(b, a, &SCRUBBED)
}

pub fn is_masking_of(masked: &Value, original: &Value) -> bool {
    fits(masked, original, &MASKED)
}

fn fits(gapped: &Value, whole: &Value, gap: &Regex) -> bool {
    match (gapped, whole) {
        (Value::String(gapped), Value::String(whole)) => text_fits(gapped, whole, gap),
        (Value::String(gapped), Value::Number(whole)) => {
            gap.is_match(gapped) && text_fits(gapped, &whole.to_string(), gap)
        }
        (Value::Array(gapped), Value::Array(whole)) => {
            gapped.len() == whole.len() && gapped.iter().zip(whole).all(|(a, b)| fits(a, b, gap))
        }
        (Value::Object(gapped), Value::Object(whole)) => {
            gapped.len() == whole.len()
                && gapped
                    .iter()
                    .zip(whole)
                    .all(|(a, b)| text_fits(a.0, b.0, gap) && fits(a.1, b.1, gap))
        }
        _ => gapped == whole,
    }
}

fn text_fits(gapped: &str, whole: &str, gap: &Regex) -> bool {
    let pieces: Vec<&str> = gap.split(gapped).collect();
    let [first, middle @ .., last] = &pieces[..] else { return gapped == whole };
    let inside = whole.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    inside
        .and_then(|inside| {
            middle.iter().try_fold(inside, |rest, piece| Some(rest.split_once(piece)?.1))
        })
        .is_some()
}
