//! A thread's earlier turns, as they were chosen for the packets.

use crate::base::attachment::AttachmentRef;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::types::{StopReason, ToolStatus};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct History {
    /// The oldest first.
    pub turns: Vec<Turn>,
    /// How many older turns did not fit, or were erased.
    pub pruned_turns: usize,
    /// How many tool results of the included turns did not fit.
    pub pruned_results: usize,
    /// Whether any turn of the thread has read untrusted content, even one that was pruned.
    pub untrusted: bool,
    /// The same, for what only `planned` minds.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unvetted: bool,
    /// The agent that the last turn left the conversation with, by the name of its tool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handed_to: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Turn {
    /// Absent for a turn that an eval case gives.
    pub run_id: Option<String>,
    pub goal: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<AttachmentRef>,
    /// The ids of the entries that its first packet had.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub memory: Vec<String>,
    pub calls: Vec<PastCall>,
    pub answer: Option<String>,
    pub stop_reason: StopReason,
    /// The agent does not see it. The host gives it back to the model that it came from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reasoning: Vec<PastReasoning>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PastCall {
    /// Absent for a question.
    pub tool: Option<String>,
    pub arguments: Value,
    pub status: Option<ToolStatus>,
    pub content: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<AttachmentRef>,
    /// What an approver did to it. The agent reads this before the content.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

/// The reasoning behind a call or an answer of an earlier turn.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PastReasoning {
    pub model: String,
    /// A digest of the call or the answer, by which its message is known in a chat.
    pub led_to: String,
    pub text: String,
}
