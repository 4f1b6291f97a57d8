//! Storing a file of entries, all or nothing.
//!
//! A small file is one transaction. A large one would hold up every run, so it is staged in many, out of
//! sight, and then committed in one.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::entry::Kept;
use super::jobs::TURN;
use super::words;
use super::{Entry, EntryOrigin, EntryState, Store, departures, entries};
use crate::base::error::{Error, Result, bad_input};
use crate::base::types::Scope;
use crate::base::{files, json};
use crate::storage::sql::{Db, Done, Weight, values};
use crate::storage::sqlite::FirstLines;

/// How much of a file is read and indexed at a time. A file of no more is small.
const CHUNK_BYTES: usize = 256 << 10;
/// What an entry costs besides its text.
const BYTES_PER_ENTRY: usize = 128;
/// With this many new entries, the index is left in many pieces, and a search would read each.
const ADDED_BEFORE_MERGING: usize = 100_000;
/// How often an import looks whether the one before it in its tenant has ended.
const POLL: Duration = Duration::from_millis(100);

/// An entry from a line of a file.
pub struct Incoming {
    pub line: usize,
    pub entry: Entry,
    /// Whether the file gave `createdAt`. If not, the time says nothing of whether the entry changed.
    pub dated: bool,
    pub has_state: bool,
}

/// What to do with an entry whose id is taken by a different one.
pub enum OnConflict {
    Refuse,
    Replace,
    /// The file is a seed with this digest, and may replace only what a seed brought.
    ReplaceSeeded(String),
}

/// What an import did.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Imported {
    pub added: usize,
    pub replaced: usize,
    pub unchanged: usize,
    /// How many `task` or `user` entries have no owner, so that the whole tenant can see them.
    pub ownerless: usize,
    /// The id of the first of those.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_ownerless: Option<String>,
}

/// An import under way.
struct Import {
    tenant: String,
    file: PathBuf,
    on_conflict: OnConflict,
    /// Its row in `imports`, if it is large.
    key: Option<i64>,
    lines: FirstLines,
    report: Imported,
    /// The first and the last key of each stretch of new entries that is indexed at once.
    added: Vec<(i64, i64)>,
    bytes_in_stretch: usize,
}

/// A large import's row. However its future ends, that then counts as abandoned.
struct Open {
    store: Store,
    key: i64,
    #[expect(dead_code, reason = "it is counted")]
    holding: Arc<()>,
}

impl Drop for Open {
    fn drop(&mut self) {
        let key = self.key;
        self.store.owe(None, move |tx| {
            tx.run("UPDATE imports SET holder = '' WHERE key = ?1", values![key])
        });
    }
}

type Chunk = VecDeque<Incoming>;
type Source = std::iter::Peekable<Box<dyn Iterator<Item = Result<Incoming>> + Send>>;

impl Store {
    pub async fn has_seed(&self, tenant: &str, digest: &str) -> Result<bool> {
        let key = [tenant.to_owned(), digest.to_owned()];
        self.read_quickly(move |db| {
            db.has("seeds WHERE tenant = ?1 AND digest = ?2", values![key[0], key[1]])
        })
        .await
    }

    /// Reads `incoming` a chunk at a time, so a file of any size takes little memory.
    pub async fn import(
        &self,
        tenant: &str,
        file: PathBuf,
        incoming: impl Iterator<Item = Result<Incoming>> + Send + 'static,
        on_conflict: OnConflict,
    ) -> Result<Imported> {
        let import = Import {
            tenant: tenant.to_owned(),
            file,
            on_conflict,
            key: None,
            lines: FirstLines::new().map_err(|failure| self.error(failure))?,
            report: Imported::default(),
            added: Vec::new(),
            bytes_in_stretch: CHUNK_BYTES,
        };
        // Nobody waits for a store in memory.
        let chunk_bytes = if self.is_in_memory() { usize::MAX } else { CHUNK_BYTES };
        let source: Box<dyn Iterator<Item = _> + Send> = Box::new(incoming.fuse());
        let (chunk, rest) = read_chunk(source.peekable(), chunk_bytes).await?;
        let Some(rest) = rest else {
            return self
                .when_no_import_is_open(import, move |tx, mut import| {
                    chunk.into_iter().try_for_each(|incoming| import.add(tx, incoming))?;
                    import.added.iter().try_for_each(|stretch| import.index(tx, *stretch))?;
                    import.commit(tx)
                })
                .await;
        };
        let import = self
            .when_no_import_is_open(import, move |tx, import| {
                let sql = "INSERT INTO imports (tenant, holder) VALUES (?1, ?2)";
                Ok(Import {
                    key: Some(tx.add(sql, values![import.tenant, *tx.holder()?])?),
                    ..import
                })
            })
            .await?;
        let open = Open {
            store: self.clone(),
            key: import.key.unwrap_or_default(),
            holding: self.0.holdings.clone(),
        };
        let imported = self.stage(import, chunk, rest).await;
        // What is left if this fails is out of sight, or is carried out by whoever settles it.
        let ended = self.end_import(open.key, tenant).await;
        let report = imported?;
        ended.map_err(|cause| Error::Host(format!("the file is imported, but not all of its replacements are made yet: {cause}. Run `bulkhead prune` to make them")))?;
        if report.added >= ADDED_BEFORE_MERGING {
            self.merge_index().await;
        }
        Ok(report)
    }

    /// Another import's entries would clash with this one's, and may yet be taken back.
    async fn when_no_import_is_open<T: Send + 'static, W>(
        &self,
        import: Import,
        work: W,
    ) -> Result<T>
    where
        W: FnOnce(&dyn Db, Import) -> Done<T> + Send + 'static,
    {
        let mut waiting = (import, work);
        loop {
            self.settle_imports(Some(&waiting.0.tenant)).await?;
            let tried = self.transact(move |tx| {
                entries::lock(tx, &waiting.0.tenant)?;
                let is_open = tx.has("imports WHERE tenant = ?1", values![waiting.0.tenant])?;
                Ok(if is_open { Err(waiting) } else { Ok(waiting.1(tx, waiting.0)?) })
            });
            match tried.await? {
                Ok(done) => return Ok(done),
                Err(again) => waiting = again,
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn stage(&self, mut import: Import, mut chunk: Chunk, rest: Source) -> Result<Imported> {
        let mut rest = Some(rest);
        while !chunk.is_empty() {
            let turn = move |tx: &dyn Db| {
                import.hold(tx)?;
                let started = Instant::now();
                while started.elapsed() < TURN
                    && let Some(incoming) = chunk.pop_front()
                {
                    import.add(tx, incoming)?;
                }
                Ok((import, chunk))
            };
            (import, chunk) = self.take_a_turn(Weight::Large, turn).await?;
            if let Some(source) = rest.take_if(|_| chunk.is_empty()) {
                (chunk, rest) = read_chunk(source, CHUNK_BYTES).await?;
            }
        }
        // Only now, since entries that are in the index take far longer to take back.
        for stretch in std::mem::take(&mut import.added) {
            import = self
                .take_a_turn(Weight::Large, move |tx| {
                    import.hold(tx).and_then(|()| import.index(tx, stretch)).map(|()| import)
                })
                .await?;
        }
        self.transact(|tx| import.hold(tx).and_then(|()| import.commit(tx))).await
    }
}

/// Also gives the source back, if it has more.
async fn read_chunk(mut source: Source, most_bytes: usize) -> Result<(Chunk, Option<Source>)> {
    files::unblock(move || {
        let (mut chunk, mut bytes) = (Chunk::new(), 0);
        while bytes < most_bytes
            && let Some(incoming) = source.next().transpose()?
        {
            bytes += incoming.entry.text.len() + BYTES_PER_ENTRY;
            chunk.push_back(incoming);
        }
        Ok((chunk, source.peek().is_some().then_some(source)))
    })
    .await
}

impl Import {
    fn hold(&self, tx: &dyn Db) -> Done {
        entries::lock(tx, &self.tenant)?;
        tx.must("EXISTS (SELECT 1 FROM imports WHERE key = ?1 AND holder != '')", values![self.key], || {
            Error::Host("the import stood still for so long that another process took it back. Nothing was imported".to_owned()).into()
        })
    }

    fn add(&mut self, tx: &dyn Db, incoming: Incoming) -> Done {
        let Incoming { line, mut entry, dated, has_state } = incoming;
        let first_line = self.lines.note(&entry.id, line)?;
        let is_seed = matches!(self.on_conflict, OnConflict::ReplaceSeeded(_));
        if is_seed && departures::was_forgotten(tx, &self.tenant, &entry.id)? {
            return Ok(());
        }
        let stored = self.as_it_will_be(tx, &entry.id)?;
        if let Some(old) = stored.as_ref().filter(|_| !has_state) {
            entry.keep_state_of(&old.entry);
        }
        let clash = |with: &str| {
            let (file, id) = (self.file.display(), &entry.id);
            bad_input!(
                "{file}, line {line}: the id `{id}` is taken by {with}. Nothing was imported"
            )
        };
        let may_be_a_passages = stored.is_none() && entry.id.starts_with(Entry::PASSAGE_PREFIX);
        if may_be_a_passages && entries::by_id(tx, entries::EVERY_TENANT, &entry.id)?.is_some() {
            return Err(
                clash("a passage of a document. Change the id, or edit that document").into()
            );
        }
        match (stored, &self.on_conflict) {
            (None, _) => self.add_new(tx, &entry)?,
            (Some(stored), _) if is_same(&stored.entry, &entry, dated) => {
                self.report.unchanged += 1;
            }
            _ if let Some(first_line) = first_line => {
                return Err(clash(&format!(
                    "a different entry on line {first_line}. Give each its own id"
                ))
                .into());
            }
            (Some(_), OnConflict::Refuse) => {
                return Err(clash(
                    "a different entry in the store. Change the id, or pass --replace",
                )
                .into());
            }
            // The operator has put something else in the seed's place, and that stands.
            (Some(old), OnConflict::ReplaceSeeded(_))
                if old.entry.origin != EntryOrigin::Seed || old.entry.state != EntryState::Live =>
            {
                self.report.unchanged += 1;
            }
            (Some(old), _) => self.replace(tx, &old, &entry, has_state)?,
        }
        if entry.scope != Scope::Project && entry.owner.is_none() {
            self.report.ownerless += 1;
            self.report.first_ownerless.get_or_insert(entry.id);
        }
        Ok(())
    }

    fn as_it_will_be(&self, tx: &dyn Db, id: &str) -> Done<Option<Kept>> {
        let Some(mut stored) = entries::by_id(tx, &self.tenant, id)? else { return Ok(None) };
        let staged = "SELECT replacement FROM replacements WHERE entry = ?1";
        if let Some(entry) = tx.first(staged, values![stored.key], |row| row.json(0))? {
            stored.entry = entry;
        }
        Ok(Some(stored))
    }

    fn add_new(&mut self, tx: &dyn Db, entry: &Entry) -> Done {
        let (key, _) = entries::put(tx, None, self.key, &self.tenant, entry)?;
        match self.added.last_mut() {
            Some((_, last)) if self.bytes_in_stretch < CHUNK_BYTES => *last = key,
            _ => {
                self.added.push((key, key));
                self.bytes_in_stretch = 0;
            }
        }
        self.bytes_in_stretch += entry.text.len() + BYTES_PER_ENTRY;
        self.report.added += 1;
        Ok(())
    }

    fn replace(&mut self, tx: &dyn Db, old: &Kept, entry: &Entry, has_state: bool) -> Done {
        self.report.replaced += 1;
        let Some(import) = self.key else { return entries::replace(tx, old, entry) };
        let sql = "INSERT INTO replacements VALUES (?1, ?2, ?3, ?4)";
        tx.run(sql, values![old.key, import, json::to_raw(entry).get(), has_state])
    }

    fn index(&self, tx: &dyn Db, (first, last): (i64, i64)) -> Done {
        // Runs may have written entries between two turns of a large import.
        let own = "key BETWEEN ?1 AND ?2 AND (?3 IS NULL OR (SELECT import FROM partitions WHERE key = partition) = ?3)";
        words::index_all(tx, own, values![first, last, self.key])?;
        tx.run("UPDATE imports SET indexed = ?2 WHERE key = ?1", values![self.key, last])
    }

    fn commit(self, tx: &dyn Db) -> Done<Imported> {
        if let OnConflict::ReplaceSeeded(digest) = &self.on_conflict {
            let sql =
                "INSERT INTO seeds VALUES (?1, ?2) ON CONFLICT (tenant) DO UPDATE SET digest = ?2";
            tx.run(sql, values![self.tenant, digest])?;
        }
        tx.run("UPDATE imports SET committed = true WHERE key = ?1", values![self.key])?;
        Ok(self.report)
    }
}

fn is_same(stored: &Entry, incoming: &Entry, dated: bool) -> bool {
    let created_at = if dated { incoming.created_at } else { stored.created_at };
    *stored == Entry { created_at, origin: stored.origin.clone(), ..incoming.clone() }
}
