//! Embeddings from an OpenAI-compatible endpoint. They are a help, so a failure here fails no search.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use http::{HeaderMap, Method};
use serde::Deserialize;
use serde_json::json;
use url::Url;

use crate::error::{Error, Result};
use crate::files::MIB;
use crate::manifest::{EmbeddingsSection, Manifest};
use crate::net::{self, Network, Request};
use crate::progress::{Observer, Progress};
use crate::secret::{Credentials, Scrubber};
use crate::store::{Expiry, Selection, Store};

const PROBE: &str = "A fixed sentence, by which one embedding model is told from another.";
const BATCH: usize = 32;
/// How many entries with no vector a search embeds before it goes ahead.
const CATCH_UP: usize = 256;
const MAX_TEXT_BYTES: usize = 8 << 10;
const MIN_TEXT_BYTES: usize = 64;
const MAX_REPLY_BYTES: usize = 16 * MIB;
/// After a failure, searches don't wait for the endpoint again so soon.
const REST: Duration = Duration::from_secs(30);

pub struct Embedder {
    url: Url,
    name: String,
    /// An error if its key is not set.
    pub headers: Result<HeaderMap>,
    timeout: Duration,
    network: Arc<Network>,
    scrubber: Arc<Scrubber>,
    observer: Observer,
    failed: Mutex<Option<(Instant, String)>>,
}

#[derive(Deserialize)]
struct Reply {
    data: Vec<Embedding>,
}

#[derive(Deserialize)]
struct Embedding {
    #[serde(default)]
    index: usize,
    embedding: Vec<f32>,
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
        Ok(Self {
            url,
            name: section.name.clone(),
            headers,
            timeout,
            network,
            scrubber,
            observer,
            failed: Mutex::default(),
        })
    }

    /// The query's cosine with each entry, or else why the search stays lexical.
    pub async fn similarities(
        &self,
        store: &Store,
        selection: &Selection,
        query: &str,
    ) -> Result<Vec<(i64, f32)>, String> {
        let failed = || self.failed.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, why)) = failed().as_ref().filter(|(at, _)| at.elapsed() < REST) {
            return Err(why.clone());
        }
        let compare = async {
            let left = self.fill(store, selection, CATCH_UP).await?.1;
            if left > 0 {
                self.warn(&format!("{left} entries have no embedding yet, and are found by their words alone. Run `bulkhead memory embed`"));
            }
            store.similarities(selection, self.embed(&[query]).await?.remove(0)).await
        };
        compare.await.map_err(|cause| {
            let why = self.scrubber.text(&cause.to_string()).into_owned();
            self.warn(&format!("search is lexical only: {why}"));
            *failed() = Some((Instant::now(), why.clone()));
            why
        })
    }

    /// Embeds up to `most` entries that have no vector. Returns how many, and how many are left.
    pub async fn fill(
        &self,
        store: &Store,
        selection: &Selection,
        most: usize,
    ) -> Result<(usize, usize)> {
        let probe = self.request(&[PROBE]).await?.map_err(Error::Host)?.remove(0);
        if store.use_embedding_model(&probe).await? {
            self.warn("the embedding model has changed, so the stored vectors were dropped and are being made again");
        }
        let (missing, any_age) = (
            store.unembedded(selection).await?,
            Selection { expiry: Expiry::Either, ..selection.clone() },
        );
        let total = missing.len().min(most);
        for (number, keys) in missing[..total].chunks(BATCH).enumerate() {
            (self.observer)(Progress::Counted { what: "embedding", done: number * BATCH, total });
            let entries: Vec<_> = store.entries_at(&any_age, keys.to_vec()).await?;
            let vectors = self
                .embed(&entries.iter().map(|it| it.entry.text.as_str()).collect::<Vec<_>>())
                .await?;
            store
                .keep_vectors(
                    entries
                        .into_iter()
                        .zip(vectors)
                        .map(|(it, vector)| (it.key, it.entry.text, vector))
                        .collect(),
                )
                .await?;
        }
        Ok((total, missing.len() - total))
    }

    /// Servers word "too long" in many ways, and some answer 500. So a batch that is turned down is
    /// split, and a text that is turned down is halved, until one is too short to be the cause.
    async fn embed(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        let texts: Vec<_> = texts.iter().map(|text| self.scrubber.text(text)).collect();
        let cut = |text: &'_ str, bytes: usize| text.floor_char_boundary(bytes);
        let (mut vectors, mut rest) = (
            Vec::new(),
            vec![
                texts.iter().map(|text| &text[..cut(text, MAX_TEXT_BYTES)]).collect::<Vec<&str>>(),
            ],
        );
        while let Some(batch) = rest.pop().filter(|batch| !batch.is_empty()) {
            match (self.request(&batch).await?, &batch[..]) {
                (Ok(made), _) => vectors.extend(made),
                (Err(why), [text]) if text.len() <= MIN_TEXT_BYTES => return Err(Error::Host(why)),
                (Err(_), [text]) => rest.push(vec![&text[..cut(text, text.len() / 2)]]),
                (Err(_), _) => rest
                    .extend([batch[batch.len() / 2..].to_vec(), batch[..batch.len() / 2].to_vec()]),
            }
        }
        Ok(vectors)
    }

    /// The inner error is a refusal that a shorter input might mend.
    async fn request(&self, texts: &[&str]) -> Result<Result<Vec<Vec<f32>>, String>> {
        let failed = |cause: &dyn std::fmt::Display| {
            format!(
                "the embeddings endpoint {} failed: {cause}",
                self.url.origin().ascii_serialization()
            )
        };
        let body = json!({ "model": self.name, "input": texts }).to_string().into_bytes();
        let request = Request {
            method: Method::POST,
            url: self.url.clone(),
            headers: self.headers.clone()?,
            body,
        };
        let sending = self.network.send(request, &self.scrubber, net::up_to(MAX_REPLY_BYTES));
        let response = tokio::time::timeout(self.timeout, sending)
            .await
            .map_err(|_| Error::Host(failed(&"it did not answer in time")))?;
        let response = response.map_err(|cause| Error::Host(failed(&cause)))?;
        match response.status.as_u16() {
            200 => {}
            400 | 413 | 422 | 500 => return Ok(Err(failed(&response.status))),
            _ => return Err(Error::Host(failed(&response.status))),
        }

        let mut data = serde_json::from_slice::<Reply>(&response.body)
            .map(|reply| reply.data)
            .unwrap_or_default();
        data.sort_by_key(|it| it.index);
        let vectors: Vec<Vec<f32>> =
            data.into_iter().filter_map(|it| to_unit_length(it.embedding)).collect();
        if vectors.len() != texts.len() {
            return Err(Error::Host(failed(&"its reply does not have a vector for each text")));
        }
        Ok(Ok(vectors))
    }

    pub fn warn(&self, warning: &str) {
        (self.observer)(Progress::Warning(warning));
    }
}

fn to_unit_length(vector: Vec<f32>) -> Option<Vec<f32>> {
    let length = vector.iter().map(|it| it * it).sum::<f32>().sqrt();
    length.is_normal().then(|| vector.into_iter().map(|it| it / length).collect())
}
