//! What every page has around it. Templates escape all that they print.

use std::sync::Arc;

use askama::Template;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Response};
use http::StatusCode;
use jiff::Timestamp;

use super::Dashboard;
use crate::StopReason;
use crate::frontend::web::Refusal;

pub type Shown<T = Page> = Result<T, Trouble>;

/// A page's own part.
#[derive(Clone)]
pub struct Page {
    title: String,
    html: String,
}

pub struct Trouble(pub Refusal);

#[derive(Template)]
#[template(path = "frame.html")]
struct Frame<'a> {
    token: &'a str,
    page: Page,
    /// Each section's path, name and backlog.
    sections: [(&'a str, &'a str, u32); 5],
    current: &'a str,
}

#[derive(Template)]
#[template(path = "trouble.html")]
struct TroublePage<'a> {
    message: &'a str,
}

impl Page {
    pub fn new(title: impl Into<String>, template: &impl Template) -> Shown {
        let html =
            template.render().map_err(|cause| crate::frontend::cannot("make the page", cause))?;
        Ok(Self { title: title.into(), html })
    }
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        axum::Extension(self).into_response()
    }
}

impl<E: Into<Refusal>> From<E> for Trouble {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Trouble {
    fn into_response(self) -> Response {
        (
            self.0.status,
            Page::new("Not done", &TroublePage { message: &self.0.message })
                .ok()
                .map(axum::Extension),
            (),
        )
            .into_response()
    }
}

pub async fn frame(
    State(dashboard): State<Arc<Dashboard>>,
    request: Request,
    next: Next,
) -> Response {
    let current = request.uri().path().split('/').nth(1).unwrap_or_default().to_owned();
    let mut response = next.run(request).await;
    let Some(page) = response.extensions_mut().remove::<Page>() else { return response };
    let (waiting, quarantined) = dashboard.host.backlog().await.unwrap_or_default();
    let sections = [
        ("", "Overview", 0),
        ("runs", "Runs", 0),
        ("approvals", "Approvals", waiting),
        ("memory", "Quarantine", quarantined),
        ("evals", "Evals", 0),
    ];
    match (Frame { token: &dashboard.token, page, sections, current: &current }).render() {
        Ok(html) => (response.status(), Html(dashboard.host.scrub(&html))).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

pub fn state(reason: Option<StopReason>) -> &'static str {
    reason.map_or("running", StopReason::as_str)
}

pub fn when(time: Timestamp) -> String {
    time.strftime("%F %T").to_string()
}

/// With a comma between thousands.
pub fn number(count: impl ToString + Copy) -> String {
    let digits: Vec<char> = count.to_string().chars().collect();
    digits.rchunks(3).rev().map(String::from_iter).collect::<Vec<_>>().join(",")
}

pub fn link<'a>(path: &str, pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    format!(
        "{path}?{}",
        url::form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
    )
}
