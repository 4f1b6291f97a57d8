//! Tools that an MCP server offers. The server is outside the sandbox, and its word is not trusted.

mod connection;
mod content;
mod http;
mod process;
mod reply;
mod runner;
mod stdio;

use std::collections::HashMap;
use std::sync::Arc;

use url::Url;

use super::{Kind, Loader, Schema, Source};
use crate::base::error::{Error, Result, bad_input};
use crate::base::manifest::{Auth, McpEndpoint, ToolSection};
use crate::base::net::{Authorizer, Origin};
use crate::base::secret::RunCredentials;
use crate::base::types::{SideEffect, ToolSpec};
use crate::base::{json, names};
use crate::storage::journal::Progress;
use connection::{Address, Connection};
use process::Launch;
pub use runner::MCP_IDEMPOTENCY_KEY;
use runner::McpRunner;

const MAX_PAGES: usize = 1000;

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
        // The tools are listed with no user. A user's token then takes the place of the one for that.
        let shared = Auth { bearer_run: None, ..endpoint.auth() };
        let of_users = Auth { bearer_env: None, basic: None, oauth: None, ..endpoint.auth() };
        let authorizer =
            |auth| Authorizer::new(auth, &self.keys, &label).map(Arc::new).map_err(Error::Input);
        let of_users = endpoint.bearer_run.as_ref().map(|_| authorizer(&of_users)).transpose()?;
        let client = self
            .network
            .client(&url)
            .map_err(|cause| Error::host("reach the network", cause))?
            .clone();
        let http = http::Http {
            url,
            client,
            authorizer: authorizer(&shared)?,
            of_users,
            credentials: RunCredentials::default(),
        };
        self.mcp(section, label, Address::Http(http), json::digest_of(endpoint)).await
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
        let connection = Connection::open(&address, false, start_timeout).await.map_err(failed)?;
        let listed = tokio::time::timeout(
            start_timeout,
            connection.peer().list_all_tools_with_max_pages(MAX_PAGES),
        )
        .await;
        let mut listed = match listed {
            Ok(Ok(listed)) => listed.items,
            Ok(Err(cause)) => {
                let (cause, _) = connection.explain_failure(cause).await;
                return Err(failed(format!("did not list its tools. It {cause}")));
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
        // Of two tools that come to one name, the one that has it on the server keeps it.
        listed.sort_by_key(|tool| ToolSpec::valid_name(&tool.name) != tool.name);
        let (mut specs, mut names) = (Vec::new(), HashMap::new());
        for tool in listed {
            match describe(&tool, section, &names) {
                Ok(spec) => {
                    let version = json::digest_of(&(&tool.name, &spec));
                    names.insert(spec.name.clone(), tool.name.into_owned());
                    specs.push((spec, version.into()));
                }
                Err(why) if section.only.is_some() => {
                    return Err(failed(format!(
                        "has the tool `{}`, but {why}. Take it out of `only`",
                        tool.name
                    )));
                }
                Err(why) => {
                    let warning = format!("the tool `{}` of {label} is left out: {why}", tool.name);
                    (self.observer)(Progress::Warning(&self.scrubber.text(&warning)));
                }
            }
        }
        let runner =
            Arc::new(McpRunner::new(label.clone(), address, start_timeout, names, connection));
        let writes_because = Some("it is an MCP server's".to_owned());
        Ok(Source { reach, writes_because, ..Source::new(label, Kind::Mcp, specs, runner) })
    }
}

/// An error says why this one tool can't be offered. `taken` has the server's name for each name so far.
fn describe(
    tool: &rmcp::model::Tool,
    section: &ToolSection,
    taken: &HashMap<String, String>,
) -> Result<ToolSpec, String> {
    if tool.name.is_empty() {
        return Err("it has no name".to_owned());
    }
    // MCP allows dots and longer names, and models' APIs don't.
    let name = ToolSpec::valid_name(&format!(
        "{}{}",
        section.prefix.as_deref().unwrap_or_default(),
        tool.name
    ));
    if let Some(first) = taken.get(&name) {
        return Err(format!("`{first}` has the name `{name}` already"));
    }
    let parameters = json::parse_untrusted(&json::to_value(&tool.input_schema).to_string())
        .and_then(|parameters| Schema::new(&parameters).map(|_| parameters))
        .map_err(|cause| format!("its schema is not valid: {cause}"))?;
    let description = tool.description.as_deref().unwrap_or_default().to_owned();
    Ok(ToolSpec { name, description, parameters, side_effect: SideEffect::Read })
}
