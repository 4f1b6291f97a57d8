use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Line;
use crate::vocabulary::{EventType, Source};

/// One thing that happened in a run.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Event {
    pub run_id: String,
    /// Orders a run's events. Some numbers are skipped.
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
        if matches!(line.kind, EventType::RunStarted | EventType::MemoryRecalled) {
            return None;
        }
        let span = |kind: &str, number: u32| {
            blake3::hash(format!("{run_id}/{kind}/{number}").as_bytes()).to_hex()[..16].to_owned()
        };
        let (span_id, parent_span_id) = match (line.kind, line.call) {
            (EventType::ModelCall, call) => (span("model", line.seq), Some(span("call", call))),
            (_, 0) => (span("call", 0), None),
            (_, call) => (span("call", call), Some(span("call", 0))),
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

    /// The event's data, parsed on each call.
    pub fn data(&self) -> Value {
        serde_json::from_str(self.data.get()).unwrap_or_default()
    }
}

/// To the microsecond, as the store keeps it.
#[allow(clippy::cast_precision_loss, reason = "exact for centuries")]
fn as_millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}
