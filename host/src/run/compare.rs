//! A run twice: as a wrapper around the agent would record it, and as the host did.

use jiff::Timestamp;
use serde::Serialize;

use super::view::Run;
use crate::base::types::{EventType, StopReason};
use crate::storage::journal::Event;

/// What a wrapper sees of a run, beside all that happened in it.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Comparison {
    /// Always one.
    pub wrapper_spans: Vec<WrapperSpan>,
    pub native_events: Vec<Event>,
    /// The choices made inside a guest, whether it reported them or they were inferred.
    pub missed: Vec<Event>,
}

/// What went into the agent, and what came out.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct WrapperSpan {
    pub name: String,
    pub input: String,
    pub output: Option<String>,
    pub stop_reason: Option<StopReason>,
    pub started_at: Timestamp,
    /// With the time that the run waited for a person, which a wrapper can't tell apart.
    pub duration_ms: f64,
}

impl Run {
    /// The one span that a wrapper around the agent records, and the decisions that it misses.
    pub fn compare(&self) -> Comparison {
        use EventType::{AlternativeRejected, BoundaryCrossing, ContextPruned, ToolSelected};
        let ended_at = self.events.last().map_or(self.started_at, |event| event.at);
        let span = WrapperSpan {
            name: format!("invoke_agent {}", self.agent),
            input: self.goal.clone(),
            output: self.answer.clone(),
            stop_reason: self.stop_reason,
            started_at: self.started_at,
            duration_ms: ended_at.duration_since(self.started_at).as_millis_f64(),
        };
        let is_internal = |event: &&Event| {
            matches!(
                event.kind,
                ToolSelected | AlternativeRejected | ContextPruned | BoundaryCrossing
            )
        };
        Comparison {
            wrapper_spans: vec![span],
            native_events: self.events.clone(),
            missed: self.events.iter().filter(is_internal).cloned().collect(),
        }
    }
}
