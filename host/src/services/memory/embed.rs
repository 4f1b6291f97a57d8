//! Keeping entries embedded, and comparing a query with them.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::endpoint::{Embedded, Endpoint};
use super::server::{SEARCH_PATIENCE, Server, Without};
use crate::base::error::Result;
use crate::storage::journal::Progress;
use crate::storage::store::{EmbeddingModel, Expiry, Nearest, Probe, Selection, Store};

const BATCH: usize = 32;
/// How many entries with no vector a search embeds before it goes ahead.
const CATCH_UP: usize = 256;
/// For how long an operator's command tries again after a fault that may pass.
const OPERATOR_PATIENCE: Duration = Duration::from_secs(15);
/// For how long a query is taken to be embedded by the model that last embedded the probe.
const PROBE_LASTS: Duration = Duration::from_mins(5);

pub struct Embedder {
    pub server: Server,
    probed: Mutex<Option<(Instant, Probe)>>,
}

/// A query's vector, and the entries that are like it.
pub struct Compared {
    pub model: EmbeddingModel,
    pub query: Vec<f32>,
    pub nearest: Nearest,
}

impl Embedder {
    pub fn new(server: Server) -> Self {
        Self { server, probed: Mutex::default() }
    }

    fn for_entries(&self) -> Endpoint<'_> {
        Endpoint { server: &self.server, prefix: &self.server.passage_prefix }
    }

    /// An error says why the search stays lexical.
    pub async fn compare(
        &self,
        store: &Store,
        selections: &[Selection],
        (query, wanted): (&str, usize),
        until: Option<Instant>,
    ) -> Result<Compared, String> {
        let comparing = async {
            let model = self.catch_up(store, selections).await?;
            let endpoint = Endpoint { server: &self.server, prefix: &self.server.query_prefix };
            let made =
                endpoint.embed(&[query], SEARCH_PATIENCE).await.map_err(Without::ServerFailed);
            let query = match made?.remove(0) {
                Embedded::Whole(it) | Embedded::Start(it) if it.len() == model.dimensions => it,
                Embedded::Refused(why) => return Err(Without::ThisSearch(why)),
                _ => {
                    *self.probed.lock() = None;
                    let why = "the embeddings endpoint gave the query a vector of another length";
                    return Err(Without::ThisSearch(why.to_owned()));
                }
            };
            let nearest = store.nearest(selections, model, query.clone(), wanted).await?;
            if nearest.needs_a_segment {
                store.build_segments_meanwhile(selections, model);
            }
            Ok(Compared { model, query, nearest })
        };
        self.server.help("search is lexical only", until, Box::pin(comparing)).await
    }

    /// Embeds some of the entries that have no vector. One from the wrong model would stay, so that takes a new probe.
    async fn catch_up(
        &self,
        store: &Store,
        selections: &[Selection],
    ) -> Result<EmbeddingModel, Without> {
        let probed = self.probed.lock().clone().filter(|(at, _)| at.elapsed() < PROBE_LASTS);
        if let Some((_, probe)) = probed
            && let (Some(model), _) = store.embedding_model(probe).await?
            && store.unembedded(selections, model, false).await?.is_empty()
        {
            return Ok(model);
        }
        let model = self.model(store, SEARCH_PATIENCE).await?;
        let missing = store.unembedded(selections, model, false).await?;
        let (now, left) = missing.split_at(missing.len().min(CATCH_UP));
        match self.fill(store, selections, model, now, SEARCH_PATIENCE).await {
            Ok(_) if left.is_empty() => {}
            Ok(_) => self.server.warn(&format!("{} entries have no embedding yet, and are found by their words alone. Run `bulkhead memory embed`", left.len())),
            Err(cause) => self.server.warn(&format!("some entries have no embedding yet: {cause}")),
        }
        Ok(model)
    }

    /// The model that the endpoint serves now. One odd reply does not make it another.
    async fn model(&self, store: &Store, patience: Duration) -> Result<EmbeddingModel, Without> {
        let probe = async || {
            *self.probed.lock() = None;
            let vector = self.for_entries().probe(patience).await.map_err(Without::ServerFailed)?;
            let probe = Probe { vector, prefix: self.server.passage_prefix.clone() };
            *self.probed.lock() = Some((Instant::now(), probe.clone()));
            Ok::<_, Without>((store.embedding_model(probe.clone()).await?, probe))
        };
        let first = match probe().await? {
            ((Some(known), _), _) => return Ok(known),
            ((None, false), first) => return Ok(store.add_embedding_model(first).await?),
            (_, first) => first,
        };
        match probe().await? {
            ((Some(known), _), _) => Ok(known),
            (_, second) if first.is_like(&second) => {
                self.server.warn("the embedding model has changed, so vectors are being made for the new one. `bulkhead memory embed` makes them all, and drops the old ones");
                Ok(store.add_embedding_model(second).await?)
            }
            _ => Err(Without::ThisSearch(
                "the embeddings endpoint gave one sentence two different vectors".to_owned(),
            )),
        }
    }

    /// Copies the vectors that another store has of the same passages.
    pub async fn borrow(
        &self,
        store: &Store,
        passages: &[Selection],
        lender: &Store,
    ) -> Result<()> {
        let model = self.model(store, OPERATOR_PATIENCE).await?;
        let Some((_, probe)) = self.probed.lock().clone() else { return Ok(()) };
        let (Some(theirs), _) = lender.embedding_model(probe).await? else { return Ok(()) };
        for keys in store.unembedded(passages, model, false).await?.chunks(CATCH_UP) {
            let lacking = store.entries_at(passages, keys.to_vec()).await?;
            let named = lacking.iter().map(|it| (it.entry.id.clone(), it.entry.text.clone()));
            let lent = lender.vectors_of_passages(theirs, named.collect()).await?;
            let found = lacking
                .into_iter()
                .zip(lent)
                .filter_map(|(it, vector)| Some((it.key, it.entry.text, vector?)));
            store.keep_vectors(model, found.collect()).await?;
        }
        Ok(())
    }

    /// Embeds all selected entries that have no vector, and returns how many. With `afresh`, it also tries
    /// those that were refused before, and then drops the vectors of other models.
    pub async fn embed_all(
        &self,
        store: &Store,
        selections: &[Selection],
        afresh: bool,
    ) -> Result<usize> {
        let model = self.model(store, OPERATOR_PATIENCE).await?;
        let missing = store.unembedded(selections, model, afresh).await?;
        let embedded = self.fill(store, selections, model, &missing, OPERATOR_PATIENCE).await?;
        for selection in selections.iter().filter(|_| afresh) {
            store.drop_other_vectors(&selection.tenant, model).await?;
        }
        store.build_segments(selections, model).await.map(|()| embedded)
    }

    /// Returns how many got a vector. One that is refused is marked so, and holds up no later search.
    async fn fill(
        &self,
        store: &Store,
        selections: &[Selection],
        model: EmbeddingModel,
        keys: &[i64],
        patience: Duration,
    ) -> Result<usize> {
        let any_age = selections
            .iter()
            .map(|it| Selection { expiry: Expiry::Either, ..it.clone() })
            .collect::<Vec<_>>();
        let (mut embedded, mut cut, mut refused) = (0, 0, Vec::new());
        for (number, batch) in keys.chunks(BATCH).enumerate() {
            (self.server.observer)(Progress::Counted {
                what: "embedding",
                done: number * BATCH,
                total: keys.len(),
            });
            let entries = store.entries_at(&any_age, batch.to_vec()).await?;
            let texts: Vec<&str> = entries.iter().map(|it| it.entry.text.as_str()).collect();
            let (made, mut vectors) =
                (self.for_entries().embed(&texts, patience).await?, Vec::new());
            for (kept, made) in entries.into_iter().zip(made) {
                cut += usize::from(matches!(made, Embedded::Start(_)));
                let vector = match made {
                    Embedded::Whole(vector) | Embedded::Start(vector)
                        if vector.len() == model.dimensions =>
                    {
                        vector
                    }
                    Embedded::Refused(why) => {
                        refused.push(format!("`{}`: {why}", kept.entry.id));
                        Vec::new()
                    }
                    // An odd reply. The entry is asked for again next time.
                    _ => continue,
                };
                embedded += usize::from(!vector.is_empty());
                vectors.push((kept.key, kept.entry.text, vector));
            }
            store.keep_vectors(model, vectors).await?;
        }
        if cut > 0 {
            self.server.warn(&format!(
                "the embeddings endpoint took only the start of some entries: {cut}"
            ));
        }
        if let Some(first) = refused.first() {
            self.server.warn(&format!("some entries got no embedding, and are found by their words alone: {}. The first is {first}", refused.len()));
        }
        Ok(embedded)
    }
}
