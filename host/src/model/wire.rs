//! The chat completions format, as real servers bend it.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::{Assistant, Call, Chat, Finish, Message, Reply};
use crate::json::{MAX_VALUES, count_values, parse_untrusted};
use crate::trace::Usage;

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
            Ok(json!({ "type": "function", "function": { "name": tool.name, "description": tool.description, "parameters": parameters } }))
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

fn echo_call(call: &Call) -> Value {
    let mut fields = unknown_fields(call.extra.as_deref());
    let mut function = take_object(&mut fields, "function").unwrap_or_default();
    // Servers that render a chat template parse past arguments, and fail the request on broken ones.
    let parses = parse_untrusted(&call.arguments).is_ok_and(|arguments| arguments.is_object());
    function.insert("name".into(), call.name.as_str().into());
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

pub fn usage(body: &Value) -> Option<Usage> {
    let count = |key: &str| usize::try_from(body["usage"][key].as_u64()?).ok();
    Some(Usage {
        input_tokens: count("prompt_tokens")?,
        output_tokens: count("completion_tokens").unwrap_or(0),
        estimated: false,
    })
}

/// The message of an error body, in the shapes that OpenAI, Ollama, Gemini and vLLM use.
pub fn error_message(body: &Value) -> Option<&str> {
    let body = body.get(0).unwrap_or(body);
    [&body["error"]["message"], &body["error"], &body["message"], &body["detail"]]
        .into_iter()
        .find_map(Value::as_str)
}

pub fn reply(mut body: Value, earlier: &[Message]) -> Result<Reply, String> {
    let Some(Value::Object(choice)) = body.pointer_mut("/choices/0") else {
        return Err("it has no choices".to_owned());
    };
    let fields = take_object(choice, "message").ok_or("its first choice has no message")?;
    let finish = match choice.get("finish_reason").and_then(Value::as_str) {
        Some("length" | "max_tokens" | "model_length") => Finish::Length,
        Some("content_filter") => Finish::Filtered,
        Some("error") => return Err("the server failed part of the way through it".to_owned()),
        _ => Finish::Complete,
    };
    Ok(Reply { message: assistant(fields, finish, earlier)?, finish })
}

pub fn assistant(
    mut fields: Object,
    finish: Finish,
    earlier: &[Message],
) -> Result<Assistant, String> {
    fields.shift_remove("role");
    let content = match fields.shift_remove("content") {
        None | Some(Value::Null) => {
            fields.get("refusal").and_then(Value::as_str).map(str::to_owned)
        }
        Some(Value::String(text)) => Some(text),
        Some(Value::Array(parts)) => {
            Some(parts.iter().filter_map(|part| part["text"].as_str().or(part.as_str())).collect())
        }
        Some(_) => return Err("`content` is not text".to_owned()),
    };
    let mut calls: Vec<Call> = match fields.shift_remove("tool_calls") {
        None | Some(Value::Null) => Vec::new(),
        Some(Value::Array(calls)) => {
            calls.into_iter().map(|it| call(it, finish)).collect::<Result<_, _>>()?
        }
        Some(_) => return Err("`tool_calls` is not a list".to_owned()),
    };
    make_ids_unique(&mut calls, earlier);
    Ok(Assistant { content, calls, extra: as_extra(fields) })
}

fn call(value: Value, finish: Finish) -> Result<Call, String> {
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
    Ok(Call { id, name, arguments, extra: as_extra(fields) })
}

fn make_ids_unique(calls: &mut [Call], earlier: &[Message]) {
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
