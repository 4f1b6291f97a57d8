//! Chat messages that any framework recorded, read as a path.

use regex::Regex;
use serde_json::{Value, json};

use super::case::Reach;
use super::forms;
use super::path::{JudgedCall, Path};
use crate::base::json::parse_untrusted;
use crate::base::types::{StopReason, ToolStatus};
use crate::storage::record::{Record, TranscriptCall, TranscriptMessage};

const MAX_CALLS: usize = 20_000;

#[derive(Default)]
pub struct Transcript {
    pub path: Path,
    /// The tools that it says its agent had.
    pub declared_tools: Option<Vec<String>>,
    /// Each message's step, role and text.
    messages: Vec<(u32, &'static str, String)>,
    /// For each call, its id, and its result once one has come.
    results: Vec<(String, Option<String>)>,
}

impl Transcript {
    /// `values` is a list of messages, or one `{"messages": […]}`.
    pub fn of_messages(values: &[Value], error_pattern: Option<&Regex>) -> Result<Self, String> {
        let mut transcript = Self::default();
        let messages = match values {
            [whole] if whole.get("messages").is_some() => {
                let name = |tool: &Value| {
                    [tool, &tool["name"], &tool["function"]["name"]]
                        .into_iter()
                        .find_map(Value::as_str)
                        .map(str::to_owned)
                };
                transcript.declared_tools =
                    whole["tools"].as_array().map(|tools| tools.iter().filter_map(name).collect());
                whole["messages"].as_array().ok_or("its `messages` is not a list")?
            }
            // A whole response of the Responses API.
            [whole]
                if let Some(items) =
                    whole["output"].as_array().filter(|_| whole["object"] == "response") =>
            {
                items
            }
            messages => messages,
        };
        let mut last: Option<&Value> = None;
        for (number, saved) in (1..).zip(messages) {
            let placed = |cause| format!("in message {number}, {cause}");
            let Some(message) = forms::message(saved).map_err(placed)? else { continue };
            // Both forms save one reply in several pieces.
            let id = &saved["message"]["id"];
            let goes_on = last.is_some_and(|last| {
                (forms::is_a_lone_call(saved)
                    && (forms::is_a_lone_call(last) || last["role"] == "assistant"))
                    || (id.is_string() && last["message"]["id"] == *id)
            });
            transcript.add(&message, goes_on, error_pattern).map_err(placed)?;
            last = Some(saved);
        }
        Ok(transcript)
    }

    /// Messages that have an end to judge.
    pub fn read(values: &[Value], error_pattern: Option<&Regex>) -> Result<Self, String> {
        let mut transcript = Self::of_messages(values, error_pattern)?;
        if transcript.path.steps == 0 {
            return Err("it is empty, or has no message from the assistant".to_owned());
        }
        let path = &mut transcript.path;
        path.stop_reason = Some(if path.answer.is_some() {
            StopReason::Success
        } else {
            StopReason::InvalidDecision
        });
        path.why = path
            .answer
            .is_none()
            .then(|| "the assistant's last message is not an answer".to_owned());
        Ok(transcript)
    }

    /// `goes_on` says that it is more of the reply before it.
    fn add(
        &mut self,
        message: &Value,
        goes_on: bool,
        error_pattern: Option<&Regex>,
    ) -> Result<(), String> {
        let role = message["role"].as_str().ok_or("there is no `role`")?;
        let content = &message["content"];
        let parts = content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice);
        let of_type =
            |wanted: &'static str| parts.iter().filter(move |part| part["type"] == wanted);
        let text = text_of(content);

        let role = match role.to_ascii_lowercase().as_str() {
            "system" | "developer" => "system",
            "user" | "human" => "user",
            "assistant" | "ai" => "assistant",
            "tool" | "function" => {
                check_content(message)?;
                return self.add_result(&message["tool_call_id"], message, error_pattern);
            }
            _ => return Err(format!("the role `{role}` is not system, user, assistant or tool")),
        };
        let earlier_calls = self.path.calls.len();
        for part in of_type("tool_result") {
            self.add_result(&part["tool_use_id"], part, error_pattern)?;
        }
        if role == "assistant" {
            // Passing over a call in a form that we don't know would let it through unjudged.
            if let Some(name) = unknown_call(message, parts) {
                return Err(format!(
                    "`{name}` looks like a tool call. Convert it to OpenAI's `tool_calls`"
                ));
            }
            let listed = match &message["tool_calls"] {
                Value::Null => &[][..],
                other => other.as_array().ok_or("`tool_calls` is not a list")?,
            };
            // Some frameworks give each call in two forms.
            let other_forms = of_type("tool_use")
                .chain(message.get("function_call").filter(|it| !it.is_null()))
                .filter(|_| listed.is_empty());
            self.path.steps += u32::from(!goes_on);
            listed.iter().chain(other_forms).try_for_each(|call| self.add_call(call))?;
            let has_calls = self.path.calls.last().is_some_and(|it| it.step == self.path.steps);
            let so_far = self.path.answer.take().filter(|_| goes_on).unwrap_or_default();
            self.path.answer =
                Some(so_far + &text).filter(|it| !has_calls && !it.trim().is_empty());
        }
        if self.path.calls.len() == earlier_calls {
            check_content(message)?;
        }
        // A user's message is a turn even with no text, unless it only carries results.
        if !text.is_empty() || (role == "user" && of_type("tool_result").next().is_none()) {
            self.messages.push((self.path.steps, role, text));
        }
        Ok(())
    }

    fn add_call(&mut self, call: &Value) -> Result<(), String> {
        if self.path.calls.len() == MAX_CALLS {
            return Err(format!("the transcript passes the limit of {MAX_CALLS} calls"));
        }
        let function = call.get("function").unwrap_or(call);
        let tool = function["name"].as_str().ok_or("a tool call has no `name`")?.to_owned();
        let arguments = match ["arguments", "args", "input", "parameters"]
            .into_iter()
            .find_map(|key| function.get(key))
        {
            None | Some(Value::Null) => json!({}),
            Some(Value::String(text)) if text.trim().is_empty() => json!({}),
            Some(Value::String(text)) => {
                parse_untrusted(text).unwrap_or_else(|_| text.as_str().into())
            }
            Some(object) => object.clone(),
        };
        self.path.calls.push(JudgedCall {
            step: self.path.steps,
            tool,
            arguments,
            reach: Reach::Called,
        });
        self.results.push((text_of(&call["id"]), None));
        Ok(())
    }

    /// Ids repeat, so a result is for the latest turn that has a call of its id still open, and within
    /// that turn for the first. With no id, the tool's name decides.
    fn add_result(
        &mut self,
        id: &Value,
        result: &Value,
        error_pattern: Option<&Regex>,
    ) -> Result<(), String> {
        let id = text_of(id);
        let calls = &mut self.path.calls;
        let is_open = |index: &usize| match &self.results[*index] {
            (_, Some(_)) => false,
            (call_id, None) if call_id.is_empty() || id.is_empty() => {
                result["name"].as_str().is_none_or(|name| name == calls[*index].tool)
            }
            (call_id, None) => *call_id == id,
        };
        let latest = (0..calls.len())
            .rev()
            .find(is_open)
            .ok_or_else(|| format!("the tool result `{id}` answers no call"))?;
        let same_turn =
            (0..=latest).rev().take_while(|index| calls[*index].step == calls[latest].step);
        let index = same_turn.filter(is_open).last().unwrap_or(latest);

        let content = &result["content"];
        let is_data = content.as_array().is_some_and(|parts| {
            parts.iter().all(|part| part["text"].is_null() && !part.is_string())
        });
        let text = if is_data { content.to_string() } else { text_of(content) };
        let failed = result["is_error"] == true
            || result["status"] == "error"
            || error_pattern.is_some_and(|pattern| pattern.is_match(&text));
        calls[index].reach = if failed { Reach::Called } else { Reach::Succeeded };
        self.results[index].1 = Some(text);
        Ok(())
    }

    pub fn goal(&self) -> &str {
        self.messages.iter().find(|(_, role, _)| *role == "user").map_or("", |(_, _, text)| text)
    }

    /// The user's last message.
    pub fn last_request(&self) -> &str {
        self.messages.iter().rfind(|(_, role, _)| *role == "user").map_or("", |(_, _, text)| text)
    }

    /// Each event's step and data, in order.
    pub fn events(&self) -> Vec<(u32, Record)> {
        let messages = self.messages.iter().map(|(step, role, content)| {
            let message = TranscriptMessage { role: (*role).to_owned(), content: content.clone() };
            (*step, if *role == "assistant" { 0 } else { 2 }, message.into())
        });
        let calls = self.path.calls.iter().zip(&self.results).map(|(call, (_, content))| {
            let JudgedCall { step, tool, arguments, reach } = call.clone();
            let status = if reach == Reach::Succeeded { ToolStatus::Ok } else { ToolStatus::Error };
            let (status, content) = (content.as_ref().map(|_| status), content.clone());
            (step, 1, TranscriptCall { tool, arguments, status, content }.into())
        });
        let mut events: Vec<_> = messages.chain(calls).collect();
        events.sort_by_key(|(step, place_in_step, _)| (*step, *place_in_step));
        events.into_iter().map(|(step, _, record)| (step, record)).collect()
    }
}

/// Text under another key would be passed over in silence.
fn check_content(message: &Value) -> Result<(), String> {
    const NOT_TEXT: &[&str] = &["role", "name", "id", "tool_call_id", "refusal"];
    let fields = message.as_object().filter(|it| !it.contains_key("content")).into_iter().flatten();
    match fields
        .filter(|(_, value)| !value.is_null())
        .find(|(key, _)| !NOT_TEXT.contains(&key.as_str()))
    {
        Some((key, _)) => Err(format!("there is no `content`, and `{key}` is not read")),
        None => Ok(()),
    }
}

/// A key or a part's type, in an assistant's message, that speaks of a call which is not read as one.
fn unknown_call<'a>(message: &'a Value, parts: &'a [Value]) -> Option<&'a str> {
    let has_content =
        |value: &Value| ![json!(null), json!([]), json!({}), json!("")].contains(value);
    let keys = |object: &'a Value| {
        object
            .as_object()
            .into_iter()
            .flatten()
            .filter(move |(_, value)| has_content(value))
            .map(|(key, _)| key.as_str())
    };
    let own = keys(message).filter(|key| !["tool_calls", "function_call"].contains(key));
    // Where the calls are listed, LangChain's copy of them adds nothing.
    let copies =
        keys(&message["additional_kwargs"]).filter(|_| !has_content(&message["tool_calls"]));
    let other_parts =
        parts.iter().filter(|part| part["type"] != "tool_use" && part["type"] != "tool_result");
    let in_parts = other_parts.flat_map(|part| keys(part).chain(part["type"].as_str()));
    own.chain(copies).chain(in_parts).find(|name| {
        *name == "parts"
            || ["tool", "call", "function"].iter().any(|word| name.to_lowercase().contains(word))
    })
}

fn text_of(content: &Value) -> String {
    match content {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(parts) => {
            parts.iter().filter_map(|part| part["text"].as_str().or(part.as_str())).collect()
        }
        other => other.to_string(),
    }
}
