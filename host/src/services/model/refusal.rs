//! What to make of a server's refusal.

use std::time::Duration;

use http::StatusCode;

use crate::base::net::{Complaint, Origin};
use crate::storage::record::ModelError;

/// The WIT promises these words to guests.
pub const TOO_LONG: &str = "the chat is too long";
/// How servers say so, in a code or a message.
const WORDS_FOR_TOO_LONG: &[&str] = &[
    "context_length",
    "context length",
    "context limit",
    "`inputs` tokens",
    "input length",
    "context_size",
    "context size",
    "context_window",
    "context window",
    "prompt is too long",
    "input is too long",
    "prompt too long",
    "input token count",
    "maximum prompt length",
    "maximum model length",
    "too many tokens",
    "token limit",
    "reduce the length",
    "request_too_large",
    "string_above_max_length",
];

pub enum Failed {
    /// With the wait that the server asked for, if it did.
    ForNow(String, Option<Duration>),
    BrokenOff(String),
    /// The host's own lack of files, which may pass too.
    NoRoom(String),
    /// The server may take the request once a field that it names is changed.
    BadRequest {
        said: String,
        error: ModelError,
    },
    ForGood(ModelError),
}

pub fn refusal(
    origin: &Origin,
    key_variable: Option<&str>,
    Complaint { status, message: said, codes, may_pass, wait }: Complaint,
) -> Failed {
    let cause = format!(
        "the model at {origin} answered {status}{}{said}",
        if said.is_empty() { "" } else { ": " }
    );
    let words = format!("{codes} {said}").to_lowercase();
    let is_too_long = status == StatusCode::PAYLOAD_TOO_LARGE
        || WORDS_FOR_TOO_LONG.iter().any(|it| words.contains(it));
    let advice = match (status.as_u16(), key_variable) {
        (code, _) if is_too_long && code != 429 => {
            return Failed::ForGood(ModelError::Rejected(format!("{TOO_LONG}: {cause}")));
        }
        // llama.cpp says so with 500.
        (500, _) if words.contains("image input is not supported") => {
            return Failed::BadRequest { said, error: ModelError::Rejected(cause) };
        }
        _ if may_pass => return Failed::ForNow(cause, wait),
        (408 | 429 | 500 | 502.., _) => return Failed::ForGood(ModelError::Unavailable(cause)),
        (400 | 422, _) => {
            return Failed::BadRequest { said, error: ModelError::Rejected(cause) };
        }
        (401 | 403, Some(variable)) => format!(" (check the key in {variable})"),
        (401 | 403, None) => " (name the key's variable in `api_key_env` under [model])".to_owned(),
        (300..=399 | 404 | 405, _) => " (check `base_url` and `name` under [model])".to_owned(),
        _ => String::new(),
    };
    Failed::ForGood(ModelError::Rejected(cause + &advice))
}
