//! Reading entries from JSON Lines.

use std::io::{BufRead, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::timestamp;
use crate::error::{Error, Result, bad_input};
use crate::files::{self, MIB};
use crate::manifest::{Limit, Limits};
use crate::names;
use crate::secret::Scrubber;
use crate::store::{Entry, EntryOrigin, Incoming};
use crate::vocabulary::{Scope, Tier};

const MAX_LINE_MIB: usize = 16;
const MAX_NAME_BYTES: usize = 512;

/// An entry as a user writes it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "an entry")]
pub struct WrittenEntry {
    id: String,
    scope: Scope,
    text: String,
    tier: Option<Tier>,
    owner: Option<String>,
    thread: Option<String>,
    created_at: Option<Value>,
    expires_at: Option<Value>,
    /// What `memory list` prints may be imported, but the host sets the origin.
    #[serde(rename = "origin")]
    _origin: Option<Value>,
}

pub struct EntryFile {
    reader: Box<dyn BufRead + Send>,
    path: PathBuf,
    line: usize,
    origin: EntryOrigin,
    opened_at: Timestamp,
    scrubber: Arc<Scrubber>,
    limits: Limits,
}

impl EntryFile {
    pub fn open(
        path: &Path,
        origin: EntryOrigin,
        scrubber: Arc<Scrubber>,
        limits: Limits,
    ) -> Result<Self> {
        let reader = Box::new(files::open_text(path)?);
        Ok(Self {
            reader,
            path: path.to_owned(),
            line: 0,
            origin,
            opened_at: timestamp::now(),
            scrubber,
            limits,
        })
    }

    fn read(&mut self) -> Result<Option<Incoming>> {
        let mut bytes = Vec::new();
        while bytes.trim_ascii().is_empty() {
            bytes.clear();
            self.line += 1;
            let read =
                (&mut self.reader).take((MAX_LINE_MIB * MIB) as u64).read_until(b'\n', &mut bytes);
            if read.map_err(|cause| Error::unreadable(&self.path, &cause))? == 0 {
                return Ok(None);
            }
        }
        self.parse(&bytes).map(Some).map_err(|cause| {
            let cause = self.scrubber.text(cause.trim_end_matches('.'));
            let stop = if cause.ends_with('?') { "" } else { "." };
            bad_input!(
                "{}, line {}: {cause}{stop} Nothing was imported",
                self.path.display(),
                self.line
            )
        })
    }

    fn parse(&self, bytes: &[u8]) -> Result<Incoming, String> {
        if bytes.len() >= MAX_LINE_MIB * MIB {
            return Err(format!("the line is longer than the limit of {MAX_LINE_MIB} MiB"));
        }
        let text = str::from_utf8(bytes)
            .map_err(|_| "the line is not UTF-8. Save the file as UTF-8")?
            .trim();
        if text.contains("}\r{") {
            return Err("its lines end with CR alone. Save the file with LF or CRLF".to_owned());
        }
        if !text.starts_with('{') || !text.ends_with('}') {
            return Err(r#"each line must be one whole entry, such as {"id": "a", "scope": "project", "text": "…"}"#.to_owned());
        }
        let line: WrittenEntry =
            serde_json::from_str(text).map_err(|error| names::explain_json(&error))?;

        let dated = line.created_at.is_some();
        let entry =
            line.into_entry(self.origin.clone(), self.opened_at, &self.scrubber, &self.limits)?;
        Ok(Incoming { line: self.line, entry, dated })
    }
}

impl WrittenEntry {
    /// Checked, and without known secrets. `now` serves where no `createdAt` is given.
    pub fn into_entry(
        self,
        origin: EntryOrigin,
        now: Timestamp,
        scrubber: &Scrubber,
        limits: &Limits,
    ) -> Result<Entry, String> {
        for (key, value) in [
            ("id", Some(&self.id)),
            ("owner", self.owner.as_ref()),
            ("thread", self.thread.as_ref()),
        ] {
            if value.is_some_and(|name| {
                name.is_empty() || name.trim() != name || name.len() > MAX_NAME_BYTES
            }) {
                return Err(format!(
                    "`{key}` must be 1 to {MAX_NAME_BYTES} bytes, with no space at either end"
                ));
            }
        }
        if self.text.trim().is_empty() {
            return Err("`text` is blank".to_owned());
        }
        limits
            .check(Limit::EntryBytes, self.text.len())
            .map_err(|breach| format!("`text` {breach}"))?;
        let date = |key: &str, value: &Option<Value>| {
            value
                .as_ref()
                .map(timestamp::parse)
                .transpose()
                .map_err(|cause| format!("in `{key}`, {cause}"))
        };
        let created_at = date("createdAt", &self.created_at)?;

        let scrub = |text: String| scrubber.text(&text).into_owned();
        Ok(Entry {
            expires_at: date("expiresAt", &self.expires_at)?,
            id: scrub(self.id),
            scope: self.scope,
            text: scrub(self.text),
            tier: self.tier.unwrap_or_default(),
            owner: self.owner.map(scrub),
            thread: self.thread.map(scrub),
            created_at: created_at.unwrap_or(now),
            origin,
        })
    }
}

impl Iterator for EntryFile {
    type Item = Result<Incoming>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
