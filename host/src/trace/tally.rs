//! What a run has used so far. It is counted from records, so it adds up across continuations.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::store::Counts;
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
    pub(crate) const BYTES_PER_TOKEN: usize = 4;

    pub(crate) fn estimate(input_bytes: usize, output_bytes: usize) -> Self {
        Self {
            input_tokens: input_bytes / Self::BYTES_PER_TOKEN,
            output_tokens: output_bytes / Self::BYTES_PER_TOKEN,
            estimated: true,
        }
    }

    /// Adds the usage in a `model_call` record.
    pub(crate) fn add(&mut self, model_call: &Value) {
        let more = Self::deserialize(&model_call["usage"]).unwrap_or_default();
        self.input_tokens = self.input_tokens.saturating_add(more.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
        self.estimated |= more.estimated;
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
    /// `bytes` is the size of the data as text.
    pub fn count(&mut self, kind: EventType, data: &Value, bytes: usize) {
        use EventType::{HttpRequest, MemoryRead, MemoryWrite, ModelCall};
        self.bytes += bytes;
        if kind.source() == Source::Guest
            || matches!(kind, MemoryRead | MemoryWrite | HttpRequest | ModelCall)
        {
            self.events += 1;
        }
        self.untrusted |= brings_untrusted(kind, data);
        self.writes += usize::from(kind == MemoryWrite);
        if kind == ModelCall {
            self.model_calls += 1;
            self.usage.add(data);
        }
    }
}

fn brings_untrusted(kind: EventType, data: &Value) -> bool {
    kind.source() == Source::Host && data["untrusted"] == true
}

/// Adds a new record to what lists and charts know of its run.
pub fn recount(counts: &mut Counts, kind: EventType, data: &Value) {
    counts.untrusted |= brings_untrusted(kind, data);
    match kind {
        EventType::PolicyDecision => {
            counts.denials += u32::from(data["verdict"] == "deny");
            // With no component, the name is the agent's own invention.
            if let (Some(tool), true) = (data["tool"].as_str(), data["component"].is_string())
                && counts.tools.iter().all(|known| known != tool)
            {
                counts.tools.push(tool.to_owned());
            }
        }
        EventType::ToolResult => counts.tool_errors += u32::from(data["status"] == "error"),
        EventType::ModelCall => {
            let mut usage = Usage::default();
            usage.add(data);
            let add =
                |total: u32, more: usize| total.saturating_add(more.try_into().unwrap_or(u32::MAX));
            counts.input_tokens = add(counts.input_tokens, usage.input_tokens);
            counts.output_tokens = add(counts.output_tokens, usage.output_tokens);
        }
        _ => {}
    }
}
