//! Moving finished runs from a private store to the durable one.

use rusqlite::types::Value;
use rusqlite::{Row, params_from_iter};

use super::jobs::Weight;
use super::{Batch, NewRun, Store, batch};
use crate::error::Result;

/// A run on its way. Nothing outside the store can look in or make one, so this is no second door.
pub struct Finished(Form);

enum Form {
    /// Without the keys that number it.
    Rows {
        run: Vec<Value>,
        records: Vec<Vec<Value>>,
    },
    Whole(Box<(NewRun, Batch)>),
}

impl Finished {
    /// The memory that it read and wrote was the private store's, and stays behind.
    pub(super) fn whole(run: NewRun, batch: Batch) -> Self {
        let batch = Batch { written: Vec::new(), read_ids: Vec::new(), ended_task: None, ..batch };
        Self(Form::Whole(Box::new((run, batch))))
    }
}

impl Store {
    /// Takes the one run out of a private store, which is then ready for the next.
    pub async fn take_run(&self) -> Result<Finished> {
        if let Some(run) = self.0.whole_run.as_ref().and_then(|it| it.lock().ok()?.take()) {
            return Ok(run);
        }
        self.write(Weight::Small, |db| {
            let mut records = db.prepare_cached("SELECT * FROM records ORDER BY run, seq")?;
            let records = records.query_map([], after_the_key)?.collect::<Result<_, _>>()?;
            let run = db.prepare_cached("SELECT * FROM runs")?.query_row([], after_the_key)?;
            db.prepare_cached("DELETE FROM runs")?.execute([])?;
            Ok(Finished(Form::Rows { run, records }))
        })
        .await
    }

    /// All in one transaction.
    pub async fn add_finished(&self, runs: Vec<Finished>) -> Result<()> {
        self.write(Weight::Large, move |tx| {
            let insert = |table: &str, key: Value, rest: Vec<Value>| {
                let sql = format!("INSERT INTO {table} VALUES (?{})", ", ?".repeat(rest.len()));
                tx.prepare_cached(&sql)?.insert(params_from_iter([key].into_iter().chain(rest)))
            };
            for Finished(form) in runs {
                match form {
                    Form::Rows { run, records } => {
                        let key = insert("runs", Value::Null, run)?;
                        let sql = "UPDATE runs SET tenant_key = keyed(tenant_key), user_key = keyed(user_key), thread_key = keyed(thread_key) WHERE key = ?1";
                        tx.prepare_cached(sql)?.execute([key])?;
                        for record in records {
                            insert("records", key.into(), record)?;
                        }
                    }
                    Form::Whole(it) => {
                        batch::write(tx, batch::insert(tx, &it.0, None)?, None, &it.1)?;
                    }
                }
            }
            Ok(())
        })
        .await
    }
}

fn after_the_key(row: &Row) -> rusqlite::Result<Vec<Value>> {
    (1..row.as_ref().column_count()).map(|column| row.get(column)).collect()
}
