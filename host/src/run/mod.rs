//! A run: build the packet, ask the agent to decide, apply policy, run the tool, repeat.

mod bundle;
mod call;
mod decision;
mod drive;
mod gate;
mod packet;
mod person;
mod policy;
mod stage;
mod start;
mod stop;
mod view;

pub use bundle::Bundle;
pub use call::ToolResult;
pub use decision::{Decision, call_id};
pub use drive::{Tools, drive};
pub use gate::Ruling;
pub use person::{Answer, Approval, Continuation};
pub use policy::{Policy, PolicyChanges};
pub use stage::{Interrupt, Stage, listing, new_run_id};
pub use start::{AgentVersion, Start, Versions};
pub use stop::{Stop, WaitKind};
pub use view::{Recording, Run, Waiting};
