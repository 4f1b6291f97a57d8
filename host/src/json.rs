//! JSON from guests and models, and digests of ours.

use std::sync::{Arc, LazyLock};

use regex::bytes::Regex;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Number, Value};

/// Half of what `serde_json` reads, so that a value still parses inside an event inside a bundle.
const MAX_DEPTH: usize = 64;
/// As a tree, each takes about a hundred bytes.
pub const MAX_VALUES: usize = 200_000;
/// `serde_json` replaces an object that has this key with whatever its text parses as.
const RESERVED_KEY: &str = "$serde_json::private::RawValue";

/// As [`parse_untrusted`], for a tool's arguments, which must reach it as the agent meant them.
pub fn parse_arguments(text: &str) -> Result<Value, String> {
    if Shape::of(text).has_huge_integer {
        return Err("a whole number is too large to keep exactly. Send it as a string".to_owned());
    }
    parse_untrusted(text)
}

/// Parses JSON that the host will embed in JSON of its own.
pub fn parse_untrusted(text: &str) -> Result<Value, String> {
    let shape = Shape::of(text);
    if shape.depth > MAX_DEPTH {
        Err(format!("nested more than {MAX_DEPTH} deep"))
    } else if shape.values > MAX_VALUES {
        Err(format!("more than {MAX_VALUES} values"))
    } else if shape.has_reserved_key {
        Err(format!("the key {RESERVED_KEY} is reserved"))
    } else {
        serde_json::from_str(text).map_err(|error| error.to_string())
    }
}

/// About how many values the text would parse into.
pub fn count_values(text: &str) -> usize {
    Shape::of(text).values
}

/// What must be known before parsing, since the parser has no limits to set.
#[derive(Default)]
struct Shape {
    depth: usize,
    values: usize,
    has_huge_integer: bool,
    has_reserved_key: bool,
}

impl Shape {
    fn of(text: &str) -> Self {
        static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"(?s-u)"(?:[^"\\]|\\.)*"?|[\[\]{},]|[0-9-][0-9.eE+-]*"#)
                .expect("the pattern is valid")
        });
        let (mut shape, mut depth) = (Self::default(), 0_usize);
        for token in TOKEN.find_iter(text.as_bytes()).map(|token| token.as_bytes()) {
            match token {
                b"[" | b"{" => (depth, shape.values) = (depth + 1, shape.values + 1),
                b"]" | b"}" => depth = depth.saturating_sub(1),
                b"," => shape.values += 1,
                [b'"', b'$' | b'\\', ..] => {
                    shape.has_reserved_key |=
                        serde_json::from_slice::<String>(token).is_ok_and(|it| it == RESERVED_KEY);
                }
                [b'"', ..] => {}
                number
                    if number.iter().all(|byte| byte.is_ascii_digit() || *byte == b'-')
                        && number.len() > 18 =>
                {
                    shape.has_huge_integer |=
                        serde_json::from_slice::<Number>(number).is_ok_and(|it| it.is_f64());
                }
                _ => {}
            }
            shape.depth = shape.depth.max(depth);
            if shape.depth > MAX_DEPTH || shape.values > MAX_VALUES {
                break;
            }
        }
        shape
    }
}

/// For the host's own types, whose maps all have string keys.
pub fn to_value(value: &impl Serialize) -> Value {
    serde_json::to_value(value).expect("the host's types serialise as JSON")
}

pub fn to_raw(value: &impl Serialize) -> Arc<RawValue> {
    serde_json::value::to_raw_value(value).expect("the host's types serialise as JSON").into()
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
