//! `wasi:http`, narrowed to a tool's routes. Every request is a host event, sent or not.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, EXPECT, HOST, RANGE};
use http::{HeaderValue, Method, StatusCode};
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use url::{Position, Url};
use wasmtime_wasi_http::{
    DEFAULT_FORBIDDEN_HEADERS, Error as HttpError, RequestOptions, WasiBody, WasiHttpHooks,
};

use super::{Caller, Routes};
use crate::base::manifest::{Breach, Limit};
use crate::base::net::{self, NetError, Origin, Request, Response, Signed};
use crate::storage::journal::Journal;
use crate::storage::record::{HttpRequest, HttpSending};

/// What each body that a guest is writing can hold in the host.
const BODY_CHUNK_BYTES: usize = 64 << 10;

type Background = Box<dyn Future<Output = Result<(), HttpError>> + Send>;

pub struct HttpGate(Option<Traffic>);

/// The requests of one tool call. They run as tasks of their own, which share this.
#[derive(Clone)]
pub struct Traffic {
    caller: Caller,
    routes: Arc<Routes>,
    requests: Arc<Mutex<Requests>>,
}

#[derive(Default)]
struct Requests {
    count: usize,
    bytes: usize,
    /// The event of each request that has not ended.
    open: BTreeMap<usize, (Instant, HttpRequest)>,
    has_sent: bool,
    /// Requests that may have reached a server, and got no answer.
    unanswered: usize,
    /// An answer to a request that changes things, which leaves it open whether it did.
    doubtful: Option<StatusCode>,
    /// Whether a server has accepted a request that changes things.
    has_acted: bool,
    had_no_room: bool,
    breach: Option<Breach>,
}

/// What the guest is told, and what the trace is.
struct RequestError(HttpError, String);

impl HttpGate {
    pub fn closed() -> Self {
        Self(None)
    }

    pub fn open(caller: Caller, routes: Arc<Routes>) -> Self {
        Self(Some(Traffic { caller, routes, requests: Arc::default() }))
    }

    pub fn traffic(&self) -> Option<Traffic> {
        self.0.clone()
    }

    /// For a request that the host makes on a tool's behalf.
    pub async fn fetch(
        &self,
        request: http::Request<Vec<u8>>,
    ) -> Result<http::Response<Vec<u8>>, String> {
        self.exchange(request.map(whole_body), RequestOptions::default())
            .await
            .map_err(|RequestError(_, why)| why)
    }

    /// For one that a server's process makes. An error says why it was denied, if it was. The rest is for the trace.
    pub fn forward(
        &self,
        mut request: http::Request<hyper::body::Incoming>,
    ) -> impl Future<Output = Result<http::Response<Vec<u8>>, Option<String>>> + use<> {
        let of_the_connection = |headers: &mut http::HeaderMap| {
            for name in DEFAULT_FORBIDDEN_HEADERS.iter().chain([&EXPECT]) {
                headers.remove(name);
            }
        };
        of_the_connection(request.headers_mut());
        let request =
            request.map(|body| body.map_err(|_| HttpError::HttpProtocolError).boxed_unsync());
        let exchange = self.exchange(request, RequestOptions::default());
        async move {
            let denial = |RequestError(error, why)| {
                matches!(error, HttpError::HttpRequestDenied).then_some(why)
            };
            let mut response = exchange.await.map_err(denial)?;
            of_the_connection(response.headers_mut());
            Ok(response)
        }
    }

    /// The request is counted at once, even if nobody waits for its response.
    fn exchange(
        &self,
        request: http::Request<WasiBody>,
        options: RequestOptions,
    ) -> impl Future<Output = Result<http::Response<Vec<u8>>, RequestError>> + use<> {
        let url = Url::parse(&request.uri().to_string()).ok();
        let opened = self
            .0
            .clone()
            .and_then(|traffic| Some((traffic.begin(request.method(), url.as_ref())?, traffic)));
        async move {
            let (number, traffic) = opened.ok_or_else(|| denied("no more requests are allowed"))?;
            let outcome = traffic.send(number, url, request, options).await;
            traffic.close(number, |event| match &outcome {
                Ok(it) => {
                    (event.status, event.response_bytes) =
                        (Some(it.status().as_u16()), it.body().len());
                }
                Err(RequestError(HttpError::HttpRequestDenied, why)) => {
                    event.denied = Some(why.clone());
                }
                Err(RequestError(_, why)) => event.error = Some(why.clone()),
            });
            // If this fails, so does the commit of the call's result, which ends the run.
            let _ = traffic.journal().commit().await;
            outcome
        }
    }
}

fn whole_body(body: Vec<u8>) -> WasiBody {
    Full::new(Bytes::from(body)).map_err(Into::into).boxed_unsync()
}

impl Drop for HttpGate {
    /// The instance is gone, so its open requests end here, before its call's result is recorded.
    fn drop(&mut self) {
        if let Some(traffic) = &self.0 {
            let open: Vec<usize> = traffic.requests.lock().open.keys().copied().collect();
            for number in open {
                let why = "the call ended before the response came";
                traffic.close(number, |event| event.error = Some(why.to_owned()));
            }
        }
    }
}

impl WasiHttpHooks for HttpGate {
    fn send_request(
        &mut self,
        request: http::Request<WasiBody>,
        options: Option<RequestOptions>,
        _: Background,
    ) -> Box<dyn Future<Output = Result<(http::Response<WasiBody>, Background), HttpError>> + Send>
    {
        let exchange = self.exchange(request, options.unwrap_or_default());
        Box::new(async move {
            let response = exchange.await.map_err(|RequestError(error, _)| error)?;
            Ok((response.map(whole_body), Box::new(async { Ok(()) }) as Background))
        })
    }

    fn p2_outgoing_body_chunk_size(&mut self) -> usize {
        BODY_CHUNK_BYTES
    }
}

impl Traffic {
    /// The limit that the call's requests have passed, if any.
    pub fn check(&self) -> Result<(), Breach> {
        self.requests.lock().breach.clone().map_or(Ok(()), Err)
    }

    /// Whether a server may have acted on a request whose answer never came.
    pub fn has_unanswered(&self) -> bool {
        self.requests.lock().unanswered > 0
    }

    pub fn has_sent(&self) -> bool {
        self.requests.lock().has_sent
    }

    pub fn has_acted(&self) -> bool {
        self.requests.lock().has_acted
    }

    pub fn doubtful_status(&self) -> Option<StatusCode> {
        self.requests.lock().doubtful
    }

    /// Whether a request was not sent for the host's own lack of files.
    pub fn had_no_room(&self) -> bool {
        self.requests.lock().had_no_room
    }

    fn journal(&self) -> &Journal {
        &self.caller.run.journal
    }

    fn begin(&self, method: &Method, url: Option<&Url>) -> Option<usize> {
        let mut requests = self.requests.lock();
        requests.count += 1;
        let (number, journal) = (requests.count, self.journal());
        let admitted = journal
            .budget
            .check(Limit::HttpRequests, number)
            .and_then(|()| journal.budget.admit_event());
        if let Err(breach) = admitted {
            requests.breach.get_or_insert(breach);
            return None;
        }
        let origin = url.and_then(Origin::of).map(|origin| origin.to_string());
        let path =
            url.map(|url| &url[Position::BeforePath..Position::AfterQuery]).map(str::to_owned);
        let event =
            HttpRequest { method: method.to_string(), origin, path, ..HttpRequest::default() };
        requests.open.insert(number, (Instant::now(), event));
        Some(number)
    }

    fn close(&self, number: usize, fill: impl FnOnce(&mut HttpRequest)) {
        // Held while recording, so that the gate's end waits for it.
        let mut requests = self.requests.lock();
        if let Some((started, mut event)) = requests.open.remove(&number) {
            fill(&mut event);
            self.journal().note(self.caller.call, Some(started.elapsed()), event);
        }
    }

    /// Bodies are held whole, so all of a call's share one limit.
    fn admit(&self, bytes: usize) -> bool {
        let mut requests = self.requests.lock();
        requests.bytes += bytes;
        if let Err(breach) = self.journal().budget.check(Limit::HttpBytes, requests.bytes) {
            requests.breach.get_or_insert(breach);
        }
        requests.breach.is_none()
    }

    async fn send(
        &self,
        number: usize,
        url: Option<Url>,
        request: http::Request<WasiBody>,
        options: RequestOptions,
    ) -> Result<http::Response<Vec<u8>>, RequestError> {
        let signed = self.prepare(url, request).await?;
        let (method, scrubber) =
            (signed.request.method.clone(), self.journal().redactor.scrubber());
        {
            let mut requests = self.requests.lock();
            let Some((_, event)) = requests.open.get_mut(&number) else {
                return Err(denied("the call has ended"));
            };
            event.request_bytes = signed.request.body.len();
            let HttpRequest { method, origin, path, request_bytes, .. } = event.clone();
            let sending = HttpSending {
                method,
                origin,
                path,
                request_bytes,
                untrusted: !self.routes.trusted,
            };
            self.journal().note(self.caller.call, None, sending);
            (requests.unanswered, requests.has_sent) = (requests.unanswered + 1, true);
        }
        let stored = self.journal().commit().await;
        stored.map_err(|cause| RequestError(HttpError::InternalError(None), cause.to_string()))?;

        let sending = Box::pin(async {
            signed.open().await?.whole(scrubber, |bytes| self.admit(bytes)).await
        });
        let waits =
            [options.connect_timeout, options.first_byte_timeout, options.between_bytes_timeout];
        let outcome = match options.first_byte_timeout {
            // The response comes whole, so the guest's three timeouts become one.
            Some(_) => tokio::time::timeout(waits.into_iter().flatten().sum(), sending).await,
            None => Ok(sending.await),
        };
        let outcome = outcome.map_err(|_| {
            RequestError(HttpError::HttpResponseTimeout, "the tool's own timeout passed".to_owned())
        })?;
        self.note(&method, &outcome);
        let Response { status, mut headers, body } = outcome.map_err(|cause| {
            let error = match cause {
                NetError::Connect(_) | NetError::NoRoom(_) => HttpError::DestinationUnavailable,
                NetError::Lost(_) | NetError::Silent(_) => HttpError::ConnectionTerminated,
                NetError::TooLarge => HttpError::HttpResponseBodySize(None),
                NetError::Compressed => HttpError::HttpResponseContentCoding(None),
            };
            RequestError(error, cause.to_string())
        })?;

        if method != Method::HEAD {
            // Scrubbing may have changed the length.
            headers.insert(CONTENT_LENGTH, HeaderValue::from(body.len()));
        }
        let mut response = http::Response::new(body);
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        Ok(response)
    }

    fn note(&self, method: &Method, outcome: &Result<Response, NetError>) {
        let mut requests = self.requests.lock();
        requests.has_acted |=
            !method.is_safe() && outcome.as_ref().is_ok_and(|it| it.status.is_success());
        match outcome {
            Ok(Response { status, .. }) if !method.is_safe() && net::may_have_acted(*status) => {
                requests.doubtful = Some(*status);
            }
            Ok(_) | Err(NetError::Connect(_)) => {}
            Err(NetError::NoRoom(_)) => requests.had_no_room = true,
            Err(_) => return,
        }
        requests.unanswered -= 1;
    }

    async fn read_body(&self, mut pieces: WasiBody) -> Result<Vec<u8>, RequestError> {
        let mut body = Vec::new();
        while let Some(frame) = pieces.frame().await {
            let frame = frame.map_err(|error| {
                RequestError(error, "the tool did not finish the request's body".to_owned())
            })?;
            let piece = frame.into_data().unwrap_or_default();
            if !self.admit(piece.len()) {
                return Err(RequestError(
                    HttpError::HttpRequestBodySize(None),
                    "the request is too large".to_owned(),
                ));
            }
            body.extend_from_slice(&piece);
        }
        Ok(body)
    }

    /// Decides on the parsed URL, and builds the request anew from the granted origin.
    async fn prepare(
        &self,
        url: Option<Url>,
        request: http::Request<WasiBody>,
    ) -> Result<Signed<'_>, RequestError> {
        let (http::request::Parts { method, mut headers, .. }, pieces) = request.into_parts();
        // Also for a request that is denied. Or its tool could hear of a broken body first, and never of the denial.
        let body = self.read_body(pieces).await;
        let invalid = || denied("the URL is not valid");
        let url = url.ok_or_else(invalid)?;
        let route = self
            .routes
            .find(&Origin::of(&url).ok_or_else(invalid)?, &method)
            .map_err(|why| denied(&why))?;
        let url = route.origin.with_path_of(&url).ok_or_else(invalid)?;

        let body = body?;

        // A tool can come by a key in a granted folder. It goes no further.
        let scrubber = self.journal().redactor.scrubber();
        let in_headers = headers.iter().any(|(name, value)| {
            scrubber.finds_in_any_case(name.as_str()) || scrubber.finds(value.as_bytes())
        });
        if in_headers || scrubber.finds(url.as_str().as_bytes()) || scrubber.finds(&body) {
            return Err(denied("the request holds a known secret"));
        }

        headers.remove(HOST);
        headers.remove(CONTENT_LENGTH);
        if !route.authorizer.is_empty() {
            // An echo that is fetched a few bytes at a time would get past the scrubber.
            headers.remove(RANGE);
        }
        let (request, of_run) =
            (Request { method, url, headers, body }, &self.caller.run.credentials);
        let signed = Box::pin(route.authorizer.sign(request, of_run)).await;
        signed.map_err(|why| RequestError(HttpError::DestinationUnavailable, why))
    }
}

fn denied(why: &str) -> RequestError {
    RequestError(HttpError::HttpRequestDenied, why.to_owned())
}
