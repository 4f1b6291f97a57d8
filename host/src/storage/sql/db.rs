//! What a job of the store's can ask of either engine.
//!
//! A statement is written once, as SQLite reads it, and keeps to what Postgres can read too. `keyed(?1)` is
//! that digest under the store's [`Secret`]. What stands between `/*` and `*/` is for Postgres alone.
//!
//! On Postgres each answer costs a round trip. So a statement whose answer is not needed is only sent with
//! the next one whose answer is, or with the commit. Its error comes from there.

use std::sync::Arc;

use super::error::{Done, StoreError};
use super::row::{FromValue, Row};
use super::secret::Secret;
use super::value::Value;

/// Something that a rule reads and then changes. It is held to the end of the transaction.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lock {
    /// Two things that share one only wait for each other.
    pub number: i32,
    pub is_shared: bool,
}

impl Lock {
    pub fn on(what: &str, names: &[&[u8]]) -> Self {
        let mut hasher = blake3::Hasher::new();
        for name in [what.as_bytes()].iter().chain(names) {
            hasher.update(name).update(&[0]);
        }
        let digest = hasher.finalize();
        let number = i32::from_le_bytes(std::array::from_fn(|at| digest.as_bytes()[at]));
        Self { number, is_shared: false }
    }

    /// Others may have it too, if they share it.
    pub fn shared(self) -> Self {
        Self { is_shared: true, ..self }
    }
}

pub trait Db {
    /// Asks the same for each list of values, and gives each row with the number of its list.
    fn query_each(
        &self,
        sql: &str,
        values: &[&[Value]],
        visit: &mut dyn FnMut(usize, Row) -> Done,
    ) -> Done;

    /// For more rows than fit in memory. It needs a transaction or a [snapshot](Self::snapshot).
    fn stream(&self, sql: &str, values: &[Value], visit: &mut dyn FnMut(Row) -> Done) -> Done;

    fn run(&self, sql: &str, values: &[Value]) -> Done;

    /// Returns how many rows were changed.
    fn change(&self, sql: &str, values: &[Value]) -> Done<usize>;

    /// Inserts one row, and returns the key that it gets.
    fn add(&self, sql: &str, values: &[Value]) -> Done<i64>;

    /// Fails the transaction if no row is changed.
    fn must_change(&self, sql: &str, values: &[Value], otherwise: fn() -> StoreError) -> Done;

    /// Fails the transaction unless the condition holds.
    fn must(&self, condition: &str, values: &[Value], otherwise: fn() -> StoreError) -> Done;

    /// Adds a row that may have been read from the other engine.
    fn insert(&self, table: &str, columns: &[String], row: &[Value]) -> Done;

    /// After rows were inserted with their keys, has new rows get higher ones.
    fn skip_used_keys(&self, table: &str) -> Done;

    /// How many rows are best added by one statement.
    fn rows_at_once(&self) -> usize;

    /// Waits until the transaction has them all.
    fn lock(&self, locks: &[Lock]) -> Done;

    /// The rest of a read sees one moment of the store.
    fn snapshot(&self) -> Done;

    fn secret(&self) -> Secret;

    /// The name under which this process holds runs and imports. It keeps that for as long as it counts as alive.
    fn holder(&self) -> Done<Arc<str>>;

    /// The names of the processes that count as alive. With `among`, it need look at no others.
    fn living(&self, among: Option<&[String]>) -> Done<Vec<String>>;

    /// Tells the other processes, as a hint that may be lost, to look at this run.
    fn hint(&self, run_id: &str) -> Done;

    /// `tokens` has a space after each.
    fn add_words(&self, partition: i64, entry: i64, tokens: &str) -> Done;

    fn remove_words(&self, partition: i64, entry: i64, tokens: &str) -> Done;

    /// For each query and then each group of partitions, the last entries that have all of the query's tokens.
    fn entries_with(
        &self,
        queries: &[String],
        groups: &[&[i64]],
        limit: usize,
    ) -> Done<Vec<Vec<i64>>>;

    /// The dot product of the query with each vector that `vectors` selects as `key, vector`.
    fn dot_products(&self, vectors: &str, values: &[Value], query: &[f32])
    -> Done<Vec<(i64, f32)>>;
}

impl dyn Db + '_ {
    pub fn all<T>(
        &self,
        sql: &str,
        values: &[Value],
        mut read: impl FnMut(Row) -> Done<T>,
    ) -> Done<Vec<T>> {
        let mut all = Vec::new();
        self.query_each(sql, &[values], &mut |_, row| read(row).map(|it| all.push(it)))?;
        Ok(all)
    }

    /// The rows for each list of values, in one round trip.
    pub fn all_for_each<T>(
        &self,
        sql: &str,
        values: &[Vec<Value>],
        mut read: impl FnMut(Row) -> Done<T>,
    ) -> Done<Vec<Vec<T>>> {
        let mut all: Vec<_> = values.iter().map(|_| Vec::new()).collect();
        let values: Vec<_> = values.iter().map(Vec::as_slice).collect();
        if !values.is_empty() {
            self.query_each(sql, &values, &mut |list, row| read(row).map(|it| all[list].push(it)))?;
        }
        Ok(all)
    }

    /// The first column of each row.
    pub fn column<T: FromValue>(&self, sql: &str, values: &[Value]) -> Done<Vec<T>> {
        self.all(sql, values, |row| row.get(0))
    }

    /// For a statement that gives at most one row.
    pub fn first<T>(
        &self,
        sql: &str,
        values: &[Value],
        read: impl FnMut(Row) -> Done<T>,
    ) -> Done<Option<T>> {
        Ok(self.all(sql, values, read)?.pop())
    }

    /// The first column of a statement that gives just one row.
    pub fn one<T: FromValue>(&self, sql: &str, values: &[Value]) -> Done<T> {
        self.column(sql, values)?.pop().ok_or_else(|| StoreError::engine("a row is missing"))
    }

    /// `rows` is what follows `FROM`.
    pub fn has(&self, rows: &str, values: &[Value]) -> Done<bool> {
        self.one(&format!("SELECT EXISTS (SELECT 1 FROM {rows})"), values)
    }

    /// Those of these holders that are not alive.
    pub fn dead_among(&self, mut holders: Vec<String>) -> Done<Vec<String>> {
        if !holders.is_empty() {
            let living = self.living(Some(&holders))?;
            holders.retain(|name| !living.contains(name));
        }
        Ok(holders)
    }
}
