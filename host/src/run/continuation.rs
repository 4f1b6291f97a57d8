//! What a person says to a run that has stopped, and whether it can be said.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::approval::Edit;
use super::capacity::Slot;
use super::control::{Cancellation, has_an_open_write};
use super::scope::TokenScope;
use super::view::Recording;
use crate::base::error::bad_input;
use crate::base::run_error::RunError;
use crate::base::secret::RunCredentials;
use crate::base::time;
use crate::base::types::{StopReason, WaitKind};
use crate::storage::journal::{Follower, Progress};
use crate::storage::record::{
    Amendment, Record, Response, Resumed, ShownStop, Stop, ToolResult, WaitEnded, Withheld,
    split_call_id, with_reason,
};
use crate::storage::store::{Occasion, Request, Store};

const CANCEL_IN_DOUBT: &str =
    "cancel a run while it is unknown whether one of its writes took effect";

/// How a stopped run is to go on.
#[derive(Debug, Clone)]
pub struct Continuation {
    word: Word,
    call_id: Option<String>,
    by: Option<String>,
    reason: Option<String>,
    edits: Vec<(String, Edit)>,
    hold: Option<u32>,
    pub(crate) accepts_changes: bool,
    pub(crate) tenant: Option<String>,
    pub(crate) scope: Option<TokenScope>,
    pub(crate) follower: Follower,
    pub(crate) served: bool,
    pub(crate) credentials: RunCredentials,
    /// The idempotency key of the chat message that this answer is.
    pub(crate) request: Option<Request>,
    /// The room that a server has set aside for a run that it resumes by itself.
    pub(crate) slot: Option<Slot>,
    /// Whether a parent passes on what was said to it, and checked then.
    pub(crate) is_relayed: bool,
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
        let (edits, hold, accepts_changes, scope, credentials, request) = Default::default();
        Self {
            word,
            call_id,
            by,
            reason,
            edits,
            hold,
            accepts_changes,
            tenant,
            scope,
            follower,
            served,
            credentials,
            request,
            slot,
            is_relayed: false,
        }
    }

    /// Lets one held call run, once.
    pub fn approve() -> Self {
        Self::new(Word::Response(Response::approval(true)))
    }

    /// Turns one held call down. The agent is told, and goes on.
    pub fn deny() -> Self {
        Self::new(Word::Response(Response::approval(false)))
    }

    /// For an eval case, which does not wait for the time to pass.
    pub(crate) fn expire() -> Self {
        Self::new(Word::Response(Response::Approval {
            approved: false,
            reason: None,
            amendment: Amendment::default(),
            expired: true,
        }))
    }

    /// Answers the agent's question.
    pub fn answer(text: impl Into<String>) -> Self {
        Self::new(Word::Response(Response::Answer { text: text.into() }))
    }

    /// Says whether a write that is in doubt took effect. It is not run again either way.
    pub fn resolve(happened: bool) -> Self {
        Self::new(Word::Response(Response::Resolution { happened, reason: None }))
    }

    /// Goes on with a run that was interrupted, that stopped because its model was down, or whose held call has expired.
    pub fn resume() -> Self {
        Self::new(Word::Resume)
    }

    /// As [`resume`](Self::resume), with no person asking. It leaves a run that has been tried too often,
    /// or that a restored store may not know all of.
    pub(crate) fn retry(slot: Option<Slot>) -> Self {
        Self { slot, ..Self::new(Word::Retry) }
    }

    /// The same, said to a child about this call of its own.
    pub(super) fn for_child(&self, call_id: &str) -> Self {
        Self { scope: None, ..self.clone() }.call(call_id)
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

    /// As [`cancellation`](Self::cancellation), for a run that is being driven, and so can't be checked beforehand.
    pub(crate) fn cancellation_under_way(&self) -> Option<Cancellation> {
        Some(Cancellation { stop: self.cancellation()?, spares_a_doubt: self.scope.is_some() })
    }

    /// Names the call. This may be left out only where the run has held just one in all.
    pub fn call(self, id: impl Into<String>) -> Self {
        Self { call_id: Some(id.into()), ..self }
    }

    /// Goes on only with a run of this tenant's, named by its whole id. Any other counts as not there.
    pub fn tenant(self, tenant: impl Into<String>) -> Self {
        Self { tenant: Some(tenant.into()), ..self }
    }

    /// Says it with a user's token, which can only answer or cancel a run that it may see. It can't cancel a write in doubt.
    pub fn within(self, scope: &TokenScope) -> Self {
        Self { scope: Some(scope.clone()), by: Some("the user".to_owned()), ..self }
    }

    fn check_scope(&self, run: &Recording) -> Result<(), RunError> {
        self.fresh_credentials()?.check()?;
        let Some(scope) = &self.scope else { return Ok(()) };
        let what = match &self.word {
            Word::Cancel if !has_an_open_write(&run.lines) => return Ok(()),
            Word::Cancel => CANCEL_IN_DOUBT,
            Word::Response(Response::Answer { .. }) if scope.may_steer(&*run.start()?) => {
                return Ok(());
            }
            Word::Response(Response::Answer { .. }) => {
                "answer a run that has more tools than it does, or another goal, plan or context"
            }
            _ => "approve, deny, resolve or resume",
        };
        Err(RunError::NotAllowed { what: what.to_owned() })
    }

    /// A user's token can't cancel a tree while one of its children has a write in doubt.
    pub(crate) async fn check_spares_children(
        &self,
        store: &Store,
        root: &str,
    ) -> Result<(), RunError> {
        if self.scope.is_some() && store.has_an_open_write_below(root).await? {
            return Err(RunError::NotAllowed { what: CANCEL_IN_DOUBT.to_owned() });
        }
        Ok(())
    }

    /// Replaces the run's [credential](crate::RunOptions::credential) of this name, which may have expired while it waited.
    pub fn credential(mut self, name: impl Into<String>, value: impl AsRef<str>) -> Self {
        self.credentials.set(name.into(), value.as_ref());
        self
    }

    /// Under a user's token, those are the token's.
    pub(crate) fn fresh_credentials(&self) -> Result<&RunCredentials, RunError> {
        match &self.scope {
            Some(_) if !self.credentials.is_empty() => Err(TokenScope::only_the_backend_gives()),
            Some(scope) => Ok(&scope.credentials),
            None => Ok(&self.credentials),
        }
    }

    /// Records who decided.
    pub fn by(self, name: impl Into<String>) -> Self {
        Self { by: Some(name.into()), ..self }
    }

    /// Approves the call with another value for an argument that the policy has as `editable`.
    pub fn set(mut self, argument: impl Into<String>, value: impl Serialize) -> Self {
        // What can't be written as JSON is refused as an empty text is.
        self.edits
            .push((argument.into(), Edit::Json(serde_json::to_string(&value).unwrap_or_default())));
        self
    }

    /// As [`set`](Self::set), for what a person has typed: text where the argument is text, and else JSON.
    pub fn set_typed(mut self, argument: impl Into<String>, typed: impl Into<String>) -> Self {
        self.edits.push((argument.into(), Edit::Typed(typed.into())));
        self
    }

    /// Approves the call for its tool as that is now, though the manifest or the component has changed since it was held.
    pub fn accept_changes(self) -> Self {
        Self { accepts_changes: true, ..self }
    }

    /// Approves only the [hold](crate::Waiting::hold) that the person was shown. If another approver was first, and
    /// the call was then held for a new reason, this one does not override that unseen.
    pub fn hold(self, number: u32) -> Self {
        Self { hold: Some(number), ..self }
    }

    /// The agent is told the reason: for an approval, only in later turns.
    pub fn reason(self, text: impl Into<String>) -> Self {
        Self { reason: Some(text.into()), ..self }
    }

    /// Whatever the run.
    pub(crate) fn check(&self) -> Result<(), RunError> {
        if !self.approves()
            && (self.accepts_changes || self.hold.is_some() || !self.edits.is_empty())
        {
            let why =
                bad_input!("only an approval can edit a call, accept a change or name a hold");
            return Err(why.into());
        }
        Ok(())
    }

    /// The record that this adds to the run. None where there is nothing to resume or cancel.
    pub(crate) fn to_record(&self, run: &Recording) -> Result<Option<Record>, RunError> {
        let (run_id, by) = (run.id.clone(), self.by.clone());
        let Some(stop_reason) = run.stop_reason else { return Err(RunError::GoingOn { run_id }) };
        self.check_scope(run)?;
        let retry_from = run.outage().map(|outage| outage.from);
        let has_ended = run.has_ended();
        let mut response = match &self.word {
            Word::Cancel if has_ended && stop_reason != StopReason::Cancelled => {
                return Err(RunError::TooLateToCancel { run_id, stop_reason });
            }
            Word::Cancel => {
                return Ok(self.cancellation().filter(|_| !has_ended).map(Record::from));
            }
            Word::Resume | Word::Retry => {
                let waits = run.last_stop().map(ShownStop::of).unwrap_or_default().waiting;
                let has_expired =
                    waits.iter().filter_map(|it| it.expires_at).any(|at| at <= time::now());
                let goes_on =
                    retry_from.is_some() || has_expired || stop_reason == StopReason::Interrupted;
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
        if self.approves() {
            self.check_has_not_expired(run)?;
        }
        if stop_reason != StopReason::Blocked {
            return Err(RunError::WaitsForNobody { run_id, stop_reason });
        }
        let call_id = self.waiting_call(run, response.kind())?;
        if let Response::Approval { approved: true, amendment, .. } = &mut response
            && split_call_id(&call_id).is_none()
        {
            if let Some(shown) = self.hold {
                check_hold(run, &call_id, shown)?;
            }
            *amendment = run.amended(&call_id, &self.edits)?;
        }
        Ok(Some(WaitEnded { call_id, by, response }.into()))
    }

    /// The answer is the same whether or not the run has gone on without the call.
    fn check_has_not_expired(&self, run: &Recording) -> Result<(), RunError> {
        let waits = run
            .each::<Stop>()
            .flat_map(|stop| stop.waiting)
            .filter(|it| it.kind == WaitKind::Approval);
        let meant = waits.filter(|it| self.call_id.as_ref().is_none_or(|id| *id == it.call_id));
        let mut meant: BTreeMap<_, _> = meant.map(|it| (it.call_id, it.expires_at)).collect();
        let Some((call_id, Some(at))) = meant.pop_first().filter(|_| meant.is_empty()) else {
            return Ok(());
        };
        let was_settled = run
            .each::<ToolResult>()
            .any(|it| it.call_id == call_id && !matches!(it.withheld, Some(Withheld::Expired)))
            || run.has_begun(&call_id)
            // The child knows, and is asked in its turn.
            || (split_call_id(&call_id).is_some() && run.each::<WaitEnded>().any(|it| it.call_id == call_id));
        if at <= time::now() && !was_settled {
            return Err(RunError::Expired { run_id: run.id.clone(), call_id, at });
        }
        Ok(())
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

fn check_hold(run: &Recording, call_id: &str, shown: u32) -> Result<(), RunError> {
    // Store format 1 could hold a call with no ruling that says so.
    let (hold, call_id) = (run.times_held(call_id).max(1), call_id.to_owned());
    match shown {
        _ if shown == hold => Ok(()),
        1.. if shown < hold => {
            let why = run.ruling(&call_id).unwrap_or_default().why;
            Err(RunError::HeldAgain { call_id, why, hold })
        }
        _ => Err(bad_input!("{call_id} has no hold {shown}. It waits in hold {hold}").into()),
    }
}
