//! A run that ended only because its model was down, and so can be taken up again.
//!
//! The journal only grows. So to resume such a run adds a `resumed` record with `retryFrom`, and every
//! later pass through the run leaves out the records from that number up to it.

use std::time::Duration;

use serde_json::Value;

use super::Recording;
use crate::manifest::Limit;
use crate::trace;
use crate::vocabulary::{EventType, Source, StopReason};

pub struct Outage {
    /// The number of the record of the first model call that failed.
    pub from: u32,
    /// How long the failed calls took. That is not held against the run's time.
    pub took: Duration,
}

impl Recording {
    /// None unless the model's server failed for a reason that may pass, and the agent then did nothing
    /// but stop. It goes by the records alone, so it holds for those of format 1 too.
    pub fn outage(&self) -> Option<Outage> {
        let reason = self.stop_reason?;
        if !matches!(reason, StopReason::AgentFailure | StopReason::BudgetExhausted) {
            return None;
        }
        let stop: Value = trace::parse(self.last_stop()?).ok()?;
        if reason == StopReason::BudgetExhausted && stop["limit"] != Limit::Timeout.as_str() {
            return None;
        }
        let mut outage = None;
        for line in self.lines.iter().rev().take_while(|line| line.call == 0) {
            let data: Value = trace::parse(line).ok()?;
            match line.kind {
                // A script makes no attempts, and would only run out again.
                EventType::ModelCall
                    if data["error"]["kind"] == "unavailable" && data["attempts"] != 0 =>
                {
                    let later = outage.map_or(Duration::ZERO, |it: Outage| it.took);
                    outage = Some(Outage {
                        from: line.seq,
                        took: later + line.duration.unwrap_or_default(),
                    });
                }
                EventType::Decision if data["kind"] == "stop" => {}
                EventType::Resumed if data["retryFrom"].is_null() => {}
                EventType::Stop | EventType::OutputCaptured | EventType::MemoryRead => {}
                kind if kind.source() == Source::Guest => {}
                _ => break,
            }
        }
        outage
    }
}
