//! The general agent: turns each packet into a chat, asks the model, and turns the reply into a
//! decision.

mod chat;
mod cut;
mod explain;
mod history;
mod memory;
mod notes;

use bulkhead_guest::model::{self, Finish, ModelError};
use bulkhead_guest::{Agent, Call, Context, Decision, StopReason, export_agent};

use chat::Chat;

/// How the host's word on a refusal starts, where a shorter chat might do.
const TOO_LONG: &str = "the chat is too long";

#[derive(Default)]
struct ModelAgent {
    chat: Chat,
}

impl Agent for ModelAgent {
    fn decide(&mut self, context: Context) -> Decision {
        let own_tools = memory::tools(&context.tools);
        let tools = [&context.tools[..], &own_tools].concat();
        self.chat.catch_up(&context);
        // Memory calls are the agent's own, so it goes round until the model wants the host.
        loop {
            self.chat.shorten_to(context.budget_tokens, &tools);
            let reply = match &context.output_schema {
                Some(schema) => model::complete_typed(self.chat.messages(), &tools, schema),
                None => model::complete(self.chat.messages(), &tools),
            };
            let reply = match reply {
                Ok(reply) => reply,
                Err(ModelError::Rejected(why))
                    if why.starts_with(TOO_LONG) && self.chat.halve() =>
                {
                    continue;
                }
                Err(
                    ModelError::Unavailable(why)
                    | ModelError::Rejected(why)
                    | ModelError::Malformed(why),
                ) => {
                    return Decision::stop(StopReason::AgentFailure, why);
                }
            };
            let said = reply.message.content.as_deref().unwrap_or_default().trim();
            // The calls decide, not the finish reason: servers report `stop` with calls and `tool_calls` without.
            if reply.message.calls.is_empty() || reply.finish == Finish::Filtered {
                let decision = ending(said, reply.finish);
                // The host may give it back.
                self.chat.push_reply(reply.message, Vec::new());
                return decision;
            }

            explain::choice(&reply.message, &context.tools);
            let (mut for_the_host, mut results) = (Vec::new(), Vec::new());
            for call in &reply.message.calls {
                let is_own = own_tools.iter().any(|tool| tool.name == call.name);
                results.push(is_own.then(|| memory::call(&call.name, &call.arguments)));
                for_the_host.extend(
                    (!is_own).then(|| Call {
                        tool: call.name.clone(),
                        arguments: call.arguments.clone(),
                    }),
                );
            }
            self.chat.push_reply(reply.message, results);
            if !for_the_host.is_empty() {
                return Decision::Call(for_the_host);
            }
            self.chat.push_results(&[]);
        }
    }
}

fn ending(content: &str, finish: Finish) -> Decision {
    match finish {
        Finish::Complete => Decision::Answer(content.to_owned()),
        Finish::Filtered => {
            Decision::stop(StopReason::AgentFailure, "the model's provider withheld the reply")
        }
        Finish::Length => Decision::stop(
            StopReason::BudgetExhausted,
            "the model's reply was cut off (finish_reason: length). Raise max_tokens in [model] params, or the server's context size",
        ),
    }
}

export_agent!(ModelAgent);
