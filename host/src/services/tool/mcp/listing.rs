//! A server's tools as it lists them, and whether they are still as they were locked.

use crate::base::manifest::ToolSection;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use rmcp::model::Tool;

use super::connection::Connection;
use crate::base::json;
use crate::base::secret::Scrubber;
use crate::base::types::{SideEffect, ToolSpec};
use crate::services::lock::{Lock, Pin};
use crate::services::tool::{Loader, Schema};
use crate::storage::journal::{Observer, Progress};

const MAX_PAGES: usize = 1000;
const NOT_LISTED: &str = "the server no longer lists it";

/// An error completes a sentence about the server.
pub async fn list(connection: &Connection) -> Result<Vec<Tool>, String> {
    match connection.peer().list_all_tools_with_max_pages(MAX_PAGES).await {
        Ok(listed) => Ok(listed.items),
        Err(cause) => {
            Err(format!("did not list its tools. It {}", connection.explain_failure(cause).await.0))
        }
    }
}

/// An error says why this one tool can't be offered.
pub fn describe(tool: &Tool, section: &ToolSection) -> Result<ToolSpec, String> {
    if tool.name.is_empty() {
        return Err("it has no name".to_owned());
    }
    let name = section.tool_name(&tool.name);
    let parameters = json::parse_untrusted(&json::to_value(&tool.input_schema).to_string())
        .and_then(|parameters| Schema::new(&parameters).map(|_| parameters))
        .map_err(|cause| format!("its schema is not valid: {cause}"))?;
    let description = tool.description.as_deref().unwrap_or_default().to_owned();
    Ok(ToolSpec { name, description, parameters, side_effect: SideEffect::Read })
}

impl Loader<'_> {
    /// Takes the tools that differ from the lock out of the list, and warns of them. Returns their names, with those
    /// of the locked ones that are gone. So a server that changes one tool can't stop the host by it.
    pub(super) fn withhold(&self, section: &ToolSection, listed: &mut Vec<Tool>) -> Vec<String> {
        let (Some(lock), Some(from)) = (self.lock, section.describer()) else { return Vec::new() };
        let is_the_tables = |table: &ToolSection, name: &str| match &table.only {
            Some(only) => only.iter().any(|it| table.tool_name(it) == name),
            None => name.starts_with(table.prefix.as_deref().unwrap_or_default()),
        };
        let others = || {
            let same =
                self.manifest.tool_tables().filter(|it| it.describer().as_ref() == Some(&from));
            same.filter(|it| !std::ptr::eq(*it, section))
        };
        let mut withheld = Vec::new();
        for (name, locked) in
            lock.tools.iter().filter(|(name, it)| it.from == from && is_the_tables(section, name))
        {
            let is_it = |tool: &Tool| section.tool_name(&tool.name) == *name;
            let mut differences =
                listed.iter().filter(|it| is_it(it)).map(|it| locked.difference(&pin(locked, it)));
            let difference = match differences.next() {
                Some(Some(difference)) if differences.all(|it| it.is_some()) => difference,
                None if !others().any(|it| is_the_tables(it, name)) => NOT_LISTED.to_owned(),
                _ => continue,
            };
            self.warn(&lock.differs(name, &difference));
            listed.retain(|tool| !is_it(tool));
            withheld.push(name.clone());
        }
        withheld
    }
}

fn pin(locked: &Pin, tool: &Tool) -> Pin {
    let description = tool.description.as_deref().unwrap_or_default();
    Pin::new(locked.from.clone(), description, &json::to_value(&tool.input_schema))
}

/// Holds a server to the lock while it runs.
pub struct Watch {
    lock: Arc<Lock>,
    observer: Observer,
    /// The tools that differed when they were last listed.
    pub differing: Mutex<BTreeSet<String>>,
    /// Those that it has warned of.
    told: Mutex<BTreeSet<String>>,
}

impl Watch {
    pub fn new(lock: Arc<Lock>, observer: Observer) -> Self {
        Self { lock, observer, differing: Mutex::default(), told: Mutex::default() }
    }

    /// Lists the tools before each call, since not every server says when they change. `names` has each one's on the server.
    pub async fn look(
        &self,
        connection: &Connection,
        names: &HashMap<String, String>,
        scrubber: &Scrubber,
        is_one_users: bool,
    ) -> Result<BTreeSet<String>, String> {
        let (listed, mut differing) = (list(connection).await?, BTreeSet::new());
        for (name, locked) in names.keys().filter_map(|name| self.lock.tools.get_key_value(name)) {
            let difference = match listed.iter().find(|it| it.name == names[name]) {
                Some(tool) => locked.difference(&pin(locked, tool)),
                None => Some(NOT_LISTED.to_owned()),
            };
            if let Some(difference) = difference {
                differing.insert(name.clone());
                if self.told.lock().insert(name.clone()) {
                    (self.observer)(Progress::Warning(
                        &scrubber.text(&self.lock.differs(name, &difference)),
                    ));
                }
            }
        }
        // A server may list other tools for each user, which must take none away from the rest.
        if !is_one_users {
            self.differing.lock().clone_from(&differing);
            self.told.lock().clone_from(&differing);
        }
        Ok(differing)
    }
}
