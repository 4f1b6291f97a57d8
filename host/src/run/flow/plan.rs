//! Checking a plan, and holding a call against it.

use std::path::Path;

use regex::{Regex, RegexBuilder};
use serde_json::{Map, Value};

use super::text;
use crate::base::error::{Result, bad_input};
use crate::base::{files, json, names};
use crate::run::guards::canonical;
use crate::services::tool::{Schema, Toolbox};
use crate::storage::record::{Bound, Plan, PlannedLookup, PlannedWrite};

const MAX_MIB: usize = 1;
const MAX_ENTRIES: usize = 200;
const MAX_PATTERNS: usize = 200;
const MAX_COMPILED_PATTERN_BYTES: usize = 1 << 20;

fn compile(pattern: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(pattern).size_limit(MAX_COMPILED_PATTERN_BYTES).build()
}

impl Plan {
    /// Reads a JSON file. Its tools are checked when a run starts with it.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        serde_json::from_str(&files::read_text(path, MAX_MIB)?).map_err(|cause| {
            bad_input!("{}, line {}: {}", path.display(), cause.line(), names::explain_json(&cause))
        })
    }

    /// A misspelt name would only hold calls, and nobody would know why.
    pub(crate) fn check(&self, toolbox: &Toolbox) -> Result<(), String> {
        self.check_size()?;
        let writes = self.writes.iter().map(|it| it.check(toolbox));
        writes
            .chain(self.lookups.iter().map(|it| it.check(toolbox)))
            .collect::<Result<(), _>>()
            .map_err(|cause| format!("the plan {cause}"))
    }

    pub(super) fn check_size(&self) -> Result<(), String> {
        let patterns: usize = self.writes.iter().map(|it| it.patterns.len()).sum();
        if self.writes.len() + self.lookups.len() > MAX_ENTRIES || patterns > MAX_PATTERNS {
            return Err(format!(
                "a plan can have at most {MAX_ENTRIES} entries and {MAX_PATTERNS} patterns"
            ));
        }
        Ok(())
    }

    /// Equal for entries that ask for the same write, so that to plan one again does not refill it. Two of one
    /// plan that differ only in what is free are still counted apart, or the wider could use the other's times.
    pub(super) fn identity_of(&self, entry: &PlannedWrite) -> String {
        let is_alike = |it: &&PlannedWrite| {
            (&it.tool, &it.fixed, &it.patterns) == (&entry.tool, &entry.fixed, &entry.patterns)
        };
        let first = self.writes.iter().find(is_alike).unwrap_or(entry);
        let free = (first.free != entry.free).then_some(&entry.free);
        json::digest_of(&(
            &entry.tool,
            canonical(&entry.fixed.clone().into()),
            &entry.patterns,
            free,
        ))
    }

    pub(super) fn looks_up(&self, tool: &str, arguments: &Value) -> bool {
        self.lookups
            .iter()
            .any(|it| it.tool == tool && first_unequal(&it.fixed, arguments).is_none())
    }
}

fn check_names<'a>(
    tool: &str,
    mut named: impl Iterator<Item = &'a String>,
    toolbox: &Toolbox,
) -> Result<(), String> {
    let Some(schema) = toolbox.get_in_tree(tool).map(|it| &it.schema.source) else {
        return Err(format!(
            "names `{tool}`, which is not a tool. {}",
            names::suggest(tool, toolbox.names())
        ));
    };
    match named.find(|name| !Schema::may_take(schema, name)) {
        Some(name) => Err(format!(
            "names `{name}`, which is not an argument of {tool}. {}",
            names::suggest(name, Schema::properties(schema))
        )),
        None => Ok(()),
    }
}

fn first_unequal<'a>(fixed: &'a Map<String, Value>, arguments: &Value) -> Option<&'a String> {
    fixed
        .iter()
        .find(|(name, value)| canonical(value) != canonical(&arguments[*name]))
        .map(|(name, _)| name)
}

impl PlannedLookup {
    pub(super) fn check(&self, toolbox: &Toolbox) -> Result<(), String> {
        check_names(&self.tool, self.fixed.keys(), toolbox)
    }
}

impl PlannedWrite {
    fn names(&self) -> impl Iterator<Item = &String> {
        self.fixed.keys().chain(self.patterns.keys()).chain(&self.free)
    }

    pub(super) fn check(&self, toolbox: &Toolbox) -> Result<(), String> {
        check_names(&self.tool, self.names(), toolbox)?;
        self.patterns.iter().try_for_each(|(name, pattern)| {
            compile(pattern)
                .map(drop)
                .map_err(|cause| format!("has a pattern for `{name}` that is not valid: {cause}"))
        })
    }

    /// Why a call of its tool does not fit it. `arguments` are those that the tool gets.
    pub(super) fn misfit(&self, arguments: &Value, bound: &Bound) -> Option<String> {
        let Some(given) = arguments.as_object() else {
            return Some("its arguments are not an object".to_owned());
        };
        let matches = |name: &String, pattern: &String| {
            let (pattern, values) = (compile(pattern), text::leaves(&arguments[name]));
            !values.is_empty()
                && pattern.is_ok_and(|pattern| values.iter().all(|it| pattern.is_match(it)))
        };
        let unequal = first_unequal(&self.fixed, arguments)
            .map(|name| format!("`{name}` is not the {} that the plan has", self.fixed[name]));
        let unmatched = || self.patterns.iter().find(|(name, pattern)| !matches(name, pattern));
        let unnamed =
            || given.keys().find(|name| !bound.has(name) && self.names().all(|it| it != *name));
        unequal
            .or_else(|| {
                unmatched()
                    .map(|(name, pattern)| format!("`{name}` does not match the plan's {pattern}"))
            })
            .or_else(|| unnamed().map(|name| format!("the plan does not name `{name}`")))
    }
}
