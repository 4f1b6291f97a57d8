//! What every kind of tool goes through on its way into the toolbox.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Bindings, Kind, Runner, Schema, Tool};
use crate::base::manifest::{Either, ToolSection};
use crate::base::types::{SideEffect, ToolSpec};
use crate::base::{json, names};
use crate::services::lock::Pin;

/// The tools that one runner offers, in its own words.
#[allow(clippy::struct_excessive_bools, reason = "facts that don't depend on each other")]
pub struct Source {
    /// For messages.
    pub name: String,
    pub kind: Kind,
    /// Each with its version.
    pub specs: Vec<(ToolSpec, Arc<str>)>,
    pub runner: Arc<dyn Runner>,
    /// A digest of what the runner can reach.
    pub reach: String,
    /// Why its tools count as `write`, whatever they say.
    pub writes_because: Option<String>,
    pub untrusted: bool,
    pub can_write_memory: bool,
    pub reaches_outside: bool,
    pub uses_model: bool,
    /// The method and the path of each tool that is a file's operation.
    pub operations: HashMap<String, String>,
    /// The locked tools that it has changed or dropped. The manifest may still name them.
    pub withheld: Vec<String>,
}

impl Source {
    /// One that reaches the outside, and whose results are untrusted.
    pub fn new(
        name: String,
        kind: Kind,
        specs: Vec<(ToolSpec, Arc<str>)>,
        runner: Arc<dyn Runner>,
    ) -> Self {
        Self {
            name,
            kind,
            specs,
            runner,
            reach: String::new(),
            writes_because: None,
            untrusted: true,
            can_write_memory: false,
            reaches_outside: true,
            uses_model: false,
            operations: HashMap::new(),
            withheld: Vec::new(),
        }
    }

    pub fn into_tools(self, section: &ToolSection) -> Result<Vec<Tool>, String> {
        self.check(section)
            .and_then(|()| {
                self.specs.iter().map(|(spec, version)| self.tool(spec, version, section)).collect()
            })
            .map_err(|cause| format!("{}: {cause}", self.name))
    }

    fn check(&self, section: &ToolSection) -> Result<(), String> {
        let names = || self.specs.iter().map(|(spec, _)| spec.name.as_str());
        if let Some(name) = names().find(|name| ToolSpec::valid_name(name) != *name) {
            return Err(format!(
                "a tool's name must be 1 to {} letters, digits, `_` or `-`, and one is {name:?}",
                ToolSpec::MAX_NAME_BYTES
            ));
        }
        if let Some(Either::Table(by_tool)) = &section.side_effect
            && let Some(name) = by_tool
                .keys()
                .find(|name| !self.withheld.contains(name) && names().all(|known| known != *name))
        {
            let fix = names::suggest(name, names());
            return Err(format!(
                "`side_effect` names `{name}`, which is not one of its tools. {fix}"
            ));
        }
        for (spec, _) in &self.specs {
            if let Some(name) = section.bind.keys().find(|it| Schema::hides(&spec.parameters, it)) {
                return Err(format!(
                    "`{name}` can't be bound in `{}`, whose schema has it behind a `$ref` or a combination. \
                     Declare it in the top `properties`, or leave the tool out",
                    spec.name
                ));
            }
        }
        // A misspelt binding would leave the real argument to the model.
        let arguments =
            || self.specs.iter().flat_map(|(spec, _)| Schema::properties(&spec.parameters));
        match section.bind.keys().find(|name| arguments().all(|known| known != *name)) {
            Some(name) if self.withheld.is_empty() => Err(format!(
                "`bind` names `{name}`, which is not an argument of any of its tools. {}",
                names::suggest(name, arguments())
            )),
            _ => Ok(()),
        }
    }

    fn tool(
        &self,
        spec: &ToolSpec,
        version: &Arc<str>,
        section: &ToolSection,
    ) -> Result<Tool, String> {
        let (side_effect, classed_because) =
            match (section.class_of(&spec.name), &self.writes_because) {
                (Some(class), _) => (class, Some("the manifest says so".to_owned())),
                (None, Some(why)) if spec.side_effect != SideEffect::Write => {
                    (SideEffect::Write, Some(why.clone()))
                }
                (None, _) => (spec.side_effect, None),
            };
        let mut checked = spec.parameters.clone();
        // The API would take any other key as a field of its own, past the schema and the policy.
        if let (Kind::Rest, Some(schema)) = (self.kind, checked.as_object_mut()) {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        let schema = Schema::new(&checked)
            .map_err(|cause| format!("the schema of `{}` is not valid: {cause}", spec.name))?;
        let bindings = Bindings::new(&section.bind, &spec.parameters);
        let own = [
            ("parameters", spec.parameters.clone()),
            ("description", spec.description.clone().into()),
        ];
        let operation = self.operations.get(&spec.name).cloned();
        let pin = section.describer().map(|from| {
            let mut pin = Pin::new(from, &spec.description, &spec.parameters);
            pin.request.clone_from(&operation);
            Arc::new(pin)
        });
        let own = own.into_iter().chain(operation.map(|it| ("openapi", it.into())));
        Ok(Tool {
            pin,
            is_locked: false,
            settings: Arc::new(section.settings().chain(own).collect()),
            spec: ToolSpec {
                side_effect,
                parameters: bindings.hide_in(&spec.parameters),
                ..spec.clone()
            },
            kind: self.kind,
            classed_because,
            untrusted: section.trusted.map_or(self.untrusted, |trusted| !trusted),
            can_write_memory: self.can_write_memory,
            reaches_outside: self.reaches_outside,
            version: version.clone(),
            reach: json::digest_of(&(&self.reach, &section.bind)),
            bindings,
            needs: section.run_credentials().cloned().collect(),
            schema: Arc::new(schema),
            runner: self.runner.clone(),
            source: self.name.clone(),
        })
    }
}
