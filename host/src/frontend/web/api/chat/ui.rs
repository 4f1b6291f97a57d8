//! The AI SDK's UI message stream, which `useChat` reads.

use std::sync::Arc;

use axum::extract::{RawQuery, Request, State};
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::parts::{
    NO_RESULT, edit, has_ended, last_words, message_id, output, source, tool_call_id,
};
use super::threads::Query;
use super::typing::{Piece, Typing};
use super::{Protocol, follow, metadata, respond, start, with_goal};
use crate::frontend::web::Refusal;
use crate::frontend::web::api::Api;
use crate::frontend::web::api::follow::Following;
use crate::frontend::web::api::request::{
    Context, Secrets, Segments, Whose, parse_upload, segments, with_idempotency_key,
};
use crate::frontend::web::api::tokens::Anyone;
use crate::frontend::web::driver::Update;
use crate::{Run, Said, StopReason, ToolStatus};

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Chat {
    id: String,
    messages: Vec<Value>,
    tenant: Option<String>,
    user: Option<String>,
    context: Option<Context>,
    credentials: Option<Secrets>,
}

pub async fn send(
    State(api): State<Arc<Api>>,
    caller: Anyone,
    headers: HeaderMap,
    request: Request,
) -> Response {
    let answering = async {
        caller.check_may_act()?;
        let Chat { id, messages, tenant, user, context, credentials } =
            parse_upload(request).await?;
        let mut parts = messages.last().and_then(|it| it["parts"].as_array()).into_iter().flatten();
        if parts.any(|it| it["state"] == "approval-responded") {
            let why = "a chat can't decide a call. An approver does, with POST /v1/runs/{id}/approve or /deny";
            return Err(Refusal::new(StatusCode::FORBIDDEN, why));
        }
        let whose =
            Whose { tenant, user, thread: Some(id), context, credentials, ..Whose::default() };
        let options = with_idempotency_key(whose.into_options(&headers, caller.scope()), &headers);
        let options = with_goal(options, messages.last(), "parts")?;
        Ok(stream(start(&api, &caller, options).await?, &caller))
    };
    caller.answer(answering.await)
}

pub async fn pick_up(
    State(api): State<Arc<Api>>,
    caller: Anyone,
    id: Segments<String>,
    RawQuery(query): RawQuery,
) -> Response {
    let answering = async {
        let whose = Query::read(query.as_deref(), &[])?.whose(&caller, Some(segments(id)?))?;
        let last = api.host.turns(&whose, None, 1).await?.pop();
        Ok(match last.filter(|it| !has_ended(it.stop_reason)) {
            Some(turn) => stream(follow(&api, &caller, &turn.run_id, None), &caller),
            None => StatusCode::NO_CONTENT.into_response(),
        })
    };
    caller.answer(answering.await)
}

fn stream(following: Following, to: &Anyone) -> Response {
    let chunks = Chunks { run_id: following.tail.run_id().to_owned(), ..Chunks::default() };
    ([("x-vercel-ai-ui-message-stream", "v1")], respond(following, to.clone(), chunks))
        .into_response()
}

#[derive(Default)]
struct Chunks {
    run_id: String,
    typing: Typing,
    /// How many texts have begun, and whether the last is yet to end.
    texts: u32,
    is_in_a_text: bool,
    /// The chunk that announced each call which has no outcome yet.
    open: Vec<Value>,
    out: Vec<Value>,
}

impl Chunks {
    fn end_text(&mut self) {
        if std::mem::take(&mut self.is_in_a_text) {
            self.out.push(json!({ "type": "text-end", "id": self.texts.to_string() }));
        }
    }

    fn text(&mut self, Piece { text, is_new }: Piece) {
        if is_new || !self.is_in_a_text {
            self.end_text();
            (self.texts, self.is_in_a_text) = (self.texts + 1, true);
            self.out.push(json!({ "type": "text-start", "id": self.texts.to_string() }));
        }
        self.out.push(json!({ "type": "text-delta", "id": self.texts.to_string(), "delta": text }));
    }

    fn said(&mut self, said: Said) {
        if let Said::Reply(text) = &said {
            self.typing.settle(text).into_iter().for_each(|piece| self.text(piece));
        }
        // A handoff's result comes between its text and the answer that this is.
        if !matches!(said, Said::Result { .. }) {
            self.typing.end();
            self.end_text();
        }
        match said {
            Said::Message { answers, .. } => self.out.push(json!({
                "type": "start", "messageId": message_id(&self.run_id, answers.as_deref()), "messageMetadata": metadata(&self.run_id, None),
            })),
            // With `providerExecuted`, the SDK does not try to run it in the page.
            Said::Call { call_id, tool, arguments, .. } => {
                let id = tool_call_id(&self.run_id, &call_id);
                let call = json!({ "type": "tool-input-available", "toolCallId": id, "toolName": tool, "input": arguments, "providerExecuted": true });
                self.open.push(call.clone());
                self.out.push(call);
            }
            Said::Cited(citations) => self.out.extend(citations.iter().map(source)),
            other => self.of_call(other),
        }
    }

    fn of_call(&mut self, said: Said) {
        let (Said::Held { call_id, .. }
        | Said::Decided { call_id, .. }
        | Said::Result { call_id, .. }) = &said
        else {
            return;
        };
        let id = tool_call_id(&self.run_id, call_id);
        // The SDK fails on a call that it was not told of.
        let Some(index) = self.open.iter().position(|it| it["toolCallId"] == id) else { return };
        let outcome = match said {
            Said::Held { .. } => {
                return self.out.push(
                    json!({ "type": "tool-approval-request", "approvalId": id, "toolCallId": id }),
                );
            }
            Said::Decided { approved: true, edits, .. } => {
                edit(&mut self.open[index], edits);
                return self.out.push(self.open[index].clone());
            }
            Said::Result { status: ToolStatus::Ok, content, .. } => {
                json!({ "type": "tool-output-available", "toolCallId": id, "output": output(content), "providerExecuted": true })
            }
            Said::Result { content, .. } => failed(&id.into(), &content),
            _ => json!({ "type": "tool-output-denied", "toolCallId": id }),
        };
        self.open.remove(index);
        self.out.push(outcome);
    }

    fn finish(&mut self, Run { stop_reason, waiting, .. }: Run) {
        if has_ended(stop_reason) {
            self.out.extend(self.open.iter().map(|call| failed(&call["toolCallId"], NO_RESULT)));
        }
        if let Some(text) = last_words(&self.run_id, stop_reason, waiting.first().map(|it| it.kind))
        {
            self.text(Piece { text, is_new: true });
        }
        self.end_text();
        let reason = match stop_reason {
            Some(StopReason::Success) => "stop",
            Some(StopReason::Blocked) => "other",
            _ => "error",
        };
        self.out.push(json!({ "type": "finish", "finishReason": reason, "messageMetadata": metadata(&self.run_id, stop_reason) }));
    }
}

fn failed(id: &Value, why: &str) -> Value {
    json!({ "type": "tool-output-error", "toolCallId": id, "errorText": why, "providerExecuted": true })
}

impl Protocol for Chunks {
    fn chunks(&mut self, update: Result<Update, Refusal>) -> Vec<Value> {
        match update {
            Ok(Update::Text { reply, text }) => {
                let piece = self.typing.add(reply, text);
                self.text(piece);
            }
            // The protocol can't take a text back, so the page is told which one to hide.
            Ok(Update::TextDropped { .. }) => {
                let text = self.typing.end();
                self.end_text();
                self.out.push(json!({ "type": "data-drop", "data": { "text": text } }));
            }
            Ok(Update::Said { said, .. }) => said.into_iter().for_each(|it| self.said(it)),
            Ok(Update::Stopped(run)) => self.finish(*run),
            Ok(Update::Accepted(_) | Update::Event(_)) => {}
            Err(refusal) => self.out.push(json!({ "type": "error", "errorText": refusal.message })),
        }
        std::mem::take(&mut self.out)
    }
}
