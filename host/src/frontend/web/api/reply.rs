//! Responses: a run at its stop, at once, or as server-sent events.

use std::convert::Infallible;
use std::future::ready;

use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::{Stream, StreamExt, stream};
use http::header::{ACCEPT, LOCATION, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use super::follow::{Following, Reading};
use super::tokens::Anyone;
use crate::frontend::web::Refusal;
use crate::frontend::web::driver::{Reports, Update, Updates};
use crate::{Host, Run, Waiting};

/// How the client asked to be answered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    AtTheStop,
    AtOnce,
    Stream,
}

impl Manner {
    pub fn of(headers: &HeaderMap) -> Self {
        let has = |name: &str, part| {
            headers
                .get_all(name)
                .iter()
                .filter_map(|it| it.to_str().ok())
                .any(|it| it.to_lowercase().contains(part))
        };
        if has(ACCEPT.as_str(), "text/event-stream") {
            Self::Stream
        } else if has("prefer", "respond-async") {
            Self::AtOnce
        } else {
            Self::AtTheStop
        }
    }

    pub fn reports(self) -> Reports {
        if self == Self::Stream { Reports::Events } else { Reports::Nothing }
    }

    /// A request that is turned down gets its status, even if it asked for a stream.
    pub async fn answer(
        self,
        host: &Host,
        to: &Anyone,
        mut updates: Updates,
    ) -> Result<Response, Refusal> {
        Ok(match (self, updates.next().await?) {
            (Self::Stream, Update::Accepted(run_id)) => {
                let first = Ok(Update::Accepted(run_id.clone()));
                let rest = Following {
                    tail: host.tail(&run_id),
                    seen: None,
                    live: Some(updates),
                    reading: Reading::Events,
                };
                event_stream(stream::iter([first]).chain(rest.into_stream()), to.clone())
            }
            (Self::Stream, only) => event_stream(stream::iter([Ok(only)]), to.clone()),
            (_, Update::Stopped(run)) => to.run(&run),
            (Self::AtOnce, Update::Accepted(id)) => (
                StatusCode::ACCEPTED,
                [(LOCATION, format!("/v1/runs/{id}"))],
                Json(json!({ "runId": id })),
            )
                .into_response(),
            _ => to.run(&*updates.stopped().await?),
        })
    }
}

/// It ends after the run's stop, or an error.
pub fn until_the_stop(
    updates: impl Stream<Item = Result<Update, Refusal>>,
) -> impl Stream<Item = Result<Update, Refusal>> {
    stream::unfold(Some(Box::pin(updates)), async |going_on| {
        let mut updates = going_on?;
        let update = updates.next().await?;
        let goes_on = !matches!(update, Ok(Update::Stopped(_)) | Err(_));
        Some((update, goes_on.then_some(updates)))
    })
}

pub fn event_stream(
    updates: impl Stream<Item = Result<Update, Refusal>> + Send + 'static,
    to: Anyone,
) -> Response {
    server_sent(until_the_stop(updates).filter_map(move |update| ready(event(update, &to).map(Ok))))
}

pub fn server_sent(
    events: impl Stream<Item = Result<sse::Event, Infallible>> + Send + 'static,
) -> Response {
    // The header tells nginx to pass each event on as it comes.
    ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default()))
        .into_response()
}

fn event(update: Result<Update, Refusal>, to: &Anyone) -> Option<sse::Event> {
    fn named(name: &str, data: &impl serde::Serialize) -> sse::Event {
        sse::Event::default().event(name).data(serde_json::to_string(data).unwrap_or_default())
    }
    Some(match update {
        Ok(Update::Accepted(id)) => named("run", &json!({ "runId": id })),
        Ok(Update::Event(event)) if to.scope().is_none() => {
            named("event", &event).id(event.seq.to_string())
        }
        Ok(Update::Event(_) | Update::Said { .. }) => return None,
        Ok(Update::Text { reply, text }) => named("text", &json!({ "reply": reply, "text": text })),
        Ok(Update::TextDropped { reply }) => named("drop", &json!({ "reply": reply })),
        Ok(Update::Stopped(run)) if to.scope().is_some() => named("done", &for_its_user(&run)),
        Ok(Update::Stopped(run)) => named("done", &run),
        Err(refusal) => named("error", &to.refusal(refusal).body()),
    })
}

/// Its answer and what it waits for. Its events, and why it stopped or waits, tell of the operator's rules and machine.
fn for_its_user(run: &Run) -> Value {
    let waits = |it: &Waiting| {
        let mut all = json!(it);
        let shown = ["callId", "kind", "tool", "arguments", "question", "expiresAt"];
        shown.into_iter().filter_map(|key| Some((key, all.get_mut(key)?.take()))).collect::<Value>()
    };
    let mut shown = json!({
        "runId": run.run_id, "stopReason": run.stop_reason, "answer": run.answer, "citations": run.citations,
        "waiting": run.waiting.iter().map(waits).collect::<Value>(),
        "goal": run.goal, "tenant": run.tenant, "user": run.user, "thread": run.thread, "startedAt": run.started_at,
    });
    if let Some(output) = &run.output {
        shown["output"] = output.clone();
    }
    shown
}

impl Anyone {
    pub fn run(&self, run: &Run) -> Response {
        match self {
            Self::Operator(_) => Json(run).into_response(),
            Self::User(_) => Json(for_its_user(run)).into_response(),
        }
    }

    pub fn answer(&self, answer: Result<Response, Refusal>) -> Response {
        answer.unwrap_or_else(|refusal| self.refusal(refusal).into_response())
    }

    pub fn refusal(&self, refusal: Refusal) -> Refusal {
        if self.scope().is_some() { refusal.told_to_outsider() } else { refusal }
    }
}

impl Refusal {
    pub(super) fn body(&self) -> Value {
        let code =
            self.status.canonical_reason().unwrap_or_default().to_lowercase().replace(' ', "_");
        json!({ "error": { "code": code, "message": self.message } })
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let header = match self.status {
            StatusCode::UNAUTHORIZED => Some([(WWW_AUTHENTICATE, "Bearer".to_owned())]),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                let seconds =
                    self.retry_after.unwrap_or_default().as_millis().div_ceil(1000).max(1);
                Some([(RETRY_AFTER, seconds.to_string())])
            }
            _ => None,
        };
        (self.status, header, Extension(self.clone()), Json(self.body())).into_response()
    }
}
