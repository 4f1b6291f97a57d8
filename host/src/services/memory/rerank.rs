//! Asking a `/rerank` endpoint how well each of a few texts answers a query.

use std::time::Instant;

use serde::Deserialize;
use serde_json::json;

use super::server::{Failed, SEARCH_PATIENCE, Server, Without, pause};
use crate::base::error::Error;
use crate::base::net::Retries;

/// A query with one text then fits the 512 tokens that small models take, in most languages.
const MAX_TEXT_BYTES: usize = 1600;
const MAX_QUERY_BYTES: usize = MAX_TEXT_BYTES / 2;
const MAX_HALVINGS: u32 = 3;

pub struct Reranker {
    pub server: Server,
}

#[derive(Deserialize)]
struct Reply {
    /// Voyage calls it `data`.
    #[serde(alias = "data")]
    results: Vec<Scored>,
}

#[derive(Deserialize)]
struct Scored {
    index: usize,
    relevance_score: f64,
}

impl Reranker {
    /// A score for each text, on the model's own scale, or else why there is none.
    pub async fn scores(
        &self,
        query: &str,
        texts: &[&str],
        until: Option<Instant>,
    ) -> Result<Vec<f64>, String> {
        self.server.help("search is not reranked", until, Box::pin(self.ask(query, texts))).await
    }

    async fn ask(&self, query: &str, texts: &[&str]) -> Result<Vec<f64>, Without> {
        let Server { scrubber, query_prefix, passage_prefix, .. } = &self.server;
        let (mut retries, mut halvings) = (Retries::within(SEARCH_PATIENCE), 0);
        loop {
            let start = |prefix: &str, text: &str, bytes: usize| {
                let text = scrubber.text(text);
                [prefix, &text[..text.floor_char_boundary(bytes >> halvings)]].concat()
            };
            let documents = texts
                .iter()
                .map(|it| start(passage_prefix, it, MAX_TEXT_BYTES))
                .collect::<Vec<_>>();
            let asked = json!({ "query": start(query_prefix, query, MAX_QUERY_BYTES), "documents": documents });
            let waited = match self.server.post::<Reply>(asked).await? {
                Ok(reply) => return self.in_order(reply, texts.len()),
                // Servers word "too long" in many ways.
                Err(Failed::Texts(_)) if halvings < MAX_HALVINGS => {
                    halvings += 1;
                    continue;
                }
                // One user's query must not turn it off for the others.
                Err(Failed::Texts(why)) => return Err(Without::ThisSearch(why)),
                Err(Failed::Either(why)) => pause(&mut retries, &why, None).await,
                Err(Failed::ForNow(why, asked)) => pause(&mut retries, &why, asked).await,
                Err(Failed::ForGood(why)) => Err(Error::Host(why)),
            };
            waited.map_err(Without::ServerFailed)?;
        }
    }

    fn in_order(&self, Reply { mut results }: Reply, count: usize) -> Result<Vec<f64>, Without> {
        results.sort_by_key(|it| it.index);
        if !results.iter().map(|it| it.index).eq(0..count) {
            return Err(Without::ThisSearch(
                self.server.failed(&"its reply does not have a score for each text"),
            ));
        }
        Ok(results.iter().map(|it| it.relevance_score).collect())
    }
}
