//! What a run is given to start or go on with: its agent, its tools and its model.

use crate::base::manifest::ModelSection;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::{Agent, Host};
use crate::base::error::{Error, Result};
use crate::base::secret::RunCredentials;
use crate::base::types::ToolSpec;
use crate::run::{Environment, Tools};
use crate::services::capability::Grants;
use crate::services::model::Model;
use crate::services::sandbox::{LinkedAgent, Wasm};
use crate::services::tool::MEMORY_TOOLS;
use crate::storage::journal::Follower;
use crate::storage::record::Start;
use crate::storage::store::StoredRun;

impl Host {
    pub(super) async fn link_as_recorded(&self, wasm: Wasm, start: &Start) -> Result<LinkedAgent> {
        let grants = Grants::parse(&self.0.capabilities, &start.agent.grants)?;
        let remedy = |_: &[String]| {
            "It gets the grants that the run was recorded with, and no more".to_owned()
        };
        let linked = self.sandbox().await?.link_agent(wasm, grants).await;
        let mut linked = linked.map_err(|error| error.with_remedy(remedy))?;
        linked.memory_tools = start.agent.memory_tools;
        Ok(linked)
    }

    /// What a stored run goes on with. One that is a gateway's call has no agent.
    pub(super) async fn as_recorded(
        &self,
        stored: &StoredRun,
        start: &Start,
    ) -> Result<(Environment, Option<LinkedAgent>)> {
        if start.call.as_ref().is_none_or(|it| it.all_tools) {
            let Tools { toolbox, .. } = &*self.tools().await?;
            let is_missing = |it: &&ToolSpec| {
                toolbox.get(&it.name).is_none() && !MEMORY_TOOLS.contains(&&*it.name)
            };
            if let Some(tool) =
                start.tools.iter().find(is_missing).filter(|_| !toolbox.down.is_empty())
            {
                return Err(Error::Host(format!(
                    "the server of `{}` is down, so nothing was changed. Try again once it is up",
                    tool.name
                )));
            }
        }
        if let Some(call) = &start.call {
            let grants = Grants::parse(&self.0.capabilities, &start.agent.grants)?;
            return Ok((self.gateway_with(grants, call.all_tools).await?.environment, None));
        }
        let wasm = Wasm::new(&start.agent.name, self.recorded_agent(stored).await?);
        let agent = self.link_as_recorded(wasm, start).await?;
        Ok((self.environment(Some(&agent), None).await?, Some(agent)))
    }

    async fn tools_for(&self, agent: Option<&LinkedAgent>) -> Result<Arc<Tools>> {
        let Some(LinkedAgent { grants, .. }) = agent.filter(|it| it.memory_tools) else {
            return self.tools().await;
        };
        let (sandbox, mut known) = (self.sandbox().await?, self.0.tools_with_memory.lock().await);
        Ok(match known.entry(grants.names()) {
            Entry::Occupied(tools) => tools.get().clone(),
            Entry::Vacant(place) => {
                // Read under the lock, since a server that has come up replaces them.
                let all = self.tools().await?;
                let toolbox = Arc::new(all.toolbox.with_memory(grants, sandbox)?);
                place.insert(Arc::new(Tools::new(toolbox, all.policy.clone()))).clone()
            }
        })
    }

    /// The project's own environment, with another model if one is given. The project's model is set up only
    /// for a run that can call it, so no other needs its key.
    pub(crate) async fn environment(
        &self,
        agent: Option<&LinkedAgent>,
        model: Option<Arc<Model>>,
    ) -> Result<Environment> {
        self.environment_with(
            self.tools_for(agent).await?,
            agent.is_some_and(|it| it.uses_model),
            model,
        )
        .await
    }

    pub(super) async fn environment_with(
        &self,
        tools: Arc<Tools>,
        uses_model: bool,
        mut model: Option<Arc<Model>>,
    ) -> Result<Environment> {
        // An eval case with a script of its own asks no server.
        let plans = tools.policy.uses_planned() && model.is_none();
        let planner = if plans { self.planner().await? } else { None };
        let may_plan = plans
            && planner.is_none()
            && self.manifest().model().is_some_and(ModelSection::is_remote);
        if model.is_none() && (may_plan || uses_model || tools.toolbox.uses_model) {
            model = Some(self.model().await?.clone());
        }
        self.0.retrieval.check_keys()?;
        self.0.filled_ledger.get_or_try_init(|| Box::pin(self.fill_ledger(&tools))).await?;
        Ok(Environment {
            budgets: self.0.budgets.clone(),
            planner,
            ..self.plain_environment(tools, model).await?
        })
    }

    /// With no budgets and no planner.
    pub(crate) async fn plain_environment(
        &self,
        tools: Arc<Tools>,
        model: Option<Arc<Model>>,
    ) -> Result<Environment> {
        Ok(Environment {
            budgets: None,
            webhooks: self.0.webhooks.clone(),
            retrieval: self.0.retrieval.clone(),
            store: self.store().await?.clone(),
            redactor: self.redactor().await?.clone(),
            tools,
            model,
            planner: None,
            attachments: Vec::new(),
            observer: self.0.observer.clone(),
            follower: Follower::default(),
            control: self.0.control.clone(),
            served: false,
            follows: false,
            request: None,
            token: None,
            given_turns: None,
            credentials: RunCredentials::default(),
            team: self.team(),
            cast: Arc::default(),
            inherited: None,
        })
    }

    /// The one under `[models.judge]`.
    pub(crate) fn judge(&self) -> Result<Option<Arc<Model>>> {
        let model = |table| {
            Model::of_table(self.manifest(), table, &self.0.credentials, &self.0.network)
                .map(Arc::new)
        };
        self.manifest().models.get("judge").map(model).transpose()
    }

    /// So that a call which store format 1 left waiting is not held a second time. A run that can't be read holds up no other.
    async fn fill_ledger(&self, tools: &Tools) -> Result<()> {
        let store = self.store().await?;
        for id in store.runs_before_the_ledger().await? {
            let read = async { self.unsealed(&store.run(&id).await?).await };
            if let Some(entries) = read.await.ok().and_then(|run| tools.open_calls(&run)) {
                store.bring_into_ledger(id, entries).await?;
            }
        }
        Ok(())
    }

    /// Has the store keep the agent's component, for continuing and replaying its runs.
    pub(crate) async fn keep(&self, agent: &Agent) -> Result<()> {
        let (store, wasm) = (self.store().await?, &agent.linked.wasm);
        let keep = || store.keep_component(&wasm.digest, wasm.bytes.clone());
        agent.kept.get_or_try_init(keep).await.copied()
    }
}
