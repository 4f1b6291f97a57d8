//! Asking a server, and asking again while its fault may pass.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{HeaderMap, Method, StatusCode};
use serde_json::{Map, Value, json};
use toml::Spanned;
use url::Url;

use super::wire::{self, Unusable};
use super::{Chat, MAX_REPLY_BYTES, stream};
use crate::base::error::{Error, Result};
use crate::base::json;
use crate::base::manifest::{Manifest, ModelSection};
use crate::base::net::{self, Complaint, NetError, Network, Origin, Request, Response, Retries};
use crate::base::secret::{Credentials, Redactor};
use crate::storage::journal::Journal;
use crate::storage::record::{Completion, ModelError, ModelOutcome, Reply, Usage};

const MAX_QUOTED_BYTES: usize = 400;
/// How many fields of one request may be changed because the server named them.
const MAX_MENDS: u32 = 3;
/// A reply that is broken off may be paid for, so it is not asked for as often as one that is refused.
const MAX_BROKEN_REPLIES: u32 = 3;
/// A retry ends this long before the run's time does, so that the run stops for the outage and can be resumed.
const DEADLINE_MARGIN: Duration = Duration::from_millis(100);
/// The WIT promises these words to guests.
const TOO_LONG: &str = "the chat is too long";
/// How servers say so, in a code or a message.
const WORDS_FOR_TOO_LONG: &[&str] = &[
    "context_length",
    "context length",
    "context limit",
    "`inputs` tokens",
    "input length",
    "context_size",
    "context size",
    "context_window",
    "context window",
    "prompt is too long",
    "input is too long",
    "prompt too long",
    "input token count",
    "maximum prompt length",
    "maximum model length",
    "too many tokens",
    "token limit",
    "reduce the length",
    "request_too_large",
    "string_above_max_length",
];

pub struct Endpoint {
    pub name: String,
    pub params: Map<String, Value>,
    url: Url,
    origin: Origin,
    headers: HeaderMap,
    key_variable: Option<String>,
    timeout: Duration,
    patience: Duration,
    streams: bool,
    network: Arc<Network>,
}

enum Failed {
    /// With the wait that the server asked for, if it did.
    ForNow(String, Option<Duration>),
    BrokenOff(String),
    /// The host's own lack of files, which may pass too.
    NoRoom(String),
    /// The server may take the request once a field that it names is changed.
    BadRequest {
        said: String,
        error: ModelError,
    },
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
            patience: section.retry_s.0,
            streams: section.stream,
            network,
        })
    }

    /// An error is the host's own, and nothing of the call is to be recorded.
    pub async fn complete(&self, chat: &Chat, journal: &Journal, call: u32) -> Result<Completion> {
        let (mut attempts, mut usage, mut outlasts_the_run) = (0, Usage::default(), false);
        journal.reporter.waiting_for(&format!("waiting for the model {}", self.name));
        let (mut retries, mut mends, mut broken) = (Retries::within(self.patience), 0, 0);
        let last_moment =
            journal.budget.deadline().checked_sub(DEADLINE_MARGIN).unwrap_or_else(Instant::now);
        let mut body = wire::request(&self.name, &self.params, chat);
        if let Ok(body) = &mut body {
            journal.redactor.scrubber().json(body);
        }
        let outcome = loop {
            let body = match &mut body {
                Ok(body) => body,
                Err(cause) => break ModelOutcome::Error(ModelError::Rejected(cause.clone())),
            };
            attempts += 1;
            let attempt = self.attempt(
                body,
                chat,
                &journal.redactor,
                journal.reporter.text_sink(call),
                &mut usage,
            );
            let tried = if retries.failures == 0 {
                attempt.await
            } else {
                let silent = |_| {
                    Err(Failed::ForNow(
                        format!("the model at {} failed, and then did not answer", self.origin),
                        None,
                    ))
                };
                tokio::time::timeout_at(last_moment.into(), attempt).await.unwrap_or_else(silent)
            };
            let (is_hosts_fault, is_broken) = (
                matches!(tried, Err(Failed::NoRoom(_))),
                matches!(tried, Err(Failed::BrokenOff(_))),
            );
            let (cause, asked) = match tried {
                Ok(reply) => break ModelOutcome::Reply(reply),
                Err(Failed::BadRequest { said, .. })
                    if mends < MAX_MENDS && wire::mend(body, &said) =>
                {
                    mends += 1;
                    continue;
                }
                Err(Failed::BadRequest { error, .. } | Failed::ForGood(error)) => {
                    break ModelOutcome::Error(error);
                }
                Err(Failed::ForNow(cause, asked)) => (cause, asked),
                Err(Failed::BrokenOff(cause) | Failed::NoRoom(cause)) => (cause, None),
            };
            broken += u32::from(is_broken);
            let why = match retries.after_failure(asked) {
                Ok(_) if broken == MAX_BROKEN_REPLIES => retries.tried(),
                Ok(wait) if Instant::now() + wait >= last_moment => {
                    outlasts_the_run = asked.is_some_and(|asked| asked >= wait);
                    format!("{}, and the run's time is up before the next try", retries.tried())
                }
                Ok(wait) => {
                    journal.reporter.waiting_for(&format!(
                        "waiting for the model {}, after {attempts} failed",
                        self.name
                    ));
                    tokio::time::sleep(wait).await;
                    continue;
                }
                Err(why) => why,
            };
            if is_hosts_fault {
                return Err(Error::Host(cause));
            }
            break ModelOutcome::Error(ModelError::Unavailable(format!("{cause} ({why})")));
        };
        let server = Some(self.origin.to_string());
        Ok(Completion {
            model: self.name.clone(),
            server,
            outcome,
            usage,
            attempts,
            outlasts_the_run,
        })
    }

    async fn attempt(
        &self,
        body: &mut Value,
        chat: &Chat,
        redactor: &Redactor,
        mut sink: Option<impl Fn(&str) + Send + Sync>,
        usage: &mut Usage,
    ) -> Result<Reply, Failed> {
        if sink.is_some() && self.streams {
            body["stream"] = true.into();
            body["stream_options"] = json!({ "include_usage": true });
        }
        let body = body.to_string().into_bytes();
        let sent = body.len();
        let response = self.send(body, redactor, &mut sink).await?;
        let text = String::from_utf8_lossy(&response.body);
        let text = json::without_lone_halves(&text);
        let body = match json::parse_untrusted(&wire::with_exact_arguments(&text)) {
            Ok(body) if response.status.is_success() && body["error"].is_null() => body,
            Err(cause) if response.status.is_success() && text.starts_with('{') => {
                return Err(self.malformed(&cause));
            }
            other => {
                let mut complaint = Complaint::read(response.status, &response.headers, &text);
                complaint
                    .message
                    .truncate(redactor.excerpt(&complaint.message, MAX_QUOTED_BYTES).len());
                return Err(self.refusal(complaint, other.is_ok()));
            }
        };
        usage.add(wire::usage(&body).unwrap_or(Usage::estimate(sent, text.len())));
        let ended = |reason: &str| {
            let reason = redactor.excerpt(reason, MAX_QUOTED_BYTES);
            format!(
                "the model at {} ended its reply with the finish reason `{reason}`, so it is not whole",
                self.origin
            )
        };
        let reply = wire::reply(body, &chat.messages).map_err(|unusable| match unusable {
            Unusable::Malformed(cause) => self.malformed(&cause),
            Unusable::BrokenOff(reason) => Failed::BrokenOff(ended(&reason)),
            Unusable::Unfinished(reason) => Failed::ForGood(ModelError::Malformed(ended(&reason))),
        })?;
        sink.inspect(|sink| reply.tell(sink, redactor.scrubber()));
        Ok(reply)
    }

    /// Takes the sink if the reply came as a stream. The timeout then bounds each silence, and not the whole.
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
        let (deadline, silent) =
            ((Instant::now() + self.timeout).into(), |_| NetError::Silent(self.timeout));
        let sending = async {
            let arriving = tokio::time::timeout_at(deadline, self.network.open(request))
                .await
                .map_err(silent)??;
            if let Some(sink) = sink.take_if(|_| arriving.is_event_stream()) {
                return stream::read(arriving, self.timeout, redactor.scrubber(), &sink).await;
            }
            let reading = arriving.whole(redactor.scrubber(), net::up_to(MAX_REPLY_BYTES));
            tokio::time::timeout_at(deadline, reading).await.map_err(silent)?
        };
        let origin = &self.origin;
        sending.await.map_err(|cause| match cause {
            NetError::Connect(_) | NetError::Lost(_) => Failed::ForNow(format!("the model at {origin} is unreachable: {cause}"), None),
            NetError::NoRoom(_) => Failed::NoRoom(cause.to_string()),
            // Not retried: the server may still be working on it, and charging for it.
            NetError::Silent(time) => Failed::ForGood(ModelError::Unavailable(format!(
                "the model at {origin} did not answer within {} s. To wait longer, raise timeout_s under [model]",
                time.as_secs_f64()
            ))),
            NetError::TooLarge | NetError::Compressed => self.malformed(&cause.to_string()),
        })
    }

    fn refusal(
        &self,
        Complaint { status, message: said, codes, may_pass, wait }: Complaint,
        is_json: bool,
    ) -> Failed {
        let cause = format!(
            "the model at {} answered {status}{}{said}",
            self.origin,
            if said.is_empty() { "" } else { ": " }
        );
        let words = format!("{codes} {said}").to_lowercase();
        let is_too_long = status == StatusCode::PAYLOAD_TOO_LARGE
            || WORDS_FOR_TOO_LONG.iter().any(|it| words.contains(it));
        let advice = match (status.as_u16(), &self.key_variable) {
            (code, _) if is_too_long && code != 429 => {
                return Failed::ForGood(ModelError::Rejected(format!("{TOO_LONG}: {cause}")));
            }
            _ if may_pass => return Failed::ForNow(cause, wait),
            (408 | 429 | 500 | 502.., _) => return Failed::ForGood(ModelError::Unavailable(cause)),
            (200..300, _) if !is_json => {
                return self.malformed(&format!(
                    "it is not JSON, but {}",
                    if said.is_empty() { "empty" } else { &said }
                ));
            }
            (400 | 422, _) => {
                return Failed::BadRequest { said, error: ModelError::Rejected(cause) };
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
