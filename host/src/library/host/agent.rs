//! Choosing an agent and its grants.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::OnceCell;

use super::Host;
use crate::base::error::{Result, bad_input};
use crate::base::run_error::RunError;
use crate::run::Policy;
use crate::services::capability::{Folder, Grants};
use crate::services::sandbox::{LinkedAgent, Wasm};

/// Imports are static, so the built-in agent has a build for each of these grants, and one for neither.
const BUILT_IN: &[(&str, &[u8])] = &[
    ("write-memory", include_bytes!("../../../builtin/agent-writing.wasm")),
    ("read-memory", include_bytes!("../../../builtin/agent.wasm")),
];
const BUILT_IN_BARE: &[u8] = include_bytes!("../../../builtin/agent-bare.wasm");
const BUILT_IN_GRANTS: &[&str] = &["read-memory", "event-sink", "model"];
const STRANGER_GRANTS: &[&str] = &["read-memory", "event-sink"];

/// Which agent to link, and how its grants change. The default is the manifest's `[agent]`, or else
/// the built-in one.
#[derive(Debug, Clone, Default)]
pub struct AgentOptions {
    component: Option<PathBuf>,
    pub(super) granted: Vec<String>,
    pub(super) revoked: Vec<String>,
}

impl AgentOptions {
    /// Another component than the manifest's. It gets `read-memory` and `event-sink`, and never the
    /// grants under `[agent]`.
    pub fn component(self, path: impl Into<PathBuf>) -> Self {
        Self { component: Some(path.into()), ..self }
    }

    pub fn grant(mut self, name: impl Into<String>) -> Self {
        self.granted.push(name.into());
        self
    }

    /// Applied after all grants.
    pub fn revoke(mut self, name: impl Into<String>) -> Self {
        self.revoked.push(name.into());
        self
    }
}

/// An agent that is compiled and linked from its grants, ready for any number of runs.
#[derive(Clone)]
pub struct Agent {
    pub(crate) linked: LinkedAgent,
    /// Set once the store has the component.
    pub(super) kept: Arc<OnceCell<()>>,
    /// For the built-in agent while it has memory's imports: itself without them.
    without_imports: Option<Arc<OnceCell<Agent>>>,
}

/// The memory that a parent has.
pub(super) struct Reach {
    pub grants: Grants,
    /// Whether it has that through the host's tools, and no imports.
    pub is_under_policy: bool,
}

impl Reach {
    pub fn imports(&self) -> Grants {
        if self.is_under_policy { Grants::default() } else { self.grants.clone() }
    }
}

pub(super) struct Chosen {
    pub wasm: Wasm,
    pub grants: Grants,
    /// What it would hold with no `revoke`.
    unrevoked: Grants,
    /// Whether it reaches memory through the host's tools.
    pub memory_tools: bool,
    is_built_in: bool,
}

impl Host {
    /// Links an agent. One that imports more than it is granted is refused, and none of its code runs.
    pub async fn agent(&self, options: AgentOptions) -> Result<Agent> {
        self.warm_up();
        self.output_schema().await?;
        let chosen = self.choose_agent(&options).await?;
        let unrevoked = chosen.unrevoked.clone();
        let remedy = |missing: &[String]| {
            let (revoked, never_granted): (Vec<&str>, Vec<&str>) =
                missing.iter().map(String::as_str).partition(|name| unrevoked.contains(name));
            let mut steps = Vec::new();
            if !never_granted.is_empty() {
                let or_list = if options.component.is_none() {
                    ", or add it to `grants` under [agent]"
                } else {
                    ""
                };
                steps.push(format!("pass --grant {}{or_list}", never_granted.join(" --grant ")));
            }
            if !revoked.is_empty() {
                steps
                    .push(format!("leave out the --revoke that unlinks {}", revoked.join(" and ")));
            }
            format!("To allow it, {}", steps.join(", and "))
        };
        self.link(chosen).await.map_err(|error| error.with_remedy(remedy))
    }

    /// As [`agent`](Self::agent), with an error that can be matched on.
    pub async fn try_agent(&self, options: AgentOptions) -> Result<Agent, RunError> {
        self.warm_up();
        self.link(self.choose_agent(&options).await?).await
    }

    async fn link(
        &self,
        Chosen { mut wasm, grants, memory_tools, is_built_in, .. }: Chosen,
    ) -> Result<Agent, RunError> {
        if memory_tools {
            wasm = Wasm::new(&wasm.name, BUILT_IN_BARE);
        }
        let mut linked = self.sandbox().await?.link_agent(wasm, grants).await?;
        linked.memory_tools = memory_tools;
        Ok(Agent {
            linked,
            kept: Arc::default(),
            without_imports: (is_built_in && !memory_tools).then(Arc::default),
        })
    }

    /// A delegate's agent, without the memory that its parent lacks.
    pub(super) async fn agent_under(&self, parent: &Reach) -> Result<Agent, RunError> {
        let mut known = self.0.agents.lock().await;
        let key = (parent.grants.names(), parent.is_under_policy);
        if let Some(agent) = known.get(&key) {
            return Ok(agent.clone());
        }
        let agent =
            self.link(self.choose_agent_under(&AgentOptions::default(), Some(parent)).await?).await;
        let remedy = |_: &[String]| {
            "A delegate has what its manifest grants it, and no memory that its parent can't import"
                .to_owned()
        };
        let agent = agent.map_err(|error| error.with_remedy(remedy))?;
        Ok(known.entry(key).or_insert(agent).clone())
    }

    /// The built-in agent with no memory.
    pub(crate) async fn bare_agent(&self, name: &str) -> Result<Agent, RunError> {
        let (wasm, grants) = (
            Wasm::new(name, BUILT_IN_BARE),
            Grants::parse(&self.0.capabilities, &["event-sink", "model"])?,
        );
        self.link(Chosen {
            wasm,
            unrevoked: grants.clone(),
            grants,
            memory_tools: false,
            is_built_in: false,
        })
        .await
    }

    /// The agent for a run that a token holds to some tools. Memory's must be among those that the host can take away.
    pub(super) async fn confined<'a>(&self, agent: &'a Agent) -> Result<&'a Agent, RunError> {
        let Some(confined) = &agent.without_imports else { return Ok(agent) };
        let (wasm, grants) = (agent.linked.wasm.clone(), &agent.linked.grants);
        let chosen = Chosen {
            wasm,
            grants: grants.clone(),
            unrevoked: grants.clone(),
            memory_tools: true,
            is_built_in: true,
        };
        confined.get_or_try_init(|| Box::pin(self.link(chosen))).await
    }

    pub(super) async fn choose_agent(&self, options: &AgentOptions) -> Result<Chosen> {
        self.choose_agent_under(options, None).await
    }

    pub(super) async fn choose_agent_under(
        &self,
        options: &AgentOptions,
        parent: Option<&Reach>,
    ) -> Result<Chosen> {
        let (manifest, table) = (&self.0.manifest, &self.0.capabilities);
        let path = options.component.as_ref().or(manifest.agent.component.as_ref());
        let listed = manifest.agent.grants.as_ref().filter(|_| options.component.is_none());
        let grants = match (listed, path) {
            (Some(names), _) => Grants::from_manifest(table, manifest, names)?,
            (None, Some(_)) => Grants::parse(table, STRANGER_GRANTS)?,
            (None, None) => Grants::parse(table, BUILT_IN_GRANTS)?,
        };
        let unrevoked = grants.clone().changed(table, &options.granted, &[])?;
        let grants = grants.changed(table, &options.granted, &options.revoked)?;
        let grants = match parent {
            // Only the built-in agent can do with tools in place of imports.
            Some(parent) if path.is_some() => grants.within(&parent.imports()),
            Some(parent) => grants.within(&parent.grants),
            None => grants,
        };

        if let Some(path) = &options.component {
            Folder::check_none_can_replace(manifest, path)?;
        }
        let wasm = if let Some(path) = &options.component {
            Wasm::read(path).await?
        } else if let Some(name) = path {
            let loader = self.loader().await?;
            if let Some(lock) = loader.components().missing_from(name) {
                let (name, file) = (name.display(), lock.file.display());
                return Err(bad_input!(
                    "the agent {name} is not in {file}. To add it, run `bulkhead lock`"
                ));
            }
            loader.components().read(name).await?
        } else {
            let build = BUILT_IN.iter().find(|(grant, _)| grants.contains(grant));
            Wasm::new("the built-in agent", build.map_or(BUILT_IN_BARE, |(_, bytes)| bytes))
        };
        // Policy has no say in an import. So where it has a rule on memory, the imports are left out.
        let memory_tools = path.is_none()
            && (Policy::restricts_memory(manifest) || parent.is_some_and(|it| it.is_under_policy));
        Ok(Chosen { wasm, grants, unrevoked, memory_tools, is_built_in: path.is_none() })
    }
}
