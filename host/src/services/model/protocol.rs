//! What the four protocols have in common.

use std::borrow::Cow;
use std::collections::HashSet;

use regex::Regex;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::{Chat, Message, OfferedTool, schema};
use crate::base::json::{first_inexact_number, parse_untrusted};
use crate::storage::record::{Assistant, Finish, Reply, RequestedCall, Usage};

pub type Object = Map<String, Value>;

/// What is fixed about a protocol.
pub struct Terms {
    /// Each header that carries the key, and what comes before the key there.
    pub key: &'static [(&'static str, &'static str)],
    pub headers: &'static [(&'static str, &'static str)],
    /// Request fields that `params` can't set.
    pub reserved: &'static [&'static str],
    /// What an error calls a reply.
    pub reply: &'static str,
    /// Finds where a reply has a call's arguments as an object.
    pub arguments: Regex,
}

/// One request, before it has a protocol's form.
#[derive(Clone)]
pub struct Ask<'a> {
    pub model: &'a str,
    pub params: &'a Object,
    /// As [prepared](super::Conversation::prepare) for this model.
    pub chat: &'a Chat,
    /// The schema for the provider's own structured output.
    pub output: Option<Value>,
    pub caches: bool,
    pub streams: bool,
}

pub trait Protocol: Send + Sync {
    fn terms(&self) -> &'static Terms;

    /// What follows `base_url`, and a query.
    fn route(&self, model: &str, streams: bool) -> (String, Option<&'static str>);

    /// The messages come after the tools, so that each request starts as the one before did.
    fn request(&self, ask: &Ask) -> Result<Value, String>;

    /// Changes what a refusal names. Returns whether it did.
    fn mend(&self, _request: &mut Value, _refusal: &str) -> bool {
        false
    }

    fn assembly(&self) -> Box<dyn Assembly>;

    fn usage(&self, body: &Value) -> Option<Usage>;

    fn reply(&self, body: Value, chat: &Chat) -> Result<Reply, Unusable>;
}

/// One protocol's reply, as far as it has come.
pub trait Assembly: Send {
    /// Returns the text that this event adds to the reply.
    fn add(&mut self, event: Value) -> String;

    /// Whether no more events are to be read.
    fn has_ended(&self) -> bool {
        false
    }

    /// Whether the stream may end here.
    fn is_whole(&self) -> bool;

    /// Whether `[DONE]` alone says that it is whole.
    fn may_end_with_done(&self) -> bool {
        false
    }

    fn into_body(self: Box<Self>) -> Value;
}

/// Why a body gives no reply.
pub enum Unusable {
    Malformed(String),
    /// The server broke it off, for a reason that may pass.
    BrokenOff(String),
    /// It ended for a reason that is not known to mean that the model was done.
    Unfinished(String),
}

impl From<&str> for Unusable {
    fn from(cause: &str) -> Self {
        Self::Malformed(cause.to_owned())
    }
}

impl Terms {
    pub fn object_under(key: &str) -> Regex {
        Regex::new(&format!(r#""{key}"\s*:\s*\{{"#)).expect("the pattern is valid")
    }

    /// Where arguments are an object with a number that parsing would round, makes them a text.
    pub fn with_exact_arguments<'a>(&self, body: &'a str) -> Cow<'a, str> {
        let (mut exact, mut done, mut from) = (String::new(), 0, 0);
        while let Some(start) = self.arguments.find_at(body, from).map(|key| key.end() - 1)
            && let Some(Ok(object)) =
                serde_json::Deserializer::from_str(&body[start..]).into_iter::<&RawValue>().next()
        {
            from = start + object.get().len();
            if first_inexact_number(object.get()).is_some() {
                exact.extend([&body[done..start], &Value::from(object.get()).to_string()]);
                done = from;
            }
        }
        if done == 0 { body.into() } else { (exact + &body[done..]).into() }
    }
}

impl Ask<'_> {
    /// `params`, without those that servers refuse when there are no tools.
    pub fn params(&self) -> Object {
        const ONLY_WITH_TOOLS: &[&str] = &["tool_choice", "parallel_tool_calls", "toolConfig"];
        let mut params = self.params.clone();
        params.retain(|key, _| !self.chat.tools.is_empty() || !ONLY_WITH_TOOLS.contains(&&**key));
        params
    }

    /// For a protocol that has it apart from the messages.
    pub fn system(&self) -> Option<String> {
        let texts = self.chat.messages.iter().filter_map(|message| match message {
            Message::System(text) => Some(text.as_str()),
            _ => None,
        });
        Some(texts.collect::<Vec<_>>().join("\n\n")).filter(|it| !it.trim().is_empty())
    }

    /// None if there are none. `form` is given each with its schema.
    pub fn tools(
        &self,
        form: impl Fn(&OfferedTool, Value) -> Value,
    ) -> Result<Option<Value>, String> {
        let each = self.chat.tools.iter().map(|tool| {
            let parameters = parse_untrusted(&tool.parameters).map_err(|cause| {
                format!("the parameters of `{}` are not JSON: {cause}", tool.name)
            })?;
            Ok(form(tool, schema::as_servers_want(parameters)))
        });
        (!self.chat.tools.is_empty()).then(|| each.collect()).transpose()
    }
}

/// The object under a key, which is made if there is none.
pub fn inner<'a>(fields: &'a mut Object, key: &str) -> &'a mut Value {
    let inner = fields.entry(key).or_insert(Value::Null);
    if !inner.is_object() {
        *inner = Object::new().into();
    }
    inner
}

/// Where two messages of one role may not follow each other, this adds to the last.
pub fn add_to_turn(
    turns: &mut Vec<(&'static str, Vec<Value>)>,
    role: &'static str,
    parts: Vec<Value>,
) {
    match turns.last_mut() {
        _ if parts.is_empty() => {}
        Some((last, earlier)) if *last == role => earlier.extend(parts),
        _ => turns.push((role, parts)),
    }
}

/// By how the built-in agent words one.
pub fn is_a_failure(result: &str) -> bool {
    result.starts_with("Error: ") || result.starts_with("Refused: ")
}

pub fn count(usage: &Value, pointer: &str) -> usize {
    usage.pointer(pointer).and_then(|it| it.as_u64()?.try_into().ok()).unwrap_or(0)
}

/// Only a reason that is known to mean so counts as complete. Gemini adds its own after a colon.
pub fn finish(reason: &str) -> Result<Finish, Unusable> {
    let word = reason.split(':').next().unwrap_or_default().trim().to_lowercase();
    match word.as_str() {
        "" | "stop" | "tool_calls" | "tool_call" | "tool_use" | "function_call" | "end_turn"
        | "stop_sequence" | "eos" | "eos_token" | "complete" | "completed" => Ok(Finish::Complete),
        "length"
        | "max_tokens"
        | "max_output_tokens"
        | "model_length"
        | "max_messages"
        | "reasoning_deadline_exceeded"
        | "continuation"
        | "model_context_window_exceeded" => Ok(Finish::Length),
        "content_filter"
        | "content_filtered"
        | "safety"
        | "recitation"
        | "refusal"
        | "blocklist"
        | "prohibited_content"
        | "spii"
        | "model_armor"
        | "image_safety"
        | "image_recitation"
        | "image_prohibited_content"
        | "sensitive"
        | "guardrail_intervened" => Ok(Finish::Filtered),
        "error"
        | "abort"
        | "insufficient_system_resource"
        | "network_error"
        | "malformed_response"
        | "unexpected_tool_call"
        | "schema_enforcement_failed"
        | "function_call_filter"
        | "malformed_function_call" => Err(Unusable::BrokenOff(reason.to_owned())),
        _ => Err(Unusable::Unfinished(reason.to_owned())),
    }
}

impl RequestedCall {
    pub(super) fn read(
        id: &Value,
        name: &Value,
        arguments: &Value,
        finish: Finish,
    ) -> Option<Self> {
        let arguments = match arguments {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        // In a reply that was cut off, empty arguments are ones that never arrived.
        let has_none = arguments.trim().is_empty() && finish == Finish::Complete;
        Some(Self {
            id: id.as_str().unwrap_or_default().to_owned(),
            name: name.as_str()?.to_owned(),
            arguments: if has_none { "{}".to_owned() } else { arguments },
            extra: None,
        })
    }

    /// Servers parse past arguments, and fail the request on broken ones.
    pub(super) fn object(&self) -> Option<Value> {
        parse_untrusted(&self.arguments).ok().filter(Value::is_object)
    }

    pub(super) fn sound_arguments(&self) -> &str {
        if self.object().is_some() { &self.arguments } else { "{}" }
    }
}

pub fn make_ids_unique(calls: &mut [RequestedCall], earlier: &[Message]) {
    let earlier_calls = super::assistants(earlier).flat_map(|message| &message.calls);
    let mut taken: HashSet<String> = earlier_calls.map(|call| call.id.clone()).collect();
    let mut number = taken.len();
    for call in calls {
        while call.id.trim().is_empty() || !taken.insert(call.id.clone()) {
            number += 1;
            // Nine letters and digits, the only form that Mistral's templates accept.
            call.id = format!("call{number:05}");
        }
    }
}

/// What is read out of a reply's blocks.
#[derive(Default)]
pub struct Reading {
    pub text: String,
    pub reasoning: String,
    pub calls: Vec<RequestedCall>,
}

impl Reading {
    pub fn into_reply(mut self, blocks: Vec<Value>, finish: Finish, chat: &Chat) -> Reply {
        make_ids_unique(&mut self.calls, &chat.messages);
        let extra = (!self.reasoning.is_empty())
            .then(|| serde_json::json!({ "reasoning": self.reasoning }).to_string());
        let content = Some(self.text).filter(|it| !it.is_empty());
        let blocks = (!blocks.is_empty()).then(|| Value::from(blocks).to_string());
        Reply { message: Assistant { content, calls: self.calls, extra }, finish, blocks }
    }
}

impl Assistant {
    /// In a chat that was prepared for a protocol with blocks, those that this model itself sent.
    pub(super) fn own_blocks(&self) -> Option<Vec<Value>> {
        serde_json::from_str(self.extra.as_deref()?).ok()
    }

    pub(super) fn text(&self) -> Option<&str> {
        self.content.as_deref().filter(|it| !it.trim().is_empty())
    }
}

pub fn take_list(value: &mut Value, pointer: &str) -> Option<Vec<Value>> {
    value.pointer_mut(pointer)?.as_array_mut().map(std::mem::take)
}

pub fn text_in<'a>(value: &'a Value, key: &str) -> &'a str {
    value[key].as_str().unwrap_or_default()
}
