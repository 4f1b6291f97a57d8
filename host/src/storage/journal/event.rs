//! A record of a run, as people and programs are shown it.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::base::types::{EventType, Source};
use crate::storage::record::{Data, Line, Record};

/// One thing that happened in a run.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Event {
    pub run_id: String,
    /// Orders a run's events. Some numbers are skipped, and an inferred event has its decision's.
    pub seq: u32,
    pub step: u32,
    #[serde(rename = "type")]
    pub kind: EventType,
    pub source: Source,
    /// For something that took time, when it ended.
    pub at: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<f64>,
    /// The run, the tool call or the model call that this belongs to.
    pub span_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_span_id: Option<String>,
    data: Arc<RawValue>,
}

impl Event {
    /// None for the records that are kept only for replay.
    pub(crate) fn of(run_id: &str, line: &Line) -> Option<Self> {
        if line.kind.is_hidden() {
            return None;
        }
        let span = |kind, number| span_id(run_id, kind, number);
        let (span_id, parent_span_id) = match (line.kind, line.call) {
            (EventType::ModelCall, call) => {
                (span(Span::Model, line.seq), Some(span(Span::Call, call)))
            }
            (_, 0) => (span(Span::Call, 0), None),
            (_, call) => (span(Span::Call, call), Some(span(Span::Call, 0))),
        };
        Some(Self {
            run_id: run_id.to_owned(),
            seq: line.seq,
            step: line.step,
            kind: line.kind,
            source: line.kind.source(),
            at: line.at,
            duration_ms: line.duration.map(as_millis),
            span_id,
            parent_span_id,
            data: line.data.clone(),
        })
    }

    /// An event that nobody reported, worked out from this one.
    pub(super) fn inferred(&self, data: impl Into<Record>) -> Self {
        let record = data.into();
        let (kind, data) = (record.kind(), crate::base::json::to_raw(&record));
        Self { kind, source: Source::Inferred, data, ..self.clone() }
    }

    /// When it began, which for most events is when it ended.
    pub fn began(&self) -> Timestamp {
        let took = Duration::try_from_secs_f64(self.duration_ms.unwrap_or(0.0) / 1e3);
        self.at.checked_sub(took.unwrap_or_default()).unwrap_or(self.at)
    }

    /// The size of its data as JSON text.
    pub fn data_bytes(&self) -> usize {
        self.data.get().len()
    }

    /// The event's data as a type, parsed on each call. None in an erased run, and where a pattern of
    /// your own has masked a date or one of the host's fixed words.
    pub fn record(&self) -> Option<Record> {
        Record::parse(self.kind, &self.data).ok()
    }

    /// As [`record`](Self::record), and none for an event of another type.
    pub(crate) fn read<T: Data>(&self) -> Option<T> {
        T::KINDS.contains(&self.kind).then(|| T::of(self.record()?))?
    }

    /// The event's data as JSON, parsed on each call.
    pub fn data(&self) -> Value {
        serde_json::from_str(self.data.get()).unwrap_or_default()
    }
}

/// Call 0 is the run itself.
#[derive(Clone, Copy)]
pub enum Span {
    Call = 0,
    Model = 1,
}

/// Sixteen hex digits, the same in every process that goes on with the run. They are as random as its id.
/// The number flips bits 0 to 31 and the kind bit 32, which leaves those from 40 up to telemetry.
pub fn span_id(run_id: &str, kind: Span, number: u32) -> String {
    let digits = run_id.chars().filter_map(|it| it.to_digit(16));
    let of_run = digits.fold(0_u64, |bits, digit| bits.rotate_left(4) ^ u64::from(digit));
    format!("{:016x}", of_run ^ ((kind as u64) << 32 | u64::from(number)))
}

/// To the microsecond, as the store keeps it.
#[allow(clippy::cast_precision_loss, reason = "exact for centuries")]
fn as_millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}
