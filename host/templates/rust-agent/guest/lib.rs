//! An agent that looks up a policy, and has the model answer from it.

use bulkhead_guest::model::{self, Message};
use bulkhead_guest::{
    Agent, Context, Decision, StopReason, events, export_agent, json, read_memory,
};

/// One value serves a whole run, so it may keep state between steps.
#[derive(Default)]
struct Support;

impl Agent for Support {
    fn decide(&mut self, mut context: Context) -> Decision {
        let Some(result) = context.observations.pop() else {
            events::tool_selected("lookup_policy", "an answer must rest on the policy");
            return Decision::call("lookup_policy", &json!({ "topic": context.goal }));
        };
        match result.or_stop() {
            Ok(policy) => answer_from(&policy, context),
            Err(stop) => stop,
        }
    }
}

fn answer_from(policy: &str, context: Context) -> Decision {
    let mut prompt = vec![context.instructions, format!("Policy: {policy}")];
    let notes = read_memory::search(&context.goal, 3);
    prompt.extend(notes.iter().map(|note| format!("Note: {}", note.text)));

    let chat = [Message::System(prompt.join("\n")), Message::User(context.goal)];
    match model::complete(&chat, &[]) {
        Ok(reply) => Decision::Answer(reply.message.content.unwrap_or_default()),
        Err(error) => Decision::stop(StopReason::AgentFailure, error.to_string()),
    }
}

export_agent!(Support);
