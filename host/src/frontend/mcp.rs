//! The MCP server: a session's tools, on standard input and output or for one HTTP request.

use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities,
    ServerConfig, Tool, ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::frontend::{bad_input, present};
use crate::{
    CallOutcome, CallStatus, Result, RunError, SideEffect, ToolSession, ToolSpec, WaitKind, input,
};

const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// How many seconds a held call waits for its decision. Some clients give up after 5 unless they are told
/// otherwise, and one that asks for progress expects to wait.
const WAIT_S: u32 = 3;
const WAIT_WITH_PROGRESS_S: u32 = 20;

/// Is told of each call that has come to wait for a person, and of each fault that the client gets only in outline.
pub type Operator = Arc<dyn Fn(Result<&CallOutcome, &RunError>) + Send + Sync>;

#[derive(Clone)]
pub struct Server {
    pub session: ToolSession,
    /// A call goes on to its end, even if its client has left.
    pub calls: TaskTracker,
    /// Ends each wait for a decision.
    pub stop: CancellationToken,
    pub operator: Operator,
}

/// Serves one client, until it closes the input or `stop` comes.
pub async fn serve(
    session: ToolSession,
    operator: Operator,
    stop: CancellationToken,
) -> Result<()> {
    let server = Server { session, calls: TaskTracker::new(), stop, operator };
    let (input, output) = rmcp::transport::stdio();
    let transport =
        AsyncRwTransport::new_server(input, output).with_max_line_length(MAX_MESSAGE_BYTES);
    let talking = async {
        let running = server.clone().serve(transport).await;
        let running = running.map_err(|cause| {
            bad_input!("no MCP client began a session on standard input: {cause}")
        })?;
        drop(running.waiting().await);
        Ok(())
    };
    let outcome = server.stop.run_until_cancelled(Box::pin(talking)).await.unwrap_or(Ok(()));
    server.calls.close();
    server.calls.wait().await;
    server.session.end().await.and(outcome)
}

fn describe(spec: &ToolSpec) -> Tool {
    let mut schema = spec.parameters.as_object().cloned().unwrap_or_default();
    // MCP demands it, and a client sends nothing else.
    schema.insert("type".to_owned(), "object".into());
    let annotations = ToolAnnotations::new().read_only(spec.side_effect == SideEffect::Read);
    Tool::new(spec.name.clone(), spec.description.clone(), schema).with_annotations(annotations)
}

impl Server {
    fn names(&self) -> impl Iterator<Item = &str> {
        self.session.tools().iter().map(|spec| spec.name.as_str())
    }

    /// A project's own tool keeps its name.
    fn status_tool(&self) -> &'static str {
        if self.names().any(|name| name == "call_status") {
            "bulkhead_call_status"
        } else {
            "call_status"
        }
    }

    fn describe_status_tool(&self) -> Tool {
        let schema = rmcp::model::object(json!({
            "type": "object",
            "properties": { "runId": { "type": "string", "description": "From the pending result" } },
            "required": ["runId"],
        }));
        let description =
            "Get the outcome of a call that was pending. It waits a little for a person to decide.";
        Tool::new(self.status_tool(), description, schema)
            .with_annotations(ToolAnnotations::new().read_only(true))
    }

    async fn call(
        &self,
        name: &str,
        arguments: &Value,
        context: &RequestContext<RoleServer>,
    ) -> Result<CallOutcome, RunError> {
        if let Some(number) = rounded_number(arguments) {
            return Err(bad_input!("a number near {number} has too many digits to be passed on as it is. Send it as text").into());
        }
        let (meta, name, arguments) = (&context.meta, name.to_owned(), arguments.to_string());
        let key = meta.get(crate::MCP_IDEMPOTENCY_KEY).and_then(Value::as_str);
        let session = key.into_iter().fold(self.session.clone(), ToolSession::idempotency_key);
        let session = meta.get_traceparent().into_iter().fold(session, ToolSession::traceparent);
        let calling = self.calls.spawn(async move { session.try_call(&name, &arguments).await });
        let outcome =
            calling.await.map_err(|cause| crate::frontend::cannot("finish the call", cause))??;
        if outcome.waits_for.is_some() {
            (self.operator)(Ok(&outcome));
        }
        Ok(outcome)
    }

    async fn wait(
        &self,
        mut outcome: CallOutcome,
        context: &RequestContext<RoleServer>,
    ) -> Result<CallOutcome, RunError> {
        let token = context.meta.get_progress_token();
        for second in 0..if token.is_some() { WAIT_WITH_PROGRESS_S } else { WAIT_S } {
            if outcome.status != CallStatus::Pending
                || context.ct.is_cancelled()
                || self.stop.is_cancelled()
            {
                break;
            }
            if let Some(token) = token.clone() {
                let progress = ProgressNotificationParam::new(token, second.into());
                let message =
                    format!("The call {}. Its runId is {}.", state(&outcome), outcome.run_id);
                drop(context.peer.notify_progress(progress.with_message(message)).await);
            }
            outcome = self.session.outcome(&outcome.run_id, Duration::from_secs(1)).await?;
        }
        Ok(outcome)
    }

    /// A tool's own result is its text alone. `in_full` adds the outcome as structured content.
    fn result(&self, outcome: &CallOutcome, in_full: bool) -> CallToolResult {
        let text = outcome.content.clone().unwrap_or_else(|| {
            let (tool, id) = (self.status_tool(), &outcome.run_id);
            format!("This call {}. Do not send it again. To learn its outcome, call {tool} with runId \"{id}\".", state(outcome))
        });
        let mut result = CallToolResult::success(vec![ContentBlock::text(text)]);
        result.is_error = Some(outcome.status != CallStatus::Ok);
        result.structured_content =
            (in_full || outcome.status == CallStatus::Pending).then(|| json!(outcome));
        result
    }
}

/// The message was parsed before it came here, so the digits of such a number are already lost.
fn rounded_number(value: &Value) -> Option<f64> {
    const LAST_EXACT: f64 = 9_007_199_254_740_991.0;
    match value {
        Value::Number(number) => {
            number.as_f64().filter(|it| number.is_f64() && it.abs() > LAST_EXACT)
        }
        Value::Array(items) => items.iter().find_map(rounded_number),
        Value::Object(fields) => fields.values().find_map(rounded_number),
        _ => None,
    }
}

fn state(pending: &CallOutcome) -> &'static str {
    match pending.waits_for {
        Some(WaitKind::Approval) => "has not run, and waits for a person's approval",
        Some(_) => "may or may not have happened, and waits for a person to find out",
        None => "has no result yet",
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("bulkhead", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let tools = self.session.tools().iter().map(describe).chain([self.describe_status_tool()]);
        Ok(ListToolsResult::with_all_items(tools.collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let (name, arguments) =
            (&*request.name, Value::from(request.arguments.unwrap_or_default()));
        let asks_for_status = name == self.status_tool();
        let answering = async {
            let outcome = if asks_for_status {
                self.session
                    .outcome(arguments["runId"].as_str().unwrap_or_default(), Duration::ZERO)
                    .await?
            } else {
                // Also for a tool that is not listed, so that the attempt is traced.
                self.call(name, &arguments, &context).await?
            };
            self.wait(outcome, &context).await
        };
        let outcome = Box::pin(answering).await;
        if !asks_for_status && self.names().all(|listed| listed != name) {
            let message =
                format!("there is no tool named `{name}`. {}", input::suggest(name, self.names()));
            return Err(ErrorData::invalid_params(message, None));
        }
        Ok(match outcome {
            Ok(outcome) => self.result(&outcome, asks_for_status).into(),
            Err(error) => {
                (self.operator)(Err(&error));
                CallToolResult::error(vec![ContentBlock::text(present::for_outsider(&error))])
                    .into()
            }
        })
    }
}
