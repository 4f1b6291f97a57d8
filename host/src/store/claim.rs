//! Writing runs. Only the holder of a run's claim can, and each write checks that it still is.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, PoisonError};
use std::time::Duration;

use futures_util::future::{Either, ready};
use rusqlite::{Connection, OptionalExtension};

use super::batch::{insert, no_longer_held, transact, write};
use super::holder::Holder;
use super::{Batch, Failure, Finished, NewRun, Request, Store, StoredRun, open, threads};
use crate::error::{Error, Result};
use crate::vocabulary::StopReason;

/// How often a turn looks whether another process has finished the one before it.
const THREAD_POLL: Duration = Duration::from_millis(25);

/// The right to write to one run. Dropped before the run stops, it leaves the run interrupted.
pub struct Claim {
    store: Store,
    held: Arc<Held>,
    /// A run that its first commit is to insert.
    unstored: Option<NewRun>,
}

struct Held {
    folder: PathBuf,
    process: Arc<OnceLock<Holder>>,
    /// The run's key, once it is stored.
    run: OnceLock<i64>,
    stopped: AtomicBool,
}

impl Store {
    /// Waits until no other turn of its thread is going on.
    pub async fn begin_run(&self, run: NewRun, first: Batch) -> Result<Claim> {
        let in_thread = run.owner.thread.is_some();
        self.claim(first, in_thread, move |tx, holder| insert(tx, &run, Some(holder))).await
    }

    /// For a run that no other can be in the way of. It is stored with its first batch.
    pub fn begin_run_later(&self, run: NewRun) -> Claim {
        Claim { store: self.clone(), held: self.held(), unstored: Some(run) }
    }

    /// Has the store's thread do what a process's first commit would wait for.
    pub fn warm_up(&self) {
        let held = self.held();
        drop(self.submit(move |db| {
            held.holder()?;
            Ok(open::start_wal(db)?)
        }));
    }

    fn held(&self) -> Arc<Held> {
        let (folder, process) = (self.0.folder.clone(), self.0.holder.clone());
        Arc::new(Held { folder, process, run: OnceLock::new(), stopped: false.into() })
    }

    /// The id of the run that was started under this key, and whether it is as a backup left it.
    pub async fn run_of_request(&self, request: Request) -> Result<Option<(String, bool)>> {
        self.submit(move |db| {
            let mut query = db.prepare_cached("SELECT id, restored, request = ?2 FROM runs WHERE request_key = ?1")?;
            match query.query_row((request.key, request.asked), |row| row.try_into()).optional()? {
                Some((_, _, false)) => Err(Error::Conflict(
                    "this idempotency key was used for another request. Give each request a key of its own".to_owned(),
                ).into()),
                found => Ok(found.map(|(id, restored, _)| (id, restored))),
            }
        })
        .await
    }

    /// Takes a run that was not going on when it was read, unless anyone has written to it since.
    /// Every claim writes a record, so of two who read the same run, only one gets it.
    pub async fn take_over(&self, run: &StoredRun, served: bool, first: Batch) -> Result<Claim> {
        let (key, id, records) = (run.key, run.summary.run_id.clone(), first.after);
        let was_idle = run.summary.stop_reason.is_some();
        let takes_a_turn = run.summary.thread.is_some() && first.stop.is_none();
        self.claim(first, takes_a_turn, move |tx, holder| {
            let mut take = tx.prepare_cached(
                "UPDATE runs SET holder = ?1, served = served OR ?4, restored = 0 WHERE key = ?2 AND records = ?3",
            )?;
            if !was_idle || take.execute((holder, key, records, served))? == 0 {
                return Err(Error::Conflict(format!("another process has taken up run {id}, so this one did nothing. `bulkhead trace {id}` shows where it stands")).into());
            }
            Ok(key)
        })
        .await
    }

    async fn claim(
        &self,
        first: Batch,
        takes_a_turn: bool,
        take: impl Fn(&Connection, &str) -> Result<i64, Failure> + Send + Sync + 'static,
    ) -> Result<Claim> {
        let (is_small, work) = (first.is_small(), Arc::new((first, take)));
        let claim = Claim { store: self.clone(), held: self.held(), unstored: None };
        loop {
            let (held, work) = (claim.held.clone(), work.clone());
            let claimed = self.submit_write(is_small, move |db| {
                let ((first, take), holder) = (&*work, held.holder()?);
                let taken = transact(db, first.sync, |tx| {
                    let run = take(tx, holder)?;
                    if takes_a_turn && threads::is_busy(tx, &held.folder, run)? {
                        return Err(Failure::ThreadBusy);
                    }
                    write(tx, run, Some(holder), first).map(|()| run)
                });
                match taken {
                    Err(Failure::ThreadBusy) => Ok(false),
                    taken => taken.map(|run| held.note(run, first)).map(|()| true),
                }
            });
            if claimed.await? {
                return Ok(claim);
            }
            tokio::time::sleep(THREAD_POLL).await;
        }
    }
}

impl Held {
    fn holder(&self) -> Result<&str> {
        if let Some(holder) = self.process.get() {
            return Ok(&holder.name);
        }
        let new = Holder::register(&self.folder).map_err(|cause| {
            Error::host(format_args!("write to {}", self.folder.display()), cause)
        })?;
        Ok(&self.process.get_or_init(|| new).name)
    }

    fn note(&self, run: i64, stored: &Batch) {
        self.run.get_or_init(|| run);
        self.stopped.store(stored.stop.is_some(), Ordering::Relaxed);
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

    /// Queues the batch at once, so batches are stored in the order of the calls.
    pub fn commit(&mut self, batch: Batch) -> impl Future<Output = Result<()>> + use<> {
        let (held, is_over) = (self.held.clone(), batch.stop.is_some_and(StopReason::is_final));
        let new = match (self.unstored.take(), &self.store.0.whole_run) {
            // An eval copies the run to the project's store, so the private one need not have it.
            (Some(run), Some(place)) if is_over => {
                held.stopped.store(true, Ordering::Relaxed);
                *place.lock().unwrap_or_else(PoisonError::into_inner) =
                    Some(Finished::whole(run, batch));
                return Either::Left(ready(Ok(())));
            }
            (new, _) => new,
        };
        Either::Right(self.store.submit_write(batch.is_small(), move |db| {
            let starts_and_stops = new.is_some() && batch.stop.is_some();
            let holder = if starts_and_stops { None } else { Some(held.holder()?) };
            let run = transact(db, batch.sync, |tx| {
                let run = match &new {
                    Some(new) => insert(tx, new, holder)?,
                    None => *held.run.get().ok_or_else(no_longer_held)?,
                };
                write(tx, run, holder, &batch).map(|()| run)
            })?;
            held.note(run, &batch);
            Ok(())
        }))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.held.stopped.load(Ordering::Relaxed) {
            return;
        }
        let held = self.held.clone();
        drop(self.store.submit(move |db| {
            // After its stop, the run may be held again by this same process.
            if let Some(run) = held.run.get().filter(|_| !held.stopped.load(Ordering::Relaxed)) {
                let sql = "UPDATE runs SET holder = NULL WHERE key = ?1 AND holder = ?2";
                db.execute(sql, (run, held.holder()?))?;
            }
            Ok(())
        }));
    }
}
