//! A child's one way to make a request. It leads to the same gate as a component's, and only during a call.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use http::uri::{Authority as Host, PathAndQuery};
use http::{Method, Request, Response, StatusCode, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio_util::sync::CancellationToken;

use super::authority::Authority;
use crate::services::capability::{Caller, HttpGate, Routes, Traffic};

/// The first byte of TLS, with which no request starts.
const HANDSHAKE: u8 = 0x16;

pub struct Proxy {
    routes: Arc<Routes>,
    pub(super) authority: Authority,
    /// That of the call which is under way, and what ends its requests.
    gate: Mutex<Option<(HttpGate, CancellationToken)>>,
}

/// The proxy is open for as long as this lasts.
pub struct Opening<'a> {
    proxy: &'a Proxy,
    pub traffic: Option<Traffic>,
}

impl Drop for Opening<'_> {
    fn drop(&mut self) {
        self.proxy.gate.lock().take().inspect(|(_, end)| end.cancel());
    }
}

type Reply = Response<Full<Bytes>>;

fn reply(status: StatusCode, why: &str) -> Reply {
    let mut response = Response::new(Full::from(why.to_owned()));
    *response.status_mut() = status;
    response
}

impl Proxy {
    pub(super) fn new(routes: Arc<Routes>) -> io::Result<Self> {
        Ok(Self { routes, authority: Authority::new()?, gate: Mutex::default() })
    }

    pub fn open(&self, caller: Caller, may_write: bool) -> Opening<'_> {
        let routes =
            if may_write { self.routes.clone() } else { Arc::new(self.routes.for_reading()) };
        let gate = HttpGate::open(caller, routes);
        let traffic = gate.traffic();
        *self.gate.lock() = Some((gate, CancellationToken::new()));
        Opening { proxy: self, traffic }
    }

    /// For a client that knows that this is a proxy.
    pub(super) async fn serve(
        &self,
        client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> io::Result<()> {
        let Some((host, tunnel)) = self.requests(client, None).await? else { return Ok(()) };
        self.serve_as(TokioIo::new(tunnel.await.map_err(io::Error::other)?), &host).await
    }

    /// For one that takes it for this host. The gate still decides whether that is granted.
    pub(super) async fn serve_as(
        &self,
        client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        host: &Host,
    ) -> io::Result<()> {
        let mut client = BufReader::new(client);
        if client.fill_buf().await?.first() == Some(&HANDSHAKE) {
            let client = self.authority.acceptor(host.host())?.accept(client).await?;
            return self.requests(client, Some(format!("https://{host}"))).await.map(drop);
        }
        self.requests(client, Some(format!("http://{host}"))).await.map(drop)
    }

    /// Answers until the client leaves, or asks for a tunnel. With no `origin`, each request has a whole URL.
    async fn requests(
        &self,
        client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        origin: Option<String>,
    ) -> io::Result<Option<(Host, OnUpgrade)>> {
        let tunnel = Mutex::new(None);
        let answer = |mut request: Request<Incoming>| {
            let (origin, tunnel) = (&origin, &tunnel);
            async move {
                let host = request.uri().authority().cloned();
                let Some(host) =
                    host.filter(|_| request.method() == Method::CONNECT && origin.is_none())
                else {
                    return Ok::<_, Infallible>(self.pass_on(request, origin.as_deref()).await);
                };
                // It only leads back here, where each request is decided by itself.
                *tunnel.lock() = Some((host, hyper::upgrade::on(&mut request)));
                Ok(reply(StatusCode::OK, ""))
            }
        };
        let serving =
            http1::Builder::new().serve_connection(TokioIo::new(client), service_fn(answer));
        serving.with_upgrades().await.map_err(io::Error::other)?;
        Ok(tunnel.into_inner())
    }

    async fn pass_on(&self, mut request: Request<Incoming>, origin: Option<&str>) -> Reply {
        const CLOSED: &str = "the host passes on requests only during a tool's call";
        let path = request.uri().path_and_query().map_or("/", PathAndQuery::as_str);
        if let Some(url) = origin.map(|origin| Uri::try_from(format!("{origin}{path}"))) {
            *request.uri_mut() = url.unwrap_or_default();
        }
        let forwarding = self
            .gate
            .lock()
            .as_ref()
            .map(|(gate, end)| end.clone().run_until_cancelled_owned(gate.forward(request)));
        let Some(forwarding) = forwarding else { return reply(StatusCode::FORBIDDEN, CLOSED) };
        match Box::pin(forwarding).await {
            Some(Ok(response)) => response.map(Full::from),
            Some(Err(Some(denied))) => reply(StatusCode::FORBIDDEN, &denied),
            Some(Err(None)) | None => {
                reply(StatusCode::BAD_GATEWAY, "the request failed. The run's trace says why")
            }
        }
    }
}
