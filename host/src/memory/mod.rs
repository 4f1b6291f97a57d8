//! Memory as a run sees it, and as the operator does.

mod file;
mod operator;
mod recall;
mod timestamp;

use std::collections::HashSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use file::WrittenEntry;
pub use operator::{Memory, MemoryFilter};
pub use recall::{Omission, Recall};
pub use timestamp::now;

use crate::error::Result;
use crate::store::{Entry, EntryOrigin, Selection, Store, Viewer};
use crate::vocabulary::{Scope, Tier};

/// The most that one search gives a guest.
const MAX_RESULTS: usize = 100;
const MAX_RESULT_BYTES: usize = 1 << 20;
/// Words of a query past this many are ignored.
const MAX_QUERY_WORDS: usize = 64;
const MAX_WORD_BYTES: usize = 128;

/// Who a run acts for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Identity {
    pub tenant: String,
    pub task: String,
    pub user: Option<String>,
    pub scopes: Vec<Scope>,
}

/// What a guest is told of an entry.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Note {
    pub id: String,
    pub scope: Scope,
    pub tier: Tier,
    pub text: String,
    pub created_at: Timestamp,
}

impl From<Entry> for Note {
    fn from(Entry { id, scope, tier, text, created_at, .. }: Entry) -> Self {
        Self { id, scope, tier, text, created_at }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WriteRefusal {
    Blank,
    NoUser,
    OutOfScope(String),
}

/// Some tiers of what one run may see. It has no way to write.
pub struct Reader<'a> {
    store: &'a Store,
    selection: Selection,
}

impl<'a> Reader<'a> {
    pub fn new(store: &'a Store, identity: &Identity, tiers: &[Tier]) -> Self {
        let Identity { tenant, task, user, scopes } = identity.clone();
        Self {
            store,
            selection: Selection {
                tenant,
                viewer: Viewer::Run { task, user },
                scopes,
                tiers: tiers.to_vec(),
            },
        }
    }

    pub async fn search(&self, query: &str, limit: usize) -> Result<Vec<Note>> {
        let entries = self
            .store
            .matching_entries(&self.selection, &words(query), limit.min(MAX_RESULTS))
            .await?;
        let mut bytes = 0;
        let has_room = |entry: &Entry| {
            bytes += entry.text.len();
            bytes - entry.text.len() < MAX_RESULT_BYTES
        };
        Ok(entries.into_iter().take_while(has_room).map(Note::from).collect())
    }

    pub async fn get(&self, id: &str) -> Result<Option<Note>> {
        Ok(self.store.entry(&self.selection, id).await?.map(Note::from))
    }
}

impl Identity {
    /// The entry that a guest's write becomes. The guest chooses neither its id nor its owner.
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
            return Err(WriteRefusal::OutOfScope(format!(
                "`{scope}` is not among this run's scopes"
            )));
        }
        let id = format!("mem_{:016x}", rand::random::<u64>());
        Ok(Entry {
            id,
            scope,
            text,
            tier,
            owner,
            thread: None,
            created_at: now(),
            expires_at: None,
            origin,
        })
    }
}

/// The query's first distinct words. The index makes a phrase of any word that it splits further, at
/// a cost for each part, so a word's length is bounded too.
fn words(query: &str) -> Vec<String> {
    let is_in_word = |c: char| c.is_alphanumeric() || ('\u{300}'..='\u{36f}').contains(&c);
    let mut seen = HashSet::new();
    let words =
        query.split(|c| !is_in_word(c)).filter(|word| (1..=MAX_WORD_BYTES).contains(&word.len()));
    words
        .filter(|word| seen.insert(word.to_lowercase()))
        .take(MAX_QUERY_WORDS)
        .map(str::to_owned)
        .collect()
}
