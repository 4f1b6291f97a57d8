//! An agent's clock, which follows the journal and not the machine.
//!
//! It stands at the time of the last host record, and moves on a little with each reading and by the
//! length of each sleep. So every pass through a run reads the same times, and no reading is stored.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::yield_now;
use wasmtime::component::Resource;
use wasmtime_wasi::clocks::WasiClocksView;
use wasmtime_wasi::p2::bindings::clocks::monotonic_clock;
use wasmtime_wasi::p2::{DynPollable, Pollable, subscribe};
use wasmtime_wasi::{HostMonotonicClock, HostWallClock};

use super::{GuestState, RunContext};

const TICK_NANOS: u64 = 1_000;

#[derive(Clone)]
pub struct Clock {
    run: Arc<RunContext>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// From 1970.
    nanos: u64,
    timers_made: u64,
    /// The timers that the guest is waiting on.
    awaited: BTreeSet<Alarm>,
}

/// When a timer is due, and a number that breaks ties.
type Alarm = (u64, u64);

impl Clock {
    pub fn new(run: Arc<RunContext>) -> Self {
        Self { run, state: Arc::default() }
    }

    fn read(&self) -> u64 {
        let journal = self.run.journal.cursor.lock().time.as_nanosecond().try_into().unwrap_or(0);
        let mut state = self.state.lock();
        state.nanos = state.nanos.max(journal).saturating_add(TICK_NANOS);
        state.nanos
    }

    fn timer(&self, due: u64) -> Timer {
        let mut state = self.state.lock();
        state.timers_made += 1;
        Timer { clock: self.clone(), alarm: (due, state.timers_made) }
    }
}

impl HostWallClock for Clock {
    fn resolution(&self) -> Duration {
        Duration::from_nanos(TICK_NANOS)
    }

    fn now(&self) -> Duration {
        Duration::from_nanos(self.read())
    }
}

impl HostMonotonicClock for Clock {
    fn resolution(&self) -> u64 {
        TICK_NANOS
    }

    fn now(&self) -> u64 {
        self.read()
    }
}

struct Timer {
    clock: Clock,
    alarm: Alarm,
}

struct Awaited<'a>(&'a Timer);

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.0.clock.state.lock().awaited.remove(&self.0.alarm);
    }
}

#[async_trait::async_trait]
impl Pollable for Timer {
    /// Of the timers in one poll, the earliest alone fires, however long the machine really sleeps.
    async fn ready(&mut self) {
        let (due, now) = (self.alarm.0, self.clock.read());
        if due <= now {
            return;
        }
        self.clock.state.lock().awaited.insert(self.alarm);
        let _awaited = Awaited(self);
        // Lets the others in the poll sign up.
        yield_now().await;
        if self.clock.state.lock().awaited.first() != Some(&self.alarm) {
            return std::future::pending().await;
        }
        // Lets the others see that they are not the first.
        yield_now().await;
        if self.clock.run.journal.is_live() {
            tokio::time::sleep(Duration::from_nanos(due - now)).await;
        }
        let mut state = self.clock.state.lock();
        state.nanos = state.nanos.max(due);
    }
}

/// WASI's own, but for an agent's timers.
impl monotonic_clock::Host for GuestState {
    fn now(&mut self) -> wasmtime::Result<u64> {
        self.clocks().now()
    }

    fn resolution(&mut self) -> wasmtime::Result<u64> {
        self.clocks().resolution()
    }

    fn subscribe_instant(&mut self, when: u64) -> wasmtime::Result<Resource<DynPollable>> {
        let Some(clock) = &self.clock else { return self.clocks().subscribe_instant(when) };
        let timer = self.table.push(clock.timer(when))?;
        subscribe(&mut self.table, timer)
    }

    fn subscribe_duration(&mut self, nanos: u64) -> wasmtime::Result<Resource<DynPollable>> {
        match &self.clock {
            Some(clock) => self.subscribe_instant(clock.read().saturating_add(nanos)),
            None => self.clocks().subscribe_duration(nanos),
        }
    }
}
