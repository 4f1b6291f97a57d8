//! Where a run takes place: taking its claim, driving it, and storing its stop.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use super::capacity::Place;
use super::{Control, Recording, Run, Slot, Start, Stop, Tools, drive};
use crate::capability::{Outside, OwnWrites, RunContext};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::memory::{Embedder, Identity};
use crate::model::Model;
use crate::progress::{Follower, Observer, Progress};
use crate::sandbox::LinkedAgent;
use crate::secret::Redactor;
use crate::store::{Batch, Claim, NewRun, Occasion, Patience, Spent, StopCause, Store, StoredRun};
use crate::trace::{self, Journal, Line, Recorder, Tape, Writer};
use crate::vocabulary::{EventType, StopReason};

/// How much of a goal the list of runs has.
const LISTED_GOAL_BYTES: usize = 200;

/// How long a cancellation waits for the store.
pub const CANCEL_PATIENCE: Duration = Duration::from_secs(15);
/// How long a run that a server resumes by itself waits for its turn. It is tried again later.
const RESUME_PATIENCE: Duration = Duration::from_secs(1);

/// The record that takes a stopped run up again.
pub struct Said {
    pub record: (EventType, Value),
    pub occasion: Occasion,
    /// The room that a server has set aside for it.
    pub slot: Option<Slot>,
}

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
    store
        .take_over(stored, false, Occasion::Decision, last, Patience::of(CANCEL_PATIENCE))
        .await
        .map(drop)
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
        let (_place, patience) = self.wait_for_turn(start, None).await?;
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
            self.store.begin_run(listing, writer.take_batch(), patience).await?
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
        self.drive(start, agent, journal, false).await
    }

    /// Goes on with `stored`, whose originals are `recording`, after adding what a person said.
    pub async fn proceed(
        &self,
        stored: &StoredRun,
        recording: Recording,
        agent: Option<&LinkedAgent>,
        Said { record: (kind, said), occasion, slot }: Said,
    ) -> Result<Stopped> {
        self.tools.check_approval(&recording, kind, &said)?;
        let (start, started_at) = (recording.start()?, recording.first()?.at);
        let lost = recording.outage().map_or(Duration::ZERO, |outage| outage.took);
        let spent = Spent { active: stored.spent.active.saturating_sub(lost), ..stored.spent };
        let Recording { id, lines, .. } = recording;
        let (_place, patience) = self.wait_for_turn(&start, slot).await?;

        let said = self.redactor.scrubber().clean(&said);
        let mut writer =
            Writer::new(&id, &start.identity.tenant, self.redactor.clone(), Some(stored));
        let shown = writer.append(stored.summary.steps, 0, kind, None, &said);
        let tape = Tape::new(lines.into_iter().chain([shown.with(said.text().clone())]), false)?;
        let first = Batch { spent, sync: true, ..writer.take_batch() };
        let claim = self.store.take_over(stored, self.served, occasion, first, patience).await?;
        let is_overtaken = claim.is_overtaken;
        let recorder = self.recorder(&id, writer, claim, spent);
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
        self.drive(&start, agent, journal, is_overtaken).await
    }

    /// Also gives what is left of the time that it may wait, for the store and other processes' turns.
    async fn wait_for_turn(
        &self,
        start: &Start,
        slot: Option<Slot>,
    ) -> Result<(Place<'_>, Patience)> {
        let (Control { capacity, interrupted, .. }, identity) = (&*self.control, &start.identity);
        let time = if slot.is_some() { RESUME_PATIENCE } else { start.limits.timeout_s.0 };
        let patience = Patience { stop: Some(interrupted.clone()), ..Patience::of(time) };
        let takes_turns = identity.thread.is_some() && start.eval_case.is_none();
        let mut place = capacity.admit(takes_turns.then(|| identity.owner()), slot)?;
        tokio::select! {
            biased;
            reached = place.reach_the_front() => reached?,
            () = interrupted.cancelled() => return Err(Error::told_to_stop()),
            () = tokio::time::sleep_until(patience.until.into()) => return Err(Error::thread_is_busy()),
        }
        Ok((place, patience.at_least(RESUME_PATIENCE)))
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
        is_overtaken: bool,
    ) -> Result<Stopped> {
        let own_writes = if self.tools.policy.denies_memory_writes() {
            OwnWrites::Denied
        } else if is_overtaken {
            OwnWrites::Quarantined
        } else {
            OwnWrites::Allowed
        };
        let outside = Some(Outside {
            own_writes,
            is_overtaken,
            store: self.store.clone(),
            model: self.model.clone(),
            embedder: self.embedder.clone(),
        });
        let run = Arc::new(RunContext::new(journal, start.identity.clone(), outside));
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

        let stopped = self.record_stop(journal, &stop)?;
        let outage = stopped.original.outage().is_some();
        let has_ended = stop.reason.is_final() && !outage;
        let describe = |last: &mut Batch| {
            last.stop = Some(stop.reason);
            last.cause = outage
                .then_some(StopCause::ModelIsDown)
                .or(stop.host_was_told_to.then_some(StopCause::HostWasToldToStop));
            last.ended_task = Some(start.identity.task.clone())
                .filter(|task| has_ended && *task == journal.run_id);
            // Whoever cancelled it is told so, and counts on it.
            last.sync = stop.reason == StopReason::Cancelled;
        };
        match journal.close(self.control.interrupted.clone(), describe).await {
            Ok(()) => Ok(stopped),
            Err(error) if !journal.is_stored() => Err(Error::Host(
                stop.why
                    .filter(|_| stop.reason == StopReason::Interrupted)
                    .unwrap_or(error.to_string()),
            )),
            Err(_) if stop.reason == StopReason::Interrupted => Ok(stopped),
            // What is not stored did not happen, so even an answer does not count.
            Err(error) => self.record_stop(journal, &error.into()),
        }
    }

    fn record_stop(&self, journal: &Journal, stop: &Stop) -> Result<Stopped> {
        journal.record(0, EventType::Stop, None, stop);
        let (id, records) = (journal.run_id.clone(), journal.records());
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
    async fn a_commit_with_nothing_new_waits_for_those_before_it() {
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
        for kind in [EventType::RunStarted, EventType::HttpSending] {
            journal.record(0, kind, None, &());
            let release = store.stall();
            assert!(journal.commit().now_or_never().is_none());
            assert!(journal.commit().now_or_never().is_none(), "{kind}");
            drop(release);
            journal.commit().await.unwrap();
        }
        assert!(journal.is_stored());
    }
}
