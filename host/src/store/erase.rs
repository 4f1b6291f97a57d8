//! Really deleting: from the tables, the index, free pages and the WAL.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use rusqlite::Connection;
use serde::Serialize;

use super::open::{BUSY_TIMEOUT, waiting_at_most};
use super::{Failure, Store, entries, runs};
use crate::error::{Error, Result, bad_input};
use crate::json;
use crate::vocabulary::Tier;

const WAIT_IN_A_TRY: Duration = Duration::from_millis(20);
const WAIT_BETWEEN_TRIES: Duration = Duration::from_millis(100);
/// Of a run that no process is driving. `?2` lists the dead holders.
const IS_IDLE: &str = "(holder IS NULL OR holder IN (SELECT value FROM json_each(?2)))";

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
                tx.execute("DELETE FROM evals WHERE ended_us < ?1", [old.0])?;
                doomed.iter().try_for_each(|it| entries::remove(tx, it))?;
            }
            Ok(report)
        })
        .await
    }

    /// Then writes the file anew. Zeroing what is freed is not enough, as a page may keep a stale copy
    /// of a row that has moved.
    pub(super) async fn erase<T: Send + 'static>(
        &self,
        dry_run: bool,
        work: impl FnOnce(&Connection) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T> {
        let with_quotes = move |tx: &Connection| {
            let done = work(tx)?;
            let sql = "UPDATE eval_results SET reasons = NULL WHERE reasons IS NOT NULL AND run_id IS NOT NULL
                AND NOT EXISTS (SELECT 1 FROM runs WHERE id = run_id AND NOT erased)";
            if !dry_run {
                tx.execute(sql, [])?;
            }
            Ok(done)
        };
        let done = self.transact(with_quotes).await?;
        if !dry_run {
            self.sweep().await.map_err(|cause| Error::Host(format!("it is deleted, but copies may be left in the store's files: {cause}. Run `bulkhead prune` to clear them")))?;
        }
        Ok(done)
    }

    /// The WAL can't be emptied while another process reads it. Runs go on between the tries.
    async fn sweep(&self) -> Result<()> {
        self.submit(|db| Ok(db.execute_batch("VACUUM")?)).await?;
        let empty_the_wal = |db: &mut Connection| {
            let is_busy = waiting_at_most(db, WAIT_IN_A_TRY, |db| {
                db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get::<_, bool>(0))
            })?;
            Ok(!is_busy?)
        };
        let started = Instant::now();
        while !self.submit(empty_the_wal).await? {
            if started.elapsed() > BUSY_TIMEOUT {
                return Err(Error::Host("another process is reading the store".to_owned()));
            }
            tokio::time::sleep(WAIT_BETWEEN_TRIES).await;
        }
        Ok(())
    }
}
