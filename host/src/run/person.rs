//! What a person says to a run that has stopped, and whether it can be said.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::gate::Ruling;
use super::stop::{Stop, WaitKind};
use super::{Recording, Slot, Tools};
use crate::error::{Error, Result, bad_input, conflict};
use crate::json::to_value;
use crate::progress::{Follower, Progress};
use crate::store::Occasion;
use crate::trace;
use crate::vocabulary::{EventType, StopReason, Verdict};

/// How a stopped run is to go on.
#[derive(Debug, Clone)]
pub struct Continuation {
    word: Word,
    call_id: Option<String>,
    by: Option<String>,
    reason: Option<String>,
    pub(crate) follower: Follower,
    pub(crate) served: bool,
    /// The room that a server has set aside for a run that it resumes by itself.
    pub(crate) slot: Option<Slot>,
}

#[derive(Debug, Clone)]
enum Word {
    Approval(bool),
    Answer(String),
    Resolution(bool),
    Resume,
    /// A resumption that no person asked for.
    Retry,
    Cancel,
}

#[derive(Serialize, Deserialize)]
pub struct Approval {
    pub approved: bool,
    reason: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub text: String,
}

#[derive(Serialize, Deserialize)]
pub struct Resolution {
    pub happened: bool,
    reason: Option<String>,
}

impl Approval {
    pub fn for_agent(&self) -> String {
        with_reason("A person denied this call, so it did not run.", self.reason.as_deref())
    }
}

impl Resolution {
    pub fn for_agent(&self) -> String {
        let outcome = if self.happened { "it took effect" } else { "it did not take effect" };
        with_reason(
            &format!("The call was cut short, and a person confirmed that {outcome}."),
            self.reason.as_deref(),
        )
    }
}

fn with_reason(text: &str, reason: Option<&str>) -> String {
    reason.map_or_else(|| text.to_owned(), |reason| format!("{text} They said: {reason}"))
}

impl Continuation {
    fn new(word: Word) -> Self {
        Self {
            word,
            call_id: None,
            by: None,
            reason: None,
            follower: Follower::default(),
            served: false,
            slot: None,
        }
    }

    /// Lets one held call run, once.
    pub fn approve() -> Self {
        Self::new(Word::Approval(true))
    }

    /// Turns one held call down. The agent is told, and goes on.
    pub fn deny() -> Self {
        Self::new(Word::Approval(false))
    }

    /// Answers the agent's question.
    pub fn answer(text: impl Into<String>) -> Self {
        Self::new(Word::Answer(text.into()))
    }

    /// Says whether a write that is in doubt took effect. It is not run again either way.
    pub fn resolve(happened: bool) -> Self {
        Self::new(Word::Resolution(happened))
    }

    /// Goes on with a run that was interrupted, or that stopped because its model was down.
    pub fn resume() -> Self {
        Self::new(Word::Resume)
    }

    /// As [`resume`](Self::resume), with no person asking. It leaves a run that has been tried too often,
    /// or that a restored store may not know all of.
    pub(crate) fn retry(slot: Option<Slot>) -> Self {
        Self { slot, ..Self::new(Word::Retry) }
    }

    pub(crate) fn occasion(&self) -> Occasion {
        match self.word {
            Word::Resume => Occasion::Resume,
            Word::Retry => Occasion::Automatic,
            _ => Occasion::Decision,
        }
    }

    pub(crate) fn approves(&self) -> bool {
        matches!(self.word, Word::Approval(true))
    }

    /// Ends the run for good. One that this host is driving first finishes a write that is under way.
    pub fn cancel() -> Self {
        Self::new(Word::Cancel)
    }

    /// As [`RunOptions::observer`](crate::RunOptions::observer), for the rest of the run.
    pub fn observer(self, observer: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        Self { follower: Follower::new(observer), ..self }
    }

    pub(crate) fn followed_by(self, follower: Follower) -> Self {
        Self { follower, ..self }
    }

    /// Has a server that starts resume the run, should this one die in it.
    pub(crate) fn served(self) -> Self {
        Self { served: true, ..self }
    }

    /// The run's stop, if this cancels it.
    pub(crate) fn cancellation(&self) -> Option<Stop> {
        let by = self.by.as_ref().map(|name| format!(" by {name}")).unwrap_or_default();
        let why = with_reason(&format!("it was cancelled{by}."), self.reason.as_deref());
        matches!(self.word, Word::Cancel).then(|| Stop::new(StopReason::Cancelled, why))
    }

    /// Names the call. This may be left out only where the run has held just one in all.
    pub fn call(self, id: impl Into<String>) -> Self {
        Self { call_id: Some(id.into()), ..self }
    }

    /// Records who decided.
    pub fn by(self, name: impl Into<String>) -> Self {
        Self { by: Some(name.into()), ..self }
    }

    /// The agent is told the reason for a denial or a resolution.
    pub fn reason(self, text: impl Into<String>) -> Self {
        Self { reason: Some(text.into()), ..self }
    }

    /// The record that this adds to the run. None where there is nothing to resume or cancel.
    pub(crate) fn to_record(&self, run: &Recording) -> Result<Option<(EventType, Value)>> {
        let (id, reason) = (&run.id, self.reason.clone());
        let Some(state) = run.stop_reason else {
            return Err(conflict!(
                "run {id} is going on in another process, so this one did nothing. `bulkhead trace {id}` shows where it stands"
            ));
        };
        let outage = run.outage();
        let has_ended = state.is_final() && outage.is_none();
        let (wanted, kind, said) = match &self.word {
            Word::Cancel if has_ended && state != StopReason::Cancelled => {
                return Err(conflict!("run {id} has ended with {state}, so it can't be cancelled"));
            }
            Word::Cancel => {
                return Ok((!has_ended).then(|| (EventType::Stop, to_value(&self.cancellation()))));
            }
            Word::Resume | Word::Retry => {
                let record = match outage {
                    Some(outage) => Some(json!({ "by": self.by, "retryFrom": outage.from })),
                    None => (state == StopReason::Interrupted).then(|| json!({ "by": self.by })),
                };
                return Ok(record.map(|record| (EventType::Resumed, record)));
            }
            Word::Answer(text) if text.trim().is_empty() => {
                return Err(bad_input!("the answer is blank. Give some text"));
            }
            Word::Answer(text) => (
                WaitKind::Question,
                EventType::QuestionAnswered,
                to_value(&Answer { text: text.clone() }),
            ),
            &Word::Approval(approved) => (
                WaitKind::Approval,
                EventType::ApprovalDecided,
                to_value(&Approval { approved, reason }),
            ),
            &Word::Resolution(happened) => (
                WaitKind::InDoubt,
                EventType::DoubtResolved,
                to_value(&Resolution { happened, reason }),
            ),
        };
        let mut record = json!({ "callId": self.held_call(run, state, wanted)?, "by": self.by });
        if let (Value::Object(record), Value::Object(said)) = (&mut record, said) {
            record.extend(said);
        }
        Ok(Some((kind, record)))
    }

    fn held_call(&self, run: &Recording, state: StopReason, wanted: WaitKind) -> Result<String> {
        let id = &run.id;
        let stops: Vec<Stop> =
            run.of_kind(EventType::Stop).map(trace::parse).collect::<Result<_>>()?;
        let waiting = match (state, stops.last()) {
            (StopReason::Blocked, Some(last)) => &last.waiting,
            (StopReason::Interrupted, _) => {
                return Err(conflict!(
                    "run {id} was interrupted, and waits for nobody. `bulkhead resume {id}` goes on with it"
                ));
            }
            _ => return Err(conflict!("run {id} has ended with {state}, and waits for nobody")),
        };
        let needs = waiting
            .iter()
            .map(|wait| format!("`bulkhead {}` for {}", wait.kind.command(), wait.call_id));
        let needs = needs.collect::<Vec<_>>().join(", and ");

        // Counted over the whole run, or a command that is repeated would land on the next call.
        let ever_held: BTreeSet<&str> = stops
            .iter()
            .flat_map(|stop| &stop.waiting)
            .filter(|wait| wait.kind == wanted)
            .map(|wait| wait.call_id.as_str())
            .collect();
        let call_id = match (self.call_id.as_deref(), ever_held.first()) {
            (Some(named), _) => named,
            (None, Some(only)) if ever_held.len() == 1 => only,
            (None, Some(_)) => {
                return Err(bad_input!(
                    "run {id} has held more than one call, so name the one that you mean with --call, or `callId` over HTTP. It waits on {needs}"
                ));
            }
            (None, None) => {
                return Err(conflict!("run {id} does not wait for that. It waits on {needs}"));
            }
        };
        if waiting.iter().any(|wait| wait.call_id == call_id && wait.kind == wanted) {
            Ok(call_id.to_owned())
        } else if ever_held.contains(call_id) {
            Err(conflict!(
                "{call_id} of run {id} has been decided already. The run now waits on {needs}"
            ))
        } else {
            Err(conflict!("run {id} holds no such call as `{call_id}`. It waits on {needs}"))
        }
    }
}

impl WaitKind {
    fn command(self) -> &'static str {
        match self {
            Self::Approval => "approve` or `deny",
            Self::Question => "answer",
            Self::InDoubt => "resolve",
        }
    }
}

impl Tools {
    /// Turns down an approval that could not be acted on, so that the run stays as it is. The call is
    /// checked again when it starts.
    pub fn check_approval(
        &self,
        run: &Recording,
        kind: EventType,
        record: &Value,
    ) -> Result<(), Error> {
        if kind != EventType::ApprovalDecided || record["approved"] != true {
            return Ok(());
        }
        let held = run.to_run(&[])?.waiting.into_iter().find(|it| record["callId"] == it.call_id);
        let arguments = held.and_then(|it| it.arguments).unwrap_or_default();
        for line in run.of_kind(EventType::PolicyDecision) {
            let ruling: Ruling = trace::parse(line)?;
            if record["callId"] == ruling.call_id
                && let (Verdict::Deny, why) = self.review(&ruling, &arguments)
            {
                return Err(conflict!(
                    "{} was not approved, and did not run: {why}. Put that back, or deny the call",
                    ruling.call_id
                ));
            }
        }
        Ok(())
    }
}
