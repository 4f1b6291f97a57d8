//! Reading what an agent decided.

use serde_json::Value;

use crate::base::json;
use crate::base::manifest::{Breach, Limit, Limits};
use crate::base::types::StopReason;
use crate::services::capability::bindings::agent as wit;
use crate::storage::record::{Decision, ToolCall, call_id};

/// For each call, a number in the agent's text that its parsed arguments have only rounded.
pub fn inexact_numbers(decision: &wit::Decision) -> Vec<Option<String>> {
    let wit::Decision::Call(calls) = decision else { return Vec::new() };
    calls
        .iter()
        .map(|call| json::first_inexact_number(&call.arguments).map(str::to_owned))
        .collect()
}

impl Decision {
    /// `earlier_calls` is the count so far.
    pub(super) fn read(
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
            let (arguments, unparsed) = match json::parse_arguments(&text) {
                Ok(arguments) => (arguments, None),
                Err(_) => (Value::Null, Some(text)),
            };
            ToolCall { id: call_id(number), tool, arguments, unparsed }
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

    /// Why this decision can't be acted on, if it can't.
    pub(super) fn flaw(&self) -> Option<&'static str> {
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
