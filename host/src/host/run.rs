//! Starting a run, and going on with one.

use std::sync::Arc;

use super::{Agent, DEFAULT_TENANT, Host, check_name};
use crate::capability::Grants;
use crate::error::{Result, bad_input};
use crate::files::MIB;
use crate::memory::{Budget, Identity};
use crate::model::Model;
use crate::run::{self, AgentVersion, Continuation, Run, Stage, Start, Versions};
use crate::sandbox::{LinkedAgent, Wasm};
use crate::vocabulary::{EventType, Verdict};
use crate::{json, trace};

const MAX_GOAL_MIB: usize = 1;

/// What a run is to do, and for whom.
#[derive(Debug, Clone, Default)]
pub struct RunOptions {
    goal: Option<String>,
    tenant: Option<String>,
    task: Option<String>,
    user: Option<String>,
    eval_case: Option<String>,
}

impl RunOptions {
    /// Absent: the manifest's `goal`.
    pub fn goal(self, goal: impl Into<String>) -> Self {
        Self { goal: Some(goal.into()), ..self }
    }

    /// Absent: [`DEFAULT_TENANT`].
    pub fn tenant(self, tenant: impl Into<String>) -> Self {
        Self { tenant: Some(tenant.into()), ..self }
    }

    /// Absent: the run is its own task, and its working memory ends with it.
    pub fn task(self, task: impl Into<String>) -> Self {
        Self { task: Some(task.into()), ..self }
    }

    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    pub(crate) fn eval_case(self, id: &str) -> Self {
        Self { eval_case: Some(id.to_owned()), ..self }
    }
}

impl Host {
    /// Runs an agent to its first stop, and stores the run.
    ///
    /// An error means that the run did not start. The answer and the held calls are as the agent gave
    /// them, and the events are masked.
    pub async fn run(&self, agent: &Agent, options: RunOptions) -> Result<Run> {
        let (id, stage) = (run::new_run_id(), self.stage(&agent.linked, None).await?);
        let start = self.start(&id, &agent.linked, options, &stage)?;
        self.memory(&start.identity.tenant).await?;
        self.keep(agent).await?;
        stage.begin(id, &start, &agent.linked).await?.to_run()
    }

    /// Goes on with a run that is blocked or was interrupted, in this process or any other.
    ///
    /// The run keeps its agent, grants and limits. Tools, policy and the model are today's. An error
    /// means that nothing was changed. To resume a run that needs no resuming returns it as it stands.
    pub async fn proceed(&self, run: &str, continuation: Continuation) -> Result<Run> {
        let stored = self.store().await?.run(run).await?;
        if let Some(case) = &stored.summary.eval_case {
            let id = &stored.summary.run_id;
            return Err(bad_input!(
                "run {id} is of the eval case `{case}`, so it can't go on. Give the case its `approvals`"
            ));
        }
        let recording = self.unsealed(&stored).await?;
        let Some(said) = continuation.to_record(&recording)? else {
            return recording.to_run(&trace::masked(&stored.records));
        };
        let start = recording.start()?;
        let wasm = Wasm::new(&start.agent.name, self.recorded_agent(&stored).await?);
        let agent = self.link_as_recorded(wasm, &start).await?;
        self.stage(&agent, None).await?.proceed(&stored, recording, &agent, said).await?.to_run()
    }

    pub(super) async fn link_as_recorded(&self, wasm: Wasm, start: &Start) -> Result<LinkedAgent> {
        let grants = Grants::parse(&self.0.capabilities, &start.agent.grants)?;
        let remedy = |_: &[&str]| {
            "It gets the grants that the run was recorded with, and no more".to_owned()
        };
        self.sandbox().await?.link_agent(wasm, grants, remedy).await
    }

    /// The project's own stage, with another model if one is given. The project's model is set up only
    /// for a run that can call it, so no other needs its key.
    pub(crate) async fn stage(
        &self,
        agent: &LinkedAgent,
        mut model: Option<Arc<Model>>,
    ) -> Result<Stage> {
        let tools = self.tools().await?.clone();
        if model.is_none() && (agent.uses_model || tools.toolbox.uses_model) {
            model = Some(self.model().await?.clone());
        }
        if let Some(Err(unset_key)) = self.0.embedder.as_ref().map(|it| &it.headers) {
            return Err(unset_key.clone());
        }
        Ok(Stage {
            embedder: self.0.embedder.clone(),
            store: self.store().await?.clone(),
            redactor: self.redactor().await?.clone(),
            tools,
            model,
            observer: self.0.observer.clone(),
            interrupt: self.0.interrupt.clone(),
        })
    }

    /// Has the store keep the agent's component, for continuing and replaying its runs.
    pub(crate) async fn keep(&self, agent: &Agent) -> Result<()> {
        let (store, wasm) = (self.store().await?, &agent.linked.wasm);
        let keep = || store.keep_component(&wasm.digest, wasm.bytes.clone());
        agent.kept.get_or_try_init(keep).await.copied()
    }

    /// A new run's first record.
    pub(crate) fn start(
        &self,
        id: &str,
        agent: &LinkedAgent,
        options: RunOptions,
        stage: &Stage,
    ) -> Result<Start> {
        let tools = &stage.tools;
        let manifest = &self.0.manifest;
        let goal =
            options.goal.or_else(|| manifest.goal.clone()).filter(|goal| !goal.trim().is_empty());
        let goal = goal.ok_or_else(|| {
            bad_input!("the run has no goal. Pass --goal, or set `goal` in the manifest")
        })?;
        if goal.len() > MAX_GOAL_MIB * MIB {
            return Err(bad_input!(
                "the goal is longer than the limit of {MAX_GOAL_MIB} MiB. Give the text to the agent through a tool"
            ));
        }
        for (what, name) in
            [("tenant", &options.tenant), ("task", &options.task), ("user", &options.user)]
        {
            name.as_ref().map_or(Ok(()), |name| check_name(what, name))?;
        }

        let allowed =
            tools.toolbox.iter().filter(|tool| tools.policy.judge(tool).0 != Verdict::Deny);
        let start = Start {
            goal,
            eval_case: options.eval_case,
            manifest: manifest.path().map(|path| path.to_string_lossy().into_owned()),
            instructions: manifest.agent.instructions.clone(),
            identity: Identity {
                tenant: options.tenant.unwrap_or_else(|| DEFAULT_TENANT.to_owned()),
                task: options.task.unwrap_or_else(|| id.to_owned()),
                user: options.user,
                scopes: manifest.memory.scopes.clone(),
            },
            agent: AgentVersion { name: agent.wasm.name.clone(), grants: agent.grants.names() },
            tools: allowed.map(|tool| tool.spec.clone()).collect(),
            packet: Budget {
                entries: manifest.memory.packet_entries,
                tokens: manifest.memory.packet_tokens,
            },
            limits: manifest.limits.clone(),
            seed: format!("{:032x}{:032x}", rand::random::<u128>(), rand::random::<u128>()),
            versions: Versions {
                bulkhead: env!("CARGO_PKG_VERSION").to_owned(),
                agent: agent.wasm.digest.to_string(),
                instructions: json::digest(manifest.agent.instructions.as_bytes()),
                tools: tools
                    .toolbox
                    .iter()
                    .map(|tool| (tool.spec.name.clone(), tool.version.to_string()))
                    .collect(),
                tool_schemas: json::digest_of(
                    &tools.toolbox.iter().map(|tool| &tool.spec).collect::<Vec<_>>(),
                ),
                policy: json::digest_of(&tools.policy),
                model: stage.model.as_deref().map(Model::version),
            },
        };
        // The agent gets what is recorded, which is without known secrets.
        let mut data = json::to_value(&start);
        self.0.scrubber.json(&mut data);
        trace::read(EventType::RunStarted, data)
    }
}
