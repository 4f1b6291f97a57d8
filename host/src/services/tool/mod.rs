//! The tools that a project offers, behind one trait.

mod bind;
mod component;
mod mcp;
mod memory;
mod native;
mod numbers;
mod rest;
mod schema;
mod source;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;

pub use mcp::MCP_IDEMPOTENCY_KEY;
pub use memory::{MEMORY_TOOLS, WRITE as MEMORY_WRITE};
pub use native::NativeTool;
pub use rest::Api;
pub use schema::Schema;

use crate::base::error::{Error, Result, bad_input};
use crate::base::manifest::{Breach, Limit, Manifest, ToolKind, ToolSection};
use crate::base::net::{Keys, Network};
use crate::base::secret::{Credentials, Scrubber};
use crate::base::types::ToolSpec;
use crate::services::capability::{Grants, Protected, RunContext};
use crate::services::sandbox::Sandbox;
use crate::storage::journal::{Halt, Journal, Observer};

use bind::Bindings;
use source::Source;

/// What does the work of one or more tools.
#[async_trait::async_trait]
pub trait Runner: Send + Sync {
    /// `call` is the number that the call's events are recorded under.
    async fn call(
        &self,
        name: &str,
        arguments: &Value,
        run: &Arc<RunContext>,
        call: u32,
    ) -> Result<Outcome, Halt>;

    /// Ends whatever it keeps open between calls.
    async fn close(&self) {}
}

pub struct Outcome {
    /// The tool's own word, or else the host's on why there is none.
    pub result: Result<String, String>,
    /// Whether the call ended in a way that leaves it unknown what the tool did.
    pub uncertain: Option<String>,
    /// The same without the words that are only for an operator, if `result` may have any.
    pub plain: Option<String>,
    /// Whether it failed after it had changed something.
    pub acted: bool,
    pub limit: Option<Limit>,
    /// Whether the result was given in place of running the tool.
    pub stand_in: bool,
    /// Whether it failed for the host's own lack of memory or files.
    pub host_had_no_room: bool,
}

impl From<Result<String, String>> for Outcome {
    fn from(result: Result<String, String>) -> Self {
        Self {
            result,
            uncertain: None,
            plain: None,
            acted: false,
            limit: None,
            stand_in: false,
            host_had_no_room: false,
        }
    }
}

impl From<Breach> for Outcome {
    fn from(breach: Breach) -> Self {
        let plain = match breach.limit {
            Limit::Timeout | Limit::ToolTimeout | Limit::Cpu => {
                "The tool took too long, and gave no result."
            }
            Limit::ResultBytes | Limit::HttpBytes => "The tool's request or result was too large.",
            _ => "The tool reached a limit, and gave no result.",
        };
        Self {
            limit: Some(breach.limit),
            plain: Some(plain.to_owned()),
            ..Self::cut_short(format!("the tool {breach}"))
        }
    }
}

impl Outcome {
    /// `why` is the host's word, and not the tool's.
    fn failed(why: String) -> Self {
        Self {
            plain: Some(
                "The tool could not be reached, or failed before it gave a result.".to_owned(),
            ),
            ..Err(why).into()
        }
    }

    fn cut_short(why: String) -> Self {
        Self { uncertain: Some(why.clone()), ..Self::failed(why) }
    }

    fn within_size(self, journal: &Journal) -> Self {
        let (Ok(text) | Err(text)) = &self.result;
        journal.budget.check(Limit::ResultBytes, text.len()).map_or_else(Self::from, |()| self)
    }

    /// Holds a tool that is no guest to the limits of time and size that a guest has.
    async fn within_limits(
        journal: &Journal,
        work: impl Future<Output = Self>,
    ) -> Result<Self, Halt> {
        let of_run = journal.budget.charge(Duration::ZERO)?;
        let own = Instant::now() + journal.budget.limits.tool_timeout_s.0;
        let (deadline, limit) =
            if own < of_run { (own, Limit::ToolTimeout) } else { (of_run, Limit::Timeout) };
        Ok(match tokio::time::timeout_at(deadline.into(), work).await {
            Ok(outcome) => outcome.within_size(journal),
            Err(_) => journal.budget.limits.breach(limit).into(),
        })
    }
}

/// What runs a tool's code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Component,
    Mcp,
    Rest,
    Native,
    /// The host's own, which stands for a grant.
    Memory,
}

#[derive(Clone)]
pub struct Tool {
    /// With the side effect that the host has settled on, and without the bound arguments.
    pub spec: ToolSpec,
    pub kind: Kind,
    /// Why that side effect is not the tool's own word, if it is not.
    pub classed_because: Option<String>,
    /// Whether what it returns is untrusted content.
    pub untrusted: bool,
    pub can_write_memory: bool,
    /// False for a call that only computes, and so needs no commit around it.
    pub reaches_outside: bool,
    /// Changes when the code behind the tool does.
    pub version: Arc<str>,
    /// Changes when what it can reach does: its grants, folders, origins, credentials or bindings.
    pub reach: String,
    /// What `version` and `reach` are made of, by the manifest's names.
    pub settings: Arc<BTreeMap<&'static str, Value>>,
    pub bindings: Bindings,
    /// The user's credentials that a run must have to call it.
    pub needs: Vec<String>,
    /// Over all of its arguments, the bound ones too.
    pub schema: Arc<Schema>,
    pub runner: Arc<dyn Runner>,
    /// Where it came from, for messages.
    source: String,
}

impl Tool {
    /// Whether its description and schema are an MCP server's that the manifest does not trust.
    pub fn is_described_by_a_stranger(&self) -> bool {
        self.kind == Kind::Mcp && self.untrusted
    }
}

pub struct Loader<'a> {
    pub manifest: &'a Manifest,
    pub sandbox: &'a Sandbox,
    pub credentials: &'a Credentials,
    pub scrubber: &'a Scrubber,
    pub network: &'a Arc<Network>,
    pub keys: Keys<'a>,
    pub observer: &'a Observer,
    pub protected: Protected<'a>,
}

impl Loader<'_> {
    async fn load(&self, section: &ToolSection, place: &str) -> Result<Source> {
        match section.kind().map_err(Error::Input)? {
            ToolKind::Component(path) => self.component(section, path, place).await,
            ToolKind::McpProcess(command) => self.mcp_process(section, command).await,
            ToolKind::McpHttp(endpoint) => self.mcp_http(section, endpoint).await,
            ToolKind::Rest(request) => Api::of_request(section, request)
                .and_then(|api| self.rest(section, api))
                .map_err(Error::Input),
            ToolKind::OpenApi(file) => self
                .rest(section, Api::of_file(self.manifest, section, file).await?)
                .map_err(Error::Input),
        }
    }
}

#[derive(Default)]
pub struct Toolbox {
    tools: BTreeMap<String, Tool>,
    pub uses_model: bool,
}

impl Toolbox {
    pub async fn load(
        loader: &Loader<'_>,
        native: &[NativeTool],
        starts_servers: bool,
    ) -> Result<Self> {
        let (mut toolbox, manifest) = (Self::default(), loader.manifest);
        for tool in native {
            toolbox.add(tool.source(), &tool.section()).map_err(Error::Input)?;
        }
        for table in manifest.tools.iter().filter(|it| starts_servers || it.get_ref().mcp.is_none())
        {
            let (place, section) = (manifest.place(table.span()), table.get_ref());
            let source = loader
                .load(section, &place)
                .await
                .map_err(|it| manifest.placed(table.span(), it))?;
            toolbox.add(source, section).map_err(|cause| bad_input!("{place}: {cause}"))?;
        }
        Ok(toolbox)
    }

    /// Starts no MCP server, and leaves out a table that can't be loaded.
    pub async fn outline(loader: &Loader<'_>, native: &[NativeTool]) -> Self {
        let mut toolbox = Self::default();
        for tool in native {
            drop(toolbox.add(tool.source(), &tool.section()));
        }
        for section in loader.manifest.tool_tables().filter(|it| it.mcp.is_none()) {
            if let Ok(source) = loader.load(section, "").await {
                drop(toolbox.add(source, section));
            }
        }
        toolbox
    }

    /// With the host's tools for the memory that these grants reach.
    pub fn with_memory(&self, grants: &Grants, sandbox: &Sandbox) -> Result<Self> {
        let (tools, mut memory) =
            (self.tools.clone(), memory::source(grants, &sandbox.capabilities));
        let mut toolbox = Self { tools, uses_model: self.uses_model };
        memory.specs.retain(|(spec, _)| self.get(&spec.name).is_none());
        toolbox.add(memory, &ToolSection::default()).map_err(Error::Input)?;
        Ok(toolbox)
    }

    fn add(&mut self, source: Source, section: &ToolSection) -> Result<(), String> {
        self.uses_model |= source.uses_model;
        for tool in source.into_tools(section)? {
            if let Some(first) = self.tools.get(&tool.spec.name) {
                let fix = if [first.kind, tool.kind].contains(&Kind::Mcp) {
                    "Give the server a `prefix`, or choose its tools with `only`"
                } else if section.openapi.is_some() {
                    "Give the table a `prefix`, or choose its tools with `only`"
                } else {
                    "Remove or rename one"
                };
                let (name, first, second) = (&tool.spec.name, &first.source, &tool.source);
                return Err(format!(
                    "two tools are named `{name}`: one in {first} and one in {second}. {fix}"
                ));
            }
            self.tools.insert(tool.spec.name.clone(), tool);
        }
        Ok(())
    }

    pub async fn close(&self) {
        futures_util::future::join_all(self.iter().map(|tool| tool.runner.close())).await;
    }

    pub fn get(&self, name: &str) -> Option<&Tool> {
        self.tools.get(name)
    }

    /// By name.
    pub fn iter(&self) -> impl Iterator<Item = &Tool> {
        self.tools.values()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tools.keys().map(String::as_str)
    }
}
