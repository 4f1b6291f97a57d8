//! Ranking: BM25 over an entry's words and its neighbours', fused with embeddings and a reranker where there are any.
#![allow(clippy::cast_precision_loss, reason = "counts here are far below 2^52")]

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use super::Retrieval;
use super::embed::Compared;
use crate::base::error::Result;
use crate::base::files;
use crate::storage::store::{Entry, Kept, Nearest, Postings, Selection, Store, tokenizer};

const K1: f64 = 1.2;
const B: f64 = 0.5;
/// What a word is worth in the entry itself, in one beside it in its thread, and in one further.
const LENT: [f64; 3] = [1.0, 0.4, 0.2];
/// Against 1 for the best match by words.
const EMBEDDING_WEIGHT: f64 = 0.6;
/// How many entries are read in full, at the least.
const CANDIDATES: usize = 50;
/// Scoring this much takes about as long as handing it to another thread.
const MAX_BYTES_SCORED_IN_PLACE: usize = 4 << 10;

/// How many of the best the reranker reads.
const RERANKED: usize = 40;
/// The reranker's first is worth as much as the best match by words, and the one in this place half.
const HALF_WORTH_AT: f64 = 10.0;

#[derive(Default)]
pub struct Ranked {
    /// The best first, each with its score.
    pub entries: Vec<(Entry, f64)>,
    pub lacking: Lacking,
}

/// Why each had no part, though the project has it.
#[derive(Default)]
pub struct Lacking {
    pub embeddings: Option<String>,
    pub reranker: Option<String>,
}

/// It waits for the models only `until` then.
pub async fn rank(
    store: &Store,
    retrieval: &Retrieval,
    selections: &[Selection],
    (query, limit): (&str, usize),
    until: Option<Instant>,
) -> Result<Ranked> {
    let (mut lacking, mut compared) = (Lacking::default(), None);
    // Passages are long, so many have all of a query's words. They bring no neighbours to read.
    let least = if retrieval.has_folders() { 2 * CANDIDATES } else { CANDIDATES };
    let wanted = least.max(limit.saturating_mul(2));
    if let Some(embedder) = retrieval.embedder.as_ref().filter(|_| !query.trim().is_empty()) {
        match embedder.compare(store, selections, (query, wanted), until).await {
            Ok(it) => compared = Some(it),
            Err(why) => lacking.embeddings = Some(why),
        }
    }
    let mut entries = by_words_and_meaning(store, selections, query, compared, wanted).await?;
    if let Some(reranker) = retrieval.reranker.as_ref().filter(|_| entries.len() > 1) {
        let texts = entries.iter().take(RERANKED).map(|it| it.0.text.as_str()).collect::<Vec<_>>();
        match reranker.scores(query, &texts, until).await {
            Ok(scores) => fuse(&mut entries, &scores),
            Err(why) => lacking.reranker = Some(why),
        }
    }
    entries.truncate(limit);
    Ok(Ranked { entries, lacking })
}

/// It goes by the reranker's order and not its scores, since each model has a scale of its own.
fn fuse(entries: &mut [(Entry, f64)], scores: &[f64]) {
    for (entry, score) in entries.iter_mut().zip(scores) {
        let place = scores.iter().filter(|it| *it > score).count();
        entry.1 += HALF_WORTH_AT / (HALF_WORTH_AT + place as f64);
    }
    entries.sort_by(|a, b| b.1.total_cmp(&a.1));
}

async fn by_words_and_meaning(
    store: &Store,
    selections: &[Selection],
    query: &str,
    mut compared: Option<Compared>,
    wanted: usize,
) -> Result<Vec<(Entry, f64)>> {
    let likeness = |compared: &Option<Compared>| {
        compared.as_ref().map(|it| scaled(&it.nearest)).unwrap_or_default()
    };
    let nearest = best(&likeness(&compared), wanted);
    let choose = move |postings: &Postings| {
        let mut rough = HashMap::<i64, f64>::new();
        for ((_, term), rarity) in postings.terms.iter().zip(rarities(postings)) {
            for key in &term.keys {
                *rough.entry(*key).or_default() += rarity;
            }
        }
        let mut keys = [&best(&rough, wanted)[..], &nearest].concat();
        keys.sort_unstable();
        keys.dedup();
        keys
    };
    let (postings, windows) = store.search(selections, query, choose, LENT.len() - 1).await?;
    if let Some(Compared { model, query, nearest }) =
        compared.as_mut().filter(|it| it.nearest.cosines.len() < it.nearest.count)
    {
        let keys = windows.iter().flatten().map(|it| it.key).collect();
        nearest.cosines.extend(store.cosines(*model, keys, std::mem::take(query)).await?);
    }

    let bytes: usize = windows.iter().flatten().map(|it| it.entry.text.len()).sum();
    let scorer =
        Scorer { rarities: rarities(&postings).collect(), postings, likeness: likeness(&compared) };
    if bytes <= MAX_BYTES_SCORED_IN_PLACE {
        return Ok(scorer.best(windows));
    }
    files::unblock(move || Ok(scorer.best(windows))).await
}

fn rarities(postings: &Postings) -> impl Iterator<Item = f64> {
    postings.terms.iter().map(|(_, term)| {
        let without = (postings.entries - term.frequency).max(0);
        ((without as f64 + 0.5) / (term.frequency as f64 + 0.5)).ln_1p()
    })
}

/// The newest wins a tie.
fn best(scores: &HashMap<i64, f64>, count: usize) -> Vec<i64> {
    let mut scores: Vec<(&i64, &f64)> = scores.iter().collect();
    if scores.len() > count {
        scores.select_nth_unstable_by(count, |a, b| b.1.total_cmp(a.1).then(b.0.cmp(a.0)));
    }
    scores.into_iter().take(count).map(|(key, _)| *key).collect()
}

/// From 0 for the average entry to 1 for the nearest. Models differ too much for a fixed scale.
fn scaled(Nearest { cosines, count, sum, .. }: &Nearest) -> HashMap<i64, f64> {
    // As if one more entry had nothing in common with the query, so that a lone entry can stand out.
    let mean = sum / (count + 1) as f64;
    let most = cosines.iter().map(|(_, cosine)| f64::from(*cosine)).fold(0.0, f64::max);
    let scale = |&(key, cosine): &(i64, f32)| (key, (f64::from(cosine) - mean) / (most - mean));
    cosines.iter().map(scale).filter(|(_, likeness)| *likeness > 0.0).collect()
}

struct Scorer {
    rarities: Vec<f64>,
    postings: Postings,
    likeness: HashMap<i64, f64>,
}

struct Candidate {
    entry: Entry,
    /// How often it has each term of the query, weighed against its length.
    counts: Vec<f64>,
    /// Its own key and its neighbours', with what each lends.
    lenders: BTreeMap<i64, f64>,
}

impl Scorer {
    fn best(&self, windows: Vec<Vec<Kept>>) -> Vec<(Entry, f64)> {
        let mut candidates = BTreeMap::<i64, Candidate>::new();
        for window in windows {
            let keys: Vec<i64> = window.iter().map(|it| it.key).collect();
            for (place, kept) in window.into_iter().enumerate() {
                let candidate = candidates.entry(kept.key).or_insert_with(|| Candidate {
                    counts: self.counts(&kept),
                    entry: kept.entry,
                    lenders: BTreeMap::new(),
                });
                candidate.lenders.extend(
                    keys.iter()
                        .enumerate()
                        .filter_map(|(other, key)| Some((*key, *LENT.get(other.abs_diff(place))?))),
                );
            }
        }

        let lent = |candidate: &Candidate, of: &dyn Fn(i64) -> f64| {
            candidate.lenders.iter().map(|(key, share)| share * of(*key)).sum::<f64>()
        };
        let score = |(key, candidate): (&i64, &Candidate)| {
            let by_term = self.rarities.iter().enumerate().map(|(term, rarity)| {
                let count = lent(candidate, &|key| candidates[&key].counts[term]);
                rarity * count / (count + K1)
            });
            (
                *key,
                by_term.sum::<f64>(),
                lent(candidate, &|key| self.likeness.get(&key).copied().unwrap_or(0.0)),
            )
        };
        let scores: Vec<(i64, f64, f64)> = candidates.iter().map(score).collect();
        let (by_words, by_meaning) = scores
            .iter()
            .fold((f64::EPSILON, f64::EPSILON), |most, it| (most.0.max(it.1), most.1.max(it.2)));
        let fuse = |(key, words, meaning): (i64, f64, f64)| {
            (key, words / by_words + EMBEDDING_WEIGHT * meaning / by_meaning)
        };
        let mut fused: Vec<(i64, f64)> =
            scores.into_iter().map(fuse).filter(|(_, score)| *score > 0.0).collect();
        fused.sort_by(|a, b| b.1.total_cmp(&a.1).then(b.0.cmp(&a.0)));
        fused
            .into_iter()
            .filter_map(|(key, score)| Some((candidates.remove(&key)?.entry, score)))
            .collect()
    }

    fn counts(&self, kept: &Kept) -> Vec<f64> {
        let language = self.postings.language_of(kept);
        let words = tokenizer::of_text(&kept.entry.text, language);
        let usual_length = self.postings.words.max(1) as f64 / self.postings.entries.max(1) as f64;
        let length = 1.0 - B + B * words.len() as f64 / usual_length;
        self.postings
            .terms
            .iter()
            .map(|(term, _)| {
                words.iter().filter(|word| term.language == language && **word == term.stem).count()
                    as f64
                    / length
            })
            .collect()
    }
}
