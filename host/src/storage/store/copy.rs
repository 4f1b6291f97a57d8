//! Copying a whole store, from either engine to either.

use std::path::Path;

use futures_util::future::Either;
use serde::Serialize;
use tokio::sync::mpsc;

use super::{DEFAULT_LEASE, Engine, Location, Store, sealing, words};
use crate::base::error::{Error, Result, bad_input};
use crate::storage::sql::{Db, Done, Value, Weight, values};

/// Each comes after those that it refers to, and says whether its rows are numbered. The index of words is made anew.
const TABLES: [(&str, bool); 30] = [
    ("settings", false),
    ("components", false),
    ("setups", false),
    ("runs", true),
    ("records", false),
    ("evals", true),
    ("eval_results", false),
    ("imports", true),
    ("partitions", true),
    ("entries", true),
    ("replacements", false),
    ("embedding_models", true),
    ("vectors", false),
    ("segments", true),
    ("vector_places", true),
    ("languages", false),
    ("documents", false),
    ("entry_reads", false),
    ("departed", false),
    ("forgotten", false),
    ("seeds", false),
    ("ledger", true),
    ("fingerprints", false),
    ("before_the_ledger", false),
    ("spending", false),
    ("notices", false),
    ("answer_keys", false),
    ("tokens", false),
    ("plan_uses", false),
    ("shared_plans", false),
];
const PAGE_BYTES: usize = 256 << 10;
/// A run that could go on may since have done more, so after a restore only a person may resume it.
const MARK_AS_RESTORED: &str = "UPDATE runs SET restored = true, holder = NULL
    WHERE coalesce(stop_reason, 'interrupted') IN ('interrupted', 'agent_failure') OR outage_us IS NOT NULL";

/// What a copy of a store has.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Copied {
    pub runs: usize,
    pub entries: usize,
}

/// Some rows of one table.
struct Page {
    table: &'static str,
    columns: Vec<String>,
    rows: Vec<Vec<Value<'static>>>,
}

impl Store {
    /// Writes one moment of the store to a new SQLite file, whole or not at all, and returns its size.
    pub async fn backup(&self, file: &Path) -> Result<u64> {
        if file.symlink_metadata().is_ok() {
            return Err(bad_input!("{} exists already. Name a new file", file.display()));
        } else if let Engine::Sqlite(sqlite) = &self.0.engine {
            return sqlite.backup(file, MARK_AS_RESTORED).await;
        }
        let beside = tempfile::tempdir_in(file.parent().unwrap_or(file));
        let beside = beside
            .map_err(|cause| bad_input!("can't write {}: {}", file.display(), cause.kind()))?;
        let staged = Self::open(&Location::Folder(beside.path().to_owned()), DEFAULT_LEASE).await?;
        self.pour(&staged, false, None).await?;
        Box::pin(staged.backup(file)).await
    }

    /// Fills an empty store, in one transaction. No other process may be using either, and `target` must be
    /// opened anew afterwards. It gets this [proof](super::sealing) unless the original has one.
    pub async fn copy_to(&self, target: Self, proof: Option<Vec<u8>>) -> Result<Copied> {
        if self.secret().0 == target.secret().0 {
            return Err(is_not_empty(&target.0.location.to_string()));
        }
        let proof = proof.filter(|_| target.is_shared());
        self.pour(&target, true, proof).await
    }

    async fn pour(&self, target: &Self, is_moved: bool, proof: Option<Vec<u8>>) -> Result<Copied> {
        let (pages, mut arriving) = mpsc::channel::<Option<Page>>(2);
        let (from, to) = (self.0.location.to_string(), target.0.location.to_string());
        let read_all = move |db: &dyn Db| {
            // Its runs would go on in both stores.
            let check = || if is_moved { sealing::check_is_unused(db, &from) } else { Ok(()) };
            check()?;
            db.snapshot()?;
            let send =
                |page| pages.blocking_send(page).map_err(|_| Error::Busy(String::new()).into());
            TABLES.iter().try_for_each(|(table, _)| read(db, table, &|page| send(Some(page))))?;
            check().and_then(|()| send(None))
        };
        // A backup is of one moment, and holds nobody up. A move must miss no write.
        let reading = if is_moved {
            Either::Left(self.write(Weight::Alone, read_all))
        } else {
            Either::Right(self.read(read_all))
        };
        let writing = target.write(Weight::Alone, move |tx| {
            clear(tx, &to)?;
            while let Some(page) = arriving.blocking_recv().ok_or(Error::Busy(String::new()))? {
                page.rows.iter().try_for_each(|row| tx.insert(page.table, &page.columns, row))?;
            }
            TABLES.iter().filter(|it| it.1).try_for_each(|(table, _)| tx.skip_used_keys(table))?;
            // A later import may get the key of one that has ended, and would take these for its own.
            tx.run(
                "UPDATE partitions SET import = NULL WHERE import NOT IN (SELECT key FROM imports)",
                &[],
            )?;
            words::reindex(tx)?;
            let sql = "INSERT INTO settings VALUES ('sealing', ?1) ON CONFLICT DO NOTHING";
            proof.iter().try_for_each(|proof| tx.run(sql, values![proof]))?;
            tx.run("UPDATE runs SET holder = NULL WHERE holder IS NOT NULL", &[])?;
            let count = |table| tx.one(&format!("SELECT count(*) FROM {table}"), &[]);
            Ok(Copied { runs: count("runs")?, entries: count("entries")? })
        });
        // Each side is told as `Busy` that the other has failed.
        match tokio::join!(reading, writing) {
            (Err(cause), Err(Error::Busy(_))) => Err(cause),
            (_, written) => written,
        }
    }
}

fn read(db: &dyn Db, table: &'static str, send: &dyn Fn(Page) -> Done) -> Done {
    let (mut columns, mut rows, mut bytes) = (Vec::new(), Vec::new(), 0);
    let rest = match table {
        // A free page of the copy has nothing to wipe.
        "settings" => "WHERE name != 'needs_vacuum'",
        // A child refers to its root.
        "runs" => "ORDER BY key",
        _ => "",
    };
    db.stream(&format!("SELECT * FROM {table} {rest}"), &[], &mut |row| {
        if columns.is_empty() {
            columns = row.names();
        }
        let values = row.to_values()?;
        bytes += values.iter().map(Value::size).sum::<usize>();
        rows.push(values);
        if bytes < PAGE_BYTES {
            return Ok(());
        }
        bytes = 0;
        send(Page { table, columns: columns.clone(), rows: std::mem::take(&mut rows) })
    })?;
    send(Page { table, columns, rows })
}

fn is_not_empty(name: &str) -> Error {
    bad_input!("the store in {name} is not empty, so nothing was copied. Name a new one")
}

/// A store that was only opened has no more than its settings, and what its deleted runs shared.
fn clear(tx: &dyn Db, name: &str) -> Done {
    sealing::check_is_unused(tx, name)?;
    for (table, _) in TABLES {
        if ["settings", "components", "setups"].contains(&table) {
            tx.run(&format!("DELETE FROM {table}"), &[])?;
        } else if tx.has(table, &[])? {
            return Err(is_not_empty(name).into());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn no_table_is_left_out() {
        let sql = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'entry_words%' AND name != 'sqlite_sequence' ORDER BY 1";
        let there =
            Store::private().unwrap().read(|db| db.column::<String>(sql, &[])).await.unwrap();
        let mut copied = TABLES.map(|it| it.0);
        copied.sort_unstable();
        assert_eq!(there, copied);
    }
}
