//! What a user's token allows.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::error::Error;
use crate::base::run_error::RunError;
use crate::base::secret::RunCredentials;
use crate::storage::record::{Plan, Start};

/// Whom a token acts as, and what it may reach.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TokenScope {
    pub tenant: String,
    pub user: String,
    /// Absent: any of the user's threads.
    pub thread: Option<String>,
    /// Absent: any tool.
    pub tools: Option<Vec<String>>,
    /// What the user asked for, in their own words. `planned` goes by this, or by `plan`.
    pub goal: Option<String>,
    /// Its entries are used up once, by all that is done with the token.
    pub plan: Option<Plan>,
    /// The [context](crate::RunOptions::context) of each run and call that it starts.
    #[serde(default)]
    pub context: BTreeMap<String, String>,
    #[serde(skip)]
    pub(crate) credentials: RunCredentials,
    /// The token's own, once there is one.
    #[serde(skip)]
    pub(crate) digest: Option<String>,
}

impl TokenScope {
    pub fn new(tenant: impl Into<String>, user: impl Into<String>) -> Self {
        Self {
            tenant: tenant.into(),
            user: user.into(),
            thread: None,
            tools: None,
            goal: None,
            plan: None,
            context: BTreeMap::new(),
            credentials: RunCredentials::default(),
            digest: None,
        }
    }

    /// Gives each run and call that it starts this [credential](crate::RunOptions::credential).
    pub fn credential(mut self, name: impl Into<String>, value: impl AsRef<str>) -> Self {
        self.credentials.set(name.into(), value.as_ref());
        self
    }

    /// Whether it is for an agent that runs elsewhere, and not for the user's own hands.
    pub(crate) fn is_briefed(&self) -> bool {
        self.goal.is_some() || self.plan.is_some()
    }

    pub(crate) fn only_the_backend_gives() -> RunError {
        RunError::NotAllowed {
            what: "set `context` or `credentials`. Only the backend can".to_owned(),
        }
    }

    pub fn allows(&self, tool: &str) -> bool {
        self.tools.as_ref().is_none_or(|tools| tools.iter().any(|it| it == tool))
    }

    /// Its holder is told of bad input. A fault in the project's own files is not theirs, and has the operator's paths.
    pub(crate) fn not_its_fault(scope: Option<&Self>) -> fn(Error) -> Error {
        let of_the_host: fn(Error) -> Error = |error| match error {
            Error::Input(why) => Error::Host(why),
            other => other,
        };
        scope.map_or(std::convert::identity, |_| of_the_host)
    }

    /// Whether it may see the run's answer or outcome.
    pub(crate) fn covers(&self, run: &Start) -> bool {
        let whose = &run.identity;
        (&whose.tenant, whose.user.as_ref()) == (&self.tenant, Some(&self.user))
            && (self.thread.is_none() || self.thread == whose.thread)
            && run
                .call
                .as_ref()
                .is_none_or(|call| self.allows(&call.tool) || whose.only_tools == self.tools)
            && run.eval_case.is_none()
    }

    /// An answer steers a run, so it must gain the token no tool and no context. The holder of a token with a goal or a plan is not
    /// the user, and in any other run its answer would count as the user's words.
    pub(crate) fn may_steer(&self, run: &Start) -> bool {
        (!self.is_briefed() || (self.digest.is_some() && run.brief.token == self.digest))
            && (run.identity.context.is_empty() || run.identity.context == self.context)
            && run.tools.iter().all(|tool| self.allows(&tool.name))
            && match &run.identity.only_tools {
                // Some may be a delegate's, and so not among its own.
                Some(tools) => tools.iter().all(|it| self.allows(it)),
                None => self.tools.is_none(),
            }
    }
}
