//! Asking a server, with a few retries.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::header::RETRY_AFTER;
use http::{HeaderMap, Method, StatusCode};
use serde_json::{Map, Value, json};
use toml::Spanned;
use url::Url;

use super::{Chat, Completion, ModelError, Outcome, Reply, stream, wire};
use crate::error::Result;
use crate::files::MIB;
use crate::json;
use crate::manifest::{Manifest, ModelSection};
use crate::net::{self, NetError, Network, Origin, Request, Response};
use crate::secret::{Credentials, Redactor};
use crate::trace::{Journal, Usage};

const MAX_ATTEMPTS: u32 = 4;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_RETRY_AFTER: Duration = Duration::from_mins(1);
pub const MAX_REPLY_BYTES: usize = 4 * MIB;
const MAX_QUOTED_BYTES: usize = 400;

pub struct Endpoint {
    pub name: String,
    pub params: Map<String, Value>,
    url: Url,
    origin: Origin,
    headers: HeaderMap,
    key_variable: Option<String>,
    timeout: Duration,
    streams: bool,
    network: Arc<Network>,
}

enum Failed {
    /// With the wait that the server asked for, if it did.
    ForNow(String, Option<Duration>),
    ForGood(ModelError),
}

impl Endpoint {
    pub fn new(
        manifest: &Manifest,
        section: &ModelSection,
        base_url: &Spanned<String>,
        credentials: &Credentials,
        network: Arc<Network>,
    ) -> Result<Self> {
        let wrong = |cause: &str| manifest.error_at(base_url.span(), cause);
        let (origin, url) = net::api_url(base_url.get_ref(), "chat/completions").map_err(wrong)?;

        let name = section
            .name
            .clone()
            .ok_or_else(|| wrong("[model] needs a `name` beside `base_url`"))?;
        if let Some(key) = wire::RESERVED.iter().find(|key| section.params.contains_key(**key)) {
            return Err(wrong(&format!(
                "the host sets `{key}` itself. Take it out of this model's `params`"
            )));
        }
        let headers = net::api_headers(
            credentials,
            section.api_key_env.as_ref(),
            &format!("the model at {origin}"),
        )?;
        let key_variable =
            section.api_key_env.as_ref().map(|variable| variable.as_str().to_owned());
        Ok(Self {
            name,
            params: section.params.clone(),
            url,
            origin,
            headers,
            key_variable,
            timeout: section.timeout_s.0,
            streams: section.stream,
            network,
        })
    }

    pub async fn complete(&self, chat: &Chat, journal: &Journal, call: u32) -> Completion {
        let (mut attempts, mut usage) = (0, Usage::default());
        journal.waiting_for(&format!("waiting for the model {}", self.name));
        let outcome = loop {
            attempts += 1;
            let (cause, asked_wait) = match self
                .attempt(chat, &journal.redactor, journal.text_sink(call), &mut usage)
                .await
            {
                Ok(reply) => break Outcome::Reply(reply),
                Err(Failed::ForGood(error)) => break Outcome::Error(error),
                Err(Failed::ForNow(cause, asked_wait)) => (cause, asked_wait),
            };
            // Jittered, so that runs that failed together do not come back together.
            let wait = asked_wait.unwrap_or_else(|| {
                (FIRST_BACKOFF * 2_u32.pow(attempts - 1)).mul_f64(rand::random_range(1.0..1.5))
            });
            let gave_up =
                |why: String| Outcome::Error(ModelError::Unavailable(format!("{cause} ({why})")));
            if attempts == MAX_ATTEMPTS {
                break gave_up(format!("tried {attempts} times"));
            }
            if wait > LONGEST_RETRY_AFTER {
                break gave_up(format!(
                    "it asks for a wait of {} s, which is too long to retry",
                    wait.as_secs()
                ));
            }
            journal.waiting_for(&format!(
                "waiting for the model {}, after {attempts} failed",
                self.name
            ));
            tokio::time::sleep(wait).await;
        };
        Completion { model: self.name.clone(), outcome, usage, attempts }
    }

    async fn attempt(
        &self,
        chat: &Chat,
        redactor: &Redactor,
        mut sink: Option<impl Fn(&str) + Send + Sync>,
        usage: &mut Usage,
    ) -> Result<Reply, Failed> {
        let mut body = wire::request(&self.name, &self.params, chat)
            .map_err(|cause| Failed::ForGood(ModelError::Rejected(cause)))?;
        redactor.scrubber().json(&mut body);
        if sink.is_some() && self.streams {
            body["stream"] = true.into();
            body["stream_options"] = json!({ "include_usage": true });
        }
        let body = body.to_string().into_bytes();
        let sent = body.len();
        let response = self.send(body, redactor, &mut sink).await?;

        let text = String::from_utf8_lossy(&response.body);
        let body = match json::parse_untrusted(&text) {
            Ok(body) if response.status.is_success() && body["error"].is_null() => body,
            Err(cause) if response.status.is_success() && text.starts_with('{') => {
                return Err(self.malformed(&cause));
            }
            other => {
                let body = other.ok();
                let said = body.as_ref().and_then(wire::error_message).unwrap_or(&text).trim();
                return Err(self.refusal(
                    &response,
                    body.as_ref(),
                    redactor.excerpt(said, MAX_QUOTED_BYTES),
                ));
            }
        };
        *usage = wire::usage(&body).unwrap_or(Usage::estimate(sent, text.len()));
        let reply = wire::reply(body, &chat.messages).map_err(|cause| self.malformed(&cause))?;
        sink.inspect(|sink| reply.tell(sink, redactor.scrubber()));
        Ok(reply)
    }

    /// Takes the sink if the reply came as a stream.
    async fn send(
        &self,
        body: Vec<u8>,
        redactor: &Redactor,
        sink: &mut Option<impl Fn(&str) + Send + Sync>,
    ) -> Result<Response, Failed> {
        let request = Request {
            method: Method::POST,
            url: self.url.clone(),
            headers: self.headers.clone(),
            body,
        };
        let sending = async {
            let arriving = self.network.open(request).await?;
            match sink.take_if(|_| arriving.is_event_stream()) {
                Some(sink) => stream::read(arriving, redactor.scrubber(), &sink).await,
                None => arriving.whole(redactor.scrubber(), net::up_to(MAX_REPLY_BYTES)).await,
            }
        };
        let origin = &self.origin;
        match tokio::time::timeout(self.timeout, sending).await {
            Ok(Ok(response)) => Ok(response),
            Ok(Err(cause @ (NetError::Connect(_) | NetError::Lost(_)))) => {
                Err(Failed::ForNow(format!("the model at {origin} is unreachable: {cause}"), None))
            }
            Ok(Err(cause)) => Err(self.malformed(&cause.to_string())),
            // Not retried: the server may still be working on it, and charging for it.
            Err(_) => Err(Failed::ForGood(ModelError::Unavailable(format!(
                "the model at {origin} did not answer within {} s. To wait longer, raise timeout_s under [model]",
                self.timeout.as_secs_f64()
            )))),
        }
    }

    fn refusal(&self, response: &Response, body: Option<&Value>, said: &str) -> Failed {
        // A gateway that has already sent 200 puts the real status in the body.
        let in_body = body.and_then(|body| {
            StatusCode::from_u16(body["error"]["code"].as_u64()?.try_into().ok()?).ok()
        });
        let status = in_body.filter(|_| response.status.is_success()).unwrap_or(response.status);
        let said = if said.starts_with('<') { "an HTML page" } else { said };
        let cause = format!(
            "the model at {} answered {status}{}{said}",
            self.origin,
            if said.is_empty() { "" } else { ": " }
        );
        let advice = match (status.as_u16(), &self.key_variable) {
            (408 | 429 | 500.., _) => return Failed::ForNow(cause, retry_after(&response.headers)),
            (200..300, _) if body.is_none() => {
                return self.malformed(&format!(
                    "it is not JSON, but {}",
                    if said.is_empty() { "empty" } else { said }
                ));
            }
            (401 | 403, Some(variable)) => format!(" (check the key in {variable})"),
            (401 | 403, None) => {
                " (name the key's variable in `api_key_env` under [model])".to_owned()
            }
            (300..=399 | 404 | 405, _) => " (check `base_url` and `name` under [model])".to_owned(),
            _ => String::new(),
        };
        Failed::ForGood(ModelError::Rejected(cause + &advice))
    }

    fn malformed(&self, cause: &str) -> Failed {
        Failed::ForGood(ModelError::Malformed(format!(
            "the reply from the model at {} is not a chat completion: {cause}",
            self.origin
        )))
    }
}

/// Seconds, or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    match value.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => Some(
            httpdate::parse_http_date(value)
                .ok()?
                .duration_since(SystemTime::now())
                .unwrap_or_default(),
        ),
    }
}
