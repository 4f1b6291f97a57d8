//! A stand-in for a provider, in each of the four protocols. `tests/real` holds both sides to the official SDKs.

use wiremock::{MockServer, ResponseTemplate};

use super::server::{completion, in_turn};
use super::{Value, calling, json, saying};

pub const APIS: [&str; 4] = ["chat", "anthropic", "responses", "gemini"];

/// The keys of a model's table.
pub fn keys(api: &str, server: &MockServer) -> String {
    format!("api = '{api}'\nbase_url = '{}/v1'\nname = 'mock-{api}'\n", server.uri())
}

pub fn ok(body: Value) -> ResponseTemplate {
    ResponseTemplate::new(200).set_body_json(body)
}

/// Each counts 1,000 tokens of input, of which 800 were cached, and 100 of output.
fn reply(api: &str, blocks: &Value) -> ResponseTemplate {
    ok(match api {
        "anthropic" => json!({
            "content": blocks, "stop_reason": "end_turn",
            "usage": { "input_tokens": 200, "cache_read_input_tokens": 800, "output_tokens": 100 },
        }),
        "responses" => json!({
            "output": blocks, "status": "completed", "error": null,
            "usage": { "input_tokens": 1000, "input_tokens_details": { "cached_tokens": 800 }, "output_tokens": 100 },
        }),
        "gemini" => json!({
            "candidates": [{ "content": { "parts": blocks }, "finishReason": "STOP" }],
            "usageMetadata": { "promptTokenCount": 1000, "cachedContentTokenCount": 800, "candidatesTokenCount": 60, "thoughtsTokenCount": 40 },
        }),
        _ => json!({
            "choices": [{ "message": blocks, "finish_reason": "stop" }],
            "usage": { "prompt_tokens": 1000, "prompt_tokens_details": { "cached_tokens": 800 }, "completion_tokens": 100 },
        }),
    })
}

pub fn says(api: &str, text: &str) -> ResponseTemplate {
    reply(
        api,
        &match api {
            "anthropic" => json!([{ "type": "text", "text": text }]),
            "responses" => {
                json!([{ "type": "message", "role": "assistant", "content": [{ "type": "output_text", "text": text }] }])
            }
            "gemini" => json!([{ "text": text }]),
            _ => saying(text),
        },
    )
}

/// With reasoning that has this signature, and something that the host does not know.
pub fn calls(api: &str, tool: &str, arguments: &Value, signature: &str) -> ResponseTemplate {
    reply(
        api,
        &match api {
            "anthropic" => json!([
                { "type": "thinking", "thinking": "Hm.", "signature": signature }, { "type": "novel" },
                { "type": "tool_use", "id": "toolu_1", "name": tool, "input": arguments },
            ]),
            "responses" => json!([
                { "type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": signature }, { "type": "novel" },
                { "type": "function_call", "id": "fc_1", "call_id": "call_1", "name": tool, "arguments": arguments.to_string() },
            ]),
            "gemini" => {
                json!([{ "functionCall": { "name": tool, "args": arguments }, "thoughtSignature": signature }, { "novel": 1 }])
            }
            _ => {
                let mut message = calling(&[(tool, arguments.clone())]);
                message["thinking_blocks"] = json!([{ "signature": signature, "novel": 1 }]);
                message
            }
        },
    )
}

pub async fn down() -> MockServer {
    in_turn(vec![ResponseTemplate::new(529)]).await
}

pub async fn answering(texts: &[&str]) -> MockServer {
    in_turn(texts.iter().map(|it| completion(&saying(it), "stop")).collect()).await
}
