//! Destroys known secrets, by value.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::RwLock;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::spellings::SecretSet;
use crate::base::error::{Result, bad_input};
use crate::base::json;

pub(super) const REPLACEMENT: &str = "[redacted]";
/// Anything shorter turns up in ordinary text all the time.
pub(super) const SHORTEST_SECRET: usize = 6;
const MAX_BYTES_IN_ALL: usize = 64 << 10;

/// Has no `Debug`, which would print the secrets.
#[derive(Default)]
pub struct Scrubber {
    sets: Vec<Arc<SecretSet>>,
    pub learned: Learned,
}

/// The secrets that a host comes by while it works. All of its scrubbers share them.
#[derive(Clone, Default)]
pub struct Learned(Arc<RwLock<BySource>>);

#[derive(Default)]
struct BySource {
    latest: BTreeMap<String, Vec<String>>,
    all: Option<Arc<SecretSet>>,
}

impl Learned {
    /// A source's last few are kept, since a replaced token may be good for a while yet.
    pub fn add(&self, source: &str, secret: &str) {
        const KEPT: usize = 16;
        let mut known = self.0.write();
        let latest = known.latest.entry(source.to_owned()).or_default();
        latest.insert(0, secret.to_owned());
        latest.truncate(KEPT);
        let all = known.latest.values().flatten().map(String::as_str);
        known.all = SecretSet::new(&all.filter(|it| Scrubber::covers(it)).collect::<Vec<_>>())
            .map(Arc::new);
    }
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
        let secrets: Vec<&str> = secrets
            .into_iter()
            .flat_map(|it| parts(it).into_iter().flatten().chain(lines(it)))
            .filter(|it| Self::covers(it))
            .collect();
        if secrets.iter().map(|secret| secret.len()).sum::<usize>() > MAX_BYTES_IN_ALL {
            return Err(bad_input!(
                "the credentials are too long to scrub: the limit is {} KiB in all, and one of several words or lines counts up to three times",
                MAX_BYTES_IN_ALL >> 10
            ));
        }
        Ok(Self::default().with(secrets))
    }

    /// One that knows these too. None of them has a space or a line break.
    pub fn with<'a>(&self, secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let more = SecretSet::new(&Vec::from_iter(secrets)).map(Arc::new);
        Self {
            sets: self.sets.iter().cloned().chain(more).collect(),
            learned: self.learned.clone(),
        }
    }

    /// Does now what the first text would have to wait for.
    pub fn warm_up(&self) {
        self.sets().for_each(|set| set.warm_up());
    }

    fn sets(&self) -> impl Iterator<Item = Cow<'_, Arc<SecretSet>>> {
        self.sets.iter().map(Cow::Borrowed).chain(self.learned.0.read().all.clone().map(Cow::Owned))
    }

    fn knows_any(&self) -> bool {
        self.sets().next().is_some()
    }

    pub fn finds(&self, bytes: &[u8]) -> bool {
        !self.spans(bytes).is_empty()
    }

    pub(super) fn may_start_at(&self, bytes: &[u8]) -> Option<usize> {
        self.sets().filter_map(|set| set.may_start_at(bytes)).min()
    }

    /// False only if no string or number in this JSON text has a secret. Escapes can hide one.
    fn may_find_in_json(&self, text: &str) -> bool {
        self.knows_any() && (text.contains('\\') || self.finds(text.as_bytes()))
    }

    /// For header names, which arrive in lower case however they were sent.
    pub fn finds_in_any_case(&self, lowercase: &str) -> bool {
        self.sets().any(|set| set.is_in_lowercase(lowercase))
    }

    /// In order. Those that overlap are one.
    pub(super) fn spans(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        let mut spans: Vec<_> = self.sets().flat_map(|set| set.spans(bytes)).collect();
        spans.sort_by_key(|span| span.start);
        spans.dedup_by(|next, last| {
            let overlaps = next.start < last.end;
            last.end = if overlaps { last.end.max(next.end) } else { last.end };
            overlaps
        });
        spans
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
        self.knows_any()
            && super::edit_text(value, &|text| match self.text(text) {
                Cow::Borrowed(_) => None,
                Cow::Owned(scrubbed) => Some(scrubbed),
            })
    }
}

#[cfg(test)]
mod tests {
    use base64::Engine;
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
    fn a_runs_secrets_are_its_own_and_learned_ones_are_shared() {
        let host = Scrubber::new(["host-key-1"]).unwrap();
        let run = host.with(["key-1-of-the-run"]);
        host.learned.add("api", "access-token");
        let text = "host-key-1-of-the-run access-token";
        assert_eq!(run.text(text), "[redacted] [redacted]");
        assert_eq!(host.text(text), "[redacted]-of-the-run [redacted]");
    }

    #[test]
    fn a_secret_with_escapes_of_its_own_goes_whole_in_each_spelling() {
        let secret = r"a-long-start-%25-\\\\-&amp;-\u0041-end";
        let scrubber = Scrubber::new([secret]).unwrap();
        let (json, form) = (
            Value::from(secret).to_string(),
            url::form_urlencoded::byte_serialize(secret.as_bytes()),
        );
        for spelling in [
            secret,
            json.trim_matches('"'),
            &form.collect::<String>(),
            &secret.replace('&', "&amp;"),
        ] {
            assert_eq!(
                scrubber.text(&format!("a-long-start-{spelling}.")),
                "a-long-start-[redacted]."
            );
        }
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
