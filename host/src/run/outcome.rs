//! What came of a run that is one call, in words that its caller can give to a model.

use serde::Serialize;

use super::claim;
use super::view::Recording;
use crate::base::names::named_enum;
use crate::base::time;
use crate::base::types::{StopReason, ToolStatus, WaitKind};
use crate::storage::record::{
    Stop, ToolResult, Withheld, call_id, reason_in, with_note, with_reason,
};

named_enum! {
    /// How a call from an agent that runs elsewhere stands.
    #[non_exhaustive]
    pub enum CallStatus as "status of a call" {
        Ok = "ok",
        Error = "error",
        Refused = "refused",
        /// It waits for a person, or is still going on.
        Pending = "pending",
    }
}

/// What came of one call, or that it is pending.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct CallOutcome {
    pub run_id: String,
    /// Set while it is pending. An approver names it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call_id: Option<String>,
    pub status: CallStatus,
    /// Absent while it is pending. Of the host's own words, it has none that are only for an operator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
    /// What a person has to do, if it waits for one.
    #[serde(skip)]
    pub waits_for: Option<WaitKind>,
    /// The run whose call this one repeats.
    #[serde(skip)]
    pub(crate) repeats: Option<String>,
    /// Whether its run has read untrusted content.
    #[serde(skip)]
    pub(crate) is_tainted: bool,
}

impl Recording {
    pub fn call_outcome(&self) -> CallOutcome {
        let (id, stop) = (call_id(1), self.last_stop().and_then(|line| line.read::<Stop>().ok()));
        let (call_id, content, waits_for, repeats) = Default::default();
        let blank = CallOutcome {
            run_id: self.id.clone(),
            status: CallStatus::Pending,
            call_id,
            content,
            waits_for,
            repeats,
            is_tainted: false,
        };
        let ended =
            |status, content| CallOutcome { status, content: Some(content), ..blank.clone() };

        let Some(stop) = stop.as_ref().filter(|it| it.reason.is_final()) else {
            // No server may be up to record that it has expired.
            let expired = self
                .ruling(&id)
                .filter(|_| !self.has_begun(&id))
                .and_then(|it| Some((it.expired(time::now())?, it)));
            if let Some((at, ruling)) = expired {
                return ended(CallStatus::Refused, claim::refusal(&claim::expired(ruling, at)));
            }
            let waits_for = stop.as_ref().and_then(|it| it.waiting.first().map(|wait| wait.kind));
            // It may be a child that waits.
            let id = stop.and_then(|it| Some(it.waiting.into_iter().next()?.call_id)).unwrap_or(id);
            return CallOutcome { call_id: Some(id), waits_for, ..blank };
        };
        let cancelled =
            |text: &str| with_reason(text.to_owned(), stop.why.as_deref().and_then(reason_in));
        match self.each::<ToolResult>().next_back() {
            Some(ToolResult { withheld: Some(Withheld::Repeat { run_id, .. }), .. }) => CallOutcome {
                repeats: run_id,
                ..ended(CallStatus::Refused, "This call was not made, since the same call already waits or is under way. Do not repeat it.".to_owned())
            },
            Some(result) => {
                let (status, content) = result.for_caller();
                ended(status, content)
            }
            None if self.has_begun(&id) => ended(CallStatus::Error, cancelled("This call was ended after it began. It may or may not have taken effect.")),
            None if stop.reason == StopReason::Cancelled => ended(CallStatus::Refused, cancelled("This call was cancelled, so it did not run.")),
            None => ended(CallStatus::Refused, "This call did not run, since a limit was reached.".to_owned()),
        }
    }
}

impl ToolResult {
    fn for_caller(self) -> (CallStatus, String) {
        let content = with_note(self.note.as_deref(), self.plain.unwrap_or(self.content));
        match self.status {
            ToolStatus::Ok => (CallStatus::Ok, content),
            ToolStatus::Error => (CallStatus::Error, content),
            ToolStatus::Refused => (CallStatus::Refused, content),
        }
    }
}
