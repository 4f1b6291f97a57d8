//! Figures over time, for the dashboard and the terminal alike.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::Host;
use crate::base::error::Result;
use crate::base::manifest::Price;
use crate::base::types::StopReason;
use crate::storage::store::{RunFilter, Sample};

const MAX_BUCKETS: i64 = 48;
const MINUTE: i64 = 60;
const HOUR: i64 = 60 * MINUTE;
const DAY: i64 = 24 * HOUR;
const WIDTHS: [i64; 9] =
    [MINUTE, 2 * MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY];

/// Of the runs that started in a span of time. Runs of eval cases don't count.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Stats {
    #[serde(flatten)]
    pub total: Figures,
    pub bucket_seconds: i64,
    pub buckets: Vec<Figures>,
}

#[derive(Debug, Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Figures {
    pub since: Timestamp,
    pub until: Timestamp,
    pub runs: u64,
    /// A run that is going on has none yet.
    pub stop_reasons: BTreeMap<StopReason, u64>,
    pub tool_errors: u64,
    pub policy_denials: u64,
    pub input_tokens: usize,
    pub output_tokens: usize,
    /// At the manifest's prices, if it has any.
    pub cost: Option<f64>,
    /// Of the runs that have stopped, without the time that they waited for a person.
    pub latency_ms: Option<Percentiles>,
}

#[derive(Debug, Clone, Copy, Serialize)]
#[non_exhaustive]
pub struct Percentiles {
    pub p50: f64,
    pub p95: f64,
    pub p99: f64,
}

impl Figures {
    fn of(samples: &[Sample], since: Timestamp, until: Timestamp, price: Option<Price>) -> Self {
        let (mut figures, mut durations) = (Self { since, until, ..Self::default() }, Vec::new());
        for sample in samples {
            // A tree is one run, though its children's tokens and errors count.
            figures.runs += u64::from(!sample.is_a_child);
            figures.tool_errors += u64::from(sample.tool_errors);
            figures.policy_denials += u64::from(sample.denials);
            figures.input_tokens += sample.usage.input_tokens;
            figures.output_tokens += sample.usage.output_tokens;
            if let Some(cost) = sample.usage.cost_at(price) {
                *figures.cost.get_or_insert(0.0) += cost;
            }
            if let Some(reason) = sample.stop_reason.filter(|_| !sample.is_a_child) {
                *figures.stop_reasons.entry(reason).or_default() += 1;
                durations.push(sample.duration_ms);
            }
        }
        let count = durations.len();
        let mut nearest_rank = |percent: usize| {
            *durations.select_nth_unstable_by((count * percent).div_ceil(100) - 1, f64::total_cmp).1
        };
        Self {
            cost: figures.cost.or(price.map(|_| 0.0)),
            latency_ms: (count > 0).then(|| Percentiles {
                p50: nearest_rank(50),
                p95: nearest_rank(95),
                p99: nearest_rank(99),
            }),
            ..figures
        }
    }
}

impl Host {
    /// Figures of the runs that have started since then.
    pub async fn stats(&self, since: Timestamp) -> Result<Stats> {
        self.stats_of(since, None, None).await
    }

    /// As [`stats`](Self::stats), for one tenant's runs, one user's, or both.
    pub async fn stats_of(
        &self,
        since: Timestamp,
        tenant: Option<String>,
        user: Option<String>,
    ) -> Result<Stats> {
        let since = since.clamp(Timestamp::UNIX_EPOCH, Timestamp::now());
        let filter = RunFilter {
            since: Some(since),
            tenant,
            user,
            of_eval: Some(false),
            ..RunFilter::default()
        };
        let mut samples = self.store_or_empty().await?.samples(filter).await?;
        samples.sort_unstable_by_key(|sample| sample.started_at);
        let (now, price) = (Timestamp::now(), self.manifest().price());

        // On round times, so that a bucket keeps its bounds from one look to the next.
        let least = (now.as_second() - since.as_second()) / (MAX_BUCKETS - 1) + 1;
        let width =
            WIDTHS.into_iter().find(|width| *width >= least).unwrap_or((least / DAY + 1) * DAY);
        let bound = |number: i64| Timestamp::UNIX_EPOCH + SignedDuration::from_secs(number * width);
        let place = |time| samples.partition_point(|sample| sample.started_at < time);
        let bucket = |number| {
            let (from, to) = (bound(number).max(since), bound(number + 1));
            Figures::of(&samples[place(from)..place(to)], from, to, price)
        };
        Ok(Stats {
            total: Figures::of(&samples, since, now, price),
            bucket_seconds: width,
            buckets: (since.as_second() / width..=now.as_second() / width).map(bucket).collect(),
        })
    }
}
