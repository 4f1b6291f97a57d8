//! A decision, and what came of each of its calls.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::or_default;
use crate::base::manifest::Limit;
use crate::base::names;
use crate::base::types::{SideEffect, StopReason, ToolStatus, Verdict};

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
}

/// The bound arguments of one call. A null only takes the name away.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Bound(pub Map<String, Value>);

impl Bound {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The arguments as the tool gets them. Whatever the agent put under a bound name goes, in any letter case.
    pub fn apply<'a>(&self, arguments: &'a Value) -> Cow<'a, Value> {
        let Some(given) = arguments.as_object().filter(|_| !self.is_empty()) else {
            return Cow::Borrowed(arguments);
        };
        let free = given
            .iter()
            .filter(|(name, _)| !self.0.keys().any(|bound| names::are_alike(bound, name)));
        let filled = self.0.iter().filter(|(_, value)| !value.is_null());
        Cow::Owned(free.chain(filled).map(|(name, value)| (name.clone(), value.clone())).collect())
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

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ToolResult {
    pub call_id: String,
    pub tool: String,
    pub status: ToolStatus,
    pub content: String,
    /// A person's denial goes back to the agent. Any other refusal ends the run.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub denied_by_person: bool,
    /// The tool did not run: an eval case gave this result in its place.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stand_in: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub untrusted: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Limit>,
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
