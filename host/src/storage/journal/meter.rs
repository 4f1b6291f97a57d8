//! What one process has done since it started, as Prometheus reads it. No label holds a user or free text.

use crate::base::manifest::Price;
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts};

use crate::base::types::{StopReason, ToolStatus};
use crate::storage::record::{ModelOutcome, Record, Usage};

const SECONDS: [f64; 12] = [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0];

pub struct Meter {
    runs: IntCounterVec,
    under_way: IntGauge,
    pub takeovers: IntCounter,
    tool_seconds: HistogramVec,
    tool_errors: IntCounterVec,
    model_seconds: HistogramVec,
    model_errors: IntCounter,
    tokens: IntCounterVec,
    /// The cost that calls have recorded, and the tokens of those that have none.
    spent: parking_lot::Mutex<(f64, Usage)>,
}

/// Counts a run as under way until it is dropped.
pub struct UnderWay<'a>(&'a IntGauge);

impl Default for Meter {
    fn default() -> Self {
        Self::new().expect("the names are fixed, and valid")
    }
}

impl Meter {
    fn new() -> prometheus::Result<Self> {
        let counter = |name, help, label| IntCounterVec::new(Opts::new(name, help), &[label]);
        let seconds = |name, help, labels| {
            HistogramVec::new(HistogramOpts::new(name, help).buckets(SECONDS.into()), labels)
        };
        Ok(Self {
            runs: counter(
                "bulkhead_runs_total",
                "Stops of runs. A run that waits and goes on has several.",
                "stop_reason",
            )?,
            under_way: IntGauge::new(
                "bulkhead_runs_under_way",
                "Runs that this process is driving.",
            )?,
            takeovers: IntCounter::new(
                "bulkhead_takeovers_total",
                "Runs taken over from a process that had lost them.",
            )?,
            tool_seconds: seconds(
                "bulkhead_tool_duration_seconds",
                "How long tool calls took.",
                &["tool"],
            )?,
            tool_errors: counter(
                "bulkhead_tool_errors_total",
                "Tool calls that failed or were left in doubt.",
                "tool",
            )?,
            model_seconds: seconds(
                "bulkhead_model_duration_seconds",
                "How long model calls took, with their retries.",
                &[],
            )?,
            model_errors: IntCounter::new(
                "bulkhead_model_errors_total",
                "Model calls that failed after their retries.",
            )?,
            tokens: counter("bulkhead_tokens_total", "Tokens of model calls.", "direction")?,
            spent: parking_lot::Mutex::default(),
        })
    }

    pub fn under_way(&self) -> UnderWay<'_> {
        self.under_way.inc();
        UnderWay(&self.under_way)
    }

    pub fn stopped(&self, reason: StopReason) {
        self.runs.with_label_values(&[reason.as_str()]).inc();
    }

    /// For a new record. Only a call that ran took time, so a name that an agent made up is never a label.
    pub(super) fn count(&self, record: &Record, took: Option<Duration>) {
        match (record, took) {
            (Record::ToolResult(result), Some(took)) => {
                self.tool_seconds.with_label_values(&[&result.tool]).observe(took.as_secs_f64());
                self.tool_errors
                    .with_label_values(&[&result.tool])
                    .inc_by((result.status == ToolStatus::Error).into());
            }
            (Record::ToolInDoubt(doubt), _) => {
                self.tool_errors.with_label_values(&[&doubt.tool]).inc();
            }
            (Record::ModelCall(call), Some(took)) => {
                let usage = call.completion.usage;
                self.model_seconds.with_label_values::<&str>(&[]).observe(took.as_secs_f64());
                self.model_errors
                    .inc_by(matches!(call.completion.outcome, ModelOutcome::Error(_)).into());
                self.tokens.with_label_values(&["input"]).inc_by(usage.input_tokens as u64);
                self.tokens.with_label_values(&["output"]).inc_by(usage.output_tokens as u64);
                match usage.cost {
                    Some(cost) => self.spent.lock().0 += f64::from(cost),
                    None => self.spent.lock().1.add(usage),
                }
            }
            _ => {}
        }
    }

    pub fn cost(&self, price: Option<Price>) -> f64 {
        let (recorded, unpriced) = *self.spent.lock();
        recorded + unpriced.cost_at(price).unwrap_or(0.0)
    }

    /// A series that is missing until its first event has no rate at that event, so each known one starts at zero.
    pub fn families(&self) -> Vec<MetricFamily> {
        for reason in StopReason::ALL {
            self.runs.with_label_values(&[reason.as_str()]);
        }
        self.model_seconds.with_label_values::<&str>(&[]);
        let Self {
            runs,
            under_way,
            takeovers,
            tool_seconds,
            tool_errors,
            model_seconds,
            model_errors,
            tokens,
            spent: _,
        } = self;
        let all: [&dyn Collector; 8] = [
            runs,
            under_way,
            takeovers,
            tool_seconds,
            tool_errors,
            model_seconds,
            model_errors,
            tokens,
        ];
        all.iter().flat_map(|it| it.collect()).filter(|it| !it.get_metric().is_empty()).collect()
    }
}

impl Drop for UnderWay<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}
