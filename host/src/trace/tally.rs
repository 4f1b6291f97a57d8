//! What a run has used so far. It is counted from records, so it adds up across continuations.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::vocabulary::{EventType, Source};

/// Tokens, as the model's server counted them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Usage {
    pub input_tokens: usize,
    pub output_tokens: usize,
    /// Whether a server gave no count, so that four bytes were taken for a token.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub estimated: bool,
}

impl Usage {
    pub(crate) fn estimate(input_bytes: usize, output_bytes: usize) -> Self {
        const BYTES_PER_TOKEN: usize = 4;
        Self {
            input_tokens: input_bytes / BYTES_PER_TOKEN,
            output_tokens: output_bytes / BYTES_PER_TOKEN,
            estimated: true,
        }
    }

    pub fn total(self) -> usize {
        self.input_tokens.saturating_add(self.output_tokens)
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    /// Records that guests caused by calling an import.
    pub events: usize,
    pub bytes: usize,
    pub writes: usize,
    pub model_calls: usize,
    pub usage: Usage,
    /// Whether any guest of the run has read untrusted content.
    pub untrusted: bool,
}

impl Tally {
    pub fn count(&mut self, kind: EventType, data: &RawValue) {
        #[derive(Default, Deserialize)]
        struct ModelCall {
            usage: Usage,
        }

        #[derive(Deserialize)]
        struct Read {
            untrusted: bool,
        }

        use EventType::{HttpRequest, MemoryRead, MemoryWrite};
        self.bytes += data.get().len();
        if kind.source() == Source::Guest
            || matches!(kind, MemoryRead | MemoryWrite | HttpRequest | EventType::ModelCall)
        {
            self.events += 1;
        }
        if matches!(
            kind,
            MemoryRead | EventType::MemoryRecalled | EventType::HttpSending | EventType::ToolResult
        ) {
            self.untrusted |=
                serde_json::from_str(data.get()).is_ok_and(|Read { untrusted }| untrusted);
        }
        if kind == MemoryWrite {
            self.writes += 1;
        }
        if kind == EventType::ModelCall {
            let ModelCall { usage } = serde_json::from_str(data.get()).unwrap_or_default();
            self.model_calls += 1;
            self.usage.input_tokens = self.usage.input_tokens.saturating_add(usage.input_tokens);
            self.usage.output_tokens = self.usage.output_tokens.saturating_add(usage.output_tokens);
            self.usage.estimated |= usage.estimated;
        }
    }
}
