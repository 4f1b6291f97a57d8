//! The project's tools, which are loaded once, and the servers among them that were down then.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::RwLock;

use super::{Host, HostBuilder, Parts};
use crate::base::error::Result;
use crate::base::net::Keys;
use crate::run::{Policy, Tools};
use crate::services::capability::Protected;
use crate::services::tool::{Kind, Loader, Servers, Toolbox};
use crate::storage::journal::Progress;

impl Host {
    /// It knows of no lock.
    pub(super) async fn unlocked_loader(&self) -> Result<Loader<'_>> {
        let Parts {
            manifest, credentials, scrubber, network, store_location, cache_folder, ..
        } = &*self.0;
        // A store that was moved to Postgres may have left its folder behind, with the same key.
        let store = store_location.folder().unwrap_or(HostBuilder::DEFAULT_STORE.as_ref());
        let protected = Protected { store, cache: cache_folder.as_deref() };
        let (sandbox, keys, observer) =
            (self.sandbox().await?, Keys::new(credentials, scrubber, network), self.observer());
        Ok(Loader {
            manifest,
            sandbox,
            credentials,
            scrubber,
            network,
            keys,
            observer,
            protected,
            lock: None,
        })
    }

    pub(super) async fn loader(&self) -> Result<Loader<'_>> {
        Ok(Loader { lock: self.current_lock().await?, ..self.unlocked_loader().await? })
    }

    pub(crate) async fn tools(&self) -> Result<Arc<Tools>> {
        let servers = if self.0.servers_may_be_down { Servers::MayBeDown } else { Servers::Needed };
        let load = || Box::pin(async move { self.load_tools(servers).await.map(RwLock::new) });
        Ok(self.0.tools.get_or_try_init(load).await?.read().clone())
    }

    /// It starts no MCP server, and needs none of their keys.
    pub(super) async fn tools_without_servers(&self) -> Result<Arc<Tools>> {
        if !self.manifest().has_servers() {
            return self.tools().await;
        }
        let load = || self.load_tools(Servers::LeftOut);
        self.0.tools_without_servers.get_or_try_init(load).await.cloned()
    }

    /// A boxed future, since it comes to call itself.
    fn load_tools(&self, servers: Servers) -> BoxFuture<'_, Result<Arc<Tools>>> {
        Box::pin(async move {
            let toolbox = Toolbox::load(&self.loader().await?, &self.0.native_tools, servers).await;
            let toolbox = toolbox.map_err(|it| it.map_message(|text| self.scrub(text)))?;
            let mut below = Vec::new();
            for delegate in self.0.delegates.values() {
                let tools = if servers == Servers::LeftOut {
                    delegate.tools_without_servers().boxed()
                } else {
                    delegate.tools().boxed()
                };
                below.push(tools.await?.toolbox.clone());
            }
            let toolbox = toolbox.above(below);
            let policy =
                if servers == Servers::LeftOut { Policy::of_any_tools } else { Policy::new };
            let policy = policy(self.manifest(), &toolbox)?;
            let tools = Arc::new(Tools::new(Arc::new(toolbox), Arc::new(policy)));
            // A rule that does not fit a delegate's tool shows now, and not at its first call.
            self.tools_below(&tools, servers == Servers::LeftOut).await.map(|_| tools)
        })
    }

    /// Each delegate below this host, by the tools that lead to it, with its tools as it has them under these.
    pub(crate) async fn tools_below(
        &self,
        own: &Arc<Tools>,
        without_servers: bool,
    ) -> Result<Vec<(Vec<String>, Arc<Tools>)>> {
        let (mut found, mut left) = (Vec::new(), vec![(Vec::new(), self, own.clone())]);
        while let Some((path, host, above)) = left.pop() {
            for (name, delegate) in &host.0.delegates {
                let tools = if without_servers {
                    delegate.tools_without_servers().await?
                } else {
                    delegate.tools().await?
                };
                let handoff = above
                    .toolbox
                    .get(name)
                    .is_some_and(|it| it.kind == Kind::Agent { handoff: true });
                let (path, tools) = (
                    [&path[..], std::slice::from_ref(name)].concat(),
                    Arc::new(tools.under(&above, handoff)?),
                );
                found.push((path.clone(), tools.clone()));
                left.push((path, delegate, tools));
            }
        }
        Ok(found)
    }

    /// Tries once more to start each server that was [down](HostBuilder::servers_may_be_down). Returns how many still
    /// are. A [`Gateway`](crate::Gateway) has the tools that there were when it was made.
    pub async fn retry_servers(&self) -> usize {
        let mut down = 0;
        let hosts: Vec<_> = self.others().iter().chain([self]).flat_map(Self::tree).collect();
        // Each delegate before its parent, which has its tools too.
        for host in hosts.into_iter().rev() {
            let _alone = host.0.retrying.lock().await;
            let Some(current) = host.0.tools.get() else { continue };
            let numbers = current.read().toolbox.down.clone();
            let mut outcomes = vec![host.follow_delegates(current).await];
            for number in numbers {
                outcomes.push(Box::pin(host.retry_server(current, number)).await);
            }
            for error in outcomes.into_iter().filter_map(Result::err) {
                let warning = format!("a server's tools are still left out: {error}");
                host.observer()(Progress::Warning(&host.scrub(&warning)));
            }
            down += current.read().toolbox.down.len();
        }
        down
    }

    async fn retry_server(&self, current: &RwLock<Arc<Tools>>, number: usize) -> Result<()> {
        let so_far = current.read().toolbox.clone();
        match so_far.retry(&self.loader().await?, number).await? {
            Some(toolbox) => self.replace_tools(current, toolbox).await,
            None => Ok(()),
        }
    }

    async fn follow_delegates(&self, current: &RwLock<Arc<Tools>>) -> Result<()> {
        let toolbox_of = |it: &Self| Some(it.0.tools.get()?.read().toolbox.clone());
        let below: Vec<_> = self.0.delegates.values().filter_map(toolbox_of).collect();
        let so_far = current.read().toolbox.clone();
        if so_far.is_above(&below) {
            return Ok(());
        }
        self.replace_tools(current, Toolbox::clone(&so_far).above(below)).await
    }

    async fn replace_tools(&self, current: &RwLock<Arc<Tools>>, toolbox: Toolbox) -> Result<()> {
        let policy = Arc::new(Policy::new(self.manifest(), &toolbox)?);
        let mut with_memory = self.0.tools_with_memory.lock().await;
        *current.write() = Arc::new(Tools::new(Arc::new(toolbox), policy));
        with_memory.clear();
        Ok(())
    }
}
