//! `bulkhead serve`: the JSON API. `openapi.json` describes it.

mod chat;
mod cors;
mod follow;
mod gateway;
mod operations;
mod reply;
mod request;
mod routes;
mod tokens;

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::middleware::from_fn_with_state;
use axum::routing::{any, delete, get, post};

use http::StatusCode;
use http::header::CONTENT_TYPE;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub use cors::PageOrigin;
pub use tokens::Tokens;

use operations::OnFailure;

use super::driver::Reports;
use super::{Driver, Refusal, Room};
use crate::{Agent, AgentOptions, Continuation, Error, Gateway, Host, Result};

/// Room for the longest goal, with its escapes.
const MAX_BODY_MIB: usize = 2;
/// Of a request that may have attachments, with them.
const MAX_UPLOAD_MIB: usize = 32;
/// How long a start waits for interrupted turns to get back in line.
const RESUME_PATIENCE: Duration = Duration::from_secs(10);
const BETWEEN_LOOKS: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

pub struct Api {
    host: Host,
    agent: Agent,
    grants: AgentOptions,
    /// Made anew when a server has come up.
    gateway: parking_lot::RwLock<Arc<Gateway>>,
    stop: CancellationToken,
    tokens: Tokens,
    driver: Driver,
    failed: OnFailure,
    /// The last check of the store, and when it ended.
    health: tokio::sync::Mutex<Option<(Instant, Result<()>)>>,
}

impl Api {
    /// Sets up the tools and the model now, so that a fault in them stops the start and not a request.
    pub async fn open(
        host: Host,
        grants: AgentOptions,
        tokens: Tokens,
        room: Room,
        failed: OnFailure,
    ) -> Result<Self> {
        host.webhook_sender()?;
        let agent = host.agent(grants.clone()).await?;
        if host.has_an_agent() {
            host.prepare(&agent).await?;
        }
        Ok(Self {
            gateway: Arc::new(host.gateway(&grants).await?).into(),
            grants,
            stop: CancellationToken::new(),
            driver: Driver::new(host.clone(), room),
            host,
            agent,
            tokens,
            failed,
            health: None.into(),
        })
    }

    /// First takes up what a server had been driving, before any new turn can come between, and then calls `ready`.
    pub async fn serve(
        self,
        (listener, pages): (TcpListener, Vec<PageOrigin>),
        stop: CancellationToken,
        drain: Duration,
        ready: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // It goes on while the server drains, for the runs that stop then.
        let _sending = AbortOnDropHandle::new(tokio::spawn(self.host.webhook_sender()?.run()));
        let (mut resumer, api) =
            (self.host.resumer(), Arc::new(Self { stop: stop.clone(), ..self }));
        let own = api.clone();
        let resume = move |host, id, retry| own.clone().resume(host, id, retry);
        tokio::time::timeout(RESUME_PATIENCE, resumer.resume_due(false, &resume))
            .await
            .unwrap_or(Ok(()))?;
        tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
            loop {
                // A store that fails is for the health check to report.
                drop(resumer.resume_due(true, &resume).await);
                tokio::time::sleep(BETWEEN_LOOKS).await;
            }
        }));
        tokio::spawn(stop.clone().run_until_cancelled_owned(api.clone().keep_trying_servers()));
        ready()?;
        let routes = Router::new()
            .route("/v1/runs", post(routes::start).get(routes::list))
            .route("/v1/runs/{id}", get(routes::one))
            .route("/v1/runs/{id}/events", get(routes::events))
            .route("/v1/runs/{id}/{action}", post(routes::proceed))
            .route("/v1/chat/completions", post(chat::openai::complete))
            .route("/v1/models", get(chat::openai::models))
            .route("/v1/ui/chat", post(chat::ui::send))
            .route("/v1/ui/chat/{id}/stream", get(chat::ui::pick_up))
            .route("/v1/threads", get(chat::threads::list))
            .route("/v1/threads/{id}", get(chat::threads::one))
            .route("/v1/tools", get(gateway::tools))
            .route("/v1/tools/{name}/calls", post(gateway::call))
            .route("/v1/calls/{id}", get(gateway::outcome))
            .route("/v1/tokens", post(gateway::make_token))
            .route("/mcp", any(gateway::mcp))
            .route("/v1/stats", get(routes::stats))
            .route("/v1/users/{user}", delete(routes::forget))
            .route("/healthz", get(operations::health))
            .route("/readyz", get(operations::health))
            .route("/metrics", get(operations::metrics))
            .route(
                "/openapi.json",
                get(([(CONTENT_TYPE, "application/json")], include_str!("openapi.json"))),
            )
            .fallback(async || {
                Refusal::new(
                    StatusCode::NOT_FOUND,
                    "there is no such route. /openapi.json lists them",
                )
            })
            .method_not_allowed_fallback(async || {
                Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "the route takes another method")
            })
            .layer(from_fn_with_state(
                (api.host.clone(), api.failed.clone()),
                operations::log_failures,
            ))
            .layer(DefaultBodyLimit::max(MAX_BODY_MIB << 20))
            .with_state(api.clone());
        let routes = if pages.is_empty() { routes } else { routes.layer(cors::layer(pages)) };
        super::serve(listener, routes, &api.driver, stop, drain).await
    }

    fn gateway(&self) -> Arc<Gateway> {
        self.gateway.read().clone()
    }

    async fn keep_trying_servers(self: Arc<Self>) {
        let (mut pause, mut were_down) = (BETWEEN_LOOKS, usize::MAX);
        loop {
            tokio::time::sleep(pause).await;
            let down = self.host.retry_servers().await;
            if down != were_down
                && let Ok(gateway) = self.host.gateway(&self.grants).await
            {
                (*self.gateway.write(), were_down) = (Arc::new(gateway), down);
            }
            pause = if down == 0 { BETWEEN_LOOKS } else { (pause * 2).min(LONGEST_RETRY) };
        }
    }

    /// Returns once the run is going on. Any refusal but 400 may pass.
    async fn resume(self: Arc<Self>, host: Host, id: String, retry: Continuation) -> Result<()> {
        let work =
            |follower| async move { host.try_proceed(&id, retry.followed_by(follower)).await };
        let going_on = async {
            self.driver.check_is_open()?;
            self.driver.drive(Reports::Nothing, work).next().await
        };
        match going_on.await {
            Err(Refusal { status: StatusCode::BAD_REQUEST, message, .. }) => {
                Err(Error::Input(message))
            }
            Err(Refusal { status, message, .. }) if status.is_server_error() => {
                Err(Error::Host(message))
            }
            _ => Ok(()),
        }
    }
}
