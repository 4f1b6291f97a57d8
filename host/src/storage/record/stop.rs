//! How a stretch of a run ends.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Wait;
use crate::base::manifest::Limit;
use crate::base::types::{EventType, StopReason};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stop {
    #[serde(rename = "stopReason")]
    pub reason: StopReason,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Limit>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waiting: Vec<Wait>,
    /// Set where the agent did not repeat what is recorded.
    #[serde(skip)]
    pub(crate) divergence: Option<Box<Divergence>>,
    #[serde(skip)]
    pub(crate) host_was_told_to: bool,
}

impl Stop {
    pub(crate) fn plain(reason: StopReason) -> Self {
        let (why, limit, waiting, divergence, host_was_told_to) = Default::default();
        Self { reason, why, limit, waiting, divergence, host_was_told_to }
    }

    pub(crate) fn new(reason: StopReason, why: impl Into<String>) -> Self {
        Self { why: Some(why.into()), ..Self::plain(reason) }
    }
}

/// The first point where an agent did something other than what is recorded.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Divergence {
    pub step: u32,
    /// Absent where the recording had ended.
    pub recorded: Option<Happening>,
    pub replayed: Happening,
}

/// One side of a [`Divergence`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Happening {
    #[serde(rename = "type")]
    pub kind: EventType,
    pub data: Value,
}
