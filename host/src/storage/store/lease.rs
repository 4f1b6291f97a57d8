//! Writing runs. Only the process that has a run's lease can, and each write checks that it still does.
//!
//! In the tables, `holder` is that process, by [its name](Db::holder).

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{Either, ready};
use parking_lot::Mutex;

use super::batch::{insert, no_longer_held, write};
use super::threads::Thread;
use super::{
    Account, Batch, Engine, Inquiry, NewRun, Overrun, Request, RunSummary, Standing, Store,
    StoredRun, ledger, sealing, tokens,
};
use crate::base::error::{Error, Result};
use crate::base::run_error::RunError;
use crate::storage::postgres::Lane;
use crate::storage::sql::{Db, Done, Patience, StoreError, Weight, values};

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
    /// Set for a new run that a budget has no room for. It is not counted, and must stop at once.
    pub overrun: Option<Overrun>,
}

/// The budgets that a new run needs room in.
pub struct Admission {
    pub account: Account,
    /// Whether one with no room is turned away, so that nothing of it is stored.
    pub turns_away: bool,
}

/// What is found out as a lease is taken.
#[derive(Default)]
struct Taken {
    is_overtaken: bool,
    overrun: Option<Overrun>,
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
    run_id: String,
    lane: Lane,
    progress: Mutex<Progress>,
    #[expect(dead_code, reason = "it is counted")]
    holding: Arc<()>,
}

#[derive(Default)]
struct Progress {
    /// Set once the run may be this process's.
    holder: Option<Arc<str>>,
    stored_records: u32,
    /// The most that the run can have from this lease. That is more than is known to be stored after a commit whose fate is unknown.
    sent_records: u32,
    has_stopped: bool,
}

impl Store {
    /// Waits until no other turn of its thread is going on. Where it [follows](NewRun::follows) a turn that was cut
    /// short, it is refused with that one's id as [`RunError::GoingOn`].
    pub async fn begin_run(
        &self,
        run: NewRun,
        admission: Option<Admission>,
        first: Batch,
        patience: Patience,
    ) -> Result<Lease, RunError> {
        let thread = Thread::of_new(&run, self.secret());
        let id = run.id.clone();
        let take = move |tx: &dyn Db, first: &Batch, holder: &str| {
            run.token.map(|digest| tokens::check(tx, digest)).transpose()?;
            insert(tx, &run, first, holder)?;
            let Some(Admission { account, turns_away }) = &admission else {
                return Ok(Taken::default());
            };
            match account.admit(tx)? {
                Some(Overrun { breach, retry_after }) if *turns_away => {
                    let (limit, why) =
                        (breach.limit, format!("the run was not started: it has {breach}"));
                    Err(StoreError::Refused(RunError::OverBudget { limit, why, retry_after }))
                }
                overrun => Ok(Taken { overrun, ..Taken::default() }),
            }
        };
        self.lease(id, first, thread, patience, take).await
    }

    /// The run that was started or answered under this key.
    pub async fn run_of_request(&self, request: Request) -> Result<Option<RunSummary>, RunError> {
        let sql = "SELECT id, request = keyed(?2) FROM runs WHERE request_key = keyed(?1) UNION ALL
            SELECT (SELECT id FROM runs WHERE key = run), request = keyed(?2) FROM answer_keys WHERE request_key = keyed(?1)";
        let found: Option<(String, bool)> = self
            .read_quickly(move |db| {
                db.first(sql, values![request.key, request.asked], |row| {
                    Ok((row.get(0)?, row.get(1)?))
                })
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
        let (run_id, records) = (run.summary.run_id.clone(), first.after);
        let was_idle = run.summary.stop_reason.is_some();
        let thread = Thread::of_stored(run).filter(|_| first.stop.is_none());
        let own = thread.clone();
        let take = move |tx: &dyn Db, _: &Batch, holder: &str| {
            let is_late = own.as_ref().map_or(Ok(false), |thread| thread.has_gone_on(tx))?;
            let sql = "UPDATE runs SET holder = ?1, served = served OR ?4, restored = false, overtaken = overtaken OR ?5,
                tries = iif(?6, tries + 1, 0) WHERE id = ?2 AND records = ?3 RETURNING overtaken";
            let is_a_try = occasion == Occasion::Automatic;
            let values = values![holder, run_id, records, served, is_late, is_a_try];
            match tx.first(sql, values, |row| row.get(0))? {
                Some(is_overtaken) if was_idle => Ok(Taken { is_overtaken, overrun: None }),
                _ => Err(StoreError::Refused(RunError::TakenUp { run_id: run_id.clone() })),
            }
        };
        self.lease(run.summary.run_id.clone(), first, thread, patience, take).await
    }

    async fn lease(
        &self,
        run_id: String,
        first: Batch,
        thread: Option<Thread>,
        patience: Patience,
        take: impl Fn(&dyn Db, &Batch, &str) -> Done<Taken> + Send + Sync + 'static,
    ) -> Result<Lease, RunError> {
        let (weight, progress) = (first.weight(), first.progress());
        let (lane, holding) = (Lane::default(), self.0.holdings.clone());
        let state = Arc::new(LeaseState { run_id, lane, progress: Mutex::default(), holding });
        let mut lease =
            Lease { store: self.clone(), state: state.clone(), is_overtaken: false, overrun: None };
        let work = Arc::new((first, thread.clone(), take, self.0.sealing.clone()));
        loop {
            let (own, work) = (state.clone(), work.clone());
            let write_first = move |tx: &dyn Db| {
                let ((first, thread, take, sealing), holder) = (&*work, tx.holder()?);
                sealing::check_once(tx, sealing, &holder)?;
                thread.iter().try_for_each(|it| it.lock(tx))?;
                let taken = take(tx, first, &holder)?;
                thread.iter().try_for_each(|it| it.check_is_free(tx))?;
                write(tx, &own.run_id, &holder, first)?;
                own.progress.lock().holder = Some(holder);
                Ok(taken)
            };
            let own = state.clone();
            let note = move |done: &Done<Taken>| {
                own.note(done, progress);
                own.progress.lock().holder.take_if(|_| !may_be_made(done));
            };
            let until = patience.until.min(Instant::now() + LEASE_PATIENCE);
            let terms = Patience { until, ..patience.clone() };
            match (self.queue((weight, Some(&state.lane)), terms, write_first, note).await, &thread)
            {
                (Ok(taken), _) => {
                    (lease.is_overtaken, lease.overrun) = (taken.is_overtaken, taken.overrun);
                    return Ok(lease);
                }
                (Err(StoreError::ThreadBusy | StoreError::Locked), _) if patience.is_stopped() => {
                    return Err(Error::told_to_stop().into());
                }
                (Err(StoreError::ThreadBusy), Some(thread)) => {
                    self.wait_for(thread, &patience).await?;
                }
                (Err(StoreError::Refused(refusal)), _) => return Err(refusal),
                (Err(failure), _) => return Err(self.error(failure).into()),
            }
        }
    }

    async fn wait_for(&self, thread: &Thread, patience: &Patience) -> Result<(), RunError> {
        while !self.make_free(thread).await? {
            if patience.is_stopped() {
                return Err(Error::told_to_stop().into());
            } else if Instant::now() + THREAD_POLL >= patience.until {
                return Err(Error::thread_is_busy().into());
            }
            tokio::time::sleep(THREAD_POLL).await;
        }
        Ok(())
    }
}

fn may_be_made<T>(done: &Done<T>) -> bool {
    matches!(done, Ok(_) | Err(StoreError::Unsettled(_)))
}

impl LeaseState {
    fn holder(&self) -> Done<Arc<str>> {
        self.progress.lock().holder.clone().ok_or_else(no_longer_held)
    }

    fn note<T>(&self, done: &Done<T>, (records, has_stopped): (u32, bool)) {
        let mut progress = self.progress.lock();
        if may_be_made(done) {
            progress.sent_records = progress.sent_records.max(records);
        }
        if done.is_ok() {
            (progress.stored_records, progress.has_stopped) = (records, has_stopped);
        }
    }
}

impl Lease {
    /// Fails if another process may have the run by now. It asks nobody, and so takes no time.
    pub fn check(&self) -> Result<()> {
        match &self.store.0.engine {
            Engine::Postgres(it)
                if !self.state.holder().is_ok_and(|name| it.still_holds(&name)) =>
            {
                Err(Error::Host("this process's lease on the run has run out".to_owned()))
            }
            _ => Ok(()),
        }
    }

    /// Queues the batch at once, so batches are stored in the order of the calls. It succeeds only if
    /// all before it have, even where it has nothing new.
    pub fn commit(
        &self,
        batch: Batch,
        patience: Patience,
    ) -> impl Future<Output = Result<()>> + use<> {
        let (state, progress) = (self.state.clone(), batch.progress());
        if !batch.sync && progress == (state.progress.lock().stored_records, false) {
            return Either::Left(ready(Ok(())));
        }
        let (terms, store, own) =
            ((batch.weight(), Some(&self.state.lane)), self.store.clone(), state.clone());
        let write_batch = move |tx: &dyn Db| write(tx, &state.run_id, &state.holder()?, &batch);
        let written =
            store.queue(terms, patience, write_batch, move |done| own.note(done, progress));
        Either::Right(async move { written.await.map_err(|failure| store.error(failure)) })
    }

    /// As [`commit`](Self::commit), with the one record that `finish` adds to the batch once it knows how the
    /// ledger stands. Nobody can add to what it was told in between.
    pub fn commit_by_ledger<T, F>(
        &self,
        mut batch: Batch,
        patience: Patience,
        inquiry: Inquiry,
        finish: F,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Standing, &mut Batch) -> T + Send + 'static,
    {
        let (store, state, own) = (self.store.clone(), self.state.clone(), self.state.clone());
        // A total may have many calls to add up.
        let weight =
            batch.weight().max(if inquiry.sums.is_empty() { Weight::Small } else { Weight::Large });
        let progress = (batch.progress().0 + 1, false);
        let write_batch = move |tx: &dyn Db| {
            ledger::lock(tx, &inquiry)?;
            let made = finish(&ledger::standing(tx, &inquiry)?, &mut batch);
            write(tx, &state.run_id, &state.holder()?, &batch).map(|()| made)
        };
        let terms = (weight, Some(&self.state.lane));
        let written =
            store.queue(terms, patience, write_batch, move |done| own.note(done, progress));
        async move { written.await.map_err(|failure| store.error(failure)) }
    }
}

impl Drop for Lease {
    /// Whatever kept the run's stop from being stored, such as a full disk, may keep this from it too.
    fn drop(&mut self) {
        if self.state.progress.lock().has_stopped {
            return;
        }
        let state = self.state.clone();
        self.store.owe(Some(&self.state.lane), move |tx| {
            // After its stop, the run may be held again by this same process.
            let sql =
                "UPDATE runs SET holder = NULL WHERE id = ?1 AND holder = ?2 AND records <= ?3";
            let progress = state.progress.lock();
            let Some(holder) = progress.holder.as_deref().filter(|_| !progress.has_stopped) else {
                return Ok(());
            };
            tx.run(sql, values![state.run_id, holder, progress.sent_records])
        });
    }
}
