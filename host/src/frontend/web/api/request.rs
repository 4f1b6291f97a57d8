//! Reading a request: its body, its path, and whose run it asks for.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use axum::extract::rejection::PathRejection;
use axum::extract::{DefaultBodyLimit, FromRequest, Path, Request};
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use regex::bytes::Regex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{MAX_BODY_MIB, MAX_UPLOAD_MIB};
use crate::frontend::bad_input;
use crate::frontend::web::Refusal;
use crate::frontend::web::connections::CLIENT_PATIENCE;
use crate::input::Object;
use crate::{Attachment, RunOptions, TokenScope, input};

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

/// An attachment, as a request has it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "an object")]
pub struct Upload {
    media_type: String,
    data: String,
}

impl Upload {
    /// Browsers go by a file's name, so an image may be of another type than it says.
    pub fn read(&self, index: usize) -> Answer<Attachment> {
        let wrong = |cause: &dyn std::fmt::Display| {
            bad_input!("`attachments[{index}]` in the body is not valid: {cause}")
        };
        let file = Attachment::from_base64(&self.data).map_err(|cause| wrong(&cause))?;
        let kind = |media_type: &str| {
            media_type.split('/').next().unwrap_or_default().trim().to_lowercase()
        };
        if kind(file.media_type()) == kind(&self.media_type) {
            Ok(file)
        } else {
            Err(wrong(&format!("its data is {}, which is not its `mediaType`", file.media_type()))
                .into())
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
    body_of_at_most(MAX_BODY_MIB, request).await
}

fn too_large(mib: usize, what: &str) -> Refusal {
    Refusal::new(
        StatusCode::PAYLOAD_TOO_LARGE,
        format!("the body is larger than the limit of {mib} MiB{what}"),
    )
}

async fn body_of_at_most(mib: usize, mut request: Request) -> Answer<Bytes> {
    DefaultBodyLimit::max(mib << 20).apply(&mut request);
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
        StatusCode::PAYLOAD_TOO_LARGE => too_large(mib, ""),
        status => Refusal::new(status, cause.body_text()),
    })
}

/// No body at all counts as `{}`.
pub async fn parse<T: DeserializeOwned>(request: Request) -> Answer<T> {
    read(&body(request).await?)
}

/// As [`parse`], for a body that may have attachments. All but those is held to the usual limit.
pub async fn parse_upload<T: DeserializeOwned>(request: Request) -> Answer<T> {
    static FILE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?-u)(?:"data"\s*:\s*"|;base64,)[A-Za-z0-9+/=\\]+"#)
            .expect("the pattern is valid")
    });
    let body = body_of_at_most(MAX_UPLOAD_MIB, request).await?;
    let is_too_large = |bytes: usize| bytes > MAX_BODY_MIB << 20;
    if is_too_large(body.len())
        && is_too_large(body.len() - FILE.find_iter(&body).map(|it| it.len()).sum::<usize>())
    {
        return Err(too_large(MAX_BODY_MIB, ", apart from attachments"));
    }
    read(&body)
}

fn read<T: DeserializeOwned>(body: &[u8]) -> Answer<T> {
    let mut json = serde_json::Deserializer::from_slice(if body.is_empty() { b"{}" } else { body });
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
