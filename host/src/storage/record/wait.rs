//! Why a run has stopped for now, and what lets it go on.
//!
//! A new kind of wait is a variant of [`WaitKind`], and one of [`Response`] with its event type.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Amendment, ChildsWait, or_default};
use crate::base::types::{EventType, ToolStatus, WaitKind};

/// One thing that a blocked run waits for.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Wait {
    pub call_id: String,
    pub kind: WaitKind,
    pub why: String,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Timestamp>,
    /// Set where it is a child that waits.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Option::is_none")]
    pub child: Option<Box<ChildsWait>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct WaitEnded {
    pub call_id: String,
    pub by: Option<String>,
    #[serde(flatten)]
    pub response: Response,
}

/// What a person says to a wait.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Response {
    #[non_exhaustive]
    Approval {
        approved: bool,
        reason: Option<String>,
        #[serde(flatten)]
        amendment: Amendment,
        /// Set where an eval case lets the call expire at once.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        expired: bool,
    },
    #[non_exhaustive]
    Answer { text: String },
    #[non_exhaustive]
    Resolution { happened: bool, reason: Option<String> },
}

impl Response {
    pub(crate) fn approval(approved: bool) -> Self {
        Self::Approval { approved, reason: None, amendment: Amendment::default(), expired: false }
    }

    /// What an approval lets run. None for any other response.
    pub(crate) fn approved(&self) -> Option<&Amendment> {
        match self {
            Self::Approval { approved: true, amendment, .. } => Some(amendment),
            _ => None,
        }
    }

    /// The kind of wait that it ends.
    pub fn kind(&self) -> WaitKind {
        match self {
            Self::Approval { .. } => WaitKind::Approval,
            Self::Answer { .. } => WaitKind::Question,
            Self::Resolution { .. } => WaitKind::InDoubt,
        }
    }

    pub(super) fn event_type(&self) -> EventType {
        match self {
            Self::Approval { .. } => EventType::ApprovalDecided,
            Self::Answer { .. } => EventType::QuestionAnswered,
            Self::Resolution { .. } => EventType::DoubtResolved,
        }
    }

    /// What the agent gets as the call's result. None where the call is to run.
    pub(crate) fn for_agent(&self) -> Option<(ToolStatus, String)> {
        let cut_short = "The call was cut short, and a person confirmed that";
        let (status, text, reason) = match self {
            Self::Approval { approved: true, .. } => return None,
            Self::Answer { text } => (ToolStatus::Ok, text.clone(), &None),
            Self::Approval { reason, .. } => (
                ToolStatus::Refused,
                "A person denied this call, so it did not run.".into(),
                reason,
            ),
            Self::Resolution { happened: true, reason } => {
                (ToolStatus::Ok, format!("{cut_short} it took effect."), reason)
            }
            Self::Resolution { reason, .. } => {
                (ToolStatus::Error, format!("{cut_short} it did not take effect."), reason)
            }
        };
        Some((status, with_reason(text, reason.as_deref())))
    }
}

const BEFORE_A_REASON: &str = " They said: ";

pub(crate) fn with_reason(text: String, reason: Option<&str>) -> String {
    reason.map(|reason| format!("{text}{BEFORE_A_REASON}{reason}")).unwrap_or(text)
}

/// What [`with_reason`] added to this text.
pub(crate) fn reason_in(text: &str) -> Option<&str> {
    text.split_once(BEFORE_A_REASON).map(|(_, reason)| reason)
}

/// A run that was interrupted, or that its model's outage had ended, goes on.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Resumed {
    pub by: Option<String>,
    /// Each later pass through the run leaves out the records from this number up to here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_from: Option<u32>,
}
