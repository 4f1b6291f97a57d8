//! Who in a project can do what. It starts no server and needs no key, and of a guest it only asks which tools it has.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use url::Url;

use super::agent::Reach;
use super::{AgentOptions, Host, Rules, ToolRule};
use crate::base::error::{Error, Result};
use crate::base::manifest::{
    Auth, Binding, EnvName, ModelSection, RestRequest, ToolKind, ToolSection,
};
use crate::base::net::Origin;
use crate::base::types::Tier;
use crate::run::Tools;
use crate::services::capability::{Grants, HTTP};
use crate::services::sandbox::Wasm;
use crate::services::tool::{Api, sandbox_limits};

/// Each party, and the same facts by what is at stake.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Audit {
    pub parties: Vec<Party>,
    pub memory_writers: BTreeMap<Tier, Vec<String>>,
    pub origins: BTreeMap<String, Vec<String>>,
    pub keys: BTreeMap<String, Vec<String>>,
    pub unsandboxed: Vec<String>,
    pub rules: Rules,
}

/// The agent, one `[[tools]]` table, or the host itself. A grant counts only if it is also imported.
#[derive(Debug, Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Party {
    pub name: String,
    /// `agent`, `component`, `rest`, `mcp` or `host`.
    pub kind: &'static str,
    /// A process of the user's own, which can reach all that the user can, and holds its keys.
    pub unsandboxed: bool,
    /// Set for a server's process that is in the sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<SandboxLimits>,
    /// The addresses that it may connect to, unread.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tcp: Vec<String>,
    /// Those of `keys` that its process holds.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub holds: Vec<String>,
    pub reads: Vec<Tier>,
    pub writes: Vec<Tier>,
    /// With the methods that it may use on each.
    pub origins: BTreeMap<String, Vec<String>>,
    pub folders: Vec<String>,
    /// The variables whose values go with its requests.
    pub keys: Vec<String>,
    /// The user's own credentials that go with its requests, each with its origins.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub credentials: BTreeMap<String, Vec<String>>,
    pub bound: BTreeMap<String, Binding>,
    /// What it imports and was not granted. With any, it can't run.
    pub ungranted: Vec<String>,
}

/// What a sandboxed server is held to on this machine.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct SandboxLimits {
    /// For each of its processes.
    pub max_memory_mib: u64,
    /// Absent where the machine does not limit them.
    pub max_threads: Option<u64>,
}

impl Party {
    fn add_grants_of(&mut self, table: &ToolSection, has_http: bool) {
        let access = |write| if write { "read and write" } else { "read" };
        let folders = table.dirs.iter().map(toml::Spanned::get_ref);
        self.folders =
            folders.map(|it| format!("{} ({})", it.host.display(), access(it.write))).collect();
        for route in table.http.iter().map(toml::Spanned::get_ref).filter(|_| has_http) {
            let methods = route
                .methods
                .as_ref()
                .map_or(vec!["GET", "HEAD"], |it| it.iter().map(String::as_str).collect());
            self.reaches_with(&route.origin, &methods, &route.auth());
        }
    }

    fn reaches<'a>(
        &mut self,
        url: &str,
        methods: &[&str],
        keys: impl IntoIterator<Item = &'a EnvName>,
    ) -> String {
        let origin = Url::parse(url)
            .ok()
            .as_ref()
            .and_then(Origin::of)
            .map_or_else(|| url.to_owned(), |it| it.to_string());
        self.origins
            .entry(origin.clone())
            .or_default()
            .extend(methods.iter().map(|method| method.trim().to_uppercase()));
        self.keys.extend(keys.into_iter().map(|name| name.as_str().to_owned()));
        origin
    }

    fn asks(&mut self, model: &ModelSection) {
        for (url, model) in model.with_fallbacks().filter_map(|it| Some((it.url()?, it))) {
            self.reaches(url, &["POST"], model.key_variables());
        }
    }

    fn reaches_with(&mut self, url: &str, methods: &[&str], auth: &Auth) {
        let origin = self.reaches(url, methods, auth.variables());
        if let Some(name) = &auth.bearer_run {
            self.credentials.entry(name.clone()).or_default().push(origin);
        }
        if let Some(oauth) = &auth.oauth {
            self.reaches(&oauth.token_url, &["POST"], []);
        }
    }

    fn of_api(name: String, api: &Api, table: &ToolSection) -> Self {
        let mut party = Self { name, kind: "rest", ..Self::default() };
        let auth = table.request.as_ref().unwrap_or(&RestRequest::default()).auth();
        party.reaches_with(&api.origin.to_string(), &Vec::from_iter(api.methods()), &auth);
        party
    }
}

impl Audit {
    fn of(parties: Vec<Party>, rules: Rules) -> Self {
        let mut audit = Self {
            rules,
            memory_writers: Tier::ALL.iter().map(|tier| (*tier, Vec::new())).collect(),
            origins: BTreeMap::new(),
            keys: BTreeMap::new(),
            unsandboxed: parties
                .iter()
                .filter(|it| it.unsandboxed)
                .map(|it| it.name.clone())
                .collect(),
            parties,
        };
        for party in &mut audit.parties {
            party.keys.sort();
            party.keys.dedup();
            for methods in party.origins.values_mut() {
                let mut seen = std::collections::HashSet::new();
                methods.retain(|it| seen.insert(it.clone()));
            }
            let name = || party.name.clone();
            party
                .writes
                .iter()
                .for_each(|tier| audit.memory_writers.entry(*tier).or_default().push(name()));
            party
                .origins
                .keys()
                .for_each(|origin| audit.origins.entry(origin.clone()).or_default().push(name()));
            party
                .keys
                .iter()
                .for_each(|key| audit.keys.entry(key.clone()).or_default().push(name()));
        }
        audit
    }
}

impl Host {
    /// With the parties and tools of its delegates, under their names.
    pub async fn audit(&self) -> Result<Audit> {
        let (parties, rules) = self.parties_and_rules(None).await?;
        Ok(Audit::of(parties, rules))
    }

    /// A delegate's are as they are under its parent, whose memory and tools `above` has.
    async fn parties_and_rules(
        &self,
        above: Option<(&Reach, &Arc<Tools>)>,
    ) -> Result<(Vec<Party>, Rules)> {
        let (manifest, (parent, parents_tools)) = (self.manifest(), above.unzip());
        let agent = self.choose_agent_under(&AgentOptions::default(), parent).await?;
        let mut parties = vec![
            self.audit_guest("agent", agent.wasm, &agent.grants, &ToolSection::default()).await?,
        ];
        for table in manifest.tools.iter().filter(|it| it.get_ref().agent.is_none()) {
            let mut party = self
                .audit_table(table.get_ref())
                .await
                .map_err(|it| manifest.placed(table.span(), it))?;
            if let Some(most) = parent.map(Reach::imports) {
                party.reads.retain(|it| most.readable_tiers(&self.0.capabilities).contains(it));
                party.writes.retain(|it| most.writable_tiers().contains(it));
            }
            parties.push(Party { bound: table.get_ref().bind.clone(), ..party });
        }
        for (name, section) in
            [("embeddings", &manifest.memory.embeddings), ("reranker", &manifest.memory.rerank)]
        {
            let Some(section) = section else { continue };
            let mut host =
                Party { name: format!("memory's {name}"), kind: "host", ..Party::default() };
            host.reaches(section.base_url.get_ref(), &["POST"], &section.api_key_env);
            parties.push(host);
        }
        for (name, model) in
            [("the planner", manifest.planner()), ("the judge", manifest.models.get("judge"))]
        {
            let Some(model) = model else { continue };
            let mut host = Party { name: name.to_owned(), kind: "host", ..Party::default() };
            host.asks(model.get_ref());
            parties.push(host);
        }
        for webhook in manifest.webhooks().filter(|_| parent.is_none()) {
            let mut host = Party { name: "a webhook".to_owned(), kind: "host", ..Party::default() };
            host.reaches(webhook.url.0.as_str(), &["POST"], [&webhook.secret_env]);
            parties.push(host);
        }

        let (mut rules, tools) =
            self.rules(agent.memory_tools.then_some(&agent.grants), parents_tools).await?;
        let reach = Reach { grants: agent.grants, is_under_policy: agent.memory_tools };
        for (name, delegate) in &self.0.delegates {
            let (more, below) =
                Box::pin(delegate.parties_and_rules(Some((&reach, &tools)))).await?;
            parties.extend(
                more.into_iter().map(|it| Party { name: format!("{name}: {}", it.name), ..it }),
            );
            rules.tools.extend(
                below
                    .tools
                    .into_iter()
                    .map(|it| ToolRule { name: format!("{name}.{}", it.name), ..it }),
            );
            rules.warnings.extend(below.warnings.into_iter().map(|it| format!("in {name}, {it}")));
            rules.budgets.extend(
                below.budgets.into_iter().map(|(whose, it)| (format!("{name}.{whose}"), it)),
            );
        }
        Ok((parties, rules))
    }

    async fn audit_table(&self, table: &ToolSection) -> Result<Party> {
        let (manifest, mut party) = (self.manifest(), Party { kind: "mcp", ..Party::default() });
        match table.kind().map_err(Error::Input)? {
            ToolKind::Component(path) => {
                let grants = Grants::from_manifest(&self.0.capabilities, manifest, &table.grants)?;
                let grants = if table.http.is_empty() { grants } else { grants.with_http() };
                return self
                    .audit_guest(
                        "component",
                        self.loader().await?.components().read(path).await?,
                        &grants,
                        table,
                    )
                    .await;
            }
            ToolKind::McpProcess(command) => {
                (party.name, party.unsandboxed) = (command.join(" "), !table.is_sandboxed());
                party.keys = table.env.iter().map(|name| name.as_str().to_owned()).collect();
                if table.is_sandboxed() {
                    let (max_memory_mib, max_threads) = sandbox_limits(table);
                    party.sandbox = Some(SandboxLimits { max_memory_mib, max_threads });
                    (party.holds, party.tcp) = (party.keys.clone(), table.tcp.clone());
                    party.add_grants_of(table, true);
                }
            }
            ToolKind::McpHttp(endpoint) => {
                party.name = format!("the MCP server at {}", party.reaches(&endpoint.url, &[], []));
                party.reaches_with(&endpoint.url, &["GET", "POST", "DELETE"], &endpoint.auth());
            }
            ToolKind::Agent(_) => {}
            ToolKind::Rest(request) => {
                let api = Api::of_request(table, request).map_err(Error::Input)?;
                party = Party::of_api(table.name.clone().unwrap_or_default(), &api, table);
            }
            ToolKind::OpenApi(file) => {
                party = Party::of_api(
                    file.display().to_string(),
                    &Api::of_file(manifest, table, file).await?,
                    table,
                );
            }
        }
        Ok(party)
    }

    async fn audit_guest(
        &self,
        kind: &'static str,
        wasm: Wasm,
        granted: &Grants,
        table: &ToolSection,
    ) -> Result<Party> {
        let (sandbox, capabilities) = (self.sandbox().await?, &self.0.capabilities);
        let inspection = sandbox.inspect(&sandbox.compile(wasm).await?);
        let (held, ungranted): (Vec<String>, _) =
            inspection.grants_needed.into_iter().partition(|name| granted.contains(name));
        let by_name = Grants::parse(
            capabilities,
            &held.iter().filter(|name| *name != HTTP).collect::<Vec<_>>(),
        )?;
        let mut party = Party {
            name: inspection.name,
            kind,
            reads: by_name.readable_tiers(capabilities),
            writes: by_name.writable_tiers(),
            ungranted,
            ..Party::default()
        };
        party.add_grants_of(table, held.iter().any(|name| name == HTTP));
        if let Some(model) = self.manifest().model().filter(|_| by_name.contains("model")) {
            party.asks(model);
        }
        Ok(party)
    }
}
