//! `bulkhead serve`: the JSON API. `openapi.json` describes it.

mod reply;
mod routes;
mod tokens;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::routing::{delete, get, post};
use futures_util::future::join_all;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub use tokens::Tokens;

use super::{Driver, Refusal};
use crate::files::MIB;
use crate::{Agent, Continuation, Host, Progress, Result};

/// Room for the longest goal, with its escapes.
const MAX_BODY_MIB: usize = 2;
/// How long a start waits for interrupted turns to get back in line.
const RESUME_PATIENCE: Duration = Duration::from_secs(10);

pub struct Api {
    host: Host,
    agent: Agent,
    tokens: Tokens,
    driver: Driver,
}

impl Api {
    /// Sets up the tools and the model now, so that a fault in them stops the start and not a request.
    pub async fn open(host: Host, agent: Agent, tokens: Tokens, max_runs: usize) -> Result<Self> {
        host.stage(Some(&agent.linked), None).await?;
        Ok(Self { driver: Driver::new(host.clone(), max_runs), host, agent, tokens })
    }

    /// Takes up what a server had been driving, before any new turn can come between.
    pub async fn resume_interrupted(&self) -> Result<()> {
        let resume = |id: String| {
            let (host, name) = (self.host.clone(), id.clone());
            let mut updates =
                self.driver.drive(self.driver.slot().ok(), false, |follower| async move {
                    host.proceed(&id, Continuation::resume().by("a restart").followed_by(follower))
                        .await
                });
            async move {
                if let Err(Refusal { message, .. }) = updates.next().await {
                    self.host.observer()(Progress::Warning(&format!(
                        "run {name} was not resumed: {message}"
                    )));
                }
            }
        };
        let interrupted = self.host.store().await?.served_and_interrupted().await?;
        drop(
            tokio::time::timeout(RESUME_PATIENCE, join_all(interrupted.into_iter().map(resume)))
                .await,
        );
        Ok(())
    }

    pub async fn serve(
        self,
        listener: TcpListener,
        stop: CancellationToken,
        drain: Duration,
    ) -> Result<()> {
        let api = Arc::new(self);
        let routes = Router::new()
            .route("/v1/runs", post(routes::start).get(routes::list))
            .route("/v1/runs/{id}", get(routes::one))
            .route("/v1/runs/{id}/events", get(routes::events))
            .route("/v1/runs/{id}/{action}", post(routes::proceed))
            .route("/v1/users/{user}", delete(routes::forget))
            .route("/healthz", get(routes::health))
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
            .layer(DefaultBodyLimit::max(MAX_BODY_MIB * MIB))
            .with_state(api.clone());
        super::serve(listener, routes, &api.driver, stop, drain).await
    }
}
