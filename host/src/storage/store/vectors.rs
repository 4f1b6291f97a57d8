//! Embeddings. Vectors have length 1, so their dot product is their cosine.
//!
//! Each model's vectors are kept apart. So an endpoint that serves the wrong model for a while, or two
//! projects with different ones, cost some embedding and lose nothing.

use super::jobs::Weight;
use super::{Selection, Store};
use crate::base::error::Result;

/// Below this, two vectors of one sentence are from two models.
const SAME_MODEL: f32 = 0.99;

/// A model that the store knows, and the length of its vectors.
#[derive(Clone, Copy)]
pub struct EmbeddingModel {
    key: i64,
    pub dimensions: usize,
}

impl EmbeddingModel {
    pub fn are_one(probe: &[f32], other: &[f32]) -> bool {
        dot(probe, &to_bytes(other)) > SAME_MODEL
    }
}

fn model_of(
    db: &rusqlite::Connection,
    probe: &[f32],
) -> rusqlite::Result<(Option<EmbeddingModel>, bool)> {
    let mut query = db.prepare_cached("SELECT key, probe FROM embedding_models ORDER BY key")?;
    let known: Vec<(i64, Vec<u8>)> =
        query.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?;
    let same = known.iter().find(|(_, known)| dot(probe, known) > SAME_MODEL);
    Ok((
        same.map(|(key, _)| EmbeddingModel { key: *key, dimensions: probe.len() }),
        !known.is_empty(),
    ))
}

impl Store {
    /// The model that gives this vector for the probe, and whether the store knows any at all.
    pub async fn embedding_model(&self, probe: Vec<f32>) -> Result<(Option<EmbeddingModel>, bool)> {
        self.read_quickly(move |db| Ok(model_of(db, &probe)?)).await
    }

    pub async fn add_embedding_model(&self, probe: Vec<f32>) -> Result<EmbeddingModel> {
        self.write(Weight::Large, move |tx| {
            if let (Some(known), _) = model_of(tx, &probe)? {
                return Ok(known);
            }
            let key = tx
                .prepare("INSERT INTO embedding_models VALUES (NULL, ?1)")?
                .insert([to_bytes(&probe)])?;
            Ok(EmbeddingModel { key, dimensions: probe.len() })
        })
        .await
    }

    /// The keys of the selected entries that have no vector, the newest first.
    pub async fn unembedded(
        &self,
        selection: &Selection,
        model: EmbeddingModel,
        with_refused: bool,
    ) -> Result<Vec<i64>> {
        let selection = selection.clone();
        self.read(move |db| {
            let sql = "SELECT key FROM entries WHERE partition = :partition AND NOT EXISTS
                (SELECT 1 FROM vectors WHERE entry = key AND model = :model AND (NOT :refused OR length(vector) > 0))";
            let mut keys = Vec::new();
            for partition in selection.partitions(db)? {
                let values: [(_, &dyn rusqlite::ToSql); 3] = [(":partition", &partition.key), (":model", &model.key), (":refused", &with_refused)];
                keys.extend(selection.query(db, sql, &values, |row| row.get::<_, i64>(0))?);
            }
            keys.sort_unstable_by(|a, b| b.cmp(a));
            Ok(keys)
        })
        .await
    }

    /// Each with the text that it is of, in case the entry has changed or gone since. An empty one says
    /// that the endpoint refused the text.
    pub async fn keep_vectors(
        &self,
        model: EmbeddingModel,
        vectors: Vec<(i64, String, Vec<f32>)>,
    ) -> Result<()> {
        self.write(Weight::Large, move |tx| {
            let mut insert = tx.prepare_cached("INSERT OR REPLACE INTO vectors SELECT key, ?3, ?4 FROM entries WHERE key = ?1 AND text = ?2")?;
            for (key, text, vector) in vectors {
                insert.execute((key, text, model.key, to_bytes(&vector)))?;
            }
            Ok(())
        })
        .await
    }

    /// Deletes other models' vectors of the tenant's entries that have one of this model's.
    pub async fn drop_other_vectors(&self, tenant: &str, model: EmbeddingModel) -> Result<()> {
        let outdated = "model != ?1 AND (SELECT tenant FROM entries WHERE key = entry) = ?2 AND EXISTS
            (SELECT 1 FROM vectors AS new WHERE new.entry = vectors.entry AND new.model = ?1 AND length(new.vector) > 0)";
        let rows = self.keys("vectors", outdated, (model.key, tenant.to_owned())).await?;
        let sql = "DELETE FROM vectors WHERE rowid = ?1 AND model != ?2";
        self.in_turns(rows, move |tx, row| Ok(tx.prepare_cached(sql)?.execute((row, model.key))?))
            .await
            .map(drop)
    }

    /// The cosine of the query with every entry on the selected partitions that has a vector.
    pub async fn similarities(
        &self,
        selection: &Selection,
        model: EmbeddingModel,
        query: Vec<f32>,
    ) -> Result<Vec<(i64, f32)>> {
        let selection = selection.clone();
        self.read(move |db| {
            let sql = "SELECT key, vector FROM entries CROSS JOIN vectors ON entry = key AND model = :model
                WHERE partition = :partition AND length(vector) > 0";
            let mut found = Vec::new();
            for partition in selection.partitions(db)? {
                let cosine = |row: &rusqlite::Row| Ok((row.get(0)?, dot(&query, row.get_ref(1)?.as_blob()?)));
                found.extend(selection.query(db, sql, &[(":partition", &partition.key), (":model", &model.key)], cosine)?);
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
