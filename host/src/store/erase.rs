//! Really deleting: from the tables, the index, free pages and the WAL.

use std::collections::BTreeSet;

use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension};
use serde::Serialize;

use super::entries::{self, Kept};
use super::{Entry, Failure, Store, history, runs};
use crate::error::{Error, Result, bad_input};
use crate::json;
use crate::vocabulary::{Scope, Tier};

/// Keeps only what the host chose from a fixed set. A tool's name counts once it is known to be a tool's.
const OUTLINE: &str = "UPDATE records SET sealed = NULL, data = json_patch('{}', json_object(
        'erased', json('true'), 'callId', data -> 'callId', 'kind', data -> 'kind', 'verdict', data -> 'verdict',
        'status', data -> 'status', 'stopReason', data -> 'stopReason', 'usage', data -> 'usage',
        'tool', iif(type = 'tool_started' OR (type = 'policy_decision' AND data ->> 'component' IS NOT NULL), data -> 'tool', NULL)))
    WHERE run = (SELECT key FROM runs WHERE id = ?1)";
/// Of a run that has not ended for good.
const IS_OPEN: &str = "coalesce(stop_reason, 'blocked') IN ('blocked', 'interrupted')";
/// Of a run that no process is driving. `?2` lists the dead holders.
const IS_IDLE: &str = "(holder IS NULL OR holder IN (SELECT value FROM json_each(?2)))";

/// What to forget.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Forget {
    /// One entry, by its id, and the earlier versions that it corrects.
    Entry(String),
    /// Every entry that this user owns.
    User(String),
}

impl Forget {
    fn digest(&self, tenant: &str) -> String {
        match self {
            Self::Entry(id) => json::digest_of(&(tenant, "entry", id)),
            Self::User(user) => json::digest_of(&(tenant, "user", user)),
        }
    }
}

/// What was forgotten, or in a dry run would be.
#[derive(Debug, Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Forgotten {
    pub dry_run: bool,
    pub entries: Vec<String>,
    /// The runs that read or wrote them. Only their outline is left.
    pub erased_runs: Vec<String>,
    /// Those of them that had not ended, and now have.
    pub ended_runs: Vec<String>,
}

/// What was past its age, and is gone unless this was a dry run.
#[derive(Debug, Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Pruned {
    pub dry_run: bool,
    pub runs: usize,
    pub entries: usize,
    /// Runs that are past the age, and wait for a person.
    pub kept_waiting: usize,
}

impl Store {
    pub async fn forget(&self, tenant: &str, what: Forget, dry_run: bool) -> Result<Forgotten> {
        let tenant = tenant.to_owned();
        self.erase(dry_run, move |tx| {
            let sql = "SELECT id FROM runs WHERE key IN (SELECT run FROM departed WHERE name = ?1)";
            let mut departed = tx.prepare_cached(sql)?;
            let departed: Vec<String> = departed.query_map([what.digest(&tenant)], |row| row.get(0))?.collect::<Result<_, _>>()?;
            let doomed = match &what {
                Forget::Entry(id) if !departed.is_empty() && entries::by_id(tx, &tenant, id)?.is_none() => Vec::new(),
                Forget::Entry(id) => history::versions(tx, &tenant, id)?,
                Forget::User(user) => {
                    let shelves = "SELECT key FROM shelves WHERE tenant = ?1 AND owner = ?2 AND scope != 'task'";
                    entries::find(tx, &format!("shelf IN ({shelves})"), (&tenant, user))?
                }
            };
            let mut report = Forgotten { dry_run, entries: doomed.iter().map(|it| it.entry.id.clone()).collect(), ..Forgotten::default() };
            let mut holders = holding_the_text(tx, &doomed)?;
            holders.extend(departed);
            for id in holders {
                let sql = &format!("SELECT {IS_OPEN} FROM runs WHERE id = ?1");
                let Some(is_open) = tx.prepare_cached(sql)?.query_row([&id], |row| row.get::<_, bool>(0)).optional()? else { continue };
                report.ended_runs.extend(is_open.then(|| id.clone()));
                report.erased_runs.push(id);
            }
            if !dry_run {
                // Taking the claim away stops a process that is driving the run, before it stores any more.
                let end = format!(
                    "UPDATE runs SET erased = 1, goal = '', task = NULL, user = NULL, holder = NULL, records = records + 1,
                     stop_reason = iif({IS_OPEN}, 'refused', stop_reason) WHERE id = ?1"
                );
                for id in &report.erased_runs {
                    tx.prepare_cached(OUTLINE)?.execute([id])?;
                    tx.prepare_cached(&end)?.execute([id])?;
                }
                for kept in &doomed {
                    entries::remove(tx, kept)?;
                    let name = Forget::Entry(kept.entry.id.clone()).digest(&tenant);
                    tx.prepare_cached("INSERT OR IGNORE INTO forgotten VALUES (?1)")?.execute([name])?;
                }
                tx.execute("DELETE FROM departed WHERE (SELECT erased FROM runs WHERE key = run)", [])?;
            }
            Ok(report)
        })
        .await
    }

    /// Those of the entries that have not been forgotten.
    pub async fn not_forgotten(&self, tenant: &str, entries: Vec<Entry>) -> Result<Vec<Entry>> {
        let tenant = tenant.to_owned();
        self.read(move |db| {
            let keep = |entry: Entry| {
                was_forgotten(db, &tenant, &entry.id).map(|was| (!was).then_some(entry)).transpose()
            };
            Ok(entries.into_iter().filter_map(keep).collect::<Result<_, _>>()?)
        })
        .await
    }

    pub async fn delete_run(&self, id: &str) -> Result<()> {
        let (id, folder) = (id.to_owned(), self.0.folder.clone());
        self.erase(false, move |tx| {
            let dead = json::to_value(&runs::dead_holders(tx, &folder)?).to_string();
            let sql = &format!("DELETE FROM runs WHERE id = ?1 AND {IS_IDLE}");
            if tx.execute(sql, (&id, dead))? == 0 {
                return Err(bad_input!("run {id} is still going on. Stop it first").into());
            }
            Ok(())
        })
        .await
    }

    /// Drops expired entries, and whatever is from before its cut-off. A seed's entries have no age.
    pub async fn prune(
        &self,
        runs_before: Option<Timestamp>,
        tiers_before: Vec<(Tier, Timestamp)>,
        dry_run: bool,
    ) -> Result<Pruned> {
        let folder = self.0.folder.clone();
        self.erase(dry_run, move |tx| {
            let dead = json::to_value(&runs::dead_holders(tx, &folder)?).to_string();
            let old = (runs_before.map(Timestamp::as_microsecond), dead);
            let is_old = format!("started_us < ?1 AND (SELECT at_us FROM records WHERE run = key ORDER BY seq DESC LIMIT 1) < ?1
                AND {IS_IDLE}");
            // An eval's run is blocked for good, and nobody is waited for.
            let waits = "(stop_reason IS 'blocked' AND eval_case IS NULL)";
            let count = |condition: &str| {
                let sql = format!("SELECT count(*) FROM runs WHERE {is_old} AND {condition}");
                tx.query_row(&sql, old.clone(), |row| row.get::<_, u32>(0)).map(|it| it as usize)
            };
            let cut_offs = tiers_before.iter().map(|(tier, at)| (tier.as_str(), at.as_microsecond())).collect::<serde_json::Value>();
            let aged = "expires_us <= ?1 OR (created_us < ?2 ->> tier AND origin ->> 'kind' != 'seed')";
            let doomed = entries::find(tx, aged, (Timestamp::now().as_microsecond(), cut_offs.to_string()))?;

            let report = Pruned { dry_run, runs: count(&format!("NOT {waits}"))?, entries: doomed.len(), kept_waiting: count(waits)? };
            if !dry_run {
                tx.execute(&format!("DELETE FROM runs WHERE {is_old} AND NOT {waits}"), old.clone())?;
                doomed.iter().try_for_each(|it| entries::remove(tx, it))?;
            }
            Ok(report)
        })
        .await
    }

    /// Then writes the file anew. Zeroing what is freed is not enough, as a page may keep a stale copy
    /// of a row that has moved.
    async fn erase<T: Send + 'static>(
        &self,
        dry_run: bool,
        work: impl FnOnce(&Connection) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T> {
        let done = self.transact(work).await?;
        if !dry_run {
            let swept = self.submit(|db| {
                db.execute_batch("VACUUM")?;
                match db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))? {
                    0 => Ok(()),
                    _ => Err(Error::Host("another process is reading the store".to_owned()).into()),
                }
            });
            swept.await.map_err(|cause| Error::Host(format!("it is deleted, but copies may be left in the store's files: {cause}. Run `bulkhead prune` to clear them")))?;
        }
        Ok(done)
    }
}

pub(super) fn was_forgotten(db: &Connection, tenant: &str, id: &str) -> rusqlite::Result<bool> {
    db.prepare_cached("SELECT 1 FROM forgotten WHERE digest = ?1")?
        .exists([Forget::Entry(id.to_owned()).digest(tenant)])
}

/// Keeps track of the runs whose traces have the text of an entry that is about to go.
pub(super) fn note_departure(
    db: &Connection,
    Kept { key, tenant, entry, .. }: &Kept,
) -> rusqlite::Result<()> {
    let sql = "INSERT OR IGNORE INTO departed SELECT ?1, run FROM entry_reads WHERE entry = ?2 UNION SELECT ?1, key FROM runs WHERE id = ?3";
    let user = entry.owner.clone().filter(|_| entry.scope != Scope::Task).map(Forget::User);
    for name in user.into_iter().chain([Forget::Entry(entry.id.clone())]) {
        db.prepare_cached(sql)?.execute((name.digest(tenant), key, entry.writer()))?;
    }
    Ok(())
}

/// The runs that read or wrote any of these entries.
fn holding_the_text(db: &Connection, doomed: &[Kept]) -> rusqlite::Result<BTreeSet<String>> {
    let mut ids = BTreeSet::from_iter(history::readers(db, doomed)?);
    ids.extend(doomed.iter().filter_map(|it| it.entry.writer().map(str::to_owned)));
    // An eval's run reads its own copy of an entry, from the seed or from its case.
    let sql = "SELECT runs.id FROM runs JOIN records ON run = runs.key, json_each(data, '$.entries') AS entry
        WHERE eval_case IS NOT NULL AND records.type IN ('memory_recalled', 'memory_read')
            AND entry.value ->> 'id' IN (SELECT value FROM json_each(?1))
            AND (sealed IS NOT NULL OR entry.value ->> 'text' IN (SELECT value FROM json_each(?2)))";
    let all = |field: fn(&Entry) -> &str| {
        doomed.iter().map(|it| field(&it.entry)).collect::<serde_json::Value>().to_string()
    };
    for id in db
        .prepare_cached(sql)?
        .query_map([all(|it| &it.id), all(|it| &it.text)], |row| row.get(0))?
    {
        ids.insert(id?);
    }
    Ok(ids)
}
