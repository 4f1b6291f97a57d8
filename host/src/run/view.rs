//! A run as its callers see it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Start, WaitKind};
use crate::error::{Result, bad_input};
use crate::event::Event;
use crate::manifest::Limit;
use crate::tool::Bound;
use crate::trace::{self, Facts, Line, Usage};
use crate::vocabulary::{EventType, StopReason};

/// A run's journal, from a store or a bundle, either masked or original.
#[derive(Clone)]
pub struct Recording {
    pub id: String,
    /// Absent while the run is going on.
    pub stop_reason: Option<StopReason>,
    pub lines: Vec<Line>,
}

/// A run, with its trace.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Run {
    pub run_id: String,
    /// Absent while the run is going on.
    pub stop_reason: Option<StopReason>,
    pub answer: Option<String>,
    /// Why it stopped, unless it succeeded.
    pub why: Option<String>,
    /// The limit that stopped it.
    pub limit: Option<Limit>,
    /// Whether it stopped only because its model was down, so that it can be resumed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub resumable: bool,
    /// What it needs from a person, if it is blocked.
    pub waiting: Vec<Waiting>,
    pub goal: String,
    pub tenant: String,
    pub user: Option<String>,
    pub thread: Option<String>,
    pub labels: BTreeMap<String, String>,
    /// The eval case that this is a run of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_case: Option<String>,
    /// The path of the manifest that it was started with, as it was given.
    pub manifest: Option<String>,
    pub agent: String,
    pub grants: Vec<String>,
    pub started_at: Timestamp,
    pub usage: Usage,
    /// Digests of the components, instructions, tool schemas and policy, and the model's name and parameters.
    pub versions: Value,
    /// Whether only its outline is left, since it had read an entry that was forgotten.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub erased: bool,
    pub events: Vec<Event>,
    #[serde(skip)]
    pub(crate) traceparent: Option<String>,
}

/// What a run's view takes from its first record. An erased run and a transcript lack most of it.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Heading {
    goal: String,
    tenant: String,
    user: Option<String>,
    thread: Option<String>,
    labels: BTreeMap<String, String>,
    eval_case: Option<String>,
    manifest: Option<String>,
    traceparent: Option<String>,
    agent: Value,
    versions: Value,
    erased: bool,
}

/// One thing that a blocked run needs from a person.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Waiting {
    pub call_id: String,
    pub kind: WaitKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    /// As the tool will get them, with those that the host fills.
    pub arguments: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub question: Option<String>,
    pub why: String,
}

impl Recording {
    pub fn of_kind(&self, kind: EventType) -> impl DoubleEndedIterator<Item = &Line> {
        self.lines.iter().filter(move |line| line.kind == kind)
    }

    pub fn first(&self) -> Result<&Line> {
        let first = self.lines.first().filter(|line| line.kind == EventType::RunStarted);
        first.ok_or_else(|| bad_input!("run {} is damaged: its first record is missing", self.id))
    }

    pub fn start(&self) -> Result<Start> {
        trace::parse(self.first()?)
    }

    /// The `stop` record, if the run has not gone on or died since.
    pub fn last_stop(&self) -> Option<&Line> {
        self.lines.last().filter(|line| line.kind == EventType::Stop)
    }

    /// The outcome comes from these records, and the events from `shown`. Data is read loosely,
    /// since a user's own pattern can mask any part of it.
    pub fn to_run(&self, shown: &[Line]) -> Result<Run> {
        let start: Heading = trace::parse(self.first()?)?;
        let stop: Value = self.last_stop().map(trace::parse).transpose()?.unwrap_or_default();
        let decision: Value = self
            .of_kind(EventType::Decision)
            .next_back()
            .map(trace::parse)
            .transpose()?
            .unwrap_or_default();
        let mut usage = Usage::default();
        for line in self.of_kind(EventType::ModelCall) {
            usage.add(Facts::of(line.kind, &line.data).usage());
        }

        let died = self.stop_reason.is_some() && self.last_stop().is_none();
        let erased = start.erased;
        let why_erased = erased.then(|| {
            "it had read an entry that was forgotten, so only its outline is left".to_owned()
        });
        Ok(Run {
            erased,
            resumable: self.outage().is_some(),
            run_id: self.id.clone(),
            stop_reason: self.stop_reason,
            answer: text(&decision["answer"]).filter(|_| {
                self.stop_reason == Some(StopReason::Success) && decision["kind"] == "answer"
            }),
            why: why_erased
                .or(text(&stop["why"]))
                .or(died.then(|| "its process ended before it did".to_owned())),
            limit: stop["limit"].as_str().and_then(|name| name.parse().ok()),
            waiting: items(&stop["waiting"])
                .filter_map(|wait| self.waiting(wait, &decision))
                .collect(),
            goal: start.goal,
            tenant: start.tenant,
            user: start.user,
            thread: start.thread,
            labels: start.labels,
            eval_case: start.eval_case,
            manifest: start.manifest,
            traceparent: start.traceparent,
            agent: text(&start.agent["name"]).unwrap_or_default(),
            grants: items(&start.agent["grants"]).filter_map(text).collect(),
            started_at: self.first()?.at,
            usage,
            versions: start.versions,
            events: trace::with_inferred(
                shown.iter().filter_map(|line| Event::of(&self.id, line)).collect(),
            ),
        })
    }

    /// A held call is always one of the last decision's.
    fn waiting(&self, wait: &Value, decision: &Value) -> Option<Waiting> {
        let call = items(&decision["calls"]).find(|call| call["callId"] == wait["callId"]);
        let arguments = call.map(|call| {
            let mut rulings =
                self.of_kind(EventType::PolicyDecision).rev().flat_map(trace::parse::<Value>);
            let ruling =
                rulings.find(|ruling| ruling["callId"] == wait["callId"]).unwrap_or_default();
            Bound::deserialize(&ruling["bound"])
                .unwrap_or_default()
                .apply(&call["arguments"])
                .into_owned()
        });
        Some(Waiting {
            call_id: text(&wait["callId"])?,
            kind: wait["kind"].as_str()?.parse().ok()?,
            tool: call.and_then(|call| text(&call["tool"])),
            arguments,
            question: text(&decision["question"]),
            why: text(&wait["why"])?,
        })
    }
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
