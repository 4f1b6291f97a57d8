//! The one rule for who sees which entry, and reading by it.

use jiff::Timestamp;

use super::entries::{ENTRY_IS_SEEN, EVERY_TENANT, PARTITION_IS_SEEN, folder_key, kept};
use super::entry::Kept;
use super::{Entry, EntryState, Store};
use crate::base::error::Result;
use crate::base::language::Language;
use crate::base::types::{Scope, Tier};
use crate::storage::sql::{Db, Done, Value, owned};

/// Whose eyes a query looks through.
#[derive(Debug, Clone)]
pub enum Viewer {
    /// Sees the whole tenant.
    Operator,
    /// Sees entries that have no owner, or are this task's or user's.
    Run { task: String, user: Option<String> },
    /// Sees the passages of the folders with these keys, which have a space between them.
    Folders(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expiry {
    Unexpired,
    Expired,
    Either,
}

/// The entries that a query may return.
#[derive(Debug, Clone)]
pub struct Selection {
    pub tenant: String,
    pub viewer: Viewer,
    pub scopes: Vec<Scope>,
    pub tiers: Vec<Tier>,
    pub states: Vec<EntryState>,
    pub expiry: Expiry,
}

/// True of a partition, and of each entry in it. An owner is matched by the scope, so a task that is
/// named like a user sees none of their `user` entries.
const VISIBLE: &str = "tenant = ?1 AND instr(?2, scope) > 0 AND instr(?3, tier) > 0 AND instr(?4, state) > 0
    AND (?5 IS NULL OR owner IS NULL OR (scope != 'user' AND owner = ?5) OR (scope != 'task' AND owner = ?6)
        OR (tenant = '' AND instr(?6, owner) > 0))";

#[derive(Clone, Copy)]
pub(super) struct Partition {
    pub key: i64,
    pub language: Language,
    scope: Scope,
    state: EntryState,
    pub entries: i64,
    pub words: i64,
    expired: i64,
}

impl Selection {
    /// The same of these folders' passages, in place of the tenant's entries.
    pub fn of_folders<'a>(&self, folders: impl Iterator<Item = &'a str>) -> Self {
        let viewer = Viewer::Folders(folders.map(folder_key).collect::<Vec<_>>().join(" "));
        Self { tenant: EVERY_TENANT.to_owned(), viewer, ..self.clone() }
    }

    /// The condition on entries. Its parameters are the first seven of [`values`](Self::values).
    pub(super) fn condition(&self) -> String {
        let expiry = match self.expiry {
            Expiry::Unexpired => "(expires_us IS NULL OR expires_us > ?7)",
            Expiry::Expired => "expires_us <= ?7",
            Expiry::Either => "true",
        };
        format!("{VISIBLE} AND {expiry}")
    }

    /// `more` are the parameters from `?8` on.
    pub(super) fn values(&self, more: Vec<Value<'static>>) -> Vec<Value<'static>> {
        let (task, user) = match &self.viewer {
            Viewer::Operator => (None, None),
            Viewer::Run { task, user } => (Some(task), user.as_ref()),
            Viewer::Folders(keys) => (Some(keys), Some(keys)),
        };
        let scopes = self.scopes.iter().map(|it| it.as_str()).collect::<Vec<_>>().join(" ");
        let tiers = self.tiers.iter().map(|it| it.as_str()).collect::<Vec<_>>().join(" ");
        let states = self.states.iter().map(|it| it.as_str()).collect::<Vec<_>>().join(" ");
        let mut values = owned![self.tenant, scopes, tiers, states, task, user, Timestamp::now()];
        values.extend(more);
        values
    }

    /// Each with the number of its entries that have expired, if `counts_expired`.
    pub(super) fn partitions(&self, db: &dyn Db, counts_expired: bool) -> Done<Vec<Partition>> {
        let source = match self.viewer {
            Viewer::Operator | Viewer::Folders(_) => "partitions",
            // Three look-ups, however many owners the tenant has.
            Viewer::Run { .. } => {
                "(SELECT * FROM partitions WHERE tenant = ?1 AND owner IS NULL
                  UNION ALL SELECT * FROM partitions WHERE tenant = ?1 AND owner = ?5
                  UNION ALL SELECT * FROM partitions WHERE tenant = ?1 AND owner = ?6 AND ?6 != ?5) AS partitions"
            }
        };
        let expired = if counts_expired {
            "(SELECT count(*) FROM entries WHERE partition = partitions.key AND expires_us <= ?7)"
        } else {
            "0"
        };
        let sql = format!(
            "SELECT key, entries, words, scope, state, {expired}, indexed_in FROM {source} WHERE {VISIBLE} AND {PARTITION_IS_SEEN}"
        );
        db.all(&sql, &self.values(Vec::new()), |row| {
            Ok(Partition {
                key: row.get(0)?,
                entries: row.get(1)?,
                words: row.get(2)?,
                scope: row.named(3)?,
                state: row.named(4)?,
                expired: row.get(5)?,
                language: row.named(6)?,
            })
        })
    }

    /// Also how many it has in all.
    fn newest(
        &self,
        db: &dyn Db,
        partitions: &[Partition],
        limit: usize,
    ) -> Done<(Vec<Entry>, usize)> {
        let selected = |partition: &Partition| match self.expiry {
            _ if !self.scopes.contains(&partition.scope)
                || !self.states.contains(&partition.state) =>
            {
                0
            }
            Expiry::Unexpired => partition.entries - partition.expired,
            Expiry::Expired => partition.expired,
            Expiry::Either => partition.entries,
        };
        let with_any = partitions.iter().filter(|it| selected(it) > 0);
        let each: Vec<_> = with_any.map(|it| self.values(owned![it.key, limit])).collect();
        if each.is_empty() {
            return Ok((Vec::new(), 0));
        }
        let index =
            if self.expiry == Expiry::Expired { "entries_by_expiry" } else { "entries_by_age" };
        let sql = format!(
            "SELECT * FROM entries INDEXED BY {index} WHERE partition = ?8 AND {} ORDER BY created_us DESC, key DESC LIMIT ?9",
            self.condition()
        );
        let mut found: Vec<Kept> =
            db.all_for_each(&sql, &each, kept)?.into_iter().flatten().collect();
        found.sort_by_key(|it| std::cmp::Reverse((it.entry.created_at, it.key)));
        let total = partitions.iter().map(selected).sum::<i64>().try_into().unwrap_or(0);
        let total = if found.len() < limit { found.len() } else { total };
        Ok((found.into_iter().take(limit).map(|it| it.entry).collect(), total))
    }
}

pub(super) fn partitions_of(db: &dyn Db, selections: &[Selection]) -> Done<Vec<Partition>> {
    Ok(selections.iter().map(|it| it.partitions(db, false)).collect::<Done<Vec<_>>>()?.concat())
}

impl Store {
    /// For each selection, its newest entries first, and how many it has in all. They must differ only
    /// in their scopes, states and expiry.
    pub async fn newest(
        &self,
        selections: Vec<Selection>,
        limit: usize,
    ) -> Result<Vec<(Vec<Entry>, usize)>> {
        let Some(first) = selections.first().cloned() else { return Ok(Vec::new()) };
        let widest =
            Selection { scopes: Scope::ALL.to_vec(), states: EntryState::ALL.to_vec(), ..first };
        self.read_quickly(move |db| {
            let partitions = widest.partitions(db, true)?;
            selections.iter().map(|it| it.newest(db, &partitions, limit)).collect()
        })
        .await
    }

    pub async fn entry(&self, selection: &Selection, id: &str) -> Result<Option<Entry>> {
        let sql = format!(
            "SELECT * FROM entries WHERE id = ?8 AND {} AND {ENTRY_IS_SEEN}",
            selection.condition()
        );
        let values = selection.values(owned![id]);
        self.read_quickly(move |db| db.first(&sql, &values, |row| Ok(kept(row)?.entry))).await
    }

    /// Gives each entry to `visit`, in the order they were stored, and holds none.
    pub async fn each_entry<S: Send + 'static>(
        &self,
        selection: &Selection,
        mut state: S,
        visit: fn(&mut S, Entry) -> Result<()>,
    ) -> Result<S> {
        let sql = format!(
            "SELECT * FROM entries NOT INDEXED WHERE {} AND {ENTRY_IS_SEEN} ORDER BY key",
            selection.condition()
        );
        let values = selection.values(Vec::new());
        self.read(move |db| {
            db.stream(&sql, &values, &mut |row| Ok(visit(&mut state, kept(row)?.entry)?))?;
            Ok(state)
        })
        .await
    }
}
