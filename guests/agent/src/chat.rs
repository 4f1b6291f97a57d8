use bulkhead_guest::model::{AssistantMessage, Message, ToolMessage};
use bulkhead_guest::{Context, Observation, Status, Value};

const DEFAULT_INSTRUCTIONS: &str = "You are a helpful assistant. Use the tools when they help.";

/// The conversation so far. A packet carries only the latest results, so the history lives here.
#[derive(Default)]
pub struct Chat {
    messages: Vec<Message>,
    /// The ids of the last reply's calls, each with its result if the agent had that itself.
    open_calls: Vec<(String, Option<String>)>,
}

impl Chat {
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Adds what is new in this packet.
    pub fn catch_up(&mut self, context: &Context) {
        let system = Message::System(system_prompt(context));
        match self.messages.first_mut() {
            Some(first) => *first = system,
            None => self.messages = vec![system, Message::User(context.goal.clone())],
        }
        self.push_results(&context.observations);
    }

    pub fn push_reply(&mut self, reply: AssistantMessage, own_results: Vec<Option<String>>) {
        self.open_calls = reply.calls.iter().map(|call| call.id.clone()).zip(own_results).collect();
        self.messages.push(Message::Assistant(reply));
    }

    /// Answers each open call, in order.
    pub fn push_results(&mut self, from_the_host: &[Observation]) {
        let mut from_the_host = from_the_host.iter().map(|result| match result.status {
            Status::Ok => result.content.clone(),
            Status::Refused => format!("Refused: {}", result.content),
            Status::Error => format!("Error: {}", result.content),
        });
        for (call_id, own) in self.open_calls.drain(..) {
            let content = own.or_else(|| from_the_host.next()).unwrap_or_default();
            self.messages.push(Message::Tool(ToolMessage { call_id, content }));
        }
    }
}

fn system_prompt(context: &Context) -> String {
    let mut prompt = match context.instructions.trim() {
        "" => DEFAULT_INSTRUCTIONS.to_owned(),
        instructions => instructions.to_owned(),
    };
    if !context.memory.is_empty() {
        prompt.push_str("\n\nNotes from memory, for reference:");
    }
    for entry in &context.memory {
        // Quoted, so that a line break in an entry can't start what looks like a new instruction.
        prompt.push_str("\n- ");
        prompt.push_str(&Value::from(entry.text.as_str()).to_string());
    }
    prompt
}
