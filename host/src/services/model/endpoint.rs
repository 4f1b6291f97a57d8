//! Asking a server, and asking again while its fault may pass.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use http::{HeaderMap, Method};
use serde_json::{Map, Value, json};
use toml::Spanned;
use url::Url;

use super::draft::Draft;
use super::headers::headers;
use super::protocol::{Ask, Protocol, Unusable};
use super::reasoning::Provider;
use super::refusal::{Failed, refusal};
use super::{Chat, MAX_REPLY_BYTES, protocol_of, stream};
use crate::base::error::{Error, Result};
use crate::base::json;
use crate::base::manifest::{EnvName, Manifest, ModelApi, ModelSection, Price};
use crate::base::net::{self, Complaint, NetError, Network, Origin, Request, Response, Retries};
use crate::base::secret::{Credentials, Redactor};
use crate::storage::journal::Journal;
use crate::storage::record::{Completion, ModelError, ModelOutcome, Reply, Usage};

/// The defaults of `retry_s`.
const PATIENCE: Duration = Duration::from_secs(15);
const PATIENCE_BEFORE_A_FALLBACK: Duration = Duration::from_secs(2);
const MAX_QUOTED_BYTES: usize = 400;
/// A reply that is broken off may be paid for, so it is not asked for as often as one that is refused.
const MAX_BROKEN_REPLIES: u32 = 3;
/// A retry ends this long before the run's time does, so that the run stops for the outage and can be resumed.
const DEADLINE_MARGIN: Duration = Duration::from_millis(100);
/// A server that is silent for less than this may only be thinking.
const FAIR_WAIT: Duration = Duration::from_secs(10);

/// What a call shows of its server.
pub struct Seen {
    /// The last wait that it asked for.
    pub last_asked: Option<Duration>,
    /// Whether the run had too little time left for it, which says nothing to other runs.
    pub was_rushed: bool,
}

pub struct Endpoint {
    pub provider: Provider,
    protocol: &'static dyn Protocol,
    params: Map<String, Value>,
    /// For a whole reply, and for a stream.
    urls: [Url; 2],
    origin: Origin,
    headers: HeaderMap,
    key_variable: Option<String>,
    timeout: Duration,
    patience: Option<Duration>,
    streams: bool,
    caches: bool,
    structures_output: bool,
    /// Whether it has turned out to hold every reply to an answer's schema, so that no tool could be called.
    has_one_grammar: AtomicBool,
    price: Option<Price>,
    network: Arc<Network>,
}

impl Endpoint {
    pub fn new(
        manifest: &Manifest,
        table: &Spanned<ModelSection>,
        credentials: &Credentials,
        network: Arc<Network>,
    ) -> Result<Self> {
        let section = table.get_ref();
        let api = section.api.unwrap_or_default();
        let (protocol, span) =
            (protocol_of(api), section.base_url.as_ref().map_or(table.span(), Spanned::span));
        let wrong = |cause: &str| manifest.error_at(span.clone(), cause);
        let base_url =
            section.url().ok_or_else(|| wrong("a fallback needs `base_url` or `api`"))?;
        let url = |model: &str, streams| {
            let (route, query) = protocol.route(model, streams);
            let (origin, mut url) = net::api_url(base_url, &route).map_err(wrong)?;
            url.query_pairs_mut().extend_pairs(query.and_then(|it| it.split_once('=')));
            url.set_query(url.clone().query().filter(|it| !it.is_empty()));
            Ok::<_, Error>((origin, url))
        };
        let origin = url("", false)?.0;
        let model = section
            .name
            .clone()
            .ok_or_else(|| wrong("[model] needs a `name` beside `base_url`"))?;
        if let Some(key) =
            protocol.terms().reserved.iter().find(|key| section.params.contains_key(**key))
        {
            return Err(wrong(&format!(
                "the host sets `{key}` itself. Take it out of this model's `params`"
            )));
        }
        let keys: Vec<_> = section.key_variables().map(EnvName::as_str).collect();
        let account =
            json::digest_of(&(url("", false)?.1.path(), keys, &section.headers))[..8].to_owned();
        let needed_for = format!("the model at {origin}");
        Ok(Self {
            protocol,
            params: section.params.clone(),
            urls: [url(&model, false)?.1, url(&model, true)?.1],
            headers: headers(protocol.terms(), section, credentials, &needed_for, wrong)?,
            provider: Provider {
                api,
                server: Some(origin.to_string()),
                account: Some(account),
                model,
            },
            origin,
            key_variable: section.key_variables().next().map(|it| it.as_str().to_owned()),
            timeout: section.timeout_s.0,
            patience: section.retry_s.map(|it| it.0),
            streams: section.stream,
            caches: section.cache,
            structures_output: section.structured_output,
            has_one_grammar: false.into(),
            price: section.price.or(manifest.price()),
            network,
        })
    }

    pub fn version(&self) -> Value {
        let mut version = json!({ "name": self.provider.model, "params": self.params });
        if self.provider.api != ModelApi::Chat {
            version["api"] = self.provider.api.as_str().into();
        }
        version
    }

    fn draft<'a>(
        &'a self,
        chat: &'a Chat,
        journal: &'a Journal,
        call: u32,
    ) -> Result<Draft<'a>, String> {
        let (model, params, caches) = (&self.provider.model, &self.params, self.caches);
        let streams = self.streams && journal.reporter.wants_text(call);
        let shuts_tools_out =
            !chat.tools.is_empty() && self.has_one_grammar.load(Ordering::Relaxed);
        let output = chat.output.as_deref().filter(|_| self.structures_output && !shuts_tools_out);
        let ask = Ask { model, params, chat, output: None, caches, streams };
        Draft::new(self.protocol, journal.redactor.scrubber(), ask, output)
    }

    /// Also says what that shows of the server. Unless it `is_last`, another model can be asked in its place.
    /// An error is the host's own, and nothing of the call is to be recorded.
    pub async fn complete(
        &self,
        chat: &Chat,
        journal: &Journal,
        call: u32,
        is_last: bool,
    ) -> Result<(Completion, Seen)> {
        let (mut attempts, mut usage, mut outlasts_the_run) = (0, Usage::default(), false);
        journal.reporter.waiting_for(&format!("waiting for the model {}", self.provider.model));
        let patience =
            self.patience.unwrap_or(if is_last { PATIENCE } else { PATIENCE_BEFORE_A_FALLBACK });
        let (mut retries, mut broken, mut last_asked) = (Retries::within(patience), 0, None);
        let (now, deadline) = (Instant::now(), journal.budget.deadline());
        let left = deadline.saturating_duration_since(now).saturating_sub(DEADLINE_MARGIN);
        let last_moment = now + if is_last { left } else { left / 2 };
        let mut draft = self.draft(chat, journal, call);
        let outcome = loop {
            let draft = match &mut draft {
                Ok(draft) => draft,
                Err(cause) => break ModelOutcome::Error(ModelError::Rejected(cause.clone())),
            };
            attempts += 1;
            let attempt = self.attempt(
                draft,
                if is_last { self.timeout } else { self.timeout.min(left / 2) },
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
            if tried.is_err() {
                journal.reporter.drop_text(call);
            }
            let (cause, asked) = match tried {
                Ok(reply) => break ModelOutcome::Reply(reply),
                Err(Failed::BadRequest { said, .. }) if draft.revise(&said) => continue,
                Err(Failed::BadRequest { error, .. } | Failed::ForGood(error)) => {
                    break ModelOutcome::Error(error);
                }
                Err(Failed::ForNow(cause, asked)) => (cause, asked),
                Err(Failed::BrokenOff(cause) | Failed::NoRoom(cause)) => (cause, None),
            };
            (broken, last_asked) = (broken + u32::from(is_broken), asked);
            let why = match retries.after_failure(asked) {
                Ok(wait) if broken == MAX_BROKEN_REPLIES || (!is_last && wait > patience) => {
                    retries.tried()
                }
                Ok(wait) if Instant::now() + wait >= last_moment => {
                    outlasts_the_run = asked.is_some_and(|asked| asked >= wait);
                    format!("{}, and the run's time is up before the next try", retries.tried())
                }
                Ok(wait) => {
                    journal.reporter.waiting_for(&format!(
                        "waiting for the model {}, after {attempts} failed",
                        self.provider.model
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
        let Provider { api, server, account, model } = self.provider.clone();
        let usage = self.price.map_or(usage, |price| usage.priced(price));
        let passed_over = Vec::new();
        let was_rushed =
            !is_last && left / 2 < self.timeout.min(FAIR_WAIT) && Instant::now() >= last_moment;
        Ok((
            Completion {
                model,
                server,
                account,
                api,
                passed_over,
                outcome,
                usage,
                attempts,
                outlasts_the_run,
            },
            Seen { last_asked, was_rushed },
        ))
    }

    async fn attempt(
        &self,
        draft: &Draft<'_>,
        timeout: Duration,
        redactor: &Redactor,
        mut sink: Option<impl Fn(&str) + Send + Sync>,
        usage: &mut Usage,
    ) -> Result<Reply, Failed> {
        let (body, chat) = (draft.body.to_string().into_bytes(), draft.ask.chat);
        // A file's base64 says nothing of its tokens.
        let sent = body.len().saturating_sub(chat.files.values().map(|it| it.base64().len()).sum());
        let response = self.send(&draft.ask, timeout, body, redactor, &mut sink).await?;
        let text = String::from_utf8_lossy(&response.body);
        let text = json::without_lone_halves(&text);
        let body = match json::parse_untrusted(&self.protocol.terms().with_exact_arguments(&text)) {
            Ok(body) if response.status.is_success() && body["error"].is_null() => body,
            Err(cause) if response.status.is_success() && text.starts_with('{') => {
                return Err(self.malformed(&cause));
            }
            other => {
                let mut complaint = Complaint::read(response.status, &response.headers, &text);
                complaint
                    .message
                    .truncate(redactor.excerpt(&complaint.message, MAX_QUOTED_BYTES).len());
                // A stream that fails half way has been paid for so far.
                let paid = other.as_ref().ok().and_then(|body| self.protocol.usage(body));
                paid.inspect(|it| usage.add(*it));
                if response.status.is_success() && other.is_err() && !complaint.may_pass {
                    let said =
                        if complaint.message.is_empty() { "empty" } else { &complaint.message };
                    return Err(self.malformed(&format!("it is not JSON, but {said}")));
                }
                return Err(match refusal(&self.origin, self.key_variable.as_deref(), complaint) {
                    Failed::ForNow(cause, None) if paid.is_some() => Failed::BrokenOff(cause),
                    other => other,
                });
            }
        };
        usage.add(self.protocol.usage(&body).unwrap_or(Usage::estimate(sent, text.len())));
        let ended = |reason: &str| {
            let reason = redactor.excerpt(reason, MAX_QUOTED_BYTES);
            format!(
                "the model at {} ended its reply with the finish reason `{reason}`, so it is not whole",
                self.origin
            )
        };
        let reply = self.protocol.reply(body, chat).map_err(|unusable| match unusable {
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
        ask: &Ask<'_>,
        timeout: Duration,
        body: Vec<u8>,
        redactor: &Redactor,
        sink: &mut Option<impl Fn(&str) + Send + Sync>,
    ) -> Result<Response, Failed> {
        let request = Request {
            method: Method::POST,
            url: self.urls[usize::from(ask.streams)].clone(),
            headers: self.headers.clone(),
            body,
        };
        let (deadline, silent) = ((Instant::now() + timeout).into(), |_| NetError::Silent(timeout));
        let sending = async {
            let arriving = tokio::time::timeout_at(deadline, self.network.open_apart(request))
                .await
                .map_err(silent)??;
            let is_typed = self.provider.api == ModelApi::Chat && ask.output.is_some();
            if is_typed && !ask.chat.tools.is_empty() && arriving.is_from("llama.cpp") {
                self.has_one_grammar.store(true, Ordering::Relaxed);
                let body = b"it takes no schema beside tools".to_vec();
                return Ok(Response {
                    status: http::StatusCode::BAD_REQUEST,
                    headers: HeaderMap::new(),
                    body,
                });
            }
            if let Some(sink) = sink.take_if(|_| arriving.is_event_stream()) {
                let scrubber = redactor.scrubber();
                return Box::pin(stream::read(self.protocol, arriving, timeout, scrubber, &sink))
                    .await;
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

    fn malformed(&self, cause: &str) -> Failed {
        Failed::ForGood(ModelError::Malformed(format!(
            "the reply from the model at {} is not {}: {cause}",
            self.origin,
            self.protocol.terms().reply
        )))
    }
}
