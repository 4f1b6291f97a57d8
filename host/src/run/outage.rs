//! A run that ended only because its model was down, and so can be taken up again.
//!
//! The journal only grows. So to resume such a run adds a `resumed` record with `retryFrom`, and every
//! later pass through the run leaves out the records from that number up to it.

use std::time::Duration;

use super::view::Recording;
use crate::base::manifest::Limit;
use crate::base::types::{EventType, Source, StopReason};
use crate::storage::record::{
    ChildStopped, Completion, Decision, ModelCall, ModelError, ModelOutcome, Record, Resumed, Stop,
};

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
        let stop: Stop = self.last_stop()?.read().ok()?;
        if reason == StopReason::BudgetExhausted && stop.limit != Some(Limit::Timeout) {
            return None;
        }
        // The child goes back by itself, so nothing of this run is left out.
        if let [.., before, last] = &self.lines[..]
            && before.kind == EventType::ChildStopped
        {
            let took = Duration::from_millis(before.read::<ChildStopped>().ok()?.outage_ms?);
            return Some(Outage { from: last.seq, took });
        }
        let mut outage = None;
        for line in self.lines.iter().rev().take_while(|line| line.call == 0) {
            match line.record() {
                // A script makes no attempts, and would only run out again.
                Ok(Record::ModelCall(ModelCall {
                    completion:
                        Completion {
                            outcome: ModelOutcome::Error(ModelError::Unavailable(_)),
                            attempts: 1..,
                            ..
                        },
                    ..
                })) => {
                    let later = outage.map_or(Duration::ZERO, |it: Outage| it.took);
                    outage = Some(Outage {
                        from: line.seq,
                        took: later + line.duration.unwrap_or_default(),
                    });
                }
                Ok(
                    Record::Decision(Decision::Stop { .. })
                    | Record::Resumed(Resumed { retry_from: None, .. })
                    | Record::Stop(_)
                    | Record::OutputCaptured(_)
                    | Record::MemoryRead(_),
                ) => {}
                _ if line.kind.source() == Source::Guest => {}
                _ => break,
            }
        }
        outage
    }
}
