//! A run as its callers see it.

use crate::base::secret::Redactor;
use crate::storage::store::{RunSummary, Store, StoredRun};
use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use crate::base::attachment::AttachmentRef;
use crate::base::error::{Result, bad_input};
use crate::base::manifest::Limit;
use crate::base::types::{EventType, StopReason, WaitKind};
use crate::storage::journal::{self, Event};
use crate::storage::record::{
    Amendment, ChildsWait, Citation, Data, Decision, Delegated, ENCODING, Heading, Line, Ruling,
    ShownStop, Start, ToolCall, ToolStarted, TotalSoFar, Usage, Wait, WaitEnded,
};

/// Ten random bytes: short enough to type, and too long to be masked as a card number.
pub fn new_run_id() -> String {
    format!("{:020x}", rand::random::<u128>() >> 48)
}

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
    /// The answer as JSON, for a run with an output schema.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Value>,
    /// What the answer cites as `[^ID]`, as far as the run or its thread has read it.
    pub citations: Vec<Citation>,
    /// The other ids that it cites.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub made_up_citations: Vec<String>,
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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<AttachmentRef>,
    pub tenant: String,
    pub user: Option<String>,
    pub thread: Option<String>,
    pub labels: BTreeMap<String, String>,
    /// The eval case that this is a run of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_case: Option<String>,
    /// The run that delegated to this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_run_id: Option<String>,
    /// The runs that it has delegated to. Its `usage` has theirs in it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub child_run_ids: Vec<String>,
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
    #[cfg_attr(not(feature = "telemetry"), allow(dead_code))]
    pub(crate) traceparent: Option<String>,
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
    /// As the tool will get them, with those that the host fills and an approver's edits.
    pub arguments: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub question: Option<String>,
    pub why: String,
    /// From then on the call can't run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Timestamp>,
    /// Where each of its tool's totals stands. In a trace, that is when it was held.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub totals: Vec<TotalSoFar>,
    /// The arguments that an approver may change.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub editable: Vec<String>,
    /// How often it has been held, for a call that may be [held again](crate::Continuation::hold) after an approval.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold: Option<u32>,
    /// The run whose call or question it is, if that is one below this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub child_run_id: Option<String>,
}

impl Recording {
    /// With the originals in place of the masks.
    pub fn unsealed(stored: &StoredRun, redactor: &Redactor) -> Result<Self> {
        let RunSummary { run_id, stop_reason, .. } = &stored.summary;
        let lines = journal::originals(run_id, &stored.records, redactor)?;
        Ok(Self { id: run_id.clone(), stop_reason: *stop_reason, lines })
    }

    /// The runs below it, each after its parent and with their originals.
    pub async fn below(&self, store: &Store, redactor: &Redactor) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        if self.of_kind(EventType::Delegated).next().is_some() {
            for id in store.below(&self.id).await? {
                all.push(Self::unsealed(&store.run(&id).await?, redactor)?);
            }
        }
        Ok(all)
    }

    pub fn of_kind(&self, kind: EventType) -> impl DoubleEndedIterator<Item = &Line> {
        self.lines.iter().filter(move |line| line.kind == kind)
    }

    /// Leaves out what can't be read, as in an erased run.
    pub fn each<T: Data>(&self) -> impl DoubleEndedIterator<Item = T> {
        self.lines.iter().filter(|line| T::KINDS.contains(&line.kind)).flat_map(Line::read)
    }

    fn first(&self) -> Result<&Line> {
        let first = self.lines.first().filter(|line| line.kind == EventType::RunStarted);
        first.ok_or_else(|| bad_input!("run {} is damaged: its first record is missing", self.id))
    }

    pub fn start(&self) -> Result<Arc<Start>> {
        let start: Arc<Start> = self.first()?.read()?;
        if start.encoding > ENCODING {
            return Err(bad_input!(
                "run {} is from a newer version of Bulkhead. Upgrade Bulkhead",
                self.id
            ));
        }
        Ok(start)
    }

    /// The `stop` record, if the run has not gone on or died since.
    pub fn last_stop(&self) -> Option<&Line> {
        self.lines.last().filter(|line| line.kind == EventType::Stop)
    }

    /// Whether nothing can make it go on.
    pub fn has_ended(&self) -> bool {
        self.stop_reason.is_some_and(StopReason::is_final) && self.outage().is_none()
    }

    /// Whether the call may have had an effect: it is a write that was started, or it went to a delegate.
    pub fn has_begun(&self, call_id: &str) -> bool {
        self.each::<ToolStarted>().any(|it| it.call_id == call_id)
            || self.each::<Delegated>().any(|it| it.call_id == call_id)
    }

    pub fn last_decision(&self) -> Option<Decision> {
        self.of_kind(EventType::Decision).next_back()?.read().ok()
    }

    /// A held call is always one of the last decision's.
    pub fn held_call(&self, id: &str) -> Option<ToolCall> {
        let Decision::Call { calls } = self.last_decision()? else { return None };
        calls.into_iter().find(|call| call.id == id)
    }

    pub fn ruling(&self, call_id: &str) -> Option<Ruling> {
        self.each::<Ruling>().rfind(|ruling| ruling.call_id == call_id)
    }

    pub fn times_held(&self, call_id: &str) -> u32 {
        self.each::<Ruling>()
            .map(|ruling| u32::from(ruling.call_id == call_id && ruling.holds()))
            .sum()
    }

    /// That of the call's last approval.
    pub fn amendment(&self, call_id: &str) -> Amendment {
        let mut said = self.each::<WaitEnded>().filter(|it| it.call_id == call_id).rev();
        said.find_map(|it| it.response.approved().cloned()).unwrap_or_default()
    }

    /// The outcome comes from these records, and the events from `shown`.
    pub fn to_run(&self, shown: &[Line]) -> Result<Run> {
        let start: Box<Heading> = self.first()?.read()?;
        let ShownStop { why, limit, waiting, citations, made_up_citations } =
            self.last_stop().map(ShownStop::of).unwrap_or_default();
        let (mut usage, decision) = (Usage::default(), self.last_decision());
        self.lines.iter().for_each(|line| usage.add(line.usage()));

        let died = self.stop_reason.is_some() && self.last_stop().is_none();
        let why_erased = start.erased.then(|| {
            "it had read an entry that was forgotten, so only its outline is left".to_owned()
        });
        let answer = match (decision, self.stop_reason) {
            (Some(Decision::Answer { answer }), Some(StopReason::Success)) => Some(answer),
            _ => None,
        };
        Ok(Run {
            erased: start.erased,
            resumable: self.outage().is_some(),
            run_id: self.id.clone(),
            stop_reason: self.stop_reason,
            waiting: self.waiting(waiting),
            output: answer
                .as_deref()
                .filter(|_| start.output_schema.is_some())
                .and_then(|it| super::output::parse(it).ok()),
            answer,
            citations,
            made_up_citations,
            attachments: start.attachments,
            why: why_erased.or(why).or(died.then(|| "its process ended before it did".to_owned())),
            limit,
            goal: start.goal,
            tenant: start.tenant,
            user: start.user,
            thread: start.thread,
            labels: start.labels,
            eval_case: start.eval_case,
            parent_run_id: start.parent.map(|it| it.run_id),
            child_run_ids: self.each::<Delegated>().map(|it| it.child_run_id).collect(),
            manifest: start.manifest,
            traceparent: start.traceparent,
            agent: start.agent.name,
            grants: start.agent.grants,
            started_at: self.first()?.at,
            usage,
            versions: start.versions,
            events: journal::Inference::default()
                .add_to(shown.iter().filter_map(|line| Event::of(&self.id, line)).collect()),
        })
    }

    pub fn waiting(&self, waits: Vec<Wait>) -> Vec<Waiting> {
        let decision = waits.first().and_then(|_| self.last_decision());
        waits.into_iter().map(|wait| self.describe(wait, decision.as_ref())).collect()
    }

    fn describe(
        &self,
        Wait { call_id, kind, why, expires_at, child }: Wait,
        decision: Option<&Decision>,
    ) -> Waiting {
        if let Some(ChildsWait {
            child_run_id,
            tool,
            arguments,
            question,
            totals,
            editable,
            hold,
        }) = child.map(|it| *it)
        {
            let child_run_id = Some(child_run_id);
            return Waiting {
                call_id,
                kind,
                tool,
                arguments,
                question,
                why,
                expires_at,
                totals,
                editable,
                hold,
                child_run_id,
            };
        }
        let (call, question) = match decision {
            Some(Decision::Call { calls }) => (calls.iter().find(|call| call.id == call_id), None),
            Some(Decision::Ask { question, .. }) => (None, Some(question.clone())),
            _ => (None, None),
        };
        let (ruling, amendment) =
            (self.ruling(&call_id).unwrap_or_default(), self.amendment(&call_id));
        let bound = amendment.accepted.as_ref().map_or(&ruling.bound, |it| &it.bound);
        let arguments = call.map(|it| bound.apply(&amendment.apply(&it.arguments)).into_owned());
        let terms = ruling.hold.filter(|_| kind == WaitKind::Approval).unwrap_or_default();
        Waiting {
            tool: call.map(|it| it.tool.clone()),
            hold: terms.may_recur.then(|| self.times_held(&call_id)),
            totals: terms.totals,
            editable: terms.editable,
            call_id,
            kind,
            arguments,
            question,
            why,
            expires_at,
            child_run_id: None,
        }
    }
}

impl Run {
    /// Whether this is a whole id. Where a run is named, `last` and the start of an id also name one.
    pub fn is_whole_id(text: &str) -> bool {
        text.len() == 20 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
    }
}
