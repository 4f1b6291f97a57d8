//! The forms in which other frameworks save a conversation, turned into chat messages.

use std::borrow::Cow;

use serde_json::{Value, json};

const FORMS: &str = "A transcript can have OpenAI's or Anthropic's chat messages, LangChain's messages, \
    the items of the Responses API, or JSON Lines with an Anthropic message under `message` in each";

/// Lines that a log has beside its wrapped messages, and items that neither say nor do anything.
const PASSED_OVER: &[&str] = &[
    "reasoning",
    "summary",
    "result",
    "system",
    "file-history-snapshot",
    "queue-operation",
    "progress",
];

/// None for what is no part of the conversation.
pub fn message(saved: &Value) -> Result<Option<Cow<'_, Value>>, String> {
    let kind = saved["type"].as_str().unwrap_or_default();
    let owned = match kind {
        _ if saved["role"].is_string() => return Ok(Some(Cow::Borrowed(saved))),
        _ if saved["message"]["role"].is_string() => {
            return Ok(Some(Cow::Borrowed(&saved["message"])));
        }
        // As `dumpd` writes it, with the class last in `id`.
        "constructor"
            if let Some(class) = saved["id"].as_array().and_then(|it| it.last()?.as_str()) =>
        {
            of_langchain(class, &saved["kwargs"])
        }
        // As `messages_to_dict` does.
        _ if saved["data"].get("content").is_some() => of_langchain(kind, &saved["data"]),
        "function_call" | "custom_tool_call" => {
            let arguments = saved.get("arguments").unwrap_or(&saved["input"]);
            Some(
                json!({ "role": "assistant", "tool_calls": [{ "id": saved["call_id"], "name": saved["name"], "arguments": arguments }] }),
            )
        }
        "function_call_output" | "custom_tool_call_output" => Some(
            json!({ "role": "tool", "tool_call_id": saved["call_id"], "content": saved["output"] }),
        ),
        _ if saved.get("content").is_some()
            && let Some(message) = of_langchain(kind, saved) =>
        {
            Some(message)
        }
        _ if PASSED_OVER.contains(&kind) => return Ok(None),
        _ => None,
    };
    let unknown = || match kind {
        "" => format!("there is no `role`. {FORMS}"),
        // It may be a call, which must not pass unjudged.
        _ => format!("there is no `role`, and the type `{kind}` is not read. {FORMS}"),
    };
    owned.map(|it| Some(Cow::Owned(it))).ok_or_else(unknown)
}

/// Whether it is a call that is an item of its own, and so may be one of several that a reply made together.
pub fn is_a_lone_call(saved: &Value) -> bool {
    ["function_call", "custom_tool_call"].iter().any(|it| saved["type"] == *it)
}

fn of_langchain(kind: &str, fields: &Value) -> Option<Value> {
    let role = match kind.to_lowercase().trim_end_matches("chunk").trim_end_matches("message") {
        "chat" => fields["role"].as_str()?.to_owned(),
        known @ ("human" | "ai" | "system" | "tool" | "function") => known.to_owned(),
        _ => return None,
    };
    let mut message = fields.as_object()?.clone();
    message.insert("role".to_owned(), role.into());
    // A call whose arguments did not parse was still tried.
    if let Some(Value::Array(invalid)) =
        message.remove("invalid_tool_calls").filter(|it| it[0].is_object())
    {
        message.entry("tool_calls").or_insert(json!([])).as_array_mut()?.extend(invalid);
    }
    message.remove("tool_call_chunks");
    Some(message.into())
}
