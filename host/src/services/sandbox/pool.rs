//! Fresh instances in memory that is wiped and used again, which saves mapping it each time.
//!
//! The pool only saves time. A component that is seldom used or does not fit, an instance that finds
//! no slot free, and a machine that can't reserve the address space all get memory of their own.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};
use wasmtime::component::{Component, InstancePre};
use wasmtime::{Enabled, PoolingAllocationConfig};

use super::runtime::{Runtime, address_space_is_limited};
use crate::base::files::{self, MIB};
use crate::base::manifest::Limits;
use crate::services::capability::{Capabilities, Grants, GuestState};

const SLOTS: u32 = 32;
const CORE_INSTANCES_PER_SLOT: u32 = 8;
const TABLES_PER_SLOT: u32 = 4;
const TABLE_ELEMENTS: usize = 1 << 17;
const KEPT_RESIDENT_BYTES: usize = 256 << 10;
/// The pool holds a copy of a component's code, which is too much for a whole interpreter.
const MAX_CODE_BYTES: usize = 8 * MIB;
/// Joining the pool takes as long as it saves over about this many instances.
const USES_BEFORE_POOLING: usize = 16;

pub struct Pool {
    capabilities: Capabilities,
    runtime: OnceLock<Option<Runtime>>,
    slots: Arc<Semaphore>,
}

/// Must outlive the instance that it was taken for.
pub type Slot = Option<OwnedSemaphorePermit>;

/// A linked component. `P` is its typed form.
pub struct Prepared<P> {
    pub on_demand: P,
    pooled: OnceCell<Option<P>>,
    uses: AtomicUsize,
    pool: Arc<Pool>,
    component: Component,
    grants: Grants,
    typed: fn(InstancePre<GuestState>) -> wasmtime::Result<P>,
}

impl Pool {
    pub fn new(capabilities: Capabilities) -> Self {
        let slots = Arc::new(Semaphore::new(SLOTS as usize));
        Self { capabilities, runtime: OnceLock::new(), slots }
    }

    #[allow(unsafe_code)]
    fn link(&self, component: &Component, grants: &Grants) -> Option<InstancePre<GuestState>> {
        let image = component.image_range();
        if image.end.addr() - image.start.addr() > MAX_CODE_BYTES || address_space_is_limited() {
            return None;
        }
        let runtime = self.runtime.get_or_init(|| Runtime::new(config().into()).ok()).as_ref()?;
        let code = component.serialize().ok()?;
        // SAFETY: these are the very bytes that `serialize` gave.
        let copy = unsafe { Component::deserialize(&runtime.engine, code) }.ok()?;
        runtime.linker(grants, &self.capabilities).ok()?.instantiate_pre(&copy).ok()
    }
}

/// No component that fits takes more than one slot's share, so a free slot is always enough.
fn config() -> PoolingAllocationConfig {
    let mut config = PoolingAllocationConfig::new();
    config
        .total_component_instances(SLOTS)
        .total_stacks(SLOTS)
        .total_memories(SLOTS)
        .max_memories_per_component(1)
        .total_core_instances(SLOTS * CORE_INSTANCES_PER_SLOT)
        .max_core_instances_per_component(CORE_INSTANCES_PER_SLOT)
        .total_tables(SLOTS * TABLES_PER_SLOT)
        .max_tables_per_component(TABLES_PER_SLOT)
        .table_elements(TABLE_ELEMENTS)
        .linear_memory_keep_resident(KEPT_RESIDENT_BYTES)
        .table_keep_resident(KEPT_RESIDENT_BYTES)
        .pagemap_scan(Enabled::Auto);
    config
}

impl<P> Prepared<P> {
    pub fn new(
        linked: InstancePre<GuestState>,
        typed: fn(InstancePre<GuestState>) -> wasmtime::Result<P>,
        grants: Grants,
        pool: Arc<Pool>,
    ) -> wasmtime::Result<Self> {
        Ok(Self {
            component: linked.component().clone(),
            on_demand: typed(linked)?,
            pooled: OnceCell::new(),
            uses: AtomicUsize::new(0),
            pool,
            grants,
            typed,
        })
    }

    /// What to make one instance from.
    pub async fn lease(&self, limits: &Limits) -> (&P, Slot) {
        self.try_pool(limits).await.unwrap_or((&self.on_demand, None))
    }

    async fn try_pool(&self, limits: &Limits) -> Option<(&P, Slot)> {
        // In a slot, a table could fail to grow where the run's limits let it.
        if limits.max_table_elements > TABLE_ELEMENTS
            || self.uses.fetch_add(1, Ordering::Relaxed) < USES_BEFORE_POOLING
        {
            return None;
        }
        let join = || async {
            let (pool, component, grants) =
                (self.pool.clone(), self.component.clone(), self.grants.clone());
            let linked = files::unblock(move || Ok(pool.link(&component, &grants))).await;
            (self.typed)(linked.ok()??).ok()
        };
        let pooled = self.pooled.get_or_init(join).await.as_ref()?;
        Some((pooled, Some(self.pool.slots.clone().try_acquire_owned().ok()?)))
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Role, Sandbox, Wasm};
    use super::*;

    #[tokio::test]
    async fn the_built_in_agent_joins_the_pool_once_it_is_used_often() {
        let sandbox = Sandbox::new(Capabilities::default(), None, Arc::new(|_| ())).unwrap();
        let wasm = Wasm::new("agent", &include_bytes!("../../../builtin/agent-bare.wasm")[..]);
        let agent = sandbox.compile(wasm).await.unwrap();
        let grants = Grants::parse(&sandbox.capabilities, &["model", "event-sink"]).unwrap();
        let prepared = sandbox.link(&agent, Role::Agent, Ok, &grants).unwrap();

        let mut slots = Vec::new();
        for _ in 0..100 {
            slots.push(prepared.lease(&Limits::default()).await.1);
        }
        assert_eq!(slots.iter().position(Option::is_some), Some(USES_BEFORE_POOLING));
        assert_eq!(slots.iter().flatten().count(), SLOTS as usize);
    }
}
