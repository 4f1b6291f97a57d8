use bulkhead_guest::model::{AssistantMessage, Message, ToolMessage};
use bulkhead_guest::{Context, Status, Value};

const DEFAULT_INSTRUCTIONS: &str = "You are a helpful assistant. Use the tools when they help.";

/// The conversation so far. A packet carries only the latest results, so the history lives here.
#[derive(Default)]
pub struct Chat {
    messages: Vec<Message>,
    unanswered_calls: Vec<String>,
}

impl Chat {
    /// Adds what is new in this packet, and returns the messages to send.
    pub fn catch_up(&mut self, context: &Context) -> &[Message] {
        let system = Message::System(system_prompt(context));
        match self.messages.first_mut() {
            Some(first) => *first = system,
            None => self.messages = vec![system, Message::User(context.goal.clone())],
        }
        for (call_id, result) in self.unanswered_calls.drain(..).zip(&context.observations) {
            let text = match result.status {
                Status::Ok => result.content.clone(),
                Status::Refused => format!("Refused: {}", result.content),
                Status::Error => format!("Error: {}", result.content),
            };
            self.messages.push(Message::Tool(ToolMessage { call_id, content: text }));
        }
        &self.messages
    }

    pub fn push_reply(&mut self, reply: AssistantMessage) {
        self.unanswered_calls = reply.calls.iter().map(|call| call.id.clone()).collect();
        self.messages.push(Message::Assistant(reply));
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
