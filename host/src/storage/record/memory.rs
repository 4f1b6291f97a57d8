//! What a run read from memory, and wrote to it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::base::names::named_enum;
use crate::base::types::{Scope, Tier};

/// What a guest is told of an entry.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Note {
    pub id: String,
    pub scope: Scope,
    pub tier: Tier,
    pub text: String,
    pub created_at: Timestamp,
    /// For a passage, its document's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
}

/// An entry that an answer cites, and that its run or thread has read.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Citation {
    pub id: String,
    /// For a passage, its document's.
    pub title: Option<String>,
    pub url: Option<String>,
}

/// What a read gives a guest.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Found {
    pub entries: Vec<Note>,
    /// Whether any is of untrusted origin.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub untrusted: bool,
    /// Whether any was written by a run that may have read what the host could not see.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unvetted: bool,
    /// Why embeddings had no part in the ranking, though the project has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lexical_only: Option<String>,
    /// The same for the reranker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_reranked: Option<String>,
}

/// The entries that were chosen for the packets.
#[doc(hidden)]
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Recall {
    /// The most relevant first, then the newest.
    #[serde(flatten)]
    pub(crate) found: Found,
    pub(crate) included: Vec<Because>,
    pub(crate) omitted: Vec<Because>,
    /// How many were left out for each reason, where that is more than `omitted` lists.
    pub(crate) omitted_counts: Option<BTreeMap<Reason, usize>>,
}

/// Why an entry is in a packet, or is left out.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Because {
    #[serde(rename = "ref")]
    pub id: String,
    pub reason: Reason,
}

named_enum! {
    #[non_exhaustive]
    pub enum Reason as "reason" {
        Relevant = "relevant",
        Recent = "recent",
        OverBudget = "over_budget",
        OutOfScope = "out_of_scope",
        Expired = "expired",
        Quarantined = "quarantined",
        Superseded = "superseded",
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "operation", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Lookup {
    Search { tiers: Vec<Tier>, query: String, limit: u32 },
    Get { tiers: Vec<Tier>, id: String },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemoryRead {
    #[serde(flatten)]
    pub lookup: Lookup,
    #[serde(flatten)]
    pub found: Found,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemoryWrite {
    pub tier: Tier,
    pub scope: Scope,
    pub text: String,
    /// The new entry's, unless the write was refused.
    pub id: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub quarantined: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused: Option<WriteRefusal>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WriteRefusal {
    Blank,
    NoUser,
    OutOfScope(String),
}
