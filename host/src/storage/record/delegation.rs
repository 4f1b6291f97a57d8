//! A call of another agent, which starts a *child* run. A run with all that is below it is a *tree*.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Citation, TotalSoFar, Usage};
use crate::base::types::{StopReason, Tier};

/// A child is about to begin.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Delegated {
    pub call_id: String,
    pub tool: String,
    pub child_run_id: String,
    /// Whether the child takes the conversation over.
    pub handoff: bool,
}

/// A child has come to a stop. One that waits gets another of these each time that it has gone on.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ChildStopped {
    pub call_id: String,
    pub tool: String,
    pub child_run_id: String,
    pub stop_reason: StopReason,
    /// How many records the child had then.
    pub records: u32,
    /// What it has used since the last of these, with its own children.
    pub usage: Usage,
    pub untrusted: bool,
    pub unvetted: bool,
    /// Set where its model was down, to the time that this cost.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outage_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub citations: Vec<Citation>,
}

/// What a person is shown of a wait that is a child's.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ChildsWait {
    pub child_run_id: String,
    pub tool: Option<String>,
    pub arguments: Option<Value>,
    pub question: Option<String>,
    pub totals: Vec<TotalSoFar>,
    pub editable: Vec<String>,
    pub hold: Option<u32>,
}

/// What a child has from the runs above it, besides its identity.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Parent {
    pub run_id: String,
    /// The first run of the tree.
    pub root: String,
    /// The tools that led here from that.
    pub path: Vec<String>,
    pub handoff: bool,
    /// Whether each of them was a handoff, so that it has the thread's earlier turns.
    pub converses: bool,
    /// These three are the root's.
    pub users_words: Option<String>,
    pub is_told_by_its_user: bool,
    pub plan_scope: Value,
    /// The most that any of its guests may reach through an import.
    pub reads: Vec<Tier>,
    pub writes: Vec<Tier>,
}

/// In a parent, a child's call is named by both calls, as in `call_1.call_2`.
pub(crate) fn split_call_id(id: &str) -> Option<(&str, &str)> {
    id.split_once('.')
}
