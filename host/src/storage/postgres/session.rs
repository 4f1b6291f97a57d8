//! A transaction, as the store's jobs see it.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use super::keeper::CHANNEL;
use super::link::Request;
use super::transaction::{Database, Terms, Transaction, Worker};
use crate::storage::sql::{Db, Done, Lock, Param, Row, Secret, StoreError, Value, dot, values};

/// How much may wait to be sent.
const MAX_PENDING: usize = 256;
const MAX_PENDING_BYTES: usize = 4 << 20;
const ROWS_AT_ONCE: usize = 16;
/// A `tsvector` holds a megabyte. An entry with more distinct words is found by its first ones.
const MAX_TOKENS: usize = 60_000;
/// The longest vector that pgvector takes.
const MAX_DIMENSIONS: usize = 16_000;

struct Session<'a> {
    database: Arc<Database>,
    transaction: RefCell<Transaction<'a>>,
}

pub fn run<T>(worker: &mut Worker, terms: Terms, job: impl FnOnce(&dyn Db) -> Done<T>) -> Done<T> {
    let database = worker.database.clone();
    let session = Session { database, transaction: Transaction::new(worker, terms).into() };
    let done = job(&session)?;
    session.transaction.into_inner().commit().map(|()| done)
}

impl Session<'_> {
    fn defer(&self, request: Request) -> Done {
        let mut transaction = self.transaction.borrow_mut();
        let pending = transaction.add(request);
        let bytes: usize = pending.iter().flat_map(|it| &it.values).map(Value::size).sum();
        if pending.len() >= MAX_PENDING || bytes >= MAX_PENDING_BYTES {
            transaction.send()?;
        }
        Ok(())
    }

    fn db(&self) -> &(dyn Db + '_) {
        self
    }
}

impl Db for Session<'_> {
    fn query_each(
        &self,
        sql: &str,
        values: &[&[Value]],
        visit: &mut dyn FnMut(usize, Row) -> Done,
    ) -> Done {
        let mut transaction = self.transaction.borrow_mut();
        for values in values {
            transaction.add(Request::new(sql, values));
        }
        let replies = transaction.send()?;
        drop(transaction);
        for (list, reply) in replies[replies.len() - values.len()..].iter().enumerate() {
            reply.rows.iter().try_for_each(|row| visit(list, Row(row)))?;
        }
        Ok(())
    }

    fn stream(&self, sql: &str, values: &[Value], visit: &mut dyn FnMut(Row) -> Done) -> Done {
        self.transaction.borrow_mut().stream(&Request::new(sql, values), visit)
    }

    fn run(&self, sql: &str, values: &[Value]) -> Done {
        self.defer(Request::new(sql, values))
    }

    fn change(&self, sql: &str, values: &[Value]) -> Done<usize> {
        let mut transaction = self.transaction.borrow_mut();
        transaction.add(Request::new(sql, values));
        Ok(transaction.send()?.pop().map_or(0, |reply| reply.changed))
    }

    fn add(&self, sql: &str, values: &[Value]) -> Done<i64> {
        self.db().one(&format!("{sql} RETURNING key"), values)
    }

    fn must_change(&self, sql: &str, values: &[Value], otherwise: fn() -> StoreError) -> Done {
        let sql =
            format!("WITH changed AS ({sql} RETURNING 1) SELECT must(count(*) > 0) FROM changed");
        self.defer(Request { otherwise: Some(otherwise), ..Request::new(sql, values) })
    }

    fn must(&self, condition: &str, values: &[Value], otherwise: fn() -> StoreError) -> Done {
        let sql = format!("SELECT must({condition})");
        self.defer(Request { otherwise: Some(otherwise), ..Request::new(sql, values) })
    }

    fn insert(&self, table: &str, columns: &[String], row: &[Value]) -> Done {
        let places: Vec<_> = (1..=row.len()).map(|number| format!("?{number}")).collect();
        let sql =
            format!("INSERT INTO {table} ({}) VALUES ({})", columns.join(", "), places.join(", "));
        self.defer(Request { is_untyped: true, ..Request::new(sql, row) })
    }

    fn skip_used_keys(&self, table: &str) -> Done {
        let sql = format!(
            "SELECT setval(pg_get_serial_sequence('{table}', 'key'), max(key)) FROM {table}"
        );
        self.run(&sql, &[])
    }

    fn rows_at_once(&self) -> usize {
        ROWS_AT_ONCE
    }

    /// In order, so that no two transactions wait for each other. The table's number tells two stores in one database apart.
    fn lock(&self, locks: &[Lock]) -> Done {
        BTreeSet::from_iter(locks).into_iter().try_for_each(|lock| {
            let shared = if lock.is_shared { "_shared" } else { "" };
            let sql = format!(
                "SELECT pg_advisory_xact_lock{shared}('runs'::regclass::oid::int, ?1::int)"
            );
            self.run(&sql, values![i64::from(lock.number)])
        })
    }

    fn snapshot(&self) -> Done {
        self.transaction.borrow_mut().keep_one_moment();
        Ok(())
    }

    fn secret(&self) -> Secret {
        Secret(Some(self.database.found.secret))
    }

    fn holder(&self) -> Done<Arc<str>> {
        self.transaction.borrow().holder()
    }

    fn living(&self, _: Option<&[String]>) -> Done<Vec<String>> {
        self.db().column("SELECT name FROM holders WHERE until > clock_timestamp()", &[])
    }

    fn hint(&self, run_id: &str) -> Done {
        self.run("SELECT pg_notify(?1, ?2)", values![CHANNEL, run_id])
    }

    /// The partition is a word too, so that the index itself leaves out the others.
    fn add_words(&self, partition: i64, entry: i64, tokens: &str) -> Done {
        let mut seen = BTreeSet::new();
        let distinct = tokens.split_whitespace().filter(|it| seen.insert(*it)).take(MAX_TOKENS);
        let words: Vec<_> = distinct.map(str::to_owned).chain([format!("p{partition}")]).collect();
        self.run(
            "INSERT INTO entry_words VALUES (?1, ?2, array_to_tsvector(?3))",
            values![entry, partition, words],
        )
    }

    fn remove_words(&self, _: i64, entry: i64, _: &str) -> Done {
        self.run("DELETE FROM entry_words WHERE entry = ?1", values![entry])
    }

    fn entries_with(
        &self,
        queries: &[String],
        groups: &[&[i64]],
        limit: usize,
    ) -> Done<Vec<Vec<i64>>> {
        let of_group = |tokens: &String, group: &[i64]| {
            let partition = if let [only] = group { format!(" & p{only}") } else { String::new() };
            tokens.replace(' ', " & ") + &partition
        };
        let searches =
            queries.iter().flat_map(|tokens| groups.iter().map(|it| of_group(tokens, it)));
        let searches: Vec<_> = searches.collect();
        let sql = "SELECT number, entry FROM unnest(?1) WITH ORDINALITY AS searches (query, number), LATERAL (
                SELECT partition, entry FROM entry_words WHERE terms @@ query::tsquery AND partition = ANY(?2)
                ORDER BY partition DESC, entry DESC LIMIT ?3
            ) AS found ORDER BY number, partition DESC, entry DESC";
        let mut found = vec![Vec::new(); searches.len()];
        if !searches.is_empty() {
            self.db().all(sql, values![searches, groups.concat(), limit], |row| {
                found[row.get::<usize>(0)? - 1].push(row.get(1)?);
                Ok(())
            })?;
        }
        Ok(found)
    }

    fn dot_products(
        &self,
        vectors: &str,
        values: &[Value],
        query: &[f32],
    ) -> Done<Vec<(i64, f32)>> {
        let mut found = Vec::new();
        let Some(schema) =
            self.database.found.pgvector.as_ref().filter(|_| query.len() <= MAX_DIMENSIONS)
        else {
            self.stream(vectors, values, &mut |row| {
                found.push((row.get(0)?, dot(query, &row.get::<Vec<u8>>(1)?)));
                Ok(())
            })?;
            return Ok(found);
        };
        let last = values.len() + 1;
        let sql = format!(
            "SELECT key, {schema}.inner_product(vector::{schema}.vector, (SELECT ?{last}::{schema}.vector))
             FROM ({vectors}) AS vectors WHERE cardinality(vector) = cardinality(?{last})"
        );
        #[allow(clippy::cast_possible_truncation, reason = "it was worked out as an f32")]
        let read = |row: Row| Ok((row.get(0)?, row.get::<f64>(1)? as f32));
        self.db().all(&sql, &[values, &[query.to_vec().value()]].concat(), read)
    }
}
