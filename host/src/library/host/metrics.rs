//! Figures for Prometheus: this process's own, and what waits in the whole store.

use jiff::Timestamp;
use prometheus::core::Collector;
use prometheus::{Counter, Gauge, TextEncoder};

use super::Host;
use crate::base::error::{Error, Result};

/// A scrape does not wait longer for a store that is away. That is when its figures are needed most.
const STORE_PATIENCE: std::time::Duration = std::time::Duration::from_secs(3);

impl Host {
    /// In Prometheus's text format.
    pub async fn metrics(&self) -> Result<String> {
        let queues =
            tokio::time::timeout(STORE_PATIENCE, async { self.store().await?.queues().await });
        let queues = queues.await.ok().and_then(Result::ok);
        let mut gauges = vec![(
            "bulkhead_store_up",
            "Whether the store could be read.",
            f64::from(queues.is_some()),
        )];
        if let Some(queues) = queues {
            let age = queues
                .waiting_since
                .map_or(0.0, |at| Timestamp::now().duration_since(at).as_secs_f64().max(0.0));
            gauges.extend([
                (
                    "bulkhead_waiting_calls",
                    "Calls that wait for a person, in the whole store.",
                    queues.waiting_calls.into(),
                ),
                (
                    "bulkhead_oldest_waiting_call_age_seconds",
                    "How long ago the run that has waited longest stopped.",
                    age,
                ),
                (
                    "bulkhead_webhook_backlog",
                    "Notices that are yet to be delivered, in the whole store.",
                    queues.notices.into(),
                ),
            ]);
        }
        let render = || {
            let (meter, cost) = (
                &self.0.control.meter,
                Counter::new("bulkhead_cost_total", "The tokens at the manifest's prices.")?,
            );
            cost.inc_by(meter.cost(self.manifest().price()));
            let mut families = [meter.families(), cost.collect()].concat();
            for (name, help, value) in gauges {
                families.extend(Gauge::new(name, help).inspect(|it| it.set(value))?.collect());
            }
            TextEncoder::new().encode_to_string(&families)
        };
        render().map_err(|cause| Error::host("write the metrics", cause))
    }
}
