//! Gemini's `generateContent`.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::protocol::{
    self, Ask, Assembly, Protocol, Reading, Terms, Unusable, add_to_turn, count, inner, take_list,
    text_in,
};
use super::{Attached, Chat, Message};
use crate::base::types::ToolSpec;
use crate::storage::record::{Assistant, Finish, Reply, RequestedCall, Usage};

const PARTS: &str = "/candidates/0/content/parts";
const SIGNATURE: &str = "thoughtSignature";
/// Google's word for a step that this model did not sign. Without one, the step is refused.
const UNSIGNED: &str = "skip_thought_signature_validator";

static TERMS: LazyLock<Terms> = LazyLock::new(|| Terms {
    key: &[("x-goog-api-key", "")],
    headers: &[],
    reserved: &["model", "contents", "systemInstruction", "system_instruction", "tools"],
    reply: "one of Gemini's",
    arguments: Terms::object_under("args"),
});

pub struct GenerateContent;

impl Protocol for GenerateContent {
    fn terms(&self) -> &'static Terms {
        &TERMS
    }

    fn route(&self, model: &str, streams: bool) -> (String, Option<&'static str>) {
        let kind = if model.contains('/') { "" } else { "models/" };
        let method = if streams { "streamGenerateContent" } else { "generateContent" };
        (format!("{kind}{model}:{method}"), streams.then_some("alt=sse"))
    }

    fn request(&self, ask: &Ask) -> Result<Value, String> {
        let mut body = ask.params();
        if let Some(output) = &ask.output {
            let config = inner(&mut body, "generationConfig");
            config["responseMimeType"] = "application/json".into();
            config["responseJsonSchema"] = output.clone();
        }
        let tools = ask.tools(|tool, schema| json!({
            "name": wire_name(&tool.name), "description": tool.description, "parametersJsonSchema": schema,
        }))?;
        body.extend(tools.map(|it| ("tools".to_owned(), json!([{ "functionDeclarations": it }]))));
        body.extend(
            ask.system()
                .map(|it| ("systemInstruction".to_owned(), json!({ "parts": [text(&it)] }))),
        );
        body.insert("contents".into(), contents(ask.chat));
        Ok(body.into())
    }

    fn assembly(&self) -> Box<dyn Assembly> {
        Box::<Chunks>::default()
    }

    fn usage(&self, body: &Value) -> Option<Usage> {
        let count = |pointer| count(&body["usageMetadata"], pointer);
        let reasoning_tokens = count("/thoughtsTokenCount");
        (count("/promptTokenCount") > 0).then(|| Usage {
            input_tokens: count("/promptTokenCount")
                .saturating_add(count("/toolUsePromptTokenCount")),
            output_tokens: count("/candidatesTokenCount").saturating_add(reasoning_tokens),
            cached_tokens: count("/cachedContentTokenCount"),
            reasoning_tokens,
            ..Usage::default()
        })
    }

    fn reply(&self, mut body: Value, chat: &Chat) -> Result<Reply, Unusable> {
        let finish = match body["candidates"][0]["finishReason"].as_str() {
            Some(reason) => protocol::finish(reason)?,
            None if body["promptFeedback"]["blockReason"].is_string() => Finish::Filtered,
            None => return Err("it has no candidate with a finishReason".into()),
        };
        let (parts, mut reading) =
            (take_list(&mut body, PARTS).unwrap_or_default(), Reading::default());
        for part in &parts {
            let said =
                if part["thought"] == true { &mut reading.reasoning } else { &mut reading.text };
            said.push_str(text_in(part, "text"));
            if is_a_call(part) {
                let asked = &part["functionCall"];
                let call =
                    RequestedCall::read(&asked["id"], &asked["name"], &asked["args"], finish);
                let call = call.ok_or("a functionCall has no name")?;
                let offered = chat.tools.iter().find(|it| wire_name(&it.name) == call.name);
                reading.calls.push(RequestedCall {
                    name: offered.map_or(call.name, |it| it.name.clone()),
                    ..call
                });
            }
        }
        Ok(reading.into_reply(parts, finish, chat))
    }
}

fn is_a_call(part: &Value) -> bool {
    part["functionCall"].is_object()
}

/// A name must start with a letter or `_`.
fn wire_name(name: &str) -> String {
    let name = ToolSpec::valid_name(name);
    if name.starts_with(|it: char| it.is_ascii_alphabetic() || it == '_') {
        name
    } else {
        format!("_{name}")
    }
}

fn text(text: &str) -> Value {
    json!({ "text": text })
}

fn attachment(attached: &Attached) -> Value {
    match attached {
        Ok(file) => {
            json!({ "inlineData": { "mimeType": file.media_type(), "data": file.base64() } })
        }
        Err(why) => text(why),
    }
}

fn contents(chat: &Chat) -> Value {
    // A result names its call as the call did: by its tool, and by an id only if it had one.
    let (mut turns, mut calls) = (Vec::new(), HashMap::new());
    for (message, attached) in chat.with_attachments() {
        let said = match message {
            Message::User(said) => text(said),
            Message::Tool { id, content } => {
                let mut result: Value =
                    calls.remove(id).unwrap_or_else(|| json!({ "name": "unknown" }));
                let key = if protocol::is_a_failure(content) { "error" } else { "output" };
                result["response"] = json!({ key: content });
                json!({ "functionResponse": result })
            }
            Message::Assistant(reply) => {
                let parts = assistant(reply);
                for (part, call) in parts.iter().filter(|it| is_a_call(it)).zip(&reply.calls) {
                    let named = ["id", "name"]
                        .into_iter()
                        .filter_map(|key| Some((key, part["functionCall"].get(key)?.clone())));
                    calls.insert(&call.id, named.collect());
                }
                add_to_turn(&mut turns, "model", parts);
                continue;
            }
            Message::System(_) | Message::Attachment(_) => continue,
        };
        add_to_turn(
            &mut turns,
            "user",
            [said].into_iter().chain(attached.iter().map(attachment)).collect(),
        );
    }
    let content = |(role, mut parts): (_, Vec<Value>)| {
        parts.sort_by_key(|part| part.get("functionResponse").is_none());
        json!({ "role": role, "parts": parts })
    };
    turns.into_iter().map(content).collect()
}

fn assistant(reply: &Assistant) -> Vec<Value> {
    let mut parts = reply.own_blocks().unwrap_or_else(|| {
        let mut calls: Vec<_> = reply
            .calls
            .iter()
            .map(|call| json!({ "functionCall": { "name": wire_name(&call.name) } }))
            .collect();
        calls.first_mut().into_iter().for_each(|first| first[SIGNATURE] = UNSIGNED.into());
        reply.text().map(text).into_iter().chain(calls).collect()
    });
    for (part, call) in parts.iter_mut().filter(|it| is_a_call(it)).zip(&reply.calls) {
        part["functionCall"]["args"] = call.object().unwrap_or_else(|| json!({}));
    }
    parts
}

/// Each chunk has the form of a whole reply, with the next parts.
#[derive(Default)]
struct Chunks {
    parts: Vec<Value>,
    finish_reason: Value,
    feedback: Value,
    usage: Value,
}

/// A part with anything more, such as a signature, must stay as it came.
fn is_only_text(part: &Value) -> bool {
    part["text"].is_string()
        && part.as_object().is_some_and(|it| it.keys().all(|key| key == "text" || key == "thought"))
}

impl Assembly for Chunks {
    fn add(&mut self, mut chunk: Value) -> String {
        let mut said = String::new();
        for part in take_list(&mut chunk, PARTS).unwrap_or_default() {
            if part["thought"] != true {
                said.push_str(text_in(&part, "text"));
            }
            let open = self
                .parts
                .last_mut()
                .filter(|it| is_only_text(it) && it["thought"] == part["thought"]);
            match open.and_then(|it| it.get_mut("text")) {
                Some(Value::String(so_far)) if is_only_text(&part) => {
                    so_far.push_str(text_in(&part, "text"));
                }
                _ if is_only_text(&part) && part["text"] == "" => {}
                _ => self.parts.push(part),
            }
        }
        for (kept, pointer) in [
            (&mut self.finish_reason, "/candidates/0/finishReason"),
            (&mut self.feedback, "/promptFeedback"),
            (&mut self.usage, "/usageMetadata"),
        ] {
            if let Some(given) = chunk.pointer_mut(pointer).filter(|it| !it.is_null()) {
                *kept = given.take();
            }
        }
        said
    }

    fn is_whole(&self) -> bool {
        !self.finish_reason.is_null() || self.feedback["blockReason"].is_string()
    }

    fn into_body(self: Box<Self>) -> Value {
        let candidate =
            json!({ "content": { "parts": self.parts }, "finishReason": self.finish_reason });
        json!({ "candidates": [candidate], "promptFeedback": self.feedback, "usageMetadata": self.usage })
    }
}
