//! Writing runs. Only the holder of a run's claim can, and each write checks that it still is.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Transaction, params};

use super::columns::micros;
use super::holder::Holder;
use super::{
    Counts, Entry, Failure, Owner, Record, Spent, Store, StoredRun, entries, forget, threads,
};
use crate::error::{Error, Result};
use crate::secret::{Payload, Redacted};
use crate::vocabulary::StopReason;

/// How often a turn looks whether another process has finished the one before it.
const THREAD_POLL: Duration = Duration::from_millis(25);

pub struct NewRun {
    pub id: String,
    pub agent_digest: Option<String>,
    pub eval_case: Option<Redacted<String>>,
    pub agent: Redacted<String>,
    pub goal: Redacted<String>,
    pub tenant: Redacted<String>,
    pub task: Option<Redacted<String>>,
    pub user: Option<Redacted<String>>,
    pub thread: Option<Redacted<String>>,
    pub labels: BTreeMap<String, Redacted<String>>,
    pub owner: Owner,
    pub request: Option<Request>,
    pub served: bool,
    pub started_at: Timestamp,
}

/// Digests of an idempotency key, and of what was asked under it.
#[derive(Debug, Clone, Copy)]
pub struct Request {
    pub key: [u8; 32],
    pub asked: [u8; 32],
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
    pub counts: Counts,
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
    /// Waits until no other turn of its thread is going on.
    pub async fn begin_run(&self, run: NewRun, first: Batch) -> Result<Claim> {
        let in_thread = run.owner.thread.is_some();
        self.claim(first, in_thread, move |tx, holder| {
            let mut insert = tx.prepare_cached(
                "INSERT INTO runs (id, component, eval_case, agent, goal, tenant, task, user, thread, labels,
                     tenant_key, user_key, thread_key, request_key, request, served, started_us, holder)
                 VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17, ?18)
                 ON CONFLICT DO NOTHING",
            )?;
            let [case, task, user, thread] =
                [&run.eval_case, &run.task, &run.user, &run.thread].map(|it| it.as_ref().map(Redacted::get));
            let labels = run.labels.iter().map(|(name, value)| (name, value.get().as_str()));
            let labels = (labels.len() > 0).then(|| labels.collect::<serde_json::Value>().to_string());
            let inserted = insert.execute(params![
                run.id, run.agent_digest, case, run.agent.get(), run.goal.get(), run.tenant.get(), task, user, thread, labels,
                run.owner.tenant, run.owner.user, run.owner.thread, run.request.map(|it| it.key), run.request.map(|it| it.asked),
                run.served, run.started_at.as_microsecond(), holder
            ])?;
            if inserted == 0 {
                return Err(Error::Conflict("a run has this idempotency key already".to_owned()).into());
            }
            Ok(tx.last_insert_rowid())
        })
        .await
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
        take: impl Fn(&Transaction, &str) -> Result<i64, Failure> + Send + Sync + 'static,
    ) -> Result<Claim> {
        let work = Arc::new((first, take));
        loop {
            let (store, work) = (self.clone(), work.clone());
            let (folder, process) = (store.0.folder.clone(), store.0.holder.clone());
            let claimed = self.submit(move |db| {
                let (first, take) = &*work;
                let holder = if let Some(holder) = process.get() {
                    holder
                } else {
                    let new = Holder::register(&folder).map_err(|cause| {
                        Error::host(format_args!("write to {}", folder.display()), cause)
                    })?;
                    process.get_or_init(|| new)
                };
                let taken = transact(db, first.sync, |tx| {
                    let run = take(tx, &holder.name)?;
                    if takes_a_turn && threads::is_busy(tx, &folder, run)? {
                        return Err(Failure::ThreadBusy);
                    }
                    write(tx, run, &holder.name, first).map(|()| run)
                });
                match taken {
                    Err(Failure::ThreadBusy) => Ok(None),
                    taken => Ok(Some((taken?, holder.name.clone(), first.stop.is_some()))),
                }
            });
            if let Some((run, holder, stopped)) = claimed.await? {
                return Ok(Claim { store, run, holder, stopped: Arc::new(stopped.into()) });
            }
            tokio::time::sleep(THREAD_POLL).await;
        }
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
        if self.stopped.load(Ordering::Relaxed) {
            return;
        }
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
    let (last, counts) = (batch.records.last(), &batch.counts);
    let still_held = tx
        .prepare_cached(
            "UPDATE runs SET records = coalesce(?4 + 1, records), steps = max(steps, coalesce(?5, 0)),
                 active_us = ?6, cpu_us = ?7, stop_reason = ?8, holder = iif(?8 IS NULL, holder, NULL),
                 tools = ?9, tool_errors = ?10, denials = ?11, input_tokens = ?12, output_tokens = ?13, untrusted = ?14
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
            format!(" {} ", counts.tools.join(" ")),
            counts.tool_errors,
            counts.denials,
            counts.input_tokens,
            counts.output_tokens,
            counts.untrusted,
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
        let sign = "UPDATE entries SET author = (SELECT user_key FROM runs WHERE key = ?3) WHERE tenant = ?1 AND id = ?2";
        tx.prepare_cached(sign)?.execute((&batch.tenant, &entry.id, run))?;
    }
    for id in &batch.read_ids {
        let read = "INSERT OR REPLACE INTO entry_reads SELECT key, ?3 FROM entries WHERE tenant = ?1 AND id = ?2";
        let is_gone = tx.prepare_cached(read)?.execute((&batch.tenant, id, run))? == 0;
        // Storing the read now would bring the text back.
        if is_gone && forget::was_forgotten(tx, &batch.tenant, id)? {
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
