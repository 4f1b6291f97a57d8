//! What every page has around it. Templates escape all that they print.

use std::sync::Arc;

use askama::Template;
use axum::Extension;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Response};
use http::StatusCode;
use jiff::Timestamp;

use super::Dashboard;
use super::guard::Person;
use crate::StopReason;
use crate::frontend::present::text;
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
    base: String,
    person: &'a str,
    page: Page,
    /// Each section's path, name and backlog.
    sections: Vec<(&'a str, &'a str, u32)>,
    current: &'a str,
}

#[derive(Template)]
#[template(path = "trouble.html")]
struct TroublePage<'a> {
    message: &'a str,
}

impl Page {
    pub fn new(title: impl Into<String>, template: &impl Template) -> Shown {
        Ok(Self { title: title.into(), html: rendered(template)? })
    }

    fn of_trouble(message: &str) -> Option<Self> {
        Self::new("Not done", &TroublePage { message }).ok()
    }
}

pub fn rendered(template: &impl Template) -> Shown<String> {
    Ok(template.render().map_err(|cause| crate::frontend::cannot("make the page", cause))?)
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        Extension(self).into_response()
    }
}

impl<E: Into<Refusal>> From<E> for Trouble {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Trouble {
    fn into_response(self) -> Response {
        (self.0.status, Page::of_trouble(&self.0.message).map(Extension), ()).into_response()
    }
}

pub async fn frame(
    State(dashboard): State<Arc<Dashboard>>,
    Extension(Person(person)): Extension<Person>,
    request: Request,
    next: Next,
) -> Response {
    let current = request.uri().path().split('/').nth(1).unwrap_or_default().to_owned();
    let mut response = next.run(request).await;
    // The framework's own refusals are written for programmers.
    let is_refused = response.status().is_client_error();
    let refusal = || {
        Page::of_trouble(
            "This address or form is none that the dashboard knows. Go back, and load the page again.",
        )
    };
    let Some(page) =
        response.extensions_mut().remove::<Page>().or_else(|| is_refused.then(refusal)?)
    else {
        return response;
    };
    let (waiting, quarantined) = dashboard.host.backlog().await.unwrap_or_default();
    let mut sections = vec![
        ("", "Overview", 0),
        ("runs", "Runs", 0),
        ("approvals", "Approvals", waiting),
        ("memory", "Quarantine", quarantined),
        ("entries", "Memory", 0),
        ("evals", "Evals", 0),
        ("project", "Project", 0),
    ];
    sections.extend(dashboard.has_playground.then_some(("playground", "Playground", 0)));
    match (Frame {
        base: dashboard.door.base(),
        person: &person,
        page,
        sections,
        current: &current,
    })
    .render()
    {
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

/// For text that a person decides on: all of it, with its line breaks, and with no character invisible.
pub fn in_full(text: &str) -> String {
    text::revealed(&text::block(text))
}

/// As [`in_full`], on one line.
pub fn name(text: &str) -> String {
    text::revealed(&text::line(text))
}

/// What a form's field has, unless that is blank.
pub fn filled(field: &str) -> Option<&str> {
    Some(field.trim()).filter(|it| !it.is_empty())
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
