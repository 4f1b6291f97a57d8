//! Loading components, linking them from their grants, and running them within limits.

mod agent;
mod audit;
mod cache;
mod fault;
mod inspect;
mod meter;
mod pool;
mod runtime;
mod tool;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use wasmtime::InstanceAllocationStrategy;
use wasmtime::component::{Component, InstancePre};

pub use agent::LinkedAgent;
pub use audit::Role;
pub use cache::Cache;
pub use fault::Fault;
pub use inspect::{Import, Inspection};
pub use tool::LinkedTool;

use crate::base::error::{Error, Result, bad_input};
use crate::base::run_error::RunError;
use crate::base::{files, json};
use crate::services::capability::{Capabilities, Grants, GuestState};
use crate::storage::journal::{Observer, Progress};
use pool::{Pool, Prepared};
use runtime::Runtime;

pub const MAX_COMPONENT_MIB: usize = 128;

/// A component's bytes, not yet trusted to be one.
#[derive(Clone)]
pub struct Wasm {
    /// What messages call it.
    pub name: String,
    pub bytes: Arc<[u8]>,
    pub digest: Arc<str>,
}

impl Wasm {
    pub fn new(name: &str, bytes: impl Into<Arc<[u8]>>) -> Self {
        let bytes = bytes.into();
        Self { name: name.to_owned(), digest: json::digest(&bytes).into(), bytes }
    }

    pub async fn read(path: &Path) -> Result<Self> {
        let path = path.to_owned();
        files::unblock(move || {
            if path.try_exists().is_ok_and(|exists| !exists) {
                return Err(bad_input!(
                    "{} does not exist. Build it, or check the path",
                    path.display()
                ));
            }
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            Ok(Self::new(&name, files::read_bytes(&path, MAX_COMPONENT_MIB)?))
        })
        .await
    }

    /// Only Wasm is taken. Precompiled code would run as trusted native code.
    fn check_header(&self) -> Result<()> {
        let name = &self.name;
        match *self.bytes {
            [0, b'a', b's', b'm', _, _, 1, 0, ..] => Ok(()),
            [0, b'a', b's', b'm', 1, 0, 0, 0, ..] => Err(bad_input!(
                "{name} is a core Wasm module, not a component. Build it with `cargo build --target wasm32-wasip2`"
            )),
            _ => Err(bad_input!(
                "{name} is not WebAssembly. Give a component, such as one built with `cargo build --target wasm32-wasip2`"
            )),
        }
    }
}

pub struct Compiled {
    pub wasm: Wasm,
    component: Component,
}

pub struct Sandbox {
    runtime: Runtime,
    pool: Arc<Pool>,
    pub capabilities: Capabilities,
    pub cache: Cache,
    observer: Observer,
}

impl Sandbox {
    pub fn new(
        capabilities: Capabilities,
        cache: Option<PathBuf>,
        observer: Observer,
    ) -> Result<Self> {
        let runtime = Runtime::new(InstanceAllocationStrategy::OnDemand)?;
        let cache = Cache::open(cache, &runtime.engine, &observer);
        let pool = Arc::new(Pool::new(capabilities.clone()));
        Ok(Self { runtime, pool, capabilities, cache, observer })
    }

    pub async fn compile(&self, wasm: Wasm) -> Result<Compiled> {
        wasm.check_header()?;
        let (engine, cache, observer) =
            (self.runtime.engine.clone(), self.cache.clone(), self.observer.clone());
        files::unblock(move || {
            if let Some(component) = cache.component(&engine, &wasm.digest) {
                return Ok(Compiled { wasm, component });
            }
            observer(Progress::Waiting(&format!("compiling {}, which happens once", wasm.name)));
            let component = Component::from_binary(&engine, &wasm.bytes).map_err(|cause| {
                bad_input!(
                    "{} is not a component that can be run: {}. Build it again",
                    wasm.name,
                    cause.root_cause()
                )
            })?;
            cache.keep_component(&wasm.digest, &component);
            Ok(Compiled { wasm, component })
        })
        .await
    }

    fn link<P>(
        &self,
        compiled: &Compiled,
        role: Role,
        typed: fn(InstancePre<GuestState>) -> wasmtime::Result<P>,
        grants: &Grants,
    ) -> Result<Prepared<P>, RunError> {
        self.check_role(compiled, role)?;
        self.check_imports(compiled, role, grants)?;
        self.runtime
            .linker(grants, &self.capabilities)?
            .instantiate_pre(&compiled.component)
            .and_then(|linked| Prepared::new(linked, typed, grants.clone(), self.pool.clone()))
            .map_err(|cause| compiled.incompatible(&cause).into())
    }
}

impl Compiled {
    fn incompatible(&self, cause: &wasmtime::Error) -> Error {
        bad_input!(
            "{} does not fit bulkhead:agent@0.2.0 or 0.1.0, and WASI 0.2: {cause:#}. Build it against this version's WIT",
            self.wasm.name
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The audit gives the message, but the promise must not rest on it.
    #[tokio::test]
    async fn the_linker_alone_lacks_what_was_not_granted() {
        let sandbox = Sandbox::new(Capabilities::default(), None, Arc::new(|_| ())).unwrap();
        let agent = sandbox
            .compile(Wasm::new("agent", &include_bytes!("../../../builtin/agent-bare.wasm")[..]))
            .await
            .unwrap();
        let links = |names: &[&str]| {
            let grants = Grants::parse(&sandbox.capabilities, names).unwrap();
            sandbox
                .runtime
                .linker(&grants, &sandbox.capabilities)
                .unwrap()
                .instantiate_pre(&agent.component)
                .is_ok()
        };
        assert!(links(&["model", "event-sink"]));
        assert!(!links(&["model", "read-memory", "write-memory"]));
        assert!(!links(&["event-sink", "read-memory", "write-memory"]));
    }
}
