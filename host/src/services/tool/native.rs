//! Tools that are an embedder's own Rust code.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::Value;

use super::{Kind, Outcome, Runner, Source};
use crate::base::json;
use crate::base::manifest::{Binding, ToolSection};
use crate::base::types::{SideEffect, ToolSpec};
use crate::services::capability::{CallInfo, RunContext};
use crate::storage::journal::Halt;

type Function = dyn Fn(Value, CallInfo) -> BoxFuture<'static, Result<String, String>> + Send + Sync;

/// A tool that runs in the host's own process, with no sandbox. Its calls pass through the same
/// schema check, policy, redaction, trace and replay as any other's.
#[derive(Clone)]
pub struct NativeTool {
    spec: ToolSpec,
    bind: BTreeMap<String, Binding>,
    untrusted: bool,
    function: Arc<Function>,
}

impl NativeTool {
    /// `parameters` is a JSON Schema, which the arguments have passed when `call` gets them. An error
    /// goes back to the agent. The tool counts as `write` unless it is given another side effect.
    pub fn new<F>(
        name: impl Into<String>,
        description: impl Into<String>,
        parameters: Value,
        call: impl Fn(Value) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<String, String>> + Send + 'static,
    {
        Self::with_call_info(name, description, parameters, move |arguments, _| call(arguments))
    }

    /// As [`new`](Self::new), for a tool that needs to know whose call it is, or its idempotency key.
    pub fn with_call_info<F>(
        name: impl Into<String>,
        description: impl Into<String>,
        parameters: Value,
        call: impl Fn(Value, CallInfo) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<String, String>> + Send + 'static,
    {
        let (name, description) = (name.into(), description.into());
        Self {
            spec: ToolSpec { name, description, parameters, side_effect: SideEffect::Write },
            bind: BTreeMap::new(),
            untrusted: false,
            function: Arc::new(move |arguments, info| call(arguments, info).boxed()),
        }
    }

    /// What a call changes, which is what policy goes by.
    pub fn side_effect(mut self, side_effect: SideEffect) -> Self {
        self.spec.side_effect = side_effect;
        self
    }

    /// Has the host fill one of the arguments in `parameters`. The agent neither sees it nor can set it.
    pub fn bind(mut self, argument: impl Into<String>, to: Binding) -> Self {
        self.bind.insert(argument.into(), to);
        self
    }

    /// Says that it returns content from outside, so that what a run then remembers is quarantined.
    pub fn untrusted(self) -> Self {
        Self { untrusted: true, ..self }
    }

    pub(super) fn source(&self) -> Source {
        let specs = vec![(self.spec.clone(), json::digest_of(&self.spec).into())];
        let source = Source::new(
            "the host's own code".to_owned(),
            Kind::Native,
            specs,
            Arc::new(self.clone()),
        );
        Source { untrusted: self.untrusted, ..source }
    }

    pub(super) fn section(&self) -> ToolSection {
        ToolSection { bind: self.bind.clone(), ..ToolSection::default() }
    }
}

#[async_trait::async_trait]
impl Runner for NativeTool {
    async fn call(
        &self,
        _: &str,
        arguments: &Value,
        run: &Arc<RunContext>,
        call: u32,
    ) -> Result<Outcome, Halt> {
        let calling = AssertUnwindSafe(async {
            (self.function)(arguments.clone(), run.call_info(call)).await
        })
        .catch_unwind();
        let panicked = |_| Outcome::cut_short("the tool panicked".to_owned());
        Outcome::within_limits(
            &run.journal,
            calling.map(|it| it.map_or_else(panicked, Outcome::from)),
        )
        .await
    }
}
