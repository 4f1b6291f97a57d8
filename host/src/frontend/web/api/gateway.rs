//! The routes for agents that run elsewhere: tools, calls, users' tokens and MCP.

use super::operations;
use crate::input::Object;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{RawQuery, Request, State};
use axum::response::{IntoResponse, Response};
use http::header::LOCATION;
use http::{HeaderMap, StatusCode};
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Api;
use super::request::{self, Answer, Context, Secrets, Segments, Whose, parse, segments};
use super::tokens::{Anyone, Caller};
use crate::frontend::web::{filter, whole_run_id};
use crate::frontend::{bad_input, mcp};
use crate::{
    CallOutcome, CallStatus, DEFAULT_TENANT, NewToken, Plan, RunOptions, TokenScope, input,
};

const LONGEST_WAIT: Duration = Duration::from_mins(5);
const TOKEN_LIFE_S: u64 = 3600;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct NewCall {
    /// As they were written, so that a number that would be rounded can be refused.
    arguments: Option<Box<RawValue>>,
    tenant: Option<String>,
    user: Option<String>,
    thread: Option<String>,
    task: Option<String>,
    labels: Option<BTreeMap<String, String>>,
    goal: Option<String>,
    plan: Option<Object<Plan>>,
    context: Option<Context>,
    credentials: Option<Secrets>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "an object")]
struct TokenRequest {
    tenant: Option<String>,
    user: String,
    thread: Option<String>,
    tools: Option<Vec<String>>,
    expires_in: Option<u64>,
    goal: Option<String>,
    plan: Option<Object<Plan>>,
    context: Option<Context>,
    credentials: Option<Secrets>,
}

pub async fn tools(State(api): State<Arc<Api>>, caller: Anyone) -> Json<Value> {
    let tools = api.gateway().tools();
    let allowed = tools.iter().filter(|tool| caller.scope().is_none_or(|it| it.allows(&tool.name)));
    Json(json!({ "tools": allowed.collect::<Vec<_>>() }))
}

fn respond(outcome: CallOutcome) -> Response {
    if outcome.status == CallStatus::Pending {
        let place = [(LOCATION, format!("/v1/calls/{}", outcome.run_id))];
        return (StatusCode::ACCEPTED, place, Json(outcome)).into_response();
    }
    Json(outcome).into_response()
}

pub async fn call(
    State(api): State<Arc<Api>>,
    caller: Anyone,
    tool: Segments<String>,
    headers: HeaderMap,
    request: Request,
) -> Response {
    let answering = async {
        caller.check_may_act()?;
        let (
            tool,
            NewCall {
                arguments,
                tenant,
                user,
                thread,
                task,
                labels,
                goal,
                plan,
                context,
                credentials,
            },
        ) = (segments(tool)?, parse(request).await?);
        let options = Whose { tenant, user, thread, task, labels, context, credentials }
            .into_options(&headers, caller.scope());
        let options = plan
            .into_iter()
            .map(|it| it.0)
            .fold(goal.into_iter().fold(options, RunOptions::goal), RunOptions::plan);
        let (options, own) = (request::with_idempotency_key(options, &headers), api.clone());
        api.driver.check_is_open()?;
        let work = async move {
            own.gateway().call(&tool, arguments.as_ref().map_or("{}", |it| it.get()), options).await
        };
        let outcome = api.driver.see_through(work).await?;
        let wait = request::preferred_wait(&headers);
        if outcome.status == CallStatus::Pending && !wait.is_zero() {
            return wait_for(&api, &caller, &outcome.run_id, wait).await;
        }
        Ok(respond(outcome))
    };
    caller.answer(answering.await)
}

pub async fn outcome(
    State(api): State<Arc<Api>>,
    caller: Anyone,
    id: Segments<String>,
    headers: HeaderMap,
) -> Response {
    let answering = async {
        wait_for(&api, &caller, whole_run_id(&segments(id)?)?, request::preferred_wait(&headers))
            .await
    };
    caller.answer(answering.await)
}

/// A server that is told to stop answers at once.
async fn wait_for(api: &Api, caller: &Anyone, id: &str, wait: Duration) -> Answer<Response> {
    let gateway = api.gateway();
    let look = |wait| gateway.outcome(id, caller.scope(), wait);
    Ok(respond(match api.stop.run_until_cancelled(look(wait.min(LONGEST_WAIT))).await {
        Some(outcome) => outcome?,
        None => look(Duration::ZERO).await?,
    }))
}

pub async fn make_token(
    State(api): State<Arc<Api>>,
    caller: Caller,
    request: Request,
) -> Answer<Json<NewToken>> {
    caller.check_is_backend()?;
    let TokenRequest { tenant, user, thread, tools, expires_in, goal, plan, context, credentials } =
        parse(request).await?;
    let mut scope = TokenScope::new(tenant.as_deref().unwrap_or(DEFAULT_TENANT), user);
    (scope.thread, scope.tools, scope.goal, scope.plan) =
        (thread, tools, goal, plan.map(|it| it.0));
    scope.context = context.into_iter().flatten().map(|(name, value)| (name, value.0)).collect();
    let scope = credentials
        .into_iter()
        .flatten()
        .fold(scope, |it, (name, value)| it.credential(name, value));
    let life = Duration::from_secs(expires_in.unwrap_or(TOKEN_LIFE_S));
    Ok(Json(api.gateway().make_token(&scope, life).await?))
}

/// It keeps no session, so any server on the store can take any request, and each shows its token anew.
pub async fn mcp(
    State(api): State<Arc<Api>>,
    caller: Anyone,
    RawQuery(query): RawQuery,
    request: Request,
) -> Response {
    let answering = async {
        caller.check_may_act()?;
        let (head, body) = request.into_parts();
        let options = whose_in(query.as_deref())?.into_options(&head.headers, caller.scope());
        let body = request::body(Request::from_parts(head.clone(), body)).await?;
        api.driver.check_is_open()?;
        let server = mcp::Server {
            session: api.gateway().session(options),
            calls: api.driver.tasks.clone(),
            stop: api.stop.clone(),
            operator: operations::log_failed_calls(api.host.clone(), api.failed.clone()),
        };
        // The token keeps out a page that has rebound its name, and a proxy may pass on any `Host`.
        let config = StreamableHttpServerConfig::default()
            .with_legacy_session_mode(false)
            .with_json_response(true)
            .disable_allowed_hosts()
            .enforce_origin_validation();
        let service = StreamableHttpService::new(
            move || Ok(server.clone()),
            Arc::new(NeverSessionManager::default()),
            config,
        );
        let mut response = Box::pin(service.handle(Request::from_parts(head, Body::from(body))))
            .await
            .map(Body::new);
        response.headers_mut().insert("x-accel-buffering", http::HeaderValue::from_static("no"));
        Ok(response)
    };
    caller.answer(answering.await)
}

/// Any MCP client can be given a URL, and few can be given more.
fn whose_in(query: Option<&str>) -> Answer<Whose> {
    let mut whose = Whose::default();
    for (key, value) in filter::pairs(query) {
        let place = match key.as_str() {
            "tenant" => &mut whose.tenant,
            "user" => &mut whose.user,
            "thread" => &mut whose.thread,
            "task" => &mut whose.task,
            _ => {
                let fix = input::suggest(&key, ["tenant", "user", "thread", "task"]);
                return Err(bad_input!("unknown parameter `{key}`. {fix}").into());
            }
        };
        *place = Some(value);
    }
    Ok(whose)
}
