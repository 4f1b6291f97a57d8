//! Stopping the runs that one host is driving.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::{Capacity, Stop};
use crate::trace::Journal;

#[derive(Default)]
pub struct Control {
    pub interrupted: CancellationToken,
    pub capacity: Capacity,
    /// Where to send each run's cancellation, by its id.
    driven: Mutex<HashMap<String, oneshot::Sender<Stop>>>,
}

struct Driven<'a>(&'a Control, &'a str);

impl Control {
    fn driven(&self) -> MutexGuard<'_, HashMap<String, oneshot::Sender<Stop>>> {
        self.driven.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// False if this host is not driving the run.
    pub fn cancel(&self, run_id: &str, stop: Stop) -> bool {
        self.driven().remove(run_id).is_some_and(|run| run.send(stop).is_ok())
    }

    /// The run's own stop, unless it is interrupted or cancelled first.
    pub async fn watch(&self, journal: &Journal, driving: impl Future<Output = Stop>) -> Stop {
        let (cancel, cancelled) = oneshot::channel();
        let _driven = journal.is_recorded().then(|| {
            self.driven().insert(journal.run_id.clone(), cancel);
            Driven(self, &journal.run_id)
        });
        let cancelled = async {
            let stop = cancelled.await.ok()?;
            drop(journal.writing.lock().await);
            Some(stop)
        };
        tokio::select! {
            biased;
            () = self.interrupted.cancelled() => Stop::told_to(),
            Some(stop) = cancelled => stop,
            stop = driving => stop,
        }
    }
}

impl Drop for Driven<'_> {
    fn drop(&mut self) {
        self.0.driven().remove(self.1);
    }
}
