//! Changing what runs see of an entry, and keeping its history.

use std::collections::BTreeMap;

use serde::Serialize;

use super::entries::ENTRY_IS_SEEN;
use super::entry::Kept;
use super::{Entry, EntryOrigin, EntryState, Store, entries};
use crate::base::error::{Result, bad_input};
use crate::storage::sql::{Db, Done, Weight, values};

/// Where an entry came from, and where it went.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Provenance {
    pub entry: Entry,
    /// The entries that it corrects, the latest first.
    pub history: Vec<Entry>,
    /// The ids of the stored runs that read it.
    pub read_by: Vec<String>,
}

/// What a rollback undid.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Rollback {
    pub run_id: String,
    pub withdrawn: Vec<Entry>,
    /// The ids of the other stored runs that had read any of them.
    pub read_by: Vec<String>,
}

impl Store {
    /// Moves quarantined entries to these states, all or none.
    pub async fn review(
        &self,
        tenant: &str,
        verdicts: Vec<(String, EntryState)>,
        by: Option<String>,
    ) -> Result<Vec<Entry>> {
        self.change_memory(tenant, move |tx, tenant| {
            let decide = |(id, state): &(String, EntryState)| {
                let old = existing(tx, tenant, id)?;
                if old.entry.state != EntryState::Quarantined {
                    return Err(bad_input!(
                        "`{id}` is {}, so there is nothing to review",
                        old.entry.state
                    )
                    .into());
                }
                let entry = Entry { state: *state, reviewed_by: by.clone(), ..old.entry.clone() };
                entries::replace(tx, &old, &entry).map(|()| entry)
            };
            verdicts.iter().map(decide).collect()
        })
        .await
    }

    /// `correction` makes the new entry from the old one.
    pub async fn correct(
        &self,
        tenant: &str,
        id: &str,
        correction: impl FnOnce(&Entry) -> Result<Entry> + Send + 'static,
    ) -> Result<Entry> {
        let id = id.to_owned();
        self.change_memory(tenant, move |tx, tenant| {
            let old = existing(tx, tenant, &id)?;
            if let Some(newer) = &old.entry.superseded_by {
                return Err(bad_input!(
                    "`{id}` has been superseded by `{newer}`. Correct that one"
                )
                .into());
            }
            let new = correction(&old.entry)?;
            entries::insert(tx, tenant, &new)?;
            // It is about the same user, and must go when they are forgotten.
            let sign = "UPDATE entries SET author = (SELECT author FROM entries WHERE key = ?3) WHERE tenant = ?1 AND id = ?2";
            tx.run(sign, values![tenant, new.id, old.key])?;
            entries::replace(
                tx,
                &old,
                &Entry {
                    state: EntryState::Superseded,
                    superseded_by: Some(new.id.clone()),
                    ..old.entry.clone()
                },
            )?;
            Ok(new)
        })
        .await
    }

    pub async fn provenance(&self, tenant: &str, id: &str) -> Result<Provenance> {
        let (tenant, id) = (tenant.to_owned(), id.to_owned());
        self.read(move |db| {
            let mut history = versions(db, &tenant, &id)?;
            let read_by = readers(db, &history[..1])?;
            let entry = history.remove(0).entry;
            Ok(Provenance {
                entry,
                history: history.into_iter().map(|it| it.entry).collect(),
                read_by,
            })
        })
        .await
    }

    /// Withdraws what the run and those below it wrote. A person's correction of it stands.
    pub async fn rollback(&self, run_id: &str) -> Result<Rollback> {
        let (mut writers, run_id) = (self.below(run_id).await?, run_id.to_owned());
        writers.insert(0, run_id.clone());
        self.write(Weight::Alone, move |tx| {
            let mut written = Vec::new();
            for id in &writers {
                written.extend(entries::find(tx, "origin ->> 'runId' = ?1", values![*id])?);
            }
            let in_effect = written
                .iter()
                .filter(|it| matches!(it.entry.state, EntryState::Live | EntryState::Quarantined));
            let withdrawn = in_effect
                .map(|it| set_state(tx, it, EntryState::Withdrawn))
                .collect::<Result<_, _>>()?;
            let read_by =
                readers(tx, &written)?.into_iter().filter(|id| !writers.contains(id)).collect();
            Ok(Rollback { run_id, withdrawn, read_by })
        })
        .await
    }
}

/// The entry, and then each earlier one that it corrects.
pub(super) fn versions(db: &dyn Db, tenant: &str, id: &str) -> Done<Vec<Kept>> {
    let mut versions = vec![existing(db, tenant, id)?];
    while let Some(EntryOrigin::Correction { of }) = versions.last().map(|it| &it.entry.origin)
        // An imported file can say anything, even that two entries correct each other.
        && versions.iter().all(|it| it.entry.id != *of)
        && let Some(earlier) = entries::by_id(db, tenant, of)?
    {
        versions.push(earlier);
    }
    Ok(versions)
}

/// The entries, and each correction of one of them, in the order they were stored.
pub(super) fn with_corrections(db: &dyn Db, mut rest: Vec<Kept>) -> Done<Vec<Kept>> {
    let mut all = BTreeMap::new();
    while let Some(kept) = rest.pop() {
        if let Some(id) = kept.entry.superseded_by.as_ref().filter(|_| !all.contains_key(&kept.key))
        {
            rest.extend(entries::by_id(db, &kept.tenant, id)?);
        }
        all.insert(kept.key, kept);
    }
    Ok(all.into_values().collect())
}

fn existing(db: &dyn Db, tenant: &str, id: &str) -> Done<Kept> {
    let missing = || {
        bad_input!(
            "the tenant `{tenant}` has no entry `{id}`. `bulkhead memory list --all` lists them"
        )
    };
    let seen = format!("tenant = ?1 AND id = ?2 AND {ENTRY_IS_SEEN}");
    Ok(entries::find(db, &seen, values![tenant, id])?.pop().ok_or_else(missing)?)
}

fn set_state(db: &dyn Db, old: &Kept, state: EntryState) -> Done<Entry> {
    let entry = Entry { state, ..old.entry.clone() };
    entries::replace(db, old, &entry).map(|()| entry)
}

/// The oldest first.
pub(super) fn readers(db: &dyn Db, entries: &[Kept]) -> Done<Vec<String>> {
    let keys: Vec<_> = entries.iter().map(|it| it.key).collect();
    let sql = "SELECT id FROM runs WHERE key IN (SELECT run FROM entry_reads WHERE entry IN (SELECT value FROM json_each(?1))) ORDER BY key";
    db.column(sql, values![keys])
}
