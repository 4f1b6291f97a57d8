//! The model behind the `model` import: an OpenAI-compatible endpoint, or a script.

mod calls;
mod endpoint;
mod reasoning;
mod schema;
mod script;
mod stream;
mod wire;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::{Result, bad_input};
use crate::manifest::Manifest;
use crate::net::Network;
use crate::secret::{Credentials, Scrubber};
use crate::trace::{Journal, Usage};

use endpoint::Endpoint;
pub use reasoning::{Conversation, PastReasoning};
pub use script::Script;

#[derive(Debug, Clone, Serialize)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<OfferedTool>,
}

fn assistants(messages: &[Message]) -> impl Iterator<Item = &Assistant> {
    messages.iter().filter_map(|message| match message {
        Message::Assistant(assistant) => Some(assistant),
        _ => None,
    })
}

impl Chat {
    /// The texts that go into a request as JSON.
    fn json_texts(&self) -> impl Iterator<Item = &str> {
        let extras = assistants(&self.messages)
            .flat_map(|it| it.calls.iter().map(|call| &call.extra).chain([&it.extra]));
        extras.flatten().chain(self.tools.iter().map(|tool| &tool.parameters)).map(String::as_str)
    }
}

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Message {
    System(String),
    User(String),
    Assistant(Assistant),
    Tool { id: String, content: String },
}

#[derive(Debug, Clone, Serialize)]
pub struct OfferedTool {
    pub name: String,
    pub description: String,
    /// JSON text.
    pub parameters: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Assistant {
    pub content: Option<String>,
    pub calls: Vec<Call>,
    /// The fields that we don't know, as JSON text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extra: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Call {
    pub id: String,
    pub name: String,
    /// As the model wrote them.
    pub arguments: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extra: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    Complete,
    Length,
    Filtered,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reply {
    pub message: Assistant,
    pub finish: Finish,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "kind", content = "message", rename_all = "snake_case")]
pub enum ModelError {
    Unavailable(String),
    Rejected(String),
    Malformed(String),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Reply(Reply),
    Error(ModelError),
}

/// One call, as the journal keeps it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Completion {
    pub model: String,
    /// The origin that was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<String>,
    #[serde(flatten)]
    pub outcome: Outcome,
    pub usage: Usage,
    /// The requests that were made, so none for a script.
    pub attempts: u32,
    /// Whether the server asked for a wait that ends after the run's time does.
    #[serde(skip)]
    pub outlasts_the_run: bool,
}

pub enum Model {
    Endpoint(Box<Endpoint>),
    Script(Script),
}

impl Model {
    pub fn new(
        manifest: &Manifest,
        credentials: &Credentials,
        network: Arc<Network>,
    ) -> Result<Self> {
        let Some(section) = &manifest.model else {
            return Err(bad_input!(
                "the `model` import needs a model, and there is no [model] table in {0}. Add one with \
                 `base_url` and `name`, or with `script`",
                manifest.path().map_or(format!("a {}", Manifest::FILE_NAME), |path| path
                    .display()
                    .to_string())
            ));
        };
        let (span, section) = (section.span(), section.get_ref());
        match (&section.script, &section.base_url) {
            (Some(script), None) => Script::load(&manifest.resolve(script)).map(Self::Script),
            (None, Some(base_url)) => Ok(Self::Endpoint(Box::new(Endpoint::new(
                manifest,
                section,
                base_url,
                credentials,
                network,
            )?))),
            _ => Err(manifest
                .error_at(span, "[model] takes either `base_url` or `script`, and not both")),
        }
    }

    /// What a run's version set says of the model.
    pub fn version(&self) -> Value {
        match self {
            Self::Endpoint(endpoint) => json!({ "name": endpoint.name, "params": endpoint.params }),
            Self::Script(script) => json!({ "name": script::NAME, "script": script.digest }),
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Endpoint(endpoint) => &endpoint.name,
            Self::Script(_) => script::NAME,
        }
    }

    /// Whether a call waits on the outside.
    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Endpoint(_))
    }

    /// `call` is the number of the tool call that asks, or 0 for the agent.
    pub async fn complete(
        &self,
        chat: &Chat,
        chat_bytes: usize,
        journal: &Journal,
        call: u32,
    ) -> Result<Completion> {
        match self {
            Self::Endpoint(endpoint) => endpoint.complete(chat, journal, call).await,
            Self::Script(script) => {
                let completion = script.complete(chat, chat_bytes, journal.tally().model_calls);
                if let (Outcome::Reply(reply), Some(sink)) =
                    (&completion.outcome, journal.text_sink(call))
                {
                    reply.tell(&sink, journal.redactor.scrubber());
                }
                Ok(completion)
            }
        }
    }
}

impl Reply {
    /// For a reply that came whole.
    fn tell(&self, sink: &impl Fn(&str), scrubber: &Scrubber) {
        sink(&scrubber.text(self.message.content.as_deref().unwrap_or_default()));
    }
}
