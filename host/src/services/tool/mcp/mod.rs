//! Tools that an MCP server offers. Its word is not trusted.

mod connection;
mod content;
#[cfg_attr(not(target_os = "linux"), path = "no_fence.rs")]
mod fence;
mod http;
mod listing;
mod pool;
mod process;
mod reply;
mod runner;
mod stdio;

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use url::Url;

use super::{Kind, Loader, Source};
use crate::base::error::{Error, Result, bad_input};
use crate::base::manifest::{Auth, McpEndpoint, ToolKind, ToolSection};
use crate::base::net::{Authorizer, Origin};
use crate::base::secret::RunCredentials;
use crate::base::types::{SideEffect, ToolSpec};
use crate::base::{json, names};
use crate::storage::journal::Progress;
use connection::{Address, Connection};
use fence::Fence;
pub use fence::limits as sandbox_limits;
use listing::Watch;
use pool::Pool;
use process::Launch;
pub use runner::MCP_IDEMPOTENCY_KEY;
use runner::McpRunner;

/// A name with no slash is looked for in `search`, which is a `PATH`. Any other is a path from `folder`.
fn find_program(name: &str, folder: &Path, search: Option<OsString>) -> Option<PathBuf> {
    let places = match search {
        _ if Path::new(name).components().count() > 1 => vec![PathBuf::new()],
        search => std::env::split_paths(&search.unwrap_or("/bin:/usr/bin".into())).collect(),
    };
    places.into_iter().map(|place| folder.join(place).join(name)).find(|it| it.is_file())
}

/// Each loader's inner error is that of a server which did not come up.
impl Loader<'_> {
    pub(super) async fn mcp_process(
        &self,
        section: &ToolSection,
        command: &[String],
    ) -> Result<Result<Source>> {
        let label = format!("the MCP server `{}`", command.join(" "));
        let has_grants =
            !(section.dirs.is_empty() && section.http.is_empty() && section.tcp.is_empty());
        if has_grants && !section.is_sandboxed() {
            self.warn(&format!("{label} has sandbox = false, so its `dirs`, `http` and `tcp` do nothing. It can reach all that you can"));
        }
        let launch = Launch::new(self, command, section).await?;
        let reach = if section.is_sandboxed() {
            json::digest_of(&(
                command,
                &section.env,
                &section.set_env,
                &section.dirs,
                &section.http,
                &section.tcp,
            ))
        } else {
            json::digest_of(&(command, &section.env, &section.set_env))
        };
        self.mcp(section, label, Address::Process(launch.into()), reach).await
    }

    /// Downloads the package of a sandboxed server, and returns its command if it names one.
    pub async fn fetch_server(&self, section: &ToolSection) -> Result<Option<String>> {
        let (Ok(ToolKind::McpProcess(command)), true) = (section.kind(), section.is_sandboxed())
        else {
            return Ok(None);
        };
        (self.observer)(Progress::Waiting(&format!("fetching `{}`", command.join(" "))));
        let is_fetched =
            Fence::fetch(self, section, command, &process::folder_of(self.manifest)).await?;
        Ok(is_fetched.then(|| command.join(" ")))
    }

    pub(super) async fn mcp_http(
        &self,
        section: &ToolSection,
        endpoint: &McpEndpoint,
    ) -> Result<Result<Source>> {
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
    ) -> Result<Result<Source>> {
        (self.observer)(Progress::Waiting(&format!("waiting for {label}")));
        let start_timeout = self.manifest.limits.tool_timeout_s.0;
        let failed = |cause: String| bad_input!("{label} {cause}");
        let coming_up = async {
            let connection = Connection::open(&address, false, start_timeout).await?;
            let listed = tokio::time::timeout(start_timeout, listing::list(&connection)).await;
            Ok((
                listed.map_err(|_| connection::too_slow("list its tools", start_timeout))??,
                connection,
            ))
        };
        let (mut listed, connection) = match Box::pin(coming_up).await {
            Ok(up) => up,
            Err(cause) => return Ok(Err(failed(cause))),
        };

        let withheld = self.withhold(section, &mut listed);
        if let Some(only) = &section.only {
            let mut needed = only.iter().filter(|it| !withheld.contains(&section.tool_name(it)));
            let offered = || listed.iter().map(|tool| &*tool.name);
            if let Some(name) = needed.find(|name| offered().all(|known| known != *name)) {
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
            let described = listing::describe(&tool, section);
            let described = described.and_then(|spec| match names.get(&spec.name) {
                Some(first) => Err(format!("`{first}` has the name `{}` already", spec.name)),
                None => Ok(spec),
            });
            match described {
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
                    self.warn(&format!("the tool `{}` of {label} is left out: {why}", tool.name));
                }
            }
        }
        let writes = names
            .keys()
            .filter(|name| section.class_of(name).is_none_or(|it| it == SideEffect::Write));
        let has_a_proxy = matches!(&address, Address::Process(launch) if launch.has_a_proxy());
        let runner = Arc::new(McpRunner {
            label: label.clone(),
            dies_of_discovery: connection.dies_of_discovery,
            writes: writes.cloned().collect(),
            pool: Pool::new(section, has_a_proxy, connection),
            watch: self.lock.map(|lock| Watch::new(lock.clone(), self.observer.clone())),
            address,
            start_timeout,
            names,
        });
        let writes_because = Some("it is an MCP server's".to_owned());
        Ok(Ok(Source {
            reach,
            writes_because,
            withheld,
            ..Source::new(label, Kind::Mcp, specs, runner)
        }))
    }
}
