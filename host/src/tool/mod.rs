//! The tools that a project offers, behind one trait.

mod component;
mod schema;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

pub use component::Loader;

use crate::capability::RunContext;
use crate::error::Result;
use crate::manifest::{Limit, Manifest};
use crate::trace::Halt;
use crate::vocabulary::ToolSpec;

use schema::Schema;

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
}

pub struct Outcome {
    /// The tool's own word, or else the host's on why there is none.
    pub result: Result<String, String>,
    /// Whether the call ended in a way that leaves it unknown what the tool did.
    pub uncertain: Option<String>,
    pub limit: Option<Limit>,
    /// Whether the result was given in place of running the tool.
    pub stand_in: bool,
}

impl From<Result<String, String>> for Outcome {
    fn from(result: Result<String, String>) -> Self {
        Self { result, uncertain: None, limit: None, stand_in: false }
    }
}

pub struct Tool {
    /// With the side effect that the host has settled on.
    pub spec: ToolSpec,
    /// Why that side effect is not the tool's own word, if it is not.
    pub classed_because: Option<String>,
    /// Whether what it returns is untrusted content.
    pub untrusted: bool,
    pub can_write_memory: bool,
    /// Changes when the code behind the tool does.
    pub version: Arc<str>,
    /// Changes when what it can reach does: its grants, folders, origins or credentials.
    pub reach: String,
    pub schema: Schema,
    pub runner: Arc<dyn Runner>,
    /// Where it came from, for messages.
    source: String,
}

#[derive(Default)]
pub struct Toolbox {
    tools: BTreeMap<String, Tool>,
    pub uses_model: bool,
}

impl Toolbox {
    pub async fn load(manifest: &Manifest, loader: &Loader<'_>) -> Result<Self> {
        let mut toolbox = Self::default();
        for section in &manifest.tools {
            let (tools, uses_model) = loader.load(manifest, section).await?;
            toolbox.uses_model |= uses_model;
            for tool in tools {
                if let Some(first) = toolbox.tools.get(&tool.spec.name) {
                    let (name, first, second) = (&tool.spec.name, &first.source, &tool.source);
                    let cause = format!(
                        "two tools are named `{name}`: one in {first} and one in {second}. Remove or rename one"
                    );
                    return Err(manifest.error_at(section.component.span(), cause));
                }
                toolbox.tools.insert(tool.spec.name.clone(), tool);
            }
        }
        Ok(toolbox)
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
