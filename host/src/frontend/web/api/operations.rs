//! What an operator's tools ask of a server, and telling its log of failures.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::header::CONTENT_TYPE;
use serde_json::{Value, json};

use super::Api;
use super::request::Answer;
use super::tokens::{Caller, Monitor};
use crate::frontend::mcp;
use crate::frontend::web::Refusal;
use crate::{Host, Run};

/// A check of health writes to the store, and needs no token. So those that come close together share one.
const HEALTH_HOLDS: Duration = Duration::from_millis(200);

/// Gets a masked message, and the id of the run that the request was about.
pub type OnFailure = Arc<dyn Fn(&str, Option<&str>) + Send + Sync>;

/// The cause names the store's place, so only an operator's token gets that.
pub async fn health(State(api): State<Arc<Api>>, caller: Answer<Caller>) -> Answer<Json<Value>> {
    api.driver.check_is_open()?;
    let mut last = api.health.lock().await;
    if last.as_ref().is_none_or(|(at, _)| at.elapsed() >= HEALTH_HOLDS) {
        let health = api.host.check_health().await;
        *last = Some((Instant::now(), health));
    }
    let health = last.iter().try_for_each(|(_, health)| health.clone()).map_err(Refusal::from);
    health.map_err(|refusal| if caller.is_ok() { refusal } else { refusal.told_to_outsider() })?;
    Ok(Json(json!({ "status": "ok" })))
}

pub async fn metrics(State(api): State<Arc<Api>>, _: Monitor) -> Answer<Response> {
    let text = api.host.metrics().await?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}

/// MCP answers a failed call with a 200, which [`log_failures`] lets by.
pub fn log_failed_calls(host: Host, failed: OnFailure) -> mcp::Operator {
    Arc::new(move |news| {
        let refusal = news.err().cloned().map(Refusal::from);
        if let Some(refusal) = refusal.filter(|it| it.status.is_server_error()) {
            failed(&host.mask(&format!("a request failed: {}", refusal.cause())), None);
        }
    })
}

/// A path may name a user, so only a run's id is taken from it.
pub async fn log_failures(
    State((host, failed)): State<(Host, OnFailure)>,
    request: Request,
    next: Next,
) -> Response {
    let uri = request.uri().clone();
    let response = next.run(request).await;
    let refusal = response.extensions().get::<Refusal>().filter(|it| it.status.is_server_error());
    if let Some(refusal) = refusal.filter(|_| !["/healthz", "/readyz"].contains(&uri.path())) {
        let of_a_run =
            ["/v1/runs/", "/v1/calls/"].iter().find_map(|start| uri.path().strip_prefix(start));
        let run_id =
            of_a_run.and_then(|rest| rest.split('/').next()).filter(|it| Run::is_whole_id(it));
        let about = run_id.map(|id| format!(" about run {id}")).unwrap_or_default();
        failed(&host.mask(&format!("a request{about} failed: {}", refusal.cause())), run_id);
    }
    response
}
