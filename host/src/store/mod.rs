//! All SQL and migrations. The interface speaks of runs and entries; no SQLite type leaves here.

mod backup;
mod batch;
mod claim;
mod columns;
mod components;
mod copy;
mod entries;
mod entry;
mod erase;
mod evals;
mod forget;
mod history;
mod holder;
mod import;
mod jobs;
mod listing;
mod open;
mod runs;
mod search;
mod selection;
mod threads;
mod vectors;
mod worker;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

pub use batch::{Batch, NewRun, Request};
pub use claim::Claim;
pub use copy::Finished;
pub use entries::Kept;
pub use entry::{Entry, EntryOrigin, EntryState};
pub use erase::Pruned;
pub use evals::{EvalOutcome, EvalSummary, NewEval};
pub use forget::{Forget, Forgotten, Receipt};
pub use history::{Provenance, Rollback};
pub use import::{Imported, Incoming, OnConflict};
pub use listing::{RunFilter, Sample};
pub use runs::{Counts, Record, RunSummary, Spent, StoredRun};
pub use search::Postings;
pub use selection::{Expiry, Selection, Viewer};
pub use threads::Owner;

use crate::error::Result;
use crate::files;

use jobs::Failure;
use worker::Worker;

/// A store folder. Its jobs are done in the order they were given.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    folder: PathBuf,
    /// Dropped first, so that queued jobs are done before the holder's lock is let go.
    worker: Worker,
    holder: Arc<OnceLock<holder::Holder>>,
    /// Only a private store has this place, for a run that one batch holds whole.
    whole_run: Option<Mutex<Option<Finished>>>,
}

impl Store {
    pub async fn open(folder: &Path) -> Result<Self> {
        let folder = folder.to_owned();
        let connect = {
            let folder = folder.clone();
            move || open::connect(&folder)
        };
        let worker =
            Worker::with_thread(files::unblock(connect).await?, folder.join(open::FILE_NAME))?;
        Ok(Self(Arc::new(Shared { folder, worker, holder: Arc::default(), whole_run: None })))
    }

    pub fn exists(folder: &Path) -> bool {
        folder.join(open::FILE_NAME).exists()
    }

    /// An empty store in memory, which no other process can see.
    pub fn private() -> Result<Self> {
        Self::in_memory("memory".as_ref())
    }

    /// As [`private`](Self::private). Errors name `folder` as its place.
    pub fn in_memory(folder: &Path) -> Result<Self> {
        let (worker, holder) = (Worker::without_thread(open::in_memory()?), holder::Holder::sole());
        Ok(Self(Arc::new(Shared {
            folder: folder.to_owned(),
            worker,
            holder: Arc::new(holder.into()),
            whole_run: Some(Mutex::default()),
        })))
    }
}
