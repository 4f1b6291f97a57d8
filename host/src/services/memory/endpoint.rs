//! Asking an OpenAI-compatible endpoint for embeddings.

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use super::server::{Failed, Server, pause};
use crate::base::error::{Error, Result};
use crate::base::net::Retries;

pub const PROBE: &str = "A fixed sentence, by which one embedding model is told from another.";
const MAX_TEXT_BYTES: usize = 8 << 10;
const MIN_TEXT_BYTES: usize = 64;
/// After so many 500s, the texts may be the cause.
const ERRORS_BEFORE_SUSPICION: u32 = 2;

pub struct Endpoint<'a> {
    pub server: &'a Server,
    /// What stands before each text.
    pub prefix: &'a str,
}

/// What came of one text.
pub enum Embedded {
    Whole(Vec<f32>),
    /// The endpoint took only the text's start.
    Start(Vec<f32>),
    Refused(String),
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

impl Endpoint<'_> {
    pub async fn probe(&self, patience: Duration) -> Result<Vec<f32>> {
        let mut retries = Retries::within(patience);
        loop {
            match self.request(&[PROBE]).await? {
                Ok(mut vectors) => return Ok(vectors.remove(0)),
                // It may have been one odd reply.
                Err(Failed::Texts(why)) if retries.failures == 0 => {
                    pause(&mut retries, &why, None).await?;
                }
                Err(Failed::Texts(why) | Failed::ForGood(why)) => return Err(Error::Host(why)),
                Err(Failed::Either(why)) => pause(&mut retries, &why, None).await?,
                Err(Failed::ForNow(why, asked)) => pause(&mut retries, &why, asked).await?,
            }
        }
    }

    /// Servers word "too long" in many ways. So a batch that is turned down is split, and a text that is
    /// turned down is halved, until it is too short to be the cause. An error is the endpoint's own.
    pub async fn embed(&self, texts: &[&str], patience: Duration) -> Result<Vec<Embedded>> {
        let texts: Vec<_> = texts.iter().map(|text| self.server.scrubber.text(text)).collect();
        let whole = texts.iter().map(|text| &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]);
        let (mut made, mut rest) = (Vec::new(), vec![whole.collect::<Vec<&str>>()]);
        let mut blames_texts = false;
        while let Some(batch) = rest.pop().filter(|batch| !batch.is_empty()) {
            match (self.with_retries(&batch, patience, &mut blames_texts).await?, &batch[..]) {
                (Ok(vectors), _) => made.extend(vectors.into_iter().map(Embedded::Whole)),
                (Err(why), [text]) => {
                    made.push(self.start_of(text, why, patience, &mut blames_texts).await?);
                }
                (Err(_), _) => {
                    let (first, second) = batch.split_at(batch.len() / 2);
                    rest.extend([second.to_vec(), first.to_vec()]);
                }
            }
        }
        Ok(made)
    }

    /// For a text that was turned down.
    async fn start_of(
        &self,
        whole: &str,
        mut why: String,
        patience: Duration,
        blames_texts: &mut bool,
    ) -> Result<Embedded> {
        let mut text = whole;
        while text.len() > MIN_TEXT_BYTES {
            text = &text[..text.floor_char_boundary(text.len() / 2)];
            match self.with_retries(&[text], patience, blames_texts).await? {
                Ok(mut start) => {
                    // The 500s may have been an outage that has just ended.
                    if *blames_texts && let Ok(mut vectors) = self.request(&[whole]).await? {
                        return Ok(Embedded::Whole(vectors.remove(0)));
                    }
                    return Ok(Embedded::Start(start.remove(0)));
                }
                Err(again) => why = again,
            }
        }
        // The text is to blame only if the endpoint takes another.
        self.probe(patience).await.map(|_| Embedded::Refused(why))
    }

    /// The inner error is a refusal of these texts. A 500 counts as one only once the endpoint has given
    /// it again just after it embedded the probe, which sets `blames_texts`.
    async fn with_retries(
        &self,
        texts: &[&str],
        patience: Duration,
        blames_texts: &mut bool,
    ) -> Result<Result<Vec<Vec<f32>>, String>> {
        let (mut retries, mut errors) = (Retries::within(patience), 0);
        loop {
            match self.request(texts).await? {
                Ok(vectors) => return Ok(Ok(vectors)),
                Err(Failed::Texts(why)) => return Ok(Err(why)),
                Err(Failed::ForGood(why)) => return Err(Error::Host(why)),
                Err(Failed::ForNow(why, asked)) => pause(&mut retries, &why, asked).await?,
                Err(Failed::Either(why)) => {
                    errors += 1;
                    *blames_texts |= errors > ERRORS_BEFORE_SUSPICION;
                    if *blames_texts {
                        return Ok(Err(why));
                    } else if errors == ERRORS_BEFORE_SUSPICION {
                        self.probe(patience).await?;
                    } else {
                        pause(&mut retries, &why, None).await?;
                    }
                }
            }
        }
    }

    async fn request(&self, texts: &[&str]) -> Result<Result<Vec<Vec<f32>>, Failed>> {
        let input: Vec<_> = texts.iter().map(|text| [self.prefix, text].concat()).collect();
        let reply = self.server.post::<Reply>(json!({ "input": input })).await?;
        Ok(reply.and_then(|Reply { mut data }| {
            data.sort_by_key(|it| it.index);
            let vectors: Vec<_> =
                data.into_iter().filter_map(|it| to_unit_length(it.embedding)).collect();
            let lacking = || {
                Failed::Texts(self.server.failed(&"its reply does not have a vector for each text"))
            };
            (vectors.len() == texts.len()).then_some(vectors).ok_or_else(lacking)
        }))
    }
}

fn to_unit_length(vector: Vec<f32>) -> Option<Vec<f32>> {
    let length = vector.iter().map(|it| it * it).sum::<f32>().sqrt();
    length.is_normal().then(|| vector.into_iter().map(|it| it / length).collect())
}
