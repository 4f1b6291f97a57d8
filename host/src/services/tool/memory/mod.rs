//! Memory as tools, for a caller that has no imports for it. A tool that the grants don't cover does not exist.

mod calls;

use std::sync::Arc;

use serde_json::{Value, json};

pub use calls::WRITE;

use super::source::Source;
use super::{Kind, Outcome, Runner};
use crate::base::json::{digest_of, to_value};
use crate::base::types::{Scope, SideEffect, Tier, ToolSpec};
use crate::services::capability::{
    Caller, Capabilities, Grants, RunContext, read_memory, write_memory,
};
use crate::storage::journal::Halt;
use crate::storage::record::{Lookup, MemoryWrite, WriteRefusal};
use calls::{GET, MemoryCall, SEARCH};

pub const MEMORY_TOOLS: [&str; 3] = [SEARCH, GET, WRITE];

struct MemoryRunner {
    readable: Vec<Tier>,
    writable: Vec<&'static str>,
}

pub fn source(grants: &Grants, table: &Capabilities) -> Source {
    let readable = grants.readable_tiers(table);
    let writable: Vec<_> = grants.writable_tiers().into_iter().map(Tier::as_str).collect();
    let is_granted =
        |name: &&str| if *name == WRITE { !writable.is_empty() } else { !readable.is_empty() };
    let spec = |name: &str| {
        let (description, parameters) = calls::describe(name, &writable);
        let side_effect = if name == WRITE { SideEffect::Write } else { SideEffect::Read };
        let (name, description) = (name.to_owned(), description.to_owned());
        (ToolSpec { name, description, parameters, side_effect }, Arc::from("memory"))
    };
    let specs = MEMORY_TOOLS.into_iter().filter(is_granted).map(spec).collect();
    let runner = Arc::new(MemoryRunner { readable, writable });
    Source {
        reach: digest_of(&grants.names()),
        untrusted: false,
        reaches_outside: false,
        ..Source::new("memory".to_owned(), Kind::Memory, specs, runner)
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
        let caller = Caller {
            run: run.clone(),
            call,
            component: Caller::HOSTS_OWN.into(),
            untrusted: false,
        };
        let tiers = self.readable.clone();
        let result = match MemoryCall::read(name, arguments, &self.writable) {
            Err(why) => Err(why),
            Ok(MemoryCall::Search { query, limit }) => Ok(to_value(
                &read_memory(caller, Lookup::Search { tiers, query: query.into(), limit }).await?,
            )),
            Ok(MemoryCall::Get { id }) => {
                let found = read_memory(caller, Lookup::Get { tiers, id: id.into() }).await?;
                found.first().map(to_value).ok_or_else(|| "there is no such entry".to_owned())
            }
            Ok(MemoryCall::Write { text, tier, scopes }) => {
                let passed_over = usize::from(scopes.len() > 1 && run.identity.user.is_none());
                let (tier, scope): (Tier, Scope) = (tier.parse()?, scopes[passed_over].parse()?);
                let MemoryWrite { id, quarantined, refused, .. } =
                    write_memory(caller, tier, scope, text.into()).await?;
                match refused {
                    None if quarantined => Ok(json!({ "id": id, "quarantined": true })),
                    None => Ok(json!({ "id": id })),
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
