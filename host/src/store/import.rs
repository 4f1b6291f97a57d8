//! Storing a file of entries, all or nothing.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rusqlite::Connection;
use serde::Serialize;

use super::columns::count;
use super::{Entry, EntryOrigin, EntryState, Store, entries, forget};
use crate::error::{Result, bad_input};
use crate::vocabulary::Scope;

const LARGE_IMPORT: i64 = 100_000;

/// An entry from a line of a file.
pub struct Incoming {
    pub line: usize,
    pub entry: Entry,
    /// Whether the file gave `createdAt`. If not, the time says nothing of whether the entry changed.
    pub dated: bool,
    pub has_state: bool,
}

/// What to do with an entry whose id is taken by a different one.
pub enum OnConflict {
    Refuse,
    Replace,
    /// The file is a seed with this digest, and may replace only what a seed brought.
    ReplaceSeeded(String),
}

/// What an import did.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Imported {
    pub added: usize,
    pub replaced: usize,
    pub unchanged: usize,
    /// How many `task` or `user` entries have no owner, so that the whole tenant can see them.
    pub ownerless: usize,
    /// The id of the first of those.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_ownerless: Option<String>,
}

impl Store {
    pub async fn has_seed(&self, tenant: &str, digest: &str) -> Result<bool> {
        let key = (tenant.to_owned(), digest.to_owned());
        self.submit(move |db| {
            Ok(db
                .prepare_cached("SELECT 1 FROM seeds WHERE tenant = ?1 AND digest = ?2")?
                .exists(key)?)
        })
        .await
    }

    /// Reads `incoming` one at a time, so a file of any size takes little memory.
    pub async fn import(
        &self,
        tenant: &str,
        file: PathBuf,
        incoming: impl Iterator<Item = Result<Incoming>> + Send + 'static,
        on_conflict: OnConflict,
    ) -> Result<Imported> {
        let tenant = tenant.to_owned();
        self.submit(move |db| {
            let tx = db.transaction()?;
            tx.execute_batch("CREATE TEMP TABLE lines (id TEXT PRIMARY KEY, place INTEGER, line INTEGER) WITHOUT ROWID")?;
            let (mut report, mut first_added) = (Imported::default(), None);
            for (place, item) in (0_i64..).zip(incoming) {
                let Incoming { line, mut entry, dated, has_state } = item?;
                let (first_place, first_line): (i64, i64) = tx
                    .prepare_cached("INSERT INTO lines VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET line = line RETURNING place, line")?
                    .query_row((&entry.id, place, count(line)), |row| row.try_into())?;
                if matches!(on_conflict, OnConflict::ReplaceSeeded(_)) && forget::was_forgotten(&tx, &tenant, &entry.id)? {
                    continue;
                }
                let stored = entries::by_id(&tx, &tenant, &entry.id)?;
                // A line that says nothing of state does not undo a correction or a review.
                if let Some(old) = stored.as_ref().filter(|_| !has_state) {
                    (entry.state, entry.superseded_by) = (old.entry.state, old.entry.superseded_by.clone());
                }
                let clash = |with: String| bad_input!("{}, line {line}: the id `{}` is taken by {with}. Nothing was imported", file.display(), entry.id);

                match (stored, &on_conflict) {
                    (None, _) => {
                        let (key, _) = entries::put(&tx, None, &tenant, &entry)?;
                        first_added.get_or_insert(key);
                        report.added += 1;
                    }
                    (Some(stored), _) if is_same(&stored.entry, &entry, dated) => report.unchanged += 1,
                    _ if first_place != place => {
                        return Err(clash(format!("a different entry on line {first_line}. Give each its own id")).into());
                    }
                    (Some(old), OnConflict::Replace) => {
                        entries::replace(&tx, &old, &entry)?;
                        report.replaced += 1;
                    }
                    (Some(old), OnConflict::ReplaceSeeded(_)) if old.entry.origin == EntryOrigin::Seed && old.entry.state == EntryState::Live => {
                        entries::replace(&tx, &old, &entry)?;
                        report.replaced += 1;
                    }
                    // The operator has put something else in the seed's place, and that stands.
                    (Some(_), OnConflict::ReplaceSeeded(_)) => report.unchanged += 1,
                    (Some(_), OnConflict::Refuse) => {
                        return Err(clash("a different entry in the store. Change the id, or pass --replace".to_owned()).into());
                    }
                }
                if entry.scope != Scope::Project && entry.owner.is_none() {
                    report.ownerless += 1;
                    report.first_ownerless.get_or_insert(entry.id);
                }
            }
            first_added.map_or(Ok(()), |key| index_from(&tx, &tenant, key))?;
            if let OnConflict::ReplaceSeeded(digest) = &on_conflict {
                tx.execute("INSERT OR REPLACE INTO seeds VALUES (?1, ?2)", (&tenant, digest))?;
            }
            tx.execute_batch("DROP TABLE lines")?;
            tx.commit()?;
            Ok(report)
        })
        .await
    }
}

/// Indexes new entries in one pass and in rowid order. The index writes out all that it holds at any
/// other write, and at any rowid that is out of order.
fn index_from(db: &Connection, tenant: &str, first_key: i64) -> rusqlite::Result<()> {
    let mut added = BTreeMap::<i64, (i64, i64)>::new();
    let mut query = db.prepare(
        "SELECT shelf, key, text FROM entries NOT INDEXED WHERE key >= ?1 ORDER BY shelf, key",
    )?;
    let mut rows = query.query([first_key])?;
    while let Some(row) = rows.next()? {
        let words =
            entries::index(db, tenant, row.get(0)?, row.get(1)?, row.get_ref(2)?.as_str()?)?;
        let totals = added.entry(row.get(0)?).or_default();
        *totals = (totals.0 + 1, totals.1 + words);
    }
    // A large import leaves the index in many pieces, and a search reads each.
    if added.values().map(|(count, _)| count).sum::<i64>() >= LARGE_IMPORT {
        db.execute("INSERT INTO entry_words (entry_words) VALUES ('optimize')", [])?;
    }
    added
        .into_iter()
        .try_for_each(|(shelf, (count, words))| entries::restock(db, shelf, count, words))
}

fn is_same(stored: &Entry, incoming: &Entry, dated: bool) -> bool {
    let created_at = if dated { incoming.created_at } else { stored.created_at };
    *stored == Entry { created_at, origin: stored.origin.clone(), ..incoming.clone() }
}
