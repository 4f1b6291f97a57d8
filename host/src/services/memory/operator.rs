//! The operator's view of a tenant's memory.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use super::file::EntryFile;
use super::{Reader, Retrieval, WrittenEntry, new_id, now};
use crate::base::error::{Error, Result, bad_input};
use crate::base::manifest::{Limit, Limits};
use crate::base::secret::Scrubber;
use crate::base::types::{Scope, Tier};
use crate::base::{files, json};
use crate::storage::journal::Observer;
use crate::storage::store::{
    EVERY_TENANT, Entry, EntryOrigin, EntryState, Expiry, Forget, Forgotten, Imported, OnConflict,
    Provenance, Selection, Store, Synced, Viewer,
};

/// All of one tenant's memory, whoever owns it.
pub struct Memory {
    pub(crate) store: Store,
    pub(crate) tenant: String,
    pub(crate) scrubber: Arc<Scrubber>,
    pub(crate) limits: Limits,
    pub(crate) retrieval: Arc<Retrieval>,
    pub(crate) of_delegates: Vec<Arc<Retrieval>>,
    pub(crate) observer: Observer,
}

/// Narrows a list, a search or an export.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct MemoryFilter {
    pub scope: Option<Scope>,
    pub tier: Option<Tier>,
    /// With a task or a user, only what a run of theirs could see: their entries and those with no owner.
    pub task: Option<String>,
    pub user: Option<String>,
    /// Also entries that have expired or are not live. An export always has those.
    pub all: bool,
    /// An export ignores it.
    pub limit: Option<usize>,
}

impl Memory {
    /// The newest entries and passages, in the order they were made.
    pub async fn list(&self, filter: &MemoryFilter) -> Result<Vec<Entry>> {
        self.retrieval.follow_folders(&self.store).await?;
        self.newest(self.retrieval.with_passages(&self.selection(filter)), filter.limit).await
    }

    /// The best match first. The query is plain text, with no operators.
    pub async fn search(&self, query: &str, filter: &MemoryFilter) -> Result<Vec<Entry>> {
        self.retrieval.follow_folders(&self.store).await?;
        let reader = Reader {
            store: &self.store,
            retrieval: &self.retrieval,
            until: None,
            selection: self.selection(filter),
        };
        let ranked = reader.rank(query, filter.limit.unwrap_or(usize::MAX)).await?;
        Ok(self.scrubbed(ranked.entries.into_iter().map(|it| it.0).collect()))
    }

    /// Has the store follow each `[[knowledge]]` folder, a delegate's too. Their passages are the same for every tenant.
    pub async fn sync(&self) -> Result<Vec<Synced>> {
        let all = || [&self.retrieval].into_iter().chain(&self.of_delegates);
        if !all().any(|it| it.has_folders()) {
            return Err(bad_input!(
                "the manifest has no [[knowledge]]. Add it, with the `path` of a folder"
            ));
        }
        let mut synced = Vec::new();
        for retrieval in all().collect::<Vec<_>>() {
            synced.extend(retrieval.sync(&self.store, None).await?);
        }
        Ok(synced)
    }

    /// The tenant's own entries, of every state.
    pub(crate) async fn own_entries(&self) -> Result<Vec<Entry>> {
        self.newest(
            vec![self.selection(&MemoryFilter { all: true, ..MemoryFilter::default() })],
            None,
        )
        .await
    }

    /// Imports JSON Lines or a JSON array, all or nothing. An id that a different entry has is an error.
    pub async fn import(&self, file: impl AsRef<Path>) -> Result<Imported> {
        self.import_as(file.as_ref(), OnConflict::Refuse).await
    }

    /// As [`import`](Self::import), but an entry replaces the one that has its id.
    pub async fn import_replacing(&self, file: impl AsRef<Path>) -> Result<Imported> {
        self.import_as(file.as_ref(), OnConflict::Replace).await
    }

    /// Writes entries of every state, one on a line, as an import reads them. With `as_array`, the
    /// lines make one JSON array.
    pub async fn export<W: Write + Send + 'static>(
        &self,
        filter: &MemoryFilter,
        as_array: bool,
        out: W,
    ) -> Result<W> {
        fn failed(cause: std::io::Error) -> Error {
            Error::host("write the export", cause)
        }

        let selection = self.selection(&MemoryFilter { all: true, ..filter.clone() });
        let state = (out, self.scrubber.clone(), if as_array { ("[", ",") } else { ("", "") });
        let written = self.store.each_entry(
            &selection,
            state,
            |(out, scrubber, (before, between)), entry| {
                let mut entry = json::to_value(&entry);
                scrubber.json(&mut entry);
                writeln!(out, "{}{entry}", std::mem::replace(before, between)).map_err(failed)
            },
        );
        let (mut out, _, (before, _)) = written.await?;
        let end = match before {
            "[" => "[]\n",
            "," => "]\n",
            _ => "",
        };
        out.write_all(end.as_bytes()).and_then(|()| out.flush()).map(|()| out).map_err(failed)
    }

    /// Embeds every live entry that has no vector yet, and returns how many that was.
    pub async fn embed(&self) -> Result<usize> {
        let (live, mut embedded) = (self.selection(&MemoryFilter::default()), None);
        if let Some(embedder) = &self.retrieval.embedder {
            let all = self.retrieval.with_passages(&live);
            embedded = Some(embedder.embed_all(&self.store, &all, true).await?);
        }
        for delegate in &self.of_delegates {
            if let (Some(embedder), Some(passages)) = (&delegate.embedder, delegate.passages(&live))
            {
                *embedded.get_or_insert(0) +=
                    embedder.embed_all(&self.store, &[passages], true).await?;
            }
        }
        embedded.ok_or_else(|| {
            bad_input!(
                "the manifest has no [memory.embeddings]. Add it, with `base_url` and `name`"
            )
        })
    }

    fn of_the_tree(&self) -> impl Iterator<Item = &Arc<Retrieval>> {
        [&self.retrieval].into_iter().chain(&self.of_delegates)
    }

    fn open(&self, file: &Path, origin: EntryOrigin) -> Result<EntryFile> {
        EntryFile::open(
            file,
            origin,
            self.scrubber.clone(),
            self.limits.clone(),
            self.observer.clone(),
        )
    }

    /// The entries that wait for review.
    pub async fn quarantined(&self) -> Result<Vec<Entry>> {
        self.newest(
            vec![Selection {
                states: vec![EntryState::Quarantined],
                ..self.selection(&MemoryFilter::default())
            }],
            None,
        )
        .await
    }

    /// Lets runs see the accepted entries, and withdraws the rejected ones. All or nothing.
    pub async fn review(&self, accepted: &[String], rejected: &[String]) -> Result<Vec<Entry>> {
        self.review_by(None, accepted, rejected).await
    }

    /// As [`review`](Self::review), and records who decided.
    pub async fn review_by(
        &self,
        name: Option<&str>,
        accepted: &[String],
        rejected: &[String],
    ) -> Result<Vec<Entry>> {
        let name = name.map(|it| self.scrubber.text(it).into_owned());
        let to =
            |ids: &[String], state| ids.iter().map(|id| (id.clone(), state)).collect::<Vec<_>>();
        let verdicts =
            [to(accepted, EntryState::Live), to(rejected, EntryState::Withdrawn)].concat();
        Ok(self.scrubbed(self.store.review(&self.tenant, verdicts, name).await?))
    }

    /// Supersedes an entry with one of the same visibility, and returns that. The old one is kept.
    pub async fn correct(&self, id: &str, text: &str) -> Result<Entry> {
        self.limits
            .check(Limit::EntryBytes, text.len())
            .map_err(|breach| bad_input!("the text {breach}"))?;
        if text.trim().is_empty() {
            return Err(bad_input!(
                "the text is blank. To remove the entry, use `bulkhead memory forget`"
            ));
        }
        self.home_of(id, true).await?;
        let text = self.scrubber.text(text).into_owned();
        let correction = |old: &Entry| {
            let origin = EntryOrigin::Correction { of: old.id.clone() };
            Ok(Entry {
                id: new_id(),
                text,
                created_at: now(),
                expires_at: old.expires_at.filter(|at| *at > now()),
                origin,
                state: EntryState::Live,
                reviewed_by: None,
                ..old.clone()
            })
        };
        self.store.correct(&self.tenant, id, correction).await
    }

    /// Where an entry came from, and which runs read it.
    pub async fn why(&self, id: &str) -> Result<Provenance> {
        let mut why = self.store.provenance(self.home_of(id, false).await?, id).await?;
        why.entry.text = self.scrubber.text(&why.entry.text).into_owned();
        why.history = self.scrubbed(why.history);
        Ok(why)
    }

    /// Deletes entries for good, and erases the payloads of the runs that read or wrote them.
    pub async fn forget(&self, what: Forget) -> Result<Forgotten> {
        self.forget_as(what, false).await
    }

    /// What [`forget`](Self::forget) would do.
    pub async fn forget_dry_run(&self, what: Forget) -> Result<Forgotten> {
        self.forget_as(what, true).await
    }

    async fn forget_as(&self, what: Forget, dry_run: bool) -> Result<Forgotten> {
        let tenant = match &what {
            Forget::Entry(id) => self.home_of(id, true).await?,
            Forget::User(_) => &self.tenant,
        };
        self.store.forget(tenant, what, dry_run).await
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

    async fn import_as(&self, file: &Path, on_conflict: OnConflict) -> Result<Imported> {
        if file.is_dir() {
            return Err(bad_input!(
                "{0} is a folder. To answer from its documents, add [[knowledge]] with path = \"{0}\" to the manifest, and run `bulkhead memory sync`",
                file.display()
            ));
        }
        let imported = self.load(file, EntryOrigin::Import, on_conflict).await?;
        if let Some(embedder) = &self.retrieval.embedder
            && let Err(cause) = embedder
                .embed_all(&self.store, &[self.selection(&MemoryFilter::default())], false)
                .await
        {
            embedder.server.warn(&format!("the entries are imported, but not all are embedded: {cause}. Run `bulkhead memory embed` later"));
        }
        Ok(imported)
    }

    async fn load(
        &self,
        file: &Path,
        origin: EntryOrigin,
        on_conflict: OnConflict,
    ) -> Result<Imported> {
        let entries = self.open(file, origin)?;
        self.store.import(&self.tenant, file.to_owned(), entries, on_conflict).await
    }

    async fn newest(&self, selections: Vec<Selection>, limit: Option<usize>) -> Result<Vec<Entry>> {
        let (mut entries, limit) = (Vec::new(), limit.unwrap_or(usize::MAX));
        for selection in selections {
            entries.extend(
                self.store.newest(vec![selection], limit).await?.remove(0).0.into_iter().rev(),
            );
        }
        entries.sort_by_key(|it| it.created_at);
        Ok(self.scrubbed(entries.split_off(entries.len().saturating_sub(limit))))
    }

    /// The tenant that has the entry with this id, which for a passage is no user's. With `changes`, a live passage is refused.
    async fn home_of(&self, id: &str, changes: bool) -> Result<&str> {
        match self.store.passage(&self.tenant, id).await? {
            Some(Entry {
                origin: EntryOrigin::Knowledge { file, folder, .. },
                state: EntryState::Live,
                ..
            }) if changes && self.of_the_tree().any(|it| it.names(&folder)) => Err(bad_input!(
                "`{id}` is a passage of {file}, in `{folder}`. Edit or delete that file, and run `bulkhead memory sync`"
            )),
            Some(_) => Ok(EVERY_TENANT),
            None => Ok(&self.tenant),
        }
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
            states: if filter.all { EntryState::ALL.to_vec() } else { vec![EntryState::Live] },
            expiry: if filter.all { Expiry::Either } else { Expiry::Unexpired },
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
