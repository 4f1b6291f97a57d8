//! Writing runs. Only the process that has a run's lease can, and each write checks that it still does.
//!
//! In the tables, `holder` is that process, by the name of its [lock file](super::liveness).

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::future::{Either, ready};
use rusqlite::{Connection, OptionalExtension};

use super::batch::{insert, no_longer_held, write};
use super::liveness::ProcessLock;
use super::{
    Batch, NewRun, Patience, Request, RunSummary, Store, StoreError, StoredRun, open, threads,
};
use crate::base::error::{Error, Result};
use crate::base::run_error::RunError;

/// How often a turn looks whether another process has finished the one before it.
const THREAD_POLL: Duration = Duration::from_millis(25);
/// How long a lease waits for a store that is locked. Nothing is lost when it gives up.
const LEASE_PATIENCE: Duration = Duration::from_secs(15);

/// The right to write to one run. Dropped before the run stops, it leaves the run interrupted.
pub struct Lease {
    store: Store,
    state: Arc<LeaseState>,
    /// Whether the run ever went on after a later turn of its thread had begun.
    pub is_overtaken: bool,
}

/// Why a run that had stopped is taken up again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// A person has said what it waited for, or ends it.
    Decision,
    /// Someone asked for it to be resumed.
    Resume,
    /// A server or a client's retry resumes it by itself. Only so many of these may fail in a row.
    Automatic,
}

struct LeaseState {
    folder: PathBuf,
    process: Arc<OnceLock<ProcessLock>>,
    /// The run's key, once it is stored.
    run: OnceLock<i64>,
    stored_records: AtomicU32,
    stopped: AtomicBool,
}

impl Store {
    /// Waits until no other turn of its thread is going on.
    pub async fn begin_run(&self, run: NewRun, first: Batch, patience: Patience) -> Result<Lease> {
        let in_thread = run.owner.thread.is_some();
        let take = move |tx: &Connection, process: &str| Ok((insert(tx, &run, process)?, false));
        self.lease(first, in_thread, patience, take).await
    }

    /// Has the store's thread do what a process's first commit would wait for.
    pub fn warm_up(&self) {
        let state = self.state();
        self.0.worker.give(move |writer| {
            drop(state.process_name());
            open::start_wal(&writer.db);
        });
    }

    fn state(&self) -> Arc<LeaseState> {
        let (folder, process) = (self.0.folder.clone(), self.0.process.clone());
        let (stored_records, stopped) = Default::default();
        Arc::new(LeaseState { folder, process, run: OnceLock::new(), stored_records, stopped })
    }

    /// The run that was started under this key.
    pub async fn run_of_request(&self, request: Request) -> Result<Option<RunSummary>, RunError> {
        let found: Option<(String, bool)> = self
            .read_quickly(move |db| {
                let sql = "SELECT id, request = keyed(?2) FROM runs WHERE request_key = keyed(?1)";
                let mut query = db.prepare_cached(sql)?;
                Ok(query
                    .query_row((request.key, request.asked), |row| row.try_into())
                    .optional()?)
            })
            .await?;
        match found {
            Some((id, true)) => Ok(Some(self.summary(&id).await?)),
            Some((_, false)) => Err(RunError::KeyReused),
            None => Ok(None),
        }
    }

    /// Takes a run that was not going on when it was read, unless anyone has written to it since.
    /// Every lease writes a record, so of two who read the same run, only one gets it.
    pub async fn take_over(
        &self,
        run: &StoredRun,
        served: bool,
        occasion: Occasion,
        first: Batch,
        patience: Patience,
    ) -> Result<Lease, RunError> {
        let (key, records) = (run.key, first.after);
        let was_idle = run.summary.stop_reason.is_some();
        let takes_a_turn = run.summary.thread.is_some() && first.stop.is_none();
        let taken = self.lease(first, takes_a_turn, patience, move |tx, process| {
            let is_late = takes_a_turn && threads::has_gone_on(tx, key)?;
            let mut take = tx.prepare_cached(
                "UPDATE runs SET holder = ?1, served = served OR ?4, restored = 0, overtaken = overtaken OR ?5,
                    tries = iif(?6, tries + 1, 0) WHERE key = ?2 AND records = ?3 RETURNING overtaken",
            )?;
            let values = (process, key, records, served, is_late, occasion == Occasion::Automatic);
            match take.query_row(values, |row| row.get(0)).optional()? {
                Some(is_overtaken) if was_idle => Ok((key, is_overtaken)),
                _ => Err(Error::Conflict(String::new()).into()),
            }
        });
        taken.await.map_err(|error| match error {
            Error::Conflict(_) => RunError::TakenUp { run_id: run.summary.run_id.clone() },
            other => other.into(),
        })
    }

    /// `take` gives the run's key, and whether it is overtaken.
    async fn lease(
        &self,
        first: Batch,
        takes_a_turn: bool,
        patience: Patience,
        take: impl Fn(&Connection, &str) -> Result<(i64, bool), StoreError> + Send + Sync + 'static,
    ) -> Result<Lease> {
        let (weight, work) = (first.weight(), Arc::new((first, take)));
        let mut lease = Lease { store: self.clone(), state: self.state(), is_overtaken: false };
        loop {
            let (state, work, progress) = (lease.state.clone(), work.clone(), work.0.progress());
            let write_first = move |tx: &Connection| {
                let ((first, take), process) = (&*work, state.process_name()?);
                let (run, is_overtaken) = take(tx, process)?;
                if takes_a_turn && threads::is_busy(tx, &state.folder, run)? {
                    return Err(StoreError::ThreadBusy);
                }
                write(tx, run, process, first).map(|()| (run, is_overtaken))
            };
            let state = lease.state.clone();
            let note = move |&(run, _): &(i64, bool)| state.note(run, progress);
            let until = patience.until.min(Instant::now() + LEASE_PATIENCE);
            match self
                .queue(weight, Patience { until, ..patience.clone() }, write_first, note)
                .await
            {
                Ok((_, is_overtaken)) => {
                    lease.is_overtaken = is_overtaken;
                    return Ok(lease);
                }
                Err(StoreError::ThreadBusy | StoreError::Locked) if patience.is_stopped() => {
                    return Err(Error::told_to_stop());
                }
                Err(StoreError::ThreadBusy) if Instant::now() + THREAD_POLL >= patience.until => {
                    return Err(Error::thread_is_busy());
                }
                Err(StoreError::ThreadBusy) => tokio::time::sleep(THREAD_POLL).await,
                Err(failure) => return Err(self.error(failure)),
            }
        }
    }
}

impl LeaseState {
    fn process_name(&self) -> Result<&str> {
        if let Some(process) = self.process.get() {
            return Ok(&process.name);
        }
        let new = ProcessLock::register(&self.folder)?;
        Ok(&self.process.get_or_init(|| new).name)
    }

    fn note(&self, run: i64, (records, has_stopped): (u32, bool)) {
        self.run.get_or_init(|| run);
        self.stored_records.store(records, Ordering::SeqCst);
        self.stopped.store(has_stopped, Ordering::SeqCst);
    }
}

impl Lease {
    /// Queues the batch at once, so batches are stored in the order of the calls. It succeeds only if
    /// all before it have, even where it has nothing new.
    pub fn commit(
        &self,
        batch: Batch,
        patience: Patience,
    ) -> impl Future<Output = Result<()>> + use<> {
        let (state, progress) = (self.state.clone(), batch.progress());
        if !batch.sync && progress == (state.stored_records.load(Ordering::SeqCst), false) {
            return Either::Left(ready(Ok(())));
        }
        let (weight, store, own) = (batch.weight(), self.store.clone(), state.clone());
        let write_batch = move |tx: &Connection| {
            let run = *state.run.get().ok_or_else(no_longer_held)?;
            write(tx, run, state.process_name()?, &batch).map(|()| run)
        };
        let written =
            store.queue(weight, patience, write_batch, move |run| own.note(*run, progress));
        Either::Right(
            async move { written.await.map(drop).map_err(|failure| store.error(failure)) },
        )
    }
}

impl Drop for Lease {
    /// Whatever kept the run's stop from being stored, such as a full disk, may keep this from it too.
    fn drop(&mut self) {
        if self.state.stopped.load(Ordering::SeqCst) {
            return;
        }
        let state = self.state.clone();
        self.store.owe(move |tx| {
            // After its stop, the run may be held again by this same process.
            if let (Some(run), Some(process)) = (state.run.get(), state.process.get())
                && !state.stopped.load(Ordering::SeqCst)
            {
                let sql = "UPDATE runs SET holder = NULL WHERE key = ?1 AND holder = ?2";
                tx.prepare_cached(sql)?.execute((run, &process.name))?;
            }
            Ok(())
        });
    }
}
