//! Memory as a run sees it, and as the operator does.

mod embed;
mod endpoint;
mod file;
mod knowledge;
mod operator;
mod rank;
mod recall;
mod rerank;
mod retrieval;
mod server;

use std::time::Instant;

pub use file::WrittenEntry;
pub use operator::{Memory, MemoryFilter};
pub use retrieval::Retrieval;
pub use server::Surroundings;

use crate::base::error::Result;
use crate::base::time::now;
use crate::base::types::{Scope, Tier};
use crate::storage::record::{Found, Identity, Note, WriteRefusal};
use crate::storage::store::{
    Entry, EntryOrigin, EntryState, Expiry, Owner, Selection, Store, Viewer,
};
use rank::{Lacking, Ranked};

/// The most that one search gives a guest.
const MAX_RESULTS: usize = 100;
const MAX_RESULT_BYTES: usize = 1 << 20;

impl From<Entry> for Note {
    fn from(Entry { id, scope, tier, text, created_at, origin, .. }: Entry) -> Self {
        let (title, url) = match origin {
            EntryOrigin::Knowledge { title, url, .. } => (Some(title), url),
            _ => (None, None),
        };
        Self { id, scope, tier, text, created_at, title, url }
    }
}

/// Some tiers of what one run may see. It has no way to write an entry.
pub struct Reader<'a> {
    store: &'a Store,
    retrieval: &'a Retrieval,
    /// When to stop waiting for its models.
    until: Option<Instant>,
    selection: Selection,
}

impl<'a> Reader<'a> {
    pub fn new(
        store: &'a Store,
        retrieval: &'a Retrieval,
        until: Instant,
        identity: &Identity,
        tiers: &[Tier],
    ) -> Self {
        let Identity { tenant, task, user, scopes, .. } = identity.clone();
        let (viewer, states) = (Viewer::Run { task, user }, vec![EntryState::Live]);
        Self {
            store,
            retrieval,
            until: Some(until),
            selection: Selection {
                tenant,
                viewer,
                scopes,
                tiers: tiers.to_vec(),
                states,
                expiry: Expiry::Unexpired,
            },
        }
    }

    pub async fn search(&self, query: &str, limit: usize) -> Result<Found> {
        let Ranked { entries, lacking } = self.rank(query, limit.min(MAX_RESULTS)).await?;
        let mut bytes = 0;
        let has_room = |entry: &Entry| {
            bytes += entry.text.len();
            bytes - entry.text.len() < MAX_RESULT_BYTES
        };
        Ok(self.found(entries.into_iter().map(|it| it.0).take_while(has_room).collect(), lacking))
    }

    pub async fn get(&self, id: &str) -> Result<Found> {
        for selection in self.retrieval.with_passages(&self.selection) {
            if let Some(entry) = self.store.entry(&selection, id).await? {
                return Ok(self.found(vec![entry], Lacking::default()));
            }
        }
        Ok(Found::default())
    }

    async fn rank(&self, query: &str, limit: usize) -> Result<Ranked> {
        let selections = self.retrieval.with_passages(&self.selection);
        rank::rank(self.store, self.retrieval, &selections, (query, limit), self.until).await
    }

    fn found(&self, entries: Vec<Entry>, lacking: Lacking) -> Found {
        Found {
            untrusted: entries.iter().any(|it| it.is_untrusted() || self.retrieval.distrusts(it)),
            unvetted: entries.iter().any(Entry::is_unvetted),
            entries: entries.into_iter().map(Note::from).collect(),
            lexical_only: lacking.embeddings,
            not_reranked: lacking.reranker,
        }
    }
}

impl Identity {
    pub(crate) fn owner(&self) -> Owner {
        Owner::new(&self.tenant, self.user.as_deref(), self.thread.as_deref())
    }

    /// The entry that a guest's write becomes. The guest chooses neither its id nor its owner, and a
    /// lasting one is quarantined if its run has read untrusted content.
    pub fn new_entry(
        &self,
        tier: Tier,
        scope: Scope,
        text: String,
        origin: EntryOrigin,
    ) -> Result<Entry, WriteRefusal> {
        let owner = match scope {
            Scope::Project => None,
            Scope::Task => Some(self.task.clone()),
            Scope::User => Some(self.user.clone().ok_or(WriteRefusal::NoUser)?),
        };
        if text.trim().is_empty() {
            return Err(WriteRefusal::Blank);
        }
        if tier == Tier::Working && scope != Scope::Task {
            return Err(WriteRefusal::OutOfScope(
                "working memory ends with its task, so its scope must be `task`".to_owned(),
            ));
        }
        if !self.scopes.contains(&scope) {
            let scopes: Vec<_> = self.scopes.iter().map(Scope::to_string).collect();
            return Err(WriteRefusal::OutOfScope(format!(
                "`{scope}` is not among this run's scopes, which are: {}",
                scopes.join(", ")
            )));
        }
        let is_suspect =
            tier != Tier::Working && matches!(origin, EntryOrigin::Run { untrusted: true, .. });
        Ok(Entry {
            id: new_id(),
            state: if is_suspect { EntryState::Quarantined } else { EntryState::Live },
            superseded_by: None,
            reviewed_by: None,
            scope,
            text,
            tier,
            owner,
            thread: None,
            language: None,
            created_at: now(),
            expires_at: None,
            origin,
        })
    }
}

fn new_id() -> String {
    format!("mem_{:016x}", rand::random::<u64>())
}
