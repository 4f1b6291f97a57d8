//! One run's page, and what a person says to it there.

use crate::frontend::web::driver::Reports;
use std::sync::Arc;

use askama::Template;
use axum::Form;
use axum::extract::{Path, Query, State};
use axum::response::Redirect;
use serde::Deserialize;
use serde_json::Value;

use super::Dashboard;
use super::page::{Page, Shown, number, state, when};
use crate::frontend::present::event::{describe, field};
use crate::frontend::present::{self, text};
use crate::frontend::web::whole_run_id;
use crate::{
    Comparison, Continuation, Event, EventType, Host, Result, Run, RunRef, RunSummary, WaitKind,
};

const EVENTS_ON_A_PAGE: usize = 300;
/// `bulkhead trace --json` has the rest.
const MAX_JSON_CHARS: usize = 6000;

#[derive(Deserialize)]
pub struct View {
    view: Option<String>,
    from: Option<u32>,
}

#[derive(Template)]
#[template(path = "run.html")]
struct RunPage {
    run: Run,
    summary: RunSummary,
    held: Result<Vec<WaitCard>>,
    comparison: Comparison,
    as_wrapper: bool,
    rows: Vec<Row>,
    next: Option<usize>,
}

/// One event on the timeline.
struct Row {
    key: usize,
    /// Set on a step's first event.
    opens_step: Option<u32>,
    source: &'static str,
    label: &'static str,
    lines: Vec<String>,
    /// For a packet: each entry's id and reason, and whether it is included.
    memory: Vec<(String, String, bool)>,
    took: Option<String>,
    /// Where its bar starts, and its length, in percent.
    bar: (f64, f64),
    json: String,
}

/// What a person decides on. Nothing of it is masked or cut, and no character of it is invisible.
#[derive(Template)]
#[template(path = "held.html")]
pub struct WaitCard {
    run_id: String,
    call_id: String,
    kind: WaitKind,
    tool: String,
    /// The call's arguments, or the question.
    subject: String,
    why: String,
    expires: Option<String>,
    hold: Option<u32>,
}

impl askama::filters::HtmlSafe for WaitCard {}

impl WaitCard {
    pub async fn in_run(host: &Host, run_id: &str) -> Result<Vec<Self>> {
        let held = host.outcome(run_id).await?.waiting.into_iter().map(|it| Self {
            run_id: run_id.to_owned(),
            call_id: it.call_id,
            kind: it.kind,
            tool: text::line(&it.tool.unwrap_or_default()),
            subject: text::block(
                &it.question.unwrap_or_else(|| format!("{:#}", it.arguments.unwrap_or_default())),
            ),
            why: text::line(&it.why),
            expires: it.expires_at.map(|at| at.strftime("%F %T UTC").to_string()),
            hold: it.hold,
        });
        Ok(held.collect())
    }
}

/// It changes whenever the run's page would.
fn version_of(summary: &RunSummary) -> String {
    format!("{}-{}", summary.records, state(summary.stop_reason))
}

pub async fn version(
    State(dashboard): State<Arc<Dashboard>>,
    Path(id): Path<String>,
) -> Shown<String> {
    Ok(version_of(&dashboard.host.summary(whole_run_id(&id)?).await?))
}

pub async fn page(
    State(dashboard): State<Arc<Dashboard>>,
    Path(id): Path<String>,
    Query(view): Query<View>,
) -> Shown {
    let host = &dashboard.host;
    let summary = host.summary(whole_run_id(&id)?).await?;
    let run = host.trace(&RunRef::Stored(id.clone())).await?;
    let held = if run.waiting.is_empty() || run.eval_case.is_some() {
        Ok(Vec::new())
    } else {
        WaitCard::in_run(host, &id).await
    };
    let from = view.from.unwrap_or(0) as usize;
    let page = RunPage {
        comparison: run.compare(),
        as_wrapper: view.view.is_some_and(|it| it == "wrapper"),
        rows: rows(&run, from),
        next: Some(from + EVENTS_ON_A_PAGE).filter(|next| *next < run.events.len()),
        run,
        summary,
        held,
    };
    Page::new(format!("Run {id}"), &page)
}

fn rows(run: &Run, from: usize) -> Vec<Row> {
    // A wait for a person is left out of the scale, or it would be all there is to see.
    let (mut ends, mut elapsed, mut before) = (Vec::new(), 0.0, Some(run.started_at));
    for event in &run.events {
        elapsed +=
            before.map_or(0.0, |before| event.at.duration_since(before).as_millis_f64().max(0.0));
        before = (event.kind != EventType::Stop).then_some(event.at);
        ends.push(elapsed);
    }
    let percent = |millis: f64| 100.0 * millis / elapsed.max(f64::EPSILON);
    let row = |(key, event): (usize, &Event)| {
        let (data, took) = (event.data(), event.duration_ms.unwrap_or(0.0).min(ends[key]));
        let stop = || {
            (
                "stop",
                [&data["stopReason"], &data["why"]]
                    .into_iter()
                    .filter(|it| !it.is_null())
                    .map(field)
                    .collect(),
            )
        };
        let (label, mut lines) = describe(event, &data).unwrap_or_else(stop);
        let memory =
            if event.kind == EventType::ContextBuilt { packet_memory(&data) } else { Vec::new() };
        lines.retain(|line| {
            memory.is_empty() || !(line.starts_with("memory: ") || line.starts_with("left out: "))
        });
        let json = format!("{data:#}");
        let cut =
            json.char_indices().nth(MAX_JSON_CHARS).map(|(at, _)| format!("{}…", &json[..at]));
        Row {
            key,
            opens_step: (key == from || run.events[key - 1].step != event.step)
                .then_some(event.step),
            source: event.source.as_str(),
            label,
            lines,
            memory,
            took: event.duration_ms.map(present::duration),
            bar: (percent(ends[key] - took).min(99.0), percent(took).max(1.0)),
            json: text::block(&cut.unwrap_or(json)),
        }
    };
    run.events.iter().enumerate().skip(from).take(EVENTS_ON_A_PAGE).map(row).collect()
}

fn packet_memory(packet: &Value) -> Vec<(String, String, bool)> {
    let each = |key: &str, is_included| {
        packet[key]
            .as_array()
            .into_iter()
            .flatten()
            .map(move |it| (field(&it["ref"]), field(&it["reason"]), is_included))
    };
    each("memoryReasons", true).chain(each("omittedRefs", false)).collect()
}

#[derive(Deserialize)]
pub struct Said {
    action: Action,
    call: Option<String>,
    hold: Option<u32>,
    #[serde(default)]
    text: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Approve,
    Deny,
    Answer,
    Happened,
    NotHappened,
    Resume,
}

/// Answers once the word is stored. The run goes on, and its page follows it.
pub async fn decide(
    State(dashboard): State<Arc<Dashboard>>,
    Path(id): Path<String>,
    Form(said): Form<Said>,
) -> Shown<Redirect> {
    let word = match said.action {
        Action::Approve => said.hold.into_iter().fold(Continuation::approve(), Continuation::hold),
        Action::Deny => Continuation::deny(),
        Action::Answer => Continuation::answer(&said.text),
        Action::Happened => Continuation::resolve(true),
        Action::NotHappened => Continuation::resolve(false),
        Action::Resume => Continuation::resume(),
    };
    let word = said.call.into_iter().fold(word.by("the dashboard"), Continuation::call);
    let word = if said.text.trim().is_empty() { word } else { word.reason(said.text) };
    let page = format!("/{}/runs/{id}", dashboard.token);
    let host = dashboard.host.for_run(whole_run_id(&id)?).await?;
    let going_on =
        |follower| async move { host.try_proceed(&id, word.followed_by(follower)).await };
    dashboard.driver.check_is_open()?;
    dashboard.driver.drive(Reports::Nothing, going_on).next().await?;
    Ok(Redirect::to(&page))
}
