//! CPU and wall time.
//!
//! A guest yields to the executor on each tick of the engine's epoch, and whenever it waits in a
//! host call. So the time inside `poll` is its CPU time, and it can be dropped between two polls.

use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use wasmtime::Engine;

use super::Fault;
use crate::base::error::{Error, Result};
use crate::base::manifest::{Breach, Limits};

const TICK: Duration = Duration::from_millis(10);

/// The thread ends with the engine.
pub fn start_ticking(engine: &Engine) -> Result<()> {
    let engine = engine.weak();
    let tick = move || {
        while engine.upgrade().inspect(Engine::increment_epoch).is_some() {
            std::thread::sleep(TICK);
        }
    };
    let thread = std::thread::Builder::new().name("bulkhead-epoch".to_owned()).spawn(tick);
    thread.map(drop).map_err(|cause| Error::host("start the engine's clock", cause))
}

/// Runs a guest's work while `charge` lets it. `charge` is told of the CPU time since it was last
/// asked, and answers with when it must be asked again at the latest.
pub async fn metered<T>(
    limits: &Limits,
    mut charge: impl FnMut(Duration) -> Result<Instant, Breach>,
    work: impl Future<Output = wasmtime::Result<T>>,
) -> Result<T, Fault> {
    let mut work = pin!(work);
    let mut alarm = pin!(tokio::time::sleep_until(charge(Duration::ZERO)?.into()));
    std::future::poll_fn(|context| {
        let started = Instant::now();
        let polled = work.as_mut().poll(context);
        let charged = charge(started.elapsed());
        // Work that is done counts as done, even if it was late.
        if let Poll::Ready(result) = polled {
            return Poll::Ready(result.map_err(|error| Fault::new(error, limits)));
        }
        let deadline = charged?.into();
        if alarm.deadline() != deadline {
            alarm.as_mut().reset(deadline);
        }
        if alarm.as_mut().poll(context).is_ready() {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    })
    .await
}
