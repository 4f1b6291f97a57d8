//! Whether a server's fault may pass, and when to ask again.

use std::time::{Duration, Instant, SystemTime};

use http::header::RETRY_AFTER;
use http::{HeaderMap, StatusCode};
use serde_json::Value;

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(4);
const LONGEST_RETRY_AFTER: Duration = Duration::from_mins(1);
/// A server that names its wait gets this many tries, however long that makes it.
const TRIES_ON_REQUEST: u32 = 4;

/// Whether a write that gets this answer may or may not have happened. A server or a proxy can fail after
/// the work is done. And a 302 follows a form that was taken as often as one that was turned away.
pub fn leaves_in_doubt(status: StatusCode) -> bool {
    (status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED)
        || status == StatusCode::FOUND
}

/// As [`leaves_in_doubt`], for a caller that may take a 303, which says that it is done, for a failure.
pub fn may_have_acted(status: StatusCode) -> bool {
    leaves_in_doubt(status) || status == StatusCode::SEE_OTHER
}

/// What a server says of a request that it did not carry out.
pub struct Complaint {
    /// A gateway that has already sent 200 puts the real one in the body.
    pub status: StatusCode,
    pub message: String,
    /// The words by which programs tell one kind from another, in lower case.
    pub codes: String,
    pub may_pass: bool,
    pub wait: Option<Duration>,
}

impl Complaint {
    /// Reads the shapes that OpenAI, Anthropic, Gemini, Ollama and vLLM use.
    pub fn read(status: StatusCode, headers: &HeaderMap, text: &str) -> Self {
        let body = crate::base::json::parse_untrusted(text).unwrap_or_default();
        let body = body.get(0).unwrap_or(&body);
        let error = body.get("error").filter(|it| it.is_object()).unwrap_or(body);
        let message = [&error["message"], &body["error"], &body["detail"]]
            .into_iter()
            .find_map(Value::as_str);
        let is_html = message.is_none() && text.trim_start().starts_with('<');
        let message = if is_html { "an HTML page" } else { message.unwrap_or(text).trim() };
        // OpenRouter has the provider's own words there.
        let raw = error["metadata"]["raw"].as_str();
        let status = status_in(error).filter(|_| status.is_success()).unwrap_or(status);
        let header = |name: &str| headers.get(name)?.to_str().ok().map(str::trim);
        let by_status =
            matches!(status.as_u16(), 408 | 429 | 500..) && status != StatusCode::NOT_IMPLEMENTED;
        Self {
            status,
            message: raw.map_or_else(|| message.to_owned(), |raw| format!("{message}: {raw}")),
            codes: codes(error),
            may_pass: header("x-should-retry").and_then(|it| it.parse().ok()).unwrap_or(by_status),
            wait: header("retry-after-ms")
                .and_then(|it| seconds(it).map(|it| it / 1000))
                .or_else(|| {
                    header(RETRY_AFTER.as_str())
                        .and_then(|it| seconds(it).or_else(|| until_date(it)))
                })
                .or_else(|| retry_delay(error)),
        }
    }
}

fn codes(error: &Value) -> String {
    let words =
        ["code", "type", "status", "error_type"].map(|key| error[key].as_str().unwrap_or_default());
    words.join(" ").to_lowercase()
}

/// The status that an error in a body stands for, by its number or else by its name.
pub fn status_in(error: &Value) -> Option<StatusCode> {
    const BY_WORD: &[(u16, &[&str])] = &[
        (429, &["rate_limit", "resource_exhausted", "too_many"]),
        (503, &["overloaded", "unavailable", "timeout", "deadline"]),
        (500, &["server_error", "api_error", "internal"]),
        (401, &["authentication", "unauthenticated", "permission"]),
        (
            400,
            &[
                "invalid",
                "bad_request",
                "badrequest",
                "validation",
                "context",
                "content_filter",
                "not_found",
                "quota",
            ],
        ),
    ];
    let number = |it: &Value| {
        it.as_u64().or_else(|| it.as_str()?.parse().ok()).filter(|it| (400..600).contains(it))
    };
    let by_number = ["code", "status", "status_code"]
        .iter()
        .find_map(|key| number(&error[key])?.try_into().ok());
    let codes = codes(error);
    let by_word = || {
        BY_WORD.iter().find(|(_, words)| words.iter().any(|it| codes.contains(it))).map(|it| it.0)
    };
    StatusCode::from_u16(by_number.or_else(by_word)?).ok()
}

fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.parse().ok()?).ok()
}

fn until_date(text: &str) -> Option<Duration> {
    Some(
        httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default(),
    )
}

/// Gemini gives its wait only in the body, such as `"5.5s"`.
fn retry_delay(error: &Value) -> Option<Duration> {
    error["details"]
        .as_array()?
        .iter()
        .find_map(|it| seconds(it["retryDelay"].as_str()?.strip_suffix('s')?))
}

/// The waits between the tries of one request.
pub struct Retries {
    patience: Duration,
    first_failure: Option<Instant>,
    pub failures: u32,
}

impl Retries {
    /// `patience` counts from the first failure.
    pub fn within(patience: Duration) -> Self {
        Self { patience, first_failure: None, failures: 0 }
    }

    /// How long to wait after one more failure, or else why to give up.
    pub fn after_failure(&mut self, asked: Option<Duration>) -> Result<Duration, String> {
        let failing_for = self.first_failure.get_or_insert_with(Instant::now).elapsed();
        let backoff =
            FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(self.failures)).min(LONGEST_BACKOFF);
        self.failures += 1;
        // Jittered, so that runs that failed together do not come back together.
        let backoff = backoff.mul_f64(rand::random_range(1.0..1.25));
        let is_on_request = asked.is_some() && self.failures < TRIES_ON_REQUEST;
        let wait =
            asked.map_or(backoff, |asked| if is_on_request { asked } else { asked.max(backoff) });
        if wait > LONGEST_RETRY_AFTER.max(self.patience) {
            Err(format!("it asks for a wait of {} s, which is too long to retry", wait.as_secs()))
        } else if is_on_request || failing_for + wait <= self.patience {
            Ok(wait)
        } else {
            Err(self.tried())
        }
    }

    pub fn tried(&self) -> String {
        if self.failures == 1 {
            "tried once".to_owned()
        } else {
            format!("tried {} times", self.failures)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_error_in_a_body_is_known_by_its_number_or_its_name() {
        for (error, may_pass) in [
            (json!({ "code": 503 }), true),
            (json!({ "code": "503" }), true),
            (json!({ "type": "server_error", "code": null }), true),
            (json!({ "type": "service_unavailable_error", "code": "server_is_overloaded" }), true),
            (json!({ "type": "overloaded_error" }), true),
            (json!({ "type": "rate_limit_error" }), true),
            (json!({ "status": "UNAVAILABLE" }), true),
            (json!({ "type": "invalid_request_error" }), false),
            (json!({ "type": "api_error", "code": 400 }), false),
        ] {
            let complaint = Complaint::read(
                StatusCode::OK,
                &HeaderMap::new(),
                &json!({ "error": error }).to_string(),
            );
            assert_eq!(complaint.may_pass, may_pass, "{error}");
        }
    }

    #[test]
    fn the_servers_own_words_are_found() {
        for (body, expected) in [
            (r#"{"error":{"message":"<400> Too long"}}"#, "<400> Too long"),
            (
                r#"{"error":{"message":"Provider error","metadata":{"raw":"too long"}}}"#,
                "Provider error: too long",
            ),
            ("\n<html>Bad Gateway</html>", "an HTML page"),
        ] {
            assert_eq!(
                Complaint::read(StatusCode::BAD_REQUEST, &HeaderMap::new(), body).message,
                expected
            );
        }
    }

    #[test]
    fn a_wait_is_read_from_either_header_or_from_the_body() {
        let gemini =
            json!([{ "error": { "details": [{}, { "retryDelay": "1.5s" }] } }]).to_string();
        for (name, value, body) in
            [("retry-after", "1.5", ""), ("retry-after-ms", "1500", ""), ("other", "9", &gemini)]
        {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            let wait = Complaint::read(StatusCode::TOO_MANY_REQUESTS, &headers, body).wait;
            assert_eq!(wait, Some(Duration::from_millis(1500)), "{name}");
        }
    }
}
