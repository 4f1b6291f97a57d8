//! A user's own credentials, which one run holds.

use std::collections::BTreeMap;
use std::fmt;

use http::HeaderValue;
use secrecy::{ExposeSecret, SecretString};

use super::scrub::{SHORTEST_SECRET, Scrubber};
use super::spellings::START_BYTES;
use crate::base::error::{Error, Result, bad_input};
use crate::base::{json, names};

const MAX_COUNT: usize = 8;
const MAX_BYTES: usize = 8 << 10;
const LONG_BYTES: usize = 128;
const MAX_REPEATS: usize = 8;

/// One leaves here only as a header, or sealed.
#[derive(Clone, Default)]
pub struct RunCredentials {
    by_name: BTreeMap<String, SecretString>,
    /// Those that a decision replaced, the latest first. They may still be good, and so are still scrubbed.
    replaced: Vec<SecretString>,
}

impl fmt::Debug for RunCredentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.by_name.keys()).finish()
    }
}

impl RunCredentials {
    pub fn set(&mut self, name: String, value: &str) {
        let old = self.by_name.insert(name, value.trim().into());
        // One that is replaced before it was checked may be too short to scrub.
        let was_a_secret = |old: &str| old != value.trim() && Scrubber::covers(old);
        self.replaced.splice(..0, old.filter(|it| was_a_secret(it.expose_secret())));
        self.replaced.truncate(MAX_COUNT);
    }

    /// These, with `fresh` in the place of those that have the same names.
    pub fn renewed(mut self, fresh: &Self) -> Self {
        fresh
            .by_name
            .iter()
            .for_each(|(name, value)| self.set(name.clone(), value.expose_secret()));
        self
    }

    pub fn check(&self) -> Result<()> {
        if self.by_name.len() > MAX_COUNT {
            return Err(bad_input!("a run can have at most {MAX_COUNT} credentials"));
        }
        for (name, value) in &self.by_name {
            names::check_plain("a credential", name).map_err(Error::Input)?;
            let value = value.expose_secret();
            if !(SHORTEST_SECRET..=MAX_BYTES).contains(&value.len())
                || !value.bytes().all(|it| it.is_ascii_graphic())
            {
                return Err(bad_input!(
                    "the credential `{name}` must be {SHORTEST_SECRET} to {MAX_BYTES} printable ASCII characters with no space. Give the token alone, without `Bearer`"
                ));
            }
            // Each place where its start stands in a text is followed to the end.
            if value.len() > LONG_BYTES
                && value.matches(&value[..START_BYTES]).count() > MAX_REPEATS
            {
                return Err(bad_input!(
                    "the credential `{name}` repeats itself too much to be a token"
                ));
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn has(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    /// Whether scrubbing them would change this data.
    pub fn are_in(&self, data: &impl serde::Serialize) -> bool {
        Scrubber::default().with(self.secrets()).clean(data).has_changed
    }

    pub fn bearer(&self, name: &str) -> Option<HeaderValue> {
        let token = self.by_name.get(name)?.expose_secret();
        let mut header = HeaderValue::from_str(&format!("Bearer {token}")).ok()?;
        header.set_sensitive(true);
        Some(header)
    }

    pub(super) fn secrets(&self) -> impl Iterator<Item = &str> {
        self.by_name.values().chain(&self.replaced).map(ExposeSecret::expose_secret)
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let named: BTreeMap<_, _> =
            self.by_name.iter().map(|(name, value)| (name, value.expose_secret())).collect();
        let replaced: Vec<_> = self.replaced.iter().map(ExposeSecret::expose_secret).collect();
        json::to_bytes(&(named, replaced))
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (named, replaced): (BTreeMap<String, String>, Vec<String>) =
            serde_json::from_slice(bytes).ok()?;
        Some(Self {
            by_name: named.into_iter().map(|(name, value)| (name, value.into())).collect(),
            replaced: replaced.into_iter().map(Into::into).collect(),
        })
    }
}
