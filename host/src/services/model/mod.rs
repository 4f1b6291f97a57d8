//! The model behind the `model` import: an OpenAI-compatible endpoint, or a script.

mod calls;
mod digest;
mod endpoint;
mod merge;
mod reasoning;
mod schema;
mod script;
mod stream;
mod wire;

use std::sync::Arc;

use serde::Serialize;
use serde_json::{Value, json};

use crate::base::error::{Result, bad_input};
use crate::base::manifest::Manifest;
use crate::base::net::Network;
use crate::base::secret::{Credentials, Scrubber};
use crate::storage::journal::Journal;
use crate::storage::record::{Assistant, Completion, ModelOutcome, Reply};

use endpoint::Endpoint;
pub use reasoning::Conversation;
pub use script::Script;

const MAX_REPLY_BYTES: usize = 4 * crate::base::files::MIB;

#[derive(Debug, Clone)]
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
                let completion =
                    script.complete(chat, chat_bytes, journal.budget.used().model_calls);
                if let (ModelOutcome::Reply(reply), Some(sink)) =
                    (&completion.outcome, journal.reporter.text_sink(call))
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

/// All that is done with a streamed reply, for `fuzz/`.
#[cfg(feature = "fuzzing")]
pub async fn read_stream(body: &[u8], scrubber: &Scrubber, sink: &(impl Fn(&str) + Sync)) {
    let (arriving, silence) =
        (crate::base::net::Arriving::of(body), std::time::Duration::from_mins(1));
    if let Ok(whole) = stream::read(arriving, silence, scrubber, sink).await
        && let Ok(body) = serde_json::from_slice(&whole.body)
    {
        drop((wire::usage(&body), wire::reply(body, &[])));
    }
}
