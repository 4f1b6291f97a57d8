//! Moving finished runs from a private store to the durable one.

use std::collections::BTreeMap;

use super::{Store, setups};
use crate::base::error::Result;
use crate::storage::sql::{Value, Weight, values};

type Cells = Vec<Value<'static>>;

/// The runs of one case on their way, each with its id and its records. Nothing outside the store can look in
/// or make one, so this is no second door.
pub struct Finished {
    run_columns: Vec<String>,
    record_columns: Vec<String>,
    runs: Vec<(String, Cells, Vec<Cells>)>,
    setups: Vec<(String, Cells)>,
}

impl Store {
    /// Takes the runs out of a private store, which is then ready for the next case.
    pub async fn take_runs(&self) -> Result<Finished> {
        self.write(Weight::Small, |db| {
            let (mut run_columns, mut record_columns) = (Vec::new(), Vec::new());
            let runs = db.all("SELECT * FROM runs ORDER BY key", &[], |run| {
                let sql = "SELECT * FROM records WHERE run = ?1 ORDER BY seq";
                let records = db.all(sql, values![run.get::<i64>("key")?], |record| {
                    if record_columns.is_empty() {
                        record_columns = record.names();
                    }
                    record.to_values()
                })?;
                run_columns = run.names();
                Ok((run.get("id")?, run.to_values()?, records))
            })?;
            let setups =
                db.all("SELECT * FROM setups", &[], |row| Ok((row.get(0)?, row.to_values()?)))?;
            for table in ["runs", "setups", "ledger", "spending"] {
                db.run(&format!("DELETE FROM {table}"), &[])?;
            }
            Ok(Finished { run_columns, record_columns, runs, setups })
        })
        .await
    }

    /// All in one transaction. A run's key, which is the first column of both tables, is made anew.
    pub async fn add_finished(&self, mut cases: Vec<Finished>) -> Result<()> {
        // In one order, or two workers could each wait for the other's.
        let setups: BTreeMap<_, _> = cases.iter_mut().flat_map(|it| it.setups.drain(..)).collect();
        self.write(Weight::Large, move |tx| {
            setups.values().try_for_each(|setup| tx.run(setups::KEEP, setup))?;
            for Finished { run_columns, record_columns, runs, .. } in cases {
                for (id, mut run, records) in runs {
                    let digests = run_columns
                        .iter()
                        .zip(&mut run)
                        .filter(|(name, _)| name.ends_with("_key\""));
                    digests.for_each(|(_, digest)| *digest = tx.secret().keyed(digest));
                    tx.insert("runs", &run_columns[1..], &run[1..])?;
                    let key: i64 = tx.one("SELECT key FROM runs WHERE id = ?1", values![id])?;
                    for mut record in records {
                        record[0] = Value::Int(key);
                        tx.insert("records", &record_columns, &record)?;
                    }
                }
            }
            Ok(())
        })
        .await
    }
}
