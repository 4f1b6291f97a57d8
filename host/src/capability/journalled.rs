//! An embedder's own import, on the same path as the host's: through the journal.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wasmtime::component::{ComponentNamedList, Lift, LinkerInstance, Lower};

use super::{Caller, Capability, GuestState};
use crate::error::Error;
use crate::manifest::Limit;
use crate::trace::{self, Effects, Halt};
use crate::vocabulary::EventType;

/// Takes the functions of a [journalled capability](Capability::journalled).
pub struct JournalledInterface<'a> {
    instance: LinkerInstance<'a, GuestState>,
    capability: &'a Capability,
}

/// Who a call of a [journalled capability](Capability::journalled) is for.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct CallInfo {
    pub run_id: String,
    pub tenant: String,
    pub user: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Returned<R> {
    result: R,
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
        let named = json!({ "capability": self.capability.name, "function": name });
        self.instance.func_wrap_async(name, move |guest, parameters: P| {
            let (caller, mut request, call) = (guest.data().admit(), named.clone(), call.clone());
            Box::new(async move {
                request["arguments"] = serde_json::to_value(&parameters)?;
                Ok(exchange(caller?, writes, request, |info| call(info, parameters)).await?)
            })
        })
    }
}

async fn exchange<R: Serialize + DeserializeOwned, F: Future<Output = R>>(
    Caller { run, call, .. }: Caller,
    writes: bool,
    request: Value,
    live: impl FnOnce(CallInfo) -> F,
) -> Result<R, Halt> {
    let journal = &run.journal;
    journal.limits.check(Limit::EventBytes, request.to_string().len())?;
    let refusal = |why: &str| {
        let name = |key| request[key].as_str().unwrap_or_default();
        Error::Host(format!(
            "`{}` of the capability {} {why}. Cancel the run",
            name("function"),
            name("capability")
        ))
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
        journal.witness(call, EventType::CapabilityStarted, &request)?;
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
        let (tenant, user) = (run.identity.tenant.clone(), run.identity.user.clone());
        let result = live(CallInfo { run_id: journal.run_id.clone(), tenant, user }).await;
        let result = serde_json::to_value(result)
            .map_err(|cause| Error::host("record a capability's result", cause))?;
        journal.limits.check(Limit::ResultBytes, result.to_string().len())?;
        Ok((Returned { result }, Effects::default()))
    };
    let returned = journal.exchange(call, EventType::CapabilityCall, request.clone(), live).await?;
    journal.commit().await?;
    // By way of JSON on every pass, so that the first gives the guest just what a replay will.
    Ok(trace::read(EventType::CapabilityCall, &crate::json::to_raw(&returned.result))?)
}
