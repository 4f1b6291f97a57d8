use crate::{Call, Context, Decision, Observation, Status, Stop, StopReason, Value};

/// One value serves a whole run, so it may keep state between steps.
pub trait Agent: Default {
    fn decide(&mut self, context: Context) -> Decision;
}

/// Makes an [`Agent`] this component's export.
#[macro_export]
macro_rules! export_agent {
    ($agent:ty) => {
        const _: () = {
            struct Export;

            impl $crate::bindings::agent::exports::bulkhead::agent::agent::Guest for Export {
                fn decide(context: $crate::Context) -> $crate::Decision {
                    ::std::thread_local! {
                        static AGENT: ::std::cell::RefCell<$agent> = ::std::cell::RefCell::default();
                    }
                    AGENT.with_borrow_mut(|agent| $crate::Agent::decide(agent, context))
                }
            }

            $crate::bindings::agent::export_raw_agent!(Export with_types_in $crate::bindings::agent);
        };
    };
}

impl Decision {
    /// Calls one tool.
    pub fn call(tool: &str, arguments: &Value) -> Self {
        Self::Call(vec![Call { tool: tool.to_owned(), arguments: arguments.to_string() }])
    }

    pub fn stop(reason: StopReason, why: impl Into<String>) -> Self {
        Self::Stop(Stop { reason, why: why.into() })
    }
}

impl Observation {
    /// The content, or for a call that did not succeed, a decision to stop with its error.
    pub fn or_stop(self) -> Result<String, Decision> {
        match self.status {
            Status::Ok => Ok(self.content),
            Status::Refused => Err(Decision::stop(StopReason::Refused, self.content)),
            Status::Error => Err(Decision::stop(StopReason::ToolFailure, self.content)),
        }
    }
}
