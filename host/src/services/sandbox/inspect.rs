//! What a component's imports prove about it.

use serde::Serialize;

use super::audit::Need;
use super::{Compiled, Role, Sandbox};
use crate::services::capability::Capability;

/// What a component imports, the grants that it needs, and what it can't do.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Inspection {
    pub name: String,
    pub digest: String,
    pub exports: Vec<Role>,
    pub imports: Vec<Import>,
    pub grants_needed: Vec<String>,
    /// What it has no import for, whatever it is granted.
    pub cannot: Vec<String>,
}

/// One import of a component.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Import {
    pub name: String,
    /// `grant`, `inert` (WASI that leads nowhere), `types` (no functions) or `unknown` (nothing provides it).
    pub kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grant: Option<String>,
}

impl Sandbox {
    pub fn inspect(&self, compiled: &Compiled) -> Inspection {
        let imports: Vec<Import> = self
            .needs(compiled)
            .into_iter()
            .map(|(name, need)| match need {
                Need::Grant(capability) => {
                    Import { name, kind: "grant", grant: Some(capability.name.clone()) }
                }
                Need::Inert => Import { name, kind: "inert", grant: None },
                Need::TypesOnly => Import { name, kind: "types", grant: None },
                Need::Unknown => Import { name, kind: "unknown", grant: None },
            })
            .collect();
        let (needed, exports) = (self.needed_grants(compiled), self.roles(compiled));

        let imports_it = |name: &String| needed.contains(&name.as_str());
        let has_no_part_of = |capability: &Capability| {
            !imports_it(&capability.name) && !capability.implies.iter().any(imports_it)
        };
        // A tier is worth a line only where the line about all of memory does not hold either way.
        let is_settled_above = |capability: &Capability| {
            let mut wider =
                self.capabilities.iter().filter(|it| it.implies.contains(&capability.name));
            wider.any(|it| imports_it(&it.name) || has_no_part_of(it))
        };
        let absent =
            self.capabilities.iter().filter(|it| has_no_part_of(it) && !is_settled_above(it));
        let mut cannot: Vec<String> = absent.map(|it| it.ability.clone()).collect();
        if !exports.contains(&Role::Tool)
            || !imports.iter().any(|it| it.name.starts_with("wasi:filesystem/"))
        {
            cannot.push("read or write files".to_owned());
        }
        cannot.extend(
            ["open sockets", "read the host's environment or credentials"].map(String::from),
        );

        Inspection {
            name: compiled.wasm.name.clone(),
            digest: compiled.wasm.digest.to_string(),
            exports,
            imports,
            grants_needed: needed.into_iter().map(String::from).collect(),
            cannot,
        }
    }
}
