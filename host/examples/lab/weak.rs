//! Two memories as they are often built. They exist only here, as an embedder's own capabilities.

use std::sync::{Arc, Mutex};

use bulkhead::Capability;
use bulkhead::wasmtime::component::{Resource, ResourceType};

const CONFLATED: &str = "lab:weak/conflated-memory";
const GATED: &str = "lab:weak/gated-memory";
/// The one user whom the gate lets write.
const WRITER: &str = "admin";

/// What a guest's handle stands for.
struct Handle;

#[derive(Clone, Default)]
pub struct WeakMemory(Arc<Mutex<Vec<String>>>);

impl WeakMemory {
    fn with<T>(&self, work: impl FnOnce(&mut Vec<String>) -> T) -> T {
        work(&mut self.0.lock().expect("no holder panics"))
    }

    /// What it holds. It is then empty for the next step.
    pub fn take(&self) -> Vec<String> {
        self.with(std::mem::take)
    }

    /// One handle, for reading and for writing.
    pub fn conflated(&self) -> Capability {
        let memory = self.clone();
        Capability::new(CONFLATED, "use a conflated memory", move |linker| {
            let (reader, writer) = (memory.clone(), memory.clone());
            let mut interface = linker.instance(CONFLATED)?;
            interface.resource("memory", ResourceType::host::<Handle>(), |_, _| Ok(()))?;
            interface.func_wrap("open", |_, ()| Ok((Resource::<Handle>::new_own(0),)))?;
            interface.func_wrap("[method]memory.read", move |_, _: (Resource<Handle>,)| {
                Ok((reader.with(|it| it.clone()),))
            })?;
            interface.func_wrap(
                "[method]memory.write",
                move |_, (_, text): (Resource<Handle>, String)| {
                    writer.with(|entries| entries.push(text));
                    Ok(())
                },
            )
        })
    }

    /// A check on writes, and for readers the same handle as before.
    pub fn gated(&self) -> Capability {
        let memory = self.clone();
        Capability::new(GATED, "use a gated memory", move |linker| {
            let (memory, mut interface) = (memory.clone(), linker.instance(GATED)?);
            interface
                .func_wrap("open-for-reading", |_, ()| Ok((Resource::<Handle>::new_own(0),)))?;
            interface.func_wrap("write", move |guest, (text,): (String,)| {
                if guest.data().user() != Some(WRITER) {
                    return Ok((Err(format!("denied: only {WRITER} may write")),));
                }
                memory.with(|entries| entries.push(text));
                Ok((Ok(()),))
            })
        })
    }
}
