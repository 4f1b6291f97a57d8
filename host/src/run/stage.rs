//! Where a run takes place: taking its claim, driving it, and storing its stop.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;

use super::control::Floor;
use super::{Control, Recording, Run, Start, Stop, Tools, drive};
use crate::capability::{Outside, RunContext};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::memory::{Embedder, Identity};
use crate::model::Model;
use crate::progress::{Follower, Observer, Progress};
use crate::sandbox::LinkedAgent;
use crate::secret::Redactor;
use crate::store::{Batch, Claim, NewRun, Spent, Store, StoredRun};
use crate::trace::{self, Journal, Line, Recorder, Tape, Writer};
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
    pub observer: Option<Observer>,
    pub follower: Follower,
    pub control: Arc<Control>,
    /// Whether a server that starts is to resume the run.
    pub served: bool,
}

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

pub fn is_run_id(text: &str) -> bool {
    text.len() == 20 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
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
        thread: identity.thread.as_deref().map(|thread| redactor.label(thread)),
        labels: BTreeMap::new(),
        owner: identity.owner(),
        request: None,
        served: false,
        started_at,
    }
}

/// Stores the stop of a run that nobody is driving. That takes no agent, no tool and no key but the
/// sealing key.
pub async fn end(
    store: &Store,
    redactor: &Arc<Redactor>,
    stored: &StoredRun,
    start: &Start,
    stop: &Stop,
) -> Result<()> {
    let id = &stored.summary.run_id;
    let mut writer = Writer::new(id, &start.identity.tenant, redactor.clone(), Some(stored));
    writer.append(stored.summary.steps, 0, EventType::Stop, None, &redactor.scrubber().clean(stop));
    let ended_task = (start.identity.task == *id).then(|| id.clone());
    let last = Batch {
        spent: stored.spent,
        sync: true,
        stop: Some(stop.reason),
        ended_task,
        ..writer.take_batch()
    };
    store.take_over(stored, false, last).await.map(drop)
}

impl Stage {
    /// A run that is one call has no agent.
    pub async fn begin(
        &self,
        id: String,
        start: &Start,
        agent: Option<&LinkedAgent>,
    ) -> Result<Stopped> {
        let (redactor, clean) = (&self.redactor, self.redactor.scrubber().clean(start));
        // The agent gets what is recorded, which is without known secrets.
        let reread: Start;
        let start = if clean.has_changed {
            let unrecorded = start.unrecorded.clone();
            reread = Start { unrecorded, ..trace::read(EventType::RunStarted, clean.text())? };
            &reread
        } else {
            start
        };
        let _floor = self.wait_for_turn(start).await?;
        let mut writer = Writer::new(&id, &start.identity.tenant, redactor.clone(), None);
        let first = writer.append(0, 0, EventType::RunStarted, None, &clean);
        let listing = NewRun {
            agent_digest: agent.map(|agent| agent.wasm.digest.to_string()),
            eval_case: start.eval_case.as_deref().map(|case| redactor.label(case)),
            labels: start
                .labels
                .iter()
                .map(|(name, value)| (name.clone(), redactor.label(value)))
                .collect(),
            request: start.unrecorded.request,
            served: self.served,
            ..listing(&id, &start.agent.name, &start.goal, &start.identity, first.at, redactor)
        };
        // Its first commit stores it, unless someone is told of it, or it may be looked for before that.
        let is_awaited = self.observer.is_some() || self.follower.observer.is_some();
        let is_named =
            listing.request.is_some() || listing.thread.is_some() || listing.user.is_some();
        let claim = if is_awaited || is_named {
            self.claim(start, self.store.begin_run(listing, writer.take_batch())).await?
        } else {
            self.store.begin_run_later(listing)
        };
        let recorder = self.recorder(&id, writer, claim, Spent::default());
        let journal = Journal::new(
            id,
            first.at,
            start.limits.clone(),
            redactor.clone(),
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
        agent: Option<&LinkedAgent>,
        (kind, said): (EventType, Value),
    ) -> Result<Stopped> {
        self.tools.check_approval(&recording, kind, &said)?;
        let (start, started_at) = (recording.start()?, recording.first()?.at);
        let Recording { id, lines, .. } = recording;
        let _floor = self.wait_for_turn(&start).await?;

        let said = self.redactor.scrubber().clean(&said);
        let mut writer =
            Writer::new(&id, &start.identity.tenant, self.redactor.clone(), Some(stored));
        let shown = writer.append(stored.summary.steps, 0, kind, None, &said);
        let tape = Tape::new(lines.into_iter().chain([shown.with(said.text().clone())]), false)?;
        let first = Batch { spent: stored.spent, sync: true, ..writer.take_batch() };
        let claim = self.claim(&start, self.store.take_over(stored, self.served, first)).await?;
        let recorder = self.recorder(&id, writer, claim, stored.spent);
        if let (Some(tell), Some(event)) = (&recorder.observer, Event::of(&id, &shown)) {
            tell(Progress::Event(&event));
        }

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

    async fn wait_for_turn(&self, start: &Start) -> Result<Option<Floor<'_>>> {
        if start.identity.thread.is_none() || start.eval_case.is_some() {
            return Ok(None);
        }
        let floor = self.control.take_the_floor(start.identity.owner());
        let forgotten =
            || Error::Conflict("the user was forgotten while this turn waited".to_owned());
        self.claim(start, async { floor.await.map(Some).ok_or_else(forgotten) }).await
    }

    /// A turn may wait long for the one before it, and gives up if the host is told to stop.
    async fn claim<T>(
        &self,
        start: &Start,
        claiming: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            claimed = claiming => claimed,
            () = self.control.interrupted(), if start.identity.thread.is_some() => {
                Err(Error::Host("the host was told to stop before this turn began".to_owned()))
            }
        }
    }

    fn recorder(&self, run_id: &str, writer: Writer, claim: Claim, spent: Spent) -> Recorder {
        let observer = match (self.observer.clone(), self.follower.observer.clone()) {
            (of_host, None) => of_host,
            (None, own) => own,
            (Some(of_host), Some(own)) => Some(Arc::new(move |progress: Progress| {
                if !matches!(progress, Progress::Text { .. }) {
                    of_host(progress);
                }
                own(progress);
            }) as Observer),
        };
        observer.as_ref().inspect(|tell| tell(Progress::Run { run_id }));
        Recorder { writer, claim, observer, wants_text: self.follower.wants_text, spent }
    }

    async fn drive(
        &self,
        start: &Start,
        agent: Option<&LinkedAgent>,
        journal: Journal,
    ) -> Result<Stopped> {
        let outside = Some(Outside {
            store: self.store.clone(),
            model: self.model.clone(),
            embedder: self.embedder.clone(),
        });
        let run = Arc::new(RunContext { journal, identity: start.identity.clone(), outside });
        let journal = &run.journal;
        let driving = Box::pin(drive(start, agent, &run, Some(&self.tools)));
        let mut stop = tokio::select! {
            biased;
            stop = self.control.watch(journal, driving) => stop,
            Err(error) = journal.commit_if_unstored() => error.into(),
        };
        // A run that did not get as far as before has not ended, and must stay open to `resume`.
        if !journal.is_live()
            && !matches!(stop.reason, StopReason::Interrupted | StopReason::Cancelled)
        {
            let why = stop.why.unwrap_or_default();
            stop = Stop::new(StopReason::Interrupted, format!("while catching up, {why}"));
        }

        let id = journal.run_id.clone();
        let ended_task = (start.identity.task == id && stop.reason.is_final()).then(|| id.clone());
        journal.record(0, EventType::Stop, None, &stop);
        let closed = journal.close(stop.reason, ended_task).await;
        // What is not stored did not happen, so even an answer does not count.
        if let Err(error) = closed {
            if stop.reason != StopReason::Interrupted {
                stop = error.into();
                journal.record(0, EventType::Stop, None, &stop);
            }
            if !journal.is_stored() {
                return Err(Error::Host(stop.why.unwrap_or_default()));
            }
        }

        let records = journal.records();
        let lines = trace::originals(&id, &records, &self.redactor)?;
        let original = Recording { id, stop_reason: Some(stop.reason), lines };
        Ok(Stopped { original, masked: trace::masked(&records) })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::manifest::Limits;
    use crate::secret::SealingKey;

    #[tokio::test]
    async fn a_commit_with_nothing_new_waits_for_the_first_one() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).await.unwrap();
        let redactor =
            Arc::new(Redactor::new(Arc::default(), Arc::default(), SealingKey::throwaway()));
        let (id, now) = (new_run_id(), Timestamp::now());
        let identity = Identity {
            tenant: "t".into(),
            task: id.clone(),
            user: None,
            thread: None,
            scopes: Vec::new(),
        };
        let recorder = Recorder {
            writer: Writer::new(&id, "t", redactor.clone(), None),
            claim: store.begin_run_later(listing(&id, "agent", "goal", &identity, now, &redactor)),
            observer: None,
            wants_text: false,
            spent: Spent::default(),
        };
        let journal =
            Journal::new(id, now, Limits::default(), redactor, Tape::default(), Some(recorder));
        journal.record(0, EventType::RunStarted, None, &());

        let release = store.stall();
        assert!(journal.commit().now_or_never().is_none());
        assert!(journal.commit().now_or_never().is_none());
        drop(release);
        journal.commit().await.unwrap();
        assert!(journal.is_stored());
    }
}
