//! A decision, and what came of each of its calls.

use crate::base::attachment::AttachmentRef;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Bound, Flow, Hold, Wait, Withheld, or_default};
use crate::base::manifest::Limit;
use crate::base::types::{SideEffect, StopReason, ToolStatus, Verdict, WaitKind};

/// What an agent decided at one step.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum Decision {
    Answer { answer: String },
    Call { calls: Vec<ToolCall> },
    Ask { call_id: String, question: String },
    Stop { stop_reason: StopReason, why: String },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolCall {
    #[serde(rename = "callId")]
    pub id: String,
    pub tool: String,
    /// Parsed once. The schema, a person and the tool all get this value, and never the agent's text.
    #[serde(default)]
    pub arguments: Value,
    /// The agent's text, where it is not JSON.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unparsed: Option<String>,
}

/// Calls and questions share one count, from 1.
pub(crate) fn call_id(number: u32) -> String {
    format!("call_{number}")
}

/// Whether a call may run.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Ruling {
    pub call_id: String,
    pub tool: String,
    /// Absent where its arguments were rejected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub side_effect: Option<SideEffect>,
    /// The digest of the component that the verdict is about. With none, there is no such tool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub component: Option<String>,
    /// The digest of what that component was granted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reach: Option<String>,
    /// The arguments that the host fills.
    #[serde(default, skip_serializing_if = "Bound::is_empty")]
    pub bound: Bound,
    pub why: String,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Option::is_none")]
    pub flow: Option<Box<Flow>>,
    /// Set where the call is held. A ruling of store format 1 has none.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Option::is_none")]
    pub hold: Option<Box<Hold>>,
    /// Set for a denial that the agent is told of, and that does not end the run.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Option::is_none")]
    pub withheld: Option<Withheld>,
}

impl Ruling {
    pub(crate) fn holds(&self) -> bool {
        self.verdict == Some(Verdict::ApprovalRequired)
    }

    pub(crate) fn ends_the_run(&self) -> bool {
        self.verdict == Some(Verdict::Deny) && self.withheld.is_none()
    }

    pub(crate) fn expires_at(&self) -> Option<Timestamp> {
        self.hold.as_ref()?.expires_at
    }

    /// When its hold expired, if it has by `now`.
    pub(crate) fn expired(&self, now: Timestamp) -> Option<Timestamp> {
        self.expires_at().filter(|at| *at <= now)
    }

    /// For one that holds its call.
    pub(crate) fn wait(&self) -> Wait {
        let (call_id, why) = (self.call_id.clone(), self.why.clone());
        Wait { call_id, kind: WaitKind::Approval, why, expires_at: self.expires_at(), child: None }
    }

    /// The same call, denied.
    pub(crate) fn denied(self, why: String, withheld: Option<Withheld>) -> Self {
        Self { verdict: Some(Verdict::Deny), why, withheld, hold: None, ..self }
    }
}

/// A write is about to begin.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ToolStarted {
    pub call_id: String,
    pub tool: String,
}

/// A write ended in a way that leaves it unknown what it did.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Doubt {
    pub call_id: String,
    pub tool: String,
    pub why: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Limit>,
}

impl Doubt {
    pub(crate) fn wait(&self) -> Wait {
        Wait {
            call_id: self.call_id.clone(),
            kind: WaitKind::InDoubt,
            why: self.why.clone(),
            expires_at: None,
            child: None,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[allow(clippy::struct_excessive_bools, reason = "facts that don't depend on each other")]
pub struct ToolResult {
    pub call_id: String,
    pub tool: String,
    pub status: ToolStatus,
    pub content: String,
    /// What a gateway's caller gets in place of a content that has commands, paths or other words for an operator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plain: Option<String>,
    /// What the agent is told before the content, where an approver changed the arguments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// A refusal with this, or with a person's denial, goes back to the agent. Any other ends the run.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Option::is_none")]
    pub withheld: Option<Withheld>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub denied_by_person: bool,
    /// It failed after a server had accepted its write, so it counts as one that happened.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub acted: bool,
    /// The tool did not run: an eval case gave this result in its place.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stand_in: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub untrusted: bool,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<AttachmentRef>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Limit>,
    /// The run that gave it, where the tool is an agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub child_run_id: Option<String>,
    /// It is the run's answer, since that agent took the conversation over.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub answers: bool,
}

impl ToolResult {
    pub(crate) fn of(call: &ToolCall, status: ToolStatus, content: String) -> Self {
        let (note, withheld, denied_by_person, stand_in, untrusted, limit) = Default::default();
        let (plain, acted, attachments, child_run_id, answers) = Default::default();
        let (call_id, tool) = (call.id.clone(), call.tool.clone());
        Self {
            call_id,
            tool,
            status,
            content,
            plain,
            note,
            withheld,
            denied_by_person,
            acted,
            stand_in,
            untrusted,
            attachments,
            limit,
            child_run_id,
            answers,
        }
    }
}

/// An answer that did not fit the run's output schema. It takes the place of a decision.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AnswerRejected {
    pub answer: String,
    pub why: String,
}

/// A result as an agent reads it.
pub(crate) fn with_note(note: Option<&str>, content: String) -> String {
    note.map(|note| format!("{note}\nResult: {content}")).unwrap_or(content)
}

/// A tool's request is about to leave. After a crash, this tells a person what may have been sent.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct HttpSending {
    pub method: String,
    pub origin: Option<String>,
    pub path: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub request_bytes: usize,
    pub untrusted: bool,
}

/// A tool's request has ended, sent or not.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct HttpRequest {
    pub method: String,
    pub origin: Option<String>,
    pub path: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub status: Option<u16>,
    #[serde(deserialize_with = "or_default")]
    pub request_bytes: usize,
    #[serde(deserialize_with = "or_default")]
    pub response_bytes: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub denied: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// A guest's call of a [journalled capability](crate::Capability::journalled).
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CapabilityRequest {
    pub capability: String,
    pub function: String,
    pub arguments: Value,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CapabilityCall {
    #[serde(flatten)]
    pub request: CapabilityRequest,
    pub result: Value,
}
