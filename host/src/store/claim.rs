//! Writing runs. Only the holder of a run's claim can, and each write checks that it still is.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use jiff::Timestamp;
use rusqlite::{Connection, Transaction, params};

use super::columns::micros;
use super::holder::Holder;
use super::{Entry, Failure, Record, Spent, Store, StoredRun, entries, erase};
use crate::error::{Error, Result, bad_input};
use crate::secret::{Payload, Redacted};
use crate::vocabulary::StopReason;

pub struct NewRun {
    pub id: String,
    pub agent_digest: Option<String>,
    pub eval_case: Option<Redacted<String>>,
    pub agent: Redacted<String>,
    pub goal: Redacted<String>,
    pub tenant: Redacted<String>,
    pub task: Option<Redacted<String>>,
    pub user: Option<Redacted<String>>,
    pub started_at: Timestamp,
}

/// What one transaction stores.
#[derive(Default)]
pub struct Batch {
    /// The number of records stored before these.
    pub after: u32,
    pub records: Vec<Record<Redacted<Payload>>>,
    /// Whose memory the next three fields are about.
    pub tenant: String,
    pub written: Vec<Entry>,
    pub read_ids: Vec<String>,
    /// A task whose working memory ends here.
    pub ended_task: Option<String>,
    pub spent: Spent,
    /// Set when the run stops, which also gives up the claim.
    pub stop: Option<StopReason>,
    /// Whether this must survive a power cut, and not only the death of the process.
    pub sync: bool,
}

/// The right to write to one run. Dropped before the run stops, it leaves the run interrupted.
pub struct Claim {
    store: Store,
    run: i64,
    holder: String,
    stopped: Arc<AtomicBool>,
}

impl Store {
    pub async fn begin_run(&self, run: NewRun, first: Batch) -> Result<Claim> {
        self.claim(first, move |tx, holder| {
            let mut insert = tx.prepare_cached(
                "INSERT INTO runs (id, agent, goal, tenant, task, user, started_us, holder, component, eval_case)
                 VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)",
            )?;
            let (task, user) = (run.task.as_ref().map(Redacted::get), run.user.as_ref().map(Redacted::get));
            let started = run.started_at.as_microsecond();
            Ok(insert.insert(params![run.id, run.agent.get(), run.goal.get(), run.tenant.get(), task, user, started, holder, run.agent_digest, run.eval_case.as_ref().map(Redacted::get)])?)
        })
        .await
    }

    /// Takes a run that was not going on when it was read, unless anyone has written to it since.
    /// Every claim writes a record, so of two who read the same run, only one gets it.
    pub async fn take_over(&self, run: &StoredRun, first: Batch) -> Result<Claim> {
        let (key, id, records) = (run.key, run.summary.run_id.clone(), first.after);
        let was_idle = run.summary.stop_reason.is_some();
        self.claim(first, move |tx, holder| {
            let mut take = tx.prepare_cached("UPDATE runs SET holder = ?1 WHERE key = ?2 AND records = ?3")?;
            if !was_idle || take.execute((holder, key, records))? == 0 {
                return Err(bad_input!("another process has taken up run {id}, so this one did nothing. `bulkhead trace {id}` shows where it stands").into());
            }
            Ok(key)
        })
        .await
    }

    async fn claim(
        &self,
        first: Batch,
        take: impl FnOnce(&Transaction, &str) -> Result<i64, Failure> + Send + 'static,
    ) -> Result<Claim> {
        let (folder, process) = (self.0.folder.clone(), self.0.holder.clone());
        let (run, holder) = self
            .submit(move |db| {
                let holder = if let Some(holder) = process.get() {
                    holder
                } else {
                    let new = Holder::register(&folder).map_err(|cause| {
                        Error::host(format_args!("write to {}", folder.display()), cause)
                    })?;
                    process.get_or_init(|| new)
                };
                let run = transact(db, first.sync, |tx| {
                    let run = take(tx, &holder.name)?;
                    write(tx, run, &holder.name, &first).map(|()| run)
                })?;
                Ok((run, holder.name.clone()))
            })
            .await?;
        Ok(Claim { store: self.clone(), run, holder, stopped: Arc::default() })
    }
}

impl Claim {
    /// Queues the batch at once, so batches are stored in the order of the calls.
    pub fn commit(&self, batch: Batch) -> impl Future<Output = Result<()>> + use<> {
        let (run, holder, stopped) = (self.run, self.holder.clone(), self.stopped.clone());
        self.store.submit(move |db| {
            transact(db, batch.sync, |tx| write(tx, run, &holder, &batch))?;
            stopped.store(batch.stop.is_some(), Ordering::Relaxed);
            Ok(())
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let (run, holder, stopped) = (self.run, self.holder.clone(), self.stopped.clone());
        drop(self.store.submit(move |db| {
            // After its stop, the run may be held again by this same process.
            if !stopped.load(Ordering::Relaxed) {
                db.execute(
                    "UPDATE runs SET holder = NULL WHERE key = ?1 AND holder = ?2",
                    (run, holder),
                )?;
            }
            Ok(())
        }));
    }
}

pub(super) fn transact<T>(
    db: &mut Connection,
    sync: bool,
    work: impl FnOnce(&Transaction) -> Result<T, Failure>,
) -> Result<T, Failure> {
    if sync {
        db.pragma_update(None, "synchronous", "FULL")?;
    }
    let done = db.transaction().map_err(Failure::from).and_then(|tx| {
        let done = work(&tx)?;
        tx.commit()?;
        Ok(done)
    });
    if sync {
        db.pragma_update(None, "synchronous", "NORMAL")?;
    }
    done
}

fn write(tx: &Transaction, run: i64, holder: &str, batch: &Batch) -> Result<(), Failure> {
    let last = batch.records.last();
    let still_held = tx
        .prepare_cached(
            "UPDATE runs SET records = coalesce(?4 + 1, records), steps = max(steps, coalesce(?5, 0)),
                 active_us = ?6, cpu_us = ?7, stop_reason = ?8, holder = iif(?8 IS NULL, holder, NULL)
             WHERE key = ?1 AND holder = ?2 AND records = ?3",
        )?
        .execute(params![
            run,
            holder,
            batch.after,
            last.map(|record| record.seq),
            last.map(|record| record.step),
            micros(batch.spent.active),
            micros(batch.spent.cpu),
            batch.stop.map(StopReason::as_str),
        ])?;
    if still_held == 0 {
        return Err(Error::Host(
            "this process no longer holds the run, or an earlier part of it could not be stored"
                .to_owned(),
        )
        .into());
    }

    let mut insert =
        tx.prepare_cached("INSERT INTO records VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)")?;
    for record in &batch.records {
        let Payload { shown, sealed } = record.data.get();
        let (at, duration) = (record.at.as_microsecond(), record.duration.map(micros));
        insert.execute(params![
            run,
            record.seq,
            record.step,
            record.call,
            record.kind.as_str(),
            at,
            duration,
            shown.get(),
            sealed.as_deref()
        ])?;
    }
    for entry in &batch.written {
        entries::insert(tx, &batch.tenant, entry)?;
    }
    for id in &batch.read_ids {
        let read = "INSERT OR REPLACE INTO entry_reads SELECT key, ?3 FROM entries WHERE tenant = ?1 AND id = ?2";
        let is_gone = tx.prepare_cached(read)?.execute((&batch.tenant, id, run))? == 0;
        // Storing the read now would bring the text back.
        if is_gone && erase::was_forgotten(tx, &batch.tenant, id)? {
            return Err(Error::Host(
                "an entry was forgotten just after the run read it".to_owned(),
            )
            .into());
        }
    }
    if let Some(task) = &batch.ended_task {
        entries::end_task(tx, &batch.tenant, task)?;
    }
    Ok(())
}
