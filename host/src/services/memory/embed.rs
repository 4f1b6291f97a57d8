//! Keeping entries embedded, and comparing a query with them. Embeddings are a help, so a failure here
//! fails no search.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::endpoint::{Embedded, Endpoint};
use crate::base::error::{Error, Result};
use crate::base::manifest::{EmbeddingsSection, Manifest};
use crate::base::net::{self, Network};
use crate::base::secret::{Credentials, Scrubber};
use crate::storage::journal::{Observer, Progress};
use crate::storage::store::{EmbeddingModel, Expiry, Selection, Store};

const BATCH: usize = 32;
/// How many entries with no vector a search embeds before it goes ahead.
const CATCH_UP: usize = 256;
/// For how long a fault that may pass is tried again: in a search, and for an operator.
const SEARCH_PATIENCE: Duration = Duration::from_millis(1200);
const OPERATOR_PATIENCE: Duration = Duration::from_secs(15);
/// After the endpoint itself has failed, searches don't wait for it again so soon.
const REST: Duration = Duration::from_secs(30);

pub struct Embedder {
    endpoint: Endpoint,
    observer: Observer,
    failed: Mutex<Option<(Instant, String)>>,
}

/// Why a search does without embeddings.
enum Lexical {
    /// It would be the same for any search.
    EndpointFailed(Error),
    ThisSearch(String),
}

impl From<Error> for Lexical {
    fn from(error: Error) -> Self {
        Self::ThisSearch(error.to_string())
    }
}

impl From<Lexical> for Error {
    fn from(why: Lexical) -> Self {
        match why {
            Lexical::EndpointFailed(error) => error,
            Lexical::ThisSearch(why) => Self::Host(why),
        }
    }
}

impl Embedder {
    pub fn new(
        manifest: &Manifest,
        section: &EmbeddingsSection,
        credentials: &Credentials,
        network: Arc<Network>,
        scrubber: Arc<Scrubber>,
        observer: Observer,
    ) -> Result<Self> {
        let (origin, url) = net::api_url(section.base_url.get_ref(), "embeddings")
            .map_err(|cause| manifest.error_at(section.base_url.span(), cause))?;
        let headers = net::api_headers(
            credentials,
            section.api_key_env.as_ref(),
            &format!("the embeddings at {origin}"),
        );
        let timeout = section.timeout_s.map_or(Duration::from_secs(30), |it| it.0);
        let endpoint =
            Endpoint { url, name: section.name.clone(), headers, timeout, network, scrubber };
        Ok(Self { endpoint, observer, failed: Mutex::default() })
    }

    pub fn check_key(&self) -> Result<()> {
        self.endpoint.headers.as_ref().map(drop).map_err(Error::clone)
    }

    /// The query's cosine with each entry, or else why the search stays lexical.
    pub async fn similarities(
        &self,
        store: &Store,
        selection: &Selection,
        query: &str,
        until: Option<Instant>,
    ) -> Result<Vec<(i64, f32)>, String> {
        let failed = || self.failed.lock();
        if let Some((_, why)) = failed().as_ref().filter(|(at, _)| at.elapsed() < REST) {
            return Err(why.clone());
        }
        let comparing = self.compare(store, selection, query);
        let compared = match until {
            Some(until) => {
                tokio::time::timeout_at(until.into(), comparing).await.unwrap_or_else(|_| {
                    Err(Lexical::ThisSearch(
                        "the embeddings endpoint took half of the time that the run had left"
                            .to_owned(),
                    ))
                })
            }
            None => comparing.await,
        };
        compared.map_err(|lexical| {
            let is_down = matches!(lexical, Lexical::EndpointFailed(_));
            let why = self.endpoint.scrubber.text(&Error::from(lexical).to_string()).into_owned();
            self.warn(&format!("search is lexical only: {why}"));
            if is_down {
                *failed() = Some((Instant::now(), why.clone()));
            }
            why
        })
    }

    async fn compare(
        &self,
        store: &Store,
        selection: &Selection,
        query: &str,
    ) -> Result<Vec<(i64, f32)>, Lexical> {
        let model = self.model(store, SEARCH_PATIENCE).await?;
        let missing = store.unembedded(selection, model, false).await?;
        let (now, left) = missing.split_at(missing.len().min(CATCH_UP));
        match self.fill(store, selection, model, now, SEARCH_PATIENCE).await {
            Ok(_) if left.is_empty() => {}
            Ok(_) => self.warn(&format!("{} entries have no embedding yet, and are found by their words alone. Run `bulkhead memory embed`", left.len())),
            Err(cause) => self.warn(&format!("some entries have no embedding yet: {cause}")),
        }
        match self.endpoint.embed(&[query], SEARCH_PATIENCE).await?.remove(0) {
            Embedded::Whole(vector) | Embedded::Start(vector)
                if vector.len() == model.dimensions =>
            {
                Ok(store.similarities(selection, model, vector).await?)
            }
            Embedded::Refused(why) => Err(Lexical::ThisSearch(why)),
            _ => Err(Lexical::ThisSearch(
                "the embeddings endpoint gave the query a vector of another length".to_owned(),
            )),
        }
    }

    /// The model that the endpoint serves now. One odd reply does not make it another.
    async fn model(&self, store: &Store, patience: Duration) -> Result<EmbeddingModel, Lexical> {
        let probe = async || {
            let probe = self.endpoint.probe(patience).await.map_err(Lexical::EndpointFailed)?;
            Ok::<_, Lexical>((store.embedding_model(probe.clone()).await?, probe))
        };
        let first = match probe().await? {
            ((Some(known), _), _) => return Ok(known),
            ((None, false), first) => return Ok(store.add_embedding_model(first).await?),
            (_, first) => first,
        };
        match probe().await? {
            ((Some(known), _), _) => Ok(known),
            (_, second) if EmbeddingModel::are_one(&first, &second) => {
                self.warn("the embedding model has changed, so vectors are being made for the new one. `bulkhead memory embed` makes them all, and drops the old ones");
                Ok(store.add_embedding_model(second).await?)
            }
            _ => Err(Lexical::ThisSearch(
                "the embeddings endpoint gave one sentence two different vectors".to_owned(),
            )),
        }
    }

    /// Embeds all selected entries that have no vector, and returns how many. With `afresh`, it also tries
    /// those that were refused before, and then drops the vectors of other models.
    pub async fn embed_all(
        &self,
        store: &Store,
        selection: &Selection,
        afresh: bool,
    ) -> Result<usize> {
        let model = self.model(store, OPERATOR_PATIENCE).await?;
        let missing = store.unembedded(selection, model, afresh).await?;
        let embedded = self.fill(store, selection, model, &missing, OPERATOR_PATIENCE).await?;
        if afresh {
            store.drop_other_vectors(&selection.tenant, model).await?;
        }
        Ok(embedded)
    }

    /// Returns how many got a vector. One that is refused is marked so, and holds up no later search.
    async fn fill(
        &self,
        store: &Store,
        selection: &Selection,
        model: EmbeddingModel,
        keys: &[i64],
        patience: Duration,
    ) -> Result<usize> {
        let any_age = Selection { expiry: Expiry::Either, ..selection.clone() };
        let (mut embedded, mut cut, mut refused) = (0, 0, Vec::new());
        for (number, batch) in keys.chunks(BATCH).enumerate() {
            (self.observer)(Progress::Counted {
                what: "embedding",
                done: number * BATCH,
                total: keys.len(),
            });
            let entries = store.entries_at(&any_age, batch.to_vec()).await?;
            let texts: Vec<&str> = entries.iter().map(|it| it.entry.text.as_str()).collect();
            let (made, mut vectors) = (self.endpoint.embed(&texts, patience).await?, Vec::new());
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
            self.warn(&format!(
                "the embeddings endpoint took only the start of some entries: {cut}"
            ));
        }
        if let Some(first) = refused.first() {
            self.warn(&format!("some entries got no embedding, and are found by their words alone: {}. The first is {first}", refused.len()));
        }
        Ok(embedded)
    }

    pub fn warn(&self, warning: &str) {
        (self.observer)(Progress::Warning(&self.endpoint.scrubber.text(warning)));
    }
}
