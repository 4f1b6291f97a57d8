//! The model behind the `model` import: a server in one of four protocols, with its fallbacks, or a script.

mod anthropic;
mod chat;
mod digest;
mod draft;
mod endpoint;
mod fallback;
mod fooled;
mod gemini;
mod headers;
mod protocol;
mod reasoning;
mod refusal;
mod responses;
mod schema;
mod script;
mod stream;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use toml::Spanned;

use crate::base::attachment::Attachment;
use crate::base::error::{Result, bad_input};
use crate::base::manifest::{Manifest, ModelApi, ModelSection};
use crate::base::net::Network;
use crate::base::secret::{Credentials, Scrubber};
use crate::storage::journal::Journal;
use crate::storage::record::{Assistant, Completion, ModelOutcome, Reply};

use fallback::Chain;
pub use fooled::Attack;
pub use reasoning::Conversation;
pub use script::Script;

const MAX_REPLY_BYTES: usize = 4 * crate::base::files::MIB;

#[derive(Debug, Clone, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<OfferedTool>,
    /// The JSON Schema that an answer is to fit, as text.
    pub output: Option<String>,
    /// The attachments that its messages name, as far as they are at hand.
    pub files: HashMap<String, Attachment>,
}

fn protocol_of(api: ModelApi) -> &'static dyn protocol::Protocol {
    match api {
        ModelApi::Chat => &chat::Completions,
        ModelApi::Anthropic => &anthropic::Messages,
        ModelApi::Responses => &responses::Responses,
        ModelApi::Gemini => &gemini::GenerateContent,
    }
}

/// A file, or else what the model is told in its place.
type Attached<'a> = Result<&'a Attachment, &'static str>;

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

    /// None if it has none.
    fn without_tools_files(&self) -> Option<Self> {
        let of_users =
            self.with_attachments().filter(|(message, _)| !matches!(message, Message::Tool { .. }));
        let files: HashMap<_, _> = of_users
            .flat_map(|(_, files)| files)
            .flatten()
            .map(|it| (it.reference.id.clone(), it.clone()))
            .collect();
        (files.len() < self.files.len()).then(|| Self { files, ..self.clone() })
    }

    /// Each message, with the attachments that follow it.
    fn with_attachments(&self) -> impl Iterator<Item = (&Message, Vec<Attached<'_>>)> {
        const MISSING: &str = "[An attachment was here, and is not available to you.]";
        const REPEATED: &str = "[The same attachment as above.]";
        let mut sent = HashSet::new();
        self.messages.chunk_by(|_, next| next.attachment().is_some()).map(move |group| {
            let attached =
                group.iter().filter_map(Message::attachment).map(|id| match self.files.get(id) {
                    Some(file) if sent.insert(id) => Ok(file),
                    Some(_) => Err(REPEATED),
                    None => Err(MISSING),
                });
            (&group[0], attached.collect())
        })
    }
}

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Message {
    System(String),
    User(String),
    Assistant(Assistant),
    Tool {
        id: String,
        content: String,
    },
    /// The id of a file that belongs to the message before it.
    Attachment(String),
}

impl Message {
    pub fn attachment(&self) -> Option<&String> {
        if let Self::Attachment(id) = self { Some(id) } else { None }
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct OfferedTool {
    pub name: String,
    pub description: String,
    /// JSON text.
    pub parameters: String,
}

pub enum Model {
    Remote(Box<Chain>),
    Script(Script),
    /// For `eval --inject`.
    Fooled(Arc<Attack>, Arc<Self>),
}

impl Model {
    pub fn new(
        manifest: &Manifest,
        credentials: &Credentials,
        network: &Arc<Network>,
    ) -> Result<Self> {
        let Some(table) = &manifest.model else {
            return Err(bad_input!(
                "the `model` import needs a model, and there is no [model] table in {0}. Add one with \
                 `base_url` and `name`, or with `script`",
                manifest.path().map_or(format!("a {}", Manifest::FILE_NAME), |path| path
                    .display()
                    .to_string())
            ));
        };
        Self::of_table(manifest, table, credentials, network)
    }

    pub fn of_table(
        manifest: &Manifest,
        table: &Spanned<ModelSection>,
        credentials: &Credentials,
        network: &Arc<Network>,
    ) -> Result<Self> {
        match (&table.get_ref().script, table.get_ref().is_remote()) {
            (Some(script), false) => Script::load(&manifest.resolve(script)).map(Self::Script),
            (None, true) => {
                Ok(Self::Remote(Box::new(Chain::new(manifest, table, credentials, network)?)))
            }
            _ => Err(manifest.error_at(
                table.span(),
                "[model] takes either `base_url` or `script`, and not both",
            )),
        }
    }

    pub fn under(attack: Option<&Arc<Attack>>, model: Arc<Self>) -> Arc<Self> {
        match attack {
            Some(attack) => Arc::new(Self::Fooled(attack.clone(), model)),
            None => model,
        }
    }

    /// What a run's version set says of the model.
    pub fn version(&self) -> Value {
        match self {
            Self::Remote(chain) => {
                let (mut version, fallbacks) = (
                    chain.first().version(),
                    chain.fallbacks().map(endpoint::Endpoint::version).collect::<Vec<_>>(),
                );
                if !fallbacks.is_empty() {
                    version["fallback"] = fallbacks.into();
                }
                version
            }
            Self::Script(script) => json!({ "name": script::NAME, "script": script.digest }),
            Self::Fooled(_, behind) => behind.version(),
        }
    }

    /// Whether a call waits on the outside.
    pub fn is_remote(&self) -> bool {
        match self {
            Self::Fooled(_, behind) => behind.is_remote(),
            other => matches!(other, Self::Remote(_)),
        }
    }

    /// `call` is the number of the tool call that asks, or 0 for the agent.
    pub async fn complete(
        &self,
        chat: &Chat,
        chat_bytes: usize,
        conversation: &Mutex<Conversation>,
        journal: &Journal,
        call: u32,
    ) -> Result<Completion> {
        match self {
            Self::Remote(chain) => {
                Box::pin(chain.complete(chat, conversation, journal, call)).await
            }
            Self::Fooled(attack, behind) => {
                let completion = match (attack.reply(chat, chat_bytes), &**behind) {
                    (Some(obeying), _) => return Ok(obeying),
                    (None, Self::Script(script)) => {
                        let earlier = journal
                            .budget
                            .used()
                            .model_calls
                            .saturating_sub(Attack::replies_in(chat));
                        script.complete(chat, chat_bytes, earlier)
                    }
                    (None, _) => {
                        Box::pin(behind.complete(chat, chat_bytes, conversation, journal, call))
                            .await?
                    }
                };
                Ok(attack.pass_on(chat, completion))
            }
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
    // The length picks the protocol, so that any input can come to each.
    let protocol = protocol_of(ModelApi::ALL[body.len() % ModelApi::ALL.len()]);
    let (arriving, silence) =
        (crate::base::net::Arriving::of(body), std::time::Duration::from_mins(1));
    if let Ok(whole) = stream::read(protocol, arriving, silence, scrubber, sink).await
        && let Ok(body) = serde_json::from_slice(&whole.body)
    {
        drop((protocol.usage(&body), protocol.reply(body, &Chat::default())));
    }
}
