//! `bulkhead.toml`: reading it, and pointing at the line when it is wrong.

mod auth;
mod binding;
mod budgets;
mod builder;
mod delegates;
mod flow;
mod limits;
mod memory;
mod models;
mod policy;
#[cfg(test)]
mod schema;
mod sections;
mod tools;
mod webhooks;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use serde::Deserialize;
use toml::Spanned;

pub use auth::{Auth, Basic, OAuth, SecretIn};
pub use binding::{Binding, ContextName};
pub use budgets::{Allowance, BudgetsSection};
pub use builder::ManifestBuilder;
pub use flow::FlowSection;
pub use limits::{Breach, Limit, Limits};
pub use memory::{KnowledgeSection, MemorySection, SearchModelSection};
pub use models::{ModelApi, ModelSection, Price};
pub use policy::{Over, Per, PolicySection, RuleTable, Total, Unknown, WrittenRule};
pub use sections::{AgentSection, Amount, EnvName, RedactionSection, RetentionSection};
pub use tools::{
    BodyKind, ChildFor, DirGrant, Either, HttpGrant, McpEndpoint, RestRequest, ToolKind,
    ToolSection,
};
pub use webhooks::{Topic, Webhook};

use crate::base::error::{Error, Result, bad_input};
use crate::base::{files, names};

const MAX_MIB: usize = 4;

/// A project's configuration. The default is an empty one: no tools, no model and no seed.
#[derive(Debug, Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Manifest {
    /// What a run does when it is given no goal.
    pub(crate) goal: Option<String>,
    /// The agent: its component, instructions and grants.
    pub(crate) agent: AgentSection,
    /// The model that the agent asks.
    #[cfg_attr(test, schemars(with = "Option<ModelSection>"))]
    pub(crate) model: Option<Spanned<ModelSection>>,
    /// More models by name, such as a planner or a judge.
    #[cfg_attr(test, schemars(with = "BTreeMap<String, ModelSection>"))]
    pub(crate) models: BTreeMap<String, Spanned<ModelSection>>,
    /// What a run recalls, and how memory is searched.
    pub(crate) memory: MemorySection,
    /// Folders of documents to answer from.
    #[cfg_attr(test, schemars(with = "Vec<KnowledgeSection>"))]
    pub(crate) knowledge: Vec<Spanned<KnowledgeSection>>,
    /// Each is a component, an MCP server, a REST request, an OpenAPI file or another agent.
    #[cfg_attr(test, schemars(with = "Vec<ToolSection>"))]
    pub(crate) tools: Vec<Spanned<ToolSection>>,
    /// Which calls run, wait for a person, or are denied.
    pub(crate) policy: PolicySection,
    /// By tool: where its calls go, and what its results vouch for.
    #[cfg_attr(test, schemars(with = "BTreeMap<String, FlowSection>"))]
    pub(crate) flow: BTreeMap<String, Spanned<FlowSection>>,
    /// What one run may spend.
    pub(crate) limits: Limits,
    /// What all runs of a user or a tenant may spend.
    pub(crate) budgets: BudgetsSection,
    /// Who is told when a run waits or has finished.
    #[cfg_attr(test, schemars(with = "Vec<Webhook>"))]
    pub(crate) webhooks: Vec<Spanned<Webhook>>,
    /// How long traces and entries are kept.
    pub(crate) retention: RetentionSection,
    /// More text to mask or scrub.
    pub(crate) redaction: RedactionSection,
    #[serde(skip)]
    path: Option<PathBuf>,
    /// What its own paths are relative to.
    #[serde(skip)]
    folder: PathBuf,
    /// The path from the root, which a change of working directory does not move.
    #[serde(skip)]
    location: Option<PathBuf>,
    #[serde(skip)]
    text: String,
    /// By the name of the tool that each is.
    #[serde(skip)]
    pub(crate) delegates: BTreeMap<String, Arc<Self>>,
    /// What all manifests of its tree rely on, where it is in one.
    #[serde(skip)]
    of_its_tree: OnceLock<Arc<delegates::ReliedOn>>,
}

impl Manifest {
    /// The name that a manifest has unless another is given.
    pub const FILE_NAME: &str = "bulkhead.toml";

    /// The JSON Schema of a manifest's keys and types, by which an editor completes them.
    pub const JSON_SCHEMA: &str = include_str!("../../../builtin/manifest.schema.json");

    /// Reads a manifest. The paths in it are relative to its folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_alone(path.as_ref())?.with_its_tree()
    }

    fn load_alone(path: &Path) -> Result<Self> {
        Self::parse(Self::read(path)?, Some(path))
    }

    fn parse(text: String, path: Option<&Path>) -> Result<Self> {
        let parsed = toml::from_str::<Self>(&text);
        let source = Self { path: path.map(Path::to_owned), text, ..Self::default() };
        match parsed {
            Ok(manifest) => Self {
                folder: path.and_then(Path::parent).map(Path::to_owned).unwrap_or_default(),
                location: path.and_then(|it| std::path::absolute(it).ok()),
                path: source.path,
                text: source.text,
                ..manifest
            }
            .checked(),
            Err(error) => {
                let span = error.span().unwrap_or_default();
                let hint = files::pasting_hint(&source.text, source.line_of(&span));
                Err(source.error_at(span, names::explain_serde(error.message()) + hint))
            }
        }
    }

    fn read(path: &Path) -> Result<String> {
        // Or the same instructions would be another version where git checks them out with CRLF.
        Ok(files::read_text(path, MAX_MIB)?.replace("\r\n", "\n"))
    }

    /// What its file says now, if that or a delegate's has been edited since it was loaded.
    pub(crate) fn as_edited(&self) -> Result<Option<Self>> {
        let Some(own) = self.location().filter(|it| it.exists()) else { return Ok(None) };
        for one in self.tree() {
            if let Some(file) = one.location().filter(|it| it.exists())
                && Self::read(file)? != one.text
            {
                return Self::load(own).map(Some);
            }
        }
        Ok(None)
    }

    /// None unless it was read from a file.
    pub(crate) fn digest(&self) -> Option<String> {
        let texts =
            || self.tree().into_iter().map(|it| it.text.as_str()).collect::<Vec<_>>().join("\0");
        self.path.as_ref().map(|_| crate::base::json::digest_of(&texts()))
    }

    pub(crate) fn location(&self) -> Option<&Path> {
        self.location.as_deref()
    }

    fn checked(self) -> Result<Self> {
        self.check_models()?;
        for table in &self.tools {
            table.get_ref().kind().map_err(|cause| self.error_at(table.span(), cause))?;
        }
        for (_, budget) in self.budgets.each() {
            let checked = budget.get_ref().check(self.price().is_some());
            checked.map_err(|cause| self.error_at(budget.span(), cause))?;
        }
        let mut receivers = BTreeSet::new();
        for table in &self.webhooks {
            let cause = match table.get_ref() {
                it if it.on.is_empty() => "`on` is empty. List waiting, finished or both",
                it if !receivers.insert(it.digest()) => {
                    "an earlier webhook has this `url`. Keep one"
                }
                _ => continue,
            };
            return Err(self.error_at(table.span(), cause));
        }
        Ok(self)
    }

    pub(crate) fn price(&self) -> Option<Price> {
        self.model()?.price
    }

    pub(crate) fn webhooks(&self) -> impl Iterator<Item = &Webhook> {
        self.webhooks.iter().map(Spanned::get_ref)
    }

    pub(crate) fn tool_tables(&self) -> impl Iterator<Item = &ToolSection> {
        self.tools.iter().map(Spanned::get_ref)
    }

    /// Has a mistake start with this [`place`](Self::place), unless it has one already.
    pub(crate) fn placed(&self, span: Range<usize>, error: Error) -> Error {
        match error {
            Error::Input(cause) if !cause.starts_with(self.place(0..0).trim_end_matches('1')) => {
                self.error_at(span, cause)
            }
            other => other,
        }
    }

    /// Its file, as that was named.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    pub(crate) fn resolve(&self, relative: &Path) -> PathBuf {
        self.folder.join(relative)
    }

    /// Such as `bulkhead.toml, line 12`.
    pub(crate) fn place(&self, span: Range<usize>) -> String {
        let line = self.line_of(&span);
        format!("{}, line {line}", self.path().unwrap_or(Path::new(Self::FILE_NAME)).display())
    }

    fn line_of(&self, span: &Range<usize>) -> usize {
        self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count() + 1
    }

    pub(crate) fn error_at(&self, span: Range<usize>, cause: impl Display) -> Error {
        bad_input!("{}: {cause}", self.place(span))
    }

    pub(crate) fn model(&self) -> Option<&ModelSection> {
        self.model.as_ref().map(Spanned::get_ref)
    }

    /// Every variable that holds a credential, a delegate's too.
    pub(crate) fn secret_variables(&self) -> impl Iterator<Item = &EnvName> {
        self.tree().into_iter().flat_map(Self::own_secret_variables)
    }

    fn own_secret_variables(&self) -> impl Iterator<Item = &EnvName> {
        let of_tools = self.tool_tables().flat_map(ToolSection::secret_variables);
        let of_model = self.all_models().flat_map(ModelSection::key_variables);
        let of_search =
            self.memory.embeddings.iter().chain(&self.memory.rerank).flat_map(|it| &it.api_key_env);
        let of_webhooks = self.webhooks().map(|it| &it.secret_env);
        of_tools
            .chain(of_model)
            .chain(of_search)
            .chain(of_webhooks)
            .chain(&self.redaction.secret_env)
    }

    /// As it names them.
    pub(crate) fn components(&self) -> impl Iterator<Item = &PathBuf> {
        self.agent.component.iter().chain(self.tool_tables().flat_map(|tool| &tool.component))
    }

    pub(crate) fn lock_file(&self) -> Option<PathBuf> {
        Some(self.path()?.with_extension("lock"))
    }

    /// An MCP server's program or script. A sandboxed one may name data in a folder that it can write to.
    fn files_named_by(&self, tool: &ToolSection) -> Vec<PathBuf> {
        let Ok(ToolKind::McpProcess(command)) = tool.kind() else { return Vec::new() };
        let whole = |path: &Path| std::path::absolute(self.resolve(path)).unwrap_or_default();
        let own =
            || tool.dirs.iter().map(Spanned::get_ref).filter(|it| it.write && tool.is_sandboxed());
        let arguments = command[1..]
            .iter()
            .filter(|it| !own().any(|dir| whole(it.as_ref()).starts_with(whole(&dir.host))));
        command[..1]
            .iter()
            .chain(arguments)
            .map(|it| self.resolve(it.as_ref()))
            .filter(|it| it.is_file())
            .collect()
    }

    /// The folders of documents that runs take on trust, and whether each has them in folders below it too.
    pub(crate) fn trusted_documents(&self) -> impl Iterator<Item = (PathBuf, bool)> {
        let trusted = self.knowledge.iter().map(Spanned::get_ref).filter(|it| it.is_trusted());
        trusted
            .map(|it| it.reach(&self.folder))
            .chain(self.of_its_tree.get().into_iter().flat_map(|it| it.documents.clone()))
    }

    /// The folders that strangers or guests of its tree write to, each with whether those below it count too.
    pub(crate) fn strangers_folders(&self) -> impl Iterator<Item = (PathBuf, bool)> {
        let untrusted = self.knowledge.iter().map(Spanned::get_ref).filter(|it| !it.is_trusted());
        let granted = self.tool_tables().flat_map(|it| &it.dirs).map(Spanned::get_ref);
        untrusted
            .map(|it| it.reach(&self.folder))
            .chain(granted.filter(|it| it.write).map(|it| (self.resolve(&it.host), true)))
            .chain(self.of_its_tree.get().into_iter().flat_map(|it| it.strangers_folders.clone()))
    }

    /// The files that decide what a run does, which no guest may be able to change.
    pub(crate) fn trusted_files(&self) -> impl Iterator<Item = PathBuf> {
        let components =
            self.tool_tables().flat_map(|tool| tool.component.iter().chain(&tool.openapi));
        let programs = self.tool_tables().flat_map(|tool| self.files_named_by(tool));
        let others = [&self.agent.component, &self.agent.output_schema, &self.memory.seed]
            .into_iter()
            .flatten();
        let script = self.all_models().flat_map(|model| &model.script);
        components
            .chain(others)
            .chain(script)
            .map(|path| self.resolve(path))
            .chain(programs)
            .chain(self.knowledge.iter().map(|it| it.get_ref().split(&self.folder).0))
            .chain(self.path.clone())
            .chain(self.lock_file())
            .chain(self.of_its_tree.get().into_iter().flat_map(|it| it.files.clone()))
    }
}
