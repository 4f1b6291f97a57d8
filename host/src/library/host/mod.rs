//! The library's front door.

mod agent;
mod audit;
mod builder;
mod conversations;
mod delegates;
mod export;
mod gateway;
mod locking;
mod metrics;
mod moving;
mod options;
mod overview;
mod project;
mod replay;
mod resuming;
mod retention;
mod rules;
mod run;
mod session;
mod setup;
mod situation;
mod start;
mod stats;
mod tail;
mod tokens;
mod tools;
mod webhooks;

use crate::base::language::Language;
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all};
use secrecy::SecretString;
use tokio::sync::{Mutex, OnceCell};

pub use agent::{Agent, AgentOptions};
pub use audit::{Audit, Party, SandboxLimits};
pub use builder::HostBuilder;
pub use conversations::{Conversation, ThreadSummary, Turn};
pub use export::{Exported, RunRef};
pub use gateway::Gateway;
pub use locking::Locked;
pub use moving::Rotated;
pub use options::RunOptions;
pub use overview::WaitingRun;
pub use replay::Replay;
pub use resuming::Resumer;
pub use rules::{Rules, ToolRule};
pub use session::ToolSession;
pub use situation::{Fate, Hold, HoldState, Situation, Write};
pub use stats::{Figures, Percentiles, Stats};
pub use tail::{News, Tail};
pub use tokens::NewToken;
pub use webhooks::WebhookSender;

use crate::base::error::{Result, bad_input};
use crate::base::manifest::{Manifest, Webhook};
use crate::base::net::Network;
use crate::base::secret::{Credentials, Masker, Redactor, Scrubber, SealingKey};
use crate::run::{Capacity, Control, Tools};
use crate::services::capability::{Capabilities, Capability};
use crate::services::lock::Lock;
use crate::services::memory::{Memory, Retrieval};
use crate::services::model::Model;
use crate::services::sandbox::{Inspection, Sandbox, Wasm};
use crate::services::tool::{NativeTool, Schema};
use crate::storage::journal::{self, Observer};
use crate::storage::store::{Budgets, Location, Store};

/// The tenant of a run that names none.
pub const DEFAULT_TENANT: &str = "default";

/// One project: its manifest, its store and its compiled components. Clones share all of that, and
/// any number of runs can go on at once.
///
/// Each part is set up when it is first needed, so listing runs compiles nothing and needs no key.
#[derive(Clone)]
pub struct Host(Arc<Parts>);

struct Parts {
    manifest: Arc<Manifest>,
    /// By the name of the tool that each is. They share this host's store, sandbox and secrets.
    delegates: BTreeMap<String, Host>,
    /// For a delegate: its agent, by the grants that it is left with and whether memory is under policy.
    agents: Mutex<HashMap<(Vec<String>, bool), Agent>>,
    /// As a run records it.
    manifest_location: Option<String>,
    manifest_digest: Option<String>,
    other_manifests: parking_lot::Mutex<HashMap<PathBuf, Host>>,
    given_secrets: BTreeMap<String, SecretString>,
    store_location: Location,
    lease: Duration,
    cache_folder: Option<PathBuf>,
    capabilities: Capabilities,
    observer: Option<Observer>,
    credentials: Credentials,
    scrubber: Arc<Scrubber>,
    masker: Arc<Masker>,
    network: Arc<Network>,
    retrieval: Arc<Retrieval>,
    native_tools: Vec<NativeTool>,
    #[cfg(feature = "telemetry")]
    telemetry: Option<super::telemetry::Telemetry>,
    control: Arc<Control>,
    seeded_tenants: Mutex<HashMap<String, Arc<OnceCell<()>>>>,
    /// The project's tools and the host's for memory, by the grants of the agent that gets them.
    tools_with_memory: Mutex<HashMap<Vec<String>, Arc<Tools>>>,
    finished_imports: OnceCell<()>,
    filled_ledger: OnceCell<()>,
    budgets: Option<Arc<Budgets>>,
    webhooks: Arc<[Webhook]>,
    /// Those of `capabilities` that an embedder added.
    own_capabilities: Vec<Capability>,
    store: Arc<OnceCell<Store>>,
    redactor: Arc<OnceCell<Arc<Redactor>>>,
    sandbox: Arc<OnceCell<Sandbox>>,
    lock: OnceCell<Option<Arc<Lock>>>,
    servers_may_be_down: bool,
    /// Held while those are tried again.
    retrying: Mutex<()>,
    tools: OnceCell<parking_lot::RwLock<Arc<Tools>>>,
    tools_without_servers: OnceCell<Arc<Tools>>,
    model: OnceCell<Arc<Model>>,
    planner: OnceCell<Option<Arc<Model>>>,
    output_schema: OnceCell<Option<serde_json::Value>>,
}

impl Host {
    pub fn builder(manifest: Manifest) -> HostBuilder {
        HostBuilder::new(manifest)
    }

    /// What a component imports, the grants that it needs, and what it can't do. None of its code runs.
    pub async fn inspect(&self, component: impl AsRef<Path>) -> Result<Inspection> {
        let sandbox = self.sandbox().await?;
        Ok(sandbox.inspect(&sandbox.compile(Wasm::read(component.as_ref()).await?).await?))
    }

    /// A tenant's memory, with the project's seed loaded.
    pub async fn memory(&self, tenant: &str) -> Result<Memory> {
        let memory = self.seeded_memory(tenant).await?;
        memory.store.finish_imports().await.map(|()| memory)
    }

    async fn seeded_memory(&self, tenant: &str) -> Result<Memory> {
        self.seeded_memory_in(tenant, self.manifest().memory.language).await
    }

    async fn seeded_memory_in(&self, tenant: &str, language: Option<Language>) -> Result<Memory> {
        check_name("tenant", tenant)?;
        let Parts { manifest, seeded_tenants, .. } = &*self.0;
        let memory = self.memory_in(self.store().await?, tenant);
        self.0.finished_imports.get_or_try_init(|| Box::pin(memory.store.finish_imports())).await?;
        let seed = &manifest.memory.seed;
        if seed.is_some() || language.is_some() {
            let set_up = async {
                if let Some(language) = language {
                    memory.store.set_language(&memory.tenant, language).await?;
                }
                match seed {
                    Some(seed) => memory.load_seed(&manifest.resolve(seed)).await,
                    None => Ok(()),
                }
            };
            // One for each tenant, so that a new one's seed holds up no other's runs.
            let seeded = seeded_tenants.lock().await.entry(tenant.to_owned()).or_default().clone();
            seeded.get_or_try_init(|| Box::pin(set_up)).await?;
        }
        Ok(memory)
    }

    /// Sets up all that a run of the tenant's can read.
    async fn ready_memory(&self, tenant: &str) -> Result<()> {
        self.seeded_memory(tenant).await?;
        self.follow_folders().await
    }

    /// An empty one that no other process sees, but for the passages as their files are now.
    pub(crate) async fn private_store(&self) -> Result<Store> {
        let store = Store::private()?;
        for host in self.tree() {
            Box::pin(host.0.retrieval.sync(&store, Some(self.store().await?))).await?;
        }
        Ok(store)
    }

    pub(crate) async fn follow_folders(&self) -> Result<()> {
        for retrieval in self.retrievals().iter().filter(|it| it.has_folders()) {
            retrieval.follow_folders(self.store().await?).await?;
        }
        Ok(())
    }

    /// Its own first, and then its delegates'.
    fn retrievals(&self) -> Vec<Arc<Retrieval>> {
        self.tree().iter().map(|it| it.0.retrieval.clone()).collect()
    }

    /// Itself first, and then each delegate below it.
    fn tree(&self) -> Vec<Self> {
        [self.clone()].into_iter().chain(self.0.delegates.values().flat_map(Self::tree)).collect()
    }

    /// Refuses a run while this many are going on. It holds from the first call on, and can't be changed.
    pub fn limit_runs(&self, at_once: usize) {
        self.capacity().limit_to(at_once);
    }

    /// Stops every run of this host, now and later, as `interrupted`. Each can be resumed.
    pub fn interrupt(&self) {
        self.0.control.interrupted.cancel();
    }

    /// Lets MCP servers end by themselves, sends the spans that are left, and tells other replicas that this one is gone.
    /// Without it, the servers are killed when the host is dropped.
    pub async fn shutdown(&self) {
        let close = async |Self(parts): Self| {
            let toolbox = parts.tools.get().map(|tools| tools.read().toolbox.clone());
            let tools = OptionFuture::from(toolbox.as_ref().map(|it| it.close()));
            #[cfg(feature = "telemetry")]
            let tools = futures_util::future::join(
                tools,
                OptionFuture::from(
                    parts.telemetry.as_ref().map(super::telemetry::Telemetry::flush),
                ),
            );
            tools.await;
        };
        let mut hosts = self.others();
        hosts.push(self.clone());
        join_all(hosts.iter().flat_map(Self::tree).map(close)).await;
        OptionFuture::from(self.0.store.get().map(Store::leave)).await;
    }

    /// The text without the project's credentials, for a front end to print or log.
    pub fn scrub(&self, text: &str) -> String {
        self.0.scrubber.text(text).into_owned()
    }

    /// As [`scrub`](Self::scrub), and with masks as a trace has them.
    pub fn mask(&self, text: &str) -> String {
        let redactor = self.0.redactor.get().cloned();
        redactor
            .unwrap_or_else(|| self.redactor_with(SealingKey::throwaway()))
            .label(text)
            .get()
            .clone()
    }

    pub fn manifest(&self) -> &Manifest {
        &self.0.manifest
    }

    pub(crate) fn observer(&self) -> Observer {
        self.0.observer.clone().unwrap_or_else(journal::nobody)
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.0.control.interrupted.is_cancelled()
    }

    fn capacity(&self) -> &Capacity {
        &self.0.control.capacity
    }

    pub(crate) fn memory_in(&self, store: &Store, tenant: &str) -> Memory {
        let Parts { manifest, scrubber, .. } = &*self.0;
        let tenant = scrubber.text(tenant).into_owned();
        Memory {
            store: store.clone(),
            tenant,
            scrubber: scrubber.clone(),
            limits: manifest.limits.clone(),
            retrieval: self.0.retrieval.clone(),
            of_delegates: self.retrievals().split_off(1),
            observer: self.observer(),
        }
    }

    pub(crate) async fn store(&self) -> Result<&Store> {
        self.0.store.get_or_try_init(|| Store::open(&self.0.store_location, self.0.lease)).await
    }

    pub(crate) async fn redactor(&self) -> Result<&Arc<Redactor>> {
        let load = || Box::pin(async { Ok(self.redactor_with(self.sealing_key().await?)) });
        self.0.redactor.get_or_try_init(load).await
    }

    fn redactor_with(&self, key: SealingKey) -> Arc<Redactor> {
        Arc::new(Redactor::new(self.0.scrubber.clone(), self.0.masker.clone(), key))
    }

    /// Sets up on other threads what a first run will need. That run reports whatever fails.
    fn warm_up(&self) {
        if self.0.sandbox.initialized() {
            return;
        }
        let scrubber = self.0.scrubber.clone();
        tokio::task::spawn_blocking(move || {
            Schema::warm_up();
            scrubber.warm_up();
        });
        // A command that is refused should leave no new store behind, and start no server.
        let host = self.clone();
        if Store::may_exist(&self.0.store_location) {
            tokio::spawn(async move {
                host.store().await?.warm_up();
                host.redactor().await.map(drop)
            });
        }
        let host = self.clone();
        if !self.manifest().has_servers() {
            tokio::spawn(async move { host.tools().await.map(drop) });
        }
    }

    /// For what only looks at stored runs. In a mistyped folder that must leave no new store behind.
    pub(crate) async fn store_or_empty(&self) -> Result<Store> {
        if self.has_store() {
            return self.store().await.cloned();
        }
        Store::in_memory(&self.0.store_location)
    }

    fn has_store(&self) -> bool {
        self.0.store.initialized() || Store::may_exist(&self.0.store_location)
    }

    async fn sandbox(&self) -> Result<&Sandbox> {
        let Parts { capabilities, cache_folder, sandbox, .. } = &*self.0;
        sandbox
            .get_or_try_init(|| async {
                Sandbox::new(capabilities.clone(), cache_folder.clone(), self.observer())
            })
            .await
    }

    async fn model(&self) -> Result<&Arc<Model>> {
        let Parts { manifest, credentials, network, model, .. } = &*self.0;
        model
            .get_or_try_init(|| async { Model::new(manifest, credentials, network).map(Arc::new) })
            .await
    }

    async fn planner(&self) -> Result<Option<Arc<Model>>> {
        let Parts { manifest, credentials, network, planner, .. } = &*self.0;
        let model = |table| Model::of_table(manifest, table, credentials, network).map(Arc::new);
        planner
            .get_or_try_init(|| async { manifest.planner().map(model).transpose() })
            .await
            .cloned()
    }
}

/// An empty name is most often a variable that was not set, and would put strangers in one place.
fn check_name(what: &str, name: &str) -> Result<()> {
    const MAX_BYTES: usize = 512;
    if name.trim().is_empty() || name.len() > MAX_BYTES {
        return Err(bad_input!(
            "the {what} must not be blank, or longer than {MAX_BYTES} bytes. Give a name, or leave it out"
        ));
    }
    Ok(())
}
