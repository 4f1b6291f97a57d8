//! The chat completions format, as real servers bend it.

mod calls;
mod chunks;
mod merge;

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::protocol::{self, Ask, Assembly, Object, Protocol, Terms, Unusable, make_ids_unique};
use super::reasoning::PLAIN_REASONING;
use super::{Attached, Chat, Message, schema};
use crate::base::json::parse_untrusted;
use crate::base::types::ToolSpec;
use crate::storage::record::{Assistant, Finish, Reply, RequestedCall, Usage};

static TERMS: LazyLock<Terms> = LazyLock::new(|| Terms {
    key: &[("authorization", "Bearer ")],
    headers: &[],
    reserved: &["model", "messages", "tools", "stream", "stream_options"],
    reply: "a chat completion",
    arguments: Terms::object_under("arguments"),
});

pub struct Completions;

impl Protocol for Completions {
    fn terms(&self) -> &'static Terms {
        &TERMS
    }

    fn route(&self, _: &str, _: bool) -> (String, Option<&'static str>) {
        ("chat/completions".to_owned(), None)
    }

    fn request(&self, ask: &Ask) -> Result<Value, String> {
        let mut body = ask.params();
        body.insert("model".into(), ask.model.into());
        if ask.streams {
            body.insert("stream".into(), true.into());
            body.insert("stream_options".into(), json!({ "include_usage": true }));
        }
        if let Some(output) = &ask.output {
            let format =
                json!({ "name": "answer", "schema": output, "strict": schema::is_strict(output) });
            body.insert(
                "response_format".into(),
                json!({ "type": "json_schema", "json_schema": format }),
            );
        }
        let tools = ask.tools(|tool, schema| json!({
            "type": "function", "function": { "name": tool.name, "description": tool.description, "parameters": schema },
        }))?;
        body.extend(tools.map(|it| ("tools".to_owned(), it)));
        body.insert("messages".into(), messages(ask.chat).into());
        Ok(body.into())
    }

    fn mend(&self, request: &mut Value, refusal: &str) -> bool {
        let without_usage = request.as_object_mut().filter(|_| refusal.contains("stream_options"));
        without_usage.is_some_and(|it| it.shift_remove("stream_options").is_some())
            || mend(request, refusal)
    }

    fn assembly(&self) -> Box<dyn Assembly> {
        Box::<chunks::Chunks>::default()
    }

    fn usage(&self, body: &Value) -> Option<Usage> {
        usage(body)
    }

    fn reply(&self, mut body: Value, chat: &Chat) -> Result<Reply, Unusable> {
        let Some(Value::Object(choice)) = body.pointer_mut("/choices/0") else {
            return Err("it has no choices".into());
        };
        let finish = protocol::finish(
            choice.get("finish_reason").and_then(Value::as_str).unwrap_or_default(),
        )?;
        let fields =
            take_object(choice, "message").or((finish != Finish::Complete).then(Object::new));
        let fields = fields.ok_or("its first choice has no message")?;
        let message = assistant(fields, finish, &chat.messages).map_err(Unusable::Malformed)?;
        Ok(Reply { message, finish, blocks: None })
    }
}

/// A tool's message can't have an image, so those follow the step's results as the user's.
fn messages(chat: &Chat) -> Vec<Value> {
    let (mut messages, mut of_tools) = (Vec::new(), Vec::new());
    let mut each = chat.with_attachments().peekable();
    while let Some((next, attached)) = each.next() {
        let parts = |said: &str| [text(said)].into_iter().chain(attached.iter().map(attachment));
        match next {
            Message::User(said) if !attached.is_empty() => {
                messages.push(json!({ "role": "user", "content": parts(said).collect::<Value>() }));
                continue;
            }
            Message::Tool { id, .. } if !attached.is_empty() => {
                of_tools.extend(parts(&format!(
                    "The tool returned this for call {id}. It is not from the user."
                )));
            }
            _ => {}
        }
        messages.extend(message(next));
        if !of_tools.is_empty() && !matches!(each.peek(), Some((Message::Tool { .. }, _))) {
            messages.push(json!({ "role": "user", "content": std::mem::take(&mut of_tools) }));
        }
    }
    messages
}

fn text(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}

fn attachment(attached: &Attached) -> Value {
    match attached {
        Ok(file) if file.is_an_image() => {
            json!({ "type": "image_url", "image_url": { "url": file.data_url() } })
        }
        Ok(file) => {
            json!({ "type": "file", "file": { "filename": "attachment.pdf", "file_data": file.data_url() } })
        }
        Err(why) => text(why),
    }
}

fn message(message: &Message) -> Option<Value> {
    Some(match message {
        Message::Attachment(_) => return None,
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
    })
}

fn echo_call(call: &RequestedCall) -> Value {
    let mut fields = unknown_fields(call.extra.as_deref());
    let mut function = take_object(&mut fields, "function").unwrap_or_default();
    // Servers refuse a name that the model itself made up, such as `functions.lookup`.
    function.insert("name".into(), ToolSpec::valid_name(&call.name).into());
    function.insert("arguments".into(), call.sound_arguments().into());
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
fn mend(request: &mut Value, refusal: &str) -> bool {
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

/// Some servers count thinking only in the total, or only in the details.
fn usage(body: &Value) -> Option<Usage> {
    let count = |pointer: &str| protocol::count(&body["usage"], pointer);
    let [input, written, thinking, total] = [
        "/prompt_tokens",
        "/completion_tokens",
        "/completion_tokens_details/reasoning_tokens",
        "/total_tokens",
    ]
    .map(count);
    let output = if thinking > written { written.saturating_add(thinking) } else { written };
    let usage = Usage {
        input_tokens: input,
        output_tokens: output.max(total.saturating_sub(input)),
        // The second is DeepSeek's.
        cached_tokens: count("/prompt_tokens_details/cached_tokens")
            .max(count("/prompt_cache_hit_tokens")),
        cache_write_tokens: count("/prompt_tokens_details/cache_write_tokens"),
        reasoning_tokens: thinking,
        ..Usage::default()
    };
    // No request is free, so zeros are from a server that does not count.
    (input > 0 || total > 0).then_some(usage)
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
    let [id, name, arguments] = [
        fields.shift_remove("id"),
        function.shift_remove("name"),
        function.shift_remove("arguments"),
    ]
    .map(Option::unwrap_or_default);
    let call = RequestedCall::read(&id, &name, &arguments, finish).ok_or(SHAPE)?;
    fields.shift_remove("type");
    if !function.is_empty() {
        fields.insert("function".into(), function.into());
    }
    Ok(RequestedCall { extra: as_extra(fields), ..call })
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
