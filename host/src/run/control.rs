//! The runs that one host is driving: stopping them, and keeping a thread's turns in order.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};

use super::Stop;
use crate::store::Owner;
use crate::trace::Journal;
use crate::vocabulary::StopReason;

#[derive(Default)]
pub struct Control {
    interrupted: watch::Sender<bool>,
    /// Where to send each run's cancellation, by its id.
    driven: Mutex<HashMap<String, oneshot::Sender<Stop>>>,
    /// The store keeps processes apart. This also keeps the order of arrival, and spares polling.
    threads: Mutex<HashMap<Owner, Arc<Semaphore>>>,
}

/// A thread's turn, until it is dropped.
pub struct Floor<'a> {
    control: &'a Control,
    thread: Owner,
    held: Option<OwnedSemaphorePermit>,
}

struct Driven<'a>(&'a Control, &'a str);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Control {
    pub fn interrupt(&self) {
        self.interrupted.send_replace(true);
    }

    pub fn is_interrupted(&self) -> bool {
        *self.interrupted.borrow()
    }

    pub async fn interrupted(&self) {
        let _ = self.interrupted.subscribe().wait_for(|yes| *yes).await;
    }

    /// False if this host is not driving the run.
    pub fn cancel(&self, run_id: &str, stop: Stop) -> bool {
        lock(&self.driven).remove(run_id).is_some_and(|run| run.send(stop).is_ok())
    }

    /// None if the turn was turned away while it waited.
    pub async fn take_the_floor(&self, thread: Owner) -> Option<Floor<'_>> {
        let mut floor = Floor { control: self, thread, held: None };
        let queue =
            lock(&self.threads).entry(thread).or_insert_with(|| Semaphore::new(1).into()).clone();
        floor.held = Some(queue.acquire_owned().await.ok()?);
        Some(floor)
    }

    /// Ends the wait of each turn of this user's, which would be stored after they were forgotten.
    pub fn turn_away(&self, user: Owner) {
        for (_, queue) in lock(&self.threads).extract_if(|thread, _| thread.is_same_user(&user)) {
            queue.close();
        }
    }

    /// The run's own stop, unless it is interrupted or cancelled first.
    pub async fn watch(&self, journal: &Journal, driving: impl Future<Output = Stop>) -> Stop {
        let (cancel, cancelled) = oneshot::channel();
        let _driven = journal.is_recorded().then(|| {
            lock(&self.driven).insert(journal.run_id.clone(), cancel);
            Driven(self, &journal.run_id)
        });
        let cancelled = async {
            let stop = cancelled.await.ok()?;
            drop(journal.writing.lock().await);
            Some(stop)
        };
        tokio::select! {
            biased;
            () = self.interrupted() => Stop::new(StopReason::Interrupted, "the host was told to stop"),
            Some(stop) = cancelled => stop,
            stop = driving => stop,
        }
    }
}

impl Drop for Floor<'_> {
    fn drop(&mut self) {
        let mut threads = lock(&self.control.threads);
        self.held = None;
        if threads.get(&self.thread).is_some_and(|queue| Arc::strong_count(queue) == 1) {
            threads.remove(&self.thread);
        }
    }
}

impl Drop for Driven<'_> {
    fn drop(&mut self) {
        lock(&self.0.driven).remove(self.1);
    }
}
