//! `OpenAI`'s Responses, with nothing stored at the provider.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::protocol::{
    self, Ask, Assembly, Protocol, Reading, Terms, Unusable, count, inner, take_list, text_in,
};
use super::{Attached, Chat, Message, schema};
use crate::base::types::ToolSpec;
use crate::base::{json, net};
use crate::storage::record::{Assistant, Finish, Reply, RequestedCall, Usage};

const ENCRYPTED_REASONING: &str = "reasoning.encrypted_content";
const CACHE_KEY: &str = "prompt_cache_key";

static TERMS: LazyLock<Terms> = LazyLock::new(|| Terms {
    key: &[("authorization", "Bearer ")],
    headers: &[],
    reserved: &[
        "model",
        "input",
        "instructions",
        "tools",
        "stream",
        "store",
        "background",
        "conversation",
        "previous_response_id",
    ],
    reply: "one of the Responses API's",
    arguments: Terms::object_under("arguments"),
});

pub struct Responses;

impl Protocol for Responses {
    fn terms(&self) -> &'static Terms {
        &TERMS
    }

    fn route(&self, _: &str, _: bool) -> (String, Option<&'static str>) {
        ("responses".to_owned(), None)
    }

    fn request(&self, ask: &Ask) -> Result<Value, String> {
        let mut body = ask.params();
        body.insert("model".into(), ask.model.into());
        body.insert("store".into(), false.into());
        if let Value::Array(include) = body.entry("include").or_insert(json!([]))
            && !include.contains(&ENCRYPTED_REASONING.into())
        {
            include.push(ENCRYPTED_REASONING.into());
        }
        if ask.streams {
            body.insert("stream".into(), true.into());
        }
        if let Some(output) = &ask.output {
            inner(&mut body, "text")["format"] = json!({
                "type": "json_schema", "name": "answer", "schema": output, "strict": schema::is_strict(output),
            });
        }
        // Unless told not to, the server makes each optional argument a required one.
        let tools = ask.tools(|tool, schema| json!({
            "type": "function", "name": tool.name, "description": tool.description, "parameters": schema, "strict": false,
        }))?;
        body.extend(tools.map(|it| ("tools".to_owned(), it)));
        body.extend(ask.system().map(|it| ("instructions".to_owned(), it.into())));
        body.insert("input".into(), ask.chat.with_attachments().flat_map(items).collect());
        if ask.caches {
            let start = json::digest_of(&(&ask.chat.tools, ask.system()));
            body.entry(CACHE_KEY).or_insert(start[..32].into());
        }
        Ok(body.into())
    }

    /// A model that does not reason refuses the first, and some other servers the second.
    fn mend(&self, request: &mut Value, refusal: &str) -> bool {
        let (refusal, Some(fields)) = (refusal.to_lowercase(), request.as_object_mut()) else {
            return false;
        };
        [("include", "encrypted content is not supported"), (CACHE_KEY, CACHE_KEY)]
            .iter()
            .any(|(key, words)| refusal.contains(words) && fields.shift_remove(*key).is_some())
    }

    fn assembly(&self) -> Box<dyn Assembly> {
        Box::<Events>::default()
    }

    fn usage(&self, body: &Value) -> Option<Usage> {
        let count = |pointer| count(&body["usage"], pointer);
        (count("/input_tokens") > 0).then(|| Usage {
            input_tokens: count("/input_tokens"),
            output_tokens: count("/output_tokens"),
            cached_tokens: count("/input_tokens_details/cached_tokens"),
            cache_write_tokens: count("/input_tokens_details/cache_write_tokens"),
            reasoning_tokens: count("/output_tokens_details/reasoning_tokens"),
            ..Usage::default()
        })
    }

    fn reply(&self, mut body: Value, chat: &Chat) -> Result<Reply, Unusable> {
        let items = take_list(&mut body, "/output").ok_or("it has no output")?;
        let mut finish =
            match (text_in(&body, "status"), text_in(&body["incomplete_details"], "reason")) {
                ("incomplete", "") => Finish::Length,
                ("incomplete", reason) => protocol::finish(reason)?,
                ("failed", _) => return Err(Unusable::BrokenOff("failed".to_owned())),
                (status, _) => protocol::finish(status)?,
            };
        let has_an_answer = items.iter().any(|it| it["phase"] == "final_answer");
        let mut reading = Reading::default();
        for item in &items {
            let parts = |key| item[key].as_array().into_iter().flatten();
            match text_in(item, "type") {
                "message" if has_an_answer && item["phase"] == "commentary" => {}
                "message" => {
                    for part in parts("content") {
                        reading.text.extend([text_in(part, "text"), text_in(part, "refusal")]);
                        if part["type"] == "refusal" {
                            finish = Finish::Filtered;
                        }
                    }
                }
                "reasoning" => reading
                    .reasoning
                    .extend(parts("summary").chain(parts("content")).map(|it| text_in(it, "text"))),
                "function_call" => {
                    let call = RequestedCall::read(
                        &item["call_id"],
                        &item["name"],
                        &item["arguments"],
                        finish,
                    );
                    reading.calls.push(call.ok_or("a function_call item has no name")?);
                }
                _ => {}
            }
        }
        Ok(reading.into_reply(items, finish, chat))
    }
}

fn items((message, attached): (&Message, Vec<Attached>)) -> Vec<Value> {
    let content = |said: &str| match &attached[..] {
        [] => Value::from(said),
        _ => [text(said)].into_iter().chain(attached.iter().map(attachment)).collect(),
    };
    match message {
        Message::User(said) => {
            vec![json!({ "type": "message", "role": "user", "content": content(said) })]
        }
        Message::Tool { id, content: said } => {
            vec![json!({ "type": "function_call_output", "call_id": id, "output": content(said) })]
        }
        Message::Assistant(reply) => assistant(reply),
        Message::System(_) | Message::Attachment(_) => Vec::new(),
    }
}

fn text(text: &str) -> Value {
    json!({ "type": "input_text", "text": text })
}

fn attachment(attached: &Attached) -> Value {
    match attached {
        Ok(file) if file.is_an_image() => {
            json!({ "type": "input_image", "image_url": file.data_url(), "detail": "auto" })
        }
        Ok(file) => {
            json!({ "type": "input_file", "filename": "attachment.pdf", "file_data": file.data_url() })
        }
        Err(why) => text(why),
    }
}

fn assistant(reply: &Assistant) -> Vec<Value> {
    let mut items = reply.own_blocks().unwrap_or_else(|| {
        let phase = if reply.calls.is_empty() { "final_answer" } else { "commentary" };
        let said = reply.text().map(
            |it| json!({ "type": "message", "role": "assistant", "phase": phase, "content": it }),
        );
        said.into_iter()
            .chain(reply.calls.iter().map(|_| json!({ "type": "function_call" })))
            .collect()
    });
    for (item, call) in
        items.iter_mut().filter(|it| it["type"] == "function_call").zip(&reply.calls)
    {
        item["call_id"] = call.id.as_str().into();
        item["name"] = ToolSpec::valid_name(&call.name).into();
        item["arguments"] = call.sound_arguments().into();
    }
    items
}

/// An item is taken only once it is done. Until then its reasoning is not the one that may go back.
#[derive(Default)]
struct Events {
    done: Vec<Value>,
    response: Option<Value>,
}

impl Assembly for Events {
    fn add(&mut self, event: Value) -> String {
        match text_in(&event, "type") {
            "response.output_text.delta" => return text_in(&event, "delta").to_owned(),
            "response.output_item.done" => self.done.push(event["item"].clone()),
            "response.completed" | "response.incomplete" | "response.failed" => {
                self.response = Some(event["response"].clone()).filter(Value::is_object);
            }
            _ => {}
        }
        String::new()
    }

    fn has_ended(&self) -> bool {
        self.response.is_some()
    }

    fn is_whole(&self) -> bool {
        self.has_ended()
    }

    fn into_body(self: Box<Self>) -> Value {
        let mut response = self.response.unwrap_or_else(|| json!({}));
        if response["output"].as_array().is_none_or(|all| all.len() <= self.done.len()) {
            response["output"] = self.done.into();
        }
        // Its other codes, such as a policy's, are faults of the request.
        if response["error"].is_object() && net::status_in(&response["error"]).is_none() {
            response["error"]["status"] = 400.into();
        }
        // The rest repeats the request.
        ["output", "status", "incomplete_details", "usage", "error"]
            .map(|key| (key, response[key].take()))
            .into_iter()
            .collect()
    }
}
