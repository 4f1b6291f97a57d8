//! Embeddings. Vectors have length 1, so their dot product is their cosine.
//!
//! Each model's vectors are kept apart. So an endpoint that serves the wrong model for a while, or two
//! projects with different ones, cost some embedding and lose nothing.

use super::entries::{EVERY_TENANT, place_vectors};
use super::selection::partitions_of;
use super::{Selection, Store};
use crate::base::error::Result;
use crate::storage::sql::{Db, Done, Lock, Weight, dot, owned, values, vector_bytes, vector_from};

/// Below this, two vectors of one sentence are from two models.
const SAME_MODEL: f32 = 0.99;

/// A model that the store knows, and the length of its vectors.
#[derive(Clone, Copy)]
pub struct EmbeddingModel {
    pub(super) key: i64,
    pub dimensions: usize,
}

/// What a model makes of one fixed sentence, after the prefix that each entry gets.
#[derive(Clone)]
pub struct Probe {
    pub vector: Vec<f32>,
    pub prefix: String,
}

impl Probe {
    pub fn is_like(&self, other: &Self) -> bool {
        dot(&self.vector, &vector_bytes(&other.vector)) > SAME_MODEL
    }
}

fn model_of(
    db: &dyn Db,
    Probe { vector: probe, prefix }: &Probe,
) -> Done<(Option<EmbeddingModel>, bool)> {
    let sql = "SELECT key, probe, prefix FROM embedding_models ORDER BY key";
    let known: Vec<(i64, Vec<u8>, String)> =
        db.all(sql, &[], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?;
    let same = known.iter().find(|it| it.2 == *prefix && dot(probe, &it.1) > SAME_MODEL);
    Ok((
        same.map(|(key, ..)| EmbeddingModel { key: *key, dimensions: probe.len() }),
        !known.is_empty(),
    ))
}

impl Store {
    /// The model that gives this vector for the probe, and whether the store knows any at all.
    pub async fn embedding_model(&self, probe: Probe) -> Result<(Option<EmbeddingModel>, bool)> {
        self.read_quickly(move |db| model_of(db, &probe)).await
    }

    pub async fn add_embedding_model(&self, probe: Probe) -> Result<EmbeddingModel> {
        self.write(Weight::Large, move |tx| {
            tx.lock(&[Lock::on("embedding models", &[])])?;
            if let (Some(known), _) = model_of(tx, &probe)? {
                return Ok(known);
            }
            let key = tx.add(
                "INSERT INTO embedding_models (probe, prefix) VALUES (?1, ?2)",
                values![vector_bytes(&probe.vector), probe.prefix],
            )?;
            Ok(EmbeddingModel { key, dimensions: probe.vector.len() })
        })
        .await
    }

    /// The keys of the selected entries that have no vector, the newest first.
    pub async fn unembedded(
        &self,
        selections: &[Selection],
        model: EmbeddingModel,
        with_refused: bool,
    ) -> Result<Vec<i64>> {
        let selections = selections.to_vec();
        self.read(move |db| {
            // Counting first spares each search a pass over all entries.
            let placed = "SELECT count(*) FROM vector_places WHERE partition = ?1 AND model = ?2 AND segment IS NULL
                UNION ALL SELECT members FROM segments WHERE partition = ?1 AND model = ?2";
            let partitions = partitions_of(db, &selections)?;
            let each: Vec<_> = partitions.iter().map(|it| owned![it.key, model.key]).collect();
            let placed = db.all_for_each(placed, &each, |row| row.get::<i64>(0))?;
            let lacking = partitions.iter().zip(placed).filter_map(|(it, placed)| {
                let most = it.entries - if with_refused { 0 } else { placed.iter().sum() };
                (most > 0).then(|| owned![it.key, model.key, with_refused, most])
            });
            let sql = "SELECT key FROM entries INDEXED BY entries_by_age WHERE partition = ?1 AND NOT EXISTS
                (SELECT 1 FROM vectors WHERE entry = key AND model = ?2 AND (NOT ?3 OR length(vector) > 0))
                ORDER BY created_us DESC, key DESC LIMIT ?4";
            let each: Vec<_> = lacking.collect();
            let mut keys = db.all_for_each(sql, &each, |row| row.get::<i64>(0))?.concat();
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
            let refusal = "DELETE FROM vectors WHERE entry = ?1 AND model = ?2 AND length(vector) = 0";
            let sql = "INSERT INTO vectors SELECT key, ?3, ?4 FROM entries WHERE key = ?1 AND text = ?2 /* FOR SHARE */
                ON CONFLICT DO NOTHING";
            vectors.iter().try_for_each(|(key, text, vector)| {
                if !vector.is_empty() {
                    tx.run(refusal, values![key, model.key])?;
                }
                tx.run(sql, values![key, text, model.key, vector])?;
                place_vectors(tx, *key)
            })
        })
        .await
    }

    /// Deletes other models' vectors of the tenant's entries that have one of this model's.
    pub async fn drop_other_vectors(&self, tenant: &str, model: EmbeddingModel) -> Result<()> {
        let outdated = "SELECT DISTINCT entry FROM vectors WHERE model != ?1 AND (SELECT tenant FROM entries WHERE key = entry) = ?2
            AND EXISTS (SELECT 1 FROM vectors AS own WHERE own.entry = vectors.entry AND own.model = ?1 AND length(own.vector) > 0)";
        let entries = self.keys(outdated.to_owned(), owned![model.key, tenant]).await?;
        let sql = "DELETE FROM vectors WHERE entry = ?1 AND model != ?2";
        self.in_turns(Weight::Large, entries, move |tx, entry| {
            tx.change(sql, values![entry, model.key])
        })
        .await
        .map(drop)
    }

    /// The vector of each passage that has this id and this text, if there is one.
    pub async fn vectors_of_passages(
        &self,
        model: EmbeddingModel,
        passages: Vec<(String, String)>,
    ) -> Result<Vec<Option<Vec<f32>>>> {
        let sql = "SELECT vector FROM entries JOIN vectors ON entry = key WHERE tenant = ?1 AND id = ?2 AND text = ?3 AND model = ?4";
        self.read(move |db| {
            let each: Vec<_> = passages
                .iter()
                .map(|(id, text)| owned![EVERY_TENANT, id, text, model.key])
                .collect();
            let found =
                db.all_for_each(sql, &each, |row| Ok(vector_from(&row.get::<Vec<u8>>(0)?)))?;
            Ok(found.into_iter().map(|mut it| it.pop()).collect())
        })
        .await
    }

    /// The cosine of the query with each of these entries that has a vector.
    pub async fn cosines(
        &self,
        model: EmbeddingModel,
        entries: Vec<i64>,
        query: Vec<f32>,
    ) -> Result<Vec<(i64, f32)>> {
        self.read(move |db| cosines(db, model, &entries, &query)).await
    }
}

pub(super) fn cosines(
    db: &dyn Db,
    model: EmbeddingModel,
    entries: &[i64],
    query: &[f32],
) -> Done<Vec<(i64, f32)>> {
    let sql = "SELECT entry AS key, vector FROM vectors
        WHERE entry IN (SELECT value FROM json_each(?1)) AND model = ?2 AND length(vector) > 0";
    db.dot_products(sql, values![entries.to_vec(), model.key], query)
}
