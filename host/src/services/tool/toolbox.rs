//! Loading a project's tools, and holding them to its lock.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::source::Source;
use super::{Api, Kind, Loader, NativeTool, Tool, agents, differs_from_the_lock, memory};
use crate::base::error::{Error, Result};
use crate::base::manifest::{ToolKind, ToolSection};
use crate::services::capability::Grants;
use crate::services::sandbox::Sandbox;

/// What to do with the tables of MCP servers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Servers {
    LeftOut,
    Needed,
    /// One that does not come up is left for [`Toolbox::retry`].
    MayBeDown,
}

#[derive(Clone, Default)]
pub struct Toolbox {
    tools: BTreeMap<String, Tool>,
    /// Those that the lock keeps out, each with what a caller is told.
    pub withheld: BTreeMap<String, String>,
    /// The numbers of the tables whose servers have not come up.
    pub down: Vec<usize>,
    pub uses_model: bool,
    /// The tools of its delegates, and of theirs.
    below: Vec<Arc<Self>>,
}

impl Loader<'_> {
    /// The inner error is that of a server which did not come up.
    async fn load(&self, section: &ToolSection, place: &str) -> Result<Result<Source>> {
        Ok(Ok(match section.kind().map_err(Error::Input)? {
            ToolKind::McpProcess(command) => {
                return Box::pin(self.mcp_process(section, command)).await;
            }
            ToolKind::McpHttp(endpoint) => return Box::pin(self.mcp_http(section, endpoint)).await,
            ToolKind::Component(path) => self.component(section, path, place).await?,
            ToolKind::Agent(file) => agents::delegate(section, file),
            ToolKind::Rest(request) => Api::of_request(section, request)
                .and_then(|api| self.rest(section, api))
                .map_err(Error::Input)?,
            ToolKind::OpenApi(file) => self
                .rest(section, Api::of_file(self.manifest, section, file).await?)
                .map_err(Error::Input)?,
        }))
    }

    /// Why the lock keeps this tool out, if it does. It warns of that.
    fn objection(&self, tool: &Tool, section: &ToolSection) -> Option<String> {
        let (lock, name) = (self.lock?, &tool.spec.name);
        let is_new = match &tool.pin {
            None => section
                .component
                .as_ref()
                .is_some_and(|it| self.components().missing_from(it).is_some()),
            Some(now) => match lock.tools.get(name) {
                // While one server is down, another could take the name of its tool.
                Some(locked)
                    if locked.from != now.from
                        && self
                            .manifest
                            .tool_tables()
                            .any(|it| it.describer().as_ref() == Some(&locked.from)) =>
                {
                    true
                }
                Some(locked) => {
                    self.warn(&lock.differs(name, &locked.difference(now)?));
                    return Some(differs_from_the_lock(name));
                }
                None => true,
            },
        };
        is_new.then(|| {
            let file = lock.file.display();
            self.warn(&format!("the tool `{name}` of {} is not in {file}, so it is left out. To add it, run `bulkhead lock`", tool.source));
            format!("`{name}` is not in the project's lock, so it was not called")
        })
    }
}

impl Toolbox {
    pub async fn load(
        loader: &Loader<'_>,
        native: &[NativeTool],
        servers: Servers,
    ) -> Result<Self> {
        let mut toolbox = Self::default();
        for tool in native {
            toolbox.add(tool.source(), &tool.section(), None).map_err(Error::Input)?;
        }
        if loader.manifest.agent.ask {
            toolbox.add(agents::ask(), &ToolSection::default(), None).map_err(Error::Input)?;
        }
        for (number, section) in loader.manifest.tool_tables().enumerate() {
            if servers == Servers::LeftOut && section.mcp.is_some() {
                continue;
            }
            match toolbox.add_table(loader, number).await? {
                Err(why) if servers == Servers::MayBeDown => {
                    loader.warn(&format!(
                        "{why}. Its tools are left out, and it will be tried again"
                    ));
                    toolbox.down.push(number);
                }
                added => added?,
            }
        }
        Ok(toolbox)
    }

    /// With the tools of one of the tables that were [down](Self::down), if its server has come up.
    pub async fn retry(&self, loader: &Loader<'_>, number: usize) -> Result<Option<Self>> {
        let mut more = self.clone();
        more.down.retain(|it| *it != number);
        Ok(more.add_table(loader, number).await?.ok().map(|()| more))
    }

    async fn add_table(&mut self, loader: &Loader<'_>, number: usize) -> Result<Result<()>> {
        let (manifest, table) = (loader.manifest, &loader.manifest.tools[number]);
        let placed = |error| manifest.placed(table.span(), error);
        match loader.load(table.get_ref(), &manifest.place(table.span())).await.map_err(placed)? {
            Ok(source) => self
                .add(source, table.get_ref(), Some(loader))
                .map(Ok)
                .map_err(|why| manifest.error_at(table.span(), why)),
            Err(down) => Ok(Err(placed(down))),
        }
    }

    /// Starts no MCP server, and leaves out a table that can't be loaded.
    pub async fn outline(loader: &Loader<'_>, native: &[NativeTool]) -> Self {
        let mut toolbox = Self::default();
        for tool in native {
            drop(toolbox.add(tool.source(), &tool.section(), None));
        }
        for (number, _) in loader.manifest.tool_tables().enumerate().filter(|it| it.1.mcp.is_none())
        {
            drop(toolbox.add_table(loader, number).await);
        }
        toolbox
    }

    /// With the host's tools for the memory that these grants reach.
    pub fn with_memory(&self, grants: &Grants, sandbox: &Sandbox) -> Result<Self> {
        let (mut toolbox, mut memory) =
            (self.clone(), memory::source(grants, &sandbox.capabilities));
        memory.specs.retain(|(spec, _)| self.get(&spec.name).is_none());
        toolbox.add(memory, &ToolSection::default(), None).map_err(Error::Input)?;
        Ok(toolbox)
    }

    pub fn above(self, below: Vec<Arc<Self>>) -> Self {
        Self { below, ..self }
    }

    pub fn is_above(&self, below: &[Arc<Self>]) -> bool {
        self.below.iter().map(Arc::as_ptr).eq(below.iter().map(Arc::as_ptr))
    }

    /// For an agent that a conversation is handed to.
    pub fn with_hand_back(&self) -> Result<Self> {
        let mut toolbox = self.clone();
        toolbox.add(agents::hand_back(), &ToolSection::default(), None).map_err(Error::Input)?;
        Ok(toolbox)
    }

    /// An agent that runs elsewhere asks its user by itself.
    pub fn without_dialogue(mut self) -> Self {
        self.tools.retain(|_, it| it.kind != Kind::Dialogue);
        self
    }

    pub fn has_delegates(&self) -> bool {
        !self.below.is_empty()
    }

    /// Its own first, and then those of the agents below it.
    pub fn of_the_tree(&self) -> Vec<&Tool> {
        self.iter().chain(self.below.iter().flat_map(|it| it.of_the_tree())).collect()
    }

    pub fn get_in_tree(&self, name: &str) -> Option<&Tool> {
        self.get(name).or_else(|| self.below.iter().find_map(|it| it.get_in_tree(name)))
    }

    /// A `loader` brings its lock.
    fn add(
        &mut self,
        source: Source,
        section: &ToolSection,
        loader: Option<&Loader>,
    ) -> Result<(), String> {
        self.uses_model |= source.uses_model;
        self.withheld
            .extend(source.withheld.iter().map(|it| (it.clone(), differs_from_the_lock(it))));
        for mut tool in source.into_tools(section)? {
            if let Some(why) = loader.and_then(|it| it.objection(&tool, section)) {
                self.withheld.insert(tool.spec.name, why);
                continue;
            }
            tool.is_locked = loader.is_some_and(|it| it.lock.is_some());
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

    /// Whether a rule, a plan or a token may name it, though it may not be at hand.
    pub fn may_have(&self, name: &str) -> bool {
        self.tools.contains_key(name)
            || self.withheld.contains_key(name)
            || !self.down.is_empty()
            || self.below.iter().any(|it| it.may_have(name))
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
