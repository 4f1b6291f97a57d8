//! The one door into the trace store.

use std::fmt::Write;
use std::sync::Arc;

use serde_json::Value;
use serde_json::value::RawValue;

use super::{Masker, RunCredentials, Scrubbed, Scrubber, SealingKey};
use crate::base::error::{Result, bad_input};
use crate::base::json::{self, to_raw};

/// An event's data as it is stored.
#[derive(Debug, Clone)]
pub struct Payload {
    /// With masks. Kept as text, which can be a fortieth of its size as a tree.
    pub shown: Arc<RawValue>,
    /// The original, where masking changed anything.
    pub sealed: Option<Arc<[u8]>>,
    /// Set where it is stored as two. Each is then sealed by itself.
    pub parts: Option<Arc<Parts>>,
}

/// The fields of one object, of which the last are the same in many.
#[derive(Debug)]
pub struct Parts {
    pub own: Payload,
    pub common: Payload,
    /// Names the common part, which is sealed for that name.
    pub digest: String,
}

impl Payload {
    pub fn new(shown: Arc<RawValue>, sealed: Option<Vec<u8>>) -> Self {
        Self { shown, sealed: sealed.map(Into::into), parts: None }
    }

    /// None unless both parts are objects that have fields.
    pub fn of_parts(parts: Parts) -> Option<Self> {
        let shown = json::join(&parts.own.shown, &parts.common.shown)?;
        Some(Self { shown, sealed: None, parts: Some(parts.into()) })
    }

    pub fn has_masks(&self) -> bool {
        let in_a_part = |it: &Arc<Parts>| it.own.has_masks() || it.common.has_masks();
        self.sealed.is_some() || self.parts.as_ref().is_some_and(in_a_part)
    }

    pub fn original_bytes(&self) -> usize {
        let sealed = self.sealed.as_ref().map(|it| it.len().saturating_sub(SealingKey::OVERHEAD));
        sealed.unwrap_or(self.shown.get().len())
    }
}

/// What the trace store accepts. Only a [`Redactor`] can make one.
#[derive(Debug)]
pub struct Redacted<T>(T);

impl<T> Redacted<T> {
    pub fn get(&self) -> &T {
        &self.0
    }
}

pub struct Redactor {
    scrubber: Arc<Scrubber>,
    masker: Arc<Masker>,
    key: SealingKey,
}

impl Redactor {
    /// How far past a cut [`excerpt`](Self::excerpt) must see to recognise what the cut would split.
    pub const LOOKAHEAD: usize = 16 << 10;

    pub fn new(scrubber: Arc<Scrubber>, masker: Arc<Masker>, key: SealingKey) -> Self {
        Self { scrubber, masker, key }
    }

    pub fn scrubber(&self) -> &Arc<Scrubber> {
        &self.scrubber
    }

    /// For the run that has these credentials.
    pub fn with(self: &Arc<Self>, credentials: &RunCredentials) -> Arc<Self> {
        if credentials.is_empty() {
            return self.clone();
        }
        let scrubber = Arc::new(self.scrubber.with(credentials.secrets()));
        Arc::new(Self::new(scrubber, self.masker.clone(), self.key.clone()))
    }

    /// None if there are none.
    pub fn seal(&self, credentials: &RunCredentials, place: &str) -> Option<Redacted<Vec<u8>>> {
        (!credentials.is_empty()).then(|| Redacted(self.key.seal(&credentials.to_bytes(), place)))
    }

    /// None unless they were sealed with this key, for this place.
    pub fn unseal(&self, sealed: &[u8], place: &str) -> Option<RunCredentials> {
        RunCredentials::from_bytes(&self.key.open(sealed, place)?)
    }

    /// Masks what is sensitive, and seals the original for the row named by `place`.
    pub fn payload(&self, data: &Scrubbed, place: impl FnOnce() -> String) -> Redacted<Payload> {
        Redacted(self.mask_and_seal(data.text(), |_| place()))
    }

    /// As [`payload`](Self::payload), in two parts. The common one starts at the field `tools`.
    pub fn payload_in_parts(&self, data: &Scrubbed, place: &str) -> Redacted<Payload> {
        let in_parts = split_at_tools(data.text()).and_then(|(own, common)| {
            let masked = self.mask_and_seal(&common, |shown| self.key.name(shown.get()));
            Payload::of_parts(Parts {
                own: self.mask_and_seal(&own, |_| place.to_owned()),
                digest: match masked.sealed {
                    Some(_) => self.key.name(masked.shown.get()),
                    None => json::digest(common.get().as_bytes()),
                },
                common: masked,
            })
        });
        in_parts.map_or_else(|| self.payload(data, || place.to_owned()), Redacted)
    }

    /// `place` is given the masked data.
    fn mask_and_seal(
        &self,
        original: &Arc<RawValue>,
        place: impl FnOnce(&RawValue) -> String,
    ) -> Payload {
        if self.masker.may_find_in_json(original.get()) {
            // What can't be read can't be checked, and so is not shown.
            let (mut tree, is_unread) =
                serde_json::from_str(original.get()).map_or((Value::Null, true), |it| (it, false));
            if self.mask_json(&mut tree) || is_unread {
                let shown = to_raw(&tree);
                let sealed = self.key.seal(original.get().as_bytes(), &place(&shown));
                return Payload::new(shown, Some(sealed));
            }
        }
        Payload::new(original.clone(), None)
    }

    /// For data whose `field` is always sealed, since no pattern can tell what it holds.
    pub fn sealed_payload(&self, data: &Scrubbed, field: &str, place: &str) -> Redacted<Payload> {
        let mut shown: Value = serde_json::from_str(data.text().get()).unwrap_or_default();
        if let Some(Value::String(text)) = shown.get_mut(field) {
            *text = format!("[sealed:{}]", self.key.tag(text));
        }
        let sealed = self.key.seal(data.text().get().as_bytes(), place);
        Redacted(Payload::new(to_raw(&shown), Some(sealed)))
    }

    /// For text that is only listed, and so needs no original.
    pub fn label(&self, text: &str) -> Redacted<String> {
        let text = self.scrubber.text(text);
        Redacted(self.mask(&text).unwrap_or_else(|| text.into_owned()))
    }

    /// As [`masked`](Self::masked), for data that is stored until it is sent.
    pub fn json(&self, data: Value) -> Redacted<String> {
        Redacted(self.masked(data).to_string())
    }

    /// For data that is only shown.
    pub fn masked(&self, mut data: Value) -> Value {
        self.scrubber.json(&mut data);
        self.mask_json(&mut data);
        data
    }

    /// The data as it was before masking. Known secrets stay destroyed.
    pub fn original(&self, payload: &Payload, place: &str) -> Result<Arc<RawValue>> {
        if let Some(Parts { own, common, digest }) =
            payload.parts.as_deref().filter(|_| payload.has_masks())
        {
            let (own, common) = (self.original(own, place)?, self.original(common, digest)?);
            return json::join(&own, &common).ok_or_else(|| bad_input!("{place} is damaged"));
        }
        let Some(sealed) = &payload.sealed else { return Ok(payload.shown.clone()) };
        let opened =
            self.key.open(sealed, place).and_then(|bytes| serde_json::from_slice(&bytes).ok());
        opened.map(Box::<RawValue>::into).ok_or_else(|| {
            bad_input!(
                "the sealing key does not open this run's masked data. Use the key that it was stored \
                 with: the store's sealing.key file, or {}",
                SealingKey::VARIABLE
            )
        })
    }

    /// At most `max_bytes` of the text, never cut inside something that would have been removed:
    /// half of an address or a key is no longer recognised, and would be stored.
    pub fn excerpt<'a>(&self, text: &'a str, max_bytes: usize) -> &'a str {
        let text = &text[..text.floor_char_boundary(max_bytes.saturating_add(Self::LOOKAHEAD))];
        let mut cut = text.floor_char_boundary(max_bytes);
        if cut < text.len() {
            let masked = self.masker.find(text).into_iter().map(|finding| finding.span);
            let mut spans: Vec<_> = masked.chain(self.scrubber.spans(text.as_bytes())).collect();
            spans.sort_by_key(|span| std::cmp::Reverse(span.start));
            for span in spans {
                if span.start < cut && cut < span.end {
                    cut = span.start;
                }
            }
        }
        &text[..text.floor_char_boundary(cut)]
    }

    fn mask_json(&self, data: &mut Value) -> bool {
        super::edit_text(data, &|text| self.mask(text))
    }

    fn mask(&self, text: &str) -> Option<String> {
        let findings = self.masker.find(text);
        let rest = &text[findings.last()?.span.end..];
        let (mut masked, mut done) = (String::new(), 0);
        for finding in findings {
            let tag = self.key.tag(&text[finding.span.clone()]);
            let _ = write!(masked, "{}[{}:{tag}]", &text[done..finding.span.start], finding.kind);
            done = finding.span.end;
        }
        Some(masked + rest)
    }
}

/// The fields before `tools`, and the rest, each as an object.
fn split_at_tools(object: &RawValue) -> Option<(Arc<RawValue>, Arc<RawValue>)> {
    #[derive(serde::Deserialize)]
    struct Found<'a> {
        #[serde(borrow)]
        tools: &'a RawValue,
    }
    let text = object.get();
    let value = serde_json::from_str::<Found>(text).ok()?.tools.get();
    let before =
        text[..value.as_ptr().addr() - text.as_ptr().addr()].strip_suffix(r#","tools":"#)?;
    let raw = |text| RawValue::from_string(text).ok().map(Arc::from);
    raw([before, "}"].concat()).zip(raw(["{", &text[before.len() + 1..]].concat()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn redactor() -> Redactor {
        Redactor::new(
            Scrubber::new(["hunter2-hunter2"]).unwrap().into(),
            Arc::default(),
            SealingKey::throwaway(),
        )
    }

    #[test]
    fn the_original_comes_back_without_known_secrets_and_only_in_its_own_place() {
        let door = redactor();
        let stored = door.payload(
            &door.scrubber().clean(&json!({ "to": "ana@example.com", "key": "hunter2-hunter2" })),
            || "run/1".to_owned(),
        );
        assert!(!stored.get().shown.get().contains("ana@"));
        let original = door.original(stored.get(), "run/1").unwrap();
        assert_eq!(original.get(), r#"{"to":"ana@example.com","key":"[redacted]"}"#);
        assert_eq!(stored.get().original_bytes(), original.get().len());
        assert!(door.original(stored.get(), "run/2").is_err());
        assert!(redactor().original(stored.get(), "run/1").is_err());
    }

    #[test]
    fn data_in_parts_comes_back_whole_and_shares_only_what_is_the_same() {
        let door = redactor();
        let store = |goal: &str, tool: &str| {
            let data = json!({ "goal": goal, "labels": { "a": 1, "tools": [] }, "tools": [tool], "z": { "tools": 1 } });
            let stored = door.payload_in_parts(&door.scrubber().clean(&data), "run/0");
            assert!(!stored.get().shown.get().contains('@'));
            assert_eq!(door.original(stored.get(), "run/0").unwrap().get(), data.to_string());
            assert_eq!(stored.get().has_masks(), data.to_string().contains('@'));
            let parts = stored.get().parts.clone().unwrap();
            assert!(parts.own.shown.get().contains("labels"));
            parts.digest.clone()
        };
        for tool in ["plain", "ana@example.com"] {
            assert_eq!(store("hello", tool), store("bo@example.com", tool));
            assert_ne!(store("hello", tool), store("hello", "cy@example.com"));
        }

        let key = SealingKey::throwaway().with_tags_of(&door.key);
        let data = door.scrubber().clean(&json!({ "goal": "", "tools": ["ana@example.com"] }));
        let [own, rotated] = [&door, &Redactor::new(Arc::default(), Arc::default(), key)]
            .map(|it| it.payload_in_parts(&data, "run/0").0.parts.unwrap());
        assert_eq!(own.common.shown.get(), rotated.common.shown.get());
        assert_ne!(own.digest, rotated.digest);
    }

    #[test]
    fn no_cut_leaves_part_of_a_sensitive_value() {
        let door = redactor();
        let text = "é hunter2-hunter2 é ana@example.com é 4111 1111 1111 1111 é";
        for max_bytes in 0..=text.len() {
            let shown = door.label(door.excerpt(text, max_bytes));
            let outside_masks: String = shown.get().split(['[', ']']).step_by(2).collect();
            assert!(outside_masks.chars().all(|c| "é ".contains(c)), "{}", shown.get());
        }
    }
}
