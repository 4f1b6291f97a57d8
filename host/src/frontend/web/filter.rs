//! A list's query string, the same for the API and the dashboard.

use std::str::FromStr;

use crate::frontend::bad_input;
use crate::input::parse_moment;
use crate::{Error, Host, Result, RunFilter, RunSummary, input};

const KEYS: &[&str] = &[
    "tenant",
    "user",
    "thread",
    "label",
    "tool",
    "stopReason",
    "since",
    "until",
    "waiting",
    "eval",
    "toolErrors",
    "denials",
    "minDurationMs",
    "before",
    "limit",
];
const DEFAULT_LIMIT: usize = 50;
const MAX_LIMIT: usize = 1000;

pub fn pairs(query: Option<&str>) -> Vec<(String, String)> {
    url::form_urlencoded::parse(query.unwrap_or_default().as_bytes()).into_owned().collect()
}

fn parsed<T: FromStr>(key: &str, value: &str, expected: &str) -> Result<T> {
    value.to_lowercase().parse().map_err(|_| bad_input!("`{key}` must be {expected}"))
}

/// An unknown key is an error, since a misspelt `user` would list every user's runs.
pub fn read(pairs: &[(String, String)]) -> Result<RunFilter> {
    let mut filter = RunFilter::default();
    for (key, value) in pairs {
        let (text, flag) = (Some(value.clone()), || parsed(key, value, "true or false"));
        let moment = || parse_moment(value).map(Some).map_err(Error::Input);
        match key.as_str() {
            "tenant" => filter.tenant = text,
            "user" => filter.user = text,
            "thread" => filter.thread = text,
            "tool" => filter.tool = text,
            "before" => filter.before = text,
            "label" => {
                let (name, value) = value
                    .split_once('=')
                    .ok_or_else(|| bad_input!("`label` must be NAME=VALUE"))?;
                let earlier = filter.labels.insert(name.to_owned(), value.to_owned());
                if earlier.is_some_and(|it| it != value) {
                    return Err(bad_input!(
                        "the label `{name}` is given two values, and a run has only one"
                    ));
                }
            }
            "stopReason" => filter.stop_reason = Some(value.parse()?),
            "since" => filter.since = moment()?,
            "until" => filter.until = moment()?,
            "waiting" => filter.waiting = flag()?,
            "eval" => filter.of_eval = Some(flag()?),
            "toolErrors" => filter.with_tool_errors = flag()?,
            "denials" => filter.with_denials = flag()?,
            "minDurationMs" => filter.min_duration_ms = Some(parsed(key, value, "a number")?),
            "limit" => {
                let limit = value.parse().ok().filter(|limit| (1..=MAX_LIMIT).contains(limit));
                filter.limit =
                    Some(limit.ok_or_else(|| bad_input!("`limit` must be from 1 to {MAX_LIMIT}"))?);
            }
            _ => {
                return Err(bad_input!(
                    "unknown filter `{key}`. {}",
                    input::suggest(key, KEYS.iter().copied())
                ));
            }
        }
    }
    Ok(filter)
}

/// One page of runs, and the `before` of the next if there is one.
pub async fn page_of_runs(
    host: &Host,
    mut filter: RunFilter,
) -> Result<(Vec<RunSummary>, Option<String>)> {
    let limit = filter.limit.unwrap_or(DEFAULT_LIMIT);
    filter.limit = Some(limit + 1);
    let mut runs = host.runs(filter).await?;
    let next = (runs.len() > limit).then(|| runs[limit - 1].run_id.clone());
    runs.truncate(limit);
    Ok((runs, next))
}
