//! All SQL and migrations. The interface speaks of runs and entries; no SQLite type leaves here.

mod claim;
mod columns;
mod components;
mod copy;
mod entries;
mod entry;
mod erase;
mod history;
mod holder;
mod import;
mod open;
mod runs;
mod search;
mod selection;
mod vectors;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::JoinHandle;

use rusqlite::Connection;
use tokio::sync::oneshot;

pub use claim::{Batch, Claim, NewRun};
pub use copy::Finished;
pub use entries::Kept;
pub use entry::{Entry, EntryOrigin, EntryState};
pub use erase::{Forget, Forgotten, Pruned};
pub use history::{Provenance, Rollback};
pub use import::{Imported, Incoming, OnConflict};
pub use runs::{Record, RunSummary, Spent, StoredRun};
pub use search::Postings;
pub use selection::{Expiry, Selection, Viewer};

use crate::error::{Error, Result};
use crate::files;

type Job = Box<dyn FnOnce(&mut Connection) + Send>;

/// A store folder. One thread owns the connection and does the jobs in the order they were given.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    folder: PathBuf,
    worker: Option<(mpsc::Sender<Job>, JoinHandle<()>)>,
    holder: Arc<OnceLock<holder::Holder>>,
}

/// Lets a job use `?` on both SQLite's errors and its own.
enum Failure {
    Sqlite(rusqlite::Error),
    Ours(Error),
}

impl From<rusqlite::Error> for Failure {
    fn from(error: rusqlite::Error) -> Self {
        Self::Sqlite(error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Ours(error)
    }
}

impl Store {
    pub async fn open(folder: &Path) -> Result<Self> {
        let folder = folder.to_owned();
        files::unblock(move || Self::start(open::connect(&folder)?, folder, OnceLock::new())).await
    }

    /// An empty store in memory, which no other process can see.
    pub async fn private() -> Result<Self> {
        let holder = OnceLock::from(holder::Holder::sole());
        files::unblock(|| Self::start(open::in_memory()?, "memory".into(), holder)).await
    }

    fn start(
        mut connection: Connection,
        folder: PathBuf,
        holder: OnceLock<holder::Holder>,
    ) -> Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let thread = std::thread::Builder::new()
            .name("bulkhead-store".to_owned())
            .spawn(move || queue.into_iter().for_each(|job| job(&mut connection)))
            .map_err(|cause| Error::host("start the store's thread", cause))?;
        Ok(Self(Arc::new(Shared {
            folder,
            worker: Some((jobs, thread)),
            holder: Arc::new(holder),
        })))
    }

    /// An operator's change: all or nothing, and on disk before it is acknowledged.
    async fn transact<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T> {
        self.submit(|db| claim::transact(db, true, |tx| work(tx))).await
    }

    /// A job that writes nothing. It is broken off if the future is dropped, as when a run's time is
    /// up, so that a slow search holds up no other run.
    async fn read<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Connection) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T> {
        const OPERATIONS_BETWEEN_CHECKS: i32 = 100;
        let wanted = Arc::new(());
        let still_wanted = Arc::downgrade(&wanted);
        self.submit(move |db| {
            db.progress_handler(
                OPERATIONS_BETWEEN_CHECKS,
                Some(move || still_wanted.strong_count() == 0),
            )?;
            let read = job(db);
            db.progress_handler(0, None::<fn() -> bool>)?;
            read
        })
        .await
    }

    /// Queues the job at once. It runs even if the future is dropped, so a write is never half done.
    fn submit<T, F>(&self, job: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Connection) -> Result<T, Failure> + Send + 'static,
    {
        let (reply, replied) = oneshot::channel();
        if let Some((jobs, _)) = &self.0.worker {
            // A failed send drops `reply`, which the receiver reports.
            let _ = jobs.send(Box::new(move |connection| drop(reply.send(job(connection)))));
        }
        let store = self.clone();
        async move {
            let failed = |cause: &dyn std::fmt::Display| {
                Error::host(format_args!("use the store in {}", store.0.folder.display()), cause)
            };
            replied.await.map_err(|_| failed(&"its thread has stopped"))?.map_err(|failure| {
                match failure {
                    Failure::Sqlite(cause) => failed(&cause),
                    Failure::Ours(error) => error,
                }
            })
        }
    }
}

impl Drop for Shared {
    /// Waits for queued jobs, so that they are done before the holder's lock is let go.
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.worker.take() {
            drop(jobs);
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_read_that_nobody_waits_for_is_broken_off() {
        let store = Store::private().await.unwrap();
        let endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n";
        let reading =
            store.read(move |db| Ok(db.query_row(endless, [], |row| row.get::<_, i64>(0))?));
        tokio::time::timeout(std::time::Duration::from_millis(20), reading).await.unwrap_err();
        assert_eq!(store.runs(1).await.unwrap().len(), 0);
    }
}
