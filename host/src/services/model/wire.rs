//! The chat completions format, as real servers bend it.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::reasoning::PLAIN_REASONING;
use super::{Chat, Message, schema};
use crate::base::json::{MAX_VALUES, count_values, first_inexact_number, parse_untrusted};
use crate::base::types::ToolSpec;
use crate::storage::record::{Assistant, Finish, Reply, RequestedCall, Usage};

type Object = Map<String, Value>;

/// Request fields that `params` can't set.
pub const RESERVED: &[&str] = &["model", "messages", "tools", "stream", "stream_options"];
/// Request fields that OpenAI refuses when there are no tools.
const ONLY_WITH_TOOLS: &[&str] = &["tool_choice", "parallel_tool_calls"];

pub fn request(model: &str, params: &Object, chat: &Chat) -> Result<Value, String> {
    if chat.json_texts().map(count_values).sum::<usize>() > MAX_VALUES {
        return Err(format!(
            "the chat's schemas and extra fields have more than {MAX_VALUES} JSON values"
        ));
    }
    let mut body = params.clone();
    body.insert("model".into(), model.into());
    body.insert("messages".into(), chat.messages.iter().map(message).collect());
    if chat.tools.is_empty() {
        body.retain(|key, _| !ONLY_WITH_TOOLS.contains(&key.as_str()));
    } else {
        let tools = chat.tools.iter().map(|tool| {
            let parameters = parse_untrusted(&tool.parameters).map_err(|cause| format!("the parameters of `{}` are not JSON: {cause}", tool.name))?;
            Ok(json!({ "type": "function", "function": { "name": tool.name, "description": tool.description, "parameters": schema::as_servers_want(parameters) } }))
        });
        body.insert("tools".into(), tools.collect::<Result<_, String>>()?);
    }
    Ok(body.into())
}

fn message(message: &Message) -> Value {
    match message {
        Message::System(content) => json!({ "role": "system", "content": content }),
        Message::User(content) => json!({ "role": "user", "content": content }),
        Message::Tool { id, content } => {
            json!({ "role": "tool", "tool_call_id": id, "content": content })
        }
        Message::Assistant(Assistant { content, calls, extra }) => {
            // Ours go in last, so that a guest's extra fields can't replace them.
            let mut fields = unknown_fields(extra.as_deref());
            fields.insert("role".into(), "assistant".into());
            fields.shift_remove("tool_calls");
            if calls.is_empty() {
                fields.insert("content".into(), content.as_deref().unwrap_or_default().into());
            } else {
                fields.insert("content".into(), content.as_deref().into());
                fields.insert("tool_calls".into(), calls.iter().map(echo_call).collect());
            }
            fields.into()
        }
    }
}

fn echo_call(call: &RequestedCall) -> Value {
    let mut fields = unknown_fields(call.extra.as_deref());
    let mut function = take_object(&mut fields, "function").unwrap_or_default();
    // Servers that render a chat template parse past arguments, and fail the request on broken ones.
    let parses = parse_untrusted(&call.arguments).is_ok_and(|arguments| arguments.is_object());
    // Servers refuse a name that the model itself made up, such as `functions.lookup`.
    function.insert("name".into(), ToolSpec::valid_name(&call.name).into());
    function.insert("arguments".into(), if parses { &call.arguments } else { "{}" }.into());
    fields.insert("id".into(), call.id.as_str().into());
    fields.insert("type".into(), "function".into());
    fields.insert("function".into(), function.into());
    fields.into()
}

fn unknown_fields(extra: Option<&str>) -> Object {
    match extra.map(parse_untrusted) {
        Some(Ok(Value::Object(fields))) => fields,
        _ => Object::new(),
    }
}

/// Changes the one extra field of the assistant's messages that a refusal names. Returns whether it did.
pub fn mend(request: &mut Value, refusal: &str) -> bool {
    let messages = request["messages"]
        .as_array_mut()
        .into_iter()
        .flatten()
        .filter(|it| it["role"] == "assistant");
    let mut messages: Vec<&mut Object> = messages.filter_map(Value::as_object_mut).collect();
    if refusal.contains(PLAIN_REASONING)
        && ["passed back", "missing", "required"].iter().any(|it| refusal.contains(it))
    {
        messages.retain(|it| !it.contains_key(PLAIN_REASONING));
        for message in &mut messages {
            message.insert(PLAIN_REASONING.to_owned(), "".into());
        }
        return !messages.is_empty();
    }
    let is_named = |key: &&String| {
        let is_quoted =
            ['\'', '"', '`', '.'].iter().any(|mark| refusal.contains(&format!("{mark}{key}")));
        !["role", "content", "tool_calls"].contains(&key.as_str())
            && (is_quoted || (key.contains('_') && refusal.contains(*key)))
    };
    let Some(key) = messages.iter().flat_map(|it| it.keys()).find(is_named).cloned() else {
        return false;
    };
    for message in messages {
        message.shift_remove(&key);
    }
    true
}

/// Where a server gives arguments as an object with a number that parsing would round, makes them a text.
pub fn with_exact_arguments(body: &str) -> Cow<'_, str> {
    static KEY: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""arguments"\s*:\s*\{"#).expect("the pattern is valid"));
    let (mut exact, mut done, mut from) = (String::new(), 0, 0);
    while let Some(start) = KEY.find_at(body, from).map(|key| key.end() - 1)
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

/// Some servers count thinking only in the total, or only in the details.
pub fn usage(body: &Value) -> Option<Usage> {
    let count = |pointer: &str| usize::try_from(body["usage"].pointer(pointer)?.as_u64()?).ok();
    let [input, written, thinking, total] = [
        "/prompt_tokens",
        "/completion_tokens",
        "/completion_tokens_details/reasoning_tokens",
        "/total_tokens",
    ]
    .map(|it| count(it).unwrap_or(0));
    let output = if thinking > written { written.saturating_add(thinking) } else { written };
    let usage = Usage {
        input_tokens: input,
        output_tokens: output.max(total.saturating_sub(input)),
        estimated: false,
    };
    // No request is free, so zeros are from a server that does not count.
    (input > 0 || total > 0).then_some(usage)
}

/// Why a body gives no reply.
pub enum Unusable {
    Malformed(String),
    /// The server broke it off, for a reason that may pass.
    BrokenOff(String),
    /// It ended for a reason that is not known to mean that the model was done.
    Unfinished(String),
}

pub fn reply(mut body: Value, earlier: &[Message]) -> Result<Reply, Unusable> {
    let malformed = |cause: &str| Unusable::Malformed(cause.to_owned());
    let Some(Value::Object(choice)) = body.pointer_mut("/choices/0") else {
        return Err(malformed("it has no choices"));
    };
    let finish = finish(choice.get("finish_reason").and_then(Value::as_str).unwrap_or_default())?;
    let fields = take_object(choice, "message").or((finish != Finish::Complete).then(Object::new));
    let fields = fields.ok_or_else(|| malformed("its first choice has no message"))?;
    Ok(Reply { message: assistant(fields, finish, earlier).map_err(Unusable::Malformed)?, finish })
}

/// Only a reason that is known to mean so counts as complete. Gemini adds its own after a colon.
fn finish(reason: &str) -> Result<Finish, Unusable> {
    let word = reason.split(':').next().unwrap_or_default().trim().to_lowercase();
    match word.as_str() {
        "" | "stop" | "tool_calls" | "tool_call" | "tool_use" | "function_call" | "end_turn"
        | "stop_sequence" | "eos" | "eos_token" | "complete" | "completed" => Ok(Finish::Complete),
        "length"
        | "max_tokens"
        | "max_output_tokens"
        | "model_length"
        | "model_context_window_exceeded" => Ok(Finish::Length),
        "content_filter"
        | "content_filtered"
        | "safety"
        | "recitation"
        | "refusal"
        | "blocklist"
        | "prohibited_content"
        | "spii"
        | "sensitive"
        | "guardrail_intervened" => Ok(Finish::Filtered),
        "error"
        | "abort"
        | "insufficient_system_resource"
        | "network_error"
        | "function_call_filter"
        | "malformed_function_call" => Err(Unusable::BrokenOff(reason.to_owned())),
        _ => Err(Unusable::Unfinished(reason.to_owned())),
    }
}

/// Without the parts that are the model's thinking.
pub fn text_of(parts: &[Value]) -> String {
    let is_text = |part: &&Value| {
        part["type"].as_str().is_none_or(|it| matches!(it, "text" | "output_text"))
            && part["thought"] != true
    };
    parts
        .iter()
        .filter(is_text)
        .filter_map(|part| part["text"].as_str().or(part.as_str()))
        .collect()
}

pub fn assistant(
    mut fields: Object,
    finish: Finish,
    earlier: &[Message],
) -> Result<Assistant, String> {
    fields.shift_remove("role");
    let refusal = fields.get("refusal").and_then(Value::as_str).map(str::to_owned);
    let content = match fields.shift_remove("content") {
        None | Some(Value::Null) => refusal,
        // A stream most often opens with an empty text, whatever follows.
        Some(Value::String(text)) if text.is_empty() => refusal.or(Some(text)),
        Some(Value::String(text)) => Some(text),
        Some(Value::Array(parts)) => Some(text_of(&parts)),
        Some(_) => return Err("`content` is not text".to_owned()),
    };
    let mut calls: Vec<RequestedCall> = match fields.shift_remove("tool_calls") {
        None | Some(Value::Null) => Vec::new(),
        Some(Value::Array(calls)) => {
            calls.into_iter().map(|it| call(it, finish)).collect::<Result<_, _>>()?
        }
        Some(_) => return Err("`tool_calls` is not a list".to_owned()),
    };
    make_ids_unique(&mut calls, earlier);
    Ok(Assistant { content, calls, extra: as_extra(fields) })
}

fn call(value: Value, finish: Finish) -> Result<RequestedCall, String> {
    const SHAPE: &str =
        r#"a tool call must look like {"function": {"name": "…", "arguments": "{}"}}"#;
    let Value::Object(mut fields) = value else { return Err(SHAPE.to_owned()) };
    let mut function = take_object(&mut fields, "function").ok_or(SHAPE)?;
    let Some(Value::String(name)) = function.shift_remove("name") else {
        return Err(SHAPE.to_owned());
    };
    let arguments = match function.shift_remove("arguments") {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => text,
        Some(other) => other.to_string(),
    };
    // In a reply that was cut off, empty arguments are ones that never arrived.
    let arguments = if arguments.trim().is_empty() && finish == Finish::Complete {
        "{}".to_owned()
    } else {
        arguments
    };
    let id =
        fields.shift_remove("id").and_then(|id| id.as_str().map(str::to_owned)).unwrap_or_default();
    fields.shift_remove("type");
    if !function.is_empty() {
        fields.insert("function".into(), function.into());
    }
    Ok(RequestedCall { id, name, arguments, extra: as_extra(fields) })
}

fn make_ids_unique(calls: &mut [RequestedCall], earlier: &[Message]) {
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

fn take_object(fields: &mut Object, key: &str) -> Option<Object> {
    match fields.shift_remove(key)? {
        Value::Object(object) => Some(object),
        _ => None,
    }
}

fn as_extra(fields: Object) -> Option<String> {
    (!fields.is_empty()).then(|| Value::from(fields).to_string())
}
