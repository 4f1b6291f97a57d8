//! What a large import leaves to do once it is committed, or its process is gone.

use super::{Entry, Store, entries};
use crate::base::error::Result;
use crate::storage::sql::{Db, Weight, owned, values};

impl Store {
    /// Ends each import whose process is gone.
    pub(super) async fn settle_imports(&self, tenant: Option<&str>) -> Result<()> {
        self.end_abandoned(tenant, false).await
    }

    /// Only those that are committed. The others are out of sight, so a reader need not wait for them to go.
    pub async fn finish_imports(&self) -> Result<()> {
        self.end_abandoned(None, true).await
    }

    async fn end_abandoned(&self, tenant: Option<&str>, only_committed: bool) -> Result<()> {
        let tenant = tenant.map(str::to_owned);
        let abandoned = self.read_quickly(move |db| {
            let sql = "SELECT key, holder, tenant FROM imports WHERE (?1 IS NULL OR tenant = ?1) AND committed >= ?2";
            let mut imports: Vec<(i64, String, String)> =
                db.all(sql, values![tenant, only_committed], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?;
            let dead = db.dead_among(imports.iter().map(|it| it.1.clone()).collect())?;
            imports.retain(|it| dead.contains(&it.1));
            Ok(imports)
        });
        for (import, _, tenant) in abandoned.await? {
            self.end_import(import, &tenant).await?;
        }
        Ok(())
    }

    /// Carries out the replacements of an import that is committed, or takes back one that is not. Any
    /// number of processes may do so at once.
    pub(super) async fn end_import(&self, import: i64, tenant: &str) -> Result<()> {
        // From here on, a process that was only paused can neither add to it nor commit it.
        let seize = "UPDATE imports SET holder = '' WHERE key = ?1 RETURNING committed";
        let is_committed =
            self.change_memory(tenant, move |tx, _| tx.column::<bool>(seize, values![import]));
        let Some(is_committed) = is_committed.await?.pop() else { return Ok(()) };
        let (tenant, own) = (tenant.to_owned(), tenant.to_owned());
        let replace = move |tx: &dyn Db, key: i64| {
            entries::lock(tx, &own)?;
            let sql = "DELETE FROM replacements WHERE entry = ?1 AND import = ?2 RETURNING replacement, has_state";
            let new = tx.first(sql, values![key, import], |row| {
                Ok((row.json::<Entry>(0)?, row.get::<bool>(1)?))
            })?;
            if let Some((mut new, has_state)) = new.filter(|_| is_committed)
                && let Some(old) = entries::find(tx, "key = ?1", values![key])?.pop()
            {
                if !has_state {
                    new.keep_state_of(&old.entry);
                }
                entries::replace(tx, &old, &new)?;
            }
            Ok(1)
        };
        let replaced = "SELECT entry FROM replacements WHERE import = ?1".to_owned();
        self.in_turns(Weight::Large, self.keys(replaced, owned![import]).await?, replace).await?;
        if !is_committed {
            let staged = "SELECT key FROM entries WHERE partition IN (SELECT key FROM partitions WHERE import = ?1)";
            let remove = move |tx: &dyn Db, key: i64| {
                entries::lock(tx, &tenant)?;
                let staged = entries::find(tx, "key = ?1", values![key])?;
                staged.iter().try_for_each(|it| entries::remove(tx, it)).map(|()| 1)
            };
            self.in_turns(
                Weight::Large,
                self.keys(staged.to_owned(), owned![import]).await?,
                remove,
            )
            .await?;
        }
        self.transact(move |tx| tx.run("DELETE FROM imports WHERE key = ?1", values![import])).await
    }
}
