//! Long work in short transactions, so that runs go on beside it, and what a large import leaves to do.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rusqlite::{Connection, OptionalExtension, Params};

use super::columns::Json;
use super::jobs::Weight;
use super::{Entry, Store, StoreError, entries, liveness};
use crate::base::error::Result;

/// How long one transaction of long work holds the store's lock.
pub const TURN: Duration = Duration::from_millis(40);
/// Longer than other processes take between two tries at the lock.
const PAUSE: Duration = Duration::from_millis(4);

impl Store {
    /// One transaction of long work, after a pause in which others can write.
    pub(super) async fn take_a_turn<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T> {
        tokio::time::sleep(PAUSE).await;
        self.write(Weight::Large, work).await
    }

    /// Does `work` for each key, and adds up what it returns.
    pub(super) async fn in_turns<K: Send + 'static>(
        &self,
        keys: Vec<K>,
        work: impl Fn(&Connection, K) -> Result<usize, StoreError> + Send + Sync + 'static,
    ) -> Result<usize> {
        let (work, mut rest, mut total) = (Arc::new(work), keys.into_iter(), 0);
        while rest.len() > 0 {
            let work = work.clone();
            let turn = move |tx: &Connection| {
                let started = Instant::now();
                while started.elapsed() < TURN
                    && let Some(key) = rest.next()
                {
                    total += work(tx, key)?;
                }
                Ok((rest, total))
            };
            (rest, total) = self.take_a_turn(turn).await?;
        }
        Ok(total)
    }

    pub(super) async fn keys(
        &self,
        table: &str,
        condition: &str,
        values: impl Params + Send + 'static,
    ) -> Result<Vec<i64>> {
        let sql = format!("SELECT rowid FROM {table} WHERE {condition}");
        self.read(move |db| {
            Ok(db.prepare(&sql)?.query_map(values, |row| row.get(0))?.collect::<Result<_, _>>()?)
        })
        .await
    }

    /// Ends each import whose process is gone.
    pub(super) async fn settle_imports(&self, tenant: Option<&str>) -> Result<()> {
        self.end_abandoned(tenant, false).await
    }

    /// Only those that are committed. The others are out of sight, so a reader need not wait for them to go.
    pub async fn finish_imports(&self) -> Result<()> {
        self.end_abandoned(None, true).await
    }

    async fn end_abandoned(&self, tenant: Option<&str>, only_committed: bool) -> Result<()> {
        let (tenant, folder) = (tenant.map(str::to_owned), self.0.folder.clone());
        let abandoned = self.read_quickly(move |db| {
            let mut query = db.prepare_cached(
                "SELECT key, holder FROM imports WHERE (?1 IS NULL OR tenant = ?1) AND committed >= ?2",
            )?;
            let imports: Vec<(i64, String)> =
                query.query_map((&tenant, only_committed), |row| row.try_into())?.collect::<Result<_, _>>()?;
            Ok(imports
                .into_iter()
                .filter(|(_, name)| !liveness::is_alive(&folder, name))
                .collect::<Vec<_>>())
        });
        for (import, _) in abandoned.await? {
            self.end_import(import).await?;
        }
        Ok(())
    }

    /// Carries out the replacements of an import that is committed, or takes back one that is not. Any
    /// number of processes may do so at once.
    pub(super) async fn end_import(&self, import: i64) -> Result<()> {
        let is_committed =
            self.keys("imports", "key = ?1 AND NOT committed", [import]).await?.is_empty();
        let replace = move |tx: &Connection, key| {
            let sql = "DELETE FROM replacements WHERE entry = ?1 AND import = ?2 RETURNING replacement, has_state";
            let new = tx
                .prepare_cached(sql)?
                .query_row((key, import), |row| row.try_into())
                .optional()?;
            if let Some((Json::<Entry>(mut new), has_state)) = new.filter(|_| is_committed)
                && let Some(old) = entries::find(tx, "key = ?1", [key])?.pop()
            {
                let has_state: bool = has_state;
                if !has_state {
                    (new.state, new.superseded_by) =
                        (old.entry.state, old.entry.superseded_by.clone());
                }
                entries::replace(tx, &old, &new)?;
            }
            Ok(1)
        };
        self.in_turns(self.keys("replacements", "import = ?1", [import]).await?, replace).await?;
        if !is_committed {
            let staged = "partition IN (SELECT key FROM partitions WHERE import = ?1)";
            let remove = |tx: &Connection, key| {
                entries::find(tx, "key = ?1", [key])?
                    .iter()
                    .try_for_each(|it| entries::remove(tx, it))?;
                Ok(1)
            };
            self.in_turns(self.keys("entries", staged, [import]).await?, remove).await?;
        }
        self.transact(move |tx| Ok(tx.execute("DELETE FROM imports WHERE key = ?1", [import])?))
            .await
            .map(drop)
    }
}
