//! What an agent decided, as the host has read and numbered it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::capability::bindings::agent as wit;
use crate::json;
use crate::manifest::{Breach, Limit, Limits};
use crate::vocabulary::StopReason;

/// The data of a `decision` event.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum Decision {
    Answer { answer: String },
    Call { calls: Vec<Call> },
    Ask { call_id: String, question: String },
    Stop { stop_reason: StopReason, why: String },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Call {
    #[serde(rename = "callId")]
    pub id: String,
    pub tool: String,
    /// Parsed once. The schema, a person and the tool all get this value, and never the agent's text.
    #[serde(default)]
    pub arguments: Value,
    /// The agent's text, where it is not JSON.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unparsed: Option<String>,
    /// A number in the agent's text that `arguments` has only rounded. The ruling records what came of it.
    #[serde(skip)]
    pub inexact_number: Option<String>,
}

impl Call {
    /// What each record about this call has.
    pub fn reference(&self) -> Arc<RawValue> {
        json::to_raw(&BTreeMap::from([("callId", &self.id)]))
    }
}

/// Calls and questions share one count, from 1.
pub fn call_id(number: u32) -> String {
    format!("call_{number}")
}

impl Decision {
    /// `earlier_calls` is the count so far.
    pub fn read(
        decision: wit::Decision,
        earlier_calls: u32,
        limits: &Limits,
    ) -> Result<Self, Breach> {
        let bytes = match &decision {
            wit::Decision::Answer(text)
            | wit::Decision::Ask(text)
            | wit::Decision::Stop(wit::Stop { why: text, .. }) => text.len(),
            wit::Decision::Call(calls) => {
                limits.check(Limit::CallsPerStep, calls.len())?;
                calls.iter().map(|call| call.tool.len() + call.arguments.len()).sum()
            }
        };
        limits.check(Limit::DecisionBytes, bytes)?;

        let read_call = |(wit::Call { tool, arguments: text }, number)| {
            let inexact_number = json::first_inexact_number(&text).map(str::to_owned);
            let (arguments, unparsed) = match json::parse_arguments(&text) {
                Ok(arguments) => (arguments, None),
                Err(_) => (Value::Null, Some(text)),
            };
            Call { id: call_id(number), tool, arguments, unparsed, inexact_number }
        };
        Ok(match decision {
            wit::Decision::Answer(answer) => Self::Answer { answer },
            wit::Decision::Call(calls) => Self::Call {
                calls: calls.into_iter().zip(earlier_calls + 1..).map(read_call).collect(),
            },
            wit::Decision::Ask(question) => {
                Self::Ask { call_id: call_id(earlier_calls + 1), question }
            }
            wit::Decision::Stop(wit::Stop { reason, why }) => {
                Self::Stop { stop_reason: reason.into(), why }
            }
        })
    }

    /// This decision from a record, with what a record leaves out of the one that was `made`.
    pub fn completed_from(mut self, made: Self) -> Self {
        if let (Self::Call { calls: made }, Self::Call { calls }) = (made, &mut self) {
            calls
                .iter_mut()
                .zip(made)
                .for_each(|(call, made)| call.inexact_number = made.inexact_number);
        }
        self
    }

    /// Why this decision can't be acted on, if it can't.
    pub fn flaw(&self) -> Option<&'static str> {
        match self {
            Self::Answer { answer } if answer.trim().is_empty() => {
                Some("the agent's answer is blank")
            }
            Self::Ask { question, .. } if question.trim().is_empty() => {
                Some("the agent's question is blank")
            }
            Self::Call { calls } if calls.is_empty() => {
                Some("the agent chose to call tools, and named none")
            }
            _ => None,
        }
    }
}

impl From<wit::StopReason> for StopReason {
    fn from(reason: wit::StopReason) -> Self {
        match reason {
            wit::StopReason::Refused => Self::Refused,
            wit::StopReason::InvalidDecision => Self::InvalidDecision,
            wit::StopReason::ToolFailure => Self::ToolFailure,
            wit::StopReason::BudgetExhausted => Self::BudgetExhausted,
            wit::StopReason::AgentFailure => Self::AgentFailure,
        }
    }
}
