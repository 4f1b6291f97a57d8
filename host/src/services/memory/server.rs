//! The server of a model that helps a search. It is only a help, so its failure fails no search.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{HeaderMap, Method, StatusCode};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use url::Url;

use crate::base::error::{Error, Result};
use crate::base::files::MIB;
use crate::base::json;
use crate::base::manifest::{Manifest, SearchModelSection};
use crate::base::net::{self, Complaint, NetError, Network, Request, Retries};
use crate::base::secret::{Credentials, Scrubber};
use crate::storage::journal::{Observer, Progress};

const MAX_REPLY_BYTES: usize = 16 * MIB;
const MAX_QUOTED_BYTES: usize = 300;
/// For how long a search tries again after a fault that may pass.
pub const SEARCH_PATIENCE: Duration = Duration::from_millis(1200);
/// After the server itself has failed, searches don't wait for it again so soon.
const REST: Duration = Duration::from_secs(30);
const SET_BY_THE_HOST: [&str; 6] =
    ["model", "input", "encoding_format", "query", "documents", "top_n"];

/// What a host lends to the parts of its memory.
pub struct Surroundings<'a> {
    pub manifest: &'a Manifest,
    pub credentials: &'a Credentials,
    pub network: &'a Arc<Network>,
    pub scrubber: &'a Arc<Scrubber>,
    pub observer: &'a Observer,
}

pub struct Server {
    route: &'static str,
    url: Url,
    /// Those that each request has.
    fields: Map<String, Value>,
    /// An error if its key is not set.
    headers: Result<HeaderMap>,
    timeout: Duration,
    network: Arc<Network>,
    failed: Mutex<Option<(Instant, String)>>,
    pub scrubber: Arc<Scrubber>,
    pub observer: Observer,
    pub query_prefix: String,
    pub passage_prefix: String,
}

pub enum Failed {
    /// Other texts, or shorter ones, might do.
    Texts(String),
    /// A 500, which some servers give for a text that is too long or that they trip over.
    Either(String),
    ForNow(String, Option<Duration>),
    ForGood(String),
}

/// Why a search does without the model.
pub enum Without {
    /// It would be the same for any search.
    ServerFailed(Error),
    ThisSearch(String),
}

impl From<Error> for Without {
    fn from(error: Error) -> Self {
        Self::ThisSearch(error.to_string())
    }
}

impl From<Without> for Error {
    fn from(why: Without) -> Self {
        match why {
            Without::ServerFailed(error) => error,
            Without::ThisSearch(why) => Self::Host(why),
        }
    }
}

impl Server {
    pub fn new(
        route: &'static str,
        section: &SearchModelSection,
        host: &Surroundings,
    ) -> Result<Self> {
        let wrong = |cause: &str| host.manifest.error_at(section.base_url.span(), cause);
        let (origin, url) = net::api_url(section.base_url.get_ref(), route).map_err(wrong)?;
        if let Some(key) = SET_BY_THE_HOST.iter().find(|it| section.params.contains_key(**it)) {
            return Err(wrong(&format!(
                "the host sets `{key}` itself. Take it out of this table's `params`"
            )));
        }
        let name = ("model".to_owned(), section.name.clone().into());
        let needed_for = format!("the {route} at {origin}");
        Ok(Self {
            route,
            url,
            fields: [name].into_iter().chain(section.params.clone()).collect(),
            headers: net::api_headers(host.credentials, section.api_key_env.as_ref(), &needed_for),
            timeout: section.timeout_s.map_or(Duration::from_secs(30), |it| it.0),
            network: host.network.clone(),
            failed: Mutex::default(),
            scrubber: host.scrubber.clone(),
            observer: host.observer.clone(),
            query_prefix: section.query_prefix.clone(),
            passage_prefix: section.passage_prefix.clone(),
        })
    }

    pub fn check_key(&self) -> Result<()> {
        self.headers.as_ref().map(drop).map_err(Error::clone)
    }

    pub fn warn(&self, warning: &str) {
        (self.observer)(Progress::Warning(&self.scrubber.text(warning)));
    }

    /// What `asking` gives, or else why the search goes on without it. A warning then starts with `otherwise`.
    pub async fn help<T>(
        &self,
        otherwise: &str,
        until: Option<Instant>,
        asking: impl Future<Output = Result<T, Without>>,
    ) -> Result<T, String> {
        if let Some((_, why)) = self.failed.lock().as_ref().filter(|(at, _)| at.elapsed() < REST) {
            return Err(why.clone());
        }
        let late = |_| {
            Err(Without::ThisSearch(format!(
                "the {} endpoint took half of the time that the run had left",
                self.route
            )))
        };
        let given = match until {
            Some(until) => tokio::time::timeout_at(until.into(), asking).await.unwrap_or_else(late),
            None => asking.await,
        };
        given.map_err(|without| {
            let is_down = matches!(without, Without::ServerFailed(_));
            let why = self.scrubber.text(&Error::from(without).to_string()).into_owned();
            self.warn(&format!("{otherwise}: {why}"));
            if is_down {
                *self.failed.lock() = Some((Instant::now(), why.clone()));
            }
            why
        })
    }

    pub fn failed(&self, cause: &dyn Display) -> String {
        format!(
            "the {} endpoint {} failed: {cause}",
            self.route,
            self.url.origin().ascii_serialization()
        )
    }

    /// One try. `fields` is an object.
    pub async fn post<T: DeserializeOwned>(&self, fields: Value) -> Result<Result<T, Failed>> {
        let mut body = self.fields.clone();
        if let Value::Object(fields) = fields {
            body.extend(fields);
        }
        let (url, headers, body) = (self.url.clone(), self.headers.clone()?, json::to_bytes(&body));
        let request = Request { method: Method::POST, url, headers, body };
        let sending = self.network.send(request, &self.scrubber, net::up_to(MAX_REPLY_BYTES));
        let response = match tokio::time::timeout(self.timeout, sending).await {
            Ok(Ok(response)) => response,
            Ok(Err(cause @ (NetError::TooLarge | NetError::Compressed))) => {
                return Ok(Err(Failed::ForGood(self.failed(&cause))));
            }
            Ok(Err(cause)) => return Ok(Err(Failed::ForNow(self.failed(&cause), None))),
            Err(_) => return Ok(Err(Failed::ForGood(self.failed(&"it did not answer in time")))),
        };
        if let (true, Ok(reply)) =
            (response.status.is_success(), serde_json::from_slice(&response.body))
        {
            return Ok(Ok(reply));
        }
        let Complaint { status, message, may_pass, wait, .. } = Complaint::read(
            response.status,
            &response.headers,
            &String::from_utf8_lossy(&response.body),
        );
        // Not in the middle of a word, which may be one that would have been masked.
        let start = &message[..message.floor_char_boundary(MAX_QUOTED_BYTES)];
        let said = if start.len() < message.len() {
            start.trim_end_matches(|it: char| it.is_ascii_graphic()).trim_end()
        } else {
            start
        };
        let why =
            self.failed(&format_args!("{status}{}{said}", if said.is_empty() { "" } else { ": " }));
        Ok(Err(match status.as_u16() {
            // A filter of content answers 403 or 451.
            200 | 400 | 403 | 413 | 422 | 451 => Failed::Texts(why),
            // As llama.cpp says it.
            500 if message.contains("too large to process") => Failed::Texts(why),
            _ if status == StatusCode::INTERNAL_SERVER_ERROR && wait.is_none() => {
                Failed::Either(why)
            }
            _ if may_pass => Failed::ForNow(why, wait),
            _ => Failed::ForGood(why),
        }))
    }
}

/// Waits before the next try, or gives up. Unlike a model's call, a search has no time for a long wait.
pub async fn pause(retries: &mut Retries, why: &str, asked: Option<Duration>) -> Result<()> {
    let wait = retries.after_failure(asked).map_err(|end| Error::Host(format!("{why} ({end})")))?;
    tokio::time::sleep(wait).await;
    Ok(())
}
