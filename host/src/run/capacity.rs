//! Room for runs: how many go on at once, and the line of turns that wait for their thread.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::base::error::{Error, Result};
use crate::base::run_error::RunError;
use crate::storage::store::Owner;

/// So many requests may wait on even the smallest server.
const LEAST_WAITING: usize = 16;

/// It has no bounds until a server [sets them](Self::limit_to).
#[derive(Default)]
pub struct Capacity {
    bounds: OnceLock<Bounds>,
    /// The store keeps processes apart. This also keeps the order of arrival, and spares polling.
    lines: Mutex<HashMap<Owner, Line>>,
}

struct Bounds {
    running: Arc<Semaphore>,
    waiting: Arc<Semaphore>,
    waiting_in_one_line: usize,
}

/// Room for one run, or for one request that waits.
#[derive(Debug, Clone, Default)]
pub struct Slot {
    _permit: Option<Arc<OwnedSemaphorePermit>>,
}

/// Only one turn of a thread goes on at a time, so all of its turns share one slot.
struct Line {
    front: Arc<Semaphore>,
    turns: usize,
    slot: Slot,
}

/// A run's slot, or a turn's place in its line, until it is dropped.
pub struct Place<'a> {
    capacity: &'a Capacity,
    /// With the line's slot, which must outlast the line if that is closed while its turn goes on.
    line: Option<(Owner, Arc<Semaphore>, Slot)>,
    slot: Slot,
    at_the_front: Option<OwnedSemaphorePermit>,
}

impl Capacity {
    pub fn limit_to(&self, runs: usize) {
        self.bounds.get_or_init(|| Bounds {
            running: Semaphore::new(runs).into(),
            waiting: Semaphore::new(runs.max(LEAST_WAITING)).into(),
            waiting_in_one_line: (runs / 4).max(1),
        });
    }

    fn take(&self, from: fn(&Bounds) -> &Arc<Semaphore>) -> Option<Slot> {
        let permit = self.bounds.get().map(|bounds| from(bounds).clone().try_acquire_owned());
        Some(Slot { _permit: permit.transpose().ok()?.map(Arc::new) })
    }

    pub fn slot(&self) -> Result<Slot, RunError> {
        self.take(|it| &it.running).ok_or(RunError::TooManyRuns)
    }

    /// It comes before any request that asks later.
    pub async fn next_free_slot(&self) -> Slot {
        match self.bounds.get() {
            Some(bounds) => {
                Slot { _permit: bounds.running.clone().acquire_owned().await.ok().map(Arc::new) }
            }
            None => Slot::default(),
        }
    }

    /// For a request that waits for a run which has its slot already.
    pub fn room_to_wait(&self) -> Result<Slot> {
        let busy =
            || Error::Busy("too many requests wait for other runs. Try again shortly".to_owned());
        self.take(|it| &it.waiting).ok_or_else(busy)
    }

    /// A run that brings its own slot joins no line that has others in it.
    pub fn admit(&self, thread: Option<Owner>, own: Option<Slot>) -> Result<Place<'_>, RunError> {
        let place = |line, slot| Place { capacity: self, line, slot, at_the_front: None };
        let Some(thread) = thread else {
            return Ok(place(None, own.map_or_else(|| self.slot(), Ok)?));
        };
        let mut lines = self.lines.lock();
        let Some(line) = lines.get_mut(&thread) else {
            let front = Arc::new(Semaphore::new(1));
            let slot = own.map_or_else(|| self.slot(), Ok)?;
            lines.insert(thread, Line { front: front.clone(), turns: 1, slot: slot.clone() });
            return Ok(place(Some((thread, front, slot)), Slot::default()));
        };
        if own.is_some() || self.bounds.get().is_some_and(|it| line.turns > it.waiting_in_one_line)
        {
            return Err(Error::Busy(
                "too many turns wait for this thread. Try again once it has caught up".to_owned(),
            )
            .into());
        }
        let slot = self.room_to_wait()?;
        line.turns += 1;
        Ok(place(Some((thread, line.front.clone(), line.slot.clone())), slot))
    }

    /// Ends the wait of each turn of this user's, which would be stored after they were forgotten.
    pub fn turn_away(&self, user: Owner) {
        for (_, line) in self.lines.lock().extract_if(|thread, _| thread.is_same_user(&user)) {
            line.front.close();
        }
    }
}

impl Place<'_> {
    /// Waits for the turns before this one.
    pub async fn reach_the_front(&mut self) -> Result<()> {
        if let Some((_, front, _)) = &self.line {
            let forgotten =
                |_| Error::Conflict("the user was forgotten while this turn waited".to_owned());
            self.at_the_front = Some(front.clone().acquire_owned().await.map_err(forgotten)?);
            self.slot = Slot::default();
        }
        Ok(())
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let Some((thread, front, _)) = &self.line else { return };
        let mut lines = self.capacity.lines.lock();
        if let Some(line) = lines.get_mut(thread).filter(|line| Arc::ptr_eq(&line.front, front)) {
            line.turns -= 1;
            if line.turns == 0 {
                lines.remove(thread);
            }
        }
    }
}
