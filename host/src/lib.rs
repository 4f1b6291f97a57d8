//! Runs AI agents and their tools as WebAssembly components that hold only the imports they were
//! granted, and keeps a trace of each run that can be continued and replayed.
//!
//! ```no_run
//! use bulkhead::{AgentOptions, Host, Manifest, RunOptions};
//!
//! # async fn example() -> bulkhead::Result<()> {
//! let host = Host::builder(Manifest::load("bulkhead.toml")?).build()?;
//! let agent = host.agent(AgentOptions::default()).await?;
//! let run = host.run(&agent, RunOptions::default().goal("What is the refund policy?")).await?;
//! println!("{:?}: {:?}", run.stop_reason, run.answer);
//! # Ok(())
//! # }
//! ```

mod capability;
#[doc(hidden)]
pub mod cli;
mod error;
mod eval;
mod event;
mod files;
mod host;
mod init;
mod json;
mod manifest;
mod mcp;
mod memory;
mod model;
mod names;
mod net;
mod present;
mod progress;
mod run;
mod sandbox;
mod secret;
mod store;
mod telemetry;
mod terms;
mod time;
mod tool;
mod trace;
mod vocabulary;
mod web;

/// For linking a [`Capability`] of your own.
pub use wasmtime;

pub use capability::{CallInfo, Capability, GuestState, JournalledInterface};
pub use error::{Error, Result};
pub use eval::{CaseResult, Change, EvalOptions, EvalReport, EvalStatus, Failure, Severity};
pub use event::Event;
pub use host::{
    Agent, AgentOptions, DEFAULT_TENANT, Exported, Host, HostBuilder, Replay, RunOptions, RunRef,
};
pub use manifest::{Binding, Limit, Manifest};
pub use memory::{Memory, MemoryFilter};
pub use progress::Progress;
pub use run::{Comparison, Continuation, Run, WaitKind, Waiting, WrapperSpan};
pub use sandbox::{Import, Inspection, Role};
pub use store::{
    Entry, EntryOrigin, EntryState, Forget, Forgotten, Imported, Pruned, Receipt, RunFilter,
    RunSummary,
};
pub use tool::NativeTool;
pub use trace::{Divergence, Happening, Usage};
pub use vocabulary::{EventType, Scope, SideEffect, Source, StopReason, Tier};
