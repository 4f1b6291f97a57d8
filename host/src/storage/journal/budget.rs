//! A run's limits, and what it has used of them. That is counted from records, so it adds up across continuations.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Halt;
use super::stopwatch::Stopwatch;
use crate::base::manifest::{Breach, Limit, Limits};
use crate::base::types::Source;
use crate::storage::record::{Record, Usage};
use crate::storage::store::Spent;

pub struct Budget {
    pub limits: Limits,
    used: Mutex<RunUsage>,
    stopwatch: Mutex<Stopwatch>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct RunUsage {
    /// Records that guests caused by calling an import.
    events: usize,
    bytes: usize,
    pub writes: usize,
    pub model_calls: usize,
    pub tokens: Usage,
}

impl Budget {
    /// `before` is the time of the run's earlier stretches.
    pub fn new(limits: Limits, before: Spent) -> Self {
        Self { limits, used: Mutex::default(), stopwatch: Stopwatch::catching_up(before).into() }
    }

    pub fn check(&self, limit: Limit, amount: usize) -> Result<(), Breach> {
        self.limits.check(limit, amount)
    }

    pub fn used(&self) -> RunUsage {
        *self.used.lock()
    }

    /// `bytes` is the size of its data as text.
    pub(super) fn count(&self, record: &Record, bytes: usize) {
        let used = &mut *self.used.lock();
        match record {
            Record::MemoryWrite(_) => used.writes += 1,
            Record::ModelCall(call) => {
                used.model_calls += 1;
                used.tokens.add(call.completion.usage);
            }
            Record::ChildStopped(child) => used.tokens.add(child.usage),
            Record::CapabilityCall(_) | Record::MemoryRead(_) | Record::HttpRequest(_) => {}
            other if other.kind().source() == Source::Guest => {}
            _ => return used.bytes += bytes,
        }
        (used.events, used.bytes) = (used.events + 1, used.bytes + bytes);
    }

    /// Whether the trace has room for more.
    pub fn check_room(&self) -> Result<(), Breach> {
        self.check(Limit::TraceBytes, self.used().bytes)
    }

    /// Whether a guest may call one more import.
    pub fn admit_event(&self) -> Result<(), Breach> {
        self.check(Limit::Events, self.used().events + 1).and_then(|()| self.check_room())
    }

    pub(super) fn go_live(&self) {
        self.stopwatch.lock().go_live();
    }

    pub(super) fn spent(&self) -> Spent {
        self.stopwatch.lock().spent()
    }

    /// Adds the agent's CPU time, and returns the [deadline](Self::deadline).
    pub fn charge(&self, cpu: Duration) -> Result<Instant, Breach> {
        self.stopwatch.lock().charge(cpu, &self.limits)
    }

    /// When the run's time will be up.
    pub fn deadline(&self) -> Instant {
        self.stopwatch.lock().deadline(&self.limits)
    }

    /// For what the host waits on while no guest is running.
    pub async fn before_deadline<T>(
        &self,
        work: impl Future<Output = Result<T, Halt>>,
    ) -> Result<T, Halt> {
        let in_time = tokio::time::timeout_at(self.deadline().into(), work).await;
        in_time.map_err(|_| self.limits.breach(Limit::Timeout))?
    }
}
