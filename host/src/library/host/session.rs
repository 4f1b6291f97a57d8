//! One client's calls to a [`Gateway`].

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::gateway::{CLIENT_GRANTS, Called, Gateway, Viewer};
use super::{AgentOptions, DEFAULT_TENANT, Host, RunOptions};
use crate::base::error::Result;
use crate::base::run_error::RunError;
use crate::base::types::ToolSpec;
use crate::run::{self, CallOutcome, Run};
use crate::services::capability::Grants;
use crate::storage::record::Identity;
use crate::storage::store::Owner;

/// One client's calls. What one of them has read counts as read for the rest. Clones are the same session.
#[derive(Clone)]
pub struct ToolSession {
    gateway: Gateway,
    options: RunOptions,
    tools: Arc<[ToolSpec]>,
    /// The task that was made for this session, and ends with it.
    own_task: Option<String>,
    has_read_untrusted: Arc<AtomicBool>,
}

impl Host {
    /// Offers the tools to an agent that runs elsewhere, but for those of MCP servers, and starts no such server.
    /// It gets `read-memory`, with the grants that `changes` add or revoke. Its calls share a task.
    pub async fn tool_session(
        &self,
        changes: &AgentOptions,
        options: RunOptions,
    ) -> Result<ToolSession> {
        self.open_session(changes, options, false).await
    }

    /// As [`tool_session`](Self::tool_session), with the tools of the project's MCP servers too.
    pub async fn tool_session_with_all_tools(
        &self,
        changes: &AgentOptions,
        options: RunOptions,
    ) -> Result<ToolSession> {
        self.open_session(changes, options, true).await
    }

    async fn open_session(
        &self,
        changes: &AgentOptions,
        mut options: RunOptions,
        all_tools: bool,
    ) -> Result<ToolSession> {
        let table = &self.0.capabilities;
        let grants = Grants::parse(table, CLIENT_GRANTS)?.changed(
            table,
            &changes.granted,
            &changes.revoked,
        )?;
        options.check()?;
        self.memory(options.tenant.as_deref().unwrap_or(DEFAULT_TENANT)).await?;
        let needs_a_task = options.task.is_none() && options.thread.is_none();
        let own_task = needs_a_task.then(|| format!("{}{}", Identity::SESSION, run::new_run_id()));
        options.task = options.task.or(own_task.clone());
        let mut gateway = self.gateway_with(grants, all_tools).await?;
        gateway.is_one_sessions = true;
        Ok(ToolSession { own_task, ..gateway.session(options) })
    }
}

impl Gateway {
    /// For a client whose every call has these options.
    pub fn session(&self, options: RunOptions) -> ToolSession {
        let tools = match &options.scope {
            Some(scope) => {
                self.tools().iter().filter(|it| scope.allows(&it.name)).cloned().collect()
            }
            None => self.tools(),
        };
        ToolSession {
            gateway: self.clone(),
            options,
            tools,
            own_task: None,
            has_read_untrusted: Arc::default(),
        }
    }
}

impl ToolSession {
    /// Those that policy could let run.
    pub fn tools(&self) -> &[ToolSpec] {
        &self.tools
    }

    /// The same session, for a call that has an [idempotency key](RunOptions::idempotency_key).
    pub fn idempotency_key(self, key: impl Into<String>) -> Self {
        Self { options: self.options.idempotency_key(key), ..self }
    }

    /// The same session, for a call that has a [trace context](RunOptions::traceparent) of its own.
    pub fn traceparent(self, traceparent: impl Into<String>) -> Self {
        Self { options: self.options.traceparent(traceparent), ..self }
    }

    /// `arguments` is JSON text. The result is the run's answer.
    pub async fn call(&self, tool: &str, arguments: &str) -> Result<Run> {
        match self.run_call(tool, arguments).await? {
            Called::Now(stopped) => self.gateway.host.report(&stopped, &self.gateway.environment),
            Called::Earlier(run) => {
                let stored = self.gateway.environment.store.run(&run.run_id).await?;
                self.note_taint(stored.counts.untrusted);
                Ok(*run)
            }
        }
    }

    /// As [`call`](Self::call), with what [`Gateway::call`] returns.
    pub async fn try_call(&self, tool: &str, arguments: &str) -> Result<CallOutcome, RunError> {
        self.gateway
            .outcome_of(self.run_call(tool, arguments).await?, Viewer::Like(&self.options))
            .await
            .inspect(|it| self.note_taint(it.is_tainted))
    }

    /// As [`Gateway::outcome`], for a call of this session's tenant and user.
    pub async fn outcome(&self, run: &str, wait: Duration) -> Result<CallOutcome, RunError> {
        self.gateway
            .wait_for(run, Viewer::Like(&self.options), wait)
            .await
            .inspect(|it| self.note_taint(it.is_tainted))
    }

    fn note_taint(&self, is_tainted: bool) {
        self.has_read_untrusted.fetch_or(is_tainted, Ordering::SeqCst);
    }

    async fn run_call(&self, tool: &str, arguments: &str) -> Result<Called, RunError> {
        let is_tainted = self.has_read_untrusted.load(Ordering::SeqCst);
        let called =
            self.gateway.run_call(tool, arguments, self.options.clone(), is_tainted).await?;
        if let Called::Now(stopped) = &called {
            self.note_taint(stopped.is_tainted);
        }
        Ok(called)
    }

    /// Deletes the working memory of the task that was made for it.
    pub async fn end(&self) -> Result<()> {
        let Some(task) = &self.own_task else { return Ok(()) };
        let RunOptions { tenant, user, scope, .. } = self.options.clone().in_scope();
        let tenant = tenant.as_deref().unwrap_or(DEFAULT_TENANT);
        let memory = self.gateway.host.memory(tenant).await?;
        let owner = Owner::new(tenant, user.as_deref(), None);
        let of_a_token = scope.map(|_| memory.store.own_task(owner, task));
        memory.end_task(of_a_token.as_ref().unwrap_or(task)).await.map(drop)
    }
}
