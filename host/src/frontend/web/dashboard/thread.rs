//! A thread as a conversation.

use std::sync::Arc;

use askama::Template;
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use serde::Deserialize;

use super::Dashboard;
use super::memory::why_link;
use super::page::{Page, Shown, in_full, name, number, state, when};
use crate::frontend::bad_input;
use crate::frontend::web::whole_run_id;
use crate::{Conversation, Said, Turn};

pub const TURNS: usize = 100;

#[derive(Template)]
#[template(path = "transcript.html")]
pub struct Transcript<'a> {
    pub conversation: &'a Conversation,
    /// The run that the reader came by.
    pub run_id: &'a str,
}

impl askama::filters::HtmlSafe for Transcript<'_> {}

impl Transcript<'_> {
    fn is_later(&self, turn: &Turn) -> bool {
        let own = self.conversation.turns.iter().find(|it| it.run_id == self.run_id);
        own.is_some_and(|own| turn.started_at > own.started_at)
    }
}

/// A citation's address comes from a document, and so may be `javascript:`.
fn web_address(url: Option<&String>) -> Option<String> {
    let url = url::Url::parse(url?).ok()?;
    matches!(url.scheme(), "http" | "https").then(|| url.into())
}

#[derive(Deserialize)]
pub struct Paging {
    before: Option<String>,
}

#[derive(Template)]
#[template(path = "thread.html")]
struct ThreadPage<'a> {
    transcript: Transcript<'a>,
}

pub async fn page(
    State(dashboard): State<Arc<Dashboard>>,
    Path(id): Path<String>,
    Query(Paging { before }): Query<Paging>,
) -> Shown {
    let conversation =
        dashboard.host.conversation(whole_run_id(&id)?, before.as_deref(), TURNS).await?;
    Page::new(
        "Conversation",
        &ThreadPage { transcript: Transcript { conversation: &conversation, run_id: &id } },
    )
}

pub async fn attachment(
    State(dashboard): State<Arc<Dashboard>>,
    Path((id, file)): Path<(String, String)>,
) -> Shown<Response> {
    let file = dashboard.host.attachment(whole_run_id(&id)?, &file).await?;
    let bytes = file
        .to_bytes()
        .ok_or_else(|| bad_input!("the file had a secret in it, and is not kept whole"))?;
    // A PDF can have scripts, so it is never opened at this origin.
    let place = if file.media_type().starts_with("image/") {
        "inline"
    } else {
        "attachment; filename=attachment.pdf"
    };
    Ok(([(CONTENT_TYPE, file.media_type()), (CONTENT_DISPOSITION, place)], bytes).into_response())
}
