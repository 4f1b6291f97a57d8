use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use secrecy::SecretString;
use tokio::sync::{Mutex, OnceCell};

use super::{Host, Parts};
use crate::capability::{Capabilities, Capability, Grants};
use crate::error::Result;
use crate::manifest::Manifest;
use crate::memory::Embedder;
use crate::net::Network;
use crate::progress::{Observer, Progress};
use crate::run::Interrupt;
use crate::sandbox::Cache;
use crate::secret::{Credentials, Masker};

/// Sets up a [`Host`].
pub struct HostBuilder {
    manifest: Manifest,
    store: PathBuf,
    cache: Option<PathBuf>,
    capabilities: Vec<Capability>,
    secrets: BTreeMap<String, SecretString>,
    observer: Observer,
}

impl HostBuilder {
    /// Where a store is kept unless another folder is named.
    pub const DEFAULT_STORE: &str = ".bulkhead";

    pub(super) fn new(manifest: Manifest) -> Self {
        Self {
            manifest,
            store: Self::DEFAULT_STORE.into(),
            cache: Cache::default_folder(),
            capabilities: Vec::new(),
            secrets: BTreeMap::new(),
            observer: Arc::new(|_| ()),
        }
    }

    /// The folder for runs and memory.
    pub fn store(self, folder: impl Into<PathBuf>) -> Self {
        Self { store: folder.into(), ..self }
    }

    /// The folder for compiled components. What is in it runs as native code, so nobody else may be
    /// able to write to it.
    pub fn cache(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache: Some(folder.into()), ..self }
    }

    /// Adds an import that guests can be granted.
    pub fn capability(mut self, capability: Capability) -> Self {
        self.capabilities.push(capability);
        self
    }

    /// Gives the value of a variable that the manifest names, in place of the environment's.
    pub fn secret(mut self, variable: impl Into<String>, value: impl Into<String>) -> Self {
        self.secrets.insert(variable.into(), value.into().into());
        self
    }

    /// Is told of events, waits and warnings as they happen. It should return quickly.
    pub fn observer(self, observer: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        Self { observer: Arc::new(observer), ..self }
    }

    pub fn build(self) -> Result<Host> {
        let Self { manifest, store, cache, observer, .. } = self;
        let mut capabilities = Capabilities::default();
        self.capabilities.into_iter().try_for_each(|capability| capabilities.add(capability))?;
        // A mistyped grant is an error for every command, and not only for those that link it.
        for names in
            manifest.agent.grants.iter().chain(manifest.tools.iter().map(|tool| &tool.grants))
        {
            Grants::from_manifest(&capabilities, &manifest, names)?;
        }

        let credentials = Credentials::gather(&manifest, self.secrets);
        for variable in credentials.too_short_to_scrub() {
            observer(Progress::Warning(&format!(
                "the value of {variable} is too short to tell from ordinary text, so it is not scrubbed"
            )));
        }
        let (scrubber, network) = (Arc::new(credentials.scrubber()?), Arc::<Network>::default());
        let embedder = manifest.memory.embeddings.as_ref().map(|section| {
            Embedder::new(
                &manifest,
                section,
                &credentials,
                network.clone(),
                scrubber.clone(),
                observer.clone(),
            )
        });
        Ok(Host(Arc::new(Parts {
            embedder: embedder.transpose()?.map(Arc::new),
            scrubber,
            masker: Arc::new(Masker::new(&manifest)?),
            manifest,
            store_folder: store,
            cache_folder: cache,
            capabilities,
            observer,
            credentials,
            network,
            interrupt: Interrupt::default(),
            seeded_tenants: Mutex::default(),
            store: OnceCell::new(),
            redactor: OnceCell::new(),
            sandbox: OnceCell::new(),
            tools: OnceCell::new(),
            model: OnceCell::new(),
        })))
    }
}
