//! What a run may spend.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::files::MIB;
use crate::base::names::named_enum;

named_enum! {
    /// One key of `[limits]`, or of `[budgets]`.
    #[non_exhaustive]
    pub enum Limit as "limit" {
        Steps = "max_steps",
        CallsPerStep = "max_calls_per_step",
        ToolErrors = "max_tool_errors",
        Timeout = "timeout_s",
        ToolTimeout = "tool_timeout_s",
        Cpu = "cpu_s",
        Memory = "memory_mb",
        TableElements = "max_table_elements",
        Handles = "max_handles",
        TransferBytes = "max_transfer_bytes",
        OutputBytes = "max_output_bytes",
        DecisionBytes = "max_decision_bytes",
        ResultBytes = "max_result_bytes",
        EntryBytes = "max_entry_bytes",
        EventBytes = "max_event_bytes",
        Events = "max_events",
        TraceBytes = "max_trace_bytes",
        Writes = "max_writes",
        ModelCalls = "max_model_calls",
        Tokens = "max_tokens",
        HttpRequests = "max_http_requests",
        HttpBytes = "max_http_bytes",
        UserBudget = "budgets.user",
        TenantBudget = "budgets.tenant",
    }
}

impl Limit {
    /// Whether the whole run shares this limit, so that a tool's breach of it ends the run too.
    pub(crate) fn is_shared(self) -> bool {
        use Limit::{Events, ModelCalls, Timeout, Tokens, TraceBytes, Writes};
        matches!(self, Timeout | Events | TraceBytes | Writes | ModelCalls | Tokens)
            || self.is_a_budget()
    }

    /// Whether other runs use it up too.
    pub(crate) fn is_a_budget(self) -> bool {
        matches!(self, Self::UserBudget | Self::TenantBudget)
    }
}

/// A span of time above zero and up to a year.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(try_from = "f64", into = "f64")]
pub struct Seconds(pub Duration);

impl Seconds {
    pub const fn new(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl TryFrom<f64> for Seconds {
    type Error = &'static str;

    fn try_from(seconds: f64) -> Result<Self, Self::Error> {
        if seconds > 0.0 && seconds <= 365.0 * 86_400.0 {
            Ok(Self(Duration::from_secs_f64(seconds)))
        } else {
            Err("a time must be more than 0 seconds and at most a year")
        }
    }
}

impl From<Seconds> for f64 {
    fn from(seconds: Seconds) -> Self {
        seconds.0.as_secs_f64()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub max_steps: usize,
    pub max_calls_per_step: usize,
    pub max_reads_at_once: usize,
    pub max_tool_errors: usize,
    pub timeout_s: Seconds,
    pub tool_timeout_s: Seconds,
    pub cpu_s: Seconds,
    pub memory_mb: usize,
    pub max_table_elements: usize,
    pub max_handles: usize,
    pub max_transfer_bytes: usize,
    pub max_output_bytes: usize,
    pub max_decision_bytes: usize,
    pub max_result_bytes: usize,
    pub max_entry_bytes: usize,
    pub max_event_bytes: usize,
    pub max_events: usize,
    pub max_trace_bytes: usize,
    pub max_writes: usize,
    /// Absent: four for each step, so that raising `max_steps` is enough.
    pub max_model_calls: Option<usize>,
    pub max_tokens: usize,
    pub max_http_requests: usize,
    pub max_http_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_steps: 16,
            max_calls_per_step: 64,
            max_reads_at_once: 8,
            max_tool_errors: 3,
            timeout_s: Seconds::new(300),
            tool_timeout_s: Seconds::new(60),
            cpu_s: Seconds::new(5),
            memory_mb: 128,
            max_table_elements: 100_000,
            max_handles: 256,
            max_transfer_bytes: 16 * MIB,
            max_output_bytes: 64 << 10,
            max_decision_bytes: MIB,
            max_result_bytes: MIB,
            max_entry_bytes: 64 << 10,
            max_event_bytes: 64 << 10,
            max_events: 10_000,
            max_trace_bytes: 32 * MIB,
            max_writes: 1_000,
            max_model_calls: None,
            max_tokens: 1_000_000,
            max_http_requests: 100,
            max_http_bytes: 16 * MIB,
        }
    }
}

impl Limits {
    /// The limit's value, in the unit that [`check`](Self::check) takes: nanoseconds for times.
    fn allowance(&self, limit: Limit) -> u128 {
        let count = match limit {
            Limit::Timeout => return self.timeout_s.0.as_nanos(),
            Limit::ToolTimeout => return self.tool_timeout_s.0.as_nanos(),
            Limit::Cpu => return self.cpu_s.0.as_nanos(),
            Limit::Steps => self.max_steps,
            Limit::CallsPerStep => self.max_calls_per_step,
            Limit::ToolErrors => self.max_tool_errors,
            Limit::Memory => self.memory_mb,
            Limit::TableElements => self.max_table_elements,
            Limit::Handles => self.max_handles,
            Limit::TransferBytes => self.max_transfer_bytes,
            Limit::OutputBytes => self.max_output_bytes,
            Limit::DecisionBytes => self.max_decision_bytes,
            Limit::ResultBytes => self.max_result_bytes,
            Limit::EntryBytes => self.max_entry_bytes,
            Limit::EventBytes => self.max_event_bytes,
            Limit::Events => self.max_events,
            Limit::TraceBytes => self.max_trace_bytes,
            Limit::Writes => self.max_writes,
            Limit::ModelCalls => self.max_model_calls.unwrap_or(self.max_steps.saturating_mul(4)),
            Limit::Tokens => self.max_tokens,
            Limit::HttpRequests => self.max_http_requests,
            Limit::HttpBytes => self.max_http_bytes,
            // The store keeps to these.
            Limit::UserBudget | Limit::TenantBudget => usize::MAX,
        };
        count as u128
    }

    /// Fails if `wanted` is more than the limit allows.
    pub fn check(&self, limit: Limit, wanted: usize) -> Result<(), Breach> {
        if wanted as u128 > self.allowance(limit) { Err(self.breach(limit)) } else { Ok(()) }
    }

    pub fn breach(&self, limit: Limit) -> Breach {
        let allowance = self.allowance(limit);
        let value = match limit {
            Limit::Timeout | Limit::ToolTimeout | Limit::Cpu => {
                Duration::from_nanos_u128(allowance).as_secs_f64().to_string()
            }
            _ => allowance.to_string(),
        };
        Breach { limit, value }
    }

    /// These limits, with no more of the machine than `local` gives. For a bundle's limits, which a
    /// stranger may have chosen.
    pub fn within(self, local: &Self) -> Self {
        Self {
            timeout_s: self.timeout_s.min(local.timeout_s),
            cpu_s: self.cpu_s.min(local.cpu_s),
            memory_mb: self.memory_mb.min(local.memory_mb),
            max_table_elements: self.max_table_elements.min(local.max_table_elements),
            max_handles: self.max_handles.min(local.max_handles),
            max_transfer_bytes: self.max_transfer_bytes.min(local.max_transfer_bytes),
            max_output_bytes: self.max_output_bytes.min(local.max_output_bytes),
            max_decision_bytes: self.max_decision_bytes.min(local.max_decision_bytes),
            max_event_bytes: self.max_event_bytes.min(local.max_event_bytes),
            ..self
        }
    }
}

/// A limit that was reached.
#[derive(Debug, Clone, thiserror::Error)]
pub struct Breach {
    pub limit: Limit,
    /// What it allows.
    pub value: String,
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { limit, value } = self;
        match limit {
            Limit::UserBudget => write!(f, "reached its user's budget of {value}"),
            Limit::TenantBudget => write!(f, "reached its tenant's budget of {value}"),
            _ => write!(f, "reached the limit {limit} = {value}"),
        }?;
        let table = if limit.is_a_budget() { "budgets" } else { "limits" };
        write!(f, ". To allow more, raise it under [{table}]")
    }
}
