//! How a stretch of a run ends.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Citation, Line, Wait, or_default};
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
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub citations: Vec<Citation>,
    /// The ids that the answer cites, and that neither the run nor its thread has read.
    #[serde(rename = "madeUpCitations", default, skip_serializing_if = "Vec::is_empty")]
    pub made_up_citations: Vec<String>,
    /// Set where a child gives the conversation back. Its answer then says why.
    #[serde(rename = "handedBack", default, skip_serializing_if = "std::ops::Not::not")]
    pub handed_back: bool,
    /// Set where the agent did not repeat what is recorded.
    #[serde(skip)]
    pub(crate) divergence: Option<Box<Divergence>>,
    #[serde(skip)]
    pub(crate) host_was_told_to: bool,
}

impl Stop {
    pub(crate) fn plain(reason: StopReason) -> Self {
        let (why, limit, waiting, divergence, host_was_told_to) = Default::default();
        let (citations, made_up_citations, handed_back) = Default::default();
        Self {
            reason,
            why,
            limit,
            waiting,
            citations,
            made_up_citations,
            handed_back,
            divergence,
            host_was_told_to,
        }
    }

    pub(crate) fn new(reason: StopReason, why: impl Into<String>) -> Self {
        Self { why: Some(why.into()), ..Self::plain(reason) }
    }
}

/// What a run's view takes from its stop, whichever of its words a user's pattern has masked.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct ShownStop {
    pub why: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub limit: Option<Limit>,
    #[serde(deserialize_with = "or_default")]
    pub waiting: Vec<Wait>,
    pub citations: Vec<Citation>,
    #[serde(rename = "madeUpCitations")]
    pub made_up_citations: Vec<String>,
}

impl ShownStop {
    pub fn of(line: &Line) -> Self {
        serde_json::from_str(line.data.get()).unwrap_or_default()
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
