//! Really deleting: from the tables and the index, and on SQLite from free pages and the WAL.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::entries::ENTRY_IS_SEEN;
use super::{Store, entries, ledger, owner, runs, spending, tokens};
use crate::base::error::{Error, Result, bad_input};
use crate::base::types::Tier;
use crate::storage::sql::{Db, Done, Value, Weight, owned, values};

/// So long a receiver may be down, and pruning loses none of its notices.
const NOTICE_KEEPS_ITS_RUN: Duration = Duration::from_hours(3 * 24);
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
        let id = id.to_owned();
        self.erase(false, move |tx| {
            let sql = &format!("DELETE FROM runs WHERE id = ?1 AND {IS_IDLE}");
            if tx.change(sql, values![id, runs::dead_processes(tx)?])? == 0 {
                return Err(bad_input!("run {id} is still going on. Stop it first").into());
            }
            Ok(())
        })
        .await
    }

    /// Drops expired entries, and whatever is from before its cut-off. A seed's entries have no age.
    /// Totals and budgets keep what they count, which today is all since `counted_since`.
    pub async fn prune(
        &self,
        runs_before: Option<Timestamp>,
        tiers_before: Vec<(Tier, Timestamp)>,
        counted_since: Timestamp,
        dry_run: bool,
    ) -> Result<Pruned> {
        self.settle_imports(None).await?;
        let now = Timestamp::now();
        let is_old = format!(
            "parent IS NULL AND started_us < ?1 AND (SELECT at_us FROM records WHERE run = key ORDER BY seq DESC LIMIT 1) < ?1 AND {IS_IDLE}
             AND NOT EXISTS (SELECT 1 FROM notices WHERE run = key AND at_us > ?3)"
        );
        // An eval's run is blocked for good, and nobody is waited for.
        let waits = "(stop_reason IS NOT DISTINCT FROM 'blocked' AND eval_case IS NULL)";
        let (old_runs, waiting_runs) = (
            format!("runs WHERE {is_old} AND NOT {waits}"),
            format!("runs WHERE {is_old} AND {waits}"),
        );
        let old_entries = format!(
            "(expires_us <= ?1 OR (created_us < CASE tier WHEN 'working' THEN ?2 WHEN 'episodic' THEN ?3 ELSE ?4 END
                AND origin ->> 'kind' NOT IN ('seed', 'knowledge'))) AND {ENTRY_IS_SEEN}"
        );
        let [working, episodic, semantic] = [Tier::Working, Tier::Episodic, Tier::Semantic]
            .map(|tier| tiers_before.iter().find(|it| it.0 == tier).map(|it| it.1));
        let of_runs =
            owned![runs_before, self.read(runs::dead_processes).await?, now - NOTICE_KEEPS_ITS_RUN];
        let of_entries = owned![now, working, episodic, semantic];

        let (mut kept_waiting, mut run_keys) = (0, Vec::new());
        if runs_before.is_some() {
            kept_waiting =
                self.keys(format!("SELECT key FROM {waiting_runs}"), of_runs.clone()).await?.len();
            run_keys = self.keys(format!("SELECT key FROM {old_runs}"), of_runs.clone()).await?;
        }
        let entry_keys = self
            .keys(format!("SELECT key FROM entries WHERE {old_entries}"), of_entries.clone())
            .await?;
        if dry_run {
            return Ok(Pruned {
                dry_run,
                runs: run_keys.len(),
                entries: entry_keys.len(),
                kept_waiting,
            });
        }
        // Each is looked at again as it is deleted, since runs go on between the transactions.
        let with = |values: &[Value<'static>], key| [values, &[Value::Int(key)]].concat();
        let delete_run = format!("DELETE FROM {old_runs} AND key = ?4");
        let runs = self
            .in_turns(Weight::Large, run_keys, move |tx, key| {
                tx.change(&delete_run, &with(&of_runs, key))
            })
            .await?;
        let still_old = format!("key = ?5 AND {old_entries}");
        let delete_entry = move |tx: &dyn Db, key| {
            let tenants =
                tx.column::<String>("SELECT tenant FROM entries WHERE key = ?1", values![key])?;
            tenants.iter().try_for_each(|tenant| entries::lock(tx, tenant))?;
            let doomed = entries::find(tx, &still_old, &with(&of_entries, key))?;
            doomed.iter().try_for_each(|it| entries::remove(tx, it)).map(|()| doomed.len())
        };
        let entries = self.in_turns(Weight::Large, entry_keys, delete_entry).await?;
        self.transact(move |tx| {
            ledger::prune(tx, counted_since)?;
            spending::prune(tx, counted_since)?;
            tokens::prune(tx)?;
            tx.run("DELETE FROM evals WHERE ended_us < ?1", values![runs_before])
        })
        .await?;
        self.drop_unused_setups().await?;
        self.clear_copies().await.map(|()| Pruned { dry_run, runs, entries, kept_waiting })
    }

    /// Drops what the totals and budgets of an eval case's own tenant have counted.
    pub async fn drop_counts_of(&self, tenant: &str) -> Result<()> {
        let tenant = owner::key(tenant);
        self.write(Weight::Small, move |tx| {
            for table in ["ledger", "spending"] {
                tx.run(
                    &format!("DELETE FROM {table} WHERE tenant_key = keyed(?1)"),
                    values![tenant],
                )?;
            }
            Ok(())
        })
        .await
    }

    /// No other write goes on beside it, so it finds every copy. With a dry run, `work` must write nothing.
    pub(super) async fn erase<T: Send + 'static>(
        &self,
        dry_run: bool,
        work: impl FnOnce(&dyn Db) -> Done<T> + Send + 'static,
    ) -> Result<T> {
        if dry_run {
            return self.read(|db| db.snapshot().and_then(|()| work(db))).await;
        }
        let done = self.write(Weight::Alone, work).await?;
        self.clear_copies().await.map(|()| done)
    }

    pub(super) async fn clear_copies(&self) -> Result<()> {
        self.sweep().await.map_err(|cause| Error::Host(format!("it is deleted, but copies may be left in the store's files: {cause}. Run `bulkhead prune` to clear them")))
    }
}
