//! A Wasm engine as the host sets it up, with one linker for each set of grants.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use wasmtime::component::Linker;
use wasmtime::{Config, Engine, InstanceAllocationStrategy, Store, UpdateDeadline, WasmFeatures};

use super::meter;
use crate::base::error::{Error, Result};
use crate::base::manifest::Limits;
use crate::services::capability::{self, Capabilities, Grants, GuestState};

/// A memory that outgrows this is moved.
const SMALL_RESERVATION: u64 = 16 << 20;

/// As under `ulimit -v`.
pub fn address_space_is_limited() -> bool {
    #[cfg(unix)]
    return rustix::process::getrlimit(rustix::process::Resource::As).current.is_some();
    #[cfg(not(unix))]
    false
}

pub struct Runtime {
    pub engine: Engine,
    linkers: Mutex<HashMap<Vec<String>, Arc<Linker<GuestState>>>>,
}

impl Runtime {
    pub fn new(allocation: InstanceAllocationStrategy) -> Result<Self> {
        let mut config = Config::new();
        config
            .allocation_strategy(allocation)
            .epoch_interruption(true)
            // A replay on another machine must compute the same.
            .cranelift_nan_canonicalization(true)
            .relaxed_simd_deterministic(true)
            .wasm_features(WasmFeatures::THREADS | WasmFeatures::MEMORY64 | WasmFeatures::GC, false)
            // A backtrace has names that the guest chose, and release builds strip them anyway.
            .wasm_backtrace_max_frames(None);
        if address_space_is_limited() {
            // By default each memory reserves over 4 GiB, which spares its code the checks of bounds.
            config
                .memory_reservation(SMALL_RESERVATION)
                .memory_reservation_for_growth(SMALL_RESERVATION)
                .memory_guard_size(64 << 10);
        }
        let engine =
            Engine::new(&config).map_err(|cause| Error::host("start the Wasm engine", cause))?;
        meter::start_ticking(&engine)?;
        Ok(Self { engine, linkers: Mutex::default() })
    }

    /// Has the granted interfaces, and no others to deny.
    pub fn linker(&self, grants: &Grants, table: &Capabilities) -> Result<Arc<Linker<GuestState>>> {
        let mut linkers = self.linkers.lock();
        if let Some(linker) = linkers.get(&grants.names()) {
            return Ok(linker.clone());
        }
        let mut linker = Linker::new(&self.engine);
        capability::link_inert(&mut linker).map_err(|cause| Error::host("link WASI", cause))?;
        for capability in grants.capabilities(table) {
            (capability.link)(capability, &mut linker)
                .map_err(|cause| Error::host(format_args!("link {}", capability.name), cause))?;
        }
        Ok(linkers.entry(grants.names()).or_insert(Arc::new(linker)).clone())
    }
}

pub fn new_store(engine: &Engine, state: GuestState, limits: &Limits) -> Store<GuestState> {
    let mut store = Store::new(engine, state);
    store.limiter(|state| &mut state.limiter);
    store.set_hostcall_fuel(limits.max_transfer_bytes);
    store.set_max_component_handles(limits.max_handles);
    store.set_epoch_deadline(1);
    store.epoch_deadline_callback(|_| {
        Ok(UpdateDeadline::YieldCustom(1, Box::pin(tokio::task::yield_now())))
    });
    store
}
