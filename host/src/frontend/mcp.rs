//! The MCP server: a session's tools, on standard input and output.

use std::sync::Arc;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool,
    ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::Value;
use tokio_util::task::TaskTracker;

use crate::frontend::bad_input;
use crate::{Result, Run, SideEffect, ToolSession, ToolSpec, WaitKind, input};

const MAX_MESSAGE_BYTES: usize = 16 << 20;

struct Server {
    session: Arc<ToolSession>,
    /// What a person's command needs, to find the same project and store.
    flags: String,
    /// A call goes on to its end, even if its client has left.
    calls: TaskTracker,
}

/// Serves one client, until it closes the input or `stop` comes.
pub async fn serve(
    session: ToolSession,
    flags: String,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let (session, calls) = (Arc::new(session), TaskTracker::new());
    let server = Server { session: session.clone(), flags, calls: calls.clone() };
    let (input, output) = rmcp::transport::stdio();
    let transport =
        AsyncRwTransport::new_server(input, output).with_max_line_length(MAX_MESSAGE_BYTES);
    let talking = async {
        let running = server.serve(transport).await;
        let running = running.map_err(|cause| {
            bad_input!("no MCP client began a session on standard input: {cause}")
        })?;
        drop(running.waiting().await);
        Ok(())
    };
    let outcome = tokio::select! {
        outcome = talking => outcome,
        () = stop => Ok(()),
    };
    calls.close();
    calls.wait().await;
    session.end().await.and(outcome)
}

fn describe(spec: &ToolSpec) -> Tool {
    let mut schema = spec.parameters.as_object().cloned().unwrap_or_default();
    // MCP demands it, and a client sends nothing else.
    schema.insert("type".to_owned(), "object".into());
    let annotations = ToolAnnotations::new().read_only(spec.side_effect == SideEffect::Read);
    Tool::new(spec.name.clone(), spec.description.clone(), schema).with_annotations(annotations)
}

impl Server {
    fn result(&self, run: Run) -> CallToolResult {
        let (id, flags) = (&run.run_id, &self.flags);
        let folder = std::env::current_dir().unwrap_or_default();
        let person = format!("A person does that in {}, with", folder.display());
        let text = match (run.answer, run.waiting.first()) {
            (Some(answer), _) => return CallToolResult::success(vec![ContentBlock::text(answer)]),
            (_, Some(held)) if held.kind == WaitKind::Approval => format!(
                "This call has not run, and waits for approval: {}. {person} `bulkhead approve {id}{flags}`, or in \
                 `bulkhead ui{flags}`. It then runs once, so do not send it again.",
                held.why
            ),
            (_, Some(held)) => format!(
                "This call may or may not have happened, and someone must find out: {}. {person} \
                 `bulkhead resolve {id}{flags}`. Do not send it again.",
                held.why
            ),
            (None, None) => run.why.unwrap_or_default(),
        };
        CallToolResult::error(vec![ContentBlock::text(text)])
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
        Ok(ListToolsResult::with_all_items(self.session.tools().iter().map(describe).collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let (session, name) = (self.session.clone(), request.name.to_string());
        let arguments = Value::from(request.arguments.unwrap_or_default()).to_string();
        let internal = |cause: String| ErrorData::internal_error(cause, None);
        // Also for a tool that is not listed, so that the attempt is traced.
        let run = self.calls.spawn(async move { session.call(&name, &arguments).await }).await;
        let run =
            run.map_err(|it| internal(it.to_string()))?.map_err(|it| internal(it.to_string()))?;
        let listed = || self.session.tools().iter().map(|spec| spec.name.as_str());
        if listed().all(|name| name != request.name) {
            let message = format!(
                "there is no tool named `{}`. {}",
                request.name,
                input::suggest(&request.name, listed())
            );
            return Err(ErrorData::invalid_params(message, None));
        }
        Ok(self.result(run).into())
    }
}
