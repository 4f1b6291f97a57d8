//! The digest by which a chat is known in the journal. `docs/reference/trace.md` writes its encoding down.
//!
//! These types are that encoding, and never change. So a `Chat` can gain a field, and a stored run
//! still catches up.

use serde::Serialize;

use super::{Chat, Message};
use crate::base::json;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
enum Part<'a> {
    System(&'a str),
    User(&'a str),
    Assistant {
        content: Option<&'a str>,
        calls: Vec<EncodedCall<'a>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        extra: Option<&'a str>,
    },
    Tool {
        id: &'a str,
        content: &'a str,
    },
    Attachment(&'a str),
}

#[derive(Serialize)]
struct EncodedCall<'a> {
    id: &'a str,
    name: &'a str,
    arguments: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    extra: Option<&'a str>,
}

#[derive(Serialize)]
struct Tool<'a> {
    name: &'a str,
    description: &'a str,
    parameters: &'a str,
}

#[derive(Serialize)]
struct Encoded<'a> {
    messages: Vec<Part<'a>>,
    tools: Vec<Tool<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output: Option<&'a str>,
}

fn part(message: &Message) -> Part<'_> {
    match message {
        Message::System(text) => Part::System(text),
        Message::User(text) => Part::User(text),
        Message::Attachment(id) => Part::Attachment(id),
        Message::Tool { id, content } => Part::Tool { id, content },
        Message::Assistant(reply) => {
            let calls = reply.calls.iter().map(|it| EncodedCall {
                id: &it.id,
                name: &it.name,
                arguments: &it.arguments,
                extra: it.extra.as_deref(),
            });
            Part::Assistant {
                content: reply.content.as_deref(),
                calls: calls.collect(),
                extra: reply.extra.as_deref(),
            }
        }
    }
}

impl Chat {
    /// Also gives the size of its encoding.
    pub fn digest(&self) -> (String, usize) {
        let tools = self.tools.iter().map(|it| Tool {
            name: &it.name,
            description: &it.description,
            parameters: &it.parameters,
        });
        let bytes = json::to_bytes(&Encoded {
            messages: self.messages.iter().map(part).collect(),
            tools: tools.collect(),
            output: self.output.as_deref(),
        });
        (json::digest(&bytes), bytes.len())
    }
}
