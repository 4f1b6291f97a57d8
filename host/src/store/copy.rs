//! Moving finished runs from a private store to the durable one.

use rusqlite::types::Value;
use rusqlite::{Row, params_from_iter};

use super::Store;
use crate::error::Result;

/// A run's rows, but for the keys that number it. Nothing outside the store can look in or make
/// one, so this is no second door.
pub struct Finished {
    run: Vec<Value>,
    records: Vec<Vec<Value>>,
}

impl Store {
    /// Takes the one run out of a private store, which is then ready for the next.
    pub async fn take_run(&self) -> Result<Finished> {
        self.submit(|db| {
            let mut records = db.prepare_cached("SELECT * FROM records ORDER BY run, seq")?;
            let records = records.query_map([], after_the_key)?.collect::<Result<_, _>>()?;
            let run = db.prepare_cached("SELECT * FROM runs")?.query_row([], after_the_key)?;
            db.prepare_cached("DELETE FROM runs")?.execute([])?;
            Ok(Finished { run, records })
        })
        .await
    }

    /// All in one transaction.
    pub async fn add_finished(&self, runs: Vec<Finished>) -> Result<()> {
        self.submit(move |db| {
            let tx = db.transaction()?;
            let insert = |table: &str, key: Value, rest: Vec<Value>| {
                let sql = format!("INSERT INTO {table} VALUES (?{})", ", ?".repeat(rest.len()));
                tx.prepare_cached(&sql)?.insert(params_from_iter([key].into_iter().chain(rest)))
            };
            for Finished { run, records } in runs {
                let key = insert("runs", Value::Null, run)?;
                for record in records {
                    insert("records", key.into(), record)?;
                }
            }
            Ok(tx.commit()?)
        })
        .await
    }
}

fn after_the_key(row: &Row) -> rusqlite::Result<Vec<Value>> {
    (1..row.as_ref().column_count()).map(|column| row.get(column)).collect()
}
