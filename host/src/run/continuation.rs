//! What a person says to a run that has stopped, and whether it can be said.

use std::collections::BTreeSet;

use super::capacity::Slot;
use super::view::Recording;
use crate::base::error::bad_input;
use crate::base::run_error::RunError;
use crate::base::types::{StopReason, WaitKind};
use crate::storage::journal::{Follower, Progress};
use crate::storage::record::{Record, Response, Resumed, Stop, WaitEnded, with_reason};
use crate::storage::store::Occasion;

/// How a stopped run is to go on.
#[derive(Debug, Clone)]
pub struct Continuation {
    word: Word,
    call_id: Option<String>,
    by: Option<String>,
    reason: Option<String>,
    pub(crate) tenant: Option<String>,
    pub(crate) follower: Follower,
    pub(crate) served: bool,
    /// The room that a server has set aside for a run that it resumes by itself.
    pub(crate) slot: Option<Slot>,
}

#[derive(Debug, Clone)]
enum Word {
    Response(Response),
    Resume,
    /// A resumption that no person asked for.
    Retry,
    Cancel,
}

impl Continuation {
    fn new(word: Word) -> Self {
        let (call_id, by, reason, tenant, follower, served, slot) = Default::default();
        Self { word, call_id, by, reason, tenant, follower, served, slot }
    }

    /// Lets one held call run, once.
    pub fn approve() -> Self {
        Self::new(Word::Response(Response::Approval { approved: true, reason: None }))
    }

    /// Turns one held call down. The agent is told, and goes on.
    pub fn deny() -> Self {
        Self::new(Word::Response(Response::Approval { approved: false, reason: None }))
    }

    /// Answers the agent's question.
    pub fn answer(text: impl Into<String>) -> Self {
        Self::new(Word::Response(Response::Answer { text: text.into() }))
    }

    /// Says whether a write that is in doubt took effect. It is not run again either way.
    pub fn resolve(happened: bool) -> Self {
        Self::new(Word::Response(Response::Resolution { happened, reason: None }))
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
        matches!(self.word, Word::Response(Response::Approval { approved: true, .. }))
    }

    /// Ends the run for good. One that this host is driving first finishes a write that is under way.
    pub fn cancel() -> Self {
        Self::new(Word::Cancel)
    }

    /// As [`RunOptions::observer`](crate::RunOptions::observer), for the rest of the run.
    pub fn observer(self, observer: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        Self { follower: Follower::new(observer), ..self }
    }

    /// As [`observer`](Self::observer), with one that was made beforehand.
    pub fn followed_by(self, follower: Follower) -> Self {
        Self { follower, ..self }
    }

    /// Has a server that starts resume the run, should this one die in it.
    pub fn served(self) -> Self {
        Self { served: true, ..self }
    }

    /// The run's stop, if this cancels it.
    pub(crate) fn cancellation(&self) -> Option<Stop> {
        let by = self.by.as_ref().map(|name| format!(" by {name}")).unwrap_or_default();
        let why = with_reason(format!("it was cancelled{by}."), self.reason.as_deref());
        matches!(self.word, Word::Cancel).then(|| Stop::new(StopReason::Cancelled, why))
    }

    /// Names the call. This may be left out only where the run has held just one in all.
    pub fn call(self, id: impl Into<String>) -> Self {
        Self { call_id: Some(id.into()), ..self }
    }

    /// Goes on only with a run of this tenant's, named by its whole id. Any other counts as not there.
    pub fn tenant(self, tenant: impl Into<String>) -> Self {
        Self { tenant: Some(tenant.into()), ..self }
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
    pub(crate) fn to_record(&self, run: &Recording) -> Result<Option<Record>, RunError> {
        let (run_id, by) = (run.id.clone(), self.by.clone());
        let Some(stop_reason) = run.stop_reason else { return Err(RunError::GoingOn { run_id }) };
        let retry_from = run.outage().map(|outage| outage.from);
        let has_ended = stop_reason.is_final() && retry_from.is_none();
        let mut response = match &self.word {
            Word::Cancel if has_ended && stop_reason != StopReason::Cancelled => {
                return Err(RunError::TooLateToCancel { run_id, stop_reason });
            }
            Word::Cancel => {
                return Ok(self.cancellation().filter(|_| !has_ended).map(Record::from));
            }
            Word::Resume | Word::Retry => {
                let goes_on = retry_from.is_some() || stop_reason == StopReason::Interrupted;
                return Ok(goes_on.then(|| Resumed { by, retry_from }.into()));
            }
            Word::Response(Response::Answer { text }) if text.trim().is_empty() => {
                return Err(bad_input!("the answer is blank. Give some text").into());
            }
            Word::Response(response) => response.clone(),
        };
        if let Response::Approval { reason, .. } | Response::Resolution { reason, .. } =
            &mut response
        {
            reason.clone_from(&self.reason);
        }
        if stop_reason != StopReason::Blocked {
            return Err(RunError::WaitsForNobody { run_id, stop_reason });
        }
        let call_id = self.waiting_call(run, response.kind())?;
        Ok(Some(WaitEnded { call_id, by, response }.into()))
    }

    fn waiting_call(&self, run: &Recording, kind: WaitKind) -> Result<String, RunError> {
        let (run_id, stops) = (run.id.clone(), run.each::<Stop>().collect::<Vec<_>>());
        let waits = stops.last().into_iter().flat_map(|stop| &stop.waiting);
        let waiting: Vec<_> = waits.map(|wait| (wait.call_id.clone(), wait.kind)).collect();
        // Counted over the whole run, or a command that is repeated would land on the next call.
        let all_waits = stops.iter().flat_map(|stop| &stop.waiting);
        let ever_held: BTreeSet<_> =
            all_waits.filter(|it| it.kind == kind).map(|it| &it.call_id).collect();
        let call_id = match (&self.call_id, ever_held.first()) {
            (Some(named), _) => named.clone(),
            (None, Some(only)) if ever_held.len() == 1 => (*only).clone(),
            (None, Some(_)) => return Err(RunError::CallNotNamed { run_id, waiting }),
            (None, None) => return Err(RunError::WaitsForSomethingElse { run_id, waiting }),
        };
        if waiting.contains(&(call_id.clone(), kind)) {
            Ok(call_id)
        } else if ever_held.contains(&call_id) {
            Err(RunError::AlreadyDecided { run_id, call_id, waiting })
        } else {
            Err(RunError::NoSuchCall { run_id, call_id, waiting })
        }
    }
}
