//! An HNSW graph of vectors, which finds the nearest without reading all. It keeps one byte of each number.

use parking_lot::Mutex;
use usearch::{Index, IndexOptions, MetricKind, ScalarKind};

use crate::storage::sql::{Done, StoreError};

/// A search fails where more are under way than the index has made room for, so they take turns.
pub struct Graph(Mutex<Index>);

/// The cosine does not mind a vector's length, so its largest number can take the whole range.
#[allow(clippy::cast_possible_truncation, reason = "each is within ±127")]
pub fn quantised(vector: &[f32]) -> Vec<i8> {
    let largest = vector.iter().fold(f32::MIN_POSITIVE, |most, it| most.max(it.abs()));
    vector.iter().map(|it| (it / largest * 127.0).round() as i8).collect()
}

impl Graph {
    /// As it is stored.
    pub fn build(dimensions: usize, vectors: &[(i64, Vec<i8>)]) -> Done<Vec<u8>> {
        let (metric, quantization) = (MetricKind::Cos, ScalarKind::I8);
        let options = IndexOptions { dimensions, metric, quantization, ..IndexOptions::default() };
        let build = || {
            let index = Index::new(&options)?;
            index.reserve_capacity_and_threads(vectors.len(), 1)?;
            vectors.iter().try_for_each(|(key, vector)| index.add(key.cast_unsigned(), vector))?;
            let mut bytes = vec![0; index.serialized_length()];
            index.save_to_buffer(&mut bytes).map(|()| bytes)
        };
        build().map_err(StoreError::engine)
    }

    pub fn read(stored: &[u8]) -> Option<Self> {
        Index::restore_from_buffer(stored).ok().map(|index| Self(index.into()))
    }

    /// Each key with its rough distance.
    pub fn nearest(&self, query: &[i8], count: usize) -> Done<Vec<(i64, f32)>> {
        let index = self.0.lock();
        let found = index.search(query, count.min(index.size())).map_err(StoreError::engine)?;
        Ok(found.keys.into_iter().map(u64::cast_signed).zip(found.distances).collect())
    }
}
