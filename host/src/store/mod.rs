//! All SQL and migrations. The interface speaks of runs and entries; no SQLite type leaves here.

mod backup;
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
mod listing;
mod open;
mod runs;
mod search;
mod selection;
mod threads;
mod vectors;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::thread::JoinHandle;

use rusqlite::{Connection, Transaction, TransactionBehavior};
use tokio::sync::oneshot;

pub use claim::{Batch, Claim, NewRun, Request};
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

use crate::error::{Error, Result};
use crate::files;

type Job = Box<dyn FnOnce(&mut Connection) + Send>;

/// A store folder. One thread owns the connection and does the jobs in the order they were given.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    folder: PathBuf,
    worker: Option<Worker>,
    holder: Arc<OnceLock<holder::Holder>>,
}

enum Worker {
    Thread(mpsc::Sender<Job>, JoinHandle<()>),
    /// A store in memory waits for no disk and no lock, so its caller does each job at once.
    Caller(Mutex<Connection>),
}

/// Lets a job use `?` on both SQLite's errors and its own.
enum Failure {
    Sqlite(rusqlite::Error),
    Ours(Error),
    /// Rolls back a claim that must wait for its turn.
    ThreadBusy,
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
        let connect = {
            let folder = folder.clone();
            move || open::connect(&folder)
        };
        let (mut connection, (jobs, queue)) =
            (files::unblock(connect).await?, mpsc::channel::<Job>());
        let thread = std::thread::Builder::new()
            .name("bulkhead-store".to_owned())
            .spawn(move || queue.into_iter().for_each(|job| job(&mut connection)))
            .map_err(|cause| Error::host("start the store's thread", cause))?;
        Ok(Self(Arc::new(Shared {
            folder,
            worker: Some(Worker::Thread(jobs, thread)),
            holder: Arc::default(),
        })))
    }

    pub fn exists(folder: &Path) -> bool {
        folder.join(open::FILE_NAME).exists()
    }

    /// An empty store in memory, which no other process can see.
    pub fn private() -> Result<Self> {
        let (worker, holder) = (Worker::Caller(open::in_memory()?.into()), holder::Holder::sole());
        Ok(Self(Arc::new(Shared {
            folder: "memory".into(),
            worker: Some(worker),
            holder: Arc::new(holder.into()),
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

    /// As [`read`](Self::read), where many queries see one moment and take the file's lock once.
    async fn read_snapshot<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Connection) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T> {
        self.read(|db| job(&*Transaction::new_unchecked(db, TransactionBehavior::Deferred)?)).await
    }

    /// Queues the job at once. It runs even if the future is dropped, so a write is never half done.
    fn submit<T, F>(&self, job: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Connection) -> Result<T, Failure> + Send + 'static,
    {
        let (reply, replied) = oneshot::channel();
        let job = move |connection: &mut Connection| drop(reply.send(job(connection)));
        match &self.0.worker {
            // A failed send drops `reply`, which the receiver reports.
            Some(Worker::Thread(jobs, _)) => drop(jobs.send(Box::new(job))),
            Some(Worker::Caller(connection)) => {
                job(&mut connection.lock().unwrap_or_else(PoisonError::into_inner));
            }
            None => {}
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
                    Failure::ThreadBusy => failed(&"the thread is busy"),
                }
            })
        }
    }
}

impl Drop for Shared {
    /// Waits for queued jobs, so that they are done before the holder's lock is let go.
    fn drop(&mut self) {
        if let Some(Worker::Thread(jobs, thread)) = self.worker.take() {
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
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).await.unwrap();
        let endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n";
        let reading =
            store.read(move |db| Ok(db.query_row(endless, [], |row| row.get::<_, i64>(0))?));
        tokio::time::timeout(std::time::Duration::from_millis(20), reading).await.unwrap_err();
        assert_eq!(store.runs(RunFilter::default()).await.unwrap().len(), 0);
    }
}
