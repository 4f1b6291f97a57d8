//! Destroys known secrets, by value, in the spellings that they come back in.

use std::borrow::Cow;
use std::fmt::Write;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use regex_automata::MatchKind;
use regex_automata::hybrid::dfa::DFA;
use regex_automata::meta::Regex;
use regex_automata::nfa::thompson;
use regex_automata::util::syntax;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::base::error::{Result, bad_input};
use crate::base::json;

pub(super) const REPLACEMENT: &str = "[redacted]";
/// Anything shorter turns up in ordinary text all the time.
const SHORTEST_SECRET: usize = 6;
/// Each byte takes a few kilobytes in the pattern.
const MAX_BYTES_IN_ALL: usize = 64 << 10;

/// Has no `Debug`, which would print the secrets.
#[derive(Default)]
pub struct Scrubber {
    /// Compiled on first use, which takes milliseconds.
    pattern: Option<(String, OnceLock<Regex>)>,
    lowercase: Vec<String>,
    /// The same pattern, in a form that can say whether a text may be the start of a match.
    automaton: OnceLock<Option<DFA>>,
}

/// JSON without known secrets. Only a [`Scrubber`] can make one.
pub struct Scrubbed {
    text: Arc<RawValue>,
    pub has_changed: bool,
}

impl Scrubbed {
    pub fn text(&self) -> &Arc<RawValue> {
        &self.text
    }
}

impl Scrubber {
    pub fn covers(secret: &str) -> bool {
        secret.len() >= SHORTEST_SECRET
    }

    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        // A header's value may be `Basic abc…`, and a server may echo the last part alone.
        let parts = |secret: &'a str| [Some(secret), secret.split_once(' ').map(|(_, rest)| rest)];
        // A log may hold a key's lines apart. The marks around one stay, since masking goes by them.
        let lines = |secret: &'a str| {
            secret
                .lines()
                .map(str::trim)
                .filter(move |it| *it != secret && !it.starts_with("-----"))
        };
        let mut secrets: Vec<&str> = secrets
            .into_iter()
            .flat_map(|it| parts(it).into_iter().flatten().chain(lines(it)))
            .filter(|it| Self::covers(it))
            .collect();
        // The first alternative wins, and one secret may start with another.
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        let lowercase = secrets.iter().map(|secret| secret.to_ascii_lowercase()).collect();
        if secrets.iter().map(|secret| secret.len()).sum::<usize>() > MAX_BYTES_IN_ALL {
            return Err(bad_input!(
                "the credentials are too long to scrub: the limit is {} KiB in all, and one of several words or lines counts up to three times",
                MAX_BYTES_IN_ALL >> 10
            ));
        }
        let spellings: Vec<String> = secrets.into_iter().flat_map(spellings).collect();
        let pattern = (!spellings.is_empty()).then(|| (spellings.join("|"), OnceLock::new()));
        Ok(Self { pattern, lowercase, automaton: OnceLock::new() })
    }

    /// Does now what the first text would have to wait for.
    pub fn warm_up(&self) {
        self.pattern();
    }

    fn pattern(&self) -> Option<&Regex> {
        let (source, compiled) = self.pattern.as_ref()?;
        Some(compiled.get_or_init(|| {
            // With so many spellings, a prefilter takes long to build and skips nothing faster.
            let config =
                Regex::config().auto_prefilter(false).utf8_empty(false).nfa_size_limit(None);
            let built = Regex::builder().configure(config).syntax(over_bytes()).build(source);
            // The regex crate's own error would quote the pattern.
            built.unwrap_or_else(|_| unreachable!("each character of a secret is escaped"))
        }))
    }

    /// None where there are no secrets, and an error where they are too long for one.
    pub(super) fn automaton(&self) -> Result<Option<&DFA>, ()> {
        let Some((pattern, _)) = &self.pattern else { return Ok(None) };
        let build = || {
            DFA::builder()
                .configure(DFA::config().match_kind(MatchKind::All).skip_cache_capacity_check(true))
                .syntax(over_bytes())
                .thompson(thompson::Config::new().utf8(false))
                .build(pattern.as_str())
                .ok()
        };
        self.automaton.get_or_init(build).as_ref().map(Some).ok_or(())
    }

    pub fn finds(&self, bytes: &[u8]) -> bool {
        self.pattern().is_some_and(|pattern| pattern.is_match(bytes))
    }

    /// False only if no string or number in this JSON text has a secret. Escapes can hide one.
    fn may_find_in_json(&self, text: &str) -> bool {
        self.pattern.is_some() && (text.contains('\\') || self.finds(text.as_bytes()))
    }

    /// For header names, which arrive in lower case however they were sent.
    pub fn finds_in_any_case(&self, lowercase: &str) -> bool {
        self.lowercase.iter().any(|secret| lowercase.contains(secret))
    }

    pub(super) fn spans<'a>(&'a self, bytes: &'a [u8]) -> impl Iterator<Item = Range<usize>> + 'a {
        self.pattern()
            .into_iter()
            .flat_map(move |pattern| pattern.find_iter(bytes))
            .map(|it| it.range())
    }

    pub fn bytes<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        let (mut scrubbed, mut rest) = (Vec::new(), 0);
        for span in self.spans(bytes) {
            scrubbed.extend_from_slice(&bytes[rest..span.start]);
            scrubbed.extend_from_slice(REPLACEMENT.as_bytes());
            rest = span.end;
        }
        if rest == 0 {
            return Cow::Borrowed(bytes);
        }
        scrubbed.extend_from_slice(&bytes[rest..]);
        Cow::Owned(scrubbed)
    }

    pub fn text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        match self.bytes(text.as_bytes()) {
            Cow::Borrowed(_) => Cow::Borrowed(text),
            Cow::Owned(bytes) => Cow::Owned(String::from_utf8_lossy(&bytes).into_owned()),
        }
    }

    pub fn clean(&self, data: &impl Serialize) -> Scrubbed {
        let text = json::to_raw(data);
        // Most data has nothing to remove, and one pass over its text shows that.
        if !self.may_find_in_json(text.get()) {
            return Scrubbed { text, has_changed: false };
        }
        let mut tree = json::to_value(data);
        let has_changed = self.json(&mut tree);
        Scrubbed { text: json::to_raw(&tree), has_changed }
    }

    pub fn value(&self, data: &impl Serialize) -> Value {
        let mut tree = json::to_value(data);
        self.json(&mut tree);
        tree
    }

    /// Returns whether anything changed.
    pub fn json(&self, value: &mut Value) -> bool {
        self.pattern.is_some()
            && super::edit_text(value, &|text| match self.text(text) {
                Cow::Borrowed(_) => None,
                Cow::Owned(scrubbed) => Some(scrubbed),
            })
    }
}

fn over_bytes() -> syntax::Config {
    syntax::Config::new().unicode(false).utf8(false)
}

/// Patterns for the secret as text, and inside base64 at each of the three possible offsets.
fn spellings(secret: &str) -> Vec<String> {
    let mut patterns = vec![secret.chars().map(escapable).collect::<String>()];
    for offset in 0..3 {
        let encoded = STANDARD_NO_PAD.encode([&[0; 2][..offset], secret.as_bytes()].concat());
        // The characters at either end also depend on the bytes around the secret.
        let own = &encoded[(offset * 8).div_ceil(6)..(offset + secret.len()) * 8 / 6];
        let symbols: Vec<String> = own.chars().map(base64_symbol).collect();
        patterns.push(symbols.join(r"(?:\r?\n|(?:\\r)?\\n)?"));
    }
    patterns
}

fn base64_symbol(symbol: char) -> String {
    match symbol {
        '+' => format!("(?:-|{})", escapable('+')),
        '/' => format!("(?:_|{})", escapable('/')),
        other => other.to_string(),
    }
}

/// One character as itself, URL-encoded, JSON-escaped or as an HTML entity. Encoders disagree on
/// which characters they escape, so each character has the choice.
fn escapable(character: char) -> String {
    let (mut itself, mut url, mut json) = (String::new(), String::new(), String::new());
    for byte in character.encode_utf8(&mut [0; 4]).bytes() {
        let _ = write!(itself, r"\x{byte:02x}");
        let _ = write!(url, "%(?:25)?{byte:02x}");
    }
    for unit in character.encode_utf16(&mut [0; 2]) {
        let _ = write!(json, r"\\+u{unit:04x}");
    }
    let short = match character {
        '"' => r#"|\\+"|&quot;"#,
        '\\' => r"|\\{2,4}",
        '/' => r"|\\+/",
        '\n' => r"|\\+n",
        '\r' => r"|\\+r",
        '\t' => r"|\\+t",
        ' ' => r"|\+",
        '&' => "|&amp;",
        '<' => "|&lt;",
        '>' => "|&gt;",
        _ => "",
    };
    let code = u32::from(character);
    let html = if character.is_ascii_alphanumeric() {
        String::new()
    } else {
        format!("|&#0*{code};|&#x0*{code:x};")
    };
    // Escapes first: where the character starts its own escape, the longer reading must win.
    format!("(?:(?i:{url}|{json}{html}){short}|{itself})")
}

#[cfg(test)]
mod tests {
    use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_spelling_of_a_secret_survives(secret in "[!-~é]{8,40}", before in "[a-z ]{0,9}", after in "[a-z ]{0,9}") {
            let scrubber = Scrubber::new([secret.as_str()]).unwrap();
            let json = Value::from(secret.as_str()).to_string();
            let json = &json[1..json.len() - 1];
            let form: String = url::form_urlencoded::byte_serialize(secret.as_bytes()).collect();
            let every_byte = secret.bytes().fold(String::new(), |text, byte| text + &format!("%{byte:02x}"));
            for spelling in [&secret, json, &json.replace('/', "\\/").replace('é', "\\u00E9"), &form, &every_byte] {
                let text = format!("{before} {spelling} {after}");
                prop_assert_eq!(scrubber.text(&text), format!("{before} {REPLACEMENT} {after}"));
            }

            let plain = format!("{before}{secret}{after}");
            let standard = STANDARD.encode(&plain);
            let wrapped: Vec<_> = standard.as_bytes().chunks(16).map(String::from_utf8_lossy).collect();
            let in_url: String = url::form_urlencoded::byte_serialize(standard.as_bytes()).collect();
            for encoded in [&standard, &URL_SAFE_NO_PAD.encode(&plain), &wrapped.join("\r\n"), &in_url] {
                prop_assert!(scrubber.text(encoded).contains(REPLACEMENT), "{encoded}");
            }
        }
    }

    #[test]
    fn a_secret_that_starts_with_another_goes_whole() {
        let scrubber = Scrubber::new(["abcdef", "abcdef-and-more"]).unwrap();
        assert_eq!(scrubber.text("abcdef-and-more, abcdef"), "[redacted], [redacted]");
    }

    #[test]
    fn long_credentials_are_scrubbed_and_those_past_the_limit_are_refused() {
        let long = "a/é\u{0}".repeat(800);
        assert_eq!(Scrubber::new([long.as_str()]).unwrap().text(&long), REPLACEMENT);
        assert!(Scrubber::new(["x".repeat(MAX_BYTES_IN_ALL + 1).as_str()]).is_err());
    }

    #[test]
    fn a_secret_under_a_repeated_key_is_not_kept() {
        let data = RawValue::from_string(r#"{"a": "hunter2", "a": "plain"}"#.to_owned()).unwrap();
        assert_eq!(
            Scrubber::new(["hunter2"]).unwrap().clean(&data).text().get(),
            r#"{"a":"plain"}"#
        );
    }

    #[test]
    fn each_line_of_a_key_is_a_secret_too() {
        let scrubber =
            Scrubber::new(["-----BEGIN KEY-----\r\n  first-line\r\nsecond-line\r\n"]).unwrap();
        assert_eq!(scrubber.text("first-line / second-line"), "[redacted] / [redacted]");
    }

    #[test]
    fn keys_and_numbers_in_json_are_scrubbed() {
        let scrubber = Scrubber::new(["12345678"]).unwrap();
        let mut value =
            serde_json::json!({ "arguments": { "12345678": [12_345_678, "x12345678"] } });
        scrubber.json(&mut value);
        assert_eq!(
            value,
            serde_json::json!({ "arguments": { "[redacted]": ["[redacted]", "x[redacted]"] } })
        );
    }
}
