//! Why a run has stopped for now, and what lets it go on.
//!
//! A new kind of wait is a variant of [`WaitKind`], and one of [`Response`] with its event type.

use serde::{Deserialize, Serialize};

use crate::base::types::{EventType, ToolStatus, WaitKind};

/// One thing that a blocked run waits for.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Wait {
    pub call_id: String,
    pub kind: WaitKind,
    pub why: String,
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
    Approval { approved: bool, reason: Option<String> },
    #[non_exhaustive]
    Answer { text: String },
    #[non_exhaustive]
    Resolution { happened: bool, reason: Option<String> },
}

impl Response {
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

pub(crate) fn with_reason(text: String, reason: Option<&str>) -> String {
    reason.map(|reason| format!("{text} They said: {reason}")).unwrap_or(text)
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
