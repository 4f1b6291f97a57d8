//! `read-memory`, `write-memory`, and the same for each tier.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::bindings::imports::{self as wit, types};
use super::{Caller, GuestState, OwnWrites};
use crate::manifest::Limit;
use crate::memory::{Note, WriteRefusal};
use crate::store::{Entry, EntryOrigin, EntryState};
use crate::trace::{Effects, Halt};
use crate::vocabulary::{EventType, Scope, Tier};

type Written = wasmtime::Result<Result<String, types::WriteError>>;

pub enum Lookup {
    Search { query: String, limit: u32 },
    Get { id: String },
}

#[derive(Serialize, Deserialize)]
pub struct Write {
    id: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    quarantined: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused: Option<WriteRefusal>,
}

pub async fn read(
    Caller { run, call, .. }: Caller,
    tiers: &[Tier],
    lookup: Lookup,
) -> Result<Vec<Note>, Halt> {
    let (request, text) = match &lookup {
        Lookup::Search { query, limit } => (
            json!({ "operation": "search", "tiers": tiers, "query": query, "limit": limit }),
            query,
        ),
        Lookup::Get { id } => (json!({ "operation": "get", "tiers": tiers, "id": id }), id),
    };
    run.journal.limits.check(Limit::EventBytes, text.len())?;
    let live = async {
        let reader = run.reader(tiers).await?;
        let found = match &lookup {
            Lookup::Search { query, limit } => reader.search(query, *limit as usize).await?,
            Lookup::Get { id } => reader.get(id).await?,
        };
        let effects = Effects::reading(found.ids());
        Ok((found, effects))
    };
    let found = run.journal.exchange(call, EventType::MemoryRead, request, live).await?;
    Ok(found.entries)
}

pub async fn write(
    Caller { run, call, component, untrusted }: Caller,
    tier: Tier,
    scope: Scope,
    text: String,
) -> Result<Write, Halt> {
    let journal = &run.journal;
    journal.limits.check(Limit::EntryBytes, text.len())?;
    journal.limits.check(Limit::Writes, journal.tally().writes + 1)?;
    let request = json!({ "tier": tier, "scope": scope, "text": text });
    let live = async {
        let origin = EntryOrigin::Run {
            run_id: journal.run_id.clone(),
            component: component.to_string(),
            untrusted: untrusted || journal.tally().untrusted,
        };
        let text = journal.redactor.scrubber().text(&text).into_owned();
        let rule = if call == 0 { run.outside()?.own_writes } else { OwnWrites::Allowed };
        let entry =
            run.identity.new_entry(tier, scope, text, origin).and_then(|entry| match rule {
                OwnWrites::Allowed => Ok(entry),
                OwnWrites::Quarantined => Ok(Entry { state: EntryState::Quarantined, ..entry }),
                OwnWrites::Denied => {
                    Err(WriteRefusal::OutOfScope("the policy for memory_write is deny".to_owned()))
                }
            });
        Ok(match entry {
            Ok(entry) => (
                Write {
                    id: Some(entry.id.clone()),
                    quarantined: entry.state == EntryState::Quarantined,
                    refused: None,
                },
                Effects { written: Some(entry), ..Effects::default() },
            ),
            Err(refusal) => {
                (Write { id: None, quarantined: false, refused: Some(refusal) }, Effects::default())
            }
        })
    };
    let written = journal.exchange(call, EventType::MemoryWrite, request, live).await?;
    journal.commit().await?;
    Ok(written)
}

impl From<Write> for Result<String, types::WriteError> {
    fn from(written: Write) -> Self {
        match written.refused {
            None => Ok(written.id.unwrap_or_default()),
            Some(WriteRefusal::Blank) => Err(types::WriteError::Blank),
            Some(WriteRefusal::NoUser) => Err(types::WriteError::NoUser),
            Some(WriteRefusal::OutOfScope(why)) => Err(types::WriteError::OutOfScope(why)),
        }
    }
}

macro_rules! reads {
    ($interface:ident, $tiers:expr) => {
        impl wit::$interface::Host for GuestState {
            async fn search(
                &mut self,
                query: String,
                limit: u32,
            ) -> wasmtime::Result<Vec<types::Entry>> {
                let found = read(self.admit()?, $tiers, Lookup::Search { query, limit }).await?;
                Ok(found.into_iter().map(Into::into).collect())
            }

            async fn get(&mut self, id: String) -> wasmtime::Result<Option<types::Entry>> {
                Ok(read(self.admit()?, $tiers, Lookup::Get { id }).await?.pop().map(Into::into))
            }
        }
    };
}

reads!(read_memory, Tier::ALL);
reads!(read_working, &[Tier::Working]);
reads!(read_episodic, &[Tier::Episodic]);
reads!(read_semantic, &[Tier::Semantic]);

impl wit::write_memory::Host for GuestState {
    async fn write(&mut self, tier: types::Tier, scope: types::Scope, text: String) -> Written {
        Ok(write(self.admit()?, tier.into(), scope.into(), text).await?.into())
    }
}

impl wit::write_working::Host for GuestState {
    async fn write(&mut self, text: String) -> Written {
        Ok(write(self.admit()?, Tier::Working, Scope::Task, text).await?.into())
    }
}

impl wit::write_episodic::Host for GuestState {
    async fn write(&mut self, scope: types::Scope, text: String) -> Written {
        Ok(write(self.admit()?, Tier::Episodic, scope.into(), text).await?.into())
    }
}

impl wit::write_semantic::Host for GuestState {
    async fn write(&mut self, scope: types::Scope, text: String) -> Written {
        Ok(write(self.admit()?, Tier::Semantic, scope.into(), text).await?.into())
    }
}
