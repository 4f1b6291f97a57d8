//! Choosing the entries that a context packet carries.

use serde::{Deserialize, Serialize};

use super::{Note, Reader, words};
use crate::error::Result;
use crate::store::{Entry, Selection};
use crate::vocabulary::Scope;

const MAX_PACKET_BYTES: usize = 64 << 10;
const MAX_OMISSIONS: usize = 20;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Recall {
    /// The most relevant first, then the newest.
    pub entries: Vec<Note>,
    pub omitted: Vec<Omission>,
    /// Whether more was left out than `omitted` lists.
    pub more_omitted: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Omission {
    #[serde(rename = "ref")]
    pub id: String,
    pub reason: OmissionReason,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OmissionReason {
    OutOfScope,
    OverBudget,
}

impl Reader<'_> {
    /// Another owner's or tenant's entry is no candidate, so it is not among the omissions either.
    pub async fn recall(&self, goal: &str, max_entries: usize) -> Result<Recall> {
        let mut recall = Recall::default();
        let mut omit = Vec::new();

        let other_scopes =
            Scope::ALL.iter().copied().filter(|scope| !self.selection.scopes.contains(scope));
        let out_of_scope = Selection { scopes: other_scopes.collect(), ..self.selection.clone() };
        for entry in self.candidates(&out_of_scope, goal, MAX_OMISSIONS + 1).await? {
            omit.push(Omission { id: entry.id, reason: OmissionReason::OutOfScope });
        }

        let mut room = MAX_PACKET_BYTES;
        for entry in self.candidates(&self.selection, goal, max_entries + MAX_OMISSIONS + 1).await?
        {
            if recall.entries.len() < max_entries && entry.text.len() <= room {
                room -= entry.text.len();
                recall.entries.push(entry.into());
            } else {
                omit.push(Omission { id: entry.id, reason: OmissionReason::OverBudget });
            }
        }

        recall.more_omitted = omit.len() > MAX_OMISSIONS;
        omit.truncate(MAX_OMISSIONS);
        omit.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(Recall { omitted: omit, ..recall })
    }

    async fn candidates(
        &self,
        selection: &Selection,
        goal: &str,
        limit: usize,
    ) -> Result<Vec<Entry>> {
        if selection.scopes.is_empty() || selection.tiers.is_empty() {
            return Ok(Vec::new());
        }
        let mut entries = self.store.matching_entries(selection, &words(goal), limit).await?;
        if entries.len() < limit {
            let mut newest = self.store.newest_entries(selection, limit).await?;
            newest.retain(|entry| entries.iter().all(|relevant| relevant.id != entry.id));
            entries.append(&mut newest);
            entries.truncate(limit);
        }
        Ok(entries)
    }
}
