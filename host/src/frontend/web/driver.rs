//! Driving runs apart from the requests that began them, so that a client who hangs up loses none.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;

use super::{Refusal, Room};
use crate::{Event, Follower, Host, Progress, Result, Run, RunError, Said};

/// How far a stream's reader may be behind its run, before it is left to catch up from the store.
pub const MAX_UNREAD_BYTES: usize = 1 << 20;
/// What an update costs besides its text.
const BYTES_PER_UPDATE: usize = 256;

pub struct Driver {
    host: Host,
    pub tasks: TaskTracker,
    pub room: Room,
}

pub enum Update {
    /// The store has the run, or what a person said to it.
    Accepted(String),
    Event(Box<Event>),
    Text {
        reply: u32,
        text: String,
    },
    TextDropped {
        reply: u32,
    },
    Said {
        seq: u32,
        said: Vec<Said>,
    },
    Stopped(Box<Run>),
}

/// What a run reports between its start and its stop. Each but `Nothing` comes with the model's text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reports {
    Nothing,
    Events,
    Said,
}

/// What a run reports, up to its stop.
pub struct Updates(Arc<Inbox>);

#[derive(Default)]
struct Inbox {
    unread: Mutex<Unread>,
    has_more: Notify,
}

#[derive(Default)]
struct Unread {
    updates: VecDeque<Result<Update, Refusal>>,
    bytes: usize,
    /// No more is coming: the run has stopped, or its reader is too far behind.
    is_closed: bool,
}

/// The run's end of an inbox.
struct Outbox(Weak<Inbox>);

impl Update {
    pub fn bytes(&self) -> usize {
        BYTES_PER_UPDATE
            + match self {
                Self::Event(event) => event.data_bytes(),
                Self::Text { text, .. } => text.len(),
                Self::Said { said, .. } => said.iter().map(bytes_of).sum(),
                Self::TextDropped { .. } | Self::Accepted(_) | Self::Stopped(_) => 0,
            }
    }
}

pub fn bytes_of(said: &Said) -> usize {
    match said {
        Said::Message { text, .. } | Said::Reply(text) | Said::Result { content: text, .. } => {
            text.len()
        }
        Said::Call { arguments, .. } => arguments.to_string().len(),
        _ => 0,
    }
}

impl Outbox {
    fn send(&self, update: Result<Update, Refusal>) {
        let Some(inbox) = self.0.upgrade() else { return };
        let mut unread = inbox.unread.lock();
        if unread.bytes > MAX_UNREAD_BYTES {
            unread.updates.retain(|it| matches!(it, Ok(Update::Accepted(_))));
            (unread.bytes, unread.is_closed) = (BYTES_PER_UPDATE * unread.updates.len(), true);
        }
        if !unread.is_closed {
            unread.bytes += update.as_ref().map_or(0, Update::bytes);
            unread.updates.push_back(update);
        }
        inbox.has_more.notify_one();
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        if let Some(inbox) = self.0.upgrade() {
            inbox.unread.lock().is_closed = true;
            inbox.has_more.notify_one();
        }
    }
}

impl Driver {
    pub fn new(host: Host, room: Room) -> Self {
        host.limit_runs(room.runs);
        Self { host, tasks: TaskTracker::new(), room }
    }

    pub fn drive<F>(&self, reports: Reports, work: impl FnOnce(Follower) -> F) -> Updates
    where
        F: Future<Output = Result<Run, RunError>> + Send + 'static,
    {
        let inbox = Arc::default();
        let done = Arc::new(Outbox(Arc::downgrade(&inbox)));
        let (report, host) = (done.clone(), self.host.clone());
        let follower = Follower::new(move |progress| {
            report.send(Ok(match progress {
                Progress::Run { run_id, .. } => Update::Accepted(run_id.to_owned()),
                Progress::Event(event) if reports == Reports::Events => {
                    Update::Event(Box::new(event.clone()))
                }
                Progress::Text { reply, text, .. } => Update::Text { reply, text: text.to_owned() },
                Progress::TextDropped { reply, .. } => Update::TextDropped { reply },
                Progress::Said { seq, said, .. } => Update::Said { seq, said: said.to_vec() },
                _ => return,
            }));
        });
        let follower =
            follower.with_text(reports != Reports::Nothing).with_said(reports == Reports::Said);
        let working = Box::pin(work(follower));
        self.tasks.spawn(async move {
            let outcome = working.await.map_err(|error| Refusal::from(error).scrubbed(&host));
            done.send(outcome.map(|run| Update::Stopped(Box::new(run))));
        });
        Updates(inbox)
    }

    /// For work that reports nothing until it ends.
    pub async fn see_through<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, RunError>> + Send + 'static,
    ) -> Result<T, Refusal> {
        let ended = self.tasks.spawn(Box::pin(work)).await.map_err(|_| broken_task())?;
        ended.map_err(|error| Refusal::from(error).scrubbed(&self.host))
    }

    /// Takes no more runs, and interrupts those that have not stopped within `patience`.
    pub async fn drain(&self, patience: Duration) {
        self.tasks.close();
        if tokio::time::timeout(patience, self.tasks.wait()).await.is_err() {
            self.host.interrupt();
            self.tasks.wait().await;
        }
    }

    pub fn check_is_open(&self) -> Result<(), Refusal> {
        let stopping = || {
            Refusal::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the server is stopping. Try again once it is back",
            )
        };
        if self.tasks.is_closed() { Err(stopping()) } else { Ok(()) }
    }
}

impl Updates {
    /// None if the reader fell too far behind, and has to get the rest from the store.
    pub async fn next_if_kept(&mut self) -> Option<Result<Update, Refusal>> {
        loop {
            {
                let mut unread = self.0.unread.lock();
                if let Some(update) = unread.updates.pop_front() {
                    unread.bytes -= update.as_ref().map_or(0, Update::bytes);
                    return Some(update);
                } else if unread.is_closed {
                    return None;
                }
            }
            self.0.has_more.notified().await;
        }
    }

    /// For the first update, and for a run that reports no events.
    pub async fn next(&mut self) -> Result<Update, Refusal> {
        self.next_if_kept().await.unwrap_or_else(|| Err(broken_task()))
    }

    pub async fn stopped(mut self) -> Result<Box<Run>, Refusal> {
        loop {
            if let Update::Stopped(run) = self.next().await? {
                return Ok(run);
            }
        }
    }
}

fn broken_task() -> Refusal {
    Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, "the run's task ended with no result")
}
