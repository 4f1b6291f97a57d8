//! Ranking: BM25 over an entry's words and its neighbours', fused with embeddings where there are any.
#![allow(clippy::cast_precision_loss, reason = "counts here are far below 2^52")]

use std::collections::{BTreeMap, HashMap};

use crate::base::error::Result;
use crate::base::files;
use crate::storage::store::{Entry, Kept, Postings, Selection, Store, tokenizer};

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

/// The best first. `similarities` may be empty.
pub async fn rank(
    store: &Store,
    selection: &Selection,
    query: &str,
    similarities: Vec<(i64, f32)>,
    limit: usize,
) -> Result<Vec<Entry>> {
    let terms = tokenizer::of_query(query);
    let likeness = scaled(similarities);
    let wanted = CANDIDATES.max(limit.saturating_mul(2));
    let nearest = best(&likeness, wanted);
    let choose = move |postings: &Postings| {
        let mut rough = HashMap::<i64, f64>::new();
        for (term, rarity) in postings.terms.iter().zip(rarities(postings)) {
            for key in &term.keys {
                *rough.entry(*key).or_default() += rarity;
            }
        }
        let mut keys = [&best(&rough, wanted)[..], &nearest].concat();
        keys.sort_unstable();
        keys.dedup();
        keys
    };
    let (postings, windows) = store.search(selection, &terms, choose, LENT.len() - 1).await?;

    let bytes: usize = windows.iter().flatten().map(|it| it.entry.text.len()).sum();
    let scorer = Scorer { terms, rarities: rarities(&postings).collect(), postings, likeness };
    if bytes <= MAX_BYTES_SCORED_IN_PLACE {
        return Ok(scorer.best(windows, limit));
    }
    files::unblock(move || Ok(scorer.best(windows, limit))).await
}

fn rarities(postings: &Postings) -> impl Iterator<Item = f64> {
    postings.terms.iter().map(|term| {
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
fn scaled(similarities: Vec<(i64, f32)>) -> HashMap<i64, f64> {
    let cosines = || similarities.iter().map(|(_, cosine)| f64::from(*cosine));
    // As if one more entry had nothing in common with the query, so that a lone entry can stand out.
    let (mean, most) =
        (cosines().sum::<f64>() / (similarities.len() + 1) as f64, cosines().fold(0.0, f64::max));
    let scale = |(key, cosine): (i64, f32)| (key, (f64::from(cosine) - mean) / (most - mean));
    similarities.into_iter().map(scale).filter(|(_, likeness)| *likeness > 0.0).collect()
}

struct Scorer {
    terms: Vec<String>,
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
    fn best(&self, windows: Vec<Vec<Kept>>, limit: usize) -> Vec<Entry> {
        let mut candidates = BTreeMap::<i64, Candidate>::new();
        for window in windows {
            let keys: Vec<i64> = window.iter().map(|it| it.key).collect();
            for (place, Kept { key, entry, .. }) in window.into_iter().enumerate() {
                let candidate = candidates.entry(key).or_insert_with(|| Candidate {
                    counts: self.counts(&entry.text),
                    entry,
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
            .take(limit)
            .filter_map(|(key, _)| Some(candidates.remove(&key)?.entry))
            .collect()
    }

    fn counts(&self, text: &str) -> Vec<f64> {
        let words = tokenizer::of_text(text);
        let usual_length = self.postings.words.max(1) as f64 / self.postings.entries.max(1) as f64;
        let length = 1.0 - B + B * words.len() as f64 / usual_length;
        self.terms
            .iter()
            .map(|term| words.iter().filter(|word| *word == term).count() as f64 / length)
            .collect()
    }
}
