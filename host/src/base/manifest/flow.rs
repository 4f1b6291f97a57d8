//! A `[flow.TOOL]` table: where a tool's calls go, and what its results vouch for.

use serde::{Deserialize, Serialize};

/// Each name is a dotted path, which passes through lists.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct FlowSection {
    /// The arguments that say where something goes, or what is hit. Empty says that it has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub targets: Option<Vec<String>>,
    /// The fields of the result that no stranger can set.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub vouches: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub irreversible: bool,
}

impl FlowSection {
    pub fn targets(&self) -> &[String] {
        self.targets.as_deref().unwrap_or_default()
    }

    /// The stricter of the two in each key.
    pub fn and(&self, other: &Self) -> Self {
        let more = other.targets().iter().filter(|it| !self.targets().contains(it));
        Self {
            targets: Some(self.targets().iter().chain(more).cloned().collect()),
            vouches: self.vouches.iter().filter(|it| other.vouches.contains(it)).cloned().collect(),
            irreversible: self.irreversible || other.irreversible,
        }
    }
}
