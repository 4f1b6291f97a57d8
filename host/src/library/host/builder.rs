use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use secrecy::SecretString;
use tokio::sync::{Mutex, OnceCell};

use super::{Host, Parts};
use crate::base::error::{Result, bad_input};
use crate::base::manifest::Manifest;
use crate::base::net::Network;
use crate::base::secret::{Credentials, Masker, Redactor, Scrubber};
use crate::run::Control;
use crate::services::capability::{Capabilities, Capability, Grants};
use crate::services::memory::{Retrieval, Surroundings};
use crate::services::sandbox::{Cache, Sandbox};
use crate::services::tool::NativeTool;
use crate::storage::journal::{self, Observer, Progress};
use crate::storage::store::{Budgets, DEFAULT_LEASE, Location, Store};

/// Sets up a [`Host`].
pub struct HostBuilder {
    manifest: Manifest,
    store: PathBuf,
    /// Another host's, which `store` then does not name.
    known_store: Option<Location>,
    lease: Duration,
    cache: Option<PathBuf>,
    capabilities: Vec<Capability>,
    secrets: BTreeMap<String, SecretString>,
    observer: Option<Observer>,
    tools: Vec<NativeTool>,
    #[cfg(feature = "telemetry")]
    exports_spans: bool,
    control: Arc<Control>,
    open_store: Option<Store>,
    servers_may_be_down: bool,
}

impl HostBuilder {
    /// Where a store is kept unless another folder is named.
    pub(crate) const DEFAULT_STORE: &str = ".bulkhead";
    const STORE_VARIABLE: &str = "BULKHEAD_STORE";

    pub(super) fn new(manifest: Manifest) -> Self {
        Self {
            manifest,
            store: std::env::var_os(Self::STORE_VARIABLE)
                .filter(|it| !it.is_empty())
                .unwrap_or(Self::DEFAULT_STORE.into())
                .into(),
            known_store: None,
            lease: DEFAULT_LEASE,
            cache: Cache::default_folder(),
            capabilities: Vec::new(),
            secrets: BTreeMap::new(),
            observer: None,
            tools: Vec::new(),
            #[cfg(feature = "telemetry")]
            exports_spans: false,
            control: Arc::default(),
            open_store: None,
            servers_may_be_down: false,
        }
    }

    /// For another manifest on the same store. The two hosts stop together, and share their room for runs.
    pub(super) fn beside(Host(first): &Host, manifest: Manifest) -> Self {
        Self {
            known_store: Some(first.store_location.clone()),
            lease: first.lease,
            cache: first.cache_folder.clone(),
            observer: first.observer.clone(),
            #[cfg(feature = "telemetry")]
            exports_spans: first.telemetry.is_some(),
            secrets: first.given_secrets.clone(),
            capabilities: first.own_capabilities.clone(),
            tools: first.native_tools.clone(),
            control: first.control.clone(),
            servers_may_be_down: first.servers_may_be_down,
            open_store: first.store.get().cloned(),
            ..Self::new(manifest)
        }
    }

    /// Where runs and memory are kept: a folder, or a `postgres://` URL. Default: `BULKHEAD_STORE`, or else `.bulkhead`.
    pub fn store(self, folder_or_url: impl Into<PathBuf>) -> Self {
        Self { store: folder_or_url.into(), ..self }
    }

    /// On Postgres, how long this process may be silent before others take its runs over. Default: 15 seconds.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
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

    /// Adds a tool that is your own Rust code.
    pub fn tool(mut self, tool: NativeTool) -> Self {
        self.tools.push(tool);
        self
    }

    /// Goes on without an MCP server that does not come up, until [`Host::retry_servers`] finds that it has.
    pub fn servers_may_be_down(self) -> Self {
        Self { servers_may_be_down: true, ..self }
    }

    /// Exports each run over OTLP, if the `OTEL_*` variables name a collector. Call
    /// [`Host::shutdown`] before the process ends.
    #[cfg(feature = "telemetry")]
    pub fn telemetry_from_env(self) -> Self {
        Self { exports_spans: true, ..self }
    }

    /// Gives the value of a variable that the manifest names, in place of the environment's.
    pub fn secret(mut self, variable: impl Into<String>, value: impl Into<String>) -> Self {
        self.secrets.insert(variable.into(), value.into().into());
        self
    }

    /// Is told of events, waits and warnings as they happen. It should return quickly.
    pub fn observer(self, observer: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }

    pub fn build(mut self) -> Result<Host> {
        let (manifest, lease) = (Arc::new(std::mem::take(&mut self.manifest)), self.lease);
        let store_location =
            self.known_store.take().map_or_else(|| Location::parse(&self.store), Ok)?;
        if !(Duration::from_secs(1)..=Duration::from_hours(1)).contains(&lease) {
            return Err(bad_input!("a lease lasts from 1 to 3600 seconds"));
        }
        let observer = self.observer.clone().unwrap_or_else(journal::nobody);
        let mut capabilities = Capabilities::default();
        self.capabilities.iter().try_for_each(|capability| capabilities.add(capability.clone()))?;
        let credentials = Credentials::gather(&manifest, self.secrets.clone());
        for variable in credentials.too_short_to_scrub() {
            observer(Progress::Warning(&format!(
                "the value of {variable} is too short to tell from ordinary text, so it is not scrubbed"
            )));
        }
        let shared = Shared {
            scrubber: Arc::new(credentials.scrubber()?),
            masker: Arc::new(Masker::new(&manifest)?),
            store: Arc::new(OnceCell::new_with(self.open_store.take())),
            network: Arc::default(),
            redactor: Arc::default(),
            sandbox: Arc::default(),
            store_location,
            capabilities,
        };
        let parts = self.parts(manifest, &shared)?;
        Ok(Host(Arc::new(Parts {
            #[cfg(feature = "telemetry")]
            telemetry: self
                .exports_spans
                .then(|| {
                    crate::library::telemetry::Telemetry::from_env(
                        &shared.network,
                        &observer,
                        &shared.scrubber,
                    )
                })
                .flatten(),
            native_tools: self.tools,
            filled_ledger: OnceCell::new(),
            ..parts
        })))
    }

    /// As a delegate has them: with none of the embedder's tools, and with nothing to do for the store as a whole.
    fn parts(&self, manifest: Arc<Manifest>, shared: &Shared) -> Result<Parts> {
        let Shared {
            scrubber,
            masker,
            network,
            store,
            redactor,
            sandbox,
            store_location,
            capabilities,
        } = shared.clone();
        // A mistyped grant is an error for every command, and not only for those that link it.
        for names in
            manifest.agent.grants.iter().chain(manifest.tool_tables().map(|tool| &tool.grants))
        {
            Grants::from_manifest(&capabilities, &manifest, names)?;
        }
        let credentials = Credentials::gather(&manifest, self.secrets.clone());
        let retrieval = Retrieval::new(&Surroundings {
            manifest: &manifest,
            credentials: &credentials,
            network: &network,
            scrubber: &scrubber,
            observer: &self.observer.clone().unwrap_or_else(journal::nobody),
        })?;
        let delegate = |(name, its_own): (&String, &Arc<Manifest>)| {
            Ok((name.clone(), Host(Arc::new(self.parts(its_own.clone(), shared)?))))
        };
        Ok(Parts {
            delegates: manifest.delegates.iter().map(delegate).collect::<Result<_>>()?,
            agents: Mutex::default(),
            retrieval: Arc::new(retrieval),
            native_tools: Vec::new(),
            #[cfg(feature = "telemetry")]
            telemetry: None,
            scrubber,
            masker,
            manifest_location: location(&manifest, &store_location),
            manifest_digest: manifest.digest(),
            other_manifests: parking_lot::Mutex::default(),
            given_secrets: self.secrets.clone(),
            finished_imports: OnceCell::new(),
            filled_ledger: OnceCell::new_with(Some(())),
            budgets: Budgets::of(&manifest),
            webhooks: manifest.webhooks().cloned().collect(),
            own_capabilities: self.capabilities.clone(),
            manifest,
            store_location,
            lease: self.lease,
            cache_folder: self.cache.clone(),
            capabilities,
            observer: self.observer.clone(),
            credentials,
            network,
            control: self.control.clone(),
            seeded_tenants: Mutex::default(),
            tools_with_memory: Mutex::default(),
            store,
            redactor,
            sandbox,
            lock: OnceCell::new(),
            servers_may_be_down: self.servers_may_be_down,
            retrying: Mutex::default(),
            tools: OnceCell::new(),
            tools_without_servers: OnceCell::new(),
            model: OnceCell::new(),
            planner: OnceCell::new(),
            output_schema: OnceCell::new(),
        })
    }
}

/// What a host has in common with its delegates.
#[derive(Clone)]
struct Shared {
    scrubber: Arc<Scrubber>,
    masker: Arc<Masker>,
    network: Arc<Network>,
    store: Arc<OnceCell<Store>>,
    redactor: Arc<OnceCell<Arc<Redactor>>>,
    sandbox: Arc<OnceCell<Sandbox>>,
    store_location: Location,
    capabilities: Capabilities,
}

/// The folder that the store's is in, through any links. The store's own may not be there yet. For Postgres
/// it is the current one, so that replicas agree on a manifest wherever each has its project.
pub(super) fn beside(store: &Location) -> PathBuf {
    let Some(store) = store.folder() else {
        return Path::new(".").canonicalize().unwrap_or_default();
    };
    let store = store.canonicalize().or_else(|_| std::path::absolute(store)).unwrap_or_default();
    let folder = store.parent().unwrap_or(&store);
    folder.canonicalize().unwrap_or_else(|_| folder.to_owned())
}

/// What a run records of where its manifest is.
fn location(manifest: &Manifest, store: &Location) -> Option<String> {
    let (file, folder) = (manifest.location()?, beside(store));
    let inside = file.strip_prefix(&folder).ok().filter(|_| folder.parent().is_some());
    Some(inside.unwrap_or(file).to_string_lossy().into_owned())
}
