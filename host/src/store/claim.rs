//! Writing runs. Only the holder of a run's claim can, and each write checks that it still is.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use futures_util::future::{Either, ready};
use rusqlite::{Connection, OptionalExtension};

use super::batch::{insert, no_longer_held, write};
use super::holder::Holder;
use super::{
    Batch, Failure, Finished, NewRun, Patience, Request, RunSummary, Store, StoredRun, open,
    threads,
};
use crate::error::{Error, Result, conflict};
use crate::vocabulary::StopReason;

/// How often a turn looks whether another process has finished the one before it.
const THREAD_POLL: Duration = Duration::from_millis(25);
/// How long a claim waits for a store that is locked. Nothing is lost when it gives up.
const CLAIM_PATIENCE: Duration = Duration::from_secs(15);

/// The right to write to one run. Dropped before the run stops, it leaves the run interrupted.
pub struct Claim {
    store: Store,
    held: Arc<Held>,
    /// A run that its first commit is to insert.
    unstored: Option<NewRun>,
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

struct Held {
    folder: PathBuf,
    process: Arc<OnceLock<Holder>>,
    /// The run's key, once it is stored.
    run: OnceLock<i64>,
    stored_records: AtomicU32,
    stopped: AtomicBool,
}

impl Store {
    /// Waits until no other turn of its thread is going on.
    pub async fn begin_run(&self, run: NewRun, first: Batch, patience: Patience) -> Result<Claim> {
        let in_thread = run.owner.thread.is_some();
        let take =
            move |tx: &Connection, holder: &str| Ok((insert(tx, &run, Some(holder))?, false));
        self.claim(first, in_thread, patience, take).await
    }

    /// For a run that no other can be in the way of. It is stored with its first batch.
    pub fn begin_run_later(&self, run: NewRun) -> Claim {
        self.new_claim(Some(run))
    }

    /// Has the store's thread do what a process's first commit would wait for.
    pub fn warm_up(&self) {
        let held = self.held();
        self.0.worker.give(move |writer| {
            drop(held.holder());
            open::start_wal(&writer.db);
        });
    }

    fn held(&self) -> Arc<Held> {
        let (folder, process) = (self.0.folder.clone(), self.0.holder.clone());
        let (stored_records, stopped) = Default::default();
        Arc::new(Held { folder, process, run: OnceLock::new(), stored_records, stopped })
    }

    fn new_claim(&self, unstored: Option<NewRun>) -> Claim {
        Claim { store: self.clone(), held: self.held(), unstored, is_overtaken: false }
    }

    /// The run that was started under this key.
    pub async fn run_of_request(&self, request: Request) -> Result<Option<RunSummary>> {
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
            Some((id, true)) => self.summary(&id).await.map(Some),
            Some((_, false)) => Err(conflict!(
                "this idempotency key was used for another request. Give each request a key of its own"
            )),
            None => Ok(None),
        }
    }

    /// Takes a run that was not going on when it was read, unless anyone has written to it since.
    /// Every claim writes a record, so of two who read the same run, only one gets it.
    pub async fn take_over(
        &self,
        run: &StoredRun,
        served: bool,
        occasion: Occasion,
        first: Batch,
        patience: Patience,
    ) -> Result<Claim> {
        let (key, id, records) = (run.key, run.summary.run_id.clone(), first.after);
        let was_idle = run.summary.stop_reason.is_some();
        let takes_a_turn = run.summary.thread.is_some() && first.stop.is_none();
        self.claim(first, takes_a_turn, patience, move |tx, holder| {
            let is_late = takes_a_turn && threads::has_gone_on(tx, key)?;
            let mut take = tx.prepare_cached(
                "UPDATE runs SET holder = ?1, served = served OR ?4, restored = 0, overtaken = overtaken OR ?5,
                    tries = iif(?6, tries + 1, 0) WHERE key = ?2 AND records = ?3 RETURNING overtaken",
            )?;
            let values = (holder, key, records, served, is_late, occasion == Occasion::Automatic);
            match take.query_row(values, |row| row.get(0)).optional()? {
                Some(is_overtaken) if was_idle => Ok((key, is_overtaken)),
                _ => Err(conflict!("another process has taken up run {id}, so this one did nothing. `bulkhead trace {id}` shows where it stands").into()),
            }
        })
        .await
    }

    /// `take` gives the run's key, and whether it is overtaken.
    async fn claim(
        &self,
        first: Batch,
        takes_a_turn: bool,
        patience: Patience,
        take: impl Fn(&Connection, &str) -> Result<(i64, bool), Failure> + Send + Sync + 'static,
    ) -> Result<Claim> {
        let (weight, work) = (first.weight(), Arc::new((first, take)));
        let mut claim = self.new_claim(None);
        loop {
            let (held, work, progress) = (claim.held.clone(), work.clone(), work.0.progress());
            let write_first = move |tx: &Connection| {
                let ((first, take), holder) = (&*work, held.holder()?);
                let (run, is_overtaken) = take(tx, holder)?;
                if takes_a_turn && threads::is_busy(tx, &held.folder, run)? {
                    return Err(Failure::ThreadBusy);
                }
                write(tx, run, Some(holder), first).map(|()| (run, is_overtaken))
            };
            let held = claim.held.clone();
            let note = move |&(run, _): &(i64, bool)| held.note(run, progress);
            let until = patience.until.min(Instant::now() + CLAIM_PATIENCE);
            match self
                .queue(weight, Patience { until, ..patience.clone() }, write_first, note)
                .await
            {
                Ok((_, is_overtaken)) => {
                    claim.is_overtaken = is_overtaken;
                    return Ok(claim);
                }
                Err(Failure::ThreadBusy | Failure::Locked) if patience.is_stopped() => {
                    return Err(Error::told_to_stop());
                }
                Err(Failure::ThreadBusy) if Instant::now() + THREAD_POLL >= patience.until => {
                    return Err(Error::thread_is_busy());
                }
                Err(Failure::ThreadBusy) => tokio::time::sleep(THREAD_POLL).await,
                Err(failure) => return Err(self.error(failure)),
            }
        }
    }
}

impl Held {
    fn holder(&self) -> Result<&str> {
        if let Some(holder) = self.process.get() {
            return Ok(&holder.name);
        }
        let new = Holder::register(&self.folder)?;
        Ok(&self.process.get_or_init(|| new).name)
    }

    fn note(&self, run: i64, (records, has_stopped): (u32, bool)) {
        self.run.get_or_init(|| run);
        self.stored_records.store(records, Ordering::SeqCst);
        self.stopped.store(has_stopped, Ordering::SeqCst);
    }
}

impl Claim {
    pub fn awaits_its_first_batch(&self) -> bool {
        self.unstored.is_some()
    }

    /// False also while the first batch is queued, and if it failed.
    pub fn is_stored(&self) -> bool {
        self.held.run.get().is_some()
    }

    /// Queues the batch at once, so batches are stored in the order of the calls. It succeeds only if
    /// all before it have, even where it has nothing new.
    pub fn commit(
        &mut self,
        batch: Batch,
        patience: Patience,
    ) -> impl Future<Output = Result<()>> + use<> {
        let (held, progress) = (self.held.clone(), batch.progress());
        if !batch.sync && progress == (held.stored_records.load(Ordering::SeqCst), false) {
            return Either::Left(ready(Ok(())));
        }
        let is_over = batch.stop.is_some_and(StopReason::is_final);
        let new = match (self.unstored.take(), &self.store.0.whole_run) {
            // An eval copies the run to the project's store, so the private one need not have it.
            (Some(run), Some(place)) if is_over => {
                held.stopped.store(true, Ordering::SeqCst);
                *place.lock().unwrap_or_else(PoisonError::into_inner) =
                    Some(Finished::whole(run, batch));
                return Either::Left(ready(Ok(())));
            }
            (new, _) => new,
        };
        let (weight, store, own) = (batch.weight(), self.store.clone(), held.clone());
        let write_batch = move |tx: &Connection| {
            let starts_and_stops = new.is_some() && batch.stop.is_some();
            let holder = if starts_and_stops { None } else { Some(held.holder()?) };
            let run = match &new {
                Some(new) => insert(tx, new, holder)?,
                None => *held.run.get().ok_or_else(no_longer_held)?,
            };
            write(tx, run, holder, &batch).map(|()| run)
        };
        let written =
            store.queue(weight, patience, write_batch, move |run| own.note(*run, progress));
        Either::Right(
            async move { written.await.map(drop).map_err(|failure| store.error(failure)) },
        )
    }
}

impl Drop for Claim {
    /// Whatever kept the run's stop from being stored, such as a full disk, may keep this from it too.
    fn drop(&mut self) {
        if self.held.stopped.load(Ordering::SeqCst) {
            return;
        }
        let held = self.held.clone();
        self.store.owe(move |tx| {
            // After its stop, the run may be held again by this same process.
            if let (Some(run), Some(holder)) = (held.run.get(), held.process.get())
                && !held.stopped.load(Ordering::SeqCst)
            {
                let sql = "UPDATE runs SET holder = NULL WHERE key = ?1 AND holder = ?2";
                tx.prepare_cached(sql)?.execute((run, &holder.name))?;
            }
            Ok(())
        });
    }
}
