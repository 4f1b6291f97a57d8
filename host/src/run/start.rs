//! A run's first record: all that its agent's behaviour depends on, besides the records after it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::manifest::Limits;
use crate::memory::{Budget, Identity};
use crate::vocabulary::ToolSpec;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Start {
    pub goal: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_case: Option<String>,
    /// The manifest's path, as it was given.
    pub manifest: Option<String>,
    pub instructions: String,
    #[serde(flatten)]
    pub identity: Identity,
    pub agent: AgentVersion,
    /// Those that the agent is told of.
    pub tools: Vec<ToolSpec>,
    pub packet: Budget,
    pub limits: Limits,
    /// The agent's random numbers follow from this.
    pub seed: String,
    pub versions: Versions,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AgentVersion {
    pub name: String,
    pub grants: Vec<String>,
}

/// What a run ran against. All but `bulkhead` and `model` are BLAKE3 digests.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Versions {
    pub bulkhead: String,
    pub agent: String,
    pub instructions: String,
    /// Each tool's component, by the tool's name.
    pub tools: BTreeMap<String, String>,
    pub tool_schemas: String,
    pub policy: String,
    pub model: Option<Value>,
}

impl Start {
    pub fn random_seed(&self) -> [u8; 32] {
        blake3::hash(self.seed.as_bytes()).into()
    }
}
