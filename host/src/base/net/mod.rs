//! The one way out to the network.

mod authorizer;
mod body;
mod oauth;
mod origin;
mod retry;

use std::error::Error as _;
use std::sync::OnceLock;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use http::header::{
    ACCEPT_ENCODING, AUTHORIZATION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE,
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use reqwest::Client;
use sse_stream::{Sse, SseStream};
use tokio_util::task::AbortOnDropHandle;
use url::Url;
use wasmtime_wasi_http::DEFAULT_FORBIDDEN_HEADERS;

pub use authorizer::{Authorizer, Keys, Signed};
pub use body::as_text;
pub use origin::Origin;
pub use retry::{Complaint, Retries, leaves_in_doubt, may_have_acted, status_in};

use crate::base::manifest::EnvName;
use crate::base::secret::{Credentials, Scrubber};

pub const FORM: &str = "application/x-www-form-urlencoded";

#[derive(Clone)]
pub struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

/// Whole, and scrubbed of known secrets.
pub struct Response {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub enum NetError {
    /// Nothing was sent.
    #[error("can't connect: {0}")]
    Connect(String),
    /// Nothing was sent, since the host has run out of files or memory.
    #[error("the host had no room to connect: {0}. A run needs up to two open files")]
    NoRoom(String),
    #[error("nothing came for {} s", .0.as_secs_f64())]
    Silent(Duration),
    /// The server may have acted on the request.
    #[error("the connection was lost: {0}")]
    Lost(String),
    #[error("the response is too large")]
    TooLarge,
    #[error(
        "the response is compressed, though the request asked for none, so it can't be checked for secrets"
    )]
    Compressed,
}

/// Never follows a redirect and never retries: a caller decides both.
#[derive(Default)]
pub struct Network {
    // Made on first use, since loading the system's certificates takes longer than most runs.
    https: OnceLock<Result<Client, String>>,
    http: OnceLock<Result<Client, String>>,
}

impl Network {
    /// `admit` is asked before each piece of the body is kept.
    pub async fn send(
        &self,
        request: Request,
        scrubber: &Scrubber,
        admit: impl FnMut(usize) -> bool,
    ) -> Result<Response, NetError> {
        self.open(request).await?.whole(scrubber, admit).await
    }

    /// Returns as soon as the response's head has come.
    pub async fn open(&self, request: Request) -> Result<Arriving, NetError> {
        self.prepare(request)?.send().await.map(Arriving).map_err(failure)
    }

    /// As [`open`](Self::open), in a task of its own. An agent's stack keeps each page that it has touched for as
    /// long as its run lasts, and connecting takes many.
    pub async fn open_apart(&self, request: Request) -> Result<Arriving, NetError> {
        let sending = AbortOnDropHandle::new(tokio::spawn(self.prepare(request)?.send()));
        sending
            .await
            .map_err(|cause| NetError::Lost(cause.to_string()))?
            .map(Arriving)
            .map_err(failure)
    }

    fn prepare(&self, mut request: Request) -> Result<reqwest::RequestBuilder, NetError> {
        request.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let mut sending = self
            .client(&request.url)?
            .request(request.method.clone(), request.url)
            .headers(request.headers);
        if !request.body.is_empty() {
            sending = sending.body(request.body);
        } else if matches!(request.method, Method::POST | Method::PUT | Method::PATCH) {
            // Some servers answer 411 without it.
            sending = sending.header(CONTENT_LENGTH, 0);
        }
        Ok(sending)
    }

    /// For a protocol library that makes its own requests.
    pub fn client(&self, url: &Url) -> Result<&Client, NetError> {
        let secure = url.scheme() == "https";
        let client = if secure { &self.https } else { &self.http }.get_or_init(|| {
            let builder = Client::builder()
                .user_agent(concat!("bulkhead/", env!("CARGO_PKG_VERSION")))
                .redirect(reqwest::redirect::Policy::none())
                .retry(reqwest::retry::never());
            // A proxy can read plain HTTP, credentials and all. For HTTPS it only tunnels.
            let builder = if secure { builder } else { builder.no_proxy().tls_certs_only([]) };
            builder.build().map_err(root_cause)
        });
        client.as_ref().map_err(|cause| NetError::Connect(cause.clone()))
    }
}

/// A response whose body has not been read.
pub struct Arriving(reqwest::Response);

impl Arriving {
    #[cfg(feature = "fuzzing")]
    pub fn of(body: &[u8]) -> Self {
        Self(http::Response::new(body.to_vec()).into())
    }

    pub async fn whole(
        self,
        scrubber: &Scrubber,
        mut admit: impl FnMut(usize) -> bool,
    ) -> Result<Response, NetError> {
        let mut response = self.0;
        // Scrubbed once and whole, since a secret may lie across two pieces.
        let mut body = Vec::new();
        while let Some(piece) = response.chunk().await.map_err(failure)? {
            if !admit(piece.len()) {
                return Err(NetError::TooLarge);
            }
            body.extend_from_slice(&piece);
        }
        let mut encodings = response.headers().get_all(CONTENT_ENCODING).iter();
        if !body.is_empty()
            && encodings.any(|name| !name.as_bytes().eq_ignore_ascii_case(b"identity"))
        {
            return Err(NetError::Compressed);
        }
        Ok(Response {
            status: response.status(),
            headers: scrub_headers(response.headers(), scrubber),
            body: scrubber.bytes(&body).into_owned(),
        })
    }

    /// By its `Server` header.
    pub fn is_from(&self, server: &str) -> bool {
        self.0.headers().get(http::header::SERVER).is_some_and(|it| it == server)
    }

    pub fn is_event_stream(&self) -> bool {
        let kind = self.0.headers().get(CONTENT_TYPE).map(|it| it.as_bytes().to_ascii_lowercase());
        self.0.status().is_success() && kind.is_some_and(|it| it.starts_with(b"text/event-stream"))
    }

    pub fn status(&self) -> StatusCode {
        self.0.status()
    }

    pub fn headers(&self) -> &HeaderMap {
        self.0.headers()
    }

    /// Each server-sent event. It is not scrubbed, since a secret may lie across two. Any byte ends a silence,
    /// also one of a comment that only keeps the stream alive.
    pub fn events(
        self,
        longest_silence: Duration,
        admit: impl FnMut(usize) -> bool,
    ) -> impl Stream<Item = Result<Sse, NetError>> {
        let pieces =
            stream::try_unfold((self.0, admit), move |(mut response, mut admit)| async move {
                let piece = tokio::time::timeout(longest_silence, response.chunk()).await;
                match piece.map_err(|_| NetError::Silent(longest_silence))?.map_err(failure)? {
                    Some(piece) if !admit(piece.len()) => Err(NetError::TooLarge),
                    piece => Ok(piece.map(|piece| (piece, (response, admit)))),
                }
            });
        let lost = |error| match error {
            sse_stream::Error::Body(cause) => {
                cause.downcast().map_or_else(|it| NetError::Lost(it.to_string()), |it| *it)
            }
            other => NetError::Lost(other.to_string()),
        };
        SseStream::from_bytes_stream(pieces).map(move |event| event.map_err(lost))
    }
}

fn scrub_headers(headers: &HeaderMap, scrubber: &Scrubber) -> HeaderMap {
    let clean = headers.iter().filter(|(name, _)| !scrubber.finds_in_any_case(name.as_str()));
    clean
        .filter_map(|(name, value)| {
            Some((name.clone(), HeaderValue::from_bytes(&scrubber.bytes(value.as_bytes())).ok()?))
        })
        .collect()
}

fn failure(error: reqwest::Error) -> NetError {
    if error.is_connect() && crate::base::files::is_shortage(&error) {
        NetError::NoRoom(root_cause(error))
    } else if error.is_connect() || error.is_builder() {
        NetError::Connect(root_cause(error))
    } else {
        NetError::Lost(root_cause(error))
    }
}

fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    std::iter::successors(error.source(), |cause| (*cause).source())
        .last()
        .map_or_else(|| error.to_string(), ToString::to_string)
}

/// An `admit` for [`Network::send`] that takes this many bytes.
pub fn up_to(mut room: usize) -> impl FnMut(usize) -> bool {
    move |bytes| room.checked_sub(bytes).inspect(|left| room = *left).is_some()
}

/// One route of a model server's API, from a manifest's `base_url`.
pub fn api_url(base_url: &str, route: &str) -> Result<(Origin, Url), &'static str> {
    let url = Url::parse(base_url).ok();
    let (Some(origin), Some(mut url)) = (url.as_ref().and_then(Origin::of), url) else {
        return Err("`base_url` must look like https://api.example.com/v1");
    };
    if !url.username().is_empty() || url.password().is_some() {
        return Err("`base_url` must not hold a credential. Name a variable in `api_key_env`");
    }
    let whole = url.path().trim_end_matches('/');
    let base = whole.strip_suffix(&format!("/{route}")).unwrap_or(whole).to_owned();
    url.set_path(&format!("{base}/{route}"));
    Ok((origin, url))
}

pub fn api_headers(
    credentials: &Credentials,
    key: Option<&EnvName>,
    needed_for: &str,
) -> crate::base::error::Result<HeaderMap> {
    let mut headers =
        HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
    if let Some(variable) = key {
        headers.insert(AUTHORIZATION, credentials.header(variable, "Bearer ", needed_for)?);
    }
    Ok(headers)
}

/// None for a header that only the connection may set.
pub fn settable_header(name: &str) -> Option<HeaderName> {
    let header = HeaderName::try_from(name).ok();
    header.filter(|it| !DEFAULT_FORBIDDEN_HEADERS.contains(it) && it != CONTENT_LENGTH)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_base_url_may_end_in_its_route_and_loses_no_part_of_another_name() {
        for (base, path) in [
            ("v1/", "/v1/rerank"),
            ("v1/rerank", "/v1/rerank"),
            ("bge-rerank", "/bge-rerank/rerank"),
        ] {
            let (_, url) =
                super::api_url(&format!("https://example.com/{base}"), "rerank").unwrap();
            assert_eq!(url.path(), path);
        }
    }
}
