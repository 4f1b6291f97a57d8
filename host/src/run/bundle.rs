//! One run, with its agent and its children, in one JSON file. A bundle may come from anyone, so all of it is checked.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::view::Recording;
use crate::base::error::{Error, Result, bad_input};
use crate::base::files::{self, MIB};
use crate::base::secret::is_masking_of;
use crate::base::types::{EventType, StopReason};
use crate::storage::record::{Line, Row};

const FORMAT: &str = "bulkhead-bundle";
const VERSION: u32 = 1;
const MAX_FILE_MIB: usize = 256;
/// Parsed, a record can be forty times its size.
const MAX_RECORD_MIB: usize = 16;

pub struct Bundle {
    pub masked: Recording,
    /// Absent where something was masked and its original was left out.
    pub original: Option<Recording>,
    pub agent: Vec<u8>,
    /// All runs below it, which have none listed themselves.
    pub children: Vec<Self>,
}

#[derive(Deserialize)]
struct Label {
    format: String,
    version: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    format: String,
    version: u32,
    run_id: String,
    stop_reason: StopReason,
    /// Whether `original` is there in each record that has masks.
    complete: bool,
    records: Vec<FileRecord>,
    /// The agent's component, in base64.
    agent: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    children: Vec<Self>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct FileRecord {
    seq: u32,
    step: u32,
    call: u32,
    #[serde(rename = "type")]
    kind: EventType,
    at: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    duration_us: Option<u64>,
    data: Arc<RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    original: Option<Arc<RawValue>>,
}

impl File {
    /// Also that it tells one story, since `trace` and `replay` read different parts of it.
    fn check(&self) -> Result<(), String> {
        // The id is printed in commands for a person to run.
        if !(1..=64).contains(&self.run_id.len())
            || !self.run_id.bytes().all(|byte| byte.is_ascii_hexdigit())
        {
            return Err("its run id is not hex".to_owned());
        }
        for child in &self.children {
            let checked = if child.children.is_empty() {
                child.check()
            } else {
                Err("it lists children itself".to_owned())
            };
            checked.map_err(|cause| format!("in a child run, {cause}"))?;
        }
        let parse = |data: &RawValue| {
            let is_fit = data.get().starts_with('{') && data.get().len() <= MAX_RECORD_MIB * MIB;
            is_fit.then(|| serde_json::from_str::<Value>(data.get()).ok())?
        };
        let mut ending = Value::Null;
        for (number, record) in (0..).zip(&self.records) {
            let unfit =
                || format!("record {number} is not an object of at most {MAX_RECORD_MIB} MiB");
            let shown = parse(&record.data).ok_or_else(unfit)?;
            let original =
                record.original.as_deref().map(|data| parse(data).ok_or_else(unfit)).transpose()?;
            if record.seq != number {
                return Err(format!("record {number} is missing"));
            }
            if original.as_ref().is_some_and(|original| !is_masking_of(&shown, original)) {
                return Err(format!(
                    "record {number} differs from its original by more than masks"
                ));
            }
            ending = match record.kind {
                EventType::Stop => original.unwrap_or(shown)["stopReason"].take(),
                _ => StopReason::Interrupted.as_str().into(),
            };
        }
        let has_an_ending =
            is_masking_of(&ending, &self.stop_reason.as_str().into()) || self.records.is_empty();
        has_an_ending
            .then_some(())
            .ok_or_else(|| "its stopReason is not that of its last record".to_owned())
    }
}

impl Bundle {
    fn to_file(&self) -> File {
        let record = |(index, line): (usize, &Line)| FileRecord {
            seq: line.seq,
            step: line.step,
            call: line.call,
            kind: line.kind,
            at: line.at,
            duration_us: line.duration.and_then(|duration| duration.as_micros().try_into().ok()),
            data: line.data.clone(),
            original: self
                .original
                .as_ref()
                .map(|run| run.lines[index].data.clone())
                .filter(|data| data.get() != line.data.get()),
        };
        File {
            format: FORMAT.to_owned(),
            version: VERSION,
            run_id: self.masked.id.clone(),
            stop_reason: self.masked.stop_reason.unwrap_or(StopReason::Interrupted),
            complete: self.original.is_some(),
            records: self.masked.lines.iter().enumerate().map(record).collect(),
            agent: STANDARD.encode(&self.agent),
            children: self.children.iter().map(Self::to_file).collect(),
        }
    }

    /// The file appears whole or not at all, and only its owner can read it.
    pub fn write(&self, path: &Path) -> Result<()> {
        let file = self.to_file();
        let bytes =
            serde_json::to_vec(&file).map_err(|cause| Error::host("make the bundle", cause))?;
        let too_large =
            (bytes.len() > MAX_FILE_MIB * MIB).then(|| format!("it is over {MAX_FILE_MIB} MiB"));
        too_large
            .map_or_else(|| file.check(), Err)
            .map_err(|cause| bad_input!("run {} can't be a bundle: {cause}", file.run_id))?;
        let holds_something_else =
            |text: String| !text.is_empty() && serde_json::from_str::<Label>(&text).is_err();
        if path.is_file() && files::read_text(path, MAX_FILE_MIB).map_or(true, holds_something_else)
        {
            return Err(bad_input!(
                "{} exists, and is not a bundle. Name another file",
                path.display()
            ));
        }
        files::replace(path, &bytes, files::Readers::Owner)
    }

    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&path.to_string_lossy(), &files::read_text(path, MAX_FILE_MIB)?)
    }

    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let damaged = |cause: &dyn std::fmt::Display| {
            bad_input!(
                "{name} is not a whole Bulkhead bundle: {cause}. Make one with `bulkhead export`"
            )
        };
        let label: Label = serde_json::from_str(text).map_err(|cause| damaged(&cause))?;
        if label.format != FORMAT {
            return Err(damaged(&"it has another format"));
        }
        if label.version > VERSION {
            return Err(bad_input!(
                "{name} is from a newer version of Bulkhead: its format is {}, and this version reads up to {VERSION}. Upgrade Bulkhead",
                label.version
            ));
        }

        let file: File = serde_json::from_str(text).map_err(|cause| damaged(&cause))?;
        file.check().and_then(|()| Self::of_file(&file)).map_err(|cause| damaged(&cause))
    }

    fn of_file(file: &File) -> Result<Self, String> {
        let recording = |data: fn(&FileRecord) -> &Arc<RawValue>| {
            let line = |record: &FileRecord| {
                let FileRecord { seq, step, call, kind, at, duration_us, .. } = *record;
                Row {
                    seq,
                    step,
                    call,
                    kind,
                    at,
                    duration: duration_us.map(Duration::from_micros),
                    data: data(record).clone(),
                }
            };
            Recording {
                id: file.run_id.clone(),
                stop_reason: Some(file.stop_reason),
                lines: file.records.iter().map(line).collect(),
            }
        };
        Ok(Self {
            masked: recording(|record| &record.data),
            original: file
                .complete
                .then(|| recording(|record| record.original.as_ref().unwrap_or(&record.data))),
            agent: STANDARD
                .decode(&file.agent)
                .map_err(|cause| format!("its agent is not base64 ({cause})"))?,
            children: file.children.iter().map(Self::of_file).collect::<Result<_, _>>()?,
        })
    }
}
