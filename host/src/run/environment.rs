//! Where a run takes place.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::control::Control;
use super::ending::Stopped;
use super::tools::Tools;
use crate::base::attachment::Attachment;
use crate::base::error::Result;
use crate::base::manifest::Webhook;
use crate::base::run_error::RunError;
use crate::base::secret::{Redactor, RunCredentials};
use crate::services::memory::Retrieval;
use crate::services::model::{Attack, Model};
use crate::services::sandbox::LinkedAgent;
use crate::storage::journal::{Follower, Observer};
use crate::storage::record::{Delegated, History, Start};
use crate::storage::store::{Budgets, Request, Store, StoredRun};

/// What a run is given: the project's own store, tools and model, or an eval case's.
#[derive(Clone)]
pub struct Environment {
    pub store: Store,
    pub redactor: Arc<Redactor>,
    pub tools: Arc<Tools>,
    pub model: Option<Arc<Model>>,
    /// Absent: `model` makes the plans.
    pub planner: Option<Arc<Model>>,
    /// Those that a new run starts with.
    pub attachments: Vec<Attachment>,
    pub retrieval: Arc<Retrieval>,
    pub budgets: Option<Arc<Budgets>>,
    pub webhooks: Arc<[Webhook]>,
    pub observer: Option<Observer>,
    pub follower: Follower,
    pub control: Arc<Control>,
    /// Whether a server that starts is to resume the run.
    pub served: bool,
    /// Whether a turn is refused while the one before it is yet to be resumed.
    pub follows: bool,
    /// The idempotency key of a run that is to begin.
    pub request: Option<Request>,
    /// The digest of the user's token that asks for a run to begin.
    pub token: Option<[u8; 32]>,
    /// Turns that an eval case gives in place of a stored thread's.
    pub given_turns: Option<History>,
    /// Set by [`with_credentials`](Self::with_credentials).
    pub credentials: RunCredentials,
    pub team: Arc<dyn Team>,
    pub cast: Arc<Cast>,
    /// Set for a child.
    pub inherited: Option<Inherited>,
}

/// What a child has from its parent while that drives it.
#[derive(Clone)]
pub struct Inherited {
    pub writing: Arc<tokio::sync::Mutex<()>>,
    pub is_overtaken: bool,
}

/// The models that an eval case gives to delegates.
#[derive(Default)]
pub struct Cast {
    /// By the name of a delegate's tool.
    pub scripts: BTreeMap<String, Arc<Model>>,
    pub attack: Option<Arc<Attack>>,
}

/// A project's delegates. Each comes as its own manifest has it, but for memory that its parent lacks.
#[async_trait::async_trait]
pub trait Team: Send + Sync {
    /// With the first record that a new run of its own would have. `parent` is the parent's id and first record.
    async fn hire(
        &self,
        above: &Environment,
        parent: (&str, &Start),
        child: &Delegated,
    ) -> Result<(Environment, LinkedAgent, Start), RunError>;

    /// For a child that has begun.
    async fn recall(
        &self,
        above: &Environment,
        child: &Delegated,
        stored: &StoredRun,
        start: &Start,
    ) -> Result<(Environment, LinkedAgent)>;

    /// Tells the host's observer and collector that a child has stopped.
    fn report(&self, stopped: &Stopped, environment: &Environment);
}

impl Environment {
    /// For the one run that has them. They are scrubbed from all that it records.
    pub fn with_credentials(self, credentials: RunCredentials) -> Result<Self> {
        credentials.check()?;
        Ok(Self { redactor: self.redactor.with(&credentials), credentials, ..self })
    }
}
