//! `OpenAI`'s chat completions, with the agent as the model.

use crate::input::Object;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use http::HeaderMap;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::typing::{Piece, Typing};
use super::{Protocol, converse, files_of, metadata, notice, respond, start, text_of, with_goal};
use crate::frontend::bad_input;
use crate::frontend::web::Refusal;
use crate::frontend::web::api::Api;
use crate::frontend::web::api::request::{
    Context, Secrets, Whose, parse_upload, with_idempotency_key,
};
use crate::frontend::web::api::tokens::Anyone;
use crate::frontend::web::driver::{Reports, Update};
use crate::{Citation, Run, RunOptions, Said};

const MODEL: &str = "bulkhead";

/// Clients send many more fields, which are the operator's to decide here.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Chat {
    messages: Vec<Value>,
    model: Option<String>,
    user: Option<String>,
    metadata: Option<Object<Metadata>>,
    stream: Option<bool>,
    stream_options: Option<Object<StreamOptions>>,
    n: Option<u32>,
    response_format: Option<Value>,
    context: Option<Context>,
    credentials: Option<Secrets>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct Metadata {
    tenant: Option<String>,
    thread: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
}

pub async fn models(_: Anyone) -> Json<Value> {
    Json(
        json!({ "object": "list", "data": [{ "id": MODEL, "object": "model", "created": 0, "owned_by": MODEL }] }),
    )
}

pub async fn complete(
    State(api): State<Arc<Api>>,
    caller: Anyone,
    headers: HeaderMap,
    request: Request,
) -> Response {
    let answering = async {
        caller.check_may_act()?;
        let Chat {
            mut messages,
            model,
            user,
            metadata,
            stream,
            stream_options,
            n,
            response_format,
            context,
            credentials,
        } = parse_upload(request).await?;
        if n.is_some_and(|n| n != 1) {
            return Err(bad_input!("`n` must be 1, since each reply is a run that may act").into());
        }
        // Some clients put their own instructions last.
        messages.retain(|it| it["role"] != "system" && it["role"] != "developer");
        let (last, Metadata { tenant, thread }) =
            (messages.pop(), metadata.map(|it| it.0).unwrap_or_default());
        let whose = Whose { tenant, user, thread, context, credentials, ..Whose::default() };
        let options = with_idempotency_key(whose.into_options(&headers, caller.scope()), &headers);
        let options = with_history(with_goal(options, last.as_ref(), "content")?, &messages);
        let schema = response_format
            .and_then(|mut it| it.pointer_mut("/json_schema/schema").map(Value::take));
        let is_typed = schema.is_some();
        let (options, model) = (
            schema.into_iter().fold(options, RunOptions::output_schema),
            model.unwrap_or(MODEL.to_owned()),
        );
        if stream != Some(true) {
            let run = converse(&api, options, Reports::Nothing)?.stopped().await?;
            return Ok(Json(completion(&run, &model)).into_response());
        }
        let following = start(&api, &caller, options).await?;
        let chunks = Chunks {
            head: head(following.tail.run_id(), "chat.completion.chunk", &model),
            with_usage: stream_options.is_some_and(|it| it.0.include_usage == Some(true)),
            typing: Typing::default(),
            sent: String::new(),
            is_typed,
        };
        Ok(respond(following, caller.clone(), chunks))
    };
    caller.answer(answering.await)
}

/// Each of the user's messages, with the text that came back. A greeting before the first is left out.
fn with_history(options: RunOptions, messages: &[Value]) -> RunOptions {
    let (mut turns, mut files): (Vec<(String, Option<String>)>, _) = (Vec::new(), Vec::new());
    for message in messages {
        let (text, is_users) = (text_of(&message["content"]), message["role"] == "user");
        let attached: Vec<_> =
            files_of(&message["content"]).filter(|_| is_users).flatten().collect();
        match (message["role"].as_str(), turns.last_mut()) {
            _ if text.trim().is_empty() && attached.is_empty() => {}
            (Some("user"), Some((goal, None))) => goal.extend(["\n\n", &text]),
            (Some("user"), _) => turns.push((text, None)),
            (Some("assistant"), Some((_, answer))) => *answer = Some(text),
            _ => {}
        }
        files.extend(attached.into_iter().map(|it| (turns.len() - 1, it)));
    }
    files
        .into_iter()
        .rev()
        .fold(options.history(turns), |it, (turn, file)| it.attach_earlier(turn, file))
}

fn head(run_id: &str, object: &str, model: &str) -> Value {
    json!({ "id": format!("chatcmpl-{run_id}"), "object": object, "created": Timestamp::now().as_second(), "model": model })
}

fn usage(run: &Run) -> Value {
    let (input, output) = (run.usage.input_tokens, run.usage.output_tokens);
    json!({ "prompt_tokens": input, "completion_tokens": output, "total_tokens": input.saturating_add(output) })
}

fn notice_of(run: &Run) -> Option<String> {
    notice(&run.run_id, run.stop_reason, run.waiting.first().map(|it| it.kind))
}

/// One for each citation that has a URL, at its first mark. The places count characters.
fn annotations(run: &Run, text: &str) -> Value {
    let each = run.citations.iter().filter_map(|Citation { id, title, url, .. }| {
        let start = text[..text.find(&format!("^{id}"))?].chars().count().saturating_sub(1);
        let place = json!({ "url": url.as_ref()?, "title": title, "start_index": start, "end_index": start + id.chars().count() + 3 });
        Some(json!({ "type": "url_citation", "url_citation": place }))
    });
    each.collect()
}

fn outcome(run: &Run) -> Value {
    let mut outcome = metadata(&run.run_id, run.stop_reason);
    if !run.citations.is_empty() {
        outcome["citations"] = json!(run.citations);
    }
    outcome
}

fn completion(run: &Run, model: &str) -> Value {
    let question = || run.waiting.first()?.question.clone();
    let text = run.answer.clone().or_else(question).or_else(|| notice_of(run));
    let annotations = annotations(run, text.as_deref().unwrap_or_default());
    let message = json!({ "role": "assistant", "content": text, "refusal": null, "annotations": annotations });
    let mut whole = head(&run.run_id, "chat.completion", model);
    whole["choices"] =
        json!([{ "index": 0, "message": message, "logprobs": null, "finish_reason": "stop" }]);
    (whole["usage"], whole["bulkhead"]) = (usage(run), outcome(run));
    whole
}

struct Chunks {
    /// The fields that each has.
    head: Value,
    with_usage: bool,
    typing: Typing,
    /// All of the text so far.
    sent: String,
    /// Its client parses all of the text, so it gets only the answer that was taken.
    is_typed: bool,
}

impl Chunks {
    fn delta(&self, delta: &Value, finish_reason: Option<&str>) -> Value {
        let mut chunk = self.head.clone();
        chunk["choices"] = json!([{ "index": 0, "delta": delta, "logprobs": null, "finish_reason": finish_reason }]);
        chunk
    }

    fn text(&mut self, piece: Option<Piece>) -> Vec<Value> {
        let Some(Piece { text, is_new }) = piece else { return Vec::new() };
        let gap = if !self.sent.is_empty() && is_new { "\n\n" } else { "" };
        self.sent.extend([gap, &text]);
        vec![self.delta(&json!({ "content": format!("{gap}{text}") }), None)]
    }

    fn said(&mut self, said: Said) -> Vec<Value> {
        let piece = match said {
            Said::Message { .. } => {
                return vec![self.delta(&json!({ "role": "assistant", "content": "" }), None)];
            }
            Said::Reply(text) => self.typing.settle(&text),
            // A handoff's result comes between its text and the answer that this is.
            Said::Result { .. } => None,
            _ => {
                self.typing.end();
                None
            }
        };
        self.text(piece)
    }
}

impl Protocol for Chunks {
    fn chunks(&mut self, update: Result<Update, Refusal>) -> Vec<Value> {
        match update {
            Ok(Update::Text { .. } | Update::TextDropped { .. }) if self.is_typed => Vec::new(),
            Ok(Update::Text { reply, text }) => {
                let piece = self.typing.add(reply, text);
                self.text(Some(piece))
            }
            Ok(Update::TextDropped { .. }) => {
                let mut chunk = self.delta(&json!({}), None);
                chunk["bulkhead"] = json!({ "drop": self.typing.end() });
                vec![chunk]
            }
            Ok(Update::Said { said, .. }) => {
                said.into_iter().flat_map(|it| self.said(it)).collect()
            }
            Ok(Update::Stopped(run)) => {
                let mut chunks =
                    self.text(notice_of(&run).map(|text| Piece { text, is_new: true }));
                if !run.citations.is_empty() {
                    chunks.push(
                        self.delta(&json!({ "annotations": annotations(&run, &self.sent) }), None),
                    );
                }
                let (mut last, mut counted) =
                    (self.delta(&json!({}), Some("stop")), self.head.clone());
                last["bulkhead"] = outcome(&run);
                (counted["choices"], counted["usage"]) = (json!([]), usage(&run));
                chunks.extend([last].into_iter().chain(self.with_usage.then_some(counted)));
                chunks
            }
            Ok(Update::Accepted(_) | Update::Event(_)) => Vec::new(),
            Err(refusal) => vec![refusal.body()],
        }
    }
}
