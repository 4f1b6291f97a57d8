//! What an entry is.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::base::language::Language;
use crate::base::names::named_enum;
use crate::base::types::{Scope, Tier};

/// One thing remembered.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Entry {
    /// Unique within its tenant.
    pub id: String,
    pub scope: Scope,
    pub text: String,
    pub tier: Tier,
    /// The task or user that it belongs to. With none, the whole tenant can see it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    /// Entries of one thread lend each other their words in a search.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub thread: Option<String>,
    /// How its words are stemmed. With none, as `[memory]` says.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub language: Option<Language>,
    pub created_at: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Timestamp>,
    pub origin: EntryOrigin,
    pub state: EntryState,
    /// The id of its correction.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub superseded_by: Option<String>,
    /// Who accepted or rejected it, when it was quarantined.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reviewed_by: Option<String>,
}

named_enum! {
    /// Whether runs see an entry. They see only live ones.
    #[derive(Default)]
    #[non_exhaustive]
    pub enum EntryState as "state" {
        #[default]
        Live = "live",
        /// Written by a run that had read untrusted content, and waiting for review.
        Quarantined = "quarantined",
        /// Corrected by another entry.
        Superseded = "superseded",
        /// Rejected in review, rolled back, or deleted from its folder.
        Withdrawn = "withdrawn",
    }
}

/// Where an entry came from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase", rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum EntryOrigin {
    Seed,
    Import,
    #[non_exhaustive]
    Run {
        run_id: String,
        /// The digest of the component that wrote it.
        component: String,
        /// Whether the run had read untrusted content by then.
        untrusted: bool,
        /// Whether it may have, where the host could not see.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        unvetted: bool,
    },
    #[non_exhaustive]
    Correction {
        /// The id of the entry that it supersedes.
        of: String,
    },
    /// It is a passage of a document.
    #[non_exhaustive]
    Knowledge {
        /// The `path` of its `[[knowledge]]` table.
        folder: String,
        file: String,
        title: String,
        url: Option<String>,
    },
}

/// An entry, and where it is kept.
#[derive(Clone)]
pub struct Kept {
    pub key: i64,
    pub(super) partition: i64,
    pub(super) tenant: String,
    pub entry: Entry,
}

impl Entry {
    /// For an imported line that says nothing of state, which must not undo a correction or a review.
    pub(super) fn keep_state_of(&mut self, old: &Self) {
        self.state = old.state;
        self.superseded_by.clone_from(&old.superseded_by);
        self.reviewed_by.clone_from(&old.reviewed_by);
    }

    /// How the id of each passage starts.
    pub(crate) const PASSAGE_PREFIX: &str = "kb_";

    /// The id of the run that wrote it.
    pub fn writer(&self) -> Option<&str> {
        match &self.origin {
            EntryOrigin::Run { run_id, .. } => Some(run_id),
            _ => None,
        }
    }

    /// For a passage, the `path` of its `[[knowledge]]` table.
    pub fn folder(&self) -> Option<&str> {
        match &self.origin {
            EntryOrigin::Knowledge { folder, .. } => Some(folder),
            _ => None,
        }
    }

    pub(crate) fn is_unvetted(&self) -> bool {
        matches!(self.origin, EntryOrigin::Run { unvetted: true, .. })
    }

    /// Whether a run that reads this has read untrusted content. A lasting entry of untrusted origin
    /// is live only once a person has vouched for it.
    pub(crate) fn is_untrusted(&self) -> bool {
        self.tier == Tier::Working
            && matches!(self.origin, EntryOrigin::Run { untrusted: true, .. })
    }
}
