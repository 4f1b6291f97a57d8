//! What is stored of runs and entries, and the rules for it. They are written once, for [either engine](super::sql).

mod batch;
mod cancelling;
mod components;
mod conversations;
mod copy;
mod departures;
mod documents;
mod entries;
mod entry;
mod erase;
mod evals;
mod finished;
mod forget;
mod graph;
mod history;
mod import;
mod jobs;
mod lease;
mod ledger;
mod listing;
mod location;
mod notices;
mod outline;
mod owner;
mod plans;
mod quarantine;
mod resuming;
mod runs;
mod sealing;
mod search;
mod segments;
mod selection;
mod setups;
mod spending;
mod staging;
mod threads;
pub mod tokenizer;
mod tokens;
mod trees;
mod vectors;
mod words;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

pub use super::sql::Patience;
pub use batch::{Batch, NewRun, Request, StopCause};
pub use conversations::StoredThread;
pub use copy::Copied;
pub use departures::Forget;
pub use documents::{Document, Synced};
pub use entries::EVERY_TENANT;
pub use entry::{Entry, EntryOrigin, EntryState, Kept};
pub use erase::Pruned;
pub use evals::{EvalOutcome, EvalSummary, NewEval};
pub use finished::Finished;
pub use forget::{Forgotten, Receipt};
pub use history::{Provenance, Rollback};
pub use import::{Imported, Incoming, OnConflict};
pub use lease::{Admission, Lease, Occasion};
pub use ledger::{Inquiry, LedgerCall, LedgerEntry, SameCall, Stage, Standing, SumOf};
pub use listing::{RunFilter, Sample};
pub use location::{Location, without_password};
pub use notices::{NewNotice, Notice};
pub use owner::Owner;
pub use plans::PlanUse;
pub use quarantine::Quarantine;
pub use runs::{Counts, MAX_TRIES, RunSummary, Spent, StoredRun};
pub use sealing::Sealed;
pub use search::Postings;
pub use segments::Nearest;
pub use selection::{Expiry, Selection, Viewer};
pub use spending::{Account, Budgets, Overrun};
pub use vectors::{EmbeddingModel, Probe};

use super::postgres::Postgres;
use super::sqlite::Sqlite;
use crate::base::error::Result;

/// How long a process that has fallen silent keeps its runs on Postgres, unless it says otherwise.
pub const DEFAULT_LEASE: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    location: Location,
    engine: Engine,
    /// Each lease and each large import has a clone.
    holdings: Arc<()>,
    was_format_1: OnceLock<bool>,
    graphs: Arc<segments::Graphs>,
    /// The proof of the sealing key as this process found it, and the last name under which it saw it unchanged.
    sealing: Arc<Mutex<Sealing>>,
}

type Sealing = Option<(Option<Vec<u8>>, Option<Arc<str>>)>;

enum Engine {
    Sqlite(Sqlite),
    Postgres(Postgres),
}

impl Store {
    pub async fn open(location: &Location, lease: Duration) -> Result<Self> {
        let engine = match location {
            Location::Folder(folder) => Engine::Sqlite(Sqlite::open(folder, words::reindex).await?),
            Location::Postgres(address) => Engine::Postgres(Postgres::open(address, lease).await?),
        };
        Ok(Self::with(location, engine))
    }

    fn with(location: &Location, engine: Engine) -> Self {
        let (holdings, was_format_1, graphs, sealing) = Default::default();
        Self(Arc::new(Shared {
            location: location.clone(),
            engine,
            holdings,
            was_format_1,
            graphs,
            sealing,
        }))
    }

    /// False if it can be told without asking a server that there is none.
    pub fn may_exist(location: &Location) -> bool {
        location.folder().is_none_or(Sqlite::exists)
    }

    pub async fn exists(location: &Location) -> Result<bool> {
        match location {
            Location::Folder(folder) => Ok(Sqlite::exists(folder)),
            Location::Postgres(address) => Postgres::exists(address).await,
        }
    }

    /// An empty store in memory, which no other process can see.
    pub fn private() -> Result<Self> {
        Self::in_memory(&Location::Folder("memory".into()))
    }

    /// As [`private`](Self::private). Errors name `location` as its place.
    pub fn in_memory(location: &Location) -> Result<Self> {
        Ok(Self::with(location, Engine::Sqlite(Sqlite::in_memory()?)))
    }

    /// Whether it is one that replicas share.
    pub fn is_shared(&self) -> bool {
        matches!(self.0.engine, Engine::Postgres(_))
    }

    fn is_in_memory(&self) -> bool {
        matches!(&self.0.engine, Engine::Sqlite(it) if it.is_in_memory())
    }
}

#[cfg(test)]
impl Store {
    /// Keeps the store's thread busy until the result is dropped.
    pub fn stall(&self) -> impl Sized + use<> {
        if let Engine::Sqlite(it) = &self.0.engine { Some(it.stall()) } else { None }
    }
}
