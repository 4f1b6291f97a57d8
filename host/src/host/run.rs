//! Starting a run, and going on with one.

use std::sync::Arc;

use super::{Agent, DEFAULT_TENANT, Host, check_name};
use crate::capability::{Grants, Outside, RunContext};
use crate::error::{Result, bad_input};
use crate::files::MIB;
use crate::json;
use crate::memory::Identity;
use crate::model::Model;
use crate::progress::Progress;
use crate::run::{self, AgentVersion, Continuation, Recording, Run, Start, Stop, Tools, Versions};
use crate::sandbox::{LinkedAgent, Wasm};
use crate::store::{Batch, NewRun, Spent};
use crate::trace::{self, Event, Journal, Recorder, Tape, Writer};
use crate::vocabulary::{EventType, StopReason, Verdict};

const MAX_GOAL_MIB: usize = 1;
/// How much of a goal the list of runs has.
const LISTED_GOAL_BYTES: usize = 200;

/// What a run is to do, and for whom.
#[derive(Debug, Clone, Default)]
pub struct RunOptions {
    goal: Option<String>,
    tenant: Option<String>,
    task: Option<String>,
    user: Option<String>,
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
}

impl Host {
    /// Runs an agent to its first stop, and stores the run.
    ///
    /// An error means that the run did not start. The answer and the held calls are as the agent gave
    /// them, and the events are masked.
    pub async fn run(&self, agent: &Agent, options: RunOptions) -> Result<Run> {
        let id = format!("{:020x}", rand::random::<u128>() >> 48);
        let (tools, model) = self.tools_and_model(&agent.linked).await?;
        let start = self.start(&id, &agent.linked, options, tools, model.as_deref())?;
        let Identity { tenant, task, user, .. } = &start.identity;
        self.memory(tenant).await?;

        let (store, redactor, wasm) =
            (self.store().await?, self.redactor().await?, &agent.linked.wasm);
        agent
            .kept
            .get_or_try_init(|| store.keep_component(&wasm.digest, wasm.bytes.clone()))
            .await?;
        let mut writer = Writer::new(&id, tenant, redactor.clone(), Vec::new());
        let first = writer.append(0, 0, EventType::RunStarted, None, json::to_value(&start));
        let listing = NewRun {
            id: id.clone(),
            agent_digest: wasm.digest.to_string(),
            agent: redactor.label(&start.agent.name),
            goal: redactor.label(redactor.excerpt(&start.goal, LISTED_GOAL_BYTES)),
            tenant: redactor.label(tenant),
            task: (*task != id).then(|| redactor.label(task)),
            user: user.as_deref().map(|user| redactor.label(user)),
            started_at: first.at,
        };
        let claim = store.begin_run(listing, writer.take_batch()).await?;
        (self.0.observer)(Progress::Run { run_id: &id });

        let recorder =
            Recorder { writer, claim, observer: self.0.observer.clone(), spent: Spent::default() };
        let journal = Journal::new(
            id,
            first.at,
            start.limits.clone(),
            redactor.clone(),
            Tape::default(),
            Some(recorder),
        );
        self.drive(&start, &agent.linked, journal, tools, model).await
    }

    /// Goes on with a run that is blocked or was interrupted, in this process or any other.
    ///
    /// The run keeps its agent, grants and limits. Tools, policy and the model are today's. An error
    /// means that nothing was changed. To resume a run that needs no resuming returns it as it stands.
    pub async fn proceed(&self, run: &str, continuation: Continuation) -> Result<Run> {
        let (store, redactor) = (self.store().await?, self.redactor().await?);
        let stored = store.run(run).await?;
        let recording = self.unsealed(&stored).await?;
        let Some((kind, mut data)) = continuation.to_record(&recording)? else {
            return recording.to_run(&trace::masked(&stored.records));
        };
        let (id, start) = (recording.id.clone(), recording.start()?);
        let wasm = Wasm::new(&start.agent.name, store.component(&stored.agent_digest).await?);
        let agent = self.link_as_recorded(wasm, &start).await?;
        let (tools, model) = self.tools_and_model(&agent).await?;
        tools.check_approval(&recording, kind, &data)?;

        self.0.scrubber.json(&mut data);
        let mut writer =
            Writer::new(&id, &start.identity.tenant, redactor.clone(), stored.records.clone());
        let shown = writer.append(stored.summary.steps, 0, kind, None, data.clone());
        let started_at = recording.first()?.at;
        let tape =
            Tape::new(recording.lines.into_iter().chain([shown.with(json::to_raw(&data))]), false)?;
        let claim = store
            .take_over(&stored, Batch { spent: stored.spent, sync: true, ..writer.take_batch() })
            .await?;
        (self.0.observer)(Progress::Run { run_id: &id });
        Event::of(&id, &shown).inspect(|event| (self.0.observer)(Progress::Event(event)));

        let recorder =
            Recorder { writer, claim, observer: self.0.observer.clone(), spent: stored.spent };
        let journal = Journal::new(
            id,
            started_at,
            start.limits.clone(),
            redactor.clone(),
            tape,
            Some(recorder),
        );
        self.drive(&start, &agent, journal, tools, model).await
    }

    pub(super) async fn link_as_recorded(&self, wasm: Wasm, start: &Start) -> Result<LinkedAgent> {
        let grants = Grants::parse(&self.0.capabilities, &start.agent.grants)?;
        let remedy = |_: &[&str]| {
            "It gets the grants that the run was recorded with, and no more".to_owned()
        };
        self.sandbox().await?.link_agent(wasm, grants, remedy).await
    }

    /// The model is set up only for a run that can call it, so no other needs its key.
    async fn tools_and_model(&self, agent: &LinkedAgent) -> Result<(&Tools, Option<Arc<Model>>)> {
        let tools = self.tools().await?;
        let model = if agent.uses_model || tools.toolbox.uses_model {
            Some(self.model().await?.clone())
        } else {
            None
        };
        Ok((tools, model))
    }

    fn start(
        &self,
        id: &str,
        agent: &LinkedAgent,
        options: RunOptions,
        tools: &Tools,
        model: Option<&Model>,
    ) -> Result<Start> {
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
            instructions: manifest.agent.instructions.clone(),
            identity: Identity {
                tenant: options.tenant.unwrap_or_else(|| DEFAULT_TENANT.to_owned()),
                task: options.task.unwrap_or_else(|| id.to_owned()),
                user: options.user,
                scopes: manifest.memory.scopes.clone(),
            },
            agent: AgentVersion { name: agent.wasm.name.clone(), grants: agent.grants.names() },
            tools: allowed.map(|tool| tool.spec.clone()).collect(),
            packet_entries: manifest.memory.packet_entries,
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
                model: model.map(Model::version),
            },
        };
        // The agent gets what is recorded, which is without known secrets.
        let mut data = json::to_value(&start);
        self.0.scrubber.json(&mut data);
        trace::read(EventType::RunStarted, data)
    }

    async fn drive(
        &self,
        start: &Start,
        agent: &LinkedAgent,
        journal: Journal,
        tools: &Tools,
        model: Option<Arc<Model>>,
    ) -> Result<Run> {
        let outside = Outside { store: self.store().await?.clone(), model };
        let run = Arc::new(RunContext {
            journal,
            identity: start.identity.clone(),
            outside: Some(outside),
        });
        let journal = &run.journal;
        let mut stop = self
            .until_interrupted(run::drive(
                start,
                agent,
                agent.grants.readable_tiers(&self.0.capabilities),
                &run,
                Some(tools),
            ))
            .await;
        // A run that did not get as far as before has not ended, and must stay open to `resume`.
        if !journal.is_live() && stop.reason != StopReason::Interrupted {
            stop = Stop::new(
                StopReason::Interrupted,
                format!("while catching up, {}", stop.why.unwrap_or_default()),
            );
        }

        let is_own_task = start.identity.task == journal.run_id;
        journal.record(0, EventType::Stop, None, &stop);
        let closed = journal
            .close(
                stop.reason,
                (is_own_task && stop.reason.is_final()).then(|| journal.run_id.clone()),
            )
            .await;
        // What is not stored did not happen, so even an answer does not count.
        if let (Err(error), false) = (closed, stop.reason == StopReason::Interrupted) {
            stop = error.into();
            journal.record(0, EventType::Stop, None, &stop);
        }

        let records = journal.records();
        let lines = trace::originals(&journal.run_id, &records, &journal.redactor)?;
        Recording { id: journal.run_id.clone(), stop_reason: Some(stop.reason), lines }
            .to_run(&trace::masked(&records))
    }

    pub(super) async fn until_interrupted(&self, driving: impl Future<Output = Stop>) -> Stop {
        let mut interrupted = self.0.interrupted.subscribe();
        tokio::select! {
            biased;
            _ = interrupted.wait_for(|yes| *yes) => Stop::new(StopReason::Interrupted, "the host was told to stop"),
            stop = Box::pin(driving) => stop,
        }
    }
}
