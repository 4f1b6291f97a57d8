//! One run and its agent in one JSON file. A bundle may come from anyone, so all of it is checked.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Recording;
use crate::error::{Error, Result, bad_input};
use crate::files::{self, MIB};
use crate::store::Record;
use crate::vocabulary::{EventType, StopReason};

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

impl Bundle {
    /// The file appears whole or not at all, and only its owner can read it.
    pub fn write(&self, path: &Path) -> Result<()> {
        let record = |(index, line): (usize, &Record<Arc<RawValue>>)| FileRecord {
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
        let file = File {
            format: FORMAT.to_owned(),
            version: VERSION,
            run_id: self.masked.id.clone(),
            stop_reason: self.masked.stop_reason.unwrap_or(StopReason::Interrupted),
            complete: self.original.is_some(),
            records: self.masked.lines.iter().enumerate().map(record).collect(),
            agent: STANDARD.encode(&self.agent),
        };
        let bytes =
            serde_json::to_vec(&file).map_err(|cause| Error::host("make the bundle", cause))?;
        let written = files::stage(path, &bytes).and_then(|file| Ok(file.persist(path)?));
        written
            .map(drop)
            .map_err(|cause| bad_input!("can't write {}: {}", path.display(), cause.kind()))
    }

    pub fn read(path: &Path) -> Result<Self> {
        let (name, text) = (path.display(), files::read_text(path, MAX_FILE_MIB)?);
        let damaged = |cause: &dyn std::fmt::Display| {
            bad_input!(
                "{name} is not a whole Bulkhead bundle: {cause}. Make one with `bulkhead export`"
            )
        };
        let label: Label = serde_json::from_str(&text).map_err(|cause| damaged(&cause))?;
        if label.format != FORMAT {
            return Err(damaged(&"it has another format"));
        }
        if label.version > VERSION {
            return Err(bad_input!(
                "{name} is from a newer version of Bulkhead: its format is {}, and this version reads up to {VERSION}. Upgrade Bulkhead",
                label.version
            ));
        }

        let file: File = serde_json::from_str(&text).map_err(|cause| damaged(&cause))?;
        // The id is printed in commands for a person to run.
        if !(1..=64).contains(&file.run_id.len())
            || !file.run_id.bytes().all(|byte| byte.is_ascii_hexdigit())
        {
            return Err(damaged(&"its run id is not hex"));
        }
        for (expected, record) in (0..).zip(&file.records) {
            if record.seq != expected {
                return Err(damaged(&format_args!("record {expected} is missing")));
            }
            let is_fit = |data: &Arc<RawValue>| {
                data.get().starts_with('{') && data.get().len() <= MAX_RECORD_MIB * MIB
            };
            if !record.original.iter().chain([&record.data]).all(is_fit) {
                return Err(damaged(&format_args!(
                    "record {expected} is not an object of at most {MAX_RECORD_MIB} MiB"
                )));
            }
        }

        let recording = |data: fn(&FileRecord) -> &Arc<RawValue>| {
            let line = |record: &FileRecord| {
                let FileRecord { seq, step, call, kind, at, duration_us, .. } = *record;
                Record {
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
                .map_err(|cause| damaged(&format_args!("its agent is not base64 ({cause})")))?,
        })
    }
}
