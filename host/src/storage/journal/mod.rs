//! All that enters or leaves an agent passes through the journal.
//!
//! While its cursor has records, they answer the agent's requests, and what the agent does is checked
//! against them. When they run out, a run goes live and a replay ends. So starting, continuing and
//! replaying a run are one mechanism.

mod budget;
mod cursor;
mod event;
mod infer;
mod meter;
mod progress;
mod recorder;
mod said;
mod stopwatch;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub use budget::Budget;
pub use cursor::Cursor;
pub use event::{Event, Span, span_id};
pub use infer::Inference;
pub use meter::Meter;
pub use progress::{Follower, Observer, Progress, Reporter, nobody};
pub use recorder::{Effects, Recorder, Writer, masked, originals};
pub use said::Said;

use super::record::{
    Data, Divergence, Facts, Line, Record, Response, Row, WaitEnded, split_call_id,
};
use super::store::{Batch, Inquiry, LedgerEntry, PlanUse, Standing};
use crate::base::error::{Error, Result};
use crate::base::manifest::Breach;
use crate::base::secret::{Payload, Redactor, Scrubbed};
use crate::base::types::{EventType, WaitKind};

/// Why the host ends a guest's work. It passes through the guest as a trap, which no guest can catch.
#[derive(Debug, thiserror::Error)]
pub enum Halt {
    #[error(transparent)]
    Limit(#[from] Breach),
    #[error("the agent did not repeat what its journal records for step {}", .0.step)]
    Diverged(Box<Divergence>),
    #[error(transparent)]
    Host(#[from] Error),
}

/// Whether any guest of a run has read untrusted content. Nothing clears it.
#[derive(Default)]
pub struct Taint {
    untrusted: AtomicBool,
    unvetted: AtomicBool,
}

impl Taint {
    pub fn add(&self, untrusted: bool, unvetted: bool) {
        self.untrusted.fetch_or(untrusted, Ordering::SeqCst);
        self.unvetted.fetch_or(unvetted || untrusted, Ordering::SeqCst);
    }

    pub fn is_set(&self) -> bool {
        self.untrusted.load(Ordering::SeqCst)
    }

    /// Whether it has, or may have where the host could not see. `planned` goes by this, and quarantine does not.
    pub fn is_unvetted(&self) -> bool {
        self.unvetted.load(Ordering::SeqCst)
    }
}

pub struct Journal {
    pub run_id: String,
    pub redactor: Arc<Redactor>,
    pub budget: Budget,
    pub taint: Taint,
    pub reporter: Reporter,
    /// Held while a write is under way or the ledger is asked, so that a cancellation leaves nothing in doubt.
    /// The runs of a tree share it.
    pub writing: Arc<tokio::sync::Mutex<()>>,
    pub cursor: Mutex<Cursor>,
    /// A replay has none.
    recorder: Option<Mutex<Recorder>>,
    /// The records of calls that go on beside an earlier one, by their numbers.
    held_back: Mutex<BTreeMap<u32, Vec<Unrecorded>>>,
}

type Unrecorded = (Record, Option<Duration>, Effects);

impl Journal {
    pub fn new(
        reporter: Reporter,
        budget: Budget,
        cursor: Cursor,
        recorder: Option<Recorder>,
        redactor: Arc<Redactor>,
    ) -> Self {
        if cursor.is_at_the_end() {
            budget.go_live();
        }
        let (run_id, taint, writing) = (reporter.run_id.clone(), Taint::default(), Arc::default());
        let (cursor, recorder) = (cursor.into(), recorder.map(Mutex::new));
        Self {
            run_id,
            redactor,
            budget,
            taint,
            reporter,
            writing,
            cursor,
            recorder,
            held_back: Mutex::default(),
        }
    }

    pub fn is_replay(&self) -> bool {
        self.recorder.is_none()
    }

    pub fn is_live(&self) -> bool {
        !self.is_replay() && self.cursor.lock().is_at_the_end()
    }

    /// Something that a guest did, or that follows from what is recorded. It is checked against the
    /// next record, or else recorded. Returns it as it is recorded, which is what a person was shown.
    pub fn witness<T: Data>(&self, call: u32, data: T) -> Result<T, Halt> {
        let mut record = data.into();
        if self.cursor.lock().ignores(record.kind(), call) {
            self.budget.count(&record, 0);
            return Ok(as_recorded(record, None)?);
        }
        if self.is_live() {
            let clean = self.append(call, &record, None, Effects::default());
            return Ok(as_recorded(record, Some(&clean))?);
        }
        record = self.next(T::KINDS, &record.facts(), &record)?;
        // A value may have become a secret since.
        let clean = self.redactor.scrubber().clean(&record);
        Ok(as_recorded(record, Some(&clean))?)
    }

    /// Something that enters a guest. The next record answers what was `asked`, or else `live` does, and
    /// is recorded. Either way the guest gets the same, without known secrets.
    pub async fn exchange<T: Data>(
        &self,
        call: u32,
        asked: Facts<'_>,
        live: impl Future<Output = Result<(T, Effects), Halt>>,
    ) -> Result<T, Halt> {
        if let Some(recorded) = self.recorded(&asked)? {
            return Ok(recorded);
        }
        let started = Instant::now();
        let (record, effects) = live.await.map(|(data, effects)| (data.into(), effects))?;
        let clean = self.append(call, &record, Some(started.elapsed()), effects);
        Ok(as_recorded(record, Some(&clean))?)
    }

    /// The next record, which must be a `T` and have these facts. None once the run is live.
    pub fn recorded<T: Data>(&self, asked: &Facts) -> Result<Option<T>, Halt> {
        if self.is_live() {
            return Ok(None);
        }
        let next = self.next(T::KINDS, asked, asked);
        // An answer that can't be read is no fault of the agent's.
        if next.is_err() {
            let cursor = self.cursor.lock();
            cursor.next().filter(|it| T::KINDS.contains(&it.kind)).map(Line::record).transpose()?;
        }
        Ok(Some(as_recorded(next?, None)?))
    }

    /// `shown` stands for the agent's side, should the two differ.
    fn next(
        &self,
        kinds: &[EventType],
        facts: &Facts,
        shown: &impl serde::Serialize,
    ) -> Result<Record, Halt> {
        let (scrubber, mut cursor) = (self.redactor.scrubber(), self.cursor.lock());
        let Some((record, line)) = cursor.take(kinds, &scrubber.value(facts)) else {
            return Err(cursor.diverged(kinds[0], scrubber.value(shown)));
        };
        self.pass(&mut cursor, &record, &line);
        Ok(record)
    }

    /// All that is recorded from inside a tool call.
    pub fn recorded_call(&self, call: u32) -> Result<Vec<Record>> {
        self.go_through(|cursor| cursor.take_from_call(call))
    }

    /// The next records, for as long as they are of these kinds. It is for what the host did of its own accord.
    pub fn recorded_while(&self, kinds: &[EventType]) -> Result<Vec<Record>> {
        self.go_through(|cursor| cursor.take_any(kinds))
    }

    fn go_through(&self, take: impl Fn(&mut Cursor) -> Option<Line>) -> Result<Vec<Record>> {
        let (mut cursor, mut records) = (self.cursor.lock(), Vec::new());
        while let Some(line) = take(&mut cursor) {
            let record = line.record()?;
            self.pass(&mut cursor, &record, &line);
            records.push(record);
        }
        Ok(records)
    }

    /// What a person has said to a wait.
    pub fn response(&self, kind: WaitKind, call_id: &str) -> Option<Response> {
        self.cursor.lock().responses.get(&(kind, call_id.to_owned())).map(|it| it.response.clone())
    }

    /// What a person has said to this call's child since that last stopped, under the child's own name for the wait.
    pub fn said_to_child(&self, call_id: &str) -> Option<WaitEnded> {
        self.cursor.lock().responses.values().find_map(|it| {
            let (_, below) = split_call_id(&it.call_id).filter(|ids| ids.0 == call_id)?;
            Some(WaitEnded { call_id: below.to_owned(), ..it.clone() })
        })
    }

    /// Keeps a call's records out of the journal until it is [let in](Self::let_in), so that their order is fixed.
    pub fn hold_back(&self, call: u32) {
        self.held_back.lock().insert(call, Vec::new());
    }

    pub fn let_in(&self, call: u32) {
        // Under the lock, since a tool may record from a task of its own.
        let mut held_back = self.held_back.lock();
        for (record, took, effects) in held_back.remove(&call).unwrap_or_default() {
            self.add(call, (&record, &self.redactor.scrubber().clean(&record)), took, effects);
        }
    }

    /// Shares the parent's lock on writes.
    pub fn under(self, writing: Option<Arc<tokio::sync::Mutex<()>>>) -> Self {
        Self { writing: writing.unwrap_or(self.writing), ..self }
    }

    /// Records what only a live run does, and returns it without known secrets.
    pub fn record<T: Data>(&self, call: u32, took: Option<Duration>, data: T) -> Result<T> {
        let record = data.into();
        let clean = self.append(call, &record, took, Effects::default());
        as_recorded(record, Some(&clean))
    }

    /// As [`record`](Self::record), where nothing goes back to a guest.
    pub fn note(&self, call: u32, took: Option<Duration>, data: impl Into<Record>) {
        self.append(call, &data.into(), took, Effects::default());
    }

    fn append(
        &self,
        call: u32,
        record: &Record,
        took: Option<Duration>,
        effects: Effects,
    ) -> Scrubbed {
        let clean = self.redactor.scrubber().clean(record);
        if let Some(waiting) = self.held_back.lock().get_mut(&call) {
            waiting.push((record.clone(), took, effects));
            return clean;
        }
        self.add(call, (record, &clean), took, effects);
        clean
    }

    fn add(
        &self,
        call: u32,
        (record, clean): (&Record, &Scrubbed),
        took: Option<Duration>,
        effects: Effects,
    ) {
        if let Some(recorder) = &self.recorder {
            let step = self.cursor.lock().step;
            let shown = recorder.lock().append((step, call), record, clean, took, effects);
            self.went_through(record, clean, &shown);
        }
    }

    /// Records what `decide` makes of how the ledger stands, in the transaction that reads the ledger and
    /// stores the entry. With `sync`, that survives a power cut. The caller must hold [`writing`](Self::writing).
    pub async fn record_by_ledger(
        &self,
        call: u32,
        sync: bool,
        inquiry: Inquiry,
        decide: impl FnOnce(&Standing) -> (Record, Option<LedgerEntry>, Option<PlanUse>)
        + Send
        + 'static,
    ) -> Result<Record> {
        let recorder = self
            .recorder
            .as_ref()
            .ok_or_else(|| Error::Host("a replay has no ledger".to_owned()))?;
        let place = (self.cursor.lock().step, call);
        let stored = recorder.lock().commit_by_ledger(&self.budget, place, sync, inquiry, decide);
        let decided = stored.await?;
        let shown = recorder.lock().adopt(&decided);
        self.went_through(&decided.record, &decided.clean, &shown);
        scrubbed(decided.record, Some(&decided.clean))
    }

    fn went_through(&self, record: &Record, clean: &Scrubbed, shown: &Line) {
        if cursor::is_sequenced(shown.kind, shown.call) {
            self.pass(&mut self.cursor.lock(), record, &shown.with(clean.text().clone()));
        }
        self.reporter.event(shown);
        self.reporter.said(shown.seq, || scrubbed(record.clone(), Some(clean)).ok());
    }

    /// A record counts the same on each pass through the run.
    fn pass(&self, cursor: &mut Cursor, record: &Record, original: &Line) {
        self.budget.count(record, original.data.get().len());
        self.taint.add(record.is_untrusted(), record.is_unvetted());
        cursor.keep_time(original);
        if cursor.is_at_the_end() {
            self.budget.go_live();
        }
    }

    /// Fails if another process may have taken the run over.
    pub fn check_lease(&self) -> Result<()> {
        self.recorder.iter().try_for_each(|recorder| recorder.lock().lease.check())
    }

    /// Stores what has been recorded, so that it survives the death of the process. A request may follow at once,
    /// so this also fails if the lease has run out while the store answered.
    pub async fn commit(&self) -> Result<()> {
        self.commit_with(None, |_| ()).await.and_then(|()| self.check_lease())
    }

    /// Stores what has been recorded, so that it survives a power cut.
    pub async fn sync(&self) -> Result<()> {
        self.commit_with(None, |batch| batch.sync = true).await.and_then(|()| self.check_lease())
    }

    /// `finish` may give the batch a stop, which gives up the lease. `stop` ends the wait for the store sooner.
    pub async fn commit_with(
        &self,
        stop: Option<CancellationToken>,
        finish: impl FnOnce(&mut Batch),
    ) -> Result<()> {
        let Some(recorder) = &self.recorder else { return Ok(()) };
        // Queued under the lock, so that batches reach the store in order.
        let stored = recorder.lock().commit(&self.budget, stop, finish);
        stored.await
    }

    /// All of the run's records, from every stretch of it.
    pub fn rows(&self) -> Vec<Row<Payload>> {
        self.recorder.as_ref().map(|it| it.lock().writer.rows.clone()).unwrap_or_default()
    }
}

/// The record's data, read again if scrubbing has changed it.
pub fn as_recorded<T: Data>(record: Record, clean: Option<&Scrubbed>) -> Result<T> {
    let kind = record.kind();
    T::of(scrubbed(record, clean)?).ok_or_else(|| damaged(kind))
}

fn scrubbed(record: Record, clean: Option<&Scrubbed>) -> Result<Record> {
    match clean.filter(|it| it.has_changed) {
        Some(clean) => {
            Record::parse(record.kind(), clean.text()).map_err(|_| damaged(record.kind()))
        }
        None => Ok(record),
    }
}

fn damaged(kind: EventType) -> Error {
    Error::Input(format!("a {kind} record of the run is damaged: a credential is in its fields"))
}
