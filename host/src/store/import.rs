//! Storing a file of entries, all or nothing.

use std::path::PathBuf;

use rusqlite::OptionalExtension;
use serde::Serialize;

use super::columns::count;
use super::{Entry, EntryOrigin, Store, entries};
use crate::error::{Result, bad_input};
use crate::vocabulary::Scope;

/// An entry from a line of a file.
pub struct Incoming {
    pub line: usize,
    pub entry: Entry,
    /// Whether the file gave `createdAt`. If not, the time says nothing of whether the entry changed.
    pub dated: bool,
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
            tx.execute_batch("CREATE TEMP TABLE lines (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")?;
            let mut report = Imported::default();
            for item in incoming {
                let Incoming { line, entry, dated } = item?;
                let first_line: i64 = tx
                    .prepare_cached("INSERT INTO lines VALUES (?1, ?2) ON CONFLICT DO UPDATE SET line = line RETURNING line")?
                    .query_row((&entry.id, count(line)), |row| row.get(0))?;
                let stored = tx
                    .prepare_cached("SELECT * FROM entries WHERE tenant = ?1 AND id = ?2")?
                    .query_row((&tenant, &entry.id), entries::entry)
                    .optional()?;
                let clash = |with: String| bad_input!("{}, line {line}: the id `{}` is taken by {with}. Nothing was imported", file.display(), entry.id);

                match (stored, &on_conflict) {
                    (None, _) => {
                        entries::insert(&tx, &tenant, &entry)?;
                        report.added += 1;
                    }
                    (Some(stored), _) if is_same(&stored, &entry, dated) => report.unchanged += 1,
                    _ if first_line != count(line) => {
                        return Err(clash(format!("a different entry on line {first_line}. Give each its own id")).into());
                    }
                    (Some(_), OnConflict::Replace) | (Some(Entry { origin: EntryOrigin::Seed, .. }), OnConflict::ReplaceSeeded(_)) => {
                        entries::replace(&tx, &tenant, &entry)?;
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

fn is_same(stored: &Entry, incoming: &Entry, dated: bool) -> bool {
    let created_at = if dated { incoming.created_at } else { stored.created_at };
    *stored == Entry { created_at, origin: stored.origin.clone(), ..incoming.clone() }
}
