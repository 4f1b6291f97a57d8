//! Reading a request: its body, its path, and whose run it asks for.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::extract::rejection::PathRejection;
use axum::extract::{FromRequest, Path, Request};
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::MAX_BODY_MIB;
use crate::frontend::bad_input;
use crate::frontend::web::Refusal;
use crate::frontend::web::connections::CLIENT_PATIENCE;
use crate::input::Object;
use crate::{RunOptions, TokenScope, input};

pub type Answer<T> = Result<T, Refusal>;

pub type Segments<T> = Result<Path<T>, PathRejection>;

pub type Context = BTreeMap<String, Plain>;

/// A user's credentials, by name. Serde's own error would quote one.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Secrets(BTreeMap<String, String>);

impl TryFrom<Value> for Secrets {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        serde_json::from_value(value)
            .map(Self)
            .map_err(|_| "it must be an object whose values are texts")
    }
}

impl IntoIterator for Secrets {
    type Item = (String, String);
    type IntoIter = std::collections::btree_map::IntoIter<String, String>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

/// A text, or a number, true or false as a text.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Plain(pub String);

impl TryFrom<Value> for Plain {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::String(text) => Ok(Self(text)),
            Value::Number(_) | Value::Bool(_) => Ok(Self(value.to_string())),
            _ => Err("it must be a text, a number, true or false"),
        }
    }
}

/// Who a request says that a run is for.
#[derive(Default)]
pub struct Whose {
    pub tenant: Option<String>,
    pub user: Option<String>,
    pub thread: Option<String>,
    pub task: Option<String>,
    pub labels: Option<BTreeMap<String, String>>,
    pub context: Option<Context>,
    pub credentials: Option<Secrets>,
}

impl Whose {
    /// A user's token has the last word.
    pub fn into_options(self, headers: &HeaderMap, scope: Option<&TokenScope>) -> RunOptions {
        let optional: [(_, fn(_, String) -> _); 5] = [
            (self.tenant, RunOptions::tenant),
            (self.user, RunOptions::user),
            (self.thread, RunOptions::thread),
            (self.task, RunOptions::task),
            (header(headers, "traceparent"), RunOptions::traceparent),
        ];
        let options =
            optional.into_iter().fold(RunOptions::default().served(), |it, (value, set)| {
                value.into_iter().fold(it, set)
            });
        let options = self
            .labels
            .into_iter()
            .flatten()
            .fold(options, |it, (name, value)| it.label(name, value));
        let options = self
            .context
            .into_iter()
            .flatten()
            .fold(options, |it, (name, value)| it.context(name, value.0));
        let options = self
            .credentials
            .into_iter()
            .flatten()
            .fold(options, |it, (name, value)| it.credential(name, value));
        scope.into_iter().fold(options, RunOptions::within)
    }
}

pub fn with_idempotency_key(options: RunOptions, headers: &HeaderMap) -> RunOptions {
    header(headers, "idempotency-key").into_iter().fold(options, RunOptions::idempotency_key)
}

/// What `Prefer: wait=30` asks for. As RFC 7240 says, one that can't be read is ignored.
pub fn preferred_wait(headers: &HeaderMap) -> Duration {
    let preferences = headers
        .get_all("prefer")
        .iter()
        .filter_map(|it| it.to_str().ok())
        .flat_map(|it| it.split([',', ';']));
    let mut waits = preferences
        .filter_map(|it| it.split_once('='))
        .filter(|(name, _)| name.trim().eq_ignore_ascii_case("wait"));
    Duration::from_secs(
        waits.find_map(|(_, seconds)| seconds.trim().trim_matches('"').parse().ok()).unwrap_or(0),
    )
}

pub async fn body(request: Request) -> Answer<Bytes> {
    let too_slow = |_| {
        Refusal::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body took longer than {} s", CLIENT_PATIENCE.as_secs()),
        )
    };
    let body = tokio::time::timeout(CLIENT_PATIENCE, Bytes::from_request(request, &()))
        .await
        .map_err(too_slow)?;
    body.map_err(|cause| match cause.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => {
            Refusal::new(status, format!("the body is larger than the limit of {MAX_BODY_MIB} MiB"))
        }
        status => Refusal::new(status, cause.body_text()),
    })
}

/// No body at all counts as `{}`.
pub async fn parse<T: DeserializeOwned>(request: Request) -> Answer<T> {
    let body = body(request).await?;
    let mut json =
        serde_json::Deserializer::from_slice(if body.is_empty() { b"{}" } else { &body });
    let parsed = serde_path_to_error::deserialize(&mut json).map_err(|cause| {
        let place = match cause.path().iter().len() {
            0 => "the body".to_owned(),
            _ => format!("`{}` in the body", cause.path()),
        };
        bad_input!("{place} is not valid: {}", input::explain_json(cause.inner()))
    })?;
    json.end()
        .map_err(|cause| bad_input!("the body is not valid: {}", input::explain_json(&cause)))?;
    let Object(parsed) = parsed;
    Ok(parsed)
}

pub fn segments<T>(path: Segments<T>) -> Answer<T> {
    path.map(|path| path.0).map_err(|cause| Refusal::new(cause.status(), cause.body_text()))
}

pub fn header(headers: &HeaderMap, name: &str) -> Option<String> {
    headers.get(name).map(|value| value.as_bytes().escape_ascii().to_string())
}
