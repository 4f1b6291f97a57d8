//! The project's tools as they are today, and the policy over them.

use std::sync::Arc;

use super::policy::Policy;
use crate::base::error::Error;
use crate::base::json;
use crate::base::types::ToolSpec;
use crate::services::tool::{Runner, Toolbox};
use crate::storage::record::ToolVersions;

#[derive(Clone)]
pub struct Tools {
    pub toolbox: Arc<Toolbox>,
    pub policy: Arc<Policy>,
    /// Gets every call in place of its tool.
    pub stand_in: Option<Arc<dyn Runner>>,
    /// Those that an agent is told of.
    pub disclosed: Arc<[ToolSpec]>,
    pub versions: Arc<ToolVersions>,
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
        Self { toolbox, policy, stand_in: None, disclosed, versions }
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

    /// A replay has no tools, and ends before it would need them.
    pub fn present(tools: Option<&Self>) -> Result<&Self, Error> {
        tools.ok_or_else(|| Error::Host("a replay can't run a tool".to_owned()))
    }
}
