//! The routes for runs, users and figures.

use crate::input::Object;
use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{RawQuery, Request, State};
use axum::response::Response;
use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Api;
use super::follow::{Following, Reading};
use super::reply::{Manner, event_stream};
use super::request::{
    Answer, Context, Secrets, Segments, Upload, Whose, header, parse, parse_upload, segments,
    with_idempotency_key,
};
use super::tokens::{Anyone, Caller};
use crate::frontend::web::{Refusal, filter, whole_run_id};
use crate::frontend::{STATS_SINCE, bad_input};
use crate::{Continuation, DEFAULT_TENANT, Plan, Receipt, RunOptions, Stats, input};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "an object")]
struct NewRun {
    goal: String,
    attachments: Option<Vec<Object<Upload>>>,
    output_schema: Option<serde_json::Map<String, Value>>,
    tenant: Option<String>,
    user: Option<String>,
    thread: Option<String>,
    task: Option<String>,
    labels: Option<BTreeMap<String, String>>,
    plan: Option<Object<Plan>>,
    context: Option<Context>,
    credentials: Option<Secrets>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "an object")]
struct Word {
    call_id: Option<String>,
    by: Option<String>,
    reason: Option<String>,
    text: Option<String>,
    happened: Option<bool>,
    /// As they were written, so that a number that would be rounded can be refused.
    arguments: Option<BTreeMap<String, Box<RawValue>>>,
    hold: Option<u32>,
    accept_changes: Option<bool>,
    credentials: Option<Secrets>,
}

pub async fn start(
    State(api): State<Arc<Api>>,
    caller: Anyone,
    headers: HeaderMap,
    request: Request,
) -> Response {
    let answering = async {
        caller.check_may_act()?;
        let NewRun {
            goal,
            tenant,
            user,
            thread,
            task,
            labels,
            plan,
            context,
            credentials,
            attachments,
            output_schema,
        } = parse_upload(request).await?;
        let options = Whose { tenant, user, thread, task, labels, context, credentials }
            .into_options(&headers, caller.scope());
        let options = plan
            .into_iter()
            .map(|it| it.0)
            .fold(with_idempotency_key(options, &headers).goal(goal), RunOptions::plan);
        let mut options =
            output_schema.into_iter().map(Value::from).fold(options, RunOptions::output_schema);
        for (index, upload) in attachments.into_iter().flatten().enumerate() {
            options = options.attach(upload.0.read(index)?);
        }
        api.driver.check_is_open()?;
        let (manner, own) = (Manner::of(&headers), api.clone());
        let work = |follower| async move {
            own.host.try_run(&own.agent, options.followed_by(follower)).await
        };
        manner.answer(&api.host, &caller, api.driver.drive(manner.reports(), work)).await
    };
    caller.answer(answering.await)
}

pub async fn proceed(
    State(api): State<Arc<Api>>,
    caller: Anyone,
    path: Segments<(String, String)>,
    headers: HeaderMap,
    request: Request,
) -> Response {
    let answering = async {
        let (id, action) = segments(path)?;
        match action.as_str() {
            "approve" | "deny" | "resolve" => caller.operator()?.check_may_approve()?,
            "resume" => caller.operator()?.check_is_backend()?,
            "answer" | "cancel" => caller.check_may_act()?,
            _ => {
                return Err(Refusal::new(
                    StatusCode::NOT_FOUND,
                    "a run takes approve, deny, answer, resolve, cancel or resume",
                ));
            }
        }
        check_may_see(&api, &caller, &id).await?;
        let said = continuation(&action, parse(request).await?)?;
        let said = caller.scope().into_iter().fold(said, Continuation::within).served();
        // To end a run takes nothing of its project's, and must work on a server that is stopping.
        let host = if action == "cancel" {
            api.host.clone()
        } else {
            api.driver.check_is_open()?;
            api.host.for_own_run(&id).await.map_err(|error| match (error, caller.scope()) {
                (crate::Error::Input(why), Some(_)) => crate::Error::Host(why),
                (error, _) => error,
            })?
        };
        let manner = Manner::of(&headers);
        let work =
            |follower| async move { host.try_proceed(&id, said.followed_by(follower)).await };
        manner.answer(&api.host, &caller, api.driver.drive(manner.reports(), work)).await
    };
    caller.answer(answering.await)
}

async fn check_may_see(api: &Api, caller: &Anyone, id: &str) -> Answer<()> {
    whole_run_id(id)?;
    if let Some(scope) = caller.scope() {
        api.host.check_within(id, scope).await?;
    }
    Ok(())
}

fn continuation(action: &str, word: Word) -> Answer<Continuation> {
    let Word { call_id, by, reason, text, happened, arguments, hold, accept_changes, credentials } =
        word;
    let said = match (action, text, happened) {
        ("approve", None, None) => Continuation::approve(),
        ("deny", None, None) => Continuation::deny(),
        ("cancel", None, None) => Continuation::cancel(),
        ("resume", None, None) => Continuation::resume(),
        ("answer", Some(text), None) => Continuation::answer(text),
        ("resolve", None, Some(happened)) => Continuation::resolve(happened),
        _ => {
            return Err(bad_input!(
                "answer needs `text`, resolve needs `happened`, and no other route takes either"
            )
            .into());
        }
    };
    let said = arguments.into_iter().flatten().fold(said, |it, (name, value)| it.set(name, value));
    let said = credentials
        .into_iter()
        .flatten()
        .fold(said, |it, (name, value)| it.credential(name, value));
    let said = hold.into_iter().fold(said, Continuation::hold);
    let said = if accept_changes == Some(true) { said.accept_changes() } else { said };
    let said = call_id.into_iter().fold(said, Continuation::call);
    Ok(reason.into_iter().fold(by.into_iter().fold(said, Continuation::by), Continuation::reason))
}

pub async fn list(
    State(api): State<Arc<Api>>,
    _: Caller,
    RawQuery(query): RawQuery,
) -> Answer<Json<Value>> {
    let filter = filter::read(&filter::pairs(query.as_deref()))?;
    let lists_waits = filter.waiting;
    let (runs, next) = filter::page_of_runs(&api.host, filter).await?;
    let runs = if lists_waits { json!(api.host.with_waiting(runs).await?) } else { json!(runs) };
    Ok(Json(json!({ "runs": runs, "next": next })))
}

pub async fn stats(
    State(api): State<Arc<Api>>,
    _: Caller,
    RawQuery(query): RawQuery,
) -> Answer<Json<Stats>> {
    const KEYS: [&str; 3] = ["since", "tenant", "user"];
    let mut pairs = vec![("since".to_owned(), STATS_SINCE.to_owned())];
    pairs.extend(filter::pairs(query.as_deref()));
    if let Some((key, _)) = pairs.iter().find(|(key, _)| !KEYS.contains(&key.as_str())) {
        return Err(bad_input!("unknown filter `{key}`. {}", input::suggest(key, KEYS)).into());
    }
    let filter = filter::read(&pairs)?;
    Ok(Json(api.host.stats_of(filter.since.unwrap_or_default(), filter.tenant, filter.user).await?))
}

pub async fn one(State(api): State<Arc<Api>>, caller: Anyone, id: Segments<String>) -> Response {
    let answering = async {
        let id = segments(id)?;
        check_may_see(&api, &caller, &id).await?;
        Ok(caller.run(&api.host.outcome(&id).await?))
    };
    caller.answer(answering.await)
}

pub async fn events(
    State(api): State<Arc<Api>>,
    caller: Caller,
    id: Segments<String>,
    headers: HeaderMap,
) -> Answer<Response> {
    let id = segments(id)?;
    api.host.summary(whole_run_id(&id)?).await?;
    let seen = header(&headers, "last-event-id").and_then(|it| it.parse().ok());
    Ok(event_stream(
        Following { tail: api.host.tail(&id), seen, live: None, reading: Reading::Events }
            .into_stream(),
        Anyone::Operator(caller),
    ))
}

pub async fn forget(
    State(api): State<Arc<Api>>,
    caller: Caller,
    user: Segments<String>,
    RawQuery(query): RawQuery,
) -> Answer<Json<Receipt>> {
    caller.check_is_backend()?;
    let (mut tenant, mut dry_run) = (DEFAULT_TENANT.to_owned(), false);
    for (key, value) in filter::pairs(query.as_deref()) {
        match (key.as_str(), value.parse()) {
            ("tenant", _) => tenant = value,
            ("dryRun", Ok(flag)) => dry_run = flag,
            _ => {
                return Err(bad_input!(
                    "this takes `tenant`, and `dryRun` as true or false. Nothing was forgotten"
                )
                .into());
            }
        }
    }
    let (host, user) = (&api.host, segments(user)?);
    Ok(Json(if dry_run {
        host.forget_user_dry_run(&tenant, &user).await?
    } else {
        host.forget_user(&tenant, &user).await?
    }))
}
