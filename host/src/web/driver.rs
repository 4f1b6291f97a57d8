//! Driving runs apart from the requests that began them, so that a client who hangs up loses none.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, TryAcquireError};
use tokio_util::task::TaskTracker;

use super::Refusal;
use crate::progress::Follower;
use crate::{Event, Host, Progress, Result, Run};

pub struct Driver {
    host: Host,
    tasks: TaskTracker,
    slots: Arc<Semaphore>,
}

pub enum Update {
    /// The store has the run, or what a person said to it.
    Accepted(String),
    Event(Box<Event>),
    Text {
        reply: u32,
        text: String,
    },
    Stopped(Box<Run>),
}

/// What a run reports, up to its stop. A run's limits bound how much that is.
pub struct Updates(UnboundedReceiver<Result<Update, Refusal>>);

impl Driver {
    pub fn new(host: Host, max_runs: usize) -> Self {
        Self { host, tasks: TaskTracker::new(), slots: Arc::new(Semaphore::new(max_runs)) }
    }

    pub fn slot(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        self.slots.clone().try_acquire_owned().map_err(|cause| match cause {
            TryAcquireError::Closed => stopping(),
            TryAcquireError::NoPermits => Refusal::new(
                StatusCode::TOO_MANY_REQUESTS,
                "as many runs are going on as --max-runs allows. Try again shortly",
            ),
        })
    }

    /// Events and text are reported only if `streams`.
    pub fn drive<F>(
        &self,
        slot: Option<OwnedSemaphorePermit>,
        streams: bool,
        work: impl FnOnce(Follower) -> F,
    ) -> Updates
    where
        F: Future<Output = Result<Run>> + Send + 'static,
    {
        let (done, updates) = mpsc::unbounded_channel();
        let (report, host) = (done.clone(), self.host.clone());
        let follower = Follower::new(move |progress| {
            drop(report.send(Ok(match progress {
                Progress::Run { run_id } => Update::Accepted(run_id.to_owned()),
                Progress::Event(event) if streams => Update::Event(Box::new(event.clone())),
                Progress::Text { reply, text, .. } => Update::Text { reply, text: text.to_owned() },
                _ => return,
            })));
        });
        let working = Box::pin(work(Follower { wants_text: streams, ..follower }));
        self.tasks.spawn(async move {
            let outcome = working.await.map_err(|error| error.map(|message| host.scrub(message)));
            drop(slot);
            drop(
                done.send(outcome.map(|run| Update::Stopped(Box::new(run))).map_err(Refusal::from)),
            );
        });
        Updates(updates)
    }

    /// Takes no more runs, and interrupts those that have not stopped within `patience`.
    pub async fn drain(&self, patience: Duration) {
        self.slots.close();
        self.tasks.close();
        if tokio::time::timeout(patience, self.tasks.wait()).await.is_err() {
            self.host.interrupt();
            self.tasks.wait().await;
        }
    }

    pub fn is_draining(&self) -> bool {
        self.slots.is_closed()
    }
}

pub fn stopping() -> Refusal {
    Refusal::new(
        StatusCode::SERVICE_UNAVAILABLE,
        "the server is stopping. Try again once it is back",
    )
}

impl Updates {
    pub async fn next(&mut self) -> Result<Update, Refusal> {
        let broke = || {
            Err(Refusal::new(
                StatusCode::INTERNAL_SERVER_ERROR,
                "the run's task ended with no result",
            ))
        };
        self.0.recv().await.unwrap_or_else(broke)
    }

    pub async fn stopped(mut self) -> Result<Box<Run>, Refusal> {
        loop {
            if let Update::Stopped(run) = self.next().await? {
                return Ok(run);
            }
        }
    }
}
