//! Calling an MCP server's tools, and starting it again when it has died or hangs.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rmcp::model::CallToolRequestParams;
use rmcp::service::ServiceError;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio_util::task::TaskTracker;

use super::connection::{Address, Connection};
use super::content;
use crate::base::json;
use crate::services::capability::RunContext;
use crate::services::tool::{Outcome, Runner};
use crate::storage::journal::Halt;

/// The key in a call's `_meta` that has its idempotency key, from a client to Bulkhead and from Bulkhead to a server.
pub const MCP_IDEMPOTENCY_KEY: &str = "bulkhead/idempotencyKey";

pub struct McpRunner {
    label: String,
    address: Address,
    dies_of_discovery: bool,
    start_timeout: Duration,
    /// Each tool's name on the server, by its name here.
    names: HashMap<String, String>,
    connection: Mutex<Option<Arc<Connection>>>,
    /// Set by a call that got no answer. The next one first looks whether the server is alive.
    may_hang: AtomicBool,
    /// Each waits until the cancellation of a call, or the end of a user's session, has reached the server.
    cancelling: TaskTracker,
}

/// A call that is under way. The SDK cancels one that is dropped, whether its own time or its run's is up.
struct Unanswered<'a>(&'a McpRunner, Option<Arc<Connection>>);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        if let (Some(connection), Ok(runtime)) =
            (self.1.take(), tokio::runtime::Handle::try_current())
        {
            self.0.may_hang.store(true, Ordering::SeqCst);
            self.0.cancelling.spawn_on(async move { connection.is_alive().await }, &runtime);
        }
    }
}

impl McpRunner {
    pub fn new(
        label: String,
        address: Address,
        start_timeout: Duration,
        names: HashMap<String, String>,
        connection: Connection,
    ) -> Self {
        Self {
            label,
            address,
            dies_of_discovery: connection.dies_of_discovery,
            start_timeout,
            names,
            connection: Mutex::new(Some(Arc::new(connection))),
            may_hang: false.into(),
            cancelling: TaskTracker::new(),
        }
    }

    async fn connected(&self) -> Result<Arc<Connection>, String> {
        let mut slot = self.connection.lock().await;
        if let Some(open) = slot.as_ref().filter(|it| !it.peer().is_transport_closed())
            && (!self.may_hang.load(Ordering::SeqCst) || open.is_alive().await)
        {
            self.may_hang.store(false, Ordering::SeqCst);
            return Ok(open.clone());
        }
        // Calls that are under way keep the old one until they end.
        *slot = None;
        self.may_hang.store(false, Ordering::SeqCst);
        let new =
            Connection::open(&self.address, self.dies_of_discovery, self.start_timeout).await?;
        Ok(slot.insert(Arc::new(new)).clone())
    }

    /// Also says whether it is this call's alone. A server may tie a session to whoever began it.
    async fn connected_for(&self, run: &RunContext) -> Result<(Arc<Connection>, bool), String> {
        if let Address::Http(http) = &self.address
            && let Some(own) = http.for_user(&run.credentials)
        {
            let opened = Connection::open(&Address::Http(own), false, self.start_timeout).await?;
            return Ok((Arc::new(opened), true));
        }
        Ok((self.connected().await?, false))
    }

    async fn ask(
        &self,
        connection: Arc<Connection>,
        name: &str,
        arguments: &Value,
        key: String,
    ) -> Outcome {
        let mut request =
            CallToolRequestParams::new(self.names.get(name).cloned().unwrap_or_default());
        request.arguments = arguments.as_object().cloned();
        request.meta.get_or_insert_default().insert(MCP_IDEMPOTENCY_KEY.to_owned(), key.into());
        let mut unanswered = Unanswered(self, Some(connection.clone()));
        let answer = connection.peer().call_tool(request).await;
        unanswered.1 = None;
        let its_own_word = match &answer {
            Err(ServiceError::McpError(error)) => Some(error.message.to_string()),
            _ => None,
        };
        let (cause, may_have_acted) = match answer {
            Ok(result) => return content::as_text(&json::to_value(&result)).into(),
            Err(error) => connection.explain_failure(error).await,
        };
        let why = format!("{} {cause}", self.label);
        self.may_hang.fetch_or(may_have_acted, Ordering::SeqCst);
        let outcome = if may_have_acted { Outcome::cut_short(why) } else { Outcome::failed(why) };
        Outcome { plain: its_own_word.or(outcome.plain), ..outcome }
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
        let was_sent = OnceLock::new();
        let calling = async {
            match self.connected_for(run).await {
                Ok((connection, is_own)) => {
                    was_sent.get_or_init(|| ());
                    let outcome = self
                        .ask(connection.clone(), name, arguments, run.idempotency_key(call))
                        .await;
                    if let Some(own) = Arc::into_inner(connection).filter(|_| is_own) {
                        self.cancelling.spawn(own.close());
                    }
                    outcome
                }
                Err(cause) => Outcome::failed(format!("{} {cause}", self.label)),
            }
        };
        let outcome = Outcome::within_limits(&run.journal, Box::pin(calling)).await?;
        Ok(Outcome { uncertain: outcome.uncertain.filter(|_| was_sent.get().is_some()), ..outcome })
    }

    async fn close(&self) {
        self.cancelling.close();
        self.cancelling.wait().await;
        let connection = self.connection.lock().await.take();
        if let Some(connection) = connection.and_then(Arc::into_inner) {
            connection.close().await;
        }
    }
}
