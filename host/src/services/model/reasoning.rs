//! A model's reasoning on its way back to that model. It is done here so that it holds for any agent.
//!
//! Some servers sign reasoning over all that came before it, and refuse it once that has been edited.
//! Others refuse a call from an earlier turn that comes without its reasoning. None gets another's.

use crate::base::manifest::ModelApi;
use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use blake3::{Hash, Hasher};
use serde_json::{Value, json};

use super::{Chat, Message};
use crate::base::json;
use crate::storage::record::{Assistant, Completion, ModelOutcome, PastReasoning, Reply};

pub const PLAIN_REASONING: &str = "reasoning_content";

impl PastReasoning {
    pub fn call(tool: &str, arguments: &str) -> String {
        json::digest_of(&(tool, arguments))
    }

    pub fn answer(text: &str) -> String {
        json::digest_of(&text)
    }

    pub fn of(completion: Completion, led_to: String) -> Option<Self> {
        let ModelOutcome::Reply(reply) = completion.outcome else { return None };
        let text = json::parse_untrusted(&reply.message.extra?).ok()?[PLAIN_REASONING]
            .as_str()?
            .to_owned();
        Some(Self { model: completion.model, led_to, text })
    }
}

/// Whose replies are whose own.
#[derive(Clone)]
pub struct Provider {
    pub api: ModelApi,
    pub server: Option<String>,
    pub account: Option<String>,
    pub model: String,
}

impl Provider {
    /// A reply that format 1 stored names no account.
    fn is(&self, other: &Self) -> bool {
        (self.api, &self.server, &self.model) == (other.api, &other.server, &other.model)
            && (self.account.is_none() || self.account == other.account)
    }
}

/// What the host knows of one run's chats. It is built anew on each pass through the run.
#[derive(Default)]
pub struct Conversation {
    earlier: Vec<PastReasoning>,
    /// For the extra fields of each signed reply, the chats that it was a reply to.
    signed_over: HashMap<Hash, HashSet<Hash>>,
    /// Who sent the extra fields of each reply and call.
    senders: HashMap<Hash, Vec<Provider>>,
    /// Each reply's blocks, by all that came before it and by what the agent was given of it. No agent handles them.
    blocks: HashMap<(Hash, Hash), (Provider, String)>,
}

impl Conversation {
    pub fn remember(&mut self, earlier: Vec<PastReasoning>) {
        self.earlier = earlier;
    }

    pub fn note(&mut self, chat: &Chat, completion: &Completion) {
        let ModelOutcome::Reply(Reply { message, blocks, .. }) = &completion.outcome else {
            return;
        };
        let Completion { api, server, account, model, .. } = completion;
        let provider = || Provider {
            api: *api,
            server: server.clone(),
            account: account.clone(),
            model: model.clone(),
        };
        for extra in message.calls.iter().map(|it| &it.extra).chain([&message.extra]).flatten() {
            self.senders.entry(blake3::hash(extra.as_bytes())).or_default().push(provider());
        }
        if let Some((blocks, whole)) =
            blocks.as_ref().and_then(|it| Some((it, prefixes(chat).last()?)))
        {
            self.blocks.insert((whole, as_given(message)), (provider(), blocks.clone()));
        } else if let Some(extra) =
            message.extra.as_deref().filter(|it| without_signatures(it).is_some())
        {
            let whole = prefixes(chat).last();
            self.signed_over.entry(blake3::hash(extra.as_bytes())).or_default().extend(whole);
        }
    }

    /// The chat as it goes to this model. For a protocol with blocks, a reply's `extra` has those, or else nothing.
    pub fn prepare<'a>(&self, chat: &'a Chat, to: &Provider) -> Cow<'a, Chat> {
        let mut prepared = Cow::Borrowed(chat);
        if to.api != ModelApi::Chat {
            for (message, before) in prepared.to_mut().messages.iter_mut().zip(prefixes(chat)) {
                if let Message::Assistant(reply) = message {
                    let own =
                        self.blocks.get(&(before, as_given(reply))).filter(|(from, _)| from.is(to));
                    reply.extra = own.map(|(_, blocks)| blocks.clone());
                }
            }
            return prepared;
        }
        for (index, extra) in self.unsigned(chat).into_iter().chain(self.restored(chat, &to.model))
        {
            if let Message::Assistant(message) = &mut prepared.to_mut().messages[index] {
                message.extra = Some(extra);
            }
        }
        let is_anothers = |extra: &Option<String>| {
            extra
                .as_ref()
                .and_then(|it| self.senders.get(&blake3::hash(it.as_bytes())))
                .is_some_and(|from| !from.iter().any(|it| it.is(to)))
        };
        for (index, message) in chat.messages.iter().enumerate() {
            if let Message::Assistant(given) = message
                && (is_anothers(&given.extra)
                    || given.calls.iter().any(|it| is_anothers(&it.extra)))
                && let Message::Assistant(reply) = &mut prepared.to_mut().messages[index]
            {
                reply.extra = None;
                reply.calls.iter_mut().for_each(|call| call.extra = None);
            }
        }
        prepared
    }

    /// New extra fields for each signed reply that no longer follows what it was signed over.
    fn unsigned(&self, chat: &Chat) -> Vec<(usize, String)> {
        if self.signed_over.is_empty() {
            return Vec::new();
        }
        let each = chat.messages.iter().zip(prefixes(chat)).enumerate();
        each.filter_map(|(index, (message, before))| {
            let Message::Assistant(Assistant { extra: Some(extra), .. }) = message else {
                return None;
            };
            let is_edited =
                !self.signed_over.get(&blake3::hash(extra.as_bytes()))?.contains(&before);
            Some((index, is_edited.then(|| without_signatures(extra))??))
        })
        .collect()
    }

    /// Extra fields for the replies of earlier turns, which an agent gets without theirs.
    fn restored(&self, chat: &Chat, model: &str) -> Vec<(usize, String)> {
        let mut rest: Vec<_> = self.earlier.iter().filter(|it| it.model == model).collect();
        if rest.is_empty() {
            return Vec::new();
        }
        // From the end, since an agent leaves out the oldest turns.
        let each = chat.messages.iter().enumerate().rev();
        each.filter_map(|(index, message)| {
            let Message::Assistant(Assistant { content, calls, extra: None }) = message else {
                return None;
            };
            let led_to = match calls.first() {
                Some(call) => PastReasoning::call(&call.name, &call.arguments),
                None => PastReasoning::answer(content.as_deref()?),
            };
            let text = match rest.iter().rposition(|it| it.led_to == led_to) {
                Some(place) => rest.drain(place..).next()?.text.as_str(),
                None => calls.first().map(|_| "")?,
            };
            Some((index, json!({ PLAIN_REASONING: text }).to_string()))
        })
        .collect()
    }
}

/// Without the extra fields, which an agent need not keep.
fn as_given(reply: &Assistant) -> Hash {
    let calls: Vec<_> = reply.calls.iter().map(|it| [&it.id, &it.name, &it.arguments]).collect();
    blake3::hash(&json::to_bytes(&(&reply.content, calls)))
}

/// A digest of all that comes before each message, and then of the whole chat.
fn prefixes(chat: &Chat) -> impl Iterator<Item = Hash> {
    let parts = std::iter::once(json::to_bytes(&chat.tools))
        .chain(chat.messages.iter().map(json::to_bytes));
    parts.scan(Hasher::new(), |hasher, part| Some(hasher.update(&part).finalize()))
}

/// None if there are none.
fn without_signatures(extra: &str) -> Option<String> {
    let mut fields = json::parse_untrusted(extra).ok()?;
    strip(&mut fields).then(|| fields.to_string())
}

/// Gemini's are left. They hold whatever came before them, and it refuses a call that lacks its own.
fn strip(value: &mut Value) -> bool {
    let Value::Object(fields) = value else { return false };
    let is_signed = |block: &Value| {
        let format = block["format"].as_str().unwrap_or_default();
        let has_signature = block["signature"].as_str().is_some_and(|it| !it.is_empty());
        !format.starts_with("google")
            && (has_signature
                || format.starts_with("anthropic")
                || block["type"] == "redacted_thinking")
    };
    let mut has_changed = false;
    fields.retain(|key, field| {
        let goes = match field {
            _ if key == "extra_content" || key.starts_with("thought") => false,
            Value::Array(blocks) if blocks.iter().any(is_signed) => true,
            Value::String(_) => key.ends_with("signature"),
            _ => {
                has_changed |= strip(field);
                false
            }
        };
        has_changed |= goes;
        !goes
    });
    has_changed
}
