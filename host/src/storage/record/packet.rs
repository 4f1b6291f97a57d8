//! What an agent was given at one step. The texts are in the records that it refers to.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Because, Reason, or_default};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Packet {
    pub run_id: String,
    pub goal: String,
    /// An agent that catches up gets these words, and not today's.
    pub state_summary: String,
    pub observations: Vec<Observed>,
    pub tools_disclosed: Vec<String>,
    pub memory_refs: Vec<String>,
    pub memory_reasons: Vec<Because>,
    pub omitted_refs: Vec<Because>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "or_default")]
    pub omitted_counts: Option<BTreeMap<Reason, usize>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lexical_only: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_reranked: Option<String>,
    /// In a thread's first packet. The later ones carry the same turns.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "or_default")]
    pub history: Option<EarlierTurns>,
}

/// A result or an answer that came with the packet.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Observed {
    pub summary: String,
    pub call_id: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct EarlierTurns {
    /// Their runs' ids. One that an eval case gives has none.
    pub turns: Vec<Option<String>>,
    pub pruned_turns: usize,
    pub pruned_results: usize,
    pub untrusted: bool,
}
