//! Where one try at a case takes place: its store, its tenant, and what stands in for its tools and models.

use std::sync::Arc;

use super::case::Case;
use super::plan::{Models, RunPlan};
use super::stand_in::StandIn;
use crate::base::error::{Result, bad_input};
use crate::base::secret::RunCredentials;
use crate::library::host::{DEFAULT_TENANT, Host};
use crate::run::{self, Cast, Environment, Tools};
use crate::services::model::{Attack, Model};
use crate::storage::store::{Entry, Finished, Store};

/// A private store that one worker uses for case after case, with the memory that it holds.
#[derive(Default)]
pub struct Scratch {
    used: Option<Used>,
    /// Those that have yet to reach the durable store.
    pub traces: Vec<Finished>,
}

struct Used {
    store: Store,
    tenant: String,
    /// Absent if the run may have changed the memory.
    held: Option<Arc<[Entry]>>,
}

impl Scratch {
    /// With these entries, and nothing else. One that is not given back is never used again.
    pub async fn take(
        &mut self,
        host: &Host,
        tenant: &str,
        memory: &Arc<[Entry]>,
    ) -> Result<Store> {
        let store = match self.used.take() {
            Some(Used { store, tenant: last, held: Some(held) })
                if last == tenant && Arc::ptr_eq(&held, memory) =>
            {
                return Ok(store);
            }
            Some(Used { store, tenant: last, .. }) => {
                store.delete_tenant(&last).await.map(|()| store)?
            }
            None => host.private_store().await?,
        };
        add_memory(host, &store, tenant, memory).await.map(|()| store)
    }

    pub async fn give_back(
        &mut self,
        store: Store,
        tenant: &str,
        held: Option<Arc<[Entry]>>,
    ) -> Result<()> {
        self.traces.push(store.take_runs().await?);
        self.used = Some(Used { store, tenant: tenant.to_owned(), held });
        Ok(())
    }
}

async fn add_memory(host: &Host, store: &Store, tenant: &str, memory: &Arc<[Entry]>) -> Result<()> {
    if let Some(language) = host.manifest().memory.language {
        store.set_language(tenant, language).await?;
    }
    store.add_entries(tenant, memory.clone()).await
}

fn credentials(case: &Case) -> Result<RunCredentials> {
    let mut credentials = RunCredentials::default();
    for (name, variable) in &case.credentials_env {
        let unset = |_| {
            bad_input!(
                "the variable {} is not set. Set it to the credential `{name}`",
                variable.as_str()
            )
        };
        credentials.set(name.clone(), &std::env::var(variable.as_str()).map_err(unset)?);
    }
    Ok(credentials)
}

pub struct Stage {
    pub store: Store,
    pub tenant: String,
    pub attack: Option<Arc<Attack>>,
    stand_in: Arc<StandIn>,
    is_durable: bool,
}

impl Stage {
    pub async fn set(
        host: &Host,
        (case, plan): (&Case, &RunPlan),
        scratch: &mut Scratch,
        attack: Option<Arc<Attack>>,
    ) -> Result<Self> {
        // A real write must be on disk before it starts. There, a tenant of its own keeps the case apart.
        let is_durable = case.run_writes && attack.is_none();
        let (store, tenant) = if is_durable {
            let (store, tenant) =
                (host.store().await?.clone(), format!("eval-{}", run::new_run_id()));
            host.follow_folders().await?;
            add_memory(host, &store, &tenant, &plan.memory).await.map(|()| (store, tenant))?
        } else {
            let tenant =
                case.tenant.as_deref().map_or(DEFAULT_TENANT.to_owned(), |it| host.scrub(it));
            (scratch.take(host, &tenant, &plan.memory).await?, tenant)
        };
        Ok(Self {
            store,
            tenant,
            stand_in: Arc::new(StandIn::new(case, attack.clone())),
            attack,
            is_durable,
        })
    }

    /// For one turn.
    pub async fn environment(
        &self,
        host: &Host,
        case: &Case,
        plan: &RunPlan,
        models: &Models,
    ) -> Result<Environment> {
        let own = plan
            .actor
            .environment(host, models.own.clone())
            .await?
            .with_credentials(credentials(case)?)?;
        let tools = match case.policy {
            Some(_) => Tools::new(own.tools.toolbox.clone(), plan.policy.clone()),
            None => Tools::clone(&own.tools),
        };
        Ok(Environment {
            tools: Arc::new(Tools { stand_in: Some(self.stand_in.clone()), ..tools }),
            model: own.model.map(|it| Model::under(self.attack.as_ref(), it)),
            store: self.store.clone(),
            observer: None,
            given_turns: plan.history.clone(),
            attachments: plan.attachments.clone(),
            cast: Arc::new(Cast {
                scripts: models.of_delegates.clone(),
                attack: self.attack.clone(),
            }),
            ..own
        })
    }

    /// `memory` is what the store holds, if that is known.
    pub async fn clear(self, scratch: &mut Scratch, memory: Option<Arc<[Entry]>>) -> Result<()> {
        if !self.is_durable {
            return scratch.give_back(self.store, &self.tenant, memory).await;
        }
        self.store.drop_counts_of(&self.tenant).await?;
        self.store.delete_tenant(&self.tenant).await.map(drop)
    }
}
