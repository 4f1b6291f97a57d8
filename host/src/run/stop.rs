//! How a stretch of a run ends.

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::manifest::{Breach, Limit};
use crate::names::named_enum;
use crate::sandbox::Fault;
use crate::trace::{Divergence, Halt};
use crate::vocabulary::StopReason;

named_enum! {
    /// What a blocked run needs from a person.
    #[non_exhaustive]
    pub enum WaitKind as "kind of wait" {
        /// Approve or deny a call.
        Approval = "approval",
        /// Answer a question.
        Question = "question",
        /// Say whether a write that was cut short took effect.
        InDoubt = "in_doubt",
    }
}

/// The data of a `stop` event.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stop {
    #[serde(rename = "stopReason")]
    pub reason: StopReason,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Limit>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waiting: Vec<Wait>,
    /// Set where the agent left its tape.
    #[serde(skip)]
    pub divergence: Option<Box<Divergence>>,
    #[serde(skip)]
    pub host_was_told_to: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Wait {
    pub call_id: String,
    pub kind: WaitKind,
    pub why: String,
}

impl Stop {
    pub fn success() -> Self {
        Self {
            reason: StopReason::Success,
            why: None,
            limit: None,
            waiting: Vec::new(),
            divergence: None,
            host_was_told_to: false,
        }
    }

    pub fn told_to() -> Self {
        Self {
            host_was_told_to: true,
            ..Self::new(StopReason::Interrupted, "the host was told to stop")
        }
    }

    pub fn new(reason: StopReason, why: impl Into<String>) -> Self {
        Self { reason, why: Some(why.into()), ..Self::success() }
    }

    pub fn blocked(waiting: Vec<Wait>) -> Self {
        Self { waiting, ..Self::new(StopReason::Blocked, "it waits for a person") }
    }
}

impl From<Breach> for Stop {
    fn from(breach: Breach) -> Self {
        Self {
            limit: Some(breach.limit),
            ..Self::new(StopReason::BudgetExhausted, format!("the run {breach}"))
        }
    }
}

/// The host could not go on. That is no fault of the run, so it stays open to `resume`.
impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::new(StopReason::Interrupted, error.to_string())
    }
}

impl From<Halt> for Stop {
    fn from(halt: Halt) -> Self {
        let why = halt.to_string();
        match halt {
            Halt::Limit(breach) => breach.into(),
            Halt::Host(error) => error.into(),
            Halt::Diverged(divergence) => {
                Self { divergence: Some(divergence), ..Self::new(StopReason::Interrupted, why) }
            }
        }
    }
}

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Halt(halt) => halt.into(),
            Fault::NoRoom(_) => Self::new(StopReason::Interrupted, fault.to_string()),
            Fault::Trap(cause) => {
                Self::new(StopReason::AgentFailure, format!("the agent trapped: {cause}"))
            }
        }
    }
}
