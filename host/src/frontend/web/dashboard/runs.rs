//! The list of runs, and its filters.

use std::sync::Arc;

use askama::Template;
use axum::extract::{RawQuery, State};
use http::StatusCode;

use super::Dashboard;
use super::page::{Page, Shown, filled, link, state, when};
use crate::frontend::present::{self, text};
use crate::frontend::web::{Refusal, filter};
use crate::{Result, RunFilter, RunSummary, StopReason};

/// The filters that the form has a field for.
const IN_THE_FORM: [&str; 8] =
    ["stopReason", "tenant", "user", "thread", "tool", "label", "since", "before"];

#[derive(Template)]
#[template(path = "runs.html")]
struct RunList {
    pairs: Vec<(String, String)>,
    runs: Vec<RunSummary>,
    next: Option<String>,
    /// Why the filters can't be used.
    fault: Option<String>,
}

impl RunList {
    fn value(&self, key: &str) -> &str {
        self.pairs.iter().find(|(name, _)| name == key).map_or("", |(_, value)| value)
    }

    /// With room for one more.
    fn labels(&self) -> impl Iterator<Item = &str> {
        let given = self.pairs.iter().filter(|(key, _)| key == "label");
        given.map(|(_, value)| value.as_str()).chain([""])
    }

    fn others(&self) -> impl Iterator<Item = &(String, String)> {
        self.pairs.iter().filter(|(key, _)| !IN_THE_FORM.contains(&key.as_str()))
    }

    /// This list from its start, with one filter changed, or taken away if `value` is empty.
    fn with(&self, key: &str, value: &str) -> String {
        let kept = self.pairs.iter().filter(|(name, _)| name != key && name != "before");
        let kept = kept.map(|(name, value)| (name.as_str(), value.as_str()));
        link("runs", kept.chain((!value.is_empty()).then_some((key, value))))
    }
}

fn in_words(key: &str) -> &str {
    match key {
        "userOf" => "same user as run",
        "threadOf" => "same thread as run",
        other => other,
    }
}

/// Without the spaces that people leave, and the empty fields that a form sends.
fn as_meant((key, value): (String, String)) -> Option<(String, String)> {
    let value = match value.split_once('=').filter(|_| key == "label") {
        Some((name, value)) => format!("{}={}", name.trim(), value.trim()),
        None => filled(&value)?.to_owned(),
    };
    Some((key, value))
}

/// The API's filters, and those that only pages have.
fn read(pairs: &[(String, String)]) -> Result<RunFilter> {
    let mut shared = pairs.to_vec();
    let mut take = |key: &str, only: Option<&str>| {
        let is_meant =
            |it: &mut (String, String)| it.0 == key && only.is_none_or(|only| it.1 == only);
        shared.extract_if(.., is_meant).last().map(|it| it.1)
    };
    let [user_of, thread_of] = ["userOf", "threadOf"].map(|key| take(key, None));
    let [running, failed] = ["running", "failed"].map(|it| take("stopReason", Some(it)).is_some());
    let mut filter = filter::read(&shared)?;
    (filter.user_of, filter.thread_of, filter.running, filter.failed) =
        (user_of, thread_of, running, failed);
    Ok(filter)
}

pub async fn page(
    State(dashboard): State<Arc<Dashboard>>,
    RawQuery(query): RawQuery,
) -> Shown<(StatusCode, Page)> {
    let pairs: Vec<_> = filter::pairs(query.as_deref()).into_iter().filter_map(as_meant).collect();
    let found = async { filter::page_of_runs(&dashboard.host, read(&pairs)?).await }.await;
    let (status, fault, (runs, next)) = match found.map_err(Refusal::from) {
        Ok(found) => (StatusCode::OK, None, found),
        Err(refusal) => (refusal.status, Some(refusal.message), Default::default()),
    };
    Ok((status, Page::new("Runs", &RunList { pairs, runs, next, fault })?))
}
