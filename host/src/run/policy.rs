//! Which calls may run.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::condition::Condition;
use crate::base::error::Result;
use crate::base::manifest::{Either, Manifest, Unknown};
use crate::base::types::{SideEffect, Verdict};
use crate::base::{json, names};
use crate::services::tool::{Kind, MEMORY_TOOLS, MEMORY_WRITE, Tool, Toolbox};

#[derive(Clone)]
pub struct Policy {
    read: Verdict,
    draft: Verdict,
    write: Verdict,
    pub unknown: Unknown,
    tools: BTreeMap<String, Rule>,
}

#[derive(Clone)]
enum Rule {
    Always(Verdict),
    Depends { condition: Arc<Condition>, then: Verdict, otherwise: Verdict },
}

/// Rules that an eval case lays over the project's.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a policy")]
pub struct PolicyChanges {
    read: Option<Verdict>,
    draft: Option<Verdict>,
    write: Option<Verdict>,
    pub tools: BTreeMap<String, Verdict>,
}

impl Policy {
    /// A rule for a tool that does not exist is an error: a misspelt `deny` would deny nothing.
    pub fn new(manifest: &Manifest, toolbox: &Toolbox) -> Result<Self> {
        let is_a_tool = |name: &str| toolbox.get(name).is_some() || MEMORY_TOOLS.contains(&name);
        if let Some((name, written)) =
            manifest.policy.tools.iter().find(|(name, _)| !is_a_tool(name))
        {
            let fix = names::suggest(name, toolbox.names());
            return Err(manifest.error_at(
                written.span(),
                format!("the policy names `{name}`, which is not a tool. {fix}"),
            ));
        }
        Self::of_any_tools(manifest, toolbox)
    }

    /// For a manifest that may have more tools than `toolbox`.
    pub fn of_any_tools(manifest: &Manifest, toolbox: &Toolbox) -> Result<Self> {
        let (section, mut tools) = (&manifest.policy, BTreeMap::new());
        for (name, written) in &section.tools {
            let (tool, wrong) =
                (toolbox.get(name), |cause| manifest.error_at(written.span(), cause));
            let rule = match written.get_ref() {
                Either::Short(verdict) => Rule::Always(*verdict),
                Either::Table(rule) => {
                    let condition = Condition::new(
                        &rule.condition,
                        tool.map_or(&Value::Null, |it| &it.schema.source),
                    )
                    .map_err(|cause| {
                        wrong(format!("the condition for `{name}` is not valid: {cause}"))
                    })?;
                    Rule::Depends {
                        condition: Arc::new(condition),
                        then: rule.then,
                        otherwise: rule.otherwise,
                    }
                }
            };
            tools.insert(name.clone(), rule);
        }
        Ok(Self {
            read: section.read,
            draft: section.draft,
            write: section.write,
            unknown: section.unknown,
            tools,
        })
    }

    /// Whether a rule could hold or deny a call of one of the host's memory tools.
    pub fn restricts_memory(manifest: &Manifest) -> bool {
        let rules = MEMORY_TOOLS.iter().filter_map(|name| manifest.policy.tools.get(*name));
        rules.map(toml::Spanned::get_ref).any(|rule| !matches!(rule, Either::Short(Verdict::Allow)))
    }

    pub fn denies_memory_writes(&self) -> bool {
        matches!(self.tools.get(MEMORY_WRITE), Some(Rule::Always(Verdict::Deny)))
    }

    pub fn changed(&self, changes: &PolicyChanges) -> Self {
        let rules =
            changes.tools.iter().map(|(name, verdict)| (name.clone(), Rule::Always(*verdict)));
        Self {
            read: changes.read.unwrap_or(self.read),
            draft: changes.draft.unwrap_or(self.draft),
            write: changes.write.unwrap_or(self.write),
            unknown: self.unknown,
            tools: self.tools.clone().into_iter().chain(rules).collect(),
        }
    }

    pub fn digest(&self) -> String {
        let describe = |(name, rule): (&String, &Rule)| match rule {
            Rule::Always(verdict) => json!([name, verdict]),
            Rule::Depends { condition, then, otherwise } => {
                json!([name, condition.source, then, otherwise])
            }
        };
        let rules = self.tools.iter().map(describe);
        // The default leaves the digest as it was before there was a choice.
        let unknown = (self.unknown != Unknown::Deny).then(|| json!(self.unknown));
        json::digest_of(&(
            self.read,
            self.draft,
            self.write,
            rules.chain(unknown).collect::<Value>(),
        ))
    }

    /// Whether any call of the tool could run.
    pub fn discloses(&self, tool: &Tool) -> bool {
        match self.tools.get(&tool.spec.name) {
            Some(Rule::Depends { then, otherwise, .. }) => then.min(otherwise) != &Verdict::Deny,
            _ => self.judge(tool, &Value::Null).0 != Verdict::Deny,
        }
    }

    /// The verdict, and the rule that gave it.
    pub fn judge(&self, tool: &Tool, arguments: &Value) -> (Verdict, String) {
        let (name, class) = (&tool.spec.name, tool.spec.side_effect);
        if let Some(rule) = self.tools.get(name) {
            let (verdict, when) = rule.judge(arguments);
            return (verdict, format!("the policy for {name} is {verdict}{when}"));
        }
        let verdict = match class {
            SideEffect::Read => self.read,
            SideEffect::Draft => self.draft,
            SideEffect::Write => self.write,
        };
        // A guest that is granted a write needs no approval for it either.
        if (tool.kind, class, verdict)
            == (Kind::Memory, SideEffect::Write, Verdict::ApprovalRequired)
        {
            return (
                Verdict::Allow,
                format!("{name} was granted, and the policy has no rule for it"),
            );
        }
        let because =
            tool.classed_because.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
        (
            verdict,
            format!("{name} is a {class} tool{because}, and the policy for those is {verdict}"),
        )
    }
}

impl Rule {
    fn judge(&self, arguments: &Value) -> (Verdict, &'static str) {
        match self {
            Self::Always(verdict) => (*verdict, ""),
            Self::Depends { condition, then, otherwise } => match condition.holds(arguments) {
                Some(true) => (*then, " when its arguments meet the condition"),
                Some(false) => (*otherwise, " when its arguments don't meet the condition"),
                None => {
                    (*then.max(otherwise), " when a value in the condition is missing or ill-typed")
                }
            },
        }
    }
}
