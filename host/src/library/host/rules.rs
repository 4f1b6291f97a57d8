//! A project's rules, and what they come to for each tool.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::Host;
use crate::base::error::Result;
use crate::base::manifest::{Either, RuleTable, ToolSection, Webhook};
use crate::base::net::{Keys, Origin};
use crate::base::secret::Credentials;
use crate::base::types::{SideEffect, ToolSpec, Verdict};
use crate::run::{Policy, Tools};
use crate::services::capability::Grants;
use crate::services::tool::{Loader, Tool, Toolbox};

/// What [`Host::audit`] says of `[policy]`, `[budgets]` and `[[webhooks]]`. Keys are as a manifest has them.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Rules {
    /// The verdict for each class of tool, and the other keys that hold for all.
    pub policy: Map<String, Value>,
    pub tools: Vec<ToolRule>,
    /// Where `[flow]` leaves a way open.
    pub warnings: Vec<String>,
    pub budgets: Map<String, Value>,
    /// Each has its `origin`, and not its whole `url`.
    pub webhooks: Vec<Map<String, Value>>,
}

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ToolRule {
    pub name: String,
    /// Absent for a tool that only its server can tell of, or that can't be loaded.
    pub side_effect: Option<SideEffect>,
    /// Absent where it depends on the arguments, or on a class that is not known.
    pub verdict: Option<Verdict>,
    /// The rest of its rule, and its `[flow]` table.
    #[serde(flatten)]
    pub rule: Map<String, Value>,
}

fn without_nulls(value: Value) -> Map<String, Value> {
    let Value::Object(fields) = value else { return Map::new() };
    fields.into_iter().filter(|(_, value)| !value.is_null()).collect()
}

/// The tools that an MCP server's table names, with their classes.
fn named_in(table: &ToolSection) -> impl Iterator<Item = (String, SideEffect)> {
    let (of_all, by_name) = match &table.side_effect {
        Some(Either::Short(class)) => (*class, BTreeMap::new()),
        Some(Either::Table(by_name)) => (SideEffect::Write, by_name.clone()),
        None => (SideEffect::Write, BTreeMap::new()),
    };
    let prefix = table.prefix.as_deref().unwrap_or_default();
    let chosen = table
        .only
        .iter()
        .flatten()
        .map(move |name| (ToolSpec::valid_name(&format!("{prefix}{name}")), of_all));
    chosen.chain(by_name)
}

fn warning(it: &ToolRule, tool: Option<&Tool>) -> Option<String> {
    const DESTINATIONS: &[&str] =
        &["url", "urls", "uri", "link", "href", "host", "hostname", "domain", "endpoint"];
    let is_a_destination = |(name, schema): (&String, &Value)| {
        name.to_lowercase().split(['_', '-']).any(|word| DESTINATIONS.contains(&word))
            || schema["format"] == "uri"
    };
    let arguments = tool.and_then(|it| it.spec.parameters["properties"].as_object());
    let is_planned = it.verdict == Some(Verdict::Planned)
        || ["then", "else"].iter().any(|key| it.rule.get(*key) == Some(&json!(Verdict::Planned)));
    let (name, writes) = (&it.name, it.side_effect.is_none_or(|it| it == SideEffect::Write));
    match arguments.into_iter().flatten().find(|it| is_a_destination(*it)) {
        _ if it.rule.contains_key("targets") || it.verdict == Some(Verdict::Deny) => None,
        _ if writes && is_planned => Some(format!(
            "{name} is planned and has no `targets`, so a stranger's text may choose what it is aimed at. Name them under [flow.{name}], or write targets = []"
        )),
        Some((argument, _)) if !writes => Some(format!(
            "{name} reads from where the model says, and so can carry data out. Add targets = [\"{argument}\"] under [flow.{name}]"
        )),
        _ => None,
    }
}

impl Host {
    /// `memory` is the agent's grants, if it gets the host's memory tools. Also gives the tools that it went by.
    pub(super) async fn rules(
        &self,
        memory: Option<&Grants>,
        parent: Option<&Arc<Tools>>,
    ) -> Result<(Rules, Arc<Tools>)> {
        let (manifest, credentials) = (self.manifest(), Credentials::placeholders(self.manifest()));
        let keys = Keys::new(&credentials, &self.0.scrubber, &self.0.network);
        let loader = Loader { credentials: &credentials, keys, ..self.loader().await? };
        let mut toolbox = Toolbox::outline(&loader, &self.0.native_tools).await;
        if let Some(grants) = memory {
            toolbox = toolbox.with_memory(grants, loader.sandbox)?;
        }
        let policy = Arc::new(Policy::of_any_tools(manifest, &toolbox)?);
        let own = Tools::new(Arc::new(toolbox), policy);
        let own = Arc::new(parent.map(|it| own.under(it, false)).transpose()?.unwrap_or(own));
        let (Tools { toolbox, policy, .. }, section) = (&*own, &manifest.policy);
        let of_servers: BTreeMap<_, _> =
            manifest.tool_tables().filter(|it| it.mcp.is_some()).flat_map(named_in).collect();
        let names: BTreeSet<&str> = toolbox
            .names()
            .chain(
                of_servers
                    .keys()
                    .chain(section.tools.keys())
                    .chain(manifest.flow.keys())
                    .map(String::as_str),
            )
            .collect();
        let rule_of = |name: &str| {
            let written =
                section.tools.get(name).map(|it| it.get_ref().to_table()).unwrap_or_default();
            let (tool, class) = (toolbox.get(name), of_servers.get(name).copied());
            let by_class =
                tool.map(|it| policy.judge(it, &Value::Null).0).or(policy.of_unseen(name, class));
            let flow = manifest
                .flow
                .get(name)
                .map(|it| without_nulls(json!(it.get_ref())))
                .unwrap_or_default();
            ToolRule {
                name: name.to_owned(),
                side_effect: tool.map(|it| it.spec.side_effect).or(class),
                verdict: by_class.filter(|_| !policy.has_a_condition_for(name)),
                rule: without_nulls(json!(RuleTable { verdict: None, ..written }))
                    .into_iter()
                    .chain(flow)
                    .collect(),
            }
        };
        let tools: Vec<_> = names.into_iter().map(rule_of).collect();
        let webhook = |it: &Webhook| {
            without_nulls(
                json!({ "origin": Origin::of(&it.url.0).map(|it| it.to_string()), "on": it.on }),
            )
        };
        let rules = Rules {
            policy: without_nulls(json!({
                "read": section.read, "draft": section.draft, "write": section.write, "unknown": section.unknown, "expires": section.expires,
            })),
            warnings: tools.iter().filter_map(|it| warning(it, toolbox.get(&it.name))).collect(),
            tools,
            budgets: without_nulls(json!(manifest.budgets)),
            webhooks: manifest.webhooks().map(webhook).collect(),
        };
        Ok((rules, own))
    }
}
