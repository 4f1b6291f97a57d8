//! The tools that the agent carries out itself, through its own imports. A build that lacks a
//! feature has neither the tool nor the import.

use bulkhead_guest::{Scope, SideEffect, Tier, ToolSpec, Value, json, read_memory, write_memory};

const SEARCH: &str = "memory_search";
const WRITE: &str = "memory_write";
const RESULTS: u32 = 10;

/// A tool of the project's keeps its name.
pub fn tools(of_the_project: &[ToolSpec]) -> Vec<ToolSpec> {
    let spec =
        |name: &str, description: &str, side_effect, required: &str, properties: Value| ToolSpec {
            name: name.to_owned(),
            description: description.to_owned(),
            parameters:
                json!({ "type": "object", "properties": properties, "required": [required] })
                    .to_string(),
            side_effect,
        };
    let scope = json!({ "type": "string", "enum": ["project", "task", "user"], "description": "Who it is for" });
    let search = spec(
        SEARCH,
        "Search memory for notes from earlier.",
        SideEffect::Read,
        "query",
        json!({ "query": { "type": "string" } }),
    );
    let write = spec(
        WRITE,
        "Remember a fact for later.",
        SideEffect::Write,
        "text",
        json!({ "text": { "type": "string" }, "scope": scope }),
    );
    let built =
        [cfg!(feature = "search").then_some(search), cfg!(feature = "remember").then_some(write)];
    built
        .into_iter()
        .flatten()
        .filter(|own| of_the_project.iter().all(|tool| tool.name != own.name))
        .collect()
}

pub fn call(name: &str, arguments: &str) -> String {
    let arguments: Value = arguments.parse().unwrap_or_default();
    let result = match (name, arguments["query"].as_str(), arguments["text"].as_str()) {
        (SEARCH, Some(query), _) if cfg!(feature = "search") => Ok(search(query)),
        (WRITE, _, Some(text)) if cfg!(feature = "remember") => {
            remember(text, arguments["scope"].as_str())
        }
        _ => Err("the arguments do not fit the tool's schema".to_owned()),
    };
    result.unwrap_or_else(|why| format!("Error: {why}"))
}

fn search(query: &str) -> String {
    let found = read_memory::search(query, RESULTS).into_iter();
    found
        .map(|entry| json!({ "text": entry.text, "createdAt": entry.created_at }))
        .collect::<Value>()
        .to_string()
}

fn remember(text: &str, scope: Option<&str>) -> Result<String, String> {
    let write = |scope| write_memory::write(Tier::Semantic, scope, text);
    let written = match scope {
        Some("project") => write(Scope::Project),
        Some("task") => write(Scope::Task),
        Some("user") => write(Scope::User),
        // What one user says is for nobody else, unless the model says so.
        None => write(Scope::User).or_else(|error| match error {
            bulkhead_guest::WriteError::NoUser => write(Scope::Project),
            other => Err(other),
        }),
        Some(other) => return Err(format!("`{other}` is not a scope")),
    };
    written.map(|id| format!("Stored as {id}.")).map_err(|error| error.to_string())
}
