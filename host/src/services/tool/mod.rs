//! The tools that a project offers, behind one trait.

mod agents;
mod bind;
mod component;
mod mcp;
mod memory;
mod native;
mod numbers;
mod rest;
mod schema;
mod source;
mod toolbox;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;

pub use agents::{ASK, HAND_BACK};
pub use mcp::{MCP_IDEMPOTENCY_KEY, sandbox_limits};
pub use memory::{MEMORY_TOOLS, WRITE as MEMORY_WRITE};
pub use native::NativeTool;
pub use rest::Api;
pub use schema::Schema;
pub use toolbox::{Servers, Toolbox};

use crate::base::attachment::Attachment;
use crate::base::manifest::{Breach, Limit, Manifest};
use crate::base::net::{Keys, Network};
use crate::base::secret::{Credentials, Scrubber};
use crate::base::types::ToolSpec;
use crate::services::capability::{Protected, RunContext, Traffic};
use crate::services::lock::{Lock, Pin};
use crate::services::registry::Components;
use crate::services::sandbox::Sandbox;
use crate::storage::journal::{Halt, Journal, Observer, Progress};

use bind::Bindings;
use source::Source;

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

    /// Whether this tool has come to differ from the lock.
    fn has_withdrawn(&self, _tool: &str) -> bool {
        false
    }

    /// Ends whatever it keeps open between calls.
    async fn close(&self) {}
}

pub struct Outcome {
    /// The tool's own word, or else the host's on why there is none.
    pub result: Result<String, String>,
    /// Whether the call ended in a way that leaves it unknown what the tool did.
    pub uncertain: Option<String>,
    /// The same without the words that are only for an operator, if `result` may have any.
    pub plain: Option<String>,
    /// Whether it failed after it had changed something.
    pub acted: bool,
    pub limit: Option<Limit>,
    /// Whether the result was given in place of running the tool.
    pub stand_in: bool,
    /// Whether it failed for the host's own lack of memory or files.
    pub host_had_no_room: bool,
    /// The images and PDFs that `result` describes.
    pub attachments: Vec<Attachment>,
}

impl From<Result<String, String>> for Outcome {
    fn from(result: Result<String, String>) -> Self {
        Self {
            result,
            uncertain: None,
            plain: None,
            acted: false,
            limit: None,
            stand_in: false,
            host_had_no_room: false,
            attachments: Vec::new(),
        }
    }
}

impl From<Breach> for Outcome {
    fn from(breach: Breach) -> Self {
        let plain = match breach.limit {
            Limit::Timeout | Limit::ToolTimeout | Limit::Cpu => {
                "The tool took too long, and gave no result."
            }
            Limit::ResultBytes | Limit::HttpBytes => "The tool's request or result was too large.",
            _ => "The tool reached a limit, and gave no result.",
        };
        Self {
            limit: Some(breach.limit),
            plain: Some(plain.to_owned()),
            ..Self::cut_short(format!("the tool {breach}"))
        }
    }
}

impl Outcome {
    /// `why` is the host's word, and not the tool's.
    fn failed(why: String) -> Self {
        Self {
            plain: Some(
                "The tool could not be reached, or failed before it gave a result.".to_owned(),
            ),
            ..Err(why).into()
        }
    }

    fn cut_short(why: String) -> Self {
        Self { uncertain: Some(why.clone()), ..Self::failed(why) }
    }

    /// For a tool that made these requests by itself.
    fn after(self, traffic: Option<&Traffic>) -> Self {
        let Some(traffic) = traffic else { return self };
        let uncertain = match traffic.doubtful_status() {
            _ if traffic.has_unanswered() => {
                Some("one of its requests was sent, and no answer came".to_owned())
            }
            // A tool that goes on to succeed has dealt with it.
            status => status
                .filter(|_| self.result.is_err())
                .map(|status| format!("it failed after one of its requests was answered {status}")),
        };
        Self {
            acted: self.result.is_err() && traffic.has_acted(),
            host_had_no_room: traffic.had_no_room(),
            uncertain: self.uncertain.or(uncertain),
            ..self
        }
    }

    fn within_size(self, journal: &Journal) -> Self {
        let (Ok(text) | Err(text)) = &self.result;
        journal.budget.check(Limit::ResultBytes, text.len()).map_or_else(Self::from, |()| self)
    }

    /// Holds a tool that is no guest to the limits of time and size that a guest has.
    async fn within_limits(
        journal: &Journal,
        work: impl Future<Output = Self>,
    ) -> Result<Self, Halt> {
        let of_run = journal.budget.charge(Duration::ZERO)?;
        let own = Instant::now() + journal.budget.limits.tool_timeout_s.0;
        let (deadline, limit) =
            if own < of_run { (own, Limit::ToolTimeout) } else { (of_run, Limit::Timeout) };
        Ok(match tokio::time::timeout_at(deadline.into(), work).await {
            Ok(outcome) => outcome.within_size(journal),
            Err(_) => journal.budget.limits.breach(limit).into(),
        })
    }
}

/// What runs a tool's code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Component,
    Mcp,
    Rest,
    Native,
    /// The host's own, which stands for a grant.
    Memory,
    /// Another agent, whose own calls are ruled on.
    Agent {
        handoff: bool,
    },
    /// The host's own, to ask a person or to hand a conversation back.
    Dialogue,
}

#[derive(Clone)]
#[allow(clippy::struct_excessive_bools, reason = "facts that don't depend on each other")]
pub struct Tool {
    /// With the side effect that the host has settled on, and without the bound arguments.
    pub spec: ToolSpec,
    pub kind: Kind,
    /// Why that side effect is not the tool's own word, if it is not.
    pub classed_because: Option<String>,
    /// Whether what it returns is untrusted content.
    pub untrusted: bool,
    pub can_write_memory: bool,
    /// False for a call that only computes, and so needs no commit around it.
    pub reaches_outside: bool,
    /// Changes when the code behind the tool does.
    pub version: Arc<str>,
    /// Changes when what it can reach does: its grants, folders, origins, credentials or bindings.
    pub reach: String,
    /// What `version` and `reach` are made of, by the manifest's names.
    pub settings: Arc<BTreeMap<&'static str, Value>>,
    /// What a lock holds it to, if a server or a file describes it.
    pub pin: Option<Arc<Pin>>,
    is_locked: bool,
    pub bindings: Bindings,
    /// The user's credentials that a run must have to call it.
    pub needs: Vec<String>,
    /// Over all of its arguments, the bound ones too.
    pub schema: Arc<Schema>,
    pub runner: Arc<dyn Runner>,
    /// Where it came from, for messages.
    source: String,
}

impl Tool {
    /// Whether its calls can go on beside others: they wait on the outside, and ask nothing of the run.
    pub fn stands_alone(&self) -> bool {
        self.reaches_outside && !self.settings.contains_key("grants")
    }

    /// Whether its description and schema are an MCP server's that neither the manifest nor the lock vouches for.
    pub fn is_described_by_a_stranger(&self) -> bool {
        self.kind == Kind::Mcp && self.untrusted && !self.is_locked
    }
}

pub struct Loader<'a> {
    pub manifest: &'a Manifest,
    pub sandbox: &'a Sandbox,
    pub credentials: &'a Credentials,
    pub scrubber: &'a Scrubber,
    pub network: &'a Arc<Network>,
    pub keys: Keys<'a>,
    pub observer: Observer,
    pub lock: Option<&'a Arc<Lock>>,
    pub protected: Protected<'a>,
}

impl Loader<'_> {
    pub fn components(&self) -> Components<'_> {
        let Self { manifest, lock, sandbox, observer, .. } = self;
        Components { manifest, lock: lock.map(Arc::as_ref), cache: &sandbox.cache, observer }
    }

    fn warn(&self, warning: &str) {
        (self.observer)(Progress::Warning(&self.scrubber.text(warning)));
    }
}

/// How it differs is a stranger's text, and so is only for the log.
fn differs_from_the_lock(tool: &str) -> String {
    format!(
        "`{tool}` differs from the project's lock, so it was not called. `bulkhead lock --check` shows how"
    )
}
