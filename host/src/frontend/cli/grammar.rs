//! The command line's grammar.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use super::args::{ApproveArgs, ChatArgs, Common, Decide, ForgetArgs, RunArgs, WaitArgs};
use super::eval::EvalArgs;
use super::listing::{RunsArgs, StatsArgs};
use super::log::LogFormat;
use super::memory::MemoryCommand;
use super::project::InitArgs;
use super::store::StoreCommand;
use crate::DEFAULT_TENANT;

const AFTER_HELP: &str = "\
Examples:
  bulkhead init demo && cd demo && bulkhead      Make a project, and run it
  bulkhead --goal \"What is the refund policy?\"   Run the manifest's agent
  bulkhead guests/readonly.wasm                  Run another, which may only read memory
  bulkhead inspect guests/readwrite.wasm         See what it needs, and what it can't do
  bulkhead trace last                            Look at a run again
  bulkhead ui                                    See runs and approvals in a browser

Exit codes: 0 success; 1 the run stopped for another reason, an eval failed, or a replay diverged;
2 bad usage or input; 3 the guest imports something it was not granted; 4 the run waits for a person.";

/// Runs AI agents and their tools as WebAssembly components that hold only the imports they were granted.
#[derive(Parser)]
#[command(name = "bulkhead", bin_name = "bulkhead", version, after_help = AFTER_HELP)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub run: RunArgs,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run an agent. This is what happens with no command
    Run(RunArgs),
    /// Hold a conversation, one line for each turn
    #[command(after_help = "Example:
  bulkhead chat --user ana --thread order-17")]
    Chat(ChatArgs),
    /// Make a new project
    #[command(after_help = "Examples:
  bulkhead init demo
  bulkhead init --lang python --tool weather")]
    Init(InitArgs),
    /// Audit the project: who can write memory, reach an origin or use a key, and each tool's rules
    Inspect {
        /// Show what this component imports, the grants that it needs, and what it can't do
        #[arg(value_name = "GUEST.wasm")]
        guest: Option<PathBuf>,
    },
    /// Pin each component, and each MCP or OpenAPI tool, in bulkhead.lock
    #[allow(clippy::doc_markdown, reason = "it is for a terminal")]
    Lock {
        /// Write nothing, and exit with 1 if the lock would change
        #[arg(long)]
        check: bool,
    },
    /// Download the packages of sandboxed MCP servers, and the components of registries
    Fetch,
    /// List runs, the newest first
    #[command(after_help = "Examples:
  bulkhead runs --waiting
  bulkhead runs --user ana --tool refund --since \"2 days\"")]
    Runs {
        #[command(subcommand)]
        command: Option<RunsCommand>,
        #[command(flatten)]
        filter: Box<RunsArgs>,
    },
    /// Show stop reasons, errors, tokens, cost and latency over time
    Stats(StatsArgs),
    /// Show a run as a wrapper would record it, and as the trace has it
    Compare {
        /// A run's id, the start of one, `last`, or a bundle's file
        run: String,
    },
    /// Show a run
    Trace {
        /// A run's id, the start of one, `last`, or a bundle's file
        run: String,
        /// Show the originals in place of the masks
        #[arg(long)]
        unmask: bool,
    },
    /// Let a held call run, and go on with its run
    #[command(after_help = "Example:\n  bulkhead approve last --set amount=80")]
    Approve(ApproveArgs),
    /// Turn a held call down, and go on with its run
    Deny(Decide),
    /// Answer an agent's question, and go on with its run
    Answer {
        #[command(flatten)]
        held: WaitArgs,
        #[arg(allow_hyphen_values = true)]
        text: String,
    },
    /// Say whether a write that is in doubt took effect, and go on with its run
    Resolve {
        #[command(flatten)]
        decide: Decide,
        /// It took effect
        #[arg(long, required_unless_present = "not_happened", conflicts_with = "not_happened")]
        happened: bool,
        /// It did not
        #[arg(long)]
        not_happened: bool,
    },
    /// Go on with a run that was interrupted, whose model was down, or whose held call has expired
    Resume {
        /// A run's id, the start of one, or `last`
        run: String,
        #[command(flatten)]
        credentials: super::args::CredentialArgs,
    },
    /// End a run that is blocked or was interrupted, for good
    Cancel {
        /// A run's id, the start of one, or `last`
        run: String,
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        reason: Option<String>,
    },
    /// Run a recorded agent again, offline, and check that it does the same
    Replay {
        /// A run's id, the start of one, `last`, or a bundle's file
        run: String,
        /// Ask whether this agent would have done the same
        #[arg(long, value_name = "GUEST.wasm")]
        with: Option<PathBuf>,
    },
    /// Write a run and its agent to one file, for another machine
    Export {
        /// A run's id, the start of one, or `last`
        run: String,
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        /// Include what is behind the masks, in the clear. Replay needs it
        #[arg(long)]
        with_originals: bool,
    },
    /// Run and judge eval cases
    Eval(Box<EvalArgs>),
    /// Delete expired entries, and what is past its age under [retention]
    Prune {
        /// Only say what would go
        #[arg(long)]
        dry_run: bool,
    },
    /// Erase a user's memory, threads, runs and pending approvals
    Forget(ForgetArgs),
    /// Copy the store to a new file, even while a server runs
    Backup { file: PathBuf },
    /// Move a store between SQLite and Postgres, or change its sealing key
    #[command(subcommand)]
    Store(StoreCommand),
    /// Serve the dashboard on loopback
    #[cfg(feature = "dashboard")]
    Ui(super::serving::UiArgs),
    /// Serve the HTTP API, and the tools over HTTP and MCP. It needs a token in BULKHEAD_TOKEN
    #[command(
        after_help = "Example:\n  BULKHEAD_TOKEN=$(openssl rand -hex 16) bulkhead serve --port 8420"
    )]
    #[cfg(feature = "servers")]
    Serve(super::serving::ServeArgs),
    /// Offer the project's tools and its memory to an MCP client, on stdio
    #[command(after_help = "Example:\n  bulkhead mcp --grant write-memory --user ana")]
    #[cfg(feature = "servers")]
    Mcp(super::serving::McpArgs),
    /// Print a shell's completions
    #[command(after_help = "Example:\n  source <(bulkhead completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Print the JSON Schema of a manifest, by which an editor completes its keys
    #[command(after_help = "Example:\n  bulkhead schema > bulkhead.schema.json")]
    Schema,
    /// Import, search, review, correct and forget memory
    Memory {
        #[command(subcommand)]
        command: MemoryCommand,
        /// Whose memory
        // With the same id as a run's flag, clap would set that one too.
        #[arg(id = "memory-tenant", long = "tenant", global = true, value_name = "NAME", default_value = DEFAULT_TENANT)]
        tenant: String,
    },
}

impl Command {
    /// Whether it serves many clients until it is told to stop.
    pub fn is_a_server(&self) -> bool {
        match self {
            #[cfg(feature = "servers")]
            Self::Serve(_) | Self::Mcp(_) => true,
            #[cfg(feature = "dashboard")]
            Self::Ui(_) => true,
            _ => false,
        }
    }

    /// None for a command that keeps no log.
    pub fn log_format(&self) -> Option<LogFormat> {
        match self {
            #[cfg(feature = "servers")]
            Self::Serve(args) => Some(args.log_format),
            _ => None,
        }
    }

    /// The run that this goes on with, if it does.
    pub fn continued_run(&self) -> Option<&str> {
        match self {
            Self::Approve(ApproveArgs { decide, .. })
            | Self::Deny(decide)
            | Self::Resolve { decide, .. } => Some(&decide.held.run),
            Self::Answer { held: WaitArgs { run, .. }, .. }
            | Self::Resume { run, .. }
            | Self::Cancel { run, .. } => Some(run),
            _ => None,
        }
    }
}

#[derive(Subcommand)]
pub enum RunsCommand {
    /// Delete a run for good. The entries that it wrote stay
    Delete {
        /// A run's id, the start of one, or `last`
        run: String,
    },
}
