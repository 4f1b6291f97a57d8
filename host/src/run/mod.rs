//! Runs: build the packet, ask the agent to decide, rule on its calls, make them, repeat.

mod bundle;
mod call;
mod capacity;
mod compare;
mod condition;
mod continuation;
mod control;
mod decision;
mod drive;
mod environment;
mod gate;
mod history;
mod outage;
mod packet;
mod policy;
mod stop;
mod tools;
mod view;

pub use bundle::Bundle;
pub use capacity::Capacity;
pub use compare::{Comparison, WrapperSpan};
pub use continuation::Continuation;
pub use control::Control;
pub use drive::Driver;
pub use environment::{CANCEL_PATIENCE, Environment, Stopped, end, listing, new_run_id};
pub use policy::{Policy, PolicyChanges};
pub use tools::Tools;
pub use view::{Recording, Run, Waiting};
