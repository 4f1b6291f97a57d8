//! Reading entries from JSON Lines or a JSON array, one at a time.

use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::base::error::{Error, Result, bad_input};
use crate::base::files::{self, MIB};
use crate::base::language::Language;
use crate::base::manifest::{Limit, Limits};
use crate::base::secret::Scrubber;
use crate::base::types::{Scope, Tier};
use crate::base::{names, time};
use crate::storage::journal::{Observer, Progress};
use crate::storage::store::{Entry, EntryOrigin, EntryState, Incoming};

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
    #[serde(skip_serializing_if = "Option::is_none")]
    language: Option<Language>,
    created_at: Option<Value>,
    expires_at: Option<Value>,
    origin: Option<EntryOrigin>,
    state: Option<EntryState>,
    superseded_by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reviewed_by: Option<String>,
}

pub struct EntryFile {
    reader: Box<dyn BufRead + Send>,
    path: PathBuf,
    /// The line that the reader is on, and the one where the current entry starts.
    next_line: usize,
    line: usize,
    /// Known once the first character is.
    form: Option<Form>,
    origin: EntryOrigin,
    opened_at: Timestamp,
    scrubber: Arc<Scrubber>,
    limits: Limits,
    observer: Observer,
    bytes: (usize, usize),
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Lines,
    Array,
}

impl EntryFile {
    pub fn open(
        path: &Path,
        origin: EntryOrigin,
        scrubber: Arc<Scrubber>,
        limits: Limits,
        observer: Observer,
    ) -> Result<Self> {
        Ok(Self {
            reader: Box::new(files::open_text(path)?),
            path: path.to_owned(),
            next_line: 1,
            line: 1,
            form: None,
            origin,
            opened_at: time::now(),
            scrubber,
            limits,
            observer,
            bytes: (0, path.metadata().map_or(0, |it| it.len().try_into().unwrap_or(0))),
        })
    }

    fn read(&mut self) -> Result<Option<Incoming>> {
        let entry = self.next_text().map_err(|cause| Error::unreadable(&self.path, &cause))?;
        entry.and_then(|bytes| bytes.map(|bytes| self.parse(&bytes)).transpose()).map_err(|cause| {
            let cause = self.scrubber.text(cause.trim_end_matches('.'));
            let stop = if cause.ends_with('?') { "" } else { "." };
            bad_input!(
                "{}, line {}: {cause}{stop} Nothing was imported",
                self.path.display(),
                self.line
            )
        })
    }

    /// The next entry's bytes, or what is wrong with the file around it.
    fn next_text(&mut self) -> io::Result<Result<Option<Vec<u8>>, String>> {
        let (next, is_first) = (self.skip_space()?, self.form.is_none());
        let form =
            *self.form.get_or_insert(if next == Some(b'[') { Form::Array } else { Form::Lines });
        if form == Form::Array {
            if is_first || next == Some(b',') {
                self.reader.consume(1);
            } else if next != Some(b']') {
                return Ok(Err("the array needs a comma or its closing bracket here".to_owned()));
            }
            if self.skip_space()? == Some(b']') {
                self.reader.consume(1);
                return Ok(self
                    .skip_space()?
                    .map_or(Ok(None), |_| Err("there is more after the array's end".to_owned())));
            }
        }

        let (mut bounded, mut bytes) =
            ((&mut self.reader).take((MAX_LINE_MIB * MIB) as u64), Vec::new());
        if form == Form::Lines {
            bounded.read_until(b'\n', &mut bytes)?;
        } else {
            match Box::<RawValue>::deserialize(&mut serde_json::Deserializer::from_reader(bounded))
            {
                Ok(raw) => bytes = raw.get().into(),
                Err(error) => {
                    self.line += error.line().saturating_sub(1);
                    return Ok(Err(names::explain_json(&error)));
                }
            }
        }
        self.next_line += bytes.split(|byte| *byte == b'\n').count() - 1;
        let (before, total) = self.bytes;
        self.bytes.0 += bytes.len();
        if before / MIB != self.bytes.0 / MIB {
            (self.observer)(Progress::Counted {
                what: "importing, in MiB:",
                done: self.bytes.0 / MIB,
                total: total / MIB,
            });
        }
        Ok(Ok((!bytes.is_empty()).then_some(bytes)))
    }

    /// Returns the byte after the white space, and leaves it unread.
    fn skip_space(&mut self) -> io::Result<Option<u8>> {
        loop {
            let next = self.reader.fill_buf()?.first().copied();
            if !next.is_some_and(|byte| byte.is_ascii_whitespace()) {
                self.line = self.next_line;
                return Ok(next);
            }
            self.next_line += usize::from(next == Some(b'\n'));
            self.reader.consume(1);
        }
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

        let (dated, has_state) = (line.created_at.is_some(), line.state.is_some());
        let entry =
            line.into_entry(self.origin.clone(), self.opened_at, &self.scrubber, &self.limits)?;
        Ok(Incoming { line: self.line, entry, dated, has_state })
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
        if matches!(self.origin, Some(EntryOrigin::Knowledge { .. })) {
            return Err("a passage can't be imported. It comes from its folder, with `bulkhead memory sync`".to_owned());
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
                .map(time::parse)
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
            language: self.language,
            created_at: created_at.unwrap_or(now),
            origin: self.origin.unwrap_or(origin),
            state: self.state.unwrap_or_default(),
            superseded_by: self.superseded_by,
            reviewed_by: self.reviewed_by.map(scrub),
        })
    }
}

impl Iterator for EntryFile {
    type Item = Result<Incoming>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
