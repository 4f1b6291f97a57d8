//! The project's tools as they are today, and the policy over them.

use std::sync::Arc;

use super::policy::Policy;
use crate::base::error::Error;
use crate::base::json;
use crate::base::types::ToolSpec;
use crate::services::capability::RunContext;
use crate::services::tool::{Outcome, Tool, Toolbox};
use crate::storage::journal::Halt;
use crate::storage::record::ToolVersions;

#[derive(Clone)]
pub struct Tools {
    pub toolbox: Arc<Toolbox>,
    pub policy: Arc<Policy>,
    /// Gets every call in place of its tool.
    pub stand_in: Option<Arc<dyn StandIn>>,
    /// Those that an agent is told of.
    pub disclosed: Arc<[ToolSpec]>,
    pub versions: Arc<ToolVersions>,
    /// For a child: those of its root, by which the tree's one plan is made.
    pub of_the_root: Option<Arc<Self>>,
}

/// What an eval case puts between a run and its tools.
#[async_trait::async_trait]
pub trait StandIn: Send + Sync {
    fn has_a_result_for(&self, tool: &str) -> bool;

    async fn call(
        &self,
        tool: &Tool,
        arguments: &serde_json::Value,
        run: &Arc<RunContext>,
        call: u32,
    ) -> Result<Outcome, Halt>;
}

impl Tools {
    pub fn new(toolbox: Arc<Toolbox>, policy: Arc<Policy>) -> Self {
        let versions = Arc::new(ToolVersions {
            tools: toolbox
                .iter()
                .map(|tool| (tool.spec.name.clone(), tool.version.to_string()))
                .collect(),
            tool_schemas: json::digest_of(
                &toolbox.iter().map(|tool| &tool.spec).collect::<Vec<_>>(),
            ),
            policy: policy.digest(),
        });
        let disclosed = toolbox
            .iter()
            .filter(|tool| policy.discloses(tool))
            .map(|tool| tool.spec.clone())
            .collect();
        Self { toolbox, policy, stand_in: None, disclosed, versions, of_the_root: None }
    }

    /// Those of `disclosed` that have not come to differ from the lock.
    pub fn offered(&self) -> Arc<[ToolSpec]> {
        let is_withdrawn = |spec: &ToolSpec| {
            self.toolbox.get(&spec.name).is_some_and(|it| it.runner.has_withdrawn(&spec.name))
        };
        if self.disclosed.iter().any(is_withdrawn) {
            return self.disclosed.iter().filter(|it| !is_withdrawn(it)).cloned().collect();
        }
        self.disclosed.clone()
    }

    /// As a child has them: under its parent's policy as well as its own.
    pub fn under(&self, parent: &Arc<Self>, handoff: bool) -> Result<Self, Error> {
        let toolbox =
            if handoff { Arc::new(self.toolbox.with_hand_back()?) } else { self.toolbox.clone() };
        let root = parent.of_the_root.as_ref().unwrap_or(parent);
        // A rule goes by a tool's name, and relies on what that tool has bound.
        let is_bound_otherwise = |other: &&Tool| {
            toolbox
                .get(&other.spec.name)
                .is_some_and(|own| !own.bindings.iter().eq(other.bindings.iter()))
        };
        if let Some(tool) = root.toolbox.of_the_tree().into_iter().find(is_bound_otherwise) {
            return Err(Error::Input(format!(
                "two agents have a tool named `{}`, and differ in its `bind`. Bind the same arguments in both, or give one a `prefix`",
                tool.spec.name
            )));
        }
        let policy = self.policy.under(&parent.policy, &parent.toolbox, &toolbox);
        let policy = policy.map_err(|cause| {
            Error::Input(format!("a rule does not fit a delegate's tool of that name: {cause}"))
        })?;
        Ok(Self {
            stand_in: parent.stand_in.clone(),
            of_the_root: Some(root.clone()),
            ..Self::new(toolbox, Arc::new(policy))
        })
    }

    /// A replay has no tools, and ends before it would need them.
    pub fn present(tools: Option<&Self>) -> Result<&Self, Error> {
        tools.ok_or_else(|| Error::Host("a replay can't run a tool".to_owned()))
    }
}
