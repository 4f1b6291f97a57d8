//! Caps an instance's memories and tables in total. Wasmtime's own limiter caps each one alone.

use wasmtime::ResourceLimiter;

use crate::base::files::{MIB, is_shortage};
use crate::base::manifest::{Limit, Limits};
use crate::storage::journal::Halt;

/// A Python guest, which has the most, is made of a few dozen core instances.
const MAX_INSTANCES: usize = 256;
/// Each one reserves gigabytes of address space.
const MAX_MEMORIES: usize = 16;

pub struct Limiter {
    limits: Limits,
    memory_bytes: usize,
    table_elements: usize,
}

impl Limiter {
    pub fn new(limits: &Limits) -> Self {
        Self { limits: limits.clone(), memory_bytes: 0, table_elements: 0 }
    }
}

/// A breach traps. To fail the growth instead would leave the guest to die with no limit named.
impl ResourceLimiter for Limiter {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        let total = self.memory_bytes.saturating_add(desired - current);
        self.limits.check(Limit::Memory, total.div_ceil(MIB)).map_err(Halt::from)?;
        Ok(grow(&mut self.memory_bytes, total, desired, maximum))
    }

    fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        let total = self.table_elements.saturating_add(desired - current);
        self.limits.check(Limit::TableElements, total).map_err(Halt::from)?;
        Ok(grow(&mut self.table_elements, total, desired, maximum))
    }

    /// Wasmtime also calls this for growth past the guest's own maximum, which is the guest's to handle.
    fn memory_grow_failed(&mut self, error: wasmtime::Error) -> wasmtime::Result<()> {
        if is_shortage(error.as_ref()) { Err(error) } else { Ok(()) }
    }

    fn instances(&self) -> usize {
        MAX_INSTANCES
    }

    fn tables(&self) -> usize {
        MAX_INSTANCES
    }

    fn memories(&self) -> usize {
        MAX_MEMORIES
    }
}

/// Growth past the guest's own declared maximum fails, and so must not be counted.
fn grow(counted: &mut usize, total: usize, desired: usize, maximum: Option<usize>) -> bool {
    let fits = maximum.is_none_or(|maximum| desired <= maximum);
    if fits {
        *counted = total;
    }
    fits
}
