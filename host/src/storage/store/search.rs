//! What ranking needs of the store: which entries have a term, and their neighbours.

use std::collections::HashSet;

use rusqlite::Connection;

use super::columns::count;
use super::entries::{KEY_BITS, kept, token};
use super::entry::Kept;
use super::selection::Partition;
use super::{Selection, Store};
use crate::base::error::Result;

/// How much of the index one search reads, over all of its terms.
const MAX_POSTINGS: usize = 48_000;
const MAX_WITH_ALL_COMMON: usize = 200;
/// With more partitions than this, one pass over the tenant is cheaper than one for each.
const MAX_PARTITIONS_APART: usize = 18;

#[derive(Default)]
pub struct Postings {
    /// How many entries are selected, and how many terms they have.
    pub entries: i64,
    pub words: i64,
    pub terms: Vec<TermPostings>,
}

#[derive(Default)]
pub struct TermPostings {
    /// The entries with the term. For a common one: the newest, and those that also have the other common terms.
    pub keys: Vec<i64>,
    /// How many have it, which for a common one is an estimate.
    pub frequency: i64,
    is_common: bool,
}

impl Store {
    /// The terms' postings, and the windows around the entries that `choose` picks from them.
    pub async fn search(
        &self,
        selection: &Selection,
        terms: &[String],
        choose: impl Fn(&Postings) -> Vec<i64> + Send + 'static,
        reach: usize,
    ) -> Result<(Postings, Vec<Vec<Kept>>)> {
        let tokens: Vec<String> = terms.iter().map(|term| token(&selection.tenant, term)).collect();
        let selection = selection.clone();
        self.read_quickly(move |db| {
            let postings = postings(db, &selection, &tokens)?;
            let windows = windows(db, &selection, &choose(&postings), reach)?;
            Ok((postings, windows))
        })
        .await
    }

    /// Those of these entries that are selected.
    pub async fn entries_at(&self, selection: &Selection, keys: Vec<i64>) -> Result<Vec<Kept>> {
        let selection = selection.clone();
        self.read_quickly(move |db| Ok(windows(db, &selection, &keys, 0)?.concat())).await
    }
}

fn postings(
    db: &Connection,
    selection: &Selection,
    tokens: &[String],
) -> rusqlite::Result<Postings> {
    let partitions = selection.partitions(db)?;
    let limit = MAX_POSTINGS / tokens.len().max(1);
    let mut terms = tokens
        .iter()
        .map(|token| scan(db, &partitions, token, limit))
        .collect::<Result<Vec<_>, _>>()?;

    // An old entry may be the only one that has all of the common terms.
    let common: Vec<&str> = tokens
        .iter()
        .zip(&terms)
        .filter(|(_, it)| it.is_common)
        .map(|(token, _)| token.as_str())
        .collect();
    if common.len() > 1 {
        let with_all = scan(db, &partitions, &common.join(" "), MAX_WITH_ALL_COMMON)?.keys;
        for term in terms.iter_mut().filter(|it| it.is_common) {
            term.keys.extend(&with_all);
            term.keys.sort_unstable();
            term.keys.dedup();
        }
    }
    let total = |of: fn(&Partition) -> i64| partitions.iter().map(of).sum();
    Ok(Postings { entries: total(|it| it.entries), words: total(|it| it.words), terms })
}

/// Each selected entry among these, with up to `reach` before and after it in its thread. They are
/// from its own partition, so whoever sees one sees all.
fn windows(
    db: &Connection,
    selection: &Selection,
    keys: &[i64],
    reach: usize,
) -> rusqlite::Result<Vec<Vec<Kept>>> {
    let mut windows = Vec::new();
    for key in keys {
        let sql = "SELECT * FROM entries NOT INDEXED WHERE key = :key AND {selected}";
        let Some(middle) = selection.query(db, sql, &[(":key", key)], kept)?.pop() else {
            continue;
        };
        let mut window = beside(db, selection, &middle, ("<", "DESC"), reach)?;
        window.reverse();
        let after = beside(db, selection, &middle, (">", "ASC"), reach)?;
        windows.push(window.into_iter().chain([middle]).chain(after).collect());
    }
    Ok(windows)
}

fn beside(
    db: &Connection,
    selection: &Selection,
    middle: &Kept,
    (side, order): (&str, &str),
    reach: usize,
) -> rusqlite::Result<Vec<Kept>> {
    let Some(thread) = &middle.entry.thread else { return Ok(Vec::new()) };
    let (at, mut found) = (middle.entry.created_at.as_microsecond(), Vec::new());
    // In two steps, each a seek: an import gives all of its entries one time.
    for place in [
        format!("created_us = :at AND key {side} :key ORDER BY"),
        format!("created_us {side} :at ORDER BY created_us {order},"),
    ] {
        let sql = format!(
            "SELECT * FROM entries INDEXED BY entries_by_thread WHERE partition = :partition AND thread = :thread AND {{selected}} AND {place} key {order} LIMIT :limit"
        );
        let limit = count(reach - found.len());
        if limit > 0 {
            found.extend(selection.query(
                db,
                &sql,
                &[
                    (":partition", &middle.partition),
                    (":thread", thread),
                    (":at", &at),
                    (":key", &middle.key),
                    (":limit", &limit),
                ],
                kept,
            )?);
        }
    }
    Ok(found)
}

fn scan(
    db: &Connection,
    partitions: &[Partition],
    query: &str,
    limit: usize,
) -> rusqlite::Result<TermPostings> {
    let sql = "SELECT rowid FROM entry_words WHERE entry_words MATCH ?1 AND rowid >= ?2 AND rowid < ?3 ORDER BY rowid DESC";
    let wanted: HashSet<i64> = partitions.iter().map(|partition| partition.key).collect();
    let (mut statement, mut found) = (db.prepare_cached(sql)?, TermPostings::default());
    for group in partitions.chunks(if partitions.len() > MAX_PARTITIONS_APART {
        partitions.len()
    } else {
        1
    }) {
        let (first, last) = group
            .iter()
            .fold((i64::MAX, 0), |(first, last), it| (first.min(it.key), last.max(it.key)));
        let rowids = statement
            .query_map((query, first << KEY_BITS, (last + 1) << KEY_BITS), |row| {
                row.get::<_, i64>(0)
            })?;
        let rowids = rowids.filter(|rowid| {
            group.len() == 1 || rowid.as_ref().map_or(true, |it| wanted.contains(&(it >> KEY_BITS)))
        });
        let keys: Vec<i64> = rowids
            .take(limit)
            .map(|rowid| Ok(rowid? & ((1 << KEY_BITS) - 1)))
            .collect::<rusqlite::Result<_>>()?;

        let mut frequency = count(keys.len());
        if let [newest, .., oldest] = keys[..]
            && keys.len() == limit
        {
            // As dense among the rest as among those that were read.
            let entries: i64 = group.iter().map(|partition| partition.entries).sum();
            frequency =
                frequency.max(frequency * entries / ((newest - oldest).abs() + 1).max(frequency));
            found.is_common = true;
        }
        found.frequency += frequency;
        found.keys.extend(keys);
    }
    Ok(found)
}
