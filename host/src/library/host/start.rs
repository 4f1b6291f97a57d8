//! Making a run's first record from its options.

use std::path::PathBuf;
use std::sync::Arc;

use serde_json::Value;

use super::options::check_goal;
use super::{DEFAULT_TENANT, Host, RunOptions};
use crate::base::attachment::Attachment;
use crate::base::error::{Result, bad_input};
use crate::base::run_error::RunError;
use crate::base::types::ToolSpec;
use crate::base::{files, json};
use crate::run::{Environment, context, output};
use crate::services::model::Model;
use crate::services::tool::Tool;
use crate::storage::record::{
    AgentVersion, ENCODING, History, Identity, PacketSize, Start, Versions,
};
use crate::storage::store::Owner;

impl Host {
    /// The manifest's.
    pub(super) async fn output_schema(&self) -> Result<&Option<Value>> {
        let read = |path: &PathBuf| {
            let path = self.manifest().resolve(path);
            let wrong = |cause: &dyn std::fmt::Display| bad_input!("{}: {cause}", path.display());
            let schema =
                serde_json::from_str(&files::read_text(&path, 1)?).map_err(|it| wrong(&it))?;
            output::compile(&schema).map_err(|it| wrong(&it)).map(|_| schema)
        };
        let file = self.manifest().agent.output_schema.as_ref();
        self.0.output_schema.get_or_try_init(|| async { file.map(read).transpose() }).await
    }

    async fn output_schema_for(&self, options: &RunOptions) -> Result<Option<Value>, RunError> {
        match (&options.output_schema, self.output_schema().await?) {
            // It reaches the model with the instructions.
            (Some(_), _) if options.scope.is_some() => Err(RunError::NotAllowed {
                what: "set an output schema. Only the backend can".to_owned(),
            }),
            (Some(own), _) => Ok(Some(output::compile(own)?.source)),
            (None, manifests) => Ok(manifests.clone()),
        }
    }

    fn versions(&self, agent: &str, environment: &Environment) -> Versions {
        Versions {
            bulkhead: env!("CARGO_PKG_VERSION").to_owned(),
            agent: agent.to_owned(),
            instructions: json::digest(self.manifest().agent.instructions.as_bytes()),
            tools: environment.tools.versions.clone(),
            model: environment.model.as_deref().map(Model::version),
        }
    }

    /// A new run's first record. `digest` is the agent's, and is empty where there is none.
    pub(crate) async fn start(
        &self,
        id: &str,
        agent: AgentVersion,
        digest: &str,
        options: RunOptions,
        environment: &Environment,
    ) -> Result<Start, RunError> {
        let options = options.in_scope();
        options.check_is_allowed()?;
        options.check()?;
        let (manifest, context) = (&self.0.manifest, options.its_context().clone());
        let shown = if digest.is_empty() {
            Vec::new()
        } else {
            context::named_in(&manifest.agent.instructions)
        };
        if let Some(name) = shown.iter().find(|name| !context.contains_key(**name)) {
            return Err(bad_input!("the instructions have {{{{context.{name}}}}}, and the run's context has no `{name}`. Give it one").into());
        }
        let output_schema =
            if digest.is_empty() { None } else { self.output_schema_for(&options).await? };
        let attachments = Attachment::references(&options.attachments);
        let history = options.history.as_ref().filter(|_| options.thread.is_none());
        let history =
            history.map(|turns| History::fitting(turns, manifest.agent.context_tokens).turns);
        let brief = options.brief(&environment.tools.toolbox)?;
        let goal =
            options.goal.or_else(|| manifest.goal.clone().filter(|it| !it.trim().is_empty()));
        let goal = goal.ok_or(RunError::NoGoal)?;
        check_goal(&goal)?;
        let (tenant, user, thread) = (
            options.tenant.unwrap_or_else(|| DEFAULT_TENANT.to_owned()),
            options.user,
            options.thread,
        );
        let (store, owner) =
            (&environment.store, Owner::new(&tenant, user.as_deref(), thread.as_deref()));
        let task = match options.task {
            None if thread.is_some() => store.task_of_thread(&tenant, owner).await?,
            Some(name) if options.scope.is_some() => Some(store.own_task(owner, &name)),
            named => named,
        };
        let (only_tools, disclosed) =
            (options.scope.and_then(|it| it.tools), environment.tools.offered());
        let tools: Arc<[ToolSpec]> = match &only_tools {
            Some(names) => {
                disclosed.iter().filter(|it| names.contains(&it.name)).cloned().collect()
            }
            None => disclosed,
        };
        let is_a_strangers = |spec: &ToolSpec| {
            environment.tools.toolbox.get(&spec.name).is_some_and(Tool::is_described_by_a_stranger)
        };
        let unvetted =
            brief.token.is_some() || !shown.is_empty() || tools.iter().any(is_a_strangers);
        let traceparent = cfg_select! {
            feature = "telemetry" => options.traceparent.filter(|it| crate::library::telemetry::parent(it).is_some()),
            _ => None,
        };
        Ok(Start {
            encoding: ENCODING,
            goal,
            eval_case: options.eval_case,
            manifest: manifest.path().map(|path| path.to_string_lossy().into_owned()),
            manifest_location: self.0.manifest_location.clone(),
            manifest_digest: self.0.manifest_digest.clone(),
            instructions: manifest.agent.instructions.clone(),
            identity: Identity {
                tenant,
                task: task.unwrap_or_else(|| id.to_owned()),
                user,
                thread,
                scopes: manifest.memory.scopes.clone(),
                only_tools,
                is_chat: history.is_some(),
                context,
                ..Identity::default()
            },
            labels: options.labels,
            traceparent,
            call: None,
            parent: None,
            asks: manifest.agent.ask,
            untrusted: !attachments.is_empty(),
            attachments,
            output_schema,
            unvetted,
            brief,
            history: history.unwrap_or_default(),
            agent,
            tools,
            packet: PacketSize {
                entries: manifest.memory.packet_entries,
                tokens: manifest.memory.packet_tokens,
            },
            context_tokens: manifest.agent.context_tokens,
            limits: manifest.limits.clone(),
            seed: format!("{:032x}{:032x}", rand::random::<u128>(), rand::random::<u128>()),
            versions: self.versions(digest, environment),
        })
    }
}
