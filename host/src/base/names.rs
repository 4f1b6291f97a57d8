//! Closed sets of names, and what to say when one is mistyped.

/// Whether two keys are one to a JSON reader that ignores letter case, as Go's does.
pub fn are_alike(one: &str, other: &str) -> bool {
    let fold = |name: &str| name.to_lowercase().to_uppercase();
    fold(one) == fold(other)
}

/// For the name of a value of context, or of a user's credential.
pub fn check_plain(what: &str, name: &str) -> Result<(), String> {
    const MAX_BYTES: usize = 64;
    let is_plain = name.bytes().all(|it| it.is_ascii_alphanumeric() || b"_-".contains(&it));
    // Not quoted back: it may be the secret itself.
    (is_plain && (1..=MAX_BYTES).contains(&name.len())).then_some(()).ok_or_else(|| {
        format!("the name of {what} must be 1 to {MAX_BYTES} letters, digits, `_` or `-`")
    })
}

/// Whether one may well be a slip for the other.
pub fn are_near(one: &str, other: &str) -> bool {
    likeness(one, other) > 0.85
}

fn likeness(one: &str, other: &str) -> f64 {
    strsim::jaro_winkler(&one.to_lowercase(), &other.to_lowercase())
}

/// Whether one says the opposite of the other, as `untrusted` and `min_steps` do of `trusted` and `max_steps`.
fn are_opposed(one: &str, other: &str) -> bool {
    const NEGATIONS: &[&str] = &["un", "no", "not", "non", "dis", "never", "dont", "without"];
    const PAIRS: &[(&str, &str)] = &[
        ("min", "max"),
        ("read", "write"),
        ("input", "output"),
        ("allow", "deny"),
        ("include", "exclude"),
        ("enable", "disable"),
        ("before", "after"),
        ("accept", "reject"),
    ];
    let letters = |name: &str| name.to_lowercase().replace(['_', '-'], "");
    let (one, other) = (letters(one), letters(other));
    let denies = |one: &str, other: &str| {
        let is_negation = |word: &&str| {
            one.contains(word)
                && !other.contains(word)
                && are_near(&one.replacen(word, "", 1), other)
                && one.len() >= other.len() + word.len()
        };
        let is_one_of_a_pair = |(this, that): &(&str, &str)| {
            one.contains(this)
                && !one.contains(that)
                && other.contains(that)
                && !other.contains(this)
        };
        NEGATIONS.iter().any(is_negation) || PAIRS.iter().any(is_one_of_a_pair)
    };
    denies(&one, &other) || denies(&other, &one)
}

/// Says which valid name was probably meant, or lists them all.
pub fn suggest<'a>(typed: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    let valid: Vec<&str> = valid.into_iter().collect();
    // Comparing takes time by the product of the lengths.
    let typed = &typed[..typed.floor_char_boundary(256)];
    let likeness = |name: &str| likeness(typed, name);
    match valid.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        None => "There are none".to_owned(),
        Some(nearest) if likeness(nearest) > 0.75 && !are_opposed(typed, nearest) => {
            format!("Did you mean `{nearest}`?")
        }
        Some(_) => format!("Use one of: {}", valid.join(", ")),
    }
}

/// Turns serde's "unknown field `a`, expected one of `b`, `c`" into a suggestion. Serde offers the
/// valid names in no other form.
pub fn explain_serde(message: &str) -> String {
    let Some((typed, valid)) =
        message.strip_prefix("unknown field `").and_then(|rest| rest.rsplit_once("`, expected "))
    else {
        return message
            .replace("expected usize", "expected a whole number, 0 or more")
            .replace("expected u64", "expected a whole number, 0 or more")
            .replace("expected u32", "expected a whole number, 0 or more")
            .replace("expected a sequence", "expected a list")
            .replace("expected u16", "expected a whole number from 0 to 65535");
    };
    format!("unknown key `{typed}`. {}", suggest(typed, valid.split('`').skip(1).step_by(2)))
}

/// What is wrong with some JSON, without its line, which the caller may count otherwise.
pub fn explain_json(error: &serde_json::Error) -> String {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    if !error.is_data() {
        format!("not JSON at column {}: {cause}", error.column())
    } else if cause.starts_with("invalid ") {
        // These name no key.
        format!("at column {}, {}", error.column(), explain_serde(cause))
    } else {
        explain_serde(cause)
    }
}

/// An enum that reads and prints as one of a fixed set of names. Letter case is ignored on reading.
macro_rules! named_enum {
    ($(#[$meta:meta])* $vis:vis enum $name:ident as $what:literal {
        $($(#[$variant_meta:meta])* $variant:ident = $text:literal,)+
    }) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $(#[$meta])*
        $vis enum $name { $($(#[$variant_meta])* $variant,)+ }

        impl $name {
            /// Every value, in order.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Its name in JSON and in a manifest.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $text,)+ }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::base::error::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let known = Self::ALL.iter().find(|it| it.as_str().eq_ignore_ascii_case(text.trim()));
                known.copied().ok_or_else(|| {
                    let fix = $crate::base::names::suggest(text, [$($text),+]);
                    $crate::base::error::bad_input!("unknown {} `{text}`. {fix}", $what)
                })
            }
        }

        #[cfg(test)]
        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({ "enum": [$($text),+] })
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(self.as_str())
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use named_enum;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hint_never_offers_the_opposite() {
        for (typed, valid) in [
            ("untrusted", "trusted"),
            ("not_trusted", "trusted"),
            ("no_stream", "stream"),
            ("min_steps", "max_steps"),
            ("disallow", "allow"),
            ("toolsCalled", "toolsNotCalled"),
            ("approval_not_required", "approval_required"),
        ] {
            assert_eq!(suggest(typed, [valid]), format!("Use one of: {valid}"));
        }
        for (typed, valid) in
            [("trustd", "trusted"), ("max_step", "max_steps"), ("unkown", "unknown")]
        {
            assert_eq!(suggest(typed, [valid]), format!("Did you mean `{valid}`?"));
        }
    }
}
