//! A server's tools as it lists them, and whether they are still as they were locked.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use rmcp::model::Tool;

use super::connection::Connection;
use crate::base::json;
use crate::base::secret::Scrubber;
use crate::base::types::{SideEffect, ToolSpec};
use crate::services::lock::{Lock, Pin};
use crate::services::tool::Schema;
use crate::storage::journal::{Observer, Progress};

const MAX_PAGES: usize = 1000;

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
pub fn describe(tool: &Tool, prefix: &str) -> Result<ToolSpec, String> {
    if tool.name.is_empty() {
        return Err("it has no name".to_owned());
    }
    // MCP allows dots and longer names, and models' APIs don't.
    let name = ToolSpec::valid_name(&format!("{prefix}{}", tool.name));
    let parameters = json::parse_untrusted(&json::to_value(&tool.input_schema).to_string())
        .and_then(|parameters| Schema::new(&parameters).map(|_| parameters))
        .map_err(|cause| format!("its schema is not valid: {cause}"))?;
    let description = tool.description.as_deref().unwrap_or_default().to_owned();
    Ok(ToolSpec { name, description, parameters, side_effect: SideEffect::Read })
}

/// Holds a server to the lock while it runs.
pub struct Watch {
    lock: Arc<Lock>,
    observer: Observer,
    /// The tools that differed when they were last listed.
    pub differing: Mutex<BTreeSet<String>>,
}

impl Watch {
    pub fn new(lock: Arc<Lock>, observer: Observer) -> Self {
        Self { lock, observer, differing: Mutex::default() }
    }

    /// Lists the tools before each call, since not every server says when they change. `names` has each one's on the server.
    pub async fn look(
        &self,
        connection: &Connection,
        names: &HashMap<String, String>,
        scrubber: &Scrubber,
    ) -> Result<BTreeSet<String>, String> {
        let (listed, mut differing) = (list(connection).await?, BTreeSet::new());
        for (name, locked) in names.keys().filter_map(|name| self.lock.tools.get_key_value(name)) {
            let pin = |it: &Tool| {
                Pin::new(
                    locked.from.clone(),
                    it.description.as_deref().unwrap_or_default(),
                    &json::to_value(&it.input_schema),
                )
            };
            let difference = match listed.iter().find(|it| it.name == names[name]) {
                Some(tool) => locked.difference(&pin(tool)),
                None => Some("the server no longer lists it".to_owned()),
            };
            if let Some(difference) = difference {
                differing.insert(name.clone());
                if !self.differing.lock().contains(name) {
                    (self.observer)(Progress::Warning(
                        &scrubber.text(&self.lock.differs(name, &difference)),
                    ));
                }
            }
        }
        self.differing.lock().clone_from(&differing);
        Ok(differing)
    }
}
