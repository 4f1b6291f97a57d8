//! The operator's view of a tenant's memory.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use super::file::EntryFile;
use super::{WrittenEntry, now, words};
use crate::error::{Error, Result};
use crate::files;
use crate::manifest::Limits;
use crate::secret::Scrubber;
use crate::store::{Entry, EntryOrigin, Imported, OnConflict, Selection, Store, Viewer};
use crate::vocabulary::{Scope, Tier};

/// All of one tenant's memory, whoever owns it.
pub struct Memory {
    pub(crate) store: Store,
    pub(crate) tenant: String,
    pub(crate) scrubber: Arc<Scrubber>,
    pub(crate) limits: Limits,
}

/// Narrows a list or a search. The default narrows nothing.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct MemoryFilter {
    pub scope: Option<Scope>,
    pub tier: Option<Tier>,
    /// With a task or a user, only what a run of theirs could see: their entries and those with no owner.
    pub task: Option<String>,
    pub user: Option<String>,
    pub limit: Option<usize>,
}

impl Memory {
    /// The newest entries, in the order they were made.
    pub async fn list(&self, filter: &MemoryFilter) -> Result<Vec<Entry>> {
        let mut entries = self
            .store
            .newest_entries(&self.selection(filter), filter.limit.unwrap_or(usize::MAX))
            .await?;
        entries.reverse();
        Ok(self.scrubbed(entries))
    }

    /// The best match first. The query is plain text, with no operators.
    pub async fn search(&self, query: &str, filter: &MemoryFilter) -> Result<Vec<Entry>> {
        let limit = filter.limit.unwrap_or(usize::MAX);
        Ok(self.scrubbed(
            self.store.matching_entries(&self.selection(filter), &words(query), limit).await?,
        ))
    }

    /// Imports JSON Lines, all or nothing. An id that a different entry has is an error.
    pub async fn import(&self, file: impl AsRef<Path>) -> Result<Imported> {
        self.load(file.as_ref(), EntryOrigin::Import, OnConflict::Refuse).await
    }

    /// As [`import`](Self::import), but an entry replaces the one that has its id.
    pub async fn import_replacing(&self, file: impl AsRef<Path>) -> Result<Imported> {
        self.load(file.as_ref(), EntryOrigin::Import, OnConflict::Replace).await
    }

    /// Deletes a task's working memory, and returns the number of entries that it had.
    pub async fn end_task(&self, task: &str) -> Result<usize> {
        self.store.end_task(&self.tenant, task).await
    }

    pub(crate) async fn load_seed(&self, file: &Path) -> Result<()> {
        let path = file.to_owned();
        let digest = files::unblock(move || {
            let hashed = File::open(&path)
                .and_then(|file| Ok(blake3::Hasher::new().update_reader(file)?.finalize()));
            Ok(hashed.map_err(|cause| Error::unreadable(&path, &cause))?.to_string())
        })
        .await?;
        if !self.store.has_seed(&self.tenant, &digest).await? {
            self.load(file, EntryOrigin::Seed, OnConflict::ReplaceSeeded(digest)).await?;
        }
        Ok(())
    }

    /// One entry, checked as an import would, and not stored.
    pub(crate) fn check(&self, written: WrittenEntry) -> Result<Entry, String> {
        written.into_entry(EntryOrigin::Import, now(), &self.scrubber, &self.limits)
    }

    async fn load(
        &self,
        file: &Path,
        origin: EntryOrigin,
        on_conflict: OnConflict,
    ) -> Result<Imported> {
        let entries = EntryFile::open(file, origin, self.scrubber.clone(), self.limits.clone())?;
        self.store.import(&self.tenant, file.to_owned(), entries, on_conflict).await
    }

    fn selection(&self, filter: &MemoryFilter) -> Selection {
        Selection {
            tenant: self.tenant.clone(),
            viewer: match (&filter.task, &filter.user) {
                (None, None) => Viewer::Operator,
                // No entry has a blank owner.
                (task, user) => {
                    Viewer::Run { task: task.clone().unwrap_or_default(), user: user.clone() }
                }
            },
            scopes: filter.scope.map_or(Scope::ALL.to_vec(), |scope| vec![scope]),
            tiers: filter.tier.map_or(Tier::ALL.to_vec(), |tier| vec![tier]),
        }
    }

    /// An entry may have been stored before its secret was known to be one.
    fn scrubbed(&self, mut entries: Vec<Entry>) -> Vec<Entry> {
        for entry in &mut entries {
            entry.text = self.scrubber.text(&entry.text).into_owned();
        }
        entries
    }
}
