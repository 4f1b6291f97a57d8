//! A run together with the child runs below it.

use super::Store;
use super::runs::IS_OPEN;
use crate::base::error::Result;
use crate::base::time;
use crate::storage::sql::{Db, Done, values};

/// The ids of all runs in the trees of the runs that meet the condition.
pub(super) fn ids_in_trees_of(condition: &str) -> String {
    let roots = format!("SELECT coalesce(root, id) FROM runs WHERE {condition}");
    format!("{roots} UNION SELECT id FROM runs WHERE root IN ({roots})")
}

impl Store {
    /// The ids of the runs below this one, each after its parent.
    pub async fn below(&self, id: &str) -> Result<Vec<String>> {
        let sql = "SELECT id, parent FROM runs WHERE root = (SELECT coalesce(root, id) FROM runs WHERE id = ?1) ORDER BY key";
        let own = id.to_owned();
        self.read_quickly(move |db| {
            let mut found = vec![own.clone()];
            for (id, parent) in
                db.all(sql, values![own], |row| Ok((row.get(0)?, row.get::<String>(1)?)))?
            {
                if found.contains(&parent) {
                    found.push(id);
                }
            }
            Ok(found.split_off(1))
        })
        .await
    }

    /// Whether a write has begun below this root, and has no result.
    pub async fn has_an_open_write_below(&self, root: &str) -> Result<bool> {
        let (rows, root) = (
            "runs JOIN ledger ON run_id = runs.id WHERE root = ?1 AND stage = 'begun'",
            root.to_owned(),
        );
        self.read_quickly(move |db| db.has(rows, values![root])).await
    }
}

/// In the transaction that ends a root, so that no crash leaves a child's call waiting for good.
pub(super) fn end_children(tx: &dyn Db, root: &str) -> Done {
    const STOP: &str = r#"{"stopReason":"cancelled","why":"the run that started it has ended"}"#;
    tx.run("UPDATE runs SET credentials = NULL, outage_us = NULL WHERE root = ?1", values![root])?;
    let sql = format!(
        "UPDATE runs SET stop_reason = 'cancelled', holder = NULL, records = records + 1 WHERE root = ?1 AND {IS_OPEN} RETURNING key, records - 1, steps"
    );
    let ended: Vec<(i64, u32, u32)> =
        tx.all(&sql, values![root], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?;
    let sql = "INSERT INTO records VALUES (?1, ?2, ?3, 0, 'stop', ?4, NULL, ?5, NULL)";
    ended
        .into_iter()
        .try_for_each(|(key, seq, step)| tx.run(sql, values![key, seq, step, time::now(), STOP]))
}
