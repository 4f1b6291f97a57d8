//! An agent's component: linked once, and instantiated once for each run.

use std::sync::Arc;

use wasmtime::Store;
use wasmtime::component::InstancePre;

use super::meter::metered;
use super::pool::{Prepared, Slot};
use super::runtime::new_store;
use super::{Compiled, Fault, Role, Sandbox, Wasm};
use crate::base::error::Result;
use crate::base::run_error::RunError;
use crate::base::types::Tier;
use crate::services::capability::bindings::agent::{Context, Decision};
use crate::services::capability::bindings::{IsAgent, IsAgentPre};
use crate::services::capability::released::{self, Versioned};
use crate::services::capability::{Caller, Grants, GuestState, Reach, RunContext};
use crate::storage::record::AgentVersion;

type Pre = Versioned<IsAgentPre<GuestState>, released::IsAgentPre<GuestState>>;

fn typed(linked: InstancePre<GuestState>) -> wasmtime::Result<Pre> {
    if released::is_exported_by(&linked, "agent") {
        released::IsAgentPre::new(linked).map(Versioned::Released)
    } else {
        IsAgentPre::new(linked).map(Versioned::Current)
    }
}

#[derive(Clone)]
pub struct LinkedAgent {
    pub wasm: Wasm,
    pub grants: Grants,
    pub readable_tiers: Vec<Tier>,
    pub uses_model: bool,
    /// Whether the host offers it memory as tools, in place of its imports.
    pub memory_tools: bool,
    /// The embedder's capabilities that it imports, and whose calls the journal does not see.
    pub unjournalled: Vec<String>,
    pre: Arc<Prepared<Pre>>,
}

pub struct AgentInstance {
    run: Arc<RunContext>,
    store: Store<GuestState>,
    exports: Versioned<IsAgent, released::IsAgent>,
    /// Dropped after the store.
    _slot: Slot,
}

impl Sandbox {
    pub async fn link_agent(&self, wasm: Wasm, grants: Grants) -> Result<LinkedAgent, RunError> {
        let compiled: Compiled = self.compile(wasm).await?;
        let pre = Arc::new(self.link(&compiled, Role::Agent, typed, &grants)?);
        let needed = self.needed_grants(&compiled);
        let uses_model = needed.contains(&"model");
        let unjournalled = grants
            .capabilities(&self.capabilities)
            .filter(|it| !it.is_journalled && needed.contains(&it.name.as_str()));
        let unjournalled = unjournalled.map(|it| it.name.clone()).collect();
        let readable_tiers = grants.readable_tiers(&self.capabilities);
        Ok(LinkedAgent {
            wasm: compiled.wasm,
            grants,
            readable_tiers,
            uses_model,
            memory_tools: false,
            unjournalled,
            pre,
        })
    }
}

impl LinkedAgent {
    pub fn version(&self) -> AgentVersion {
        let (name, grants) = (self.wasm.name.clone(), self.grants.names());
        AgentVersion { name, grants, memory_tools: self.memory_tools }
    }

    pub fn sees_attachments(&self) -> bool {
        matches!(self.pre.on_demand, Versioned::Current(_))
    }

    pub async fn instantiate(
        &self,
        run: &Arc<RunContext>,
        seed: [u8; 32],
    ) -> Result<AgentInstance, Fault> {
        let journal = &run.journal;
        let caller = Caller {
            run: run.clone(),
            call: 0,
            untrusted: false,
            component: self.wasm.digest.clone(),
        };
        let state = GuestState::new(Reach::Agent { caller, seed }, &journal.budget.limits)
            .map_err(|cause| Fault::new(cause, &journal.budget.limits))?;
        let (pre, slot) = self.pre.lease(&journal.budget.limits).await;
        let engine = match pre {
            Versioned::Current(pre) => pre.engine(),
            Versioned::Released(pre) => pre.engine(),
        };
        let mut store = new_store(engine, state, &journal.budget.limits);
        let instantiating = async {
            Ok(match pre {
                Versioned::Current(pre) => {
                    Versioned::Current(pre.instantiate_async(&mut store).await?)
                }
                Versioned::Released(pre) => {
                    Versioned::Released(pre.instantiate_async(&mut store).await?)
                }
            })
        };
        let exports =
            metered(&journal.budget.limits, |cpu| journal.budget.charge(cpu), instantiating)
                .await?;
        Ok(AgentInstance { run: run.clone(), store, exports, _slot: slot })
    }
}

impl AgentInstance {
    pub async fn decide(&mut self, context: &Context) -> Result<Decision, Fault> {
        let (journal, output) = (&self.run.journal, self.store.data().output.clone());
        let deciding = async {
            match &self.exports {
                Versioned::Current(it) => {
                    it.bulkhead_agent_agent().call_decide(&mut self.store, context).await
                }
                Versioned::Released(it) => it
                    .bulkhead_agent_agent()
                    .call_decide(&mut self.store, &context.clone().into())
                    .await
                    .map(Into::into),
            }
        };
        let decision =
            metered(&journal.budget.limits, |cpu| journal.budget.charge(cpu), deciding).await;
        output.record(journal, 0);
        decision
    }
}
