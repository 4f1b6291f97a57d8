//! A run's first record: all that its agent's behaviour depends on, besides the records after it.

use crate::base::attachment::AttachmentRef;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Brief, Parent, Turn};
use crate::base::manifest::Limits;
use crate::base::types::{Scope, ToolSpec};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Start {
    /// The version of the [rules](super::facts) by which it is caught up with.
    #[serde(default = "first_encoding")]
    pub encoding: u32,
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
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<AttachmentRef>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_schema: Option<Value>,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) parent: Option<Box<Parent>>,
    /// Whether its tool `ask_user` is the host's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub asks: bool,
    /// Whether its caller had read untrusted content before it began.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub untrusted: bool,
    /// Whether it may have read a stranger's text before it began, where the host could not see: it is a gateway's
    /// call, has a tool that a stranger describes, or has context in its instructions.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unvetted: bool,
    #[serde(default, skip_serializing_if = "Brief::is_empty")]
    pub brief: Brief,
    /// The earlier turns, where its caller keeps them in place of a thread. Nothing says that they are true.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Turn>,
    /// The agent's random numbers follow from this.
    pub seed: String,
    /// A child's go by what its parent has left.
    pub limits: Limits,
    pub agent: AgentVersion,
    /// Those that the agent is told of.
    // From here on it is the run's setup, which is stored once and outlives an erasure. Nothing of a user's may follow.
    pub tools: Arc<[ToolSpec]>,
    pub packet: PacketSize,
    pub context_tokens: u32,
    pub versions: Versions,
}

fn first_encoding() -> u32 {
    1
}

/// What can be read of any first record: a masked one, an erased run's or a transcript's.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Heading {
    pub goal: String,
    pub tenant: String,
    pub user: Option<String>,
    pub thread: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub eval_case: Option<String>,
    pub manifest: Option<String>,
    pub manifest_location: Option<String>,
    pub manifest_digest: Option<String>,
    pub traceparent: Option<String>,
    #[serde(deserialize_with = "super::or_default")]
    pub agent: AgentVersion,
    pub versions: Value,
    #[serde(deserialize_with = "super::or_default", skip_serializing_if = "Option::is_none")]
    pub(crate) parent: Option<Box<Parent>>,
    #[serde(deserialize_with = "super::or_default", skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<AttachmentRef>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_schema: Option<Value>,
    pub erased: bool,
}

/// Who a run acts for.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Identity {
    pub tenant: String,
    pub task: String,
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub thread: Option<String>,
    pub scopes: Vec<Scope>,
    /// What `run.tenant` is bound to, for an eval case that a tenant of its own keeps apart.
    #[serde(rename = "boundTenant", skip_serializing_if = "Option::is_none")]
    pub bound_tenant: Option<String>,
    /// Whether the run is one call from an agent that runs elsewhere. Format 1 does not say.
    #[serde(rename = "isCall", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_call: bool,
    /// The only tools that the run may call, if a user's token names any.
    #[serde(rename = "onlyTools", skip_serializing_if = "Option::is_none")]
    pub only_tools: Option<Vec<String>>,
    /// Whether the run is a turn of a conversation that its caller keeps, and that so has no name here.
    #[serde(rename = "isChat", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_chat: bool,
    /// For a child: whether its task is one that the host made up for the root.
    #[serde(rename = "taskPasses", default, skip_serializing_if = "std::ops::Not::not")]
    pub task_passes: bool,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub context: BTreeMap<String, String>,
}

impl Identity {
    /// How the task starts that the host makes up for a client's calls.
    pub const SESSION: &str = "session-";

    pub fn may_call(&self, tool: &str) -> bool {
        self.only_tools.as_ref().is_none_or(|tools| tools.iter().any(|it| it == tool))
    }

    /// Whether its task is a name that the host made up, and that the caller's next run would not have.
    pub fn has_passing_task(&self, run_id: Option<&str>) -> bool {
        self.task_passes
            || Some(&*self.task) == run_id
            || (self.is_call && self.task.starts_with(Self::SESSION))
    }

    /// What stands for its thread in the ledger. A user's calls and chats that name neither a thread nor a task share one.
    pub fn conversation(&self, run_id: Option<&str>) -> &str {
        match &self.thread {
            Some(thread) => thread,
            None if (self.is_call || self.is_chat) && self.has_passing_task(run_id) => "",
            None => &self.task,
        }
    }
}

/// How much memory a packet may carry.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct PacketSize {
    pub entries: u16,
    pub tokens: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LoneCall {
    pub tool: String,
    /// As the caller sent them.
    pub arguments: String,
    /// Whether the caller was offered the tools of MCP servers too.
    #[serde(rename = "allTools", default, skip_serializing_if = "std::ops::Not::not")]
    pub all_tools: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AgentVersion {
    pub name: String,
    pub grants: Vec<String>,
    /// Whether it reaches memory through the host's tools, and so under policy.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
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

impl Start {
    /// Whether its tree's goal and answers are the user's own words. Those of an agent that runs elsewhere are not.
    pub fn is_told_by_its_user(&self) -> bool {
        let own = self.call.is_none() && self.brief.token.is_none();
        self.parent.as_ref().map_or(own, |it| it.is_told_by_its_user)
    }

    /// What the user asked for. A child's own goal is a model's words.
    pub fn users_words(&self) -> Option<&str> {
        match &self.parent {
            Some(parent) => parent.users_words.as_deref(),
            None if self.is_told_by_its_user() => Some(&self.goal),
            None => self.brief.goal.as_deref(),
        }
    }

    /// The first run of its tree.
    pub fn root<'a>(&'a self, run_id: &'a str) -> &'a str {
        self.parent.as_ref().map_or(run_id, |it| &it.root)
    }

    /// Whether it speaks with the user, and so gets their earlier turns.
    pub fn converses(&self) -> bool {
        self.parent.as_ref().is_none_or(|it| it.converses)
    }

    /// Equal for the runs that use up the same entries: those of a token, or else of a thread or a named task.
    pub fn plan_scope(&self, run_id: &str) -> Value {
        let Identity { tenant, user, thread, task, .. } = &self.identity;
        match (&self.brief.token, thread) {
            _ if let Some(parent) = &self.parent => parent.plan_scope.clone(),
            (Some(token), _) => json!(token),
            (None, Some(thread)) => json!([tenant, user, thread]),
            _ if self.identity.has_passing_task(Some(run_id)) || self.call.is_none() => {
                json!([run_id])
            }
            _ => json!([tenant, user, task]),
        }
    }

    pub fn random_seed(&self) -> [u8; 32] {
        blake3::hash(self.seed.as_bytes()).into()
    }
}
