//! Which calls may run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::manifest::Manifest;
use crate::names;
use crate::tool::{Tool, Toolbox};
use crate::vocabulary::{SideEffect, Verdict};

#[derive(Serialize)]
pub struct Policy {
    read: Verdict,
    draft: Verdict,
    write: Verdict,
    tools: BTreeMap<String, Verdict>,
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
        let section = &manifest.policy;
        if let Some((name, rule)) =
            section.tools.iter().find(|(name, _)| toolbox.get(name).is_none())
        {
            let fix = names::suggest(name, toolbox.names());
            return Err(manifest.error_at(
                rule.span(),
                format!("the policy names `{name}`, which is not a tool. {fix}"),
            ));
        }
        let tools =
            section.tools.iter().map(|(name, rule)| (name.clone(), *rule.get_ref())).collect();
        Ok(Self { read: section.read, draft: section.draft, write: section.write, tools })
    }

    pub fn changed(&self, changes: &PolicyChanges) -> Self {
        Self {
            read: changes.read.unwrap_or(self.read),
            draft: changes.draft.unwrap_or(self.draft),
            write: changes.write.unwrap_or(self.write),
            tools: self.tools.clone().into_iter().chain(changes.tools.clone()).collect(),
        }
    }

    /// The verdict, and the rule that gave it.
    pub fn judge(&self, tool: &Tool) -> (Verdict, String) {
        let (name, class) = (&tool.spec.name, tool.spec.side_effect);
        if let Some(verdict) = self.tools.get(name) {
            return (*verdict, format!("the policy for {name} is {verdict}"));
        }
        let verdict = match class {
            SideEffect::Read => self.read,
            SideEffect::Draft => self.draft,
            SideEffect::Write => self.write,
        };
        let because =
            tool.classed_because.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
        (
            verdict,
            format!("{name} is a {class} tool{because}, and the policy for those is {verdict}"),
        )
    }
}
