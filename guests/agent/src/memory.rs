//! The tools that the agent carries out itself, through its own imports. A build that lacks a
//! feature has neither the tool nor the import.

#[path = "../../../host/src/services/tool/memory/calls.rs"]
#[allow(dead_code, reason = "the agent does not offer `memory_get`")]
mod calls;

use bulkhead_guest::{
    Scope, SideEffect, Tier, ToolSpec, Value, WriteError, json, read_memory, write_memory,
};

use calls::{MemoryCall, SEARCH, WRITE};

const TIERS: &[&str] = &["semantic"];

/// A tool of the project's keeps its name.
pub fn tools(of_the_project: &[ToolSpec]) -> Vec<ToolSpec> {
    let built = [
        cfg!(feature = "search").then_some((SEARCH, SideEffect::Read)),
        cfg!(feature = "remember").then_some((WRITE, SideEffect::Write)),
    ];
    let spec = |(name, side_effect): (&str, _)| {
        let (description, schema) = calls::describe(name, TIERS);
        ToolSpec {
            name: name.into(),
            description: description.into(),
            parameters: schema.to_string(),
            side_effect,
        }
    };
    let own = built.into_iter().flatten().map(spec);
    own.filter(|own| of_the_project.iter().all(|tool| tool.name != own.name)).collect()
}

pub fn call(name: &str, arguments: &str) -> String {
    let arguments: Value = arguments.parse().unwrap_or_default();
    let result = MemoryCall::read(name, &arguments, TIERS).and_then(|call| match call {
        MemoryCall::Search { query, limit } if cfg!(feature = "search") => Ok(search(query, limit)),
        MemoryCall::Write { text, scopes, .. } if cfg!(feature = "remember") => {
            remember(text, &scopes)
        }
        _ => Err(format!("there is no tool named `{name}`")),
    });
    result.unwrap_or_else(|why| format!("Error: {why}"))
}

fn search(query: &str, limit: u32) -> String {
    let found = read_memory::search(query, limit).into_iter();
    found
        .map(|entry| json!({ "id": entry.id, "text": entry.text, "createdAt": entry.created_at }))
        .collect::<Value>()
        .to_string()
}

fn remember(text: &str, scopes: &[&str]) -> Result<String, String> {
    let scope = match scopes[0] {
        "project" => Scope::Project,
        "task" => Scope::Task,
        "user" => Scope::User,
        other => return Err(format!("`{other}` is not a scope")),
    };
    match write_memory::write(Tier::Semantic, scope, text) {
        Ok(id) => Ok(format!("Stored as {id}.")),
        Err(WriteError::NoUser) if scopes.len() > 1 => remember(text, &scopes[1..]),
        Err(error) => Err(error.to_string()),
    }
}
