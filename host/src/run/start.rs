//! A run's first record: all that its agent's behaviour depends on, besides the records after it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::GivenTurns;
use crate::manifest::Limits;
use crate::memory::{Budget, Identity};
use crate::sandbox::LinkedAgent;
use crate::store::Request;
use crate::vocabulary::ToolSpec;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Start {
    pub goal: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_case: Option<String>,
    /// The manifest's path, as it was given.
    pub manifest: Option<String>,
    /// Where that is, whatever the working directory: from the store's parent folder if it is inside
    /// that, so that a project can be moved or copied with its store. Format 1 has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub manifest_location: Option<String>,
    /// Of its text, by which a project is known in a new folder. Format 1 has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub manifest_digest: Option<String>,
    pub instructions: String,
    #[serde(flatten)]
    pub identity: Identity,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// The W3C trace context of whatever started the run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<String>,
    /// For a run that has no agent. `agent` then names the caller, and gives its grants.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<LoneCall>,
    /// Whether its caller had read untrusted content before it began.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub untrusted: bool,
    pub agent: AgentVersion,
    /// Those that the agent is told of.
    pub tools: Arc<[ToolSpec]>,
    pub packet: Budget,
    pub context_tokens: u32,
    pub limits: Limits,
    /// The agent's random numbers follow from this.
    pub seed: String,
    pub versions: Versions,
    #[serde(skip)]
    pub unrecorded: Unrecorded,
}

/// What matters only as a run begins.
#[derive(Debug, Clone, Default)]
pub struct Unrecorded {
    pub request: Option<Request>,
    pub history: Option<GivenTurns>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LoneCall {
    pub tool: String,
    /// As the caller sent them.
    pub arguments: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AgentVersion {
    pub name: String,
    pub grants: Vec<String>,
    /// Whether it reaches memory through the host's tools, and so under policy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub memory_tools: bool,
}

/// What a run ran against. All but `bulkhead` and `model` are BLAKE3 digests.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Versions {
    pub bulkhead: String,
    pub agent: String,
    pub instructions: String,
    #[serde(flatten)]
    pub tools: Arc<ToolVersions>,
    pub model: Option<Value>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ToolVersions {
    /// Each tool's component, by the tool's name.
    pub tools: BTreeMap<String, String>,
    pub tool_schemas: String,
    pub policy: String,
}

impl From<&LinkedAgent> for AgentVersion {
    fn from(agent: &LinkedAgent) -> Self {
        Self {
            name: agent.wasm.name.clone(),
            grants: agent.grants.names(),
            memory_tools: agent.memory_tools,
        }
    }
}

impl Start {
    pub fn random_seed(&self) -> [u8; 32] {
        blake3::hash(self.seed.as_bytes()).into()
    }
}
