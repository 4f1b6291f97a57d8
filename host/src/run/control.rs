//! Stopping the runs that one host is driving.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::capacity::Capacity;
use crate::base::types::{EventType, StopReason};
use crate::storage::journal::{Journal, Meter};
use crate::storage::record::{Row, Stop};
use crate::storage::store::Store;

/// What an interrupted run gets to finish a write. Cut off in the ledger's transaction, it could not store its stop.
const LAST_MOMENT: Duration = Duration::from_millis(250);
const BETWEEN_LOOKS_AT_THE_LEASE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Control {
    pub interrupted: CancellationToken,
    pub capacity: Capacity,
    pub meter: Arc<Meter>,
    /// Where to send each run's cancellation, by its id.
    driven: Mutex<HashMap<String, mpsc::UnboundedSender<Cancellation>>>,
}

pub struct Cancellation {
    pub stop: Stop,
    /// Whether it is passed over while a write is in doubt.
    pub spares_a_doubt: bool,
}

struct Driven<'a>(&'a Control, &'a str);

impl Control {
    /// False if this host is not driving the run.
    pub fn cancel(&self, run_id: &str, cancellation: Cancellation) -> bool {
        self.driven.lock().get(run_id).is_some_and(|run| run.send(cancellation).is_ok())
    }

    /// Waits until the run is interrupted, loses its lease, or is cancelled through this host or another replica. A replay has no store.
    pub async fn stop_for(&self, journal: &Journal, store: Option<&Store>) -> Stop {
        let (cancel, mut cancellations) = mpsc::unbounded_channel();
        let _driven = (!journal.is_replay()).then(|| {
            self.driven.lock().insert(journal.run_id.clone(), cancel);
            Driven(self, &journal.run_id)
        });
        let cancelled = async {
            loop {
                let Cancellation { stop, spares_a_doubt } = tokio::select! {
                    biased;
                    cancellation = cancellations.recv() => cancellation?,
                    Some((why, spares_a_doubt)) = OptionFuture::from(store.map(|it| it.asked_to_cancel(&journal.run_id))) => {
                        Cancellation { stop: Stop::new(StopReason::Cancelled, why), spares_a_doubt }
                    }
                };
                let _no_write = journal.writing.lock().await;
                let is_in_doubt = async || match store {
                    Some(store) if !has_an_open_write(&journal.rows()) => {
                        store.has_an_open_write_below(&journal.run_id).await.unwrap_or(true)
                    }
                    _ => true,
                };
                if !(spares_a_doubt && is_in_doubt().await) {
                    return Some(stop);
                }
            }
        };
        let interrupted = async {
            self.interrupted.cancelled().await;
            drop(tokio::time::timeout(LAST_MOMENT, journal.writing.lock()).await);
        };
        // A tool may be about to send, long after the check that came before its call.
        let lost = async {
            store.filter(|it| it.is_shared())?;
            loop {
                tokio::time::sleep(BETWEEN_LOOKS_AT_THE_LEASE).await;
                if let Err(error) = journal.check_lease() {
                    return Some(error.into());
                }
            }
        };
        tokio::select! {
            biased;
            Some(stop) = lost => stop,
            () = interrupted => {
                Stop { host_was_told_to: true, ..Stop::new(StopReason::Interrupted, "the host was told to stop") }
            }
            Some(stop) = cancelled => stop,
        }
    }
}

/// Whether a write has begun, and has no result.
pub(super) fn has_an_open_write<T>(records: &[Row<T>]) -> bool {
    let calls = |kind| records.iter().filter(move |it| it.kind == kind).map(|it| it.call);
    let ended: HashSet<_> = calls(EventType::ToolResult).collect();
    calls(EventType::ToolStarted).any(|call| !ended.contains(&call))
}

impl Drop for Driven<'_> {
    fn drop(&mut self) {
        self.0.driven.lock().remove(self.1);
    }
}
