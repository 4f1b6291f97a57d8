//! What one transaction stores of a run, and the SQL that does it.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{
    Account, Counts, Entry, LedgerEntry, NewNotice, Owner, PlanUse, Spent, departures, entries,
    ledger, notices, plans, setups, trees,
};
use crate::base::error::Error;
use crate::base::secret::{Payload, Redacted};
use crate::base::types::StopReason;
use crate::storage::record::{Row, Usage};
use crate::storage::sql::{Db, Done, Param, StoreError, Weight, values};

const SMALL_BATCH_BYTES: usize = 256 << 10;
/// What a record costs besides its data, and a read, which changes a page of its own.
const BYTES_PER_ROW: usize = 512;
const BYTES_PER_READ: usize = 4096;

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
    /// The digest of a user's token, which must still be good as the run is stored.
    pub token: Option<[u8; 32]>,
    /// For a child: its parent's id, and its root's.
    pub above: Option<(String, String)>,
    pub served: bool,
    /// Whether it may not begin while its thread's last turn is one that a server is yet to resume.
    pub follows: bool,
    pub started_at: Timestamp,
}

/// Digests of an idempotency key, and of what was asked under it.
#[derive(Debug, Clone, Copy)]
pub struct Request {
    pub key: [u8; 32],
    pub asked: [u8; 32],
}

/// Why a run stops, where that bears on resuming it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StopCause {
    ModelIsDown,
    /// That says nothing against trying the run again.
    HostWasToldToStop,
}

/// What one transaction stores.
#[derive(Default)]
#[allow(clippy::struct_excessive_bools, reason = "facts that don't depend on each other")]
pub struct Batch {
    /// The number of records stored before these.
    pub after: u32,
    pub records: Vec<Row<Redacted<Payload>>>,
    /// Whose memory the next four fields are about.
    pub tenant: String,
    pub written: Vec<Entry>,
    pub read_ids: Vec<String>,
    /// Whether any of those is working memory, which another run may end.
    pub has_read_working_memory: bool,
    /// A task whose working memory ends here.
    pub ended_task: Option<String>,
    pub spent: Spent,
    pub counts: Counts,
    /// A call that is ruled on, is approved or starts.
    pub entered: Option<LedgerEntry>,
    pub plan_use: Option<PlanUse>,
    /// The ids of the calls that are settled, and whether each took effect.
    pub settled: Vec<(String, bool)>,
    /// The tokens of these records, and the budgets that they count against.
    pub usage: Usage,
    pub account: Option<Account>,
    /// Set when the run stops, which also gives up the lease.
    pub stop: Option<StopReason>,
    pub cause: Option<StopCause>,
    /// Set where a root that has children ends for good.
    pub ends_children: bool,
    /// When the first of the calls that the run stops for expires.
    pub expires_at: Option<Timestamp>,
    pub notice: Option<NewNotice>,
    /// That of the request which brought an answer.
    pub answer_key: Option<Request>,
    /// The user's own, sealed. They replace those that the run had, and go when it ends.
    pub credentials: Option<Redacted<Vec<u8>>>,
    /// Whether this must survive a power cut, and not only the death of the process.
    pub sync: bool,
    /// Whether the run has written memory, which may be much to index or to end.
    pub run_has_written: bool,
}

impl Batch {
    pub(super) fn weight(&self) -> Weight {
        let bytes =
            self.records.iter().map(|record| record.data.get().original_bytes() + BYTES_PER_ROW);
        let bytes = bytes.sum::<usize>() + self.read_ids.len() * BYTES_PER_READ;
        if self.sync {
            Weight::Synced
        } else if self.run_has_written || bytes > SMALL_BATCH_BYTES {
            Weight::Large
        } else {
            Weight::Small
        }
    }

    /// Once this is stored: how many records the run has, and whether it has stopped.
    pub fn progress(&self) -> (u32, bool) {
        (self.records.last().map_or(self.after, |last| last.seq + 1), self.stop.is_some())
    }
}

pub(super) fn no_longer_held() -> StoreError {
    let why = "this process no longer holds the run, or an earlier part of it could not be stored";
    Error::Host(why.to_owned()).into()
}

pub(super) fn insert(tx: &dyn Db, run: &NewRun, first: &Batch, holder: &str) -> Done {
    let sql = r#"INSERT INTO runs (id, component, eval_case, agent, goal, tenant, task, "user", thread, labels,
            tenant_key, user_key, thread_key, request_key, request, served, started_us, holder, parent, root, setup)
        VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, keyed(?11), keyed(?12), keyed(?13), keyed(?14), keyed(?15), ?16, ?17, ?18, ?19, ?20, ?21)
        ON CONFLICT DO NOTHING"#;
    let [case, task, user, thread] = [&run.eval_case, &run.task, &run.user, &run.thread]
        .map(|it| it.as_ref().map(Redacted::get));
    let labels = run.labels.iter().map(|(name, value)| (name, value.get().as_str()));
    let labels = (labels.len() > 0).then(|| labels.collect::<serde_json::Value>().to_string());
    let (key, asked) = run.request.map(|it| (it.key, it.asked)).unzip();
    let Owner { tenant: tenant_key, user: user_key, thread: thread_key } = run.owner;
    let (agent, goal, tenant) = (run.agent.get(), run.goal.get(), run.tenant.get());
    let (parent, root) = run.above.clone().unzip();
    let parts = first.records.first().and_then(|it| it.data.get().parts.as_deref());
    parts.into_iter().try_for_each(|it| setups::keep(tx, it))?;
    let setup = parts.map(|it| it.digest.as_str());
    let values = values![
        run.id,
        run.agent_digest,
        case,
        agent,
        goal,
        tenant,
        task,
        user,
        thread,
        labels,
        tenant_key,
        user_key,
        thread_key,
        key,
        asked,
        run.served,
        run.started_at,
        holder,
        parent,
        root,
        setup,
    ];
    tx.must_change(sql, values, key_is_taken)
}

fn key_is_taken() -> StoreError {
    Error::Conflict("a run has this idempotency key already".to_owned()).into()
}

pub(super) fn write(tx: &dyn Db, run: &str, holder: &str, batch: &Batch) -> Done {
    let ended_task = lock_memory(tx, batch)?;
    advance(tx, run, holder, batch)?;
    if let Some(Request { key, asked }) = batch.answer_key {
        let sql = "INSERT INTO answer_keys SELECT keyed(?2), keyed(?3), key FROM runs WHERE id = ?1 ON CONFLICT DO NOTHING";
        tx.must_change(sql, values![run, key, asked], key_is_taken)?;
    }
    if let Some(sealed) = &batch.credentials {
        tx.run("UPDATE runs SET credentials = ?2 WHERE id = ?1", values![run, *sealed.get()])?;
    }
    for records in batch.records.chunks(tx.rows_at_once()) {
        add_records(tx, run, records)?;
    }
    if batch.ends_children {
        trees::end_children(tx, run)?;
    }
    for (call_id, happened) in &batch.settled {
        ledger::settle(tx, run, call_id, *happened)?;
    }
    batch.entered.iter().try_for_each(|entry| ledger::enter(tx, entry))?;
    batch.plan_use.into_iter().try_for_each(|it| plans::note_use(tx, run, it))?;
    batch.notice.iter().try_for_each(|notice| notices::insert(tx, run, notice))?;
    if let Some(account) = batch.account.as_ref().filter(|_| batch.usage.total() > 0) {
        account.charge(tx, 0, batch.usage)?;
    }
    for entry in &batch.written {
        entries::insert(tx, &batch.tenant, entry)?;
        let sign = "UPDATE entries SET author = (SELECT user_key FROM runs WHERE id = ?1) WHERE tenant = ?2 AND id = ?3";
        tx.run(sign, values![run, batch.tenant, entry.id])?;
    }
    if !batch.read_ids.is_empty() {
        departures::note_reads(
            tx,
            run,
            &batch.tenant,
            &batch.read_ids,
            batch.has_read_working_memory,
        )?;
    }
    ended_task.into_iter().try_for_each(|task| entries::end_task(tx, &batch.tenant, task).map(drop))
}

/// Returns the task that ends, if it may have anything to end.
fn lock_memory<'a>(tx: &dyn Db, batch: &'a Batch) -> Done<Option<&'a str>> {
    let mut ended = batch.ended_task.as_deref();
    if let Some(task) = ended.filter(|_| batch.written.is_empty())
        && !entries::has_working_memory(tx, &batch.tenant, task)?
    {
        ended = None;
    }
    if ended.is_some() || !batch.written.is_empty() || !batch.read_ids.is_empty() {
        let owners = batch.written.iter().map(|it| it.owner.as_deref()).chain(ended.map(Some));
        entries::lock_owners(tx, &batch.tenant, owners)?;
    }
    Ok(ended)
}

/// The fence: it fails unless the process still holds the run, and all that came before is stored. It also keeps
/// what a server goes by when it resumes runs by itself. The `||` keeps Postgres from the index of all held runs.
fn advance(tx: &dyn Db, run: &str, holder: &str, batch: &Batch) -> Done {
    let sql = "UPDATE runs SET records = ?4, steps = iif(steps > ?5, steps, ?5), active_us = ?6, cpu_us = ?7,
            stop_reason = ?8, holder = iif(?8 IS NULL, holder, NULL), tools = ?9, tool_errors = ?10, denials = ?11,
            input_tokens = ?12, output_tokens = ?13, cost = ?21, untrusted = ?14, unvetted = ?15, expires_us = ?16, credentials = iif(?20, NULL, credentials),
            tries = iif(?17, tries, 0), outage_us = CASE WHEN ?18 THEN outage_us WHEN ?19 IS NOT NULL THEN coalesce(outage_us, ?19) END
        WHERE id = ?1 AND holder || '' = ?2 AND records = ?3
            /* AND EXISTS (SELECT 1 FROM holders WHERE name = ?2 AND until > clock_timestamp()) */";
    let Counts {
        tools,
        tool_errors,
        denials,
        input_tokens,
        output_tokens,
        cost,
        untrusted,
        unvetted,
    } = &batch.counts;
    let (tools, stop) = (format!(" {} ", tools.join(" ")), batch.stop.map(StopReason::as_str));
    let (records, last_step) = (batch.progress().0, batch.records.last().map_or(0, |it| it.step));
    let cost = cost.map(f64::from);
    let is_unfinished = batch.stop.is_none_or(|it| it == StopReason::Interrupted);
    let keeps_its_tries = is_unfinished && batch.cause != Some(StopCause::HostWasToldToStop);
    let outage = (batch.cause == Some(StopCause::ModelIsDown)).then(Timestamp::now);
    let has_ended = batch.stop.is_some_and(StopReason::is_final) && outage.is_none();
    let values = values![
        run,
        holder,
        batch.after,
        records,
        last_step,
        batch.spent.active,
        batch.spent.cpu,
        stop,
        tools,
        tool_errors,
        denials,
        input_tokens,
        output_tokens,
        untrusted,
        unvetted,
        batch.expires_at,
        keeps_its_tries,
        is_unfinished,
        outage,
        has_ended,
        cost,
    ];
    tx.must_change(sql, values, no_longer_held)
}

fn add_records(tx: &dyn Db, run: &str, records: &[Row<Redacted<Payload>>]) -> Done {
    let texts: Vec<_> = records
        .iter()
        .map(|it| {
            let own = it.data.get().parts.as_ref().map_or(it.data.get(), |parts| &parts.own);
            (it.kind.as_str(), own.shown.get(), own.sealed.as_deref())
        })
        .collect();
    let mut values = vec![run.value()];
    for (record, (kind, shown, sealed)) in records.iter().zip(&texts) {
        let Row { seq, step, call, at, duration, .. } = record;
        values
            .extend_from_slice(values![*seq, *step, *call, *kind, *at, *duration, *shown, *sealed]);
    }
    if records.len() == 1 {
        // SQLite keeps a journal for each statement that may add several.
        let sql = "INSERT INTO records VALUES ((SELECT key FROM runs WHERE id = ?1), ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)";
        return tx.run(sql, &values);
    }
    let places: Vec<_> = (2..=values.len()).map(|place| format!("?{place}")).collect();
    let rows: Vec<_> =
        places.chunks(places.len() / records.len()).map(|it| it.join(", ")).collect();
    let sql = format!(
        "INSERT INTO records SELECT key, added.* FROM runs, (VALUES ({})) AS added WHERE id = ?1",
        rows.join("), (")
    );
    tx.run(&sql, &values)
}
