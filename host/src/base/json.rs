//! JSON from guests and models, and digests of ours.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::sync::{Arc, LazyLock};

use regex::bytes::Regex;
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use serde_json::{Number, Value};

/// Half of what `serde_json` reads, so that a value still parses inside an event inside a bundle.
const MAX_DEPTH: usize = 64;
/// As a tree, each takes about a hundred bytes.
pub const MAX_VALUES: usize = 200_000;
/// `serde_json` replaces an object that has this key with whatever its text parses as.
const RESERVED_KEY: &str = "$serde_json::private::RawValue";

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?s-u)"(?:[^"\\]|\\.)*"?|[\[\]{},]|[0-9-][0-9.eE+-]*"#)
        .expect("the pattern is valid")
});

/// A `T` that must be written as an object. Serde also takes a list of its fields for one.
pub struct Object<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Fields<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Fields<T> {
            type Value = T;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<T, A::Error> {
                T::deserialize(MapAccessDeserializer::new(fields))
            }
        }

        deserializer.deserialize_map(Fields(PhantomData)).map(Self)
    }
}

/// For a field that is a list of such.
pub fn objects<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    field: D,
) -> Result<Vec<T>, D::Error> {
    Ok(Vec::<Object<T>>::deserialize(field)?.into_iter().map(|it| it.0).collect())
}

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

/// The first number in this JSON that would have another value once it is parsed and written again.
pub fn first_inexact_number(text: &str) -> Option<&str> {
    /// Many programs print a double with this many digits, of which the last means nothing.
    const PRINTED_DOUBLE: usize = 17;
    /// A double keeps any number that is written this short and has no exponent.
    const ALWAYS_EXACT: usize = 15;
    let digits = |number: &str| {
        let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
        mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
    };
    let tokens = TOKEN.find_iter(text.as_bytes()).filter_map(|token| text.get(token.range()));
    tokens
        .filter(|token| {
            !token.starts_with('"') && (token.len() > ALWAYS_EXACT || token.contains(['e', 'E']))
        })
        .filter(|token| {
            let has_a_fraction = token
                .parse::<f64>()
                .is_ok_and(|it| it.is_normal() && it.abs() < 1e12 && it.fract() != 0.0);
            !(has_a_fraction && digits(token).len() <= PRINTED_DOUBLE)
        })
        .find(|token| {
            token.parse::<Number>().is_ok_and(|parsed| digits(&parsed.to_string()) != digits(token))
        })
}

/// Rewrites each escape of half a UTF-16 pair, which no Rust text can hold. JavaScript and Python write
/// one where a text was cut inside an emoji.
pub fn with_lone_halves(text: &str, instead: impl Fn(u16) -> char) -> Cow<'_, str> {
    static ESCAPE: LazyLock<regex::Regex> = LazyLock::new(|| {
        regex::Regex::new(r"\\(?:\\|u[dD][89abAB][[:xdigit:]]{2}\\u[dD][c-fC-F][[:xdigit:]]{2}|u([dD][89a-fA-F][[:xdigit:]]{2}))").expect("the pattern is valid")
    });
    if !text.contains("\\ud") && !text.contains("\\uD") {
        return text.into();
    }
    ESCAPE.replace_all(text, |found: &regex::Captures| {
        let half = found.get(1).and_then(|it| u16::from_str_radix(it.as_str(), 16).ok());
        half.map_or_else(|| found[0].to_owned(), |half| instead(half).to_string())
    })
}

/// With U+FFFD for [each lone half](with_lone_halves).
pub fn without_lone_halves(text: &str) -> Cow<'_, str> {
    with_lone_halves(text, |_| char::REPLACEMENT_CHARACTER)
}

/// What the value of a schema's `$ref` points to, if that is in `root`.
pub fn referred<'a>(root: &'a Value, reference: &Value) -> Option<&'a Value> {
    let pointer = percent_encoding::percent_decode_str(reference.as_str()?.strip_prefix('#')?);
    root.pointer(&pointer.decode_utf8_lossy())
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

/// One object with the fields of both. None unless each is an object that has some.
pub fn join(first: &RawValue, second: &RawValue) -> Option<Arc<RawValue>> {
    let fields = [first.get().strip_suffix('}')?, second.get().strip_prefix('{')?];
    RawValue::from_string(fields.join(",")).ok().map(Into::into)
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_number_that_would_change_is_found() {
        for number in
            ["1.000000000000000001", "9007199254740993.0", "1e-400", "0.12345678901234567891"]
        {
            assert_eq!(first_inexact_number(&format!(r#"{{"a": [1, {number}]}}"#)), Some(number));
        }
        let exact = r#"[19.90, 1e3, 100.000000000000000000, 18446744073709551615, true, "1.000000000000000001"]"#;
        assert_eq!(first_inexact_number(exact), None);
    }

    #[test]
    fn only_a_lone_half_is_replaced() {
        let mended = without_lone_halves(r#""\ud83d\ude00 \\ud83d \uD83D \ude00""#);
        assert_eq!(
            serde_json::from_str::<String>(&mended).unwrap(),
            "😀 \\ud83d \u{fffd} \u{fffd}"
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_double_is_exact_as_programs_print_it(number in prop::num::f64::NORMAL) {
            for text in [format!("{number:e}"), Value::from(number).to_string()] {
                prop_assert_eq!(first_inexact_number(&text), None);
            }
        }
    }
}
