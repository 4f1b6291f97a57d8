//! A run: build the packet, ask the agent to decide, apply policy, run the tool, repeat.

mod bundle;
mod call;
mod capacity;
mod compare;
mod condition;
mod control;
mod decision;
mod drive;
mod gate;
mod history;
mod outage;
mod packet;
mod person;
mod policy;
mod stage;
mod start;
mod stop;
mod tools;
mod view;

pub use bundle::Bundle;
pub use call::ToolResult;
pub use capacity::{Capacity, Slot};
pub use compare::{Comparison, WrapperSpan};
pub use control::Control;
pub use decision::{Decision, call_id};
pub use drive::drive;
pub use gate::Ruling;
pub use history::{GivenTurns, History, PastCall, Turn};
pub use person::{Answer, Approval, Continuation};
pub use policy::{Policy, PolicyChanges};
pub use stage::{CANCEL_PATIENCE, Said, Stage, Stopped, end, is_run_id, listing, new_run_id};
pub use start::{AgentVersion, LoneCall, Start, Unrecorded, Versions};
pub use stop::{Stop, WaitKind};
pub use tools::Tools;
pub use view::{Recording, Run, Waiting};
