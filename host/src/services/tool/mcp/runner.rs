//! Calling an MCP server's tools, and starting it again when it has died or hangs.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rmcp::model::CallToolRequestParams;
use rmcp::service::ServiceError;
use serde_json::Value;

use super::connection::{Address, Connection};
use super::content;
use super::listing::Watch;
use super::pool::{Child, Place, Pool};
use crate::base::json;
use crate::services::capability::{Caller, RunContext, Traffic};
use crate::services::tool::{Outcome, Runner, differs_from_the_lock};
use crate::storage::journal::Halt;

/// The key in a call's `_meta` that has its idempotency key, from a client to Bulkhead and from Bulkhead to a server.
pub const MCP_IDEMPOTENCY_KEY: &str = "bulkhead/idempotencyKey";

pub struct McpRunner {
    pub label: String,
    pub address: Address,
    pub dies_of_discovery: bool,
    pub start_timeout: Duration,
    /// Each tool's name on the server, by its name here.
    pub names: HashMap<String, String>,
    /// The tools that count as writes. During any other's call, a child's proxy passes only reads.
    pub writes: HashSet<String>,
    pub pool: Arc<Pool>,
    pub watch: Option<Watch>,
}

/// A call that is under way. The SDK cancels one that is dropped, whether its own time or its run's is up.
struct Unanswered<'a>(&'a Pool, &'a Place<'a>, Option<Arc<Connection>>);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        if let (Some(connection), Ok(runtime)) =
            (self.2.take(), tokio::runtime::Handle::try_current())
        {
            self.1.distrust();
            self.0.ending.spawn_on(async move { connection.is_alive().await }, &runtime);
        }
    }
}

/// Set once a call has been sent, with its requests if they pass a proxy.
type Sent = OnceLock<Option<Traffic>>;

impl McpRunner {
    async fn connected(&self, child: &Child) -> Result<Arc<Connection>, String> {
        let mut slot = child.connection.lock().await;
        if let Some(open) = slot.as_ref().filter(|it| !it.peer().is_transport_closed())
            && (!child.may_hang.load(Ordering::SeqCst) || open.is_alive().await)
        {
            child.may_hang.store(false, Ordering::SeqCst);
            return Ok(open.clone());
        }
        // Calls that are under way keep the old one until they end.
        *slot = None;
        child.may_hang.store(false, Ordering::SeqCst);
        let new =
            Connection::open(&self.address, self.dies_of_discovery, self.start_timeout).await?;
        Ok(slot.insert(Arc::new(new)).clone())
    }

    /// An error completes a sentence about the server, which has not been sent the call.
    async fn try_call(
        &self,
        caller: Caller,
        request: (&str, &Value),
        sent: &Sent,
    ) -> Result<Outcome, String> {
        let place = self.pool.take(&caller.run.identity).await;
        // A server may tie a session to whoever began it.
        if let Address::Http(http) = &self.address
            && let Some(own) = http.for_user(&caller.run.credentials)
        {
            let connection =
                Arc::new(Connection::open(&Address::Http(own), false, self.start_timeout).await?);
            let outcome = self.ask(&place, &connection, caller, request, sent).await;
            Arc::into_inner(connection).map(|own| self.pool.ending.spawn(own.close()));
            return outcome;
        }
        self.ask(&place, &self.connected(&place.child).await?, caller, request, sent).await
    }

    async fn ask(
        &self,
        place: &Place<'_>,
        connection: &Arc<Connection>,
        caller: Caller,
        (name, arguments): (&str, &Value),
        sent: &Sent,
    ) -> Result<Outcome, String> {
        let mut unanswered = Unanswered(&self.pool, place, Some(connection.clone()));
        let is_one_users = matches!(&self.address, Address::Http(it) if it.for_user(&caller.run.credentials).is_some());
        if let Some(watch) = &self.watch
            && watch
                .look(connection, &self.names, caller.run.journal.redactor.scrubber(), is_one_users)
                .await?
                .contains(name)
        {
            unanswered.2 = None;
            return Ok(Err(differs_from_the_lock(name)).into());
        }
        let mut request =
            CallToolRequestParams::new(self.names.get(name).cloned().unwrap_or_default());
        request.arguments = arguments.as_object().cloned();
        let key = caller.run.idempotency_key(caller.call);
        request.meta.get_or_insert_default().insert(MCP_IDEMPOTENCY_KEY.to_owned(), key.into());
        // The call may have waited long for its child.
        caller.run.journal.check_lease().map_err(|cause| format!("was not called: {cause}"))?;
        let answer = {
            let opening = connection.proxy().map(|it| it.open(caller, self.writes.contains(name)));
            sent.get_or_init(|| opening.as_ref()?.traffic.clone());
            connection.peer().call_tool(request).await
        };
        unanswered.2 = None;
        let its_own_word = match &answer {
            Err(ServiceError::McpError(error)) => Some(error.message.to_string()),
            _ => None,
        };
        let (cause, may_have_acted) = match answer {
            Ok(result) => {
                let mut result = json::to_value(&result);
                let attachments = content::take_attachments(&mut result);
                return Ok(match content::as_text(&result) {
                    Ok(text) => Outcome { attachments, ..Ok(text).into() },
                    failure => failure.into(),
                });
            }
            Err(error) => connection.explain_failure(error).await,
        };
        let why = format!("{} {cause}", self.label);
        if may_have_acted {
            place.distrust();
        }
        let outcome = if may_have_acted { Outcome::cut_short(why) } else { Outcome::failed(why) };
        Ok(Outcome { plain: its_own_word.or(outcome.plain), ..outcome })
    }
}

#[async_trait::async_trait]
impl Runner for McpRunner {
    async fn call(
        &self,
        name: &str,
        arguments: &Value,
        run: &Arc<RunContext>,
        call: u32,
    ) -> Result<Outcome, Halt> {
        let (sent, caller) =
            (Sent::new(), Caller { run: run.clone(), call, component: "".into(), untrusted: true });
        let calling = async {
            let tried = self.try_call(caller, (name, arguments), &sent).await;
            tried.unwrap_or_else(|cause| Outcome::failed(format!("{} {cause}", self.label)))
        };
        let outcome = Outcome::within_limits(&run.journal, Box::pin(calling)).await?;
        Ok(match sent.into_inner() {
            None => Outcome { uncertain: None, ..outcome },
            Some(traffic) => match traffic.as_ref().map(Traffic::check) {
                Some(Err(breach)) => breach.into(),
                _ => outcome.after(traffic.as_ref()),
            },
        })
    }

    fn has_withdrawn(&self, name: &str) -> bool {
        self.watch.as_ref().is_some_and(|it| it.differing.lock().contains(name))
    }

    async fn close(&self) {
        self.pool.close().await;
    }
}
