//! Memory as tools, for a caller that is no guest. A tool that the grants don't cover does not exist.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{Kind, Outcome, Runner, Source};
use crate::capability::{
    Caller, Capabilities, Grants, Lookup, RunContext, read_memory, write_memory,
};
use crate::json::{digest_of, to_value};
use crate::memory::WriteRefusal;
use crate::trace::Halt;
use crate::vocabulary::{Scope, SideEffect, Tier, ToolSpec};

const SEARCH: &str = "memory_search";
const GET: &str = "memory_get";
pub const WRITE: &str = "memory_write";
pub const MEMORY_TOOLS: [&str; 3] = [SEARCH, GET, WRITE];
const DEFAULT_RESULTS: u32 = 10;

struct MemoryRunner {
    readable: Vec<Tier>,
    /// The most lasting comes last, and is the default.
    writable: Vec<Tier>,
    /// Whether a write that names no scope is the user's even where `user` is not among the run's scopes,
    /// and so is refused. Otherwise it is then the project's.
    keeps_users_apart: bool,
}

pub fn source(grants: &Grants, table: &Capabilities, keeps_users_apart: bool) -> Source {
    let (readable, writable) = (grants.readable_tiers(table), grants.writable_tiers());
    let spec = |name: &str, description: &str, side_effect, required: &str, properties: Value| {
        let parameters = json!({ "type": "object", "properties": properties, "required": [required], "additionalProperties": false });
        let spec = ToolSpec {
            name: name.to_owned(),
            description: description.to_owned(),
            parameters,
            side_effect,
        };
        (spec, Arc::from("memory"))
    };
    let (text, mut specs) = (json!({ "type": "string" }), Vec::new());
    if !readable.is_empty() {
        let properties =
            json!({ "query": text, "limit": { "type": "integer", "minimum": 1, "maximum": 100 } });
        specs.push(spec(
            SEARCH,
            "Search memory, the best match first.",
            SideEffect::Read,
            "query",
            properties,
        ));
        specs.push(spec(
            GET,
            "Get one entry of memory by its id.",
            SideEffect::Read,
            "id",
            json!({ "id": text }),
        ));
    }
    if !writable.is_empty() {
        let properties = json!({
            "text": text,
            "tier": { "type": "string", "enum": writable, "description": "How long it is meant to last" },
            "scope": { "type": "string", "enum": Scope::ALL, "description": "Who it is for" },
        });
        specs.push(spec(WRITE, "Add an entry to memory.", SideEffect::Write, "text", properties));
    }
    Source {
        reach: digest_of(&grants.names()),
        untrusted: false,
        reaches_outside: false,
        ..Source::new(
            "memory".to_owned(),
            Kind::Memory,
            specs,
            Arc::new(MemoryRunner { readable, writable, keeps_users_apart }),
        )
    }
}

#[async_trait::async_trait]
impl Runner for MemoryRunner {
    async fn call(
        &self,
        name: &str,
        arguments: &Value,
        run: &Arc<RunContext>,
        call: u32,
    ) -> Result<Outcome, Halt> {
        let caller = Caller { run: run.clone(), call, component: WRITE.into(), untrusted: false };
        let text = |key: &str| arguments[key].as_str().unwrap_or_default().to_owned();
        let result = match name {
            SEARCH => {
                let limit = arguments["limit"].as_u64().and_then(|it| it.try_into().ok());
                let lookup = Lookup::Search {
                    query: text("query"),
                    limit: limit.unwrap_or(DEFAULT_RESULTS),
                };
                Ok(to_value(&read_memory(caller, &self.readable, lookup).await?))
            }
            GET => {
                let found =
                    read_memory(caller, &self.readable, Lookup::Get { id: text("id") }).await?;
                found.first().map(to_value).ok_or_else(|| "there is no such entry".to_owned())
            }
            _ => {
                let tier =
                    text("tier").parse().ok().or(self.writable.last().copied()).unwrap_or_default();
                let has_a_user = run.identity.user.is_some()
                    && (self.keeps_users_apart || run.identity.scopes.contains(&Scope::User));
                let scope = text("scope").parse().unwrap_or(match tier {
                    Tier::Working => Scope::Task,
                    _ if has_a_user => Scope::User,
                    _ => Scope::Project,
                });
                let written = write_memory(caller, tier, scope, text("text")).await?;
                match written.refused {
                    None => Ok(to_value(&written)),
                    Some(WriteRefusal::Blank) => Err("the text is blank".to_owned()),
                    Some(WriteRefusal::NoUser) => {
                        Err("the scope is `user`, and there is no user".to_owned())
                    }
                    Some(WriteRefusal::OutOfScope(why)) => Err(why),
                }
            }
        };
        Ok(result.map(|value| value.to_string()).into())
    }
}
