//! The time that a run has used, without the time that it waited for a person or caught up.

use std::time::{Duration, Instant};

use crate::base::manifest::{Breach, Limit, Limits};
use crate::storage::store::Spent;

/// Catching up is bounded too, with room for a slower or busier machine than the first.
const CATCH_UP_ALLOWANCE: u32 = 4;

pub struct Stopwatch {
    before: Spent,
    catching_up: bool,
    since: Instant,
    cpu: Duration,
}

impl Stopwatch {
    pub fn catching_up(before: Spent) -> Self {
        Self { before, catching_up: true, since: Instant::now(), cpu: Duration::ZERO }
    }

    pub fn go_live(&mut self) {
        if self.catching_up {
            *self = Self { catching_up: false, ..Self::catching_up(self.before) };
        }
    }

    pub fn spent(&self) -> Spent {
        if self.catching_up {
            return self.before;
        }
        Spent { active: self.before.active + self.since.elapsed(), cpu: self.before.cpu + self.cpu }
    }

    fn left(&self, limit: Duration, used: Duration) -> Duration {
        if self.catching_up { limit * CATCH_UP_ALLOWANCE } else { limit.saturating_sub(used) }
    }

    pub fn deadline(&self, limits: &Limits) -> Instant {
        self.since + self.left(limits.timeout_s.0, self.before.active)
    }

    /// Adds the agent's CPU time, and returns the moment when the run's time will be up.
    pub fn charge(&mut self, cpu: Duration, limits: &Limits) -> Result<Instant, Breach> {
        self.cpu += cpu;
        let deadline = self.deadline(limits);
        if self.cpu > self.left(limits.cpu_s.0, self.before.cpu) {
            Err(limits.breach(Limit::Cpu))
        } else if Instant::now() >= deadline {
            Err(limits.breach(Limit::Timeout))
        } else {
            Ok(deadline)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn earlier_stretches_count_and_catching_up_does_not() {
        let limits = Limits::default();
        let second = Duration::from_secs(1);
        let mut watch = Stopwatch::catching_up(Spent {
            active: second,
            cpu: limits.cpu_s.0.saturating_sub(second),
        });
        watch.charge(limits.cpu_s.0, &limits).unwrap();
        watch.go_live();
        watch.charge(second, &limits).unwrap();
        assert_eq!(watch.spent().cpu, limits.cpu_s.0);
        assert_eq!(watch.charge(second, &limits).unwrap_err().limit, Limit::Cpu);

        let mut watch =
            Stopwatch::catching_up(Spent { active: limits.timeout_s.0, cpu: Duration::ZERO });
        watch.charge(Duration::ZERO, &limits).unwrap();
        watch.go_live();
        assert_eq!(watch.charge(Duration::ZERO, &limits).unwrap_err().limit, Limit::Timeout);
    }
}
