//! What a run has used so far. It is counted from records, so it adds up across continuations.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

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

    pub(crate) fn add(&mut self, more: Self) {
        self.input_tokens = self.input_tokens.saturating_add(more.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
        self.estimated |= more.estimated;
    }

    pub fn total(self) -> usize {
        self.input_tokens.saturating_add(self.output_tokens)
    }
}

/// What is counted of a record. It may be masked or from a bundle, so each part may be anything.
#[derive(Default, Deserialize)]
#[serde(default, bound = "'de: 'a")]
pub struct Facts<'a> {
    untrusted: Option<&'a RawValue>,
    usage: Option<&'a RawValue>,
    verdict: Option<&'a RawValue>,
    tool: Option<&'a RawValue>,
    component: Option<&'a RawValue>,
    status: Option<&'a RawValue>,
}

fn part<T: DeserializeOwned + Default>(part: Option<&RawValue>) -> T {
    part.and_then(|it| serde_json::from_str(it.get()).ok()).unwrap_or_default()
}

impl<'a> Facts<'a> {
    pub fn of(kind: EventType, data: &'a RawValue) -> Self {
        use EventType::{ArgumentsRejected, ModelCall, PolicyDecision, ToolResult};
        let has_any = matches!(kind, ArgumentsRejected | ModelCall | PolicyDecision | ToolResult)
            || (kind.source() == Source::Host && data.get().contains("untrusted"));
        has_any.then(|| serde_json::from_str(data.get()).ok()).flatten().unwrap_or_default()
    }

    pub fn usage(&self) -> Usage {
        part(self.usage)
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
    pub fn count(&mut self, kind: EventType, facts: &Facts, bytes: usize) {
        use EventType::{CapabilityCall, HttpRequest, MemoryRead, MemoryWrite, ModelCall};
        self.bytes += bytes;
        if kind.source() == Source::Guest
            || matches!(kind, CapabilityCall | MemoryRead | MemoryWrite | HttpRequest | ModelCall)
        {
            self.events += 1;
        }
        self.untrusted |= part::<bool>(facts.untrusted);
        self.writes += usize::from(kind == MemoryWrite);
        if kind == ModelCall {
            self.model_calls += 1;
            self.usage.add(facts.usage());
        }
    }
}

/// Adds a new record to what lists and charts know of its run.
pub fn recount(counts: &mut Counts, kind: EventType, facts: &Facts) {
    counts.untrusted |= part::<bool>(facts.untrusted);
    match kind {
        EventType::PolicyDecision | EventType::ArgumentsRejected => {
            counts.denials += u32::from(part::<String>(facts.verdict) == "deny");
            // With no component, the name is the agent's own invention.
            let tool: Option<String> = facts.component.and(part(facts.tool));
            let new = tool.filter(|tool| !counts.tools.contains(tool));
            counts.tools.extend(new);
        }
        EventType::ToolResult => {
            counts.tool_errors += u32::from(part::<String>(facts.status) == "error");
        }
        EventType::ModelCall => {
            let usage = facts.usage();
            let add =
                |total: u32, more: usize| total.saturating_add(more.try_into().unwrap_or(u32::MAX));
            counts.input_tokens = add(counts.input_tokens, usage.input_tokens);
            counts.output_tokens = add(counts.output_tokens, usage.output_tokens);
        }
        _ => {}
    }
}
