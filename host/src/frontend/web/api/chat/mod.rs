//! The routes for chat front ends.

pub mod openai;
mod parts;
pub mod threads;
mod typing;
pub mod ui;

use std::convert::Infallible;
use std::sync::Arc;

use axum::response::Response;
use axum::response::sse::Event;
use futures_util::{Stream, StreamExt, stream};
use serde_json::{Value, json};

use super::Api;
use super::follow::{Following, Reading};
use super::reply::{server_sent, until_the_stop};
use super::request::Answer;
use super::tokens::Anyone;
use crate::frontend::bad_input;
use crate::frontend::web::Refusal;
use crate::frontend::web::driver::{Reports, Update, Updates};
use crate::{Attachment, RunOptions, StopReason, Tail, WaitKind};

/// Writes a run's updates in one protocol.
trait Protocol: Send + 'static {
    fn chunks(&mut self, update: Result<Update, Refusal>) -> Vec<Value>;
}

fn converse(api: &Arc<Api>, options: RunOptions, reports: Reports) -> Answer<Updates> {
    api.driver.check_is_open()?;
    let own = api.clone();
    let work = |follower| async move {
        own.host.converse(&own.agent, options.followed_by(follower)).await
    };
    Ok(api.driver.drive(reports, work))
}

/// A request that is turned down gets its status, and no stream.
async fn start(api: &Arc<Api>, caller: &Anyone, options: RunOptions) -> Answer<Following> {
    let mut live = converse(api, options, Reports::Said)?;
    Ok(match live.next().await? {
        Update::Accepted(run_id) => follow(api, caller, &run_id, Some(live)),
        Update::Stopped(run) => follow(api, caller, &run.run_id, None),
        _ => return Err(crate::Error::Host("the run began with no id".to_owned()).into()),
    })
}

fn follow(api: &Api, caller: &Anyone, run_id: &str, live: Option<Updates>) -> Following {
    let tail = caller.scope().into_iter().fold(api.host.tail(run_id), Tail::within);
    Following { tail, seen: None, live, reading: Reading::Said }
}

fn respond(following: Following, to: Anyone, mut protocol: impl Protocol) -> Response {
    let chunks = until_the_stop(following.into_stream())
        .flat_map(move |update| stream::iter(protocol.chunks(update.map_err(|it| to.refusal(it)))));
    server_sent(with_an_end(chunks))
}

fn with_an_end(chunks: impl Stream<Item = Value>) -> impl Stream<Item = Result<Event, Infallible>> {
    let texts = chunks.map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".to_owned()]));
    texts.map(|text| Ok(Event::default().data(text)))
}

/// A message's text. Both protocols have parts with a `type`.
fn text_of(content: &Value) -> String {
    let parts = content.as_array().into_iter().flatten().filter(|it| it["type"] == "text");
    let texts = content.as_str().into_iter().chain(parts.filter_map(|it| it["text"].as_str()));
    texts.collect::<Vec<_>>().join("\n")
}

/// `key` is where a message has its content. A picture that was dropped unseen would mislead the user.
fn with_goal(mut options: RunOptions, last: Option<&Value>, key: &str) -> Answer<RunOptions> {
    let Some(last) = last.filter(|it| it["role"] == "user") else {
        return Err(bad_input!("the last of `messages` must be the user's. Only the host calls tools, and gives their results").into());
    };
    let (mut goal, mut has_files) = (text_of(&last[key]), false);
    for file in files_of(&last[key]) {
        options = options.attach(file.map_err(|cause| {
            bad_input!("the last message has a part that can't be taken: {cause}")
        })?);
        has_files = true;
    }
    if has_files && goal.trim().is_empty() {
        "(See the attachment.)".clone_into(&mut goal);
    }
    Ok(options.goal(goal))
}

/// The parts that are not text. `OpenAI`'s have their data in one of two places, and the AI SDK's in a third.
fn files_of(content: &Value) -> impl Iterator<Item = crate::Result<Attachment>> {
    content.as_array().into_iter().flatten().filter(|it| it["type"] != "text").map(|part| {
        let data = ["/image_url/url", "/file/file_data", "/url"]
            .iter()
            .find_map(|it| part.pointer(it)?.as_str());
        Attachment::from_base64(
            data.ok_or_else(|| bad_input!("it is not text, an image or a PDF"))?,
        )
    })
}

fn metadata(run_id: &str, stop_reason: Option<StopReason>) -> Value {
    json!({ "runId": run_id, "stopReason": stop_reason })
}

/// What the user is told of a run that has neither an answer nor a question. Why is for the operator.
fn notice(
    run_id: &str,
    stop_reason: Option<StopReason>,
    waits_for: Option<WaitKind>,
) -> Option<String> {
    let what = match (stop_reason?, waits_for) {
        (StopReason::Success, _) | (_, Some(WaitKind::Question)) => return None,
        (_, Some(WaitKind::Approval)) => "This needs a person's approval, and waits for it",
        (StopReason::Blocked, _) => {
            "A person has to check whether this took effect, and it waits for that"
        }
        (StopReason::Refused, _) => "This is not allowed, so it was stopped",
        (StopReason::Cancelled, _) => "This was cancelled",
        _ => "This could not be finished",
    };
    Some(format!("{what}. Its run is {run_id}."))
}
