//! Anthropic's Messages.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::protocol::{
    self, Ask, Assembly, Object, Protocol, Reading, Terms, Unusable, add_to_turn, count, inner,
    take_list, text_in,
};
use super::{Attached, Chat, Message, schema};
use crate::base::json;
use crate::base::types::ToolSpec;
use crate::storage::record::{Assistant, Finish, Reply, RequestedCall, Usage};

/// The protocol has no default. A fixed budget for thinking comes on top.
const MAX_TOKENS: u64 = 8192;

static TERMS: LazyLock<Terms> = LazyLock::new(|| Terms {
    // Its SDK sends the first, and other servers of this protocol may read only the second.
    key: &[("authorization", "Bearer "), ("x-api-key", "")],
    headers: &[("anthropic-version", "2026-10-21")],
    reserved: &["model", "messages", "system", "tools", "stream"],
    reply: "one of Anthropic's messages",
    arguments: Terms::object_under("input"),
});

pub struct Messages;

impl Protocol for Messages {
    fn terms(&self) -> &'static Terms {
        &TERMS
    }

    fn route(&self, _: &str, _: bool) -> (String, Option<&'static str>) {
        ("messages".to_owned(), None)
    }

    fn request(&self, ask: &Ask) -> Result<Value, String> {
        let mut body = ask.params();
        let thinking = body.get("thinking").cloned().unwrap_or_default();
        let budget = thinking["budget_tokens"].as_u64().unwrap_or(0);
        body.entry("max_tokens").or_insert(MAX_TOKENS.saturating_add(budget).into());
        // In this mode, a turn that is under way must have begun with thinking of the model's own.
        if thinking["type"] == "enabled" && goes_on_without_its_blocks(ask.chat) {
            body.shift_remove("thinking");
        }
        body.insert("model".into(), ask.model.into());
        if ask.streams {
            body.insert("stream".into(), true.into());
        }
        if let Some(output) = &ask.output {
            inner(&mut body, "output_config")["format"] =
                json!({ "type": "json_schema", "schema": schema::for_a_grammar(output.clone()) });
        }
        let tools = ask.tools(|tool, schema| json!({ "name": tool.name, "description": tool.description, "input_schema": schema }))?;
        body.extend(tools.map(|it| ("tools".to_owned(), it)));
        // With a mark of the operator's own on the request, ours could be out of order.
        let caches = ask.caches && !body.contains_key("cache_control");
        if let Some(system) = ask.system() {
            let mut blocks = vec![text(&system)];
            mark(blocks.last_mut().filter(|_| caches));
            body.insert("system".into(), blocks.into());
        }
        body.insert("messages".into(), messages(ask.chat, caches));
        Ok(body.into())
    }

    /// Some servers want thinking before the calls of earlier turns too, for as long as it is on.
    fn mend(&self, request: &mut Value, refusal: &str) -> bool {
        let misses_it = refusal.contains("thinking") && refusal.contains("tool_use");
        request.as_object_mut().is_some_and(|it| misses_it && it.shift_remove("thinking").is_some())
    }

    fn assembly(&self) -> Box<dyn Assembly> {
        Box::<Events>::default()
    }

    fn usage(&self, body: &Value) -> Option<Usage> {
        let count = |pointer| count(&body["usage"], pointer);
        let (cached_tokens, cache_write_tokens) =
            (count("/cache_read_input_tokens"), count("/cache_creation_input_tokens"));
        let input_tokens =
            count("/input_tokens").saturating_add(cached_tokens).saturating_add(cache_write_tokens);
        (input_tokens > 0).then(|| Usage {
            input_tokens,
            output_tokens: count("/output_tokens"),
            cached_tokens,
            cache_write_tokens,
            reasoning_tokens: count("/output_tokens_details/thinking_tokens"),
            ..Usage::default()
        })
    }

    fn reply(&self, mut body: Value, chat: &Chat) -> Result<Reply, Unusable> {
        let blocks = take_list(&mut body, "/content").ok_or("it has no content")?;
        let finish = match body["stop_reason"].as_str().ok_or("it has no stop_reason")? {
            // The host checks an answer itself, and gives a wrong one back.
            "schema_enforcement_failed" if !blocks.iter().any(is_a_call) => Finish::Complete,
            reason => protocol::finish(reason)?,
        };
        let mut reading = Reading::default();
        for block in &blocks {
            match text_in(block, "type") {
                "text" => reading.text.push_str(text_in(block, "text")),
                "thinking" => reading.reasoning.push_str(text_in(block, "thinking")),
                "tool_use" => {
                    let call =
                        RequestedCall::read(&block["id"], &block["name"], &block["input"], finish);
                    reading.calls.push(call.ok_or("a tool_use block has no name")?);
                }
                _ => {}
            }
        }
        Ok(reading.into_reply(blocks, finish, chat))
    }
}

fn is_a_call(block: &Value) -> bool {
    block["type"] == "tool_use"
}

fn text(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}

fn goes_on_without_its_blocks(chat: &Chat) -> bool {
    let turn = chat.messages.rsplit(|it| matches!(it, Message::User(_))).next();
    super::assistants(turn.unwrap_or_default()).next().is_some_and(|first| first.extra.is_none())
}

/// Thinking can't carry a mark.
fn mark(block: Option<&mut Value>) {
    if let Some(block) =
        block.filter(|it| it.is_object() && !text_in(it, "type").ends_with("thinking"))
    {
        block["cache_control"] = json!({ "type": "ephemeral" });
    }
}

/// The next step reads the cache up to the mark at the end, and the next turn up to the one before this turn.
fn messages(chat: &Chat, caches: bool) -> Value {
    let (mut turns, mut before_this_turn) = (Vec::new(), None);
    for (message, attached) in chat.with_attachments() {
        // An empty text is refused.
        let blocks = |said: &str| {
            let said = Some(said).filter(|it| !it.trim().is_empty()).map(text);
            said.into_iter().chain(attached.iter().map(attachment)).collect::<Vec<_>>()
        };
        match message {
            Message::User(said) => {
                before_this_turn = turns.len().checked_sub(1);
                add_to_turn(&mut turns, "user", blocks(said));
            }
            Message::Tool { id, content } => {
                let mut result =
                    json!({ "type": "tool_result", "tool_use_id": ToolSpec::valid_name(id) });
                result["content"] = if attached.is_empty() {
                    content.as_str().into()
                } else {
                    blocks(content).into()
                };
                if protocol::is_a_failure(content) {
                    result["is_error"] = true.into();
                }
                add_to_turn(&mut turns, "user", vec![result]);
            }
            Message::Assistant(reply) => add_to_turn(&mut turns, "assistant", assistant(reply)),
            Message::System(_) | Message::Attachment(_) => {}
        }
    }
    for at in
        [before_this_turn, turns.len().checked_sub(1)].into_iter().flatten().filter(|_| caches)
    {
        mark(turns[at].1.last_mut());
    }
    turns.into_iter().map(|(role, content)| json!({ "role": role, "content": content })).collect()
}

fn attachment(attached: &Attached) -> Value {
    match attached {
        Ok(file) => json!({
            "type": if file.is_an_image() { "image" } else { "document" },
            "source": { "type": "base64", "media_type": file.media_type(), "data": file.base64() },
        }),
        Err(why) => text(why),
    }
}

fn assistant(reply: &Assistant) -> Vec<Value> {
    let mut blocks = reply.own_blocks().unwrap_or_else(|| {
        let calls = reply.calls.iter().map(|_| json!({ "type": "tool_use" }));
        reply.text().map(text).into_iter().chain(calls).collect()
    });
    blocks.retain(|it| it["type"] != "text" || !text_in(it, "text").trim().is_empty());
    for (block, call) in blocks.iter_mut().filter(|it| is_a_call(it)).zip(&reply.calls) {
        block["id"] = ToolSpec::valid_name(&call.id).into();
        block["name"] = ToolSpec::valid_name(&call.name).into();
        block["input"] = call.object().unwrap_or_else(|| json!({}));
    }
    blocks
}

/// Blocks open, grow and close by their index.
#[derive(Default)]
struct Events {
    blocks: BTreeMap<u64, Object>,
    usage: Object,
    stop_reason: Value,
    has_ended: bool,
}

impl Events {
    /// The counts are totals so far, and one that is null has not changed.
    fn count(&mut self, usage: &Value) {
        let given = usage.as_object().into_iter().flatten().filter(|(_, it)| !it.is_null());
        self.usage.extend(given.map(|(key, it)| (key.clone(), it.clone())));
    }

    fn grow(&mut self, index: u64, delta: &Value) -> Option<String> {
        let block = self.blocks.get_mut(&index)?;
        let (key, more) = match text_in(delta, "type") {
            "text_delta" => ("text", text_in(delta, "text")),
            "thinking_delta" => ("thinking", text_in(delta, "thinking")),
            "input_json_delta" => ("input", text_in(delta, "partial_json")),
            "signature_delta" => {
                return block.insert("signature".into(), delta["signature"].clone()).and(None);
            }
            "citations_delta" => {
                match block.entry("citations").or_insert(Value::Null) {
                    Value::Array(all) => all.push(delta["citation"].clone()),
                    none => *none = json!([delta["citation"]]),
                }
                return None;
            }
            _ => return None,
        };
        match block.entry(key).or_insert(Value::Null) {
            Value::String(so_far) => so_far.push_str(more),
            other => *other = more.into(),
        }
        (key == "text").then(|| more.to_owned())
    }
}

impl Assembly for Events {
    fn add(&mut self, event: Value) -> String {
        let index = event["index"].as_u64().unwrap_or(0);
        match text_in(&event, "type") {
            "message_start" => self.count(&event["message"]["usage"]),
            "content_block_start" => {
                let block = &event["content_block"];
                self.blocks.insert(index, block.as_object().cloned().unwrap_or_default());
                return text_in(block, "text").to_owned();
            }
            "content_block_delta" => return self.grow(index, &event["delta"]).unwrap_or_default(),
            "message_delta" => {
                self.count(&event["usage"]);
                self.stop_reason = event["delta"]["stop_reason"].clone();
            }
            "message_stop" => self.has_ended = true,
            _ => {}
        }
        String::new()
    }

    fn has_ended(&self) -> bool {
        self.has_ended
    }

    fn is_whole(&self) -> bool {
        !self.stop_reason.is_null()
    }

    fn into_body(self: Box<Self>) -> Value {
        let mut content: Vec<_> = self.blocks.into_values().collect();
        for input in content.iter_mut().filter_map(|it| it.get_mut("input")) {
            // One that is broken, or that parsing would round, stays as the model wrote it.
            let exact = input.as_str().filter(|it| json::first_inexact_number(it).is_none());
            if let Some(object) =
                exact.and_then(|it| json::parse_untrusted(it).ok()).filter(Value::is_object)
            {
                *input = object;
            }
        }
        json!({ "content": content, "stop_reason": self.stop_reason, "usage": self.usage })
    }
}
