//! Where a run takes place: taking its claim, driving it, and storing its stop.

use std::pin::Pin;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::watch;

use super::{Recording, Run, Start, Stop, Tools, drive};
use crate::capability::{Outside, RunContext};
use crate::error::Result;
use crate::json;
use crate::memory::{Embedder, Identity};
use crate::model::Model;
use crate::progress::{Observer, Progress};
use crate::sandbox::LinkedAgent;
use crate::secret::Redactor;
use crate::store::{Batch, Claim, NewRun, Spent, Store, StoredRun};
use crate::trace::{self, Event, Journal, Line, Recorder, Tape, Writer};
use crate::vocabulary::{EventType, StopReason};

/// How much of a goal the list of runs has.
const LISTED_GOAL_BYTES: usize = 200;

/// The project's own store, tools and model, or an eval case's.
pub struct Stage {
    pub store: Store,
    pub redactor: Arc<Redactor>,
    pub tools: Arc<Tools>,
    pub model: Option<Arc<Model>>,
    pub embedder: Option<Arc<Embedder>>,
    pub observer: Observer,
    pub interrupt: Interrupt,
}

/// Tells runs to stop.
#[derive(Clone, Default)]
pub struct Interrupt(watch::Sender<bool>);

/// A run that has come to a stop.
pub struct Stopped {
    pub original: Recording,
    masked: Vec<Line>,
}

impl Stopped {
    pub fn to_run(&self) -> Result<Run> {
        self.original.to_run(&self.masked)
    }
}

/// Ten random bytes: short enough to type, and too long to be masked as a card number.
pub fn new_run_id() -> String {
    format!("{:020x}", rand::random::<u128>() >> 48)
}

/// What lists show of a run.
pub fn listing(
    id: &str,
    agent: &str,
    goal: &str,
    identity: &Identity,
    started_at: Timestamp,
    redactor: &Redactor,
) -> NewRun {
    NewRun {
        id: id.to_owned(),
        agent_digest: None,
        eval_case: None,
        agent: redactor.label(agent),
        goal: redactor.label(redactor.excerpt(goal, LISTED_GOAL_BYTES)),
        tenant: redactor.label(&identity.tenant),
        task: (identity.task != id).then(|| redactor.label(&identity.task)),
        user: identity.user.as_deref().map(|user| redactor.label(user)),
        started_at,
    }
}

impl Stage {
    pub async fn begin(&self, id: String, start: &Start, agent: &LinkedAgent) -> Result<Stopped> {
        let mut writer =
            Writer::new(&id, &start.identity.tenant, self.redactor.clone(), Vec::new());
        let first = writer.append(0, 0, EventType::RunStarted, None, json::to_value(start));
        let listing = NewRun {
            agent_digest: Some(agent.wasm.digest.to_string()),
            eval_case: start.eval_case.as_deref().map(|case| self.redactor.label(case)),
            ..listing(
                &id,
                &start.agent.name,
                &start.goal,
                &start.identity,
                first.at,
                &self.redactor,
            )
        };
        let claim = self.store.begin_run(listing, writer.take_batch()).await?;
        let recorder = self.recorder(&id, writer, claim, Spent::default());
        let journal = Journal::new(
            id,
            first.at,
            start.limits.clone(),
            self.redactor.clone(),
            Tape::default(),
            Some(recorder),
        );
        self.drive(start, agent, journal).await
    }

    /// Goes on with `stored`, whose originals are `recording`, after adding what a person said.
    pub async fn proceed(
        &self,
        stored: &StoredRun,
        recording: Recording,
        agent: &LinkedAgent,
        (kind, mut said): (EventType, Value),
    ) -> Result<Stopped> {
        self.tools.check_approval(&recording, kind, &said)?;
        let (start, started_at) = (recording.start()?, recording.first()?.at);
        let Recording { id, lines, .. } = recording;

        self.redactor.scrubber().json(&mut said);
        let mut writer =
            Writer::new(&id, &start.identity.tenant, self.redactor.clone(), stored.records.clone());
        let shown = writer.append(stored.summary.steps, 0, kind, None, said.clone());
        let tape = Tape::new(lines.into_iter().chain([shown.with(json::to_raw(&said))]), false)?;
        let first = Batch { spent: stored.spent, sync: true, ..writer.take_batch() };
        let recorder =
            self.recorder(&id, writer, self.store.take_over(stored, first).await?, stored.spent);
        Event::of(&id, &shown).inspect(|event| (self.observer)(Progress::Event(event)));

        let journal = Journal::new(
            id,
            started_at,
            start.limits.clone(),
            self.redactor.clone(),
            tape,
            Some(recorder),
        );
        self.drive(&start, agent, journal).await
    }

    fn recorder(&self, run_id: &str, writer: Writer, claim: Claim, spent: Spent) -> Recorder {
        (self.observer)(Progress::Run { run_id });
        Recorder { writer, claim, observer: self.observer.clone(), spent }
    }

    async fn drive(&self, start: &Start, agent: &LinkedAgent, journal: Journal) -> Result<Stopped> {
        let outside = Some(Outside {
            store: self.store.clone(),
            model: self.model.clone(),
            embedder: self.embedder.clone(),
        });
        let run = Arc::new(RunContext { journal, identity: start.identity.clone(), outside });
        let journal = &run.journal;
        let mut stop =
            self.interrupt.or(Box::pin(drive(start, agent, &run, Some(&self.tools)))).await;
        // A run that did not get as far as before has not ended, and must stay open to `resume`.
        if !journal.is_live() && stop.reason != StopReason::Interrupted {
            let why = stop.why.unwrap_or_default();
            stop = Stop::new(StopReason::Interrupted, format!("while catching up, {why}"));
        }

        let id = journal.run_id.clone();
        let ended_task = (start.identity.task == id && stop.reason.is_final()).then(|| id.clone());
        journal.record(0, EventType::Stop, None, &stop);
        let closed = journal.close(stop.reason, ended_task).await;
        // What is not stored did not happen, so even an answer does not count.
        if let (Err(error), false) = (closed, stop.reason == StopReason::Interrupted) {
            stop = error.into();
            journal.record(0, EventType::Stop, None, &stop);
        }

        let records = journal.records();
        let lines = trace::originals(&id, &records, &self.redactor)?;
        let original = Recording { id, stop_reason: Some(stop.reason), lines };
        Ok(Stopped { original, masked: trace::masked(&records) })
    }
}

impl Interrupt {
    pub fn raise(&self) {
        self.0.send_replace(true);
    }

    pub fn is_raised(&self) -> bool {
        *self.0.borrow()
    }

    /// The run's own stop, unless this is raised first.
    pub async fn or(&self, driving: Pin<Box<impl Future<Output = Stop>>>) -> Stop {
        let mut raised = self.0.subscribe();
        let told = || Stop::new(StopReason::Interrupted, "the host was told to stop");
        tokio::select! {
            biased;
            _ = raised.wait_for(|yes| *yes) => told(),
            stop = driving => stop,
        }
    }
}
