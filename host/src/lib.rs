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

mod base;
#[cfg(feature = "cli")]
mod frontend;
mod library;
mod run;
mod services;
mod storage;

/// For linking a [`Capability`] of your own.
pub use wasmtime;

pub use base::attachment::{Attachment, AttachmentRef};
pub use base::error::{Error, Result};
pub use base::language::Language;
pub use base::manifest::{Binding, ContextName, Limit, Manifest, ManifestBuilder, ModelApi, Per};
pub use base::run_error::RunError;
pub use base::types::{
    EventType, Scope, SideEffect, Source, StopReason, Tier, ToolSpec, ToolStatus, Verdict, WaitKind,
};
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use frontend::cli;
pub use library::eval::{
    CaseResult, Change, EvalOptions, EvalReport, EvalStatus, Failure, Incident, Injection,
    InjectionOutcome, Judgement, Severity,
};
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use library::fuzzing;
pub use library::host::{
    Agent, AgentOptions, Audit, Conversation, DEFAULT_TENANT, Exported, Fate, Figures, Gateway,
    Hold, HoldState, Host, HostBuilder, Locked, NewToken, News, Party, Percentiles, Replay,
    Resumer, Rotated, Rules, RunOptions, RunRef, SandboxLimits, Situation, Stats, Tail,
    ThreadSummary, ToolRule, ToolSession, Turn, WaitingRun, WebhookSender, Write,
};
pub use library::init::create as create_project;
pub use run::{
    CallOutcome, CallStatus, Comparison, Continuation, Run, TokenScope, Waiting, WrapperSpan,
};
pub use services::capability::{CallInfo, Capability, GuestState, JournalledInterface};
pub use services::memory::{Memory, MemoryFilter};
pub use services::sandbox::{Import, Inspection, Role};
pub use services::tool::{MCP_IDEMPOTENCY_KEY, NativeTool};
pub use storage::journal::{Event, Follower, Progress, Said};
pub use storage::record::{self, Citation, Divergence, Happening, Plan, Record, Usage};
pub use storage::store::{
    Copied, Entry, EntryOrigin, EntryState, EvalOutcome, EvalSummary, Forget, Forgotten, Imported,
    Provenance, Pruned, Quarantine, Receipt, Rollback, RunFilter, RunSummary, Synced,
};

/// Reading what people type, with the same hints as the library's own errors.
pub mod input {
    pub use crate::base::json::Object;
    pub use crate::base::names::{explain_json, suggest};
    pub use crate::base::time::parse_moment;
    pub use crate::storage::store::without_password;
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/guides/embedding.md")]
struct EmbeddingGuide;
