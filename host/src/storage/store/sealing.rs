//! Keeping all who use a store to one sealing key, and changing that key.
//!
//! The store has a *proof*: a value that only its key opens. One that replicas share gets it at its first use,
//! and any other when its key is first changed.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Sealing, Store};
use crate::base::error::{Error, Result, bad_input};
use crate::storage::sql::{Db, Done, Row, Value, hex, values};

const ROWS_AT_ONCE: u32 = 200;

/// Where a sealed value is.
pub enum Sealed<'a> {
    Record {
        run_id: &'a str,
        seq: u32,
    },
    /// By its digest, as hex.
    Token(&'a str),
    /// By its [digest](Store::plan_digest).
    Plan(&'a str),
    /// By a run's id, or by a token's digest.
    Credentials(&'a str),
}

impl Sealed<'_> {
    /// The name that ties the value to its row.
    pub fn place(&self) -> String {
        match self {
            Self::Record { run_id, seq } => format!("{run_id}/{seq}"),
            Self::Token(digest) => format!("token/{digest}"),
            Self::Plan(digest) => format!("plan/{digest}"),
            Self::Credentials(holder) => format!("credentials/{holder}"),
        }
    }
}

/// One that has sealed values.
struct Table {
    /// Gives the rows after a key, with their keys first.
    page: &'static str,
    update: &'static str,
    /// A key that is before every row's.
    start: Vec<Value<'static>>,
    place: fn(Row) -> Done<String>,
}

fn tables() -> [Table; 6] {
    [
        Table {
            page: "SELECT run, seq, sealed, (SELECT id FROM runs WHERE key = run) FROM records
                WHERE (run, seq) > (?1, ?2) AND sealed IS NOT NULL ORDER BY run, seq",
            update: "UPDATE records SET sealed = ?3 WHERE run = ?1 AND seq = ?2",
            start: vec![Value::Int(0); 2],
            place: |row| {
                Ok(Sealed::Record { run_id: &row.get::<String>(3)?, seq: row.get(1)? }.place())
            },
        },
        Table {
            page: "SELECT digest, sealed FROM setups WHERE digest > ?1 AND sealed IS NOT NULL ORDER BY digest",
            update: "UPDATE setups SET sealed = ?2 WHERE digest = ?1",
            start: vec![Value::Text("".into())],
            place: |row| row.get(0),
        },
        Table {
            page: "SELECT digest, sealed FROM tokens WHERE digest > ?1 AND sealed IS NOT NULL ORDER BY digest",
            update: "UPDATE tokens SET sealed = ?2 WHERE digest = ?1",
            start: vec![Value::Bytes(Vec::new().into())],
            place: |row| Ok(Sealed::Token(&hex(&row.get::<Vec<u8>>(0)?)).place()),
        },
        Table {
            page: "SELECT request, sealed FROM shared_plans WHERE request > ?1 AND sealed IS NOT NULL ORDER BY request",
            update: "UPDATE shared_plans SET sealed = ?2 WHERE request = ?1",
            start: vec![Value::Bytes(Vec::new().into())],
            place: |row| Ok(Sealed::Plan(&hex(&row.get::<Vec<u8>>(0)?)).place()),
        },
        Table {
            page: "SELECT key, credentials AS sealed, id FROM runs WHERE key > ?1 AND credentials IS NOT NULL ORDER BY key",
            update: "UPDATE runs SET credentials = ?2 WHERE key = ?1",
            start: vec![Value::Int(0)],
            place: |row| Ok(Sealed::Credentials(&row.get::<String>(2)?).place()),
        },
        Table {
            page: "SELECT digest, credentials AS sealed FROM tokens WHERE digest > ?1 AND credentials IS NOT NULL ORDER BY digest",
            update: "UPDATE tokens SET credentials = ?2 WHERE digest = ?1",
            start: vec![Value::Bytes(Vec::new().into())],
            place: |row| Ok(Sealed::Credentials(&hex(&row.get::<Vec<u8>>(0)?)).place()),
        },
    ]
}

fn proof(db: &dyn Db) -> Done<Option<Vec<u8>>> {
    Ok(db.column("SELECT value FROM settings WHERE name = 'sealing'", &[])?.pop())
}

/// A key is changed only while no process counts as alive. So one look under each name is enough.
pub(super) fn check_once(tx: &dyn Db, sealing: &Mutex<Sealing>, holder: &Arc<str>) -> Done {
    let Some((known, checked_as)) = sealing.lock().clone() else { return Ok(()) };
    if checked_as.as_ref() == Some(holder) {
        return Ok(());
    } else if proof(tx)? != known {
        let why = "the store's sealing key was changed after this process had started. Start it again with the new one";
        return Err(Error::Host(why.to_owned()).into());
    }
    *sealing.lock() = Some((known, Some(holder.clone())));
    Ok(())
}

/// For what can't be done beside a process that goes on by itself.
pub(super) fn check_is_unused(db: &dyn Db, store: &str) -> Done {
    match db.living(None)?.len() {
        0 => Ok(()),
        count => Err(bad_input!(
            "the store in {store} is in use by {count} other {}, so nothing was changed. Stop each server and run first. \
             One that was killed counts until its lease has run out",
            if count == 1 { "process" } else { "processes" }
        )
        .into()),
    }
}

impl Store {
    /// The latest run's sealed value, with its place.
    pub async fn last_sealed(&self) -> Result<Option<(String, Vec<u8>)>> {
        let sql = "SELECT (SELECT id FROM runs WHERE key = run), seq, sealed FROM records WHERE sealed IS NOT NULL ORDER BY run DESC LIMIT 1";
        let of_a_setup = "SELECT digest, sealed FROM runs JOIN setups ON digest = setup WHERE sealed IS NOT NULL ORDER BY key DESC LIMIT 1";
        self.read(|db| {
            let own = db.first(sql, &[], |row| {
                let place = Sealed::Record { run_id: &row.get::<String>(0)?, seq: row.get(1)? };
                Ok((place.place(), row.get(2)?))
            })?;
            match own {
                None => db.first(of_a_setup, &[], |row| Ok((row.get(0)?, row.get(1)?))),
                found => Ok(found),
            }
        })
        .await
    }

    /// `first` becomes the proof if there is none.
    pub async fn sealing_proof(&self, first: Option<Vec<u8>>) -> Result<Option<Vec<u8>>> {
        let mut found = self.read_quickly(proof).await?;
        if let (None, Some(first)) = (&found, first) {
            let sql = "INSERT INTO settings VALUES ('sealing', ?1) ON CONFLICT DO NOTHING";
            found = self
                .transact(move |tx| tx.run(sql, values![first]).and_then(|()| proof(tx)))
                .await?;
        }
        self.0.sealing.lock().get_or_insert_with(|| (found.clone(), None));
        Ok(found)
    }

    /// Seals every value anew, in one transaction. `reseal` gets its place too. Returns how many there were,
    /// and for how many it gave nothing.
    pub async fn reseal(
        &self,
        new_proof: Vec<u8>,
        may_leave_any: bool,
        reseal: impl Fn(&str, &[u8]) -> Option<Vec<u8>> + Send + 'static,
    ) -> Result<(usize, usize)> {
        let name = self.0.location.to_string();
        self.erase(false, move |tx| {
            check_is_unused(tx, &name)?;
            let (mut all, mut left) = (0, 0);
            for Table { page, update, start, place } in tables() {
                let (page, mut last) = (format!("{page} LIMIT {ROWS_AT_ONCE}"), start);
                let read = |row: Row| Ok((row.to_values()?, reseal(&place(row)?, &row.get::<Vec<u8>>("sealed")?)));
                while let rows @ [_, ..] = &tx.all(&page, &last, read)?[..] {
                    for (row, sealed) in rows {
                        (last, all) = (row[..last.len()].to_vec(), all + 1);
                        match sealed {
                            Some(sealed) => tx.run(update, &[&last[..], values![sealed]].concat())?,
                            None => left += 1,
                        }
                    }
                }
            }
            if left > 0 && !may_leave_any {
                return Err(bad_input!(
                    "{left} values in the store in {name} were sealed with another key, so nothing was changed. If that is lost, pass --old-key-is-lost"
                ).into());
            }
            let sql = "INSERT INTO settings VALUES ('sealing', ?1) ON CONFLICT (name) DO UPDATE SET value = ?1";
            tx.run(sql, values![new_proof]).map(|()| (all, left))
        })
        .await
    }

    /// The digest under which a shared plan is stored, as hex.
    pub fn plan_digest(&self, request: [u8; 32]) -> String {
        hex(&self.secret().key(&request))
    }
}
