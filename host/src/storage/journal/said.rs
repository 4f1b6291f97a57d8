//! Records as a chat shows them to its user: their own values, and nothing of the operator's rules.

use serde_json::{Map, Value};

use crate::base::types::{ToolStatus, WaitKind};
use crate::storage::record::{
    Citation, Decision, Record, Response, ToolCall, Wait, Withheld, split_call_id,
};

/// One thing in a turn of a conversation. It is without known secrets, and is not masked.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Said {
    /// The user's goal, or their answer to the question with this id.
    #[non_exhaustive]
    Message { text: String, answers: Option<String> },
    /// The agent's answer, or its question.
    Reply(String),
    /// What the answer before it cites.
    Cited(Vec<Citation>),
    /// With the arguments that the agent gave.
    #[non_exhaustive]
    Call { call_id: String, tool: String, arguments: Value },
    #[non_exhaustive]
    Held { call_id: String },
    /// `edits` has the arguments that the approver changed.
    #[non_exhaustive]
    Decided { call_id: String, approved: bool, edits: Map<String, Value> },
    #[non_exhaustive]
    Result { call_id: String, status: ToolStatus, content: String },
}

impl Said {
    pub(crate) fn of(record: Record) -> Vec<Self> {
        match record {
            Record::RunStarted(start) => {
                vec![Self::Message { text: start.goal.clone(), answers: None }]
            }
            Record::Decision(
                Decision::Answer { answer: text } | Decision::Ask { question: text, .. },
            ) => {
                vec![Self::Reply(text)]
            }
            Record::Decision(Decision::Call { calls }) => {
                let call = |ToolCall { id, tool, arguments, .. }| Self::Call {
                    call_id: id,
                    tool,
                    arguments,
                };
                calls.into_iter().map(call).collect()
            }
            Record::Stop(stop) if !stop.citations.is_empty() => vec![Self::Cited(stop.citations)],
            Record::Stop(stop) => {
                let mut said = Vec::new();
                for Wait { call_id, kind, child, .. } in stop.waiting {
                    // A chat shows the call of a delegate, and not that one's own calls.
                    let call_id = split_call_id(&call_id).map_or(&*call_id, |it| it.0).to_owned();
                    let is_new = !matches!(said.last(), Some(Self::Held { call_id: last }) if *last == call_id);
                    said.extend(child.and_then(|it| it.question).map(Self::Reply));
                    said.extend(
                        (kind == WaitKind::Approval && is_new).then_some(Self::Held { call_id }),
                    );
                }
                said
            }
            Record::WaitEnded(ended) => match ended.response {
                Response::Answer { text } => {
                    vec![Self::Message { text, answers: Some(ended.call_id) }]
                }
                // Either way the delegate goes on.
                Response::Approval { .. } if let Some((own, _)) = split_call_id(&ended.call_id) => {
                    vec![Self::Decided {
                        call_id: own.to_owned(),
                        approved: true,
                        edits: Map::new(),
                    }]
                }
                Response::Approval { approved, amendment, .. } => {
                    vec![Self::Decided {
                        call_id: ended.call_id,
                        approved,
                        edits: amendment.arguments,
                    }]
                }
                Response::Resolution { .. } => Vec::new(),
            },
            Record::ToolResult(it) => {
                let content = match it.withheld {
                    Some(Withheld::Repeat { .. }) => {
                        "The same call already waits, or is under way.".to_owned()
                    }
                    _ => it.plain.unwrap_or(it.content),
                };
                vec![Self::Result { call_id: it.call_id, status: it.status, content }]
            }
            _ => Vec::new(),
        }
    }
}
