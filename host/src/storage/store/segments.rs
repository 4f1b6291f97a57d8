//! Finding a query's nearest vectors.
//!
//! A large partition's vectors are in segments, each with a [`Graph`] of its own, and the rest are compared one
//! by one. No graph has two partitions' vectors, so a search filters nothing out, and a small tenant loses nothing
//! to a large one. A segment is a row of the store, which goes in the transaction that takes any of its vectors.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::graph::{Graph, quantised};
use super::selection::partitions_of;
use super::vectors::cosines;
use super::{EmbeddingModel, Selection, Store, entries};
use crate::base::error::{Error, Result};
use crate::base::files::MIB;
use crate::storage::sql::{Db, Done, Weight, dot, values, vector_bytes, vector_from};

/// Fewer are compared about as quickly as a graph is searched.
const MIN_MEMBERS: usize = 512;
/// More would make fewer graphs to search, and more to build again when one entry goes.
const MAX_MEMBERS: usize = 16_384;
const MAX_VECTOR_BYTES: usize = 16 * MIB;
/// For how long a process keeps the graphs of a partition that nobody searches.
const IDLE: Duration = Duration::from_mins(10);

/// What a query is like among the selected entries.
#[derive(Default)]
pub struct Nearest {
    /// Its exact cosine with the nearest, and with all that are in no segment.
    pub cosines: Vec<(i64, f32)>,
    /// How many entries have a vector, and the sum of its cosines with all of them.
    pub count: usize,
    pub sum: f64,
    /// Whether so many are in no segment that it is time to [build](Store::build_segments) one.
    pub needs_a_segment: bool,
}

/// By segment. None where it can't be read, so that its vectors are compared one by one.
type Loaded = HashMap<i64, Option<Arc<Graph>>>;

/// The graphs that this process has read.
#[derive(Default)]
pub(super) struct Graphs {
    /// By partition and model, with their last use.
    loaded: Mutex<HashMap<(i64, i64), (Instant, Loaded)>>,
    building: tokio::sync::Mutex<()>,
}

struct Segment {
    key: i64,
    members: usize,
    total: Vec<u8>,
}

/// What a new segment is made of.
struct Draft {
    places: Vec<i64>,
    /// The segments that it takes the place of.
    absorbed: Vec<i64>,
    vectors: Vec<(i64, Vec<i8>)>,
    total: Vec<f32>,
}

impl Graphs {
    fn of(&self, db: &dyn Db, place: (i64, i64), segments: &[Segment]) -> Done<Loaded> {
        let known = self.loaded.lock().get(&place).map(|it| it.1.clone()).unwrap_or_default();
        let load = |Segment { key, .. }: &Segment| {
            let sql = "SELECT graph FROM segments WHERE key = ?1";
            let read =
                || Done::Ok(Graph::read(&db.one::<Vec<u8>>(sql, values![key])?).map(Arc::new));
            Ok((*key, known.get(key).cloned().map_or_else(read, Ok)?))
        };
        let graphs = segments.iter().map(load).collect::<Done<Loaded>>()?;
        let mut loaded = self.loaded.lock();
        loaded.insert(place, (Instant::now(), graphs.clone()));
        loaded.retain(|_, (used, graphs)| used.elapsed() < IDLE && !graphs.is_empty());
        Ok(graphs)
    }
}

impl Store {
    pub async fn nearest(
        &self,
        selections: &[Selection],
        model: EmbeddingModel,
        query: Vec<f32>,
        wanted: usize,
    ) -> Result<Nearest> {
        let (selections, graphs) = (selections.to_vec(), self.0.graphs.clone());
        self.read(move |db| {
            db.snapshot()?;
            let (mut found, mut rough, short) = (Nearest::default(), Vec::new(), quantised(&query));
            for partition in partitions_of(db, &selections)? {
                let one_by_one = |segment: Option<i64>| {
                    let sql = "SELECT it.entry AS key, vector FROM vector_places AS it CROSS JOIN vectors
                        WHERE partition = ?1 AND it.model = ?2 AND segment IS ?3
                            AND vectors.entry = it.entry AND vectors.model = ?2 AND length(vector) > 0";
                    db.dot_products(sql, values![partition.key, model.key, segment], &query)
                };
                let loose = one_by_one(None)?;
                found.needs_a_segment |= loose.len() >= MIN_MEMBERS;
                found.count += loose.len();
                found.sum += loose.iter().map(|it| f64::from(it.1)).sum::<f64>();
                found.cosines.extend(loose);

                let segments = segments(db, partition.key, model)?;
                found.count += segments.iter().map(|it| it.members).sum::<usize>();
                found.sum += segments.iter().map(|it| f64::from(dot(&query, &it.total))).sum::<f64>();
                for (segment, graph) in graphs.of(db, (partition.key, model.key), &segments)? {
                    match graph {
                        Some(graph) => rough.extend(graph.nearest(&short, wanted)?),
                        None => found.cosines.extend(one_by_one(Some(segment))?),
                    }
                }
            }
            if !rough.is_empty() {
                rough.sort_by(|a, b| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0)));
                let keys: Vec<_> = rough.iter().take(wanted).map(|it| it.0).collect();
                found.cosines.extend(cosines(db, model, &keys, &query)?);
            }
            Ok(found)
        })
        .await
    }

    /// As [`build_segments`](Self::build_segments), with nobody waiting. A failure leaves them for the next time.
    pub fn build_segments_meanwhile(&self, selections: &[Selection], model: EmbeddingModel) {
        if self.0.graphs.building.try_lock().is_ok() {
            let (store, selections) = (self.clone(), selections.to_vec());
            tokio::spawn(async move { store.build_segments(&selections, model).await });
        }
    }

    /// Puts the selected partitions' vectors in segments, but for a few.
    pub async fn build_segments(
        &self,
        selections: &[Selection],
        model: EmbeddingModel,
    ) -> Result<()> {
        // It is gone before they would pay.
        if self.is_in_memory() {
            return Ok(());
        }
        let _alone = self.0.graphs.building.lock().await;
        for selection in selections {
            let own = selection.clone();
            let partitions = self.read(move |db| own.partitions(db, false)).await?;
            let large = partitions
                .iter()
                .filter(|it| usize::try_from(it.entries).is_ok_and(|it| it >= MIN_MEMBERS));
            for partition in large.map(|it| it.key).collect::<Vec<_>>() {
                while self.build_one(&selection.tenant, partition, model).await? {}
            }
        }
        Ok(())
    }

    /// False if there was too little to do, or another process has changed those vectors meanwhile.
    async fn build_one(&self, tenant: &str, partition: i64, model: EmbeddingModel) -> Result<bool> {
        let drafted = self.read(move |db| draft(db, partition, model)).await?;
        let Some(Draft { places, absorbed, vectors, total }) = drafted else { return Ok(false) };
        // Not one of the runtime's threads, which a process would wait for as it ends.
        let (built, graph) = tokio::sync::oneshot::channel();
        std::thread::Builder::new()
            .spawn(move || built.send(Graph::build(model.dimensions, &vectors)).is_ok())
            .map_err(|cause| Error::host("index the vectors", cause))?;
        let graph = graph.await.map_err(|cause| Error::host("index the vectors", cause))?;
        let (graph, tenant) = (graph.map_err(|it| self.error(it))?, tenant.to_owned());
        self.write(Weight::Large, move |tx| {
            const PLACES: &str = "key IN (SELECT value FROM json_each(?1))";
            entries::lock(tx, &tenant)?;
            let unchanged = format!(
                "SELECT key FROM vector_places WHERE {PLACES} AND (segment IS NULL OR segment IN (SELECT value FROM json_each(?2))) /* FOR UPDATE */"
            );
            if tx.column::<i64>(&unchanged, values![places, absorbed])?.len() < places.len() {
                return Ok(false);
            }
            let sql = "INSERT INTO segments (partition, model, members, total, graph) VALUES (?1, ?2, ?3, ?4, ?5)";
            let key = tx.add(sql, values![partition, model.key, places.len(), vector_bytes(&total), graph])?;
            tx.run(&format!("UPDATE vector_places SET segment = ?2 WHERE {PLACES}"), values![places, key])?;
            tx.run(&format!("DELETE FROM segments WHERE {PLACES}"), values![absorbed]).map(|()| true)
        })
        .await
    }
}

/// The smallest first.
fn segments(db: &dyn Db, partition: i64, model: EmbeddingModel) -> Done<Vec<Segment>> {
    let sql = "SELECT key, members, total FROM segments WHERE partition = ?1 AND model = ?2 ORDER BY members";
    db.all(sql, values![partition, model.key], |row| {
        Ok(Segment { key: row.get(0)?, members: row.get(1)?, total: row.get(2)? })
    })
}

fn draft(db: &dyn Db, partition: i64, model: EmbeddingModel) -> Done<Option<Draft>> {
    db.snapshot()?;
    let most = (MAX_VECTOR_BYTES / model.dimensions).clamp(MIN_MEMBERS, MAX_MEMBERS);
    let members_of = |segment: Option<i64>| {
        let sql = "SELECT key FROM vector_places WHERE partition = ?1 AND model = ?2 AND segment IS ?3 ORDER BY key LIMIT ?4";
        db.column::<i64>(sql, values![partition, model.key, segment, most])
    };
    let (mut places, mut absorbed) = (members_of(None)?, Vec::new());
    if places.len() < MIN_MEMBERS {
        return Ok(None);
    }
    // Only those of about its size, so that a vector is built into a graph a few times at most.
    for Segment { key, members, .. } in segments(db, partition, model)? {
        if members < 2 * places.len() && members + places.len() <= most {
            places.extend(members_of(Some(key))?);
            absorbed.push(key);
        }
    }
    let (mut vectors, mut total) = (Vec::new(), vec![0.0; model.dimensions]);
    let sql = "SELECT it.entry, vector FROM vector_places AS it CROSS JOIN vectors
        WHERE key IN (SELECT value FROM json_each(?1)) AND vectors.entry = it.entry AND vectors.model = it.model AND length(vector) > 0";
    db.stream(sql, values![places], &mut |row| {
        let vector = vector_from(&row.get::<Vec<u8>>(1)?);
        total.iter_mut().zip(&vector).for_each(|(sum, it)| *sum += it);
        vectors.push((row.get(0)?, quantised(&vector)));
        Ok(())
    })?;
    Ok(Some(Draft { places, absorbed, vectors, total }))
}
