//! An embedder's own import, on the same path as the host's: through the journal.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use wasmtime::component::{ComponentNamedList, Lift, LinkerInstance, Lower};

use super::{Caller, Capability, GuestState, RunContext};
use crate::base::error::Error;
use crate::base::manifest::Limit;
use crate::storage::journal::{Effects, Halt};
use crate::storage::record::{CapabilityCall, CapabilityRequest, Identity, call_id};

/// Takes the functions of a [journalled capability](Capability::journalled).
pub struct JournalledInterface<'a> {
    instance: LinkerInstance<'a, GuestState>,
    capability: &'a Capability,
}

/// Who a call of a [native tool](crate::NativeTool::with_call_info) or of a
/// [journalled capability](Capability::journalled) is for.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct CallInfo {
    pub run_id: String,
    pub tenant: String,
    pub user: Option<String>,
    pub thread: Option<String>,
    pub task: String,
    /// The tool call's id, as the trace has it. None where an agent calls a capability itself.
    pub call_id: Option<String>,
    /// Names this tool call and no other, in any process. A REST tool sends the same as `Idempotency-Key`.
    pub idempotency_key: Option<String>,
}

impl RunContext {
    /// `call` is the number of the tool call, or 0 for the agent.
    pub fn call_info(&self, call: u32) -> CallInfo {
        let (run_id, Identity { tenant, user, thread, task, .. }) =
            (self.journal.run_id.clone(), self.identity.clone());
        let (call_id, idempotency_key) =
            (call > 0).then(|| (call_id(call), self.idempotency_key(call))).unzip();
        CallInfo { run_id, tenant, user, thread, task, call_id, idempotency_key }
    }

    pub fn idempotency_key(&self, call: u32) -> String {
        format!("{}-{call}", self.journal.run_id)
    }
}

impl Capability {
    /// A capability whose calls are recorded, without known secrets. A run that is continued or replayed
    /// gets the recorded results, and your functions are not called.
    ///
    /// `interface` is the name that guests import, with its version if it has one. Unless the capability is
    /// [`read_only`](Self::read_only), each call is on disk before it starts, and starts at most once.
    ///
    /// ```
    /// let rates = bulkhead::Capability::journalled("acme:billing/rates@0.1.0", "look up rates", |interface| {
    ///     interface.function("rate", async |_, (currency,): (String,)| (if currency == "EUR" { 1.1 } else { 1.0 },))
    /// })
    /// .read_only();
    /// ```
    pub fn journalled(
        interface: &str,
        ability: &str,
        define: impl Fn(&mut JournalledInterface<'_>) -> wasmtime::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (import, name) =
            (interface.to_owned(), interface.split('@').next().unwrap_or(interface));
        let link: super::Link = Arc::new(move |capability, linker| {
            define(&mut JournalledInterface { instance: linker.instance(&import)?, capability })
        });
        Self { link, ..Self::built_in(name, ability, |_| Ok(())) }
    }
}

impl JournalledInterface<'_> {
    /// Its parameters and its results are each a tuple, as in Wasmtime.
    pub fn function<P, R, F>(
        &mut self,
        name: &str,
        call: impl Fn(CallInfo, P) -> F + Send + Sync + 'static,
    ) -> wasmtime::Result<()>
    where
        P: ComponentNamedList + Lift + Serialize + 'static,
        R: ComponentNamedList + Lower + Serialize + DeserializeOwned + 'static,
        F: Future<Output = R> + Send + 'static,
    {
        let (call, writes) = (Arc::new(call), self.capability.writes);
        let names = (self.capability.name.clone(), name.to_owned());
        self.instance.func_wrap_async(name, move |guest, parameters: P| {
            let (caller, (capability, function), call) =
                (guest.data().admit(), names.clone(), call.clone());
            Box::new(async move {
                let request = CapabilityRequest {
                    capability,
                    function,
                    arguments: serde_json::to_value(&parameters)?,
                };
                Ok(exchange(caller?, writes, request, |info| call(info, parameters)).await?)
            })
        })
    }
}

async fn exchange<R: Serialize + DeserializeOwned, F: Future<Output = R>>(
    Caller { run, call, .. }: Caller,
    writes: bool,
    request: CapabilityRequest,
    live: impl FnOnce(CallInfo) -> F,
) -> Result<R, Halt> {
    let journal = &run.journal;
    journal.budget.check(Limit::EventBytes, crate::base::json::to_bytes(&request).len())?;
    let refusal = |why: &str| {
        let CapabilityRequest { capability, function, .. } = &request;
        Error::Host(format!("`{function}` of the capability {capability} {why}. Cancel the run"))
    };
    // A tool that holds it is a write itself, and so is on disk and in order already.
    let is_own_write = writes && call == 0;
    let had_started = is_own_write && !journal.is_live();
    if is_own_write {
        if !had_started && run.outside()?.is_overtaken {
            return Err(refusal(
                "was not called, since this turn was resumed after its thread had gone on",
            )
            .into());
        }
        journal.witness(call, request.clone())?;
    }
    let live = async {
        if had_started {
            return Err(refusal(
                "may or may not have happened before the host stopped, and is not called twice",
            )
            .into());
        }
        let _writing = if is_own_write { Some(journal.writing.lock().await) } else { None };
        if is_own_write {
            journal.sync().await?;
        } else {
            journal.commit().await?;
        }
        let result = live(run.call_info(call)).await;
        let result = serde_json::to_value(result)
            .map_err(|cause| Error::host("record a capability's result", cause))?;
        journal.budget.check(Limit::ResultBytes, result.to_string().len())?;
        Ok((CapabilityCall { request: request.clone(), result }, Effects::default()))
    };
    let returned = journal.exchange(call, request.facts(), live).await?;
    journal.commit().await?;
    // By way of JSON on every pass, so that the first gives the guest just what a replay will.
    let result = serde_json::from_value(returned.result);
    Ok(result.map_err(|cause| {
        Error::Input(format!("a capability_call record of the run is damaged: {cause}"))
    })?)
}
