//! The index of entries' words.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::entry::Kept;
use super::tokenizer;
use crate::base::language::Language;
use crate::storage::sql::{Db, Done, Row, Value, values};

/// How many keys are gone through at once, where all entries are indexed.
const KEYS_AT_ONCE: i64 = 1000;

/// A partition, and the language that it is indexed in.
#[derive(Clone, Copy)]
pub(super) struct Indexed {
    pub key: i64,
    pub language: Language,
}

impl Indexed {
    pub fn read(row: Row) -> Done<Self> {
        Ok(Self { key: row.get(0)?, language: row.named(1)? })
    }

    pub fn at(db: &dyn Db, key: i64) -> Done<Self> {
        let code: String =
            db.one("SELECT indexed_in FROM partitions WHERE key = ?1", values![key])?;
        Ok(Self { key, language: code.parse()? })
    }
}

pub(super) fn change_language(db: &dyn Db, tenant: &str, key: i64, language: Language) -> Done {
    let sql = "SELECT key, indexed_in FROM partitions WHERE key = ?1 AND tenant = ?2 AND language IS NULL";
    let Some(old) = db.first(sql, values![key, tenant], Indexed::read)? else { return Ok(()) };
    let sql = "UPDATE partitions SET indexed_in = ?2, entries = 0, words = 0 WHERE key = ?1";
    db.run(sql, values![key, language.code()])?;
    let entries: Vec<i64> =
        db.column("SELECT key FROM entries WHERE partition = ?1 ORDER BY +key", values![key])?;
    for some in entries.chunks(1000).map(<[_]>::to_vec) {
        let condition = "key IN (SELECT value FROM json_each(?1))";
        let sql = format!("SELECT key, text FROM entries WHERE {condition} ORDER BY key");
        db.all(&sql, values![some], |row| {
            db.remove_words(
                key,
                row.get(0)?,
                &tokens(tenant, &row.get::<String>(1)?, old.language).0,
            )
        })?;
        index_all(db, condition, values![some])?;
    }
    Ok(())
}

/// Fills an empty index, and counts each partition's totals anew.
pub(super) fn reindex(db: &dyn Db) -> Done {
    const IS_DUE: &str = "NOT EXISTS (SELECT 1 FROM partitions JOIN imports ON imports.key = import
        WHERE partitions.key = partition AND NOT committed AND indexed < entries.key)";
    db.run("UPDATE partitions SET entries = 0, words = 0", &[])?;
    let mut done = 0_i64;
    while let Some(first) =
        db.one::<Option<i64>>("SELECT min(key) FROM entries WHERE key > ?1", values![done])?
    {
        done = first + KEYS_AT_ONCE;
        index_all(db, &format!("key BETWEEN ?1 AND ?2 AND {IS_DUE}"), values![first, done])?;
    }
    Ok(())
}

/// Indexes the entries that meet the condition, in one pass and in order. SQLite's index writes out all
/// that it holds at any other write, and at any entry that is out of order.
pub(super) fn index_all(db: &dyn Db, condition: &str, values: &[Value]) -> Done {
    let mut added = BTreeMap::<i64, (i64, i64)>::new();
    let sql = format!(
        "SELECT partition, (SELECT indexed_in FROM partitions WHERE key = partition), key, tenant, text
        FROM entries NOT INDEXED WHERE {condition} ORDER BY +partition, key"
    );
    db.all(&sql, values, |row| {
        let (partition, tenant, text) =
            (Indexed::read(row)?, row.get::<String>(3)?, row.get::<String>(4)?);
        let totals = added.entry(partition.key).or_default();
        *totals = (totals.0 + 1, totals.1 + index(db, &tenant, partition, row.get(2)?, &text)?);
        Ok(())
    })?;
    added
        .into_iter()
        .try_for_each(|(partition, (count, words))| add_to_totals(db, partition, count, words))
}

/// Returns the text's number of terms.
pub(super) fn index(
    db: &dyn Db,
    tenant: &str,
    partition: Indexed,
    key: i64,
    text: &str,
) -> Done<i64> {
    let (tokens, words) = tokens(tenant, text, partition.language);
    db.add_words(partition.key, key, &tokens).map(|()| words)
}

pub(super) fn unindex(db: &dyn Db, old: &Kept) -> Done {
    let sql = "SELECT key, indexed_in FROM partitions WHERE key = ?1
        AND NOT EXISTS (SELECT 1 FROM imports WHERE imports.key = import AND NOT committed AND indexed < ?2)";
    if let Some(partition) = db.first(sql, values![old.partition, old.key], Indexed::read)? {
        let (tokens, words) = tokens(&old.tenant, &old.entry.text, partition.language);
        db.remove_words(old.partition, old.key, &tokens)?;
        add_to_totals(db, old.partition, -1, -words)?;
    }
    // It has its owner's name.
    let sql = "DELETE FROM partitions WHERE key = ?1 AND NOT EXISTS (SELECT 1 FROM entries WHERE partition = ?1 AND key != ?2)";
    db.run(sql, values![old.partition, old.key])
}

pub(super) fn add_to_totals(db: &dyn Db, partition: i64, entries: i64, words: i64) -> Done {
    let sql = "UPDATE partitions SET entries = entries + ?2, words = words + ?3 WHERE key = ?1";
    db.run(sql, values![partition, entries, words])
}

fn tokens(tenant: &str, text: &str, language: Language) -> (String, i64) {
    let terms = tokenizer::of_text(text, language);
    let tokens = terms.iter().fold(String::new(), |mut tokens, term| {
        let _ = write!(tokens, "{} ", token(tenant, term));
        tokens
    });
    (tokens, terms.len().try_into().unwrap_or(i64::MAX))
}

/// With the tenant in it, a term's list in the index is one tenant's alone. Two terms that collide
/// only add a candidate, since ranking reads the text.
pub(super) fn token(tenant: &str, term: &str) -> String {
    let hash = blake3::Hasher::new()
        .update(tenant.as_bytes())
        .update(&[0])
        .update(term.as_bytes())
        .finalize();
    hash.to_hex()[..10].to_owned()
}
