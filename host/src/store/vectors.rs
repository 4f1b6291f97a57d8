//! Embeddings. Vectors have length 1, so their dot product is their cosine.

use rusqlite::OptionalExtension;

use super::{Selection, Store};
use crate::error::Result;

/// Below this, two vectors of one sentence are from two models.
const SAME_MODEL: f32 = 0.99;

impl Store {
    /// Makes this the store's model, by its vector for the probe. Returns whether that dropped the
    /// vectors of another.
    pub async fn use_embedding_model(&self, probe: &[f32]) -> Result<bool> {
        let probe = probe.to_vec();
        self.submit(move |db| {
            let known: Option<Vec<u8>> = db
                .query_row("SELECT probe FROM embedding_model", [], |row| row.get(0))
                .optional()?;
            if known.as_ref().is_some_and(|known| dot(&probe, known) > SAME_MODEL) {
                return Ok(false);
            }
            let tx = db.transaction()?;
            tx.execute_batch("DELETE FROM vectors; DELETE FROM embedding_model")?;
            tx.execute("INSERT INTO embedding_model VALUES (?1)", [to_bytes(&probe)])?;
            tx.commit()?;
            Ok(known.is_some())
        })
        .await
    }

    /// The keys of the selected entries that have no vector, the newest first.
    pub async fn unembedded(&self, selection: &Selection) -> Result<Vec<i64>> {
        let selection = selection.clone();
        self.read(move |db| {
            let sql = "SELECT key FROM entries WHERE shelf = :shelf AND NOT EXISTS (SELECT 1 FROM vectors WHERE entry = key)";
            let mut keys = Vec::new();
            for shelf in selection.shelves(db)? {
                keys.extend(selection.query(db, sql, &[(":shelf", &shelf.key)], |row| row.get::<_, i64>(0))?);
            }
            keys.sort_unstable_by(|a, b| b.cmp(a));
            Ok(keys)
        })
        .await
    }

    /// Each with the text that it is of, in case the entry has changed or gone since.
    pub async fn keep_vectors(&self, vectors: Vec<(i64, String, Vec<f32>)>) -> Result<()> {
        self.transact(move |tx| {
            let mut insert = tx.prepare_cached("INSERT OR REPLACE INTO vectors SELECT key, ?3 FROM entries WHERE key = ?1 AND text = ?2")?;
            Ok(vectors.iter().try_for_each(|(key, text, vector)| insert.execute((key, text, to_bytes(vector))).map(drop))?)
        })
        .await
    }

    /// The cosine of the query with every entry on the selected shelves that has a vector.
    pub async fn similarities(
        &self,
        selection: &Selection,
        query: Vec<f32>,
    ) -> Result<Vec<(i64, f32)>> {
        let selection = selection.clone();
        self.read(move |db| {
            let sql = "SELECT key, vector FROM entries CROSS JOIN vectors ON entry = key WHERE shelf = :shelf";
            let mut found = Vec::new();
            for shelf in selection.shelves(db)? {
                let cosine = |row: &rusqlite::Row| Ok((row.get(0)?, dot(&query, row.get_ref(1)?.as_blob()?)));
                found.extend(selection.query(db, sql, &[(":shelf", &shelf.key)], cosine)?);
            }
            Ok(found)
        })
        .await
    }
}

fn to_bytes(vector: &[f32]) -> Vec<u8> {
    vector.iter().flat_map(|it| it.to_le_bytes()).collect()
}

/// Zero for vectors of two lengths.
fn dot(vector: &[f32], stored: &[u8]) -> f32 {
    let stored = stored.as_chunks().0;
    if stored.len() == vector.len() {
        vector.iter().zip(stored).map(|(a, b)| a * f32::from_le_bytes(*b)).sum()
    } else {
        0.0
    }
}
