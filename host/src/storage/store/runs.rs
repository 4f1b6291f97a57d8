//! Reading runs.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::value::RawValue;

use super::{Location, Store, setups};
use crate::base::error::{Error, Result, bad_input, conflict};
use crate::base::run_error::RunError;
use crate::base::secret::Payload;
use crate::base::types::StopReason;
use crate::storage::record::{Cost, Row};
use crate::storage::sql::{Db, Done, Row as SqlRow, owned, values};

/// Of a run that has not ended for good.
pub(super) const IS_OPEN: &str = "coalesce(stop_reason, 'blocked') IN ('blocked', 'interrupted')";

/// The key of the run whose id is the first parameter.
pub(super) const THE_RUN: &str = "(SELECT key FROM runs WHERE id = ?1)";
/// A run that is resumed this often, and each time is interrupted again, may be what kills its host.
pub const MAX_TRIES: u32 = 5;

/// The time that counts against a run's limits.
#[derive(Debug, Clone, Copy, Default)]
pub struct Spent {
    pub active: Duration,
    pub cpu: Duration,
}

/// What lists and charts know of a run without reading its records.
#[derive(Debug, Clone, Default)]
pub struct Counts {
    /// The tools that it called or tried to.
    pub tools: Vec<String>,
    pub tool_errors: u32,
    pub denials: u32,
    pub input_tokens: u32,
    pub output_tokens: u32,
    pub cost: Option<Cost>,
    pub untrusted: bool,
    pub unvetted: bool,
}

/// A run as lists show it. Its text is masked.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct RunSummary {
    pub run_id: String,
    /// Absent while the run is going on.
    pub stop_reason: Option<StopReason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_case: Option<String>,
    /// The run that delegated to this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_run_id: Option<String>,
    #[serde(skip)]
    pub(crate) root: Option<String>,
    pub agent: String,
    /// The start of the goal.
    pub goal: String,
    pub tenant: String,
    pub task: Option<String>,
    pub user: Option<String>,
    pub thread: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub started_at: Timestamp,
    /// Without the time that it waited for a person.
    pub duration_ms: f64,
    pub steps: u32,
    /// The tools that it called or tried to.
    pub tools: Vec<String>,
    /// Whether only its outline is left, since it had read an entry that was forgotten.
    pub erased: bool,
    /// Grows with each thing that is stored of it.
    #[serde(skip)]
    pub records: u32,
    /// How often in a row it was resumed with nobody asking.
    #[serde(skip)]
    pub(crate) tries: u32,
    /// Whether it is as a backup left it, and so may have done more than is stored.
    #[serde(skip)]
    pub(crate) restored: bool,
}

impl RunSummary {
    /// A tree is decided on, resumed, cancelled and deleted as one.
    pub(crate) fn check_is_a_root(&self) -> Result<()> {
        let of_a_child = |root| {
            conflict!("run {} is a delegate's part of run {root}. Name that one", self.run_id)
        };
        self.root.as_ref().map(of_a_child).map_or(Ok(()), Err)
    }
}

pub struct StoredRun {
    /// Its thread's, its user's and its tenant's.
    pub(super) owner_keys: [Option<Vec<u8>>; 3],
    pub summary: RunSummary,
    pub agent_digest: Option<String>,
    pub spent: Spent,
    pub counts: Counts,
    /// Its user's own, sealed.
    pub credentials: Option<Vec<u8>>,
    pub records: Vec<Row<Payload>>,
}

impl Store {
    /// The run as lists show it, without reading its records.
    pub async fn summary(&self, name: &str) -> Result<RunSummary> {
        let (name, location) = (name.to_owned(), self.0.location.clone());
        self.read(move |db| {
            let dead = dead_processes(db)?;
            find(db, &name, &location, |row| summary(row, &dead))
        })
        .await
    }

    /// How many records the run with this whole id has. It is quick enough to be asked often.
    pub async fn records_of(&self, id: &str) -> Result<Option<u32>> {
        let id = id.to_owned();
        self.read_quickly(move |db| {
            db.first("SELECT records FROM runs WHERE id = ?1", values![id], |row| row.get(0))
        })
        .await
    }

    /// What the run was started with, without reading the rest. Also gives its whole id.
    pub async fn first_record(&self, name: &str) -> Result<(String, Row<Payload>)> {
        let (name, location) = (name.to_owned(), self.0.location.clone());
        self.read(move |db| {
            let id: String = find(db, &name, &location, |row| row.get("id"))?;
            let sql = format!("SELECT * FROM whole_records WHERE run = {THE_RUN} AND seq = 0");
            let first =
                db.first(&sql, values![id], record)?.ok_or_else(|| missing(&name, &location))?;
            Ok((id, first))
        })
        .await
    }

    /// The run, and then at most `limit` of its records, from the number `from` on.
    pub async fn run_from(
        &self,
        id: &str,
        from: u32,
        limit: u32,
    ) -> Result<(RunSummary, Vec<Row<Payload>>)> {
        let summary = self.summary(id).await?;
        if summary.records <= from {
            return Ok((summary, Vec::new()));
        }
        let sql = format!(
            "SELECT * FROM whole_records WHERE run = {THE_RUN} AND seq >= ?2 ORDER BY seq LIMIT ?3"
        );
        let values = owned![summary.run_id, from, limit];
        Ok((summary, self.read(move |db| db.all(&sql, &values, record)).await?))
    }

    /// The run's first record of each of these kinds, but for those from inside a tool's call.
    pub async fn firsts_of(&self, id: &str, kinds: Vec<String>) -> Result<Vec<Row<Payload>>> {
        let sql = format!(
            "SELECT * FROM whole_records WHERE run = {THE_RUN} AND seq IN (SELECT min(seq) FROM records
                WHERE run = {THE_RUN} AND call = 0 AND type IN (SELECT value FROM json_each(?2)) GROUP BY type)"
        );
        let values = owned![id, kinds];
        self.read(move |db| db.all(&sql, &values, record)).await
    }

    /// `name` is a run's id, the start of just one, or `last`.
    pub async fn run(&self, name: &str) -> Result<StoredRun> {
        let (name, location) = (name.to_owned(), self.0.location.clone());
        self.read(move |db| {
            let dead = dead_processes(db)?;
            db.snapshot()?;
            let run = find(db, &name, &location, |row| without_records(row, &dead))?;
            let sql = format!("SELECT * FROM whole_records WHERE run = {THE_RUN} ORDER BY seq");
            Ok(StoredRun { records: db.all(&sql, values![run.summary.run_id], record)?, ..run })
        })
        .await
    }
}

/// Asked before the runs are read. The other way round, a process that finished its run and left
/// in between would seem to have died in it.
pub(super) fn dead_processes(db: &dyn Db) -> Done<Vec<String>> {
    db.dead_among(db.column("SELECT DISTINCT holder FROM runs WHERE holder IS NOT NULL", &[])?)
}

/// A page before a run that is gone would be empty, and so say that there are no more.
pub(super) fn check_cursor(db: &dyn Db, before: Option<&str>) -> Done {
    match before {
        Some(id) if !db.has("runs WHERE id = ?1", values![id])? => Err(bad_input!(
            "`before` names no run, or one that was deleted since. Start from the first page"
        )
        .into()),
        _ => Ok(()),
    }
}

fn missing(name: &str, store: &Location) -> Error {
    RunError::NoSuchRun { run: name.to_owned(), store: store.to_string().into() }.into()
}

fn find<T>(
    db: &dyn Db,
    name: &str,
    store: &Location,
    read: impl FnMut(SqlRow) -> Done<T>,
) -> Done<T> {
    let mut found = if name == "last" {
        db.all("SELECT * FROM runs WHERE parent IS NULL ORDER BY key DESC LIMIT 1", &[], read)?
    } else {
        // Ids are hex, so `g` sorts after whatever may follow the prefix.
        let sql = "SELECT * FROM runs WHERE ?1 != '' AND id >= ?1 AND id < ?1 || 'g' LIMIT 2";
        db.all(sql, values![name.to_ascii_lowercase()], read)?
    };
    if found.len() > 1 {
        return Err(
            bad_input!("more than one run starts with `{name}`. Give more of its id").into()
        );
    }
    Ok(found.pop().ok_or_else(|| missing(name, store))?)
}

/// A run that has no stop, and that no living process holds, was interrupted.
pub(super) fn stop_reason(row: SqlRow, dead_processes: &[String]) -> Done<Option<StopReason>> {
    let abandoned =
        row.get::<Option<String>>("holder")?.is_none_or(|name| dead_processes.contains(&name));
    Ok(row.named_if_any("stop_reason")?.or(abandoned.then_some(StopReason::Interrupted)))
}

pub(super) fn duration_ms(row: SqlRow) -> Done<f64> {
    #[allow(clippy::cast_precision_loss, reason = "exact for centuries")]
    Ok(row.get::<i64>("active_us")? as f64 / 1e3)
}

fn without_records(row: SqlRow, dead_processes: &[String]) -> Done<StoredRun> {
    let summary = summary(row, dead_processes)?;
    let counts = Counts {
        tools: summary.tools.clone(),
        tool_errors: row.get("tool_errors")?,
        denials: row.get("denials")?,
        input_tokens: row.get("input_tokens")?,
        output_tokens: row.get("output_tokens")?,
        cost: row.get::<Option<f64>>("cost")?.map(Cost::from),
        untrusted: row.get("untrusted")?,
        unvetted: row.get("unvetted")?,
    };
    Ok(StoredRun {
        owner_keys: [row.get("thread_key")?, row.get("user_key")?, row.get("tenant_key")?],
        agent_digest: row.get("component")?,
        spent: Spent { active: row.get("active_us")?, cpu: row.get("cpu_us")? },
        credentials: row.get("credentials")?,
        records: Vec::new(),
        summary,
        counts,
    })
}

pub(super) fn summary(row: SqlRow, dead_processes: &[String]) -> Done<RunSummary> {
    Ok(RunSummary {
        run_id: row.get("id")?,
        stop_reason: stop_reason(row, dead_processes)?,
        thread: row.get("thread")?,
        labels: row.json::<Option<_>>("labels")?.unwrap_or_default(),
        duration_ms: duration_ms(row)?,
        tools: row.get::<String>("tools")?.split_whitespace().map(str::to_owned).collect(),
        eval_case: row.get("eval_case")?,
        parent_run_id: row.get("parent")?,
        root: row.get("root")?,
        agent: row.get("agent")?,
        goal: row.get("goal")?,
        tenant: row.get("tenant")?,
        task: row.get("task")?,
        user: row.get("user")?,
        started_at: row.get("started_us")?,
        erased: row.get("erased")?,
        records: row.get("records")?,
        tries: row.get("tries")?,
        restored: row.get("restored")?,
        steps: row.get("steps")?,
    })
}

/// `row` is of the view `whole_records`.
pub(super) fn record(row: SqlRow) -> Done<Row<Payload>> {
    let (seq, own) = (row.get("seq")?, payload(row)?);
    Ok(Row {
        seq,
        step: row.get("step")?,
        call: row.get("call")?,
        kind: row.named("type")?,
        at: row.get("at_us")?,
        duration: row.get("duration_us")?,
        data: if seq == 0 { setups::joined(own, row)? } else { own },
    })
}

pub(super) fn payload(row: SqlRow) -> Done<Payload> {
    Ok(Payload::new(row.json::<Box<RawValue>>("data")?.into(), row.get("sealed")?))
}
