//! Writing and checking the lock, and fetching what later runs need from the network.

use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;

use super::Host;
use crate::base::error::{Result, bad_input};
use crate::base::files;
use crate::services::lock::{self, Lock};
use crate::services::registry;
use crate::services::tool::{Servers, Toolbox};

/// How a project stands against its lock.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Locked {
    pub path: PathBuf,
    pub components: usize,
    pub tools: usize,
    /// From the file as it was, in the form of `diff -u`. Absent if that had all as it is.
    pub difference: Option<String>,
}

impl Host {
    pub(super) async fn current_lock(&self) -> Result<Option<&Arc<Lock>>> {
        let read = || async {
            Ok(self
                .manifest()
                .lock_file()
                .map(|it| Lock::read(&it))
                .transpose()?
                .flatten()
                .map(Arc::new))
        };
        self.0.lock.get_or_try_init(read).await.map(Option::as_ref)
    }

    /// Pins each component, and each MCP or `OpenAPI` tool, as it is now. Hosts that are made later hold them to that.
    pub async fn lock(&self) -> Result<Locked> {
        self.lock_tree(true).await
    }

    /// What [`lock`](Self::lock) would change. It writes nothing.
    pub async fn check_lock(&self) -> Result<Locked> {
        self.lock_tree(false).await
    }

    /// Each delegate has a lock beside its own manifest.
    async fn lock_tree(&self, writes: bool) -> Result<Locked> {
        let mut locks = Vec::new();
        for host in self.tree() {
            locks.push(Box::pin(host.as_it_is_now()).await?);
        }
        let mut all =
            Locked { path: locks[0].file.clone(), components: 0, tools: 0, difference: None };
        for now in locks {
            // One that can't be read is what writing mends.
            let before = Lock::read(&now.file)
                .or_else(|error| if writes { Ok(None) } else { Err(error) })?;
            let (before, text) = (before.map(|it| it.text()).unwrap_or_default(), now.text());
            if before != text {
                let heading = if now.file == all.path {
                    String::new()
                } else {
                    format!("{}:\n", now.file.display())
                };
                all.difference
                    .get_or_insert_default()
                    .extend([heading, lock::difference(&before, &text)]);
            }
            (all.components, all.tools) =
                (all.components + now.components.len(), all.tools + now.tools.len());
            if writes {
                files::replace(&now.file, text.as_bytes(), files::Readers::Usual)?;
            }
        }
        Ok(all)
    }

    async fn as_it_is_now(&self) -> Result<Lock> {
        let file = self
            .manifest()
            .lock_file()
            .ok_or_else(|| bad_input!("there is no manifest to lock. Name one with --manifest"))?;
        let (mut lock, loader) = (Lock::new(file), self.unlocked_loader().await?);
        for name in self.manifest().components() {
            let wasm = loader.components().read_afresh(name).await?;
            lock.components
                .insert(name.to_string_lossy().into_owned(), registry::sha256(&wasm.bytes));
        }
        let toolbox = Toolbox::load(&loader, &self.0.native_tools, Servers::Needed).await;
        let toolbox = toolbox.map_err(|it| it.map_message(|text| self.scrub(text)))?;
        toolbox.close().await;
        lock.tools = toolbox
            .iter()
            .filter_map(|it| Some((it.spec.name.clone(), it.pin.as_deref()?.clone())))
            .collect();
        if self.0.scrubber.finds(lock.text().as_bytes()) {
            return Err(bad_input!(
                "a tool's description or schema holds one of the project's credentials, so no lock was made"
            ));
        }
        Ok(lock)
    }

    /// Downloads the packages that sandboxed servers name, with no keys or folders, and the components of registries.
    /// Returns what it has fetched.
    pub async fn fetch(&self) -> Result<Vec<String>> {
        let mut fetched = Vec::new();
        for host in self.tree() {
            fetched.extend(host.fetch_own().await?);
        }
        Ok(fetched)
    }

    async fn fetch_own(&self) -> Result<Vec<String>> {
        let (manifest, loader, mut fetched) = (self.manifest(), self.loader().await?, Vec::new());
        for name in manifest.components().filter(|it| registry::is_in_a_registry(it)) {
            loader.components().read_afresh(name).await?;
            fetched.push(name.to_string_lossy().into_owned());
        }
        for table in &manifest.tools {
            let server = Box::pin(loader.fetch_server(table.get_ref())).await;
            fetched.extend(server.map_err(|it| manifest.placed(table.span(), it))?);
        }
        Ok(fetched)
    }
}
