//! What a host gives the runs that its agents delegate to.

use crate::storage::journal::{Span, span_id};
use std::sync::Arc;

use super::agent::Reach;
use super::{Host, RunOptions};
use crate::base::error::{Result, bad_input};
use crate::base::run_error::RunError;
use crate::run::{Environment, Stopped, Team};
use crate::services::capability::Grants;
use crate::services::sandbox::{LinkedAgent, Wasm};
use crate::storage::record::{Delegated, Parent, Start};
use crate::storage::store::StoredRun;

/// The W3C trace context of a run's call. A child's spans go under that.
fn span_of_call(run_id: &str, callers: Option<&str>, call_id: &str) -> String {
    let (own, number) =
        (blake3::hash(run_id.as_bytes()).to_hex(), call_id.trim_start_matches("call_").parse());
    let part = |place| callers.and_then(|it| it.trim().split('-').nth(place));
    let span = span_id(run_id, Span::Call, number.unwrap_or_default());
    format!("00-{}-{span}-{}", part(1).unwrap_or(&own[..32]), part(3).unwrap_or("01"))
}

/// A project's first host, and the one of its tree whose delegates these are.
struct Delegates {
    root: Host,
    of: Host,
}

impl Delegates {
    fn host(&self, child: &Delegated) -> Result<&Host> {
        let gone = || {
            bad_input!(
                "the manifest no longer has an agent named `{}`. Put it back, or cancel the run",
                child.tool
            )
        };
        self.of.0.delegates.get(&child.tool).ok_or_else(gone)
    }

    async fn environment(
        &self,
        above: &Environment,
        child: &Delegated,
        agent: &LinkedAgent,
    ) -> Result<Environment> {
        let host = self.host(child)?;
        let own =
            host.environment(Some(agent), above.cast.scripts.get(&child.tool).cloned()).await?;
        let team = Arc::new(Self { root: self.root.clone(), of: host.clone() });
        above.over(Environment { team, ..own }, child)
    }
}

#[async_trait::async_trait]
impl Team for Delegates {
    async fn hire(
        &self,
        above: &Environment,
        (parents_id, parent): (&str, &Start),
        child: &Delegated,
    ) -> Result<(Environment, LinkedAgent, Start), RunError> {
        let (host, table, identity) =
            (self.host(child)?, &self.of.0.capabilities, &parent.identity);
        let is_under_policy = parent.agent.memory_tools || parent.call.is_some();
        let reach = Reach { grants: Grants::parse(table, &parent.agent.grants)?, is_under_policy };
        let agent = host.agent_under(&reach).await?;
        let agent =
            if identity.only_tools.is_some() { host.confined(&agent).await? } else { &agent };
        let environment = self.environment(above, child, &agent.linked).await?;
        // An eval case brings its own memory.
        if parent.eval_case.is_none() {
            // A tenant's entries have one usual language, and that is the root's.
            host.seeded_memory_in(&identity.tenant, None).await?;
            host.follow_folders().await?;
        }
        host.keep(agent).await?;

        let (linked, context) = (agent.linked.clone(), identity.context.clone());
        let options = RunOptions { context, ..RunOptions::default() }.goal(&child.tool);
        let mut start = host
            .start(
                &child.child_run_id,
                linked.version(),
                &linked.wasm.digest,
                options,
                &environment,
            )
            .await?;
        let (reads, writes) =
            (reach.imports().readable_tiers(table), reach.imports().writable_tiers());
        start.parent = Some(Parent { reads, writes, ..Parent::default() }.into());
        start.traceparent =
            Some(span_of_call(parents_id, parent.traceparent.as_deref(), &child.call_id));
        Ok((environment, linked, start))
    }

    async fn recall(
        &self,
        above: &Environment,
        child: &Delegated,
        stored: &StoredRun,
        start: &Start,
    ) -> Result<(Environment, LinkedAgent)> {
        let host = self.host(child)?;
        let agent = host
            .link_as_recorded(
                Wasm::new(&start.agent.name, host.recorded_agent(stored).await?),
                start,
            )
            .await?;
        Ok((self.environment(above, child, &agent).await?, agent))
    }

    fn report(&self, stopped: &Stopped, environment: &Environment) {
        drop(self.root.report(stopped, environment));
    }
}

impl Host {
    pub(super) fn team(&self) -> Arc<dyn Team> {
        Arc::new(Delegates { root: self.clone(), of: self.clone() })
    }

    /// Sets up each delegate's agent and model, so that a fault in one shows before its first call.
    pub(super) async fn prepare_delegates(&self, agent: &LinkedAgent) -> Result<()> {
        let reach = Reach { grants: agent.grants.clone(), is_under_policy: agent.memory_tools };
        for delegate in self.0.delegates.values() {
            let agent = delegate.agent_under(&reach).await?.linked;
            delegate.output_schema().await?;
            delegate.environment(Some(&agent), None).await?;
            Box::pin(delegate.prepare_delegates(&agent)).await?;
        }
        Ok(())
    }
}
