//! The command line's grammar.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use super::eval::EvalArgs;
use super::listing::{RunsArgs, StatsArgs};
use super::memory::MemoryCommand;
use super::project::InitArgs;
use super::serving::{ServeArgs, UiArgs};
use crate::present::text;
use crate::{AgentOptions, DEFAULT_TENANT, RunOptions};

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

#[derive(Args)]
#[command(next_help_heading = "Options for every command")]
pub struct Common {
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// The project's manifest [default: bulkhead.toml, if there is one]
    #[arg(long, global = true, value_name = "FILE")]
    pub manifest: Option<PathBuf>,
    /// The folder for runs and memory [default: .bulkhead]
    #[arg(long, global = true, value_name = "DIR")]
    pub store: Option<PathBuf>,
}

#[derive(Args, Default, PartialEq)]
pub struct RunArgs {
    /// An agent to run in place of the manifest's. It is granted read-memory and event-sink
    #[arg(value_name = "GUEST.wasm")]
    pub guest: Option<PathBuf>,
    /// What the agent is to do [default: the manifest's goal]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub goal: Option<String>,
    #[command(flatten)]
    pub grants: GrantArgs,
    /// Continue this conversation of the user's
    #[arg(long, value_name = "ID")]
    pub thread: Option<String>,
    #[command(flatten)]
    pub whose: WhoseArgs,
}

#[derive(Args, Default, PartialEq)]
pub struct WhoseArgs {
    /// Whose memory the run uses [default: default]
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// The task that the run is part of [default: its thread, or else the run is its own]
    #[arg(long, value_name = "NAME")]
    task: Option<String>,
    /// The user that the run acts for
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// A label to find the run by, such as ticket=123
    #[arg(long, value_name = "NAME=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
}

impl From<WhoseArgs> for RunOptions {
    fn from(WhoseArgs { tenant, task, user, label }: WhoseArgs) -> Self {
        let traceparent = std::env::var("TRACEPARENT").ok();
        Self {
            tenant,
            task,
            user,
            labels: label.into_iter().collect(),
            traceparent,
            ..Self::default()
        }
    }
}

pub fn label(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE, such as ticket=123")?;
    Ok((name.trim().to_owned(), value.trim().to_owned()))
}

#[derive(Args)]
pub struct ChatArgs {
    /// An agent to use in place of the manifest's
    #[arg(value_name = "GUEST.wasm")]
    pub guest: Option<PathBuf>,
    #[command(flatten)]
    pub grants: GrantArgs,
    /// Continue this conversation [default: a new one]
    #[arg(long, value_name = "ID")]
    pub thread: Option<String>,
    #[command(flatten)]
    pub whose: WhoseArgs,
}

#[derive(Args)]
pub struct ForgetArgs {
    #[arg(long, value_name = "NAME")]
    pub user: String,
    #[arg(long, value_name = "NAME", default_value = DEFAULT_TENANT)]
    pub tenant: String,
    /// Only say what would go
    #[arg(long)]
    pub dry_run: bool,
    /// Don't ask first on a terminal
    #[arg(short, long)]
    pub yes: bool,
}

#[derive(Args, Default, PartialEq)]
pub struct GrantArgs {
    /// Link one more interface, such as write-memory
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    grant: Vec<String>,
    /// Take an interface away
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    revoke: Vec<String>,
}

impl GrantArgs {
    pub fn for_agent(self, component: Option<PathBuf>) -> AgentOptions {
        let options = component.into_iter().fold(AgentOptions::default(), AgentOptions::component);
        let options = self.grant.into_iter().fold(options, AgentOptions::grant);
        self.revoke.into_iter().fold(options, AgentOptions::revoke)
    }
}

impl Common {
    /// What a command that is printed for a person needs, to find the same project and store.
    pub fn as_flags(&self) -> String {
        let flag = |(name, path): (&str, &Option<PathBuf>)| {
            Some(format!(" --{name} {}", text::shell_word(&path.as_ref()?.to_string_lossy())))
        };
        [("manifest", &self.manifest), ("store", &self.store)]
            .into_iter()
            .filter_map(flag)
            .collect()
    }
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
    /// Audit the project: who can write which memory, reach which origin, and use which key
    Inspect {
        /// Show what this component imports, the grants that it needs, and what it can't do
        #[arg(value_name = "GUEST.wasm")]
        guest: Option<PathBuf>,
    },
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
    Approve(Decide),
    /// Turn a held call down, and go on with its run
    Deny(Decide),
    /// Answer an agent's question, and go on with its run
    Answer {
        #[command(flatten)]
        held: Held,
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
    /// Go on with a run that was interrupted, or that stopped because its model was down
    Resume {
        /// A run's id, the start of one, or `last`
        run: String,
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
    /// Serve the dashboard on loopback
    Ui(UiArgs),
    /// Serve the HTTP API. It needs a token in BULKHEAD_TOKEN
    #[command(
        after_help = "Example:\n  BULKHEAD_TOKEN=$(openssl rand -hex 16) bulkhead serve --port 8420"
    )]
    Serve(ServeArgs),
    /// Offer the project's sandboxed tools and its memory to an MCP client, on stdio
    #[command(after_help = "Example:\n  bulkhead mcp --grant write-memory --user ana")]
    Mcp {
        #[command(flatten)]
        grants: GrantArgs,
        #[command(flatten)]
        whose: WhoseArgs,
    },
    /// Print a shell's completions
    #[command(after_help = "Example:\n  source <(bulkhead completions bash)")]
    Completions { shell: clap_complete::Shell },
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
    /// The run that this goes on with, if it does.
    pub fn continued_run(&self) -> Option<&str> {
        match self {
            Self::Approve(decide) | Self::Deny(decide) | Self::Resolve { decide, .. } => {
                Some(&decide.held.run)
            }
            Self::Answer { held: Held { run, .. }, .. }
            | Self::Resume { run }
            | Self::Cancel { run, .. } => Some(run),
            _ => None,
        }
    }
}

#[derive(Args)]
pub struct Held {
    /// A run's id, the start of one, or `last`
    pub run: String,
    /// The call that is meant. Needed once the run has held more than one
    #[arg(long, value_name = "ID")]
    pub call: Option<String>,
    /// Who decided [default: your login name]
    #[arg(long, value_name = "NAME")]
    pub by: Option<String>,
}

#[derive(Args)]
pub struct Decide {
    #[command(flatten)]
    pub held: Held,
    /// Why. It is recorded, and unless the call is approved, the agent is told
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub reason: Option<String>,
}

#[derive(Subcommand)]
pub enum RunsCommand {
    /// Delete a run for good. The entries that it wrote stay
    Delete {
        /// A run's id, the start of one, or `last`
        run: String,
    },
}
