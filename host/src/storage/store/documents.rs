//! Keeping a folder's passages as its files have them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;

use super::entries::{self, EVERY_TENANT, folder_key};
use super::entry::Kept;
use super::{Entry, EntryState, Store};
use crate::base::error::Result;
use crate::base::json;
use crate::storage::sql::{Db, Done, Weight, values};

/// A file that is new, has changed or is gone.
pub struct Document {
    pub file: String,
    /// Of all that its passages were made from. None for a file that is gone.
    pub digest: Option<String>,
    pub passages: Vec<Entry>,
}

/// What a sync did for one folder.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Synced {
    /// The `path` of its `[[knowledge]]` table.
    pub path: String,
    /// How many documents it has.
    pub files: usize,
    /// These three count passages.
    pub added: usize,
    pub replaced: usize,
    pub withdrawn: usize,
}

impl Store {
    /// The digest of each of a folder's files, as it was last read.
    pub async fn documents(&self, folder: &str) -> Result<HashMap<String, String>> {
        let (sql, key) =
            ("SELECT file, digest FROM documents WHERE folder = ?1", folder_key(folder));
        let found =
            self.read(move |db| db.all(sql, values![key], |row| Ok((row.get(0)?, row.get(1)?))));
        Ok(found.await?.into_iter().collect())
    }

    /// The passage with this id, in any folder and state, unless the tenant has such an entry itself.
    pub async fn passage(&self, tenant: &str, id: &str) -> Result<Option<Entry>> {
        let (tenant, id) = (tenant.to_owned(), id.to_owned());
        self.read(move |db| match entries::by_id(db, &tenant, &id)? {
            Some(_) => Ok(None),
            None => Ok(entries::by_id(db, EVERY_TENANT, &id)?.map(|it| it.entry)),
        })
        .await
    }

    /// Each file is stored whole, in short transactions so that runs go on beside it.
    pub async fn keep_documents(&self, folder: &str, documents: Vec<Document>) -> Result<Synced> {
        let (key, files) =
            (folder_key(folder), documents.iter().map(|it| it.file.clone()).collect::<Vec<_>>());
        // A passage that has only moved takes its vectors along.
        let own = key.clone();
        let by_text = self.read(move |db| {
            let mut by_text = HashMap::new();
            for file in &files {
                by_text.extend(
                    passages(db, &own, file)?
                        .into_iter()
                        .map(|it| (blake3::hash(it.entry.text.as_bytes()), it.key)),
                );
            }
            Ok(by_text)
        });
        let (by_text, report) = (by_text.await?, Arc::new(Mutex::new(Synced::default())));
        let counts = report.clone();
        let keep = move |tx: &dyn Db, document| {
            keep(tx, &key, &document, &by_text, &mut counts.lock()).map(|()| 1)
        };
        self.in_turns(Weight::Large, documents, keep).await?;
        let counts = report.lock().clone();
        Ok(Synced { path: folder.to_owned(), ..counts })
    }
}

fn passages(db: &dyn Db, folder: &str, file: &str) -> Done<Vec<Kept>> {
    let sql = "SELECT passages FROM documents WHERE folder = ?1 AND file = ?2";
    match db.first(sql, values![folder, file], |row| row.json::<Vec<String>>(0))? {
        Some(ids) => with_ids(db, &ids),
        None => Ok(Vec::new()),
    }
}

fn with_ids(db: &dyn Db, ids: &[String]) -> Done<Vec<Kept>> {
    let condition = "tenant = ?1 AND id IN (SELECT value FROM json_each(?2))";
    entries::find(db, condition, values![EVERY_TENANT, ids.to_vec()])
}

fn keep(
    tx: &dyn Db,
    folder: &str,
    Document { file, digest, passages: new }: &Document,
    by_text: &HashMap<blake3::Hash, i64>,
    report: &mut Synced,
) -> Done {
    entries::lock(tx, EVERY_TENANT)?;
    let (before, ids) =
        (passages(tx, folder, file)?, new.iter().map(|it| it.id.clone()).collect::<Vec<_>>());
    let stored: HashMap<_, _> =
        with_ids(tx, &ids)?.into_iter().map(|it| (it.entry.id.clone(), it)).collect();
    for entry in new {
        let key = match stored.get(&entry.id) {
            Some(old)
                if old.entry == Entry { created_at: old.entry.created_at, ..entry.clone() } =>
            {
                continue;
            }
            Some(old) => {
                *if old.entry.state == EntryState::Live {
                    &mut report.replaced
                } else {
                    &mut report.added
                } += 1;
                entries::replace(tx, old, entry).map(|()| old.key)?
            }
            None => {
                report.added += 1;
                entries::insert(tx, EVERY_TENANT, entry)?
            }
        };
        if let Some(twin) = by_text.get(&blake3::hash(entry.text.as_bytes())) {
            let sql = "INSERT INTO vectors SELECT ?1, model, vector FROM vectors JOIN entries ON key = entry
                WHERE entry = ?2 AND text = ?3 ON CONFLICT DO NOTHING";
            tx.run(sql, values![key, twin, entry.text])?;
            entries::place_vectors(tx, key)?;
        }
    }
    // They stay, so that `why` still tells which runs read them, and `forget` still finds those.
    let staying: HashSet<_> = ids.iter().collect();
    for old in before.iter().filter(|it| !staying.contains(&it.entry.id)) {
        entries::replace(tx, old, &Entry { state: EntryState::Withdrawn, ..old.entry.clone() })?;
        report.withdrawn += 1;
    }
    tx.run("DELETE FROM documents WHERE folder = ?1 AND file = ?2", values![folder, file])?;
    digest.iter().try_for_each(|digest| {
        let sql = "INSERT INTO documents VALUES (?1, ?2, ?3, ?4)";
        tx.run(sql, values![folder, file, digest, json::to_raw(&ids).get()])
    })
}
