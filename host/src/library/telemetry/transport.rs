//! The exporter's requests, sent through the host's own network code.

use std::fmt;
use std::sync::{Arc, Once};
use std::time::Duration;

use opentelemetry_http::{Bytes, HttpClient, HttpError};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use prost::Message;
use tokio::runtime::Handle;

use crate::base::net::{self, Network, Request};
use crate::base::secret::Scrubber;
use crate::storage::journal::{Observer, Progress};

const DEFAULT_TIMEOUT_MS: u64 = 10_000;
const MAX_QUOTED_CHARS: usize = 400;
const MAX_REPLY_BYTES: usize = 1 << 20;

pub struct Transport {
    network: Arc<Network>,
    observer: Observer,
    scrubber: Arc<Scrubber>,
    /// The exporter has a thread of its own, with no reactor.
    runtime: Handle,
    timeout: Duration,
    warned: Once,
}

impl Transport {
    pub fn new(network: Arc<Network>, observer: Observer, scrubber: Arc<Scrubber>) -> Self {
        let millis = super::otlp_variable("TIMEOUT")
            .and_then(|it| it.parse().ok())
            .unwrap_or(DEFAULT_TIMEOUT_MS);
        Self {
            network,
            observer,
            scrubber,
            runtime: Handle::current(),
            // The standard has 0 mean no limit.
            timeout: if millis == 0 { Duration::MAX } else { Duration::from_millis(millis) },
            warned: Once::new(),
        }
    }

    /// A collector's words, which may quote a key: the project's, or its own from a header.
    fn quoted(&self, said: &str, headers: &http::HeaderMap) -> String {
        let keys = headers.iter().filter(|(name, _)| *name != http::header::CONTENT_TYPE);
        let keys = keys.filter_map(|(_, value)| value.to_str().ok()?.split_whitespace().last());
        let said = keys
            .fold(self.scrubber.text(said).into_owned(), |said, key| said.replace(key, "[header]"));
        said.chars().take(MAX_QUOTED_CHARS).collect()
    }

    async fn send(
        &self,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Bytes>, HttpError> {
        let (head, body) = request.into_parts();
        let request = Request {
            method: head.method,
            url: head.uri.to_string().parse()?,
            headers: head.headers,
            body: body.into(),
        };
        let (network, timeout) = (self.network.clone(), self.timeout);
        let sending = async move {
            tokio::time::timeout(
                timeout,
                network.send(request, &Scrubber::default(), net::up_to(MAX_REPLY_BYTES)),
            )
            .await
        };
        let answer = self.runtime.spawn(sending).await???;
        let mut response = http::Response::new(answer.body.into());
        (*response.status_mut(), *response.headers_mut()) = (answer.status, answer.headers);
        Ok(response)
    }
}

#[async_trait::async_trait]
impl HttpClient for Transport {
    async fn send_bytes(
        &self,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Bytes>, HttpError> {
        let headers = request.headers().clone();
        let sent = self.send(request).await;
        let trouble = match &sent {
            Ok(response) if response.status().is_success() => {
                let taken = ExportTraceServiceResponse::decode(response.body().clone()).ok();
                match taken.and_then(|it| it.partial_success) {
                    Some(part) if part.rejected_spans > 0 || !part.error_message.is_empty() => {
                        format!(
                            "it rejected {} of them, and said: {}",
                            part.rejected_spans,
                            self.quoted(&part.error_message, &headers)
                        )
                    }
                    _ => return sent,
                }
            }
            Ok(response) => format!("it answered {}", response.status()),
            // The process is ending, and the flush has said so.
            Err(cause) if cause.is::<tokio::task::JoinError>() => return sent,
            Err(cause) => cause.to_string(),
        };
        self.warned.call_once(|| {
            (self.observer)(Progress::Warning(&format!(
                "can't send spans to the collector: {trouble}"
            )));
        });
        sent
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Transport")
    }
}
