//! Reading what a server sends. The SDK drops a message that does not fit its types, and the call that it
//! answers would then hang. So each is mended here, or becomes an error for that call.

use std::sync::LazyLock;

use regex::Regex;
use rmcp::model::{ErrorCode, ErrorData, RequestId, ServerJsonRpcMessage};
use serde::Deserialize;
use serde_json::{Value, json};

use super::content;
use crate::base::json::without_lone_halves;

/// Well above `max_result_bytes`, since an image in a result is not part of its text.
pub const MAX_MESSAGE_BYTES: usize = 32 * crate::base::files::MIB;
/// The call may or may not have happened. The TypeScript SDK gives this code to a request that timed out,
/// and proxies pass it on.
pub const OUTCOME_UNKNOWN: ErrorCode = ErrorCode(-32001);

pub enum Reading {
    Message(Box<ServerJsonRpcMessage>),
    /// It was meant as an answer, to this request if it says.
    Unreadable(Option<RequestId>, String),
    /// An error with no id, which may be for a request or for a notification.
    Nameless(String),
    /// Such as a line of a log.
    Noise,
}

pub fn error(id: RequestId, code: ErrorCode, message: String) -> ServerJsonRpcMessage {
    ServerJsonRpcMessage::error(ErrorData::new(code, message, None), Some(id))
}

pub fn unreadable(id: RequestId, why: &str) -> ServerJsonRpcMessage {
    error(id, OUTCOME_UNKNOWN, format!("its reply can't be read: {why}"))
}

pub fn read(text: &str) -> Reading {
    static ID: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"["']id["']\s*:\s*["']?(\d+)"#).expect("the pattern is valid")
    });
    let text = without_lone_halves(
        text.trim_start_matches(|it: char| it.is_whitespace() || it == '\u{feff}'),
    );
    if !text.starts_with('{') {
        return after_other_output(&text);
    }
    let has_key = |key| text.contains(&format!("\"{key}\"")) || text.contains(&format!("'{key}'"));
    let mut message: Value = match serde_json::from_str(&text) {
        Ok(message) => message,
        Err(_) if !(has_key("jsonrpc") && (has_key("result") || has_key("error"))) => {
            return Reading::Noise;
        }
        Err(cause) => {
            let id =
                ID.captures(&text).and_then(|found| found[1].parse().ok()).map(RequestId::Number);
            return Reading::Unreadable(id, crate::base::names::explain_json(&cause));
        }
    };
    let id = RequestId::deserialize(&message["id"]).ok();
    if id.is_none()
        && message["error"]["code"].is_i64()
        && message.get("jsonrpc").or(message.get("id")).is_some()
    {
        return Reading::Nameless(format!(
            "it names no request, and says {}",
            message["error"]["message"]
        ));
    }
    let is_a_reply = id.is_some()
        && message.get("method").is_none()
        && ["jsonrpc", "result"].iter().any(|key| message.get(key).is_some());
    if is_a_reply {
        mend(&mut message);
    }
    match serde_json::from_value(message) {
        Ok(message) => Reading::Message(Box::new(message)),
        Err(_) if is_a_reply => {
            Reading::Unreadable(id, "it has neither a result nor an error".to_owned())
        }
        Err(_) => Reading::Noise,
    }
}

/// A server may print something before a reply, with no line break. But so does one that logs the messages
/// that it gets and sends, so only a whole result of MCP's counts.
fn after_other_output(line: &str) -> Reading {
    const RESULT_KEYS: [&str; 5] =
        ["content", "structuredContent", "tools", "protocolVersion", "supportedVersions"];
    let rest = &line[line.find('{').unwrap_or(line.len())..];
    match rest.parse::<Value>() {
        Ok(message) if RESULT_KEYS.iter().any(|key| message["result"].get(key).is_some()) => {
            read(rest)
        }
        _ => Reading::Noise,
    }
}

fn mend(reply: &mut Value) {
    reply["jsonrpc"] = "2.0".into();
    let Value::Object(fields) = reply else { return };
    fields.retain(|_, value| !value.is_null());
    if let Some(error) = fields.get_mut("error") {
        let said = error["message"]
            .as_str()
            .or(error.as_str())
            .map_or_else(|| error.to_string(), str::to_owned);
        let code = error["code"]
            .as_i64()
            .and_then(|it| i32::try_from(it).ok())
            .unwrap_or(ErrorCode::INTERNAL_ERROR.0);
        *error = json!({ "code": code, "message": said, "data": error.get("data") });
    }
    let Some(result) = fields.get_mut("result") else { return };
    if let Some(Value::Array(tools)) = result.get_mut("tools") {
        *tools = tools.iter().map(tool).collect();
    } else if result.get("content").or(result.get("structuredContent")).is_some() {
        *result = content::simplified(result);
    }
}

/// With only what the host uses, so that an odd field loses neither this tool nor the list.
fn tool(listed: &Value) -> Value {
    let schema = match &listed["inputSchema"] {
        Value::Null => json!({ "type": "object" }),
        schema @ Value::Object(_) => schema.clone(),
        // It stays what it is, for the check of schemas to judge.
        other => json!({ "allOf": [other] }),
    };
    let name = listed["name"].as_str().unwrap_or_default();
    json!({ "name": name, "description": listed["description"].as_str(), "inputSchema": schema })
}
