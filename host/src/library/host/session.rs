//! Tool calls from an agent that runs elsewhere. Each is a run of its own, with no agent.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{AgentOptions, DEFAULT_TENANT, Host, RunOptions};
use crate::base::error::Result;
use crate::base::types::ToolSpec;
use crate::run::{self, Environment, Run, Tools};
use crate::services::capability::Grants;
use crate::storage::record::{AgentVersion, LoneCall, Start};

const CLIENT_GRANTS: &[&str] = &["read-memory"];

/// One client's calls. They share a task, and what one of them has read counts as read for the rest.
pub struct ToolSession {
    host: Host,
    environment: Environment,
    grants: Grants,
    options: RunOptions,
    /// The task that was made for this session, and ends with it.
    own_task: Option<String>,
    has_read_untrusted: AtomicBool,
}

impl Host {
    /// Offers the tools to an agent that runs elsewhere. It gets `read-memory`, with the grants that `changes` add or revoke.
    pub async fn tool_session(
        &self,
        changes: &AgentOptions,
        mut options: RunOptions,
    ) -> Result<ToolSession> {
        let table = &self.0.capabilities;
        let grants = Grants::parse(table, CLIENT_GRANTS)?.changed(
            table,
            &changes.granted,
            &changes.revoked,
        )?;
        options.check()?;
        self.memory(options.tenant.as_deref().unwrap_or(DEFAULT_TENANT)).await?;
        let own_task = options.task.is_none().then(|| format!("session-{}", run::new_run_id()));
        options.task = options.task.or(own_task.clone());
        let environment = Environment {
            tools: self.client_tools(&grants).await?,
            ..self.environment(None, None).await?
        };
        Ok(ToolSession {
            host: self.clone(),
            environment,
            grants,
            options,
            own_task,
            has_read_untrusted: false.into(),
        })
    }

    pub(super) async fn client_tools(&self, grants: &Grants) -> Result<Arc<Tools>> {
        let all = self.tools().await?;
        let toolbox = all.toolbox.for_client(grants, self.sandbox().await?)?;
        Ok(Arc::new(Tools::new(Arc::new(toolbox), all.policy.clone())))
    }
}

impl ToolSession {
    /// Those that policy could let run.
    pub fn tools(&self) -> &[ToolSpec] {
        &self.environment.tools.disclosed
    }

    /// `arguments` is JSON text. The result is the run's answer.
    pub async fn call(&self, tool: &str, arguments: &str) -> Result<Run> {
        let (id, host) = (run::new_run_id(), &self.host);
        let client = AgentVersion {
            name: "an MCP client".to_owned(),
            grants: self.grants.names(),
            memory_tools: false,
        };
        let options = self.options.clone().goal(format!("call {tool}"));
        let start = Start {
            call: Some(LoneCall { tool: host.scrub(tool), arguments: host.scrub(arguments) }),
            untrusted: self.has_read_untrusted.load(Ordering::SeqCst),
            ..host.start(&id, client, "", options, &self.environment).await?
        };
        let stopped = self.environment.begin(&id, start, None).await?;
        self.has_read_untrusted.fetch_or(stopped.is_tainted, Ordering::SeqCst);
        host.report(&stopped, &self.environment)
    }

    /// Deletes the working memory of the task that was made for it.
    pub async fn end(&self) -> Result<()> {
        let Some(task) = &self.own_task else { return Ok(()) };
        let memory =
            self.host.memory(self.options.tenant.as_deref().unwrap_or(DEFAULT_TENANT)).await?;
        memory.end_task(task).await.map(drop)
    }
}
