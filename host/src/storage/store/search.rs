//! What ranking needs of the store: which entries have a term, and their neighbours.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::entries::kept;
use super::entry::Kept;
use super::selection::Partition;
use super::tokenizer::{self, Term};
use super::words::token;
use super::{Selection, Store};
use crate::base::error::Result;
use crate::base::language::Language;
use crate::storage::sql::{Db, Done, owned};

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
    pub terms: Vec<(Term, TermPostings)>,
    /// By partition.
    languages: HashMap<i64, Language>,
}

impl Postings {
    /// The one that it is indexed in.
    pub fn language_of(&self, entry: &Kept) -> Language {
        self.languages.get(&entry.partition).copied().unwrap_or(Language::ENGLISH)
    }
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
    /// The postings of the query's terms, and the windows around the entries that `choose` picks from them.
    pub async fn search(
        &self,
        selections: &[Selection],
        query: &str,
        choose: impl Fn(&Postings) -> Vec<i64> + Send + 'static,
        reach: usize,
    ) -> Result<(Postings, Vec<Vec<Kept>>)> {
        let (selections, query) = (selections.to_vec(), query.to_owned());
        self.read_quickly(move |db| {
            let postings = postings(db, &selections, &query)?;
            let windows = windows(db, &selections, &choose(&postings), reach)?;
            Ok((postings, windows))
        })
        .await
    }

    /// Those of these entries that are selected.
    pub async fn entries_at(&self, selections: &[Selection], keys: Vec<i64>) -> Result<Vec<Kept>> {
        let selections = selections.to_vec();
        self.read_quickly(move |db| Ok(windows(db, &selections, &keys, 0)?.concat())).await
    }
}

fn postings(db: &dyn Db, selections: &[Selection], query: &str) -> Done<Postings> {
    let (mut found, mut groups) = (Postings::default(), BTreeMap::<_, Vec<Partition>>::new());
    for selection in selections {
        for partition in selection.partitions(db, false)? {
            (found.entries, found.words) =
                (found.entries + partition.entries, found.words + partition.words);
            found.languages.insert(partition.key, partition.language);
            groups.entry((&selection.tenant, partition.language)).or_default().push(partition);
        }
    }
    let languages = Vec::from_iter(groups.keys().map(|it| it.1).collect::<BTreeSet<_>>());
    let terms = tokenizer::of_query(query, &languages).into_iter();
    found.terms = terms.map(|term| (term, TermPostings::default())).collect();
    for ((tenant, language), partitions) in groups {
        let own = found.terms.iter_mut().filter(|(term, _)| term.language == language);
        let (tokens, totals): (Vec<_>, Vec<_>) =
            own.map(|(term, total)| (token(tenant, &term.stem), total)).unzip();
        for (total, more) in totals.into_iter().zip(with_each(db, &partitions, &tokens)?) {
            total.frequency += more.frequency;
            total.keys.extend(more.keys);
        }
    }
    Ok(found)
}

fn with_each(db: &dyn Db, partitions: &[Partition], tokens: &[String]) -> Done<Vec<TermPostings>> {
    let limit = MAX_POSTINGS / tokens.len().max(1);
    let mut terms = scan(db, partitions, tokens, limit)?;

    // An old entry may be the only one that has all of the common terms.
    let common: Vec<&str> = tokens
        .iter()
        .zip(&terms)
        .filter(|(_, it)| it.is_common)
        .map(|(token, _)| token.as_str())
        .collect();
    if common.len() > 1 {
        let with_all =
            scan(db, partitions, &[common.join(" ")], MAX_WITH_ALL_COMMON)?.remove(0).keys;
        for term in terms.iter_mut().filter(|it| it.is_common) {
            term.keys.extend(&with_all);
            term.keys.sort_unstable();
            term.keys.dedup();
        }
    }
    Ok(terms)
}

/// Each selected entry among these, with up to `reach` before and after it in its thread. They are
/// from its own partition, so whoever sees one sees all.
fn windows(
    db: &dyn Db,
    selections: &[Selection],
    keys: &[i64],
    reach: usize,
) -> Done<Vec<Vec<Kept>>> {
    let each = selections.iter().map(|it| windows_in(db, it, keys, reach));
    Ok(each.collect::<Done<Vec<_>>>()?.into_iter().flatten().collect())
}

fn windows_in(
    db: &dyn Db,
    selection: &Selection,
    keys: &[i64],
    reach: usize,
) -> Done<Vec<Vec<Kept>>> {
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let sql = format!(
        "SELECT * FROM entries NOT INDEXED WHERE key IN (SELECT value FROM json_each(?8)) AND {}",
        selection.condition()
    );
    let mut middles = db.all(&sql, &selection.values(owned![keys.to_vec()]), kept)?;
    middles.sort_by_key(|it| it.key);
    let before = beside(db, selection, &middles, ("<", "DESC"), reach)?;
    let after = beside(db, selection, &middles, (">", "ASC"), reach)?;
    let window = |((before, middle), after): ((Vec<_>, _), _)| {
        before.into_iter().rev().chain([middle]).chain(after).collect()
    };
    Ok(before.into_iter().zip(middles).zip(after).map(window).collect())
}

/// For each of these entries, its neighbours on one side, the nearest first.
fn beside(
    db: &dyn Db,
    selection: &Selection,
    middles: &[Kept],
    (side, order): (&str, &str),
    reach: usize,
) -> Done<Vec<Vec<Kept>>> {
    let mut found = vec![Vec::new(); middles.len()];
    // In two steps, each a seek: an import gives all of its entries one time.
    for place in [
        format!("created_us = ?10 AND key {side} ?11 ORDER BY"),
        format!("created_us {side} ?10 ORDER BY created_us {order},"),
    ] {
        let sql = format!(
            "SELECT * FROM entries INDEXED BY entries_by_thread WHERE partition = ?8 AND thread = ?9 AND {} AND {place} key {order} LIMIT ?12",
            selection.condition()
        );
        let wanting = middles
            .iter()
            .zip(&mut found)
            .filter(|(it, found)| it.entry.thread.is_some() && found.len() < reach);
        let (each, wanting): (Vec<_>, Vec<_>) = wanting
            .map(|(Kept { key, partition, entry, .. }, found)| {
                (
                    selection.values(owned![
                        partition,
                        entry.thread,
                        entry.created_at,
                        key,
                        reach - found.len()
                    ]),
                    found,
                )
            })
            .unzip();
        for (found, more) in wanting.into_iter().zip(db.all_for_each(&sql, &each, kept)?) {
            found.extend(more);
        }
    }
    Ok(found)
}

/// The postings of each query.
fn scan(
    db: &dyn Db,
    partitions: &[Partition],
    queries: &[String],
    limit: usize,
) -> Done<Vec<TermPostings>> {
    let together = if partitions.len() > MAX_PARTITIONS_APART { partitions.len() } else { 1 };
    let keys: Vec<_> = partitions.iter().map(|it| it.key).collect();
    let mut lists =
        db.entries_with(queries, &keys.chunks(together).collect::<Vec<_>>(), limit)?.into_iter();
    let of_query = |_| {
        let mut found = TermPostings::default();
        for (group, keys) in partitions.chunks(together).zip(&mut lists) {
            let mut frequency = i64::try_from(keys.len()).unwrap_or(i64::MAX);
            if let [newest, .., oldest] = keys[..]
                && keys.len() == limit
            {
                // As dense among the rest as among those that were read.
                let entries: i64 = group.iter().map(|partition| partition.entries).sum();
                frequency = frequency
                    .max(frequency * entries / ((newest - oldest).abs() + 1).max(frequency));
                found.is_common = true;
            }
            found.frequency += frequency;
            found.keys.extend(keys);
        }
        found
    };
    Ok(queries.iter().map(of_query).collect())
}
