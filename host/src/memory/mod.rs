//! Memory as a run sees it, and as the operator does.

mod file;
mod operator;
mod recall;
mod timestamp;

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
/// Words of a query past this many are ignored.
const MAX_QUERY_WORDS: usize = 256;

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
        Ok(entries.into_iter().map(Note::from).collect())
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

/// Splits at ASCII punctuation only. The index's own tokenizer knows the rest of Unicode better.
fn words(query: &str) -> Vec<&str> {
    let is_separator = |c: char| c.is_whitespace() || c.is_control() || c.is_ascii_punctuation();
    let mut words: Vec<&str> =
        query.split(is_separator).filter(|word| !word.is_empty()).take(MAX_QUERY_WORDS).collect();
    words.sort_unstable();
    words.dedup();
    words
}
