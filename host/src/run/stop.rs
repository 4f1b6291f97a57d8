//! The stop that each kind of trouble comes to.

use crate::base::error::Error;
use crate::base::manifest::Breach;
use crate::base::types::StopReason;
use crate::services::sandbox::Fault;
use crate::storage::journal::Halt;
use crate::storage::record::Stop;

impl From<Breach> for Stop {
    fn from(breach: Breach) -> Self {
        Self {
            limit: Some(breach.limit),
            ..Self::new(StopReason::BudgetExhausted, format!("the run {breach}"))
        }
    }
}

/// The host could not go on. That is no fault of the run, so it stays open to `resume`.
impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::new(StopReason::Interrupted, error.to_string())
    }
}

impl From<Halt> for Stop {
    fn from(halt: Halt) -> Self {
        let why = halt.to_string();
        match halt {
            Halt::Limit(breach) => breach.into(),
            Halt::Host(error) => error.into(),
            Halt::Diverged(divergence) => {
                Self { divergence: Some(divergence), ..Self::new(StopReason::Interrupted, why) }
            }
        }
    }
}

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Halt(halt) => halt.into(),
            Fault::NoRoom(_) => Self::new(StopReason::Interrupted, fault.to_string()),
            Fault::Trap(cause) => {
                Self::new(StopReason::AgentFailure, format!("the agent trapped: {cause}"))
            }
        }
    }
}
