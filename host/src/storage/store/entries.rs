//! Writing entries. Each change keeps the partitions and the index in step.
//!
//! A partition is the entries that are seen or unseen together: those of one owner, scope, tier and state.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Params, Row, params};

use super::columns::{Json, Micros, Named, count};
use super::entry::Kept;
use super::{Entry, Store, departures};
use crate::base::error::Result;
use crate::base::json;
use crate::storage::store::tokenizer;

/// An index rowid is a partition's key above an entry's, so that each partition is one range of rowids.
pub const KEY_BITS: u32 = 32;

/// False of the partitions of an import that is not committed, and of the entries in them.
pub(super) const PARTITION_IS_SEEN: &str =
    "(import IS NULL OR import NOT IN (SELECT key FROM imports WHERE NOT committed))";
pub(super) const ENTRY_IS_SEEN: &str =
    "NOT EXISTS (SELECT 1 FROM partitions JOIN imports ON imports.key = import
    WHERE partitions.key = partition AND NOT committed)";

impl Store {
    /// Deletes a task's working memory, and returns the number of entries that it had.
    pub async fn end_task(&self, tenant: &str, task: &str) -> Result<usize> {
        let (tenant, task) = (tenant.to_owned(), task.to_owned());
        self.transact(move |tx| Ok(end_task(tx, &tenant, &task)?)).await
    }

    pub async fn delete_tenant(&self, tenant: &str) -> Result<()> {
        let tenant = tenant.to_owned();
        self.transact(move |tx| {
            Ok(find(tx, "tenant = ?1", [tenant])?.iter().try_for_each(|it| remove(tx, it))?)
        })
        .await
    }

    /// Adds entries whose ids are known to be new.
    pub async fn add_entries(&self, tenant: &str, entries: Arc<[Entry]>) -> Result<()> {
        let tenant = tenant.to_owned();
        self.transact(move |tx| {
            Ok(entries.iter().try_for_each(|entry| insert(tx, &tenant, entry))?)
        })
        .await
    }
}

pub(super) fn kept(row: &Row) -> rusqlite::Result<Kept> {
    let entry = Entry {
        id: row.get(2)?,
        scope: row.get::<_, Named<_>>(3)?.0,
        tier: row.get::<_, Named<_>>(4)?.0,
        owner: row.get(5)?,
        thread: row.get(6)?,
        state: row.get::<_, Named<_>>(7)?.0,
        created_at: row.get::<_, Micros<_>>(9)?.0,
        expires_at: row.get::<_, Option<Micros<_>>>(10)?.map(|it| it.0),
        superseded_by: row.get(11)?,
        origin: row.get::<_, Json<_>>(12)?.0,
        text: row.get(13)?,
    };
    Ok(Kept { key: row.get(0)?, tenant: row.get(1)?, partition: row.get(8)?, entry })
}

pub(super) fn find(
    db: &Connection,
    condition: &str,
    values: impl Params,
) -> rusqlite::Result<Vec<Kept>> {
    db.prepare_cached(&format!("SELECT * FROM entries WHERE {condition} ORDER BY +key"))?
        .query_map(values, kept)?
        .collect()
}

pub(super) fn by_id(db: &Connection, tenant: &str, id: &str) -> rusqlite::Result<Option<Kept>> {
    db.prepare_cached("SELECT * FROM entries WHERE tenant = ?1 AND id = ?2")?
        .query_row((tenant, id), kept)
        .optional()
}

pub(super) fn insert(db: &Connection, tenant: &str, entry: &Entry) -> rusqlite::Result<()> {
    let (key, partition) = put(db, None, None, tenant, entry)?;
    let words = index(db, tenant, partition, key, &entry.text)?;
    add_to_totals(db, partition, 1, words)
}

/// Keeps the row, and with it the record of which runs read it.
pub(super) fn replace(db: &Connection, old: &Kept, entry: &Entry) -> rusqlite::Result<()> {
    unindex(db, old)?;
    let (key, partition) = put(db, Some(old), None, &old.tenant, entry)?;
    if old.entry.text != entry.text {
        db.prepare_cached("DELETE FROM vectors WHERE entry = ?1")?.execute([key])?;
    }
    let words = index(db, &old.tenant, partition, key, &entry.text)?;
    add_to_totals(db, partition, 1, words)
}

pub(super) fn remove(db: &Connection, old: &Kept) -> rusqlite::Result<()> {
    departures::note_departure(db, old)?;
    unindex(db, old)?;
    db.prepare_cached("DELETE FROM entries WHERE key = ?1")?.execute([old.key]).map(drop)
}

pub(super) fn end_task(db: &Connection, tenant: &str, task: &str) -> rusqlite::Result<usize> {
    let partitions = "SELECT key FROM partitions WHERE tenant = ?1 AND owner = ?2 AND scope = 'task' AND tier = 'working'";
    if !db.prepare_cached(partitions)?.exists((tenant, task))? {
        return Ok(0);
    }
    let working = find(db, &format!("partition IN ({partitions})"), (tenant, task))?;
    working.iter().try_for_each(|it| remove(db, it)).map(|()| working.len())
}

/// Writes the row alone, and returns its key and its partition's. The caller indexes it. It takes the
/// place of `old`, or is new. One of a large `import` goes in that import's own partitions.
pub(super) fn put(
    db: &Connection,
    old: Option<&Kept>,
    import: Option<i64>,
    tenant: &str,
    entry: &Entry,
) -> rusqlite::Result<(i64, i64)> {
    let (scope, tier, state) = (entry.scope.as_str(), entry.tier.as_str(), entry.state.as_str());
    let (key, own_partition) = old.map(|it| (it.key, it.partition)).unzip();
    let mut known = db.prepare_cached(&format!(
        "SELECT key FROM partitions INDEXED BY partitions_by_owner
         WHERE tenant = ?1 AND owner IS ?2 AND scope = ?3 AND tier = ?4 AND state = ?5
            AND iif(?6 IS NULL, {PARTITION_IS_SEEN}, import IS ?6) ORDER BY key DESC"
    ))?;
    let place = (tenant, &entry.owner, scope, tier, state, import);
    let known: Vec<i64> = known.query_map(place, |row| row.get(0))?.collect::<Result<_, _>>()?;
    // An entry stays beside the others of its thread.
    let new = "INSERT INTO partitions (tenant, owner, scope, tier, state, import) VALUES (?1, ?2, ?3, ?4, ?5, ?6)";
    let partition = match own_partition.filter(|it| known.contains(it)).or(known.first().copied()) {
        Some(partition) => partition,
        None => db.prepare_cached(new)?.insert(place)?,
    };
    let sql = match key {
        None => "INSERT INTO entries VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, NULL)",
        Some(_) => {
            "UPDATE entries SET (scope, tier, owner, thread, state, partition, created_us, expires_us, superseded_by, origin, text)
             = (?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14) WHERE key = ?1"
        }
    };
    let (created, expires) =
        (entry.created_at.as_microsecond(), entry.expires_at.map(Timestamp::as_microsecond));
    let origin = json::to_value(&entry.origin).to_string();
    let Entry { id, owner, thread, superseded_by, text, .. } = entry;
    let values = params![
        key,
        tenant,
        id,
        scope,
        tier,
        owner,
        thread,
        state,
        partition,
        created,
        expires,
        superseded_by,
        origin,
        text
    ];
    db.prepare_cached(sql)?.execute(values)?;
    Ok((key.unwrap_or(db.last_insert_rowid()), partition))
}

/// Indexes the entries that meet the condition, in one pass and in rowid order. The index writes out all
/// that it holds at any other write, and at any rowid that is out of order.
pub(super) fn index_all(
    db: &Connection,
    condition: &str,
    values: impl Params,
) -> rusqlite::Result<()> {
    let mut added = BTreeMap::<i64, (i64, i64)>::new();
    let mut query = db.prepare_cached(&format!("SELECT partition, key, tenant, text FROM entries NOT INDEXED WHERE {condition} ORDER BY partition, key"))?;
    let mut rows = query.query(values)?;
    while let Some(row) = rows.next()? {
        let (partition, tenant, text) =
            (row.get(0)?, row.get_ref(2)?.as_str()?, row.get_ref(3)?.as_str()?);
        let totals = added.entry(partition).or_default();
        *totals = (totals.0 + 1, totals.1 + index(db, tenant, partition, row.get(1)?, text)?);
    }
    added
        .into_iter()
        .try_for_each(|(partition, (count, words))| add_to_totals(db, partition, count, words))
}

/// Returns the text's number of terms.
fn index(
    db: &Connection,
    tenant: &str,
    partition: i64,
    key: i64,
    text: &str,
) -> rusqlite::Result<i64> {
    let (tokens, words) = tokens(tenant, text);
    db.prepare_cached("INSERT INTO entry_words (rowid, terms) VALUES (?1, ?2)")?
        .execute((partition << KEY_BITS | key, tokens))?;
    Ok(words)
}

fn unindex(db: &Connection, old: &Kept) -> rusqlite::Result<()> {
    let not_yet_indexed = "SELECT 1 FROM partitions JOIN imports ON imports.key = import WHERE partitions.key = ?1 AND NOT committed AND indexed < ?2";
    if !db.prepare_cached(not_yet_indexed)?.exists((old.partition, old.key))? {
        let (tokens, words) = tokens(&old.tenant, &old.entry.text);
        db.prepare_cached(
            "INSERT INTO entry_words (entry_words, rowid, terms) VALUES ('delete', ?1, ?2)",
        )?
        .execute((old.partition << KEY_BITS | old.key, tokens))?;
        add_to_totals(db, old.partition, -1, -words)?;
    }
    // It has its owner's name.
    let still_used = "SELECT 1 FROM entries WHERE partition = ?1 AND key != ?2";
    db.prepare_cached(&format!(
        "DELETE FROM partitions WHERE key = ?1 AND NOT EXISTS ({still_used})"
    ))?
    .execute((old.partition, old.key))
    .map(drop)
}

fn add_to_totals(
    db: &Connection,
    partition: i64,
    entries: i64,
    words: i64,
) -> rusqlite::Result<()> {
    let sql = "UPDATE partitions SET entries = entries + ?2, words = words + ?3 WHERE key = ?1";
    db.prepare_cached(sql)?.execute((partition, entries, words)).map(drop)
}

fn tokens(tenant: &str, text: &str) -> (String, i64) {
    let terms = tokenizer::of_text(text);
    let tokens = terms.iter().fold(String::new(), |mut tokens, term| {
        let _ = write!(tokens, "{} ", token(tenant, term));
        tokens
    });
    (tokens, count(terms.len()))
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
