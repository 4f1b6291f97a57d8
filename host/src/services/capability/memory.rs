//! `read-memory`, `write-memory`, and the same for each tier.

use super::bindings::imports::{self as wit, types};
use super::{Caller, GuestState, OwnWrites};
use crate::base::manifest::Limit;
use crate::base::types::{Scope, Tier};
use crate::storage::journal::{Effects, Halt};
use crate::storage::record::{Facts, Lookup, MemoryRead, MemoryWrite, Note, WriteRefusal};
use crate::storage::store::{Entry, EntryOrigin, EntryState};

type Written = wasmtime::Result<Result<String, types::WriteError>>;

pub async fn read(caller: Caller, lookup: Lookup) -> Result<Vec<Note>, Halt> {
    let (run, call) = (&caller.run, caller.call);
    let (Lookup::Search { tiers, query: text, .. } | Lookup::Get { tiers, id: text }) = &lookup;
    run.journal.budget.check(Limit::EventBytes, text.len())?;
    let live = async {
        let mut tiers = tiers.clone();
        tiers.retain(|tier| caller.ceiling().is_none_or(|it| it.reads.contains(tier)));
        let reader = run.reader(&tiers).await?;
        let found = match &lookup {
            Lookup::Search { query, limit, .. } => reader.search(query, *limit as usize).await?,
            Lookup::Get { id, .. } => reader.get(id).await?,
        };
        let effects = Effects::reading(&found);
        Ok((MemoryRead { lookup: lookup.clone(), found }, effects))
    };
    Ok(run.journal.exchange(call, lookup.facts(), live).await?.found.entries)
}

pub async fn write(
    caller: Caller,
    tier: Tier,
    scope: Scope,
    text: String,
) -> Result<MemoryWrite, Halt> {
    let is_beyond_its_parent = caller.ceiling().is_some_and(|it| !it.writes.contains(&tier));
    let Caller { run, call, component, untrusted } = caller;
    let journal = &run.journal;
    journal.budget.check(Limit::EntryBytes, text.len())?;
    journal.budget.check(Limit::Writes, journal.budget.used().writes + 1)?;
    let live = async {
        let untrusted = untrusted || journal.taint.is_set();
        let origin = EntryOrigin::Run {
            run_id: journal.run_id.clone(),
            component: component.to_string(),
            untrusted,
            // An untrusted one is quarantined, and then a person vouches for it.
            unvetted: !untrusted && journal.taint.is_unvetted(),
        };
        let text = journal.redactor.scrubber().text(&text).into_owned();
        let rule = if call == 0 { run.outside()?.own_writes } else { OwnWrites::Allowed };
        let entry =
            run.identity.new_entry(tier, scope, text.clone(), origin).and_then(
                |entry| match rule {
                    _ if is_beyond_its_parent => Err(WriteRefusal::OutOfScope(format!(
                        "the agent that delegated this run may not write {tier} memory"
                    ))),
                    OwnWrites::Allowed => Ok(entry),
                    OwnWrites::Quarantined => Ok(Entry { state: EntryState::Quarantined, ..entry }),
                    OwnWrites::Denied => Err(WriteRefusal::OutOfScope(
                        "the policy for memory_write is deny".to_owned(),
                    )),
                },
            );
        let (id, refused) =
            (entry.as_ref().ok().map(|it| it.id.clone()), entry.as_ref().err().cloned());
        let quarantined = entry.as_ref().is_ok_and(|it| it.state == EntryState::Quarantined);
        let effects = Effects { written: entry.ok(), ..Effects::default() };
        Ok((MemoryWrite { tier, scope, text, id, quarantined, refused }, effects))
    };
    let written = journal.exchange(call, Facts::Write { tier, scope, text: &text }, live).await?;
    journal.commit().await?;
    Ok(written)
}

impl From<MemoryWrite> for Result<String, types::WriteError> {
    fn from(written: MemoryWrite) -> Self {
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
                let found =
                    read(self.admit()?, Lookup::Search { tiers: $tiers.into(), query, limit })
                        .await?;
                Ok(found.into_iter().map(Into::into).collect())
            }

            async fn get(&mut self, id: String) -> wasmtime::Result<Option<types::Entry>> {
                let mut found =
                    read(self.admit()?, Lookup::Get { tiers: $tiers.into(), id }).await?;
                Ok(found.pop().map(Into::into))
            }
        }
    };
}

reads!(read_memory, Tier::ALL);
reads!(read_working, [Tier::Working]);
reads!(read_episodic, [Tier::Episodic]);
reads!(read_semantic, [Tier::Semantic]);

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
