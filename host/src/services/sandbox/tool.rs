//! A tool's component: linked once, and instantiated afresh for each call.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;
use wasmtime::component::InstancePre;

use super::meter::metered;
use super::pool::Prepared;
use super::runtime::new_store;
use super::{Fault, Role, Sandbox, Wasm};
use crate::base::error::Result;
use crate::base::manifest::{Breach, Limit, Limits};
use crate::base::run_error::RunError;
use crate::services::capability::bindings::IsToolPre;
use crate::services::capability::bindings::imports::types::ToolSpec;
use crate::services::capability::released::{self, Versioned};
use crate::services::capability::{Caller, Folder, Grants, GuestState, Reach, Routes, Traffic};

type Pre = Versioned<IsToolPre<GuestState>, released::IsToolPre<GuestState>>;

fn typed(linked: InstancePre<GuestState>) -> wasmtime::Result<Pre> {
    if released::is_exported_by(&linked, "tool") {
        released::IsToolPre::new(linked).map(Versioned::Released)
    } else {
        IsToolPre::new(linked).map(Versioned::Current)
    }
}

/// The two versions have the same functions.
macro_rules! in_either {
    ($pre:expr, $name:ident => $work:expr) => {
        match $pre {
            Versioned::Current($name) => $work,
            Versioned::Released($name) => $work,
        }
    };
}

pub struct LinkedTool {
    pub name: String,
    pub digest: Arc<str>,
    pub uses_model: bool,
    pre: Prepared<Pre>,
}

/// What came of a call.
pub struct Called {
    pub returned: Result<Result<String, String>, Fault>,
    /// Whether the tool's `call` was reached.
    pub began: bool,
    pub traffic: Option<Traffic>,
}

impl Sandbox {
    pub async fn link_tool(&self, wasm: Wasm, grants: &Grants) -> Result<LinkedTool, RunError> {
        let compiled = self.compile(wasm).await?;
        let pre = self.link(&compiled, Role::Tool, typed, grants)?;
        let uses_model = self.needed_grants(&compiled).contains(&"model");
        Ok(LinkedTool { name: compiled.wasm.name, digest: compiled.wasm.digest, uses_model, pre })
    }
}

impl LinkedTool {
    /// Whether a result that is a `data:` URL stands for a file.
    pub fn may_attach(&self) -> bool {
        matches!(self.pre.on_demand, Versioned::Current(_))
    }

    pub async fn describe(&self, limits: &Limits) -> Result<Vec<ToolSpec>, Fault> {
        let state =
            GuestState::new(Reach::Nothing, limits).map_err(|cause| Fault::new(cause, limits))?;
        let describing = async {
            in_either!(&self.pre.on_demand, pre => {
                let mut store = new_store(pre.engine(), state, limits);
                let exports = pre.instantiate_async(&mut store).await?;
                exports.bulkhead_agent_tool().call_describe(&mut store).await
            })
        };
        metered(limits, call_budget(limits), describing).await
    }

    pub async fn call(
        &self,
        caller: &Caller,
        folders: &[Folder],
        routes: &Arc<Routes>,
        name: &str,
        arguments: &Value,
    ) -> Called {
        let journal = &caller.run.journal;
        let (pre, _slot) = self.pre.lease(&journal.budget.limits).await;
        let state = match GuestState::new(
            Reach::Tool { caller: caller.clone(), folders, routes },
            &journal.budget.limits,
        ) {
            Ok(state) => state,
            Err(cause) => {
                let why = format!("{cause:#}");
                let returned = match Fault::new(cause, &journal.budget.limits) {
                    fault @ Fault::NoRoom(_) => Err(fault),
                    _ => Ok(Err(why)),
                };
                return Called { returned, began: false, traffic: None };
            }
        };
        let (output, traffic) = (state.output.clone(), state.http.traffic());
        let check_traffic = || traffic.as_ref().map_or(Ok(()), Traffic::check);
        let mut own_budget = call_budget(&journal.budget.limits);
        let budget = |cpu| {
            check_traffic()?;
            Ok(journal.budget.charge(Duration::ZERO)?.min(own_budget(cpu)?))
        };
        let mut began = false;
        // Owns the store, so that the instance and its open requests end when this does.
        let calling = async {
            in_either!(pre, pre => {
                let mut store = new_store(pre.engine(), state, &journal.budget.limits);
                let exports = pre.instantiate_async(&mut store).await?;
                began = true;
                exports.bulkhead_agent_tool().call_call(&mut store, name, &arguments.to_string()).await
            })
        };
        let returned = metered(&journal.budget.limits, budget, calling).await;
        output.record(journal, caller.call);
        Called { returned: check_traffic().map_err(Fault::from).and(returned), began, traffic }
    }
}

/// Each call has `cpu_s` and `tool_timeout_s` of its own.
fn call_budget(limits: &Limits) -> impl FnMut(Duration) -> Result<Instant, Breach> {
    let (deadline, mut used) = (Instant::now() + limits.tool_timeout_s.0, Duration::ZERO);
    move |cpu| {
        used += cpu;
        if used > limits.cpu_s.0 {
            Err(limits.breach(Limit::Cpu))
        } else if Instant::now() >= deadline {
            Err(limits.breach(Limit::ToolTimeout))
        } else {
            Ok(deadline)
        }
    }
}
