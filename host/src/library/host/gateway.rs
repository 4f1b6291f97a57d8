//! The project's tools for agents that run elsewhere. Each call is a run of its own, with no agent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::options::check_goal;
use super::{AgentOptions, Host, NewToken, RunOptions};
use crate::base::error::{Error, Result, bad_input};
use crate::base::names;
use crate::base::run_error::RunError;
use crate::base::types::{StopReason, ToolSpec};
use crate::run::{
    self, CallOutcome, CallStatus, Continuation, Environment, Run, Stopped, TokenScope, Tools,
};
use crate::services::capability::Grants;
use crate::storage::record::{AgentVersion, LoneCall, Start};

pub(super) const CLIENT_GRANTS: &[&str] = &["read-memory"];
/// How often to look whether a pending call has been decided. That may happen in another process.
const POLL: Duration = Duration::from_millis(50);

/// Takes tool calls from any number of agents that run elsewhere.
#[derive(Clone)]
pub struct Gateway {
    pub(super) host: Host,
    pub(crate) environment: Environment,
    grants: Grants,
    /// Whether the tools of MCP servers are among them.
    all_tools: bool,
    /// Whether one session has it alone, and so knows all that its calls have read.
    pub(super) is_one_sessions: bool,
}

/// Whose outcomes a caller may see.
#[derive(Clone, Copy)]
pub(super) enum Viewer<'a> {
    Anyone,
    /// One who makes calls with these options.
    Like(&'a RunOptions),
}

/// A call that was made now, or the run that already had its idempotency key.
pub(super) enum Called {
    Now(Stopped),
    Earlier(Box<Run>),
}

impl Host {
    /// Offers every tool, and memory by the manifest's `[agent] grants` as `changes` leaves them. Where
    /// the manifest lists none, that is `read-memory`.
    pub async fn gateway(&self, changes: &AgentOptions) -> Result<Gateway> {
        let (manifest, table) = (self.manifest(), &self.0.capabilities);
        let grants = match &manifest.agent.grants {
            Some(names) => Grants::from_manifest(table, manifest, names)?,
            None => Grants::parse(table, CLIENT_GRANTS)?,
        };
        self.gateway_with(grants.changed(table, &changes.granted, &changes.revoked)?, true).await
    }

    pub(super) async fn gateway_with(&self, grants: Grants, all_tools: bool) -> Result<Gateway> {
        let own =
            if all_tools { self.tools().await? } else { self.tools_without_servers().await? };
        let toolbox = own.toolbox.with_memory(&grants, self.sandbox().await?)?.without_dialogue();
        let tools = Arc::new(Tools::new(Arc::new(toolbox), own.policy.clone()));
        let environment = self.environment_with(tools, false, None).await?;
        Ok(Gateway { host: self.clone(), environment, grants, all_tools, is_one_sessions: false })
    }
}

impl Gateway {
    /// Those that policy could let run, without their bound arguments.
    pub fn tools(&self) -> Arc<[ToolSpec]> {
        self.environment.tools.offered()
    }

    /// `arguments` is JSON text, and the options' goal is what the user asked for. The same call while it waits gives the same pending outcome.
    pub async fn call(
        &self,
        tool: &str,
        arguments: &str,
        options: RunOptions,
    ) -> Result<CallOutcome, RunError> {
        let called = self.run_call(tool, arguments, options.clone(), false).await?;
        self.outcome_of(called, Viewer::Like(&options)).await
    }

    /// How a call stands. If it is pending, this waits up to `wait` for that to change.
    pub async fn outcome(
        &self,
        run: &str,
        scope: Option<&TokenScope>,
        wait: Duration,
    ) -> Result<CallOutcome, RunError> {
        let options = scope.map(|scope| RunOptions::default().within(scope));
        self.wait_for(run, options.as_ref().map_or(Viewer::Anyone, Viewer::Like), wait).await
    }

    /// It lasts for `life`, also past a restart, or until its user is forgotten.
    pub async fn make_token(&self, scope: &TokenScope, life: Duration) -> Result<NewToken> {
        let toolbox = &self.environment.tools.toolbox;
        if let Some(name) = scope.tools.iter().flatten().find(|name| !toolbox.may_have(name)) {
            return Err(bad_input!(
                "`tools` names `{name}`, which is not a tool. {}",
                names::suggest(name, toolbox.names())
            ));
        }
        scope.plan.iter().try_for_each(|plan| plan.check(toolbox)).map_err(Error::Input)?;
        scope.goal.as_deref().map(check_goal).transpose()?;
        self.host.store_token(scope, life).await
    }

    /// The first record of a call's run. `is_tainted` says that its caller has read untrusted content.
    pub(crate) async fn start(
        &self,
        id: &str,
        (tool, arguments): (&str, &str),
        options: RunOptions,
        is_tainted: bool,
    ) -> Result<Start, RunError> {
        let (host, environment) = (&self.host, &self.environment);
        let client = AgentVersion {
            name: "a gateway's client".to_owned(),
            grants: self.grants.names(),
            memory_tools: false,
        };
        let goal = options.goal.clone();
        if let Some(goal) = &goal {
            check_goal(goal)?;
            options.check_may_brief()?;
        }
        let mut start =
            host.start(id, client, "", options.goal(format!("call {tool}")), environment).await?;
        start.call = Some(LoneCall {
            tool: host.scrub(tool),
            arguments: host.scrub(arguments),
            all_tools: self.all_tools,
        });
        // No agent is told of the others, and there may be hundreds.
        start.tools = start.tools.iter().filter(|it| it.name == tool).cloned().collect();
        (start.identity.is_call, start.unvetted) = (true, true);
        start.brief.goal = start.brief.goal.or(goal);
        let shares_taint = start.identity.thread.is_some() || !self.is_one_sessions;
        let (owner, of_eval) = (start.identity.owner(), start.eval_case.is_some());
        start.untrusted =
            is_tainted || (shares_taint && environment.store.is_tainted(owner, of_eval).await?);
        Ok(start)
    }

    pub(super) async fn run_call(
        &self,
        tool: &str,
        arguments: &str,
        options: RunOptions,
        is_tainted: bool,
    ) -> Result<Called, RunError> {
        let (id, host) = (run::new_run_id(), &self.host);
        let environment = options.environment(self.environment.clone(), Some((tool, arguments)))?;
        let in_set_up = TokenScope::not_its_fault(options.scope.as_ref());
        let start = self.start(&id, (tool, arguments), options, is_tainted).await?;
        if let Some(first) = host.first_of_request(&environment).await? {
            return Ok(Called::Earlier(first.into()));
        }
        host.ready_memory(&start.identity.tenant).await.map_err(in_set_up)?;
        match environment.begin(&id, start, None).await {
            Err(taken @ RunError::Other(Error::Conflict(_))) => host
                .first_of_request(&environment)
                .await?
                .map(|it| Called::Earlier(it.into()))
                .ok_or(taken),
            stopped => Ok(Called::Now(stopped?)),
        }
    }

    pub(super) async fn outcome_of(
        &self,
        called: Called,
        viewer: Viewer<'_>,
    ) -> Result<CallOutcome, RunError> {
        let outcome = match called {
            Called::Now(stopped) => {
                self.host.report(&stopped, &self.environment)?;
                CallOutcome { is_tainted: stopped.is_tainted, ..stopped.original.call_outcome() }
            }
            Called::Earlier(run) => self.stored(&run.run_id, viewer).await?.0,
        };
        self.or_what_it_repeats(outcome, viewer).await
    }

    /// A repeat stands as the first call does, if that was one of a gateway's and the caller may see it.
    async fn or_what_it_repeats(
        &self,
        outcome: CallOutcome,
        viewer: Viewer<'_>,
    ) -> Result<CallOutcome, RunError> {
        let Some(first) = &outcome.repeats else { return Ok(outcome) };
        match self.stored(first, viewer).await {
            Err(RunError::NoSuchRun { .. }) => Ok(outcome),
            found => Ok(found?.0),
        }
    }

    pub(super) async fn wait_for(
        &self,
        run: &str,
        viewer: Viewer<'_>,
        wait: Duration,
    ) -> Result<CallOutcome, RunError> {
        let (started, store) = (Instant::now(), &self.environment.store);
        let mut run = self.or_what_it_repeats(self.stored(run, viewer).await?.0, viewer).await?;
        while run.status == CallStatus::Pending && started.elapsed() < wait {
            let (outcome, records) = self.stored(&run.run_id, viewer).await?;
            while outcome.status == CallStatus::Pending
                && started.elapsed() < wait
                && store.records_of(&run.run_id).await? == Some(records)
            {
                tokio::time::sleep(POLL.min(wait.saturating_sub(started.elapsed()))).await;
            }
            run =
                self.or_what_it_repeats(self.stored(&run.run_id, viewer).await?.0, viewer).await?;
        }
        Ok(run)
    }

    /// Also gives how many records its run has.
    async fn stored(&self, run: &str, viewer: Viewer<'_>) -> Result<(CallOutcome, u32), RunError> {
        let (host, missing) = (&self.host, || self.host.no_such_run(run));
        let is_seen = |start: &Start| match viewer {
            Viewer::Anyone => true,
            Viewer::Like(options) => options.may_see(start),
        };
        match host.start_of(run).await {
            Ok(Some(start)) if start.call.is_some() && is_seen(&start) => {}
            Ok(_) | Err(Error::NotFound(_)) => return Err(missing()),
            Err(other) => return Err(other.into()),
        }
        let mut stored = self.environment.store.run(run).await?;
        if stored.summary.stop_reason == Some(StopReason::Interrupted) {
            self.resume(run).await;
            stored = self.environment.store.run(run).await?;
        }
        let recording = host.scrubbed(host.unsealed(&stored).await?)?;
        let outcome =
            CallOutcome { is_tainted: stored.counts.untrusted, ..recording.call_outcome() };
        Ok((outcome, stored.summary.records))
    }

    /// No server may be up to resume a call whose process died. One that can't go on stays pending.
    async fn resume(&self, run: &str) {
        let (host, run) = (self.host.clone(), run.to_owned());
        // A task of its own, so that a caller who leaves cuts no write short.
        let resuming = tokio::spawn(async move {
            let retry = Continuation::retry(None).by("a request for its outcome");
            Box::pin(host.for_own_run(&run).await?.try_proceed(&run, retry)).await
        });
        drop(resuming.await);
    }
}
