//! What a user's request calls for, and how a call stands to that.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::or_default;
use crate::base::names::named_enum;

/// The writes and lookups that a user's request calls for. Read one from JSON.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = r#"a plan, such as {"writes": [], "lookups": []}"#
)]
#[non_exhaustive]
pub struct Plan {
    #[serde(deserialize_with = "crate::base::json::objects")]
    pub writes: Vec<PlannedWrite>,
    #[serde(deserialize_with = "crate::base::json::objects")]
    pub lookups: Vec<PlannedLookup>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = r#"a planned write, such as {"tool": "…", "free": ["…"]}"#
)]
#[non_exhaustive]
pub struct PlannedWrite {
    pub tool: String,
    /// The arguments that must have just these values.
    #[serde(default)]
    pub fixed: Map<String, Value>,
    /// A regular expression for each argument that must match one.
    #[serde(default)]
    pub patterns: BTreeMap<String, String>,
    /// The arguments that may have any value.
    #[serde(default)]
    pub free: Vec<String>,
    #[serde(default = "once")]
    pub times: u32,
}

fn once() -> u32 {
    1
}

/// A call whose result may vouch for a target. Its other arguments may have any value.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"a planned lookup, such as {"tool": "…", "fixed": {}}"#)]
#[non_exhaustive]
pub struct PlannedLookup {
    pub tool: String,
    #[serde(default)]
    pub fixed: Map<String, Value>,
}

/// What the backend says of the user's request, where that is not a run's own goal.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[doc(hidden)]
pub struct Brief {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) goal: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) plan: Option<Plan>,
    /// The digest of the token that brought them, whose runs share the plan.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) token: Option<String>,
}

impl Brief {
    pub(crate) fn is_empty(&self) -> bool {
        self.goal.is_none() && self.plan.is_none()
    }

    pub(crate) fn token_digest(&self) -> Option<[u8; 32]> {
        blake3::Hash::from_hex(self.token.as_ref()?).ok().map(Into::into)
    }
}

/// The run has come to need its plan.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PlanMade {
    pub by: Planner,
    #[serde(deserialize_with = "or_default")]
    pub plan: Plan,
    /// Why it is empty, or lacks something that the model gave.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
}

named_enum! {
    /// Where a plan came from.
    #[non_exhaustive]
    pub enum Planner as "planner" {
        Caller = "caller",
        Model = "model",
        /// There is none, so it is empty.
        Nobody = "nobody",
    }
}

/// How a call stands to what its run has read. Only a project that uses `planned` records this.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Flow {
    /// Whether it was made before the run had read anything untrusted.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub clean: bool,
    /// Whether its verdict was `planned`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub planned: bool,
    /// The write of the plan that it uses up, from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entry: Option<usize>,
    /// The rule of `planned` that it fails.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed: Option<FlowRule>,
    /// Each target, link, email address and IBAN of the call.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub targets: Vec<Target>,
}

named_enum! {
    #[non_exhaustive]
    pub enum FlowRule as "rule of `planned`" {
        /// It must use up an entry of the plan.
        Plan = "plan",
        /// Each target must be vouched for.
        Vouching = "vouching",
        /// Each target of an irreversible call must be fixed by the plan.
        Irreversible = "irreversible",
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Target {
    pub argument: String,
    pub value: String,
    pub vouched: bool,
    /// Where the value came from, such as "is in the user's words".
    pub origin: String,
}
