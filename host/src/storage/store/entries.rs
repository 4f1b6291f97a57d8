//! Writing entries. Each change keeps the partitions and the index in step.
//!
//! A partition is the entries that are seen or unseen together: those of one owner, scope, tier, state and language.

use std::sync::Arc;

use super::entry::Kept;
use super::words::{self, Indexed, add_to_totals, index, unindex};
use super::{Entry, Store, departures};
use crate::base::error::Result;
use crate::base::json;
use crate::base::language::Language;
use crate::storage::sql::{Db, Done, Lock, Row, Value, Weight, owned, values};

/// The tenant that passages are stored under, which is no name that a user can give. Their owner is their [`folder_key`].
pub const EVERY_TENANT: &str = "";
const WORKING: &str =
    "partitions WHERE tenant = ?1 AND owner = ?2 AND scope = 'task' AND tier = 'working'";

/// False of the partitions of an import that is not committed, and of the entries in them.
pub(super) const PARTITION_IS_SEEN: &str =
    "(import IS NULL OR import NOT IN (SELECT key FROM imports WHERE NOT committed))";
pub(super) const ENTRY_IS_SEEN: &str =
    "NOT EXISTS (SELECT 1 FROM partitions JOIN imports ON imports.key = import
    WHERE partitions.key = partition AND NOT committed)";

impl Store {
    /// An operator's change to a tenant's memory. Nothing else changes that memory meanwhile.
    pub(super) async fn change_memory<T: Send + 'static>(
        &self,
        tenant: &str,
        work: impl FnOnce(&dyn Db, &str) -> Done<T> + Send + 'static,
    ) -> Result<T> {
        let tenant = tenant.to_owned();
        self.transact(move |tx| lock(tx, &tenant).and_then(|()| work(tx, &tenant))).await
    }

    /// Deletes a task's working memory, and returns the number of entries that it had.
    pub async fn end_task(&self, tenant: &str, task: &str) -> Result<usize> {
        let task = task.to_owned();
        self.change_memory(tenant, move |tx, tenant| end_task(tx, tenant, &task)).await
    }

    pub async fn delete_tenant(&self, tenant: &str) -> Result<()> {
        let all = "partition IN (SELECT key FROM partitions WHERE tenant = ?1)";
        self.change_memory(tenant, |tx, tenant| {
            tx.run("DELETE FROM languages WHERE tenant = ?1", values![tenant])?;
            find(tx, all, values![tenant])?.iter().try_for_each(|it| remove(tx, it))
        })
        .await
    }

    /// Sets the language of the tenant's entries that name none, and indexes them anew if it is another.
    pub async fn set_language(&self, tenant: &str, language: Language) -> Result<()> {
        let other = format!(
            "SELECT key FROM partitions WHERE tenant = ?1 AND language IS NULL AND indexed_in != ?2 AND {PARTITION_IS_SEEN}"
        );
        let values = owned![tenant, language.code()];
        let (set, own) = ("languages WHERE tenant = ?1 AND language = ?2", values.clone());
        if !self.read(move |db| db.has(set, &own)).await? {
            let set = "INSERT INTO languages VALUES (?1, ?2) ON CONFLICT (tenant) DO UPDATE SET language = ?2";
            let values = values.clone();
            self.change_memory(tenant, move |tx, _| tx.run(set, &values)).await?;
        }
        let (partitions, tenant) = (self.keys(other, values).await?, tenant.to_owned());
        let change = move |tx: &dyn Db, partition| {
            lock(tx, &tenant)?;
            words::change_language(tx, &tenant, partition, language).map(|()| 1)
        };
        self.in_turns(Weight::Large, partitions, change).await.map(drop)
    }

    /// Adds entries whose ids are known to be new.
    pub async fn add_entries(&self, tenant: &str, entries: Arc<[Entry]>) -> Result<()> {
        self.change_memory(tenant, move |tx, tenant| {
            entries.iter().try_for_each(|entry| insert(tx, tenant, entry).map(drop))
        })
        .await
    }
}

pub(super) fn lock(tx: &dyn Db, tenant: &str) -> Done {
    tx.lock(&[Lock::on("memory", &[tenant.as_bytes()])])
}

/// For a run that reads memory, and changes that of these owners. Others' runs go on beside it.
pub(super) fn lock_owners<'a>(
    tx: &dyn Db,
    tenant: &str,
    owners: impl Iterator<Item = Option<&'a str>>,
) -> Done {
    tx.lock(&[Lock::on("memory", &[tenant.as_bytes()]).shared()])?;
    let of_owner = |owner: Option<&str>| {
        Lock::on("owner", &[tenant.as_bytes(), owner.unwrap_or_default().as_bytes()])
    };
    tx.lock(&owners.map(of_owner).collect::<Vec<_>>())
}

pub(super) fn folder_key(folder: &str) -> String {
    blake3::hash(folder.as_bytes()).to_hex()[..16].to_owned()
}

pub(super) fn has_working_memory(db: &dyn Db, tenant: &str, task: &str) -> Done<bool> {
    db.has(WORKING, values![tenant, task])
}

pub(super) fn kept(row: Row) -> Done<Kept> {
    let tenant: String = row.get(1)?;
    let entry = Entry {
        id: row.get(2)?,
        scope: row.named(3)?,
        tier: row.named(4)?,
        owner: if tenant == EVERY_TENANT { None } else { row.get(5)? },
        thread: row.get(6)?,
        state: row.named(7)?,
        created_at: row.get(9)?,
        expires_at: row.get(10)?,
        superseded_by: row.get(11)?,
        origin: row.json(12)?,
        text: row.get(13)?,
        language: row.named_if_any(15)?,
        reviewed_by: row.get(16)?,
    };
    Ok(Kept { key: row.get(0)?, tenant, partition: row.get(8)?, entry })
}

pub(super) fn find(db: &dyn Db, condition: &str, values: &[Value]) -> Done<Vec<Kept>> {
    db.all(&format!("SELECT * FROM entries WHERE {condition} ORDER BY +key"), values, kept)
}

pub(super) fn by_id(db: &dyn Db, tenant: &str, id: &str) -> Done<Option<Kept>> {
    db.first("SELECT * FROM entries WHERE tenant = ?1 AND id = ?2", values![tenant, id], kept)
}

/// Returns its key.
pub(super) fn insert(db: &dyn Db, tenant: &str, entry: &Entry) -> Done<i64> {
    let (key, partition) = put(db, None, None, tenant, entry)?;
    let words = index(db, tenant, partition, key, &entry.text)?;
    add_to_totals(db, partition.key, 1, words).map(|()| key)
}

/// Keeps the row, and with it the record of which runs read it.
pub(super) fn replace(db: &dyn Db, old: &Kept, entry: &Entry) -> Done {
    unindex(db, old)?;
    let (key, partition) = put(db, Some(old), None, &old.tenant, entry)?;
    if old.entry.text != entry.text {
        db.run("DELETE FROM vectors WHERE entry = ?1", values![key])?;
    } else if partition.key != old.partition {
        db.run("DELETE FROM vector_places WHERE entry = ?1", values![key])?;
        place_vectors(db, key)?;
    }
    let words = index(db, &old.tenant, partition, key, &entry.text)?;
    add_to_totals(db, partition.key, 1, words)
}

/// Gives each of an entry's vectors its place, in no segment yet.
pub(super) fn place_vectors(db: &dyn Db, entry: i64) -> Done {
    let sql = "INSERT INTO vector_places (entry, model, partition)
        SELECT entry, model, partition FROM vectors JOIN entries ON key = entry WHERE entry = ?1 ON CONFLICT DO NOTHING";
    db.run(sql, values![entry])
}

pub(super) fn remove(db: &dyn Db, old: &Kept) -> Done {
    departures::note_departure(db, old)?;
    unindex(db, old)?;
    db.run("DELETE FROM entry_reads WHERE entry = ?1", values![old.key])?;
    db.run("DELETE FROM entries WHERE key = ?1", values![old.key])
}

pub(super) fn end_task(db: &dyn Db, tenant: &str, task: &str) -> Done<usize> {
    let working =
        find(db, &format!("partition IN (SELECT key FROM {WORKING})"), values![tenant, task])?;
    working.iter().try_for_each(|it| remove(db, it)).map(|()| working.len())
}

/// Writes the row alone, and returns its key and its partition. The caller indexes it. It takes the
/// place of `old`, or is new. One of a large `import` goes in that import's own partitions.
pub(super) fn put(
    db: &dyn Db,
    old: Option<&Kept>,
    import: Option<i64>,
    tenant: &str,
    entry: &Entry,
) -> Done<(i64, Indexed)> {
    let Entry { id, owner, thread, created_at, expires_at, superseded_by, text, .. } = entry;
    let (scope, tier, state) = (entry.scope.as_str(), entry.tier.as_str(), entry.state.as_str());
    let owner = if tenant == EVERY_TENANT { entry.folder().map(folder_key) } else { owner.clone() };
    let language = entry.language.map(Language::code);
    let (key, own_partition) = old.map(|it| (it.key, it.partition)).unzip();
    let known = format!(
        "SELECT key, indexed_in FROM partitions INDEXED BY partitions_by_owner
         WHERE tenant = ?1 AND owner IS ?2 AND scope = ?3 AND tier = ?4 AND state = ?5 AND language IS ?7
            AND iif(?6 IS NULL, {PARTITION_IS_SEEN}, import IS ?6) ORDER BY +key DESC"
    );
    let place = values![tenant, owner, scope, tier, state, import, language];
    let known = db.all(&known, place, Indexed::read)?;
    // An entry stays beside the others of its thread.
    let new = "INSERT INTO partitions (tenant, owner, scope, tier, state, import, language, indexed_in)
        VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, coalesce(?7, (SELECT language FROM languages WHERE tenant = ?1), 'en'))";
    let partition = match known.iter().find(|it| Some(it.key) == own_partition).or(known.first()) {
        Some(partition) => *partition,
        None => Indexed::at(db, db.add(new, place)?)?,
    };
    let origin = json::to_value(&entry.origin).to_string();
    let values = values![
        key,
        tenant,
        *id,
        scope,
        tier,
        owner,
        *thread,
        state,
        partition.key,
        *created_at,
        *expires_at,
        *superseded_by,
        origin,
        *text,
        language,
        entry.reviewed_by,
    ];
    let Some(key) = key else {
        let sql = "INSERT INTO entries (tenant, id, scope, tier, owner, thread, state, partition, created_us, expires_us, superseded_by, origin, text, language, reviewed_by)
            VALUES (?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16)";
        return Ok((db.add(sql, values)?, partition));
    };
    let sql = "UPDATE entries SET (scope, tier, owner, thread, state, partition, created_us, expires_us, superseded_by, origin, text, language, reviewed_by)
        = (?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16) WHERE key = ?1";
    db.run(sql, values).map(|()| (key, partition))
}
