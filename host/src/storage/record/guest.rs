//! What a guest says of itself, and what a transcript says of another framework's agent. No host saw it happen.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::manifest::Limit;
use crate::base::types::ToolStatus;

macro_rules! data {
    ($($(#[$meta:meta])* $name:ident $fields:tt)+) => {$(
        $(#[$meta])*
        #[derive(Debug, Clone, Serialize, Deserialize)]
        #[non_exhaustive]
        pub struct $name $fields
    )+};
}

data! {
    ToolSelected { pub tool: String, pub why: String }
    AlternativeRejected { pub tool: String, pub why: String }
    ContextPruned { pub what: String, pub why: String }
    BoundaryCrossing { pub boundary: String, pub why: String }
    Custom { pub name: String, pub why: String, pub payload: Value }

    /// What a guest printed on `stdout` or `stderr`, up to the limit that cut it.
    Output {
        pub stream: String,
        pub text: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub limit: Option<Limit>,
    }

    TranscriptMessage { pub role: String, pub content: String }
    /// It has no status or content unless the transcript has its result.
    TranscriptCall {
        pub tool: String,
        pub arguments: Value,
        pub status: Option<ToolStatus>,
        pub content: Option<String>,
    }
}
