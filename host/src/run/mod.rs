//! A run: build the packet, ask the agent to decide, apply policy, run the tool, repeat.

mod bundle;
mod call;
mod decision;
mod drive;
mod gate;
mod packet;
mod person;
mod policy;
mod start;
mod stop;
mod view;

pub use bundle::Bundle;
pub use drive::{Tools, drive};
pub use person::Continuation;
pub use policy::Policy;
pub use start::{AgentVersion, Start, Versions};
pub use stop::{Stop, WaitKind};
pub use view::{Recording, Run, Waiting};
