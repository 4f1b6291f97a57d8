//! Reads a component's imports and exports from its type, before any of its code runs.

use wasmtime::Engine;
use wasmtime::component::types::ComponentItem;

use super::{Compiled, Sandbox};
use crate::base::error::{Error, Result, bad_input};
use crate::base::names::named_enum;
use crate::base::run_error::RunError;
use crate::services::capability::{self, Capability, Grants, HTTP};

named_enum! {
    /// What a component exports.
    #[non_exhaustive]
    pub enum Role as "role" {
        Agent = "agent",
        Tool = "tool",
    }
}

/// What it takes to satisfy an import.
pub enum Need<'a> {
    Grant(&'a Capability),
    /// WASI that is linked and leads nowhere.
    Inert,
    TypesOnly,
    /// Nothing here provides it.
    Unknown,
}

impl Sandbox {
    /// Each import's full name, and its need. A composed component is one principal: only its outer
    /// imports can reach the host.
    pub(super) fn needs(&self, compiled: &Compiled) -> Vec<(String, Need<'_>)> {
        let need =
            |name: &str, item: &ComponentItem| match self.capabilities.providing(unversioned(name))
            {
                Some(capability) => Need::Grant(capability),
                None if capability::is_inert(name) => Need::Inert,
                None if has_only_types(&self.runtime.engine, item) => Need::TypesOnly,
                None => Need::Unknown,
            };
        let signature = compiled.component.component_type();
        signature
            .imports(&self.runtime.engine)
            .map(|(name, item)| (name.to_owned(), need(name, &item.ty)))
            .collect()
    }

    /// The grants that the component can't be linked without.
    pub fn needed_grants(&self, compiled: &Compiled) -> Vec<&str> {
        let mut names: Vec<&str> = self
            .needs(compiled)
            .into_iter()
            .filter_map(|(_, need)| match need {
                Need::Grant(capability) => Some(capability.name.as_str()),
                _ => None,
            })
            .collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    pub(super) fn roles(&self, compiled: &Compiled) -> Vec<Role> {
        let signature = compiled.component.component_type();
        let names = signature.exports(&self.runtime.engine).map(|(name, _)| unversioned(name));
        names.filter_map(|name| name.strip_prefix("bulkhead:agent/")?.parse().ok()).collect()
    }

    pub(super) fn check_role(&self, compiled: &Compiled, wanted: Role) -> Result<()> {
        let (name, roles) = (&compiled.wasm.name, self.roles(compiled));
        match (roles.first(), wanted) {
            _ if roles.contains(&wanted) => Ok(()),
            (Some(_), Role::Agent) => Err(bad_input!(
                "{name} is a tool, not an agent. Add it to the manifest under [[tools]], and run an agent"
            )),
            (Some(_), Role::Tool) => Err(bad_input!(
                "{name} is an agent, not a tool. Name it as the component under [agent]"
            )),
            (None, _) => Err(bad_input!(
                "{name} is neither an agent nor a tool. Build it so that it exports bulkhead:agent/{wanted}"
            )),
        }
    }

    pub(super) fn check_imports(
        &self,
        compiled: &Compiled,
        role: Role,
        grants: &Grants,
    ) -> Result<(), RunError> {
        let name = &compiled.wasm.name;
        let (mut interfaces, mut missing) = (Vec::new(), Vec::new());
        for (import, need) in self.needs(compiled) {
            let interface = unversioned(&import).to_owned();
            let never = |why: &str| {
                Err(Error::NotGranted(format!("{name} imports {interface}, which {why}")).into())
            };
            match need {
                Need::Unknown => return never("no grant provides. Build it without that import"),
                Need::Grant(capability) if capability.name == HTTP && role == Role::Agent => {
                    return never(
                        "an agent can't be granted. Make the request in a tool, and build the agent without that import",
                    );
                }
                Need::Grant(capability) if !grants.contains(&capability.name) => {
                    interfaces.push(interface);
                    if !missing.contains(&capability.name) {
                        missing.push(capability.name.clone());
                    }
                }
                _ => {}
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        Err(RunError::NotGranted { component: name.clone(), interfaces, grants: missing })
    }
}

pub fn unversioned(import: &str) -> &str {
    import.split_once('@').map_or(import, |(name, _)| name)
}

fn has_only_types(engine: &Engine, item: &ComponentItem) -> bool {
    match item {
        ComponentItem::Type(_) => true,
        ComponentItem::ComponentInstance(instance) => {
            instance.exports(engine).all(|(_, item)| matches!(item.ty, ComponentItem::Type(_)))
        }
        _ => false,
    }
}
