//! The adapter for guests of `bulkhead:agent@0.1.0`. Past it, the host knows only the current types.

use wasmtime::component::{HasSelf, InstancePre, Linker};

use super::GuestState;
use super::bindings::agent as new;
use super::bindings::imports::{self, model as new_model, types::ToolSpec};

#[allow(clippy::pedantic)]
mod of_agent {
    wasmtime::component::bindgen!({
        path: "src/services/capability/released.wit",
        world: "is-agent",
        imports: { default: async | trappable },
        exports: { default: async },
        with: { "bulkhead:agent/types": super::imports::types },
    });
}

#[allow(clippy::pedantic)]
mod of_tool {
    wasmtime::component::bindgen!({
        path: "src/services/capability/released.wit",
        world: "is-tool",
        exports: { default: async },
        with: { "bulkhead:agent/types": super::imports::types },
    });
}

use of_agent::bulkhead::agent::model as old_model;
use of_agent::exports::bulkhead::agent::agent as old;
pub use of_agent::{IsAgent, IsAgentPre};
pub use of_tool::IsToolPre;

pub const VERSION: &str = "0.1.0";

/// Whether it exports this version of an interface.
pub fn is_exported_by(linked: &InstancePre<GuestState>, interface: &str) -> bool {
    linked
        .component()
        .get_export_index(None, format!("bulkhead:agent/{interface}@{VERSION}"))
        .is_some()
}

pub fn link_model(linker: &mut Linker<GuestState>) -> wasmtime::Result<()> {
    old_model::add_to_linker::<_, HasSelf<_>>(linker, |state| state)
}

macro_rules! same_cases {
    ($value:expr, $from:ty => $to:ty: $($case:ident),+) => {
        match $value { $(<$from>::$case => <$to>::$case,)+ }
    };
}

macro_rules! assistant {
    ($message:expr, $to:ident) => {
        $to::AssistantMessage {
            content: $message.content,
            calls: Vec::from_iter($message.calls.into_iter().map(|it| $to::ModelCall {
                id: it.id,
                name: it.name,
                arguments: it.arguments,
                extra: it.extra,
            })),
            extra: $message.extra,
        }
    };
}

impl old_model::Host for GuestState {
    async fn complete(
        &mut self,
        messages: Vec<old_model::Message>,
        tools: Vec<ToolSpec>,
    ) -> wasmtime::Result<Result<old_model::Reply, old_model::ModelError>> {
        let messages = messages.into_iter().map(|message| match message {
            old_model::Message::System(text) => new_model::Message::System(text),
            old_model::Message::User(text) => new_model::Message::User(text),
            old_model::Message::Assistant(it) => {
                new_model::Message::Assistant(assistant!(it, new_model))
            }
            old_model::Message::Tool(it) => new_model::Message::Tool(new_model::ToolMessage {
                call_id: it.call_id,
                content: it.content,
            }),
        });
        Ok(match new_model::Host::complete(self, messages.collect(), tools).await? {
            Ok(reply) => Ok(old_model::Reply {
                message: assistant!(reply.message, old_model),
                finish: same_cases!(reply.finish, new_model::Finish => old_model::Finish: Complete, Length, Filtered),
            }),
            Err(new_model::ModelError::Unavailable(why)) => {
                Err(old_model::ModelError::Unavailable(why))
            }
            Err(new_model::ModelError::Rejected(why)) => Err(old_model::ModelError::Rejected(why)),
            Err(new_model::ModelError::Malformed(why)) => {
                Err(old_model::ModelError::Malformed(why))
            }
        })
    }
}

/// It has no field for an output schema, so that goes in its instructions.
impl From<new::Context> for old::Context {
    fn from(context: new::Context) -> Self {
        let status = |it| same_cases!(it, new::Status => old::Status: Ok, Refused, Error);
        let observation = |it: new::Observation| old::Observation {
            tool: it.tool,
            status: status(it.status),
            content: it.content,
        };
        let call = |it: new::PastCall| old::PastCall {
            tool: it.tool,
            arguments: it.arguments,
            status: it.status.map(status),
            content: it.content,
        };
        let turn = |it: new::Turn| old::Turn {
            goal: it.goal,
            calls: it.calls.into_iter().map(call).collect(),
            answer: it.answer,
            stop_reason: it.stop_reason,
        };
        let of_output = context
            .output_schema
            .map(|it| format!("\n\nAnswer with only JSON that fits this schema: {it}"));
        Self {
            run_id: context.run_id,
            step: context.step,
            goal: context.goal,
            instructions: context.instructions + &of_output.unwrap_or_default(),
            state_summary: context.state_summary,
            observations: context.observations.into_iter().map(observation).collect(),
            tools: context.tools,
            memory: context.memory,
            history: context.history.into_iter().map(turn).collect(),
            budget_tokens: context.budget_tokens,
        }
    }
}

impl From<old::Decision> for new::Decision {
    fn from(decision: old::Decision) -> Self {
        match decision {
            old::Decision::Answer(text) => Self::Answer(text),
            old::Decision::Ask(text) => Self::Ask(text),
            old::Decision::Call(calls) => Self::Call(
                calls
                    .into_iter()
                    .map(|it| new::Call { tool: it.tool, arguments: it.arguments })
                    .collect(),
            ),
            old::Decision::Stop(old::Stop { reason, why }) => {
                let reason = same_cases!(reason, old::StopReason => new::StopReason:
                    Refused, InvalidDecision, ToolFailure, BudgetExhausted, AgentFailure);
                Self::Stop(new::Stop { reason, why })
            }
        }
    }
}

/// A guest's exports, in the version that it was built against.
pub enum Versioned<New, Old> {
    Current(New),
    Released(Old),
}
