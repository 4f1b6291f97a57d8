//! Tools that an MCP server offers. The server is outside the sandbox, and its word is not trusted.

mod connection;
mod content;
mod process;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use rmcp::ServiceError;
use rmcp::model::CallToolRequestParams;
use serde_json::Value;
use tokio::sync::Mutex;
use url::Url;

use super::source::{MAX_NAME_BYTES, is_name_character};
use super::{Kind, Loader, Outcome, Runner, Source};
use crate::capability::RunContext;
use crate::error::{Error, Result, bad_input};
use crate::manifest::{McpEndpoint, ToolSection};
use crate::net::{self, Origin};
use crate::progress::Progress;
use crate::trace::Halt;
use crate::vocabulary::{SideEffect, ToolSpec};
use crate::{json, names};

use connection::{Address, Connection};
use process::Launch;

const MAX_PAGES: usize = 1000;

struct McpRunner {
    label: String,
    address: Address,
    start_timeout: Duration,
    /// Each tool's name on the server, by its name here.
    names: HashMap<String, String>,
    /// Empty after the server has hung. The next call then starts it again.
    connection: Mutex<Option<Arc<Connection>>>,
}

impl Loader<'_> {
    pub(super) async fn mcp_process(
        &self,
        section: &ToolSection,
        command: &[String],
    ) -> Result<Source> {
        let launch = Launch::new(command, section, self.manifest, self.credentials)?;
        let label = format!("the MCP server `{}`", command.join(" "));
        let reach = json::digest_of(&(command, &section.env, &section.set_env));
        self.mcp(section, label, Address::Process(launch), reach).await
    }

    pub(super) async fn mcp_http(
        &self,
        section: &ToolSection,
        endpoint: &McpEndpoint,
    ) -> Result<Source> {
        let url = Url::parse(&endpoint.url)
            .ok()
            .filter(|url| url.username().is_empty() && url.password().is_none());
        let (Some(origin), Some(url)) = (url.as_ref().and_then(Origin::of), url) else {
            return Err(bad_input!(
                "`url` must look like https://mcp.example.com/mcp, with no credential in it"
            ));
        };
        let label = format!("the MCP server at {origin}");
        let headers = net::credential_headers(
            self.credentials,
            endpoint.bearer_env.as_ref(),
            &endpoint.headers_env,
            &label,
        );
        let client = self
            .network
            .client(&url)
            .map_err(|cause| Error::host("reach the network", cause))?
            .clone();
        let address = Address::Http { url, headers: headers.map_err(Error::Input)?, client };
        self.mcp(section, label, address, json::digest_of(endpoint)).await
    }

    async fn mcp(
        &self,
        section: &ToolSection,
        label: String,
        address: Address,
        reach: String,
    ) -> Result<Source> {
        (self.observer)(Progress::Waiting(&format!("waiting for {label}")));
        let start_timeout = self.manifest.limits.tool_timeout_s.0;
        let failed = |cause: String| bad_input!("{label} {cause}");
        let connection = Connection::open(&address, start_timeout).await.map_err(failed)?;
        let listed = tokio::time::timeout(
            start_timeout,
            connection.peer().list_all_tools_with_max_pages(MAX_PAGES),
        )
        .await;
        let mut listed = match listed {
            Ok(Ok(listed)) => listed.items,
            Ok(Err(cause)) => {
                return Err(failed(
                    connection.explain(&format!("did not list its tools: {cause}")).await,
                ));
            }
            Err(_) => return Err(failed(connection::too_slow("list its tools", start_timeout))),
        };

        if let Some(only) = &section.only {
            let offered = || listed.iter().map(|tool| &*tool.name);
            if let Some(name) = only.iter().find(|name| offered().all(|known| known != *name)) {
                return Err(failed(format!(
                    "has no tool `{name}`. {}",
                    names::suggest(name, offered())
                )));
            }
            listed.retain(|tool| only.iter().any(|name| *name == tool.name));
        }
        let (mut specs, mut names) = (Vec::new(), HashMap::new());
        for tool in listed {
            // MCP allows dots and longer names, and models' APIs don't.
            let name =
                section.prefix.iter().flat_map(|prefix| prefix.chars()).chain(tool.name.chars());
            let name: String = name
                .map(|it| if is_name_character(it) { it } else { '_' })
                .take(MAX_NAME_BYTES)
                .collect();
            let parameters = json::parse_untrusted(&json::to_value(&tool.input_schema).to_string())
                .map_err(|cause| {
                    failed(format!("has a schema for `{name}` that is too large: {cause}"))
                })?;
            let description = tool.description.unwrap_or_default().into_owned();
            let spec = ToolSpec {
                name: name.clone(),
                description,
                parameters,
                side_effect: SideEffect::Read,
            };
            let version = json::digest_of(&(&tool.name, &spec));
            specs.push((spec, version.into()));
            names.insert(name, tool.name.into_owned());
        }

        let connection = Mutex::new(Some(Arc::new(connection)));
        let runner =
            Arc::new(McpRunner { label: label.clone(), address, start_timeout, names, connection });
        let writes_because = Some("it is an MCP server's".to_owned());
        Ok(Source { reach, writes_because, ..Source::new(label, Kind::Mcp, specs, runner) })
    }
}

impl McpRunner {
    async fn connected(&self) -> Result<Arc<Connection>, String> {
        let mut slot = self.connection.lock().await;
        if let Some(open) = slot.as_ref().filter(|it| !it.peer().is_transport_closed()) {
            return Ok(open.clone());
        }
        Ok(slot
            .insert(Arc::new(Connection::open(&self.address, self.start_timeout).await?))
            .clone())
    }

    async fn ask(&self, connection: &Connection, name: &str, arguments: &Value) -> Outcome {
        let mut request =
            CallToolRequestParams::new(self.names.get(name).cloned().unwrap_or_default());
        request.arguments = arguments.as_object().cloned();
        match connection.peer().call_tool(request).await {
            Ok(result) => content::as_text(&json::to_value(&result)).into(),
            Err(ServiceError::McpError(error)) => {
                Err(format!("{} answered: {}", self.label, error.message)).into()
            }
            Err(ServiceError::TransportClosed) => Outcome::cut_short(format!(
                "{} {}",
                self.label,
                connection.explain("went away during the call").await
            )),
            Err(cause) => Outcome::cut_short(format!("{} gave no result: {cause}", self.label)),
        }
    }
}

#[async_trait::async_trait]
impl Runner for McpRunner {
    async fn call(
        &self,
        name: &str,
        arguments: &Value,
        run: &Arc<RunContext>,
        _: u32,
    ) -> Result<Outcome, Halt> {
        let connection = match self.connected().await {
            Ok(connection) => connection,
            Err(cause) => return Ok(Err(format!("{} {cause}", self.label)).into()),
        };
        let outcome =
            Outcome::within_limits(&run.journal, self.ask(&connection, name, arguments)).await?;
        if outcome.uncertain.is_some() {
            // Calls that are under way keep it until they end.
            self.connection.lock().await.take_if(|it| Arc::ptr_eq(it, &connection));
        }
        Ok(outcome)
    }

    async fn close(&self) {
        let connection = self.connection.lock().await.take();
        if let Some(connection) = connection.and_then(Arc::into_inner) {
            connection.close().await;
        }
    }
}
