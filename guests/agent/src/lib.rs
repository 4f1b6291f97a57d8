//! The general agent: turns each packet into a chat, asks the model, and turns the reply into a
//! decision.

mod chat;

use bulkhead_guest::model::{self, AssistantMessage, Finish, ModelError};
use bulkhead_guest::{Agent, Call, Context, Decision, StopReason, events, export_agent};

use chat::Chat;

/// A longer reason is pointed to, not cut: a cut could split a value that the host would have masked.
const LONGEST_WHY: usize = 1000;

#[derive(Default)]
struct ModelAgent {
    chat: Chat,
}

impl Agent for ModelAgent {
    fn decide(&mut self, context: Context) -> Decision {
        match model::complete(self.chat.catch_up(&context), &context.tools) {
            Ok(reply) => {
                let decision = decision(&reply.message, reply.finish);
                self.chat.push_reply(reply.message);
                decision
            }
            Err(
                ModelError::Unavailable(why)
                | ModelError::Rejected(why)
                | ModelError::Malformed(why),
            ) => Decision::stop(StopReason::AgentFailure, why),
        }
    }
}

/// The calls decide, not the finish reason: servers report `stop` with calls and `tool_calls` without.
fn decision(message: &AssistantMessage, finish: Finish) -> Decision {
    let content = message.content.as_deref().unwrap_or_default().trim();
    match finish {
        Finish::Filtered => {
            Decision::stop(StopReason::AgentFailure, "the model's provider withheld the reply")
        }
        _ if !message.calls.is_empty() => {
            let why = match content.len() {
                0 => "the model chose it and gave no reason",
                1..=LONGEST_WHY => content,
                _ => "the model chose it; its reasons are in the model call",
            };
            let calls = message.calls.iter().map(|call| {
                events::tool_selected(&call.name, why);
                Call { tool: call.name.clone(), arguments: call.arguments.clone() }
            });
            Decision::Call(calls.collect())
        }
        Finish::Length => Decision::stop(
            StopReason::BudgetExhausted,
            "the model's reply was cut off (finish_reason: length). Raise max_tokens in [model] params, or the server's context size",
        ),
        Finish::Complete => Decision::Answer(content.to_owned()),
    }
}

export_agent!(ModelAgent);
