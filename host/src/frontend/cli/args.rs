//! The arguments that several commands share.

use std::path::PathBuf;

use clap::Args;

use crate::frontend::present::text;
use crate::{AgentOptions, DEFAULT_TENANT, RunOptions, input};

#[derive(Args)]
#[command(next_help_heading = "Options for every command")]
pub struct Common {
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// The project's manifest [default: bulkhead.toml, if there is one]
    #[arg(long, global = true, value_name = "FILE")]
    pub manifest: Option<PathBuf>,
    #[allow(clippy::doc_markdown, reason = "it is for a terminal")]
    /// The folder or postgres:// URL for runs and memory [default: BULKHEAD_STORE, or else .bulkhead]
    #[arg(long, global = true, value_name = "DIR|URL")]
    pub store: Option<PathBuf>,
    /// On Postgres, how long this process may be silent before others take its runs over [default: 15]
    #[arg(long, global = true, value_name = "SECONDS")]
    pub lease: Option<u32>,
}

#[derive(Args, Default, PartialEq)]
pub struct RunArgs {
    /// An agent to run in place of the manifest's. It is granted read-memory and event-sink
    #[arg(value_name = "GUEST.wasm")]
    pub guest: Option<PathBuf>,
    /// What the agent is to do [default: the manifest's goal]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub goal: Option<String>,
    /// An image or a PDF that comes with the goal
    #[arg(long, value_name = "FILE")]
    pub attach: Vec<PathBuf>,
    /// The plan that `planned` holds its writes to, as JSON [default: the model makes one]
    #[arg(long, value_name = "FILE")]
    pub plan: Option<PathBuf>,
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
    /// A value for bindings and the instructions, such as locale=de
    #[arg(long, value_name = "NAME=VALUE", value_parser = context)]
    context: Vec<(String, String)>,
    #[command(flatten)]
    credentials: CredentialArgs,
}

#[derive(Args, Default, PartialEq)]
pub struct CredentialArgs {
    /// One of the user's own tokens, by the environment variable that holds it
    #[arg(long, value_name = "NAME=VARIABLE", value_parser = credential)]
    pub credential: Vec<(String, String)>,
}

fn context(text: &str) -> Result<(String, String), &'static str> {
    label(text).map_err(|_| "write it as NAME=VALUE, such as locale=de")
}

fn credential(text: &str) -> Result<(String, String), &'static str> {
    let (name, variable) =
        label(text).map_err(|_| "write it as NAME=VARIABLE, such as calendar=MY_TOKEN")?;
    let unset = |_| "no such variable is set. This takes the name of an environment variable, and not its value";
    Ok((name, std::env::var(variable).map_err(unset)?))
}

impl From<WhoseArgs> for RunOptions {
    fn from(WhoseArgs { tenant, task, user, label, context, credentials }: WhoseArgs) -> Self {
        let options = tenant.into_iter().fold(Self::default(), Self::tenant);
        let options = user.into_iter().fold(task.into_iter().fold(options, Self::task), Self::user);
        let options = std::env::var("TRACEPARENT").into_iter().fold(options, Self::traceparent);
        let options =
            context.into_iter().fold(options, |it, (name, value)| it.context(name, value));
        let options = credentials
            .credential
            .into_iter()
            .fold(options, |it, (name, value)| it.credential(name, value));
        label.into_iter().fold(options, |options, (name, value)| options.label(name, value))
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
        let manifest = self.manifest.as_ref().map(|it| it.to_string_lossy().into_owned());
        let flag = |(name, value): (&str, Option<String>)| {
            Some(format!(" --{name} {}", text::shell_word(&value?)))
        };
        [("manifest", manifest), ("store", self.store.as_deref().map(input::without_password))]
            .into_iter()
            .filter_map(flag)
            .collect()
    }
}

#[derive(Args)]
pub struct WaitArgs {
    /// A run's id, the start of one, or `last`
    pub run: String,
    /// The call that is meant. Needed once the run has held more than one
    #[arg(long, value_name = "ID")]
    pub call: Option<String>,
    /// Who decided [default: your login name]
    #[arg(long, value_name = "NAME")]
    pub by: Option<String>,
    #[command(flatten)]
    pub credentials: CredentialArgs,
}

#[derive(Args)]
pub struct Decide {
    #[command(flatten)]
    pub held: WaitArgs,
    /// Why. It is recorded, and the agent is told
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub reason: Option<String>,
}

#[derive(Args)]
pub struct ApproveArgs {
    #[command(flatten)]
    pub decide: Decide,
    /// Change an argument that the policy has as editable, such as amount=80
    #[arg(long, value_name = "NAME=VALUE", value_parser = edit)]
    pub set: Vec<(String, String)>,
    /// Approve only if the call has not been held again since this hold was shown
    #[arg(long, value_name = "N")]
    pub hold: Option<u32>,
    /// Approve the call for its tool as that is now, though the manifest has changed
    #[arg(long)]
    pub accept_changes: bool,
}

fn edit(text: &str) -> Result<(String, String), &'static str> {
    label(text).map_err(|_| "write it as NAME=VALUE, such as amount=80")
}
