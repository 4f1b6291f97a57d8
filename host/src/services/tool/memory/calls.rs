//! The memory tools: what they take, and what a call of one means.
//!
//! The built-in agent compiles this file too. It carries the calls out through its own imports, and the
//! host does so for any other caller. So the file uses nothing of the host's.

use super::{Value, json};

pub const SEARCH: &str = "memory_search";
pub const GET: &str = "memory_get";
pub const WRITE: &str = "memory_write";
const DEFAULT_RESULTS: u32 = 10;

pub enum MemoryCall<'a> {
    Search {
        query: &'a str,
        limit: u32,
    },
    Get {
        id: &'a str,
    },
    /// The entry goes to the first of `scopes`. Only where there is no user is `user` passed over.
    Write {
        text: &'a str,
        tier: &'a str,
        scopes: Vec<&'a str>,
    },
}

/// A tool's description and JSON Schema. A write may name one of `tiers`.
pub fn describe(name: &str, tiers: &[&str]) -> (&'static str, Value) {
    let text = json!({ "type": "string" });
    let (description, required, properties) = match name {
        SEARCH => {
            let limit = json!({ "type": "integer", "minimum": 1, "maximum": 100 });
            (
                "Search memory, the best match first. Where you use an entry, cite it by its id, as [^ID].",
                "query",
                json!({ "query": text, "limit": limit }),
            )
        }
        GET => ("Get one entry of memory by its id.", "id", json!({ "id": text })),
        _ => {
            let tier = json!({ "type": "string", "enum": tiers, "description": "How long it is meant to last" });
            let scope = json!({ "type": "string", "enum": ["project", "task", "user"], "description": "Who it is for" });
            (
                "Add an entry to memory.",
                "text",
                json!({ "text": text, "tier": tier, "scope": scope }),
            )
        }
    };
    let schema = json!({ "type": "object", "properties": properties, "required": [required], "additionalProperties": false });
    (description, schema)
}

impl<'a> MemoryCall<'a> {
    /// `tiers` are those that may be written. The most lasting comes last, and is the default.
    pub fn read(name: &str, arguments: &'a Value, tiers: &[&'a str]) -> Result<Self, String> {
        let text =
            |key: &str| arguments[key].as_str().ok_or("the arguments do not fit the tool's schema");
        Ok(match name {
            SEARCH => {
                let limit = arguments["limit"].as_u64().and_then(|it| it.try_into().ok());
                Self::Search { query: text("query")?, limit: limit.unwrap_or(DEFAULT_RESULTS) }
            }
            GET => Self::Get { id: text("id")? },
            _ => {
                let tier = text("tier").ok().or(tiers.last().copied()).unwrap_or_default();
                let scopes = match text("scope") {
                    Ok(scope) => vec![scope],
                    Err(_) if tier == "working" => vec!["task"],
                    // What one user says is for nobody else, unless the model says so.
                    Err(_) => vec!["user", "project"],
                };
                Self::Write { text: text("text")?, tier, scopes }
            }
        })
    }
}
