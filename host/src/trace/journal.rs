//! All that enters or leaves an agent passes through here.
//!
//! While the tape has records, they answer the agent's requests and its deeds are checked against
//! them. When the tape runs out, a run goes live and a replay ends. So starting, continuing and
//! replaying a run are one mechanism.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use tokio_util::sync::CancellationToken;

use super::stopwatch::Stopwatch;
use super::tape::{self, Tape};
use super::{Facts, Halt, Line, Tally, Writer, as_recorded, parse, read};
use crate::error::Result;
use crate::event::Event;
use crate::manifest::{Breach, Limit, Limits};
use crate::progress::{Observer, Progress};
use crate::secret::{Payload, Redactor, Scrubbed};
use crate::store::{Batch, Claim, Entry, Patience, Record, Spent};
use crate::vocabulary::{EventType, Source};

const LONGEST_UNSTORED: Duration = Duration::from_millis(10);
/// How long a commit may wait for the store once the run's time is up.
const LAST_COMMIT: Duration = Duration::from_secs(2);

pub struct Journal {
    pub run_id: String,
    pub limits: Limits,
    pub redactor: Arc<Redactor>,
    /// Held while a write is under way, so that a cancellation leaves none in doubt.
    pub writing: tokio::sync::Mutex<()>,
    observer: Option<Observer>,
    wants_text: bool,
    state: Mutex<State>,
}

/// The right to add to a run. A replay has none.
pub struct Recorder {
    pub writer: Writer,
    pub claim: Claim,
    pub observer: Option<Observer>,
    /// Whether the observer takes the model's text as it comes.
    pub wants_text: bool,
    pub spent: Spent,
}

struct State {
    tape: Tape,
    sink: Option<(Writer, Claim)>,
    step: u32,
    tally: Tally,
    stopwatch: Stopwatch,
    replies_streamed: u32,
    /// When the last host record that the run has passed was first written.
    time: Timestamp,
}

/// What is stored in the same transaction as a record.
#[derive(Default)]
pub struct Effects {
    pub written: Option<Entry>,
    pub read_ids: Vec<String>,
}

impl Effects {
    pub fn reading(read_ids: Vec<String>) -> Self {
        Self { written: None, read_ids }
    }
}

impl Journal {
    pub fn new(
        run_id: String,
        started_at: Timestamp,
        limits: Limits,
        redactor: Arc<Redactor>,
        tape: Tape,
        recorder: Option<Recorder>,
    ) -> Self {
        let wants_text = recorder.as_ref().is_some_and(|it| it.wants_text);
        let (sink, observer, spent) = match recorder {
            Some(Recorder { writer, claim, observer, spent, .. }) => {
                (Some((writer, claim)), observer, spent)
            }
            None => (None, None, Spent::default()),
        };
        let mut stopwatch = Stopwatch::catching_up(spent);
        if tape.is_empty() {
            stopwatch.go_live();
        }
        let state = State {
            tape,
            sink,
            step: 0,
            tally: Tally::default(),
            stopwatch,
            replies_streamed: 0,
            time: started_at,
        };
        Self {
            run_id,
            limits,
            redactor,
            writing: tokio::sync::Mutex::default(),
            observer,
            wants_text,
            state: Mutex::new(state),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// False in a replay.
    pub fn is_recorded(&self) -> bool {
        self.state().sink.is_some()
    }

    /// Whether the store has any of the run.
    pub fn is_stored(&self) -> bool {
        self.state().sink.as_ref().is_some_and(|(_, claim)| claim.is_stored())
    }

    pub fn is_live(&self) -> bool {
        let state = self.state();
        state.sink.is_some() && state.tape.is_empty()
    }

    pub fn begin_step(&self, step: u32) {
        self.state().step = step;
    }

    pub fn tally(&self) -> Tally {
        self.state().tally
    }

    /// The time as the agent knows it, which is the same on every pass through the run.
    pub fn time(&self) -> Timestamp {
        self.state().time
    }

    /// Adds the agent's CPU time, and returns the moment when the run's time will be up.
    pub fn charge(&self, cpu: Duration) -> Result<Instant, Breach> {
        self.state().stopwatch.charge(cpu, &self.limits)
    }

    /// When the run's time will be up.
    pub fn deadline(&self) -> Instant {
        self.state().stopwatch.deadline(&self.limits)
    }

    /// For what the host waits on while no guest is running.
    pub async fn before_deadline<T>(
        &self,
        work: impl Future<Output = Result<T, Halt>>,
    ) -> Result<T, Halt> {
        let in_time = tokio::time::timeout_at(self.deadline().into(), work).await;
        in_time.map_err(|_| self.limits.breach(Limit::Timeout))?
    }

    /// Whether the trace has room for more.
    pub fn check_room(&self) -> Result<(), Breach> {
        self.limits.check(Limit::TraceBytes, self.tally().bytes)
    }

    /// Whether a guest may call one more import.
    pub fn admit_event(&self) -> Result<(), Breach> {
        self.limits.check(Limit::Events, self.tally().events + 1)?;
        self.check_room()
    }

    pub fn waiting_for(&self, what: &str) {
        if let Some(tell) = &self.observer {
            tell(Progress::Waiting(&self.redactor.scrubber().text(what)));
        }
    }

    /// Where to send the text of the agent's next model reply, if anyone wants it as it comes.
    pub fn text_sink(&self, call: u32) -> Option<impl Fn(&str) + Send + Sync> {
        (self.wants_text && call == 0).then(|| {
            let state = &mut *self.state();
            state.replies_streamed += 1;
            let reply = state.replies_streamed;
            move |text: &str| {
                if let Some(tell) = self.observer.as_ref().filter(|_| !text.is_empty()) {
                    tell(Progress::Text { run_id: &self.run_id, reply, text });
                }
            }
        })
    }

    /// For a run that began with untrusted content which no record of its own has.
    pub fn distrust(&self) {
        self.state().tally.untrusted = true;
    }

    /// Something that a guest did, or that follows from what is recorded. It is checked against the
    /// tape, or else recorded. Returns what to use instead of the data, if anything.
    pub fn witness(
        &self,
        call: u32,
        kind: EventType,
        data: &impl Serialize,
    ) -> Result<Option<Arc<RawValue>>, Halt> {
        let data = self.scrubbed(data);
        if self.state().tape.ignores(kind, call) {
            self.state().tally.count(kind, &Facts::default(), 0);
        } else if let Some(recorded) = self.recorded(&[kind], data.text())? {
            // What goes on from here is what a person was shown.
            return Ok(Some(self.scrubbed(&parse::<Value>(&recorded)?).text().clone()));
        } else {
            self.append(call, kind, None, &data, Effects::default());
        }
        Ok(data.has_changed.then(|| data.text().clone()))
    }

    /// Something that enters a guest. The tape answers the request, or else `live` does, and its
    /// reply is recorded. Either way the guest gets the same reply, without known secrets.
    pub async fn exchange<R: Serialize + DeserializeOwned>(
        &self,
        call: u32,
        kind: EventType,
        request: Value,
        live: impl Future<Output = Result<(R, Effects), Halt>>,
    ) -> Result<R, Halt> {
        #[derive(Serialize)]
        struct Exchange<'a, R> {
            #[serde(flatten)]
            request: &'a Value,
            #[serde(flatten)]
            reply: &'a R,
        }

        if !self.is_live()
            && let Some(recorded) = self.recorded(&[kind], self.scrubbed(&request).text())?
        {
            return Ok(read(kind, &recorded.data)?);
        }
        let started = Instant::now();
        let (reply, effects) = live.await?;
        let data = self.scrubbed(&Exchange { request: &request, reply: &reply });
        self.append(call, kind, Some(started.elapsed()), &data, effects);
        Ok(as_recorded(kind, reply, &data)?)
    }

    /// The next record, which must be of one of `kinds` and agree with `request`. None once the run is live.
    pub fn recorded(&self, kinds: &[EventType], request: &RawValue) -> Result<Option<Line>, Halt> {
        if self.is_live() {
            return Ok(None);
        }
        let (state, request) = (&mut *self.state(), read(kinds[0], request)?);
        match state.tape.take(state.step, kinds, &request)? {
            Some(line) => {
                state.pass_again(&line);
                Ok(Some(line))
            }
            None if state.sink.is_some() => Ok(None),
            None => Err(tape::diverged(state.step, None, kinds[0], request)),
        }
    }

    /// The first record that the agent has not come to.
    pub fn next_recorded(&self) -> Option<Line> {
        self.state().tape.front().cloned()
    }

    /// All that the tape has from inside a tool call.
    pub fn recorded_call(&self, call: u32) -> Vec<Line> {
        let state = &mut *self.state();
        std::iter::from_fn(|| {
            let line = state.tape.take_from_call(call)?;
            state.pass_again(&line);
            Some(line)
        })
        .collect()
    }

    /// What a person has said of a call or a question.
    pub fn said<T: DeserializeOwned>(&self, kind: EventType, call_id: &str) -> Result<Option<T>> {
        self.state().tape.said(kind, call_id).map(parse).transpose()
    }

    /// Records what only a live run does. Returns the data without known secrets.
    pub fn record(
        &self,
        call: u32,
        kind: EventType,
        duration: Option<Duration>,
        data: &impl Serialize,
    ) -> Scrubbed {
        let data = self.scrubbed(data);
        self.append(call, kind, duration, &data, Effects::default());
        data
    }

    fn scrubbed(&self, data: &impl Serialize) -> Scrubbed {
        self.redactor.scrubber().clean(data)
    }

    fn append(
        &self,
        call: u32,
        kind: EventType,
        duration: Option<Duration>,
        data: &Scrubbed,
        effects: Effects,
    ) {
        let line = {
            let state = &mut *self.state();

            let Some((writer, _)) = &mut state.sink else { return };
            writer.pending.written.extend(effects.written);
            writer.pending.read_ids.extend(effects.read_ids);
            let line = writer.append(state.step, call, kind, duration, data);
            if tape::is_sequenced(kind, call) {
                state.tally.count(kind, &Facts::of(kind, data.text()), data.text().get().len());
                state.set_time(&line);
            }
            line
        };
        if let Some(tell) = &self.observer
            && let Some(event) = Event::of(&self.run_id, &line)
        {
            tell(Progress::Event(&event));
        }
    }

    /// Stores what has been recorded, so that it survives the death of the process.
    pub async fn commit(&self) -> Result<()> {
        self.commit_with(None, |_| ()).await
    }

    /// Stores a run that goes on for long without a commit, so that others can see it.
    pub async fn commit_if_unstored(&self) -> Result<()> {
        let is_unstored =
            || self.state().sink.as_ref().is_some_and(|(_, claim)| claim.awaits_its_first_batch());
        if is_unstored() {
            tokio::time::sleep(LONGEST_UNSTORED).await;
        }
        if is_unstored() { self.commit().await } else { Ok(()) }
    }

    /// Stores what has been recorded, so that it survives a power cut.
    pub async fn sync(&self) -> Result<()> {
        self.commit_with(None, |batch| batch.sync = true).await
    }

    /// Stores the rest with the stop that `describe` gives it, and gives up the claim.
    pub async fn close(
        &self,
        interrupted: CancellationToken,
        describe: impl FnOnce(&mut Batch),
    ) -> Result<()> {
        self.commit_with(Some(interrupted), describe).await
    }

    async fn commit_with(
        &self,
        stop: Option<CancellationToken>,
        finish: impl FnOnce(&mut Batch),
    ) -> Result<()> {
        let stored = {
            let state = &mut *self.state();
            let Some((writer, claim)) = &mut state.sink else { return Ok(()) };
            let mut batch = Batch {
                spent: state.stopwatch.spent(),
                run_has_written: state.tally.writes > 0,
                ..writer.take_batch()
            };
            finish(&mut batch);
            let until = state.stopwatch.deadline(&self.limits).max(Instant::now() + LAST_COMMIT);
            // Queued under the lock, so that batches reach the store in order.
            claim.commit(batch, Patience { until, stop })
        };
        stored.await
    }

    pub fn records(&self) -> Vec<Record<Payload>> {
        self.state().sink.as_ref().map(|(writer, _)| writer.records().to_vec()).unwrap_or_default()
    }
}

impl State {
    fn pass_again(&mut self, line: &Line) {
        self.tally.count(line.kind, &Facts::of(line.kind, &line.data), line.data.get().len());
        self.set_time(line);
        if self.tape.is_empty() {
            self.stopwatch.go_live();
        }
    }

    fn set_time(&mut self, line: &Line) {
        if line.kind.source() == Source::Host {
            self.time = self.time.max(line.at);
        }
    }
}
