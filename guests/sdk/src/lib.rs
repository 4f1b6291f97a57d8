//! Write Bulkhead agents and tools in Rust.
//!
//! Implement [`Agent`] and name it in [`export_agent!`], or list [`Tool`]s in [`export_tools!`].
//! The built component imports only the interfaces that its code calls, and those are the grants
//! that it needs.

mod agent;
#[doc(hidden)]
pub mod bindings;
pub mod events;
mod tool;

pub use agent::Agent;
pub use bindings::agent::exports::bulkhead::agent::agent::{
    Call, Context, Decision, Observation, PastCall, Status, Stop, StopReason, Turn,
};
pub use bindings::imports::bulkhead::agent::types::{
    Attachment, Entry, Scope, SideEffect, Tier, ToolSpec, WriteError,
};
pub use bindings::imports::bulkhead::agent::{
    model, read_episodic, read_memory, read_semantic, read_working, write_episodic, write_memory,
    write_semantic, write_working,
};
pub use serde_json::{Value, json};
pub use tool::Tool;

#[doc(hidden)]
pub mod macro_support {
    pub use crate::tool::{call, spec};
}
