//! The one rule for who sees which entry, and reading by it.

use jiff::Timestamp;
use rusqlite::{Connection, Row, ToSql};

use super::columns::{Named, count};
use super::entries::{ENTRY_IS_SEEN, PARTITION_IS_SEEN, kept};
use super::entry::Kept;
use super::{Entry, EntryState, Store};
use crate::base::error::Result;
use crate::base::types::{Scope, Tier};

/// Whose eyes a query looks through.
#[derive(Debug, Clone)]
pub enum Viewer {
    /// Sees the whole tenant.
    Operator,
    /// Sees entries that have no owner, or are this task's or user's.
    Run { task: String, user: Option<String> },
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
/// named like a user sees nothing of theirs.
const VISIBLE: &str = "tenant = :tenant
    AND instr(:scopes, scope) AND instr(:tiers, tier) AND instr(:states, state)
    AND (:task IS NULL OR owner IS NULL OR (scope != 'user' AND owner = :task) OR (scope != 'task' AND owner = :user))";

#[derive(Clone, Copy)]
pub(super) struct Partition {
    pub key: i64,
    scope: Scope,
    state: EntryState,
    pub entries: i64,
    pub words: i64,
}

impl Selection {
    /// Runs a query in which `{selected}` stands for the condition on entries.
    pub(super) fn query<T>(
        &self,
        db: &Connection,
        sql: &str,
        more: &[(&str, &dyn ToSql)],
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<Vec<T>> {
        let expiry = match self.expiry {
            Expiry::Unexpired => "(expires_us IS NULL OR expires_us > :now)",
            Expiry::Expired => "expires_us <= :now",
            Expiry::Either => "1",
        };
        let (task, user) = match &self.viewer {
            Viewer::Operator => (None, None),
            Viewer::Run { task, user } => (Some(task), user.as_ref()),
        };
        let scopes = self.scopes.iter().map(|it| it.as_str()).collect::<Vec<_>>().join(" ");
        let tiers = self.tiers.iter().map(|it| it.as_str()).collect::<Vec<_>>().join(" ");
        let states = self.states.iter().map(|it| it.as_str()).collect::<Vec<_>>().join(" ");
        let now = Timestamp::now().as_microsecond();
        let own: [(&str, &dyn ToSql); 7] = [
            (":tenant", &self.tenant),
            (":scopes", &scopes),
            (":tiers", &tiers),
            (":states", &states),
            (":task", &task),
            (":user", &user),
            (":now", &now),
        ];

        let mut query =
            db.prepare_cached(&sql.replace("{selected}", &format!("{VISIBLE} AND {expiry}")))?;
        for (name, value) in own.iter().chain(more) {
            if let Some(index) = query.parameter_index(name)? {
                query.raw_bind_parameter(index, value)?;
            }
        }
        query.raw_query().mapped(read).collect()
    }

    pub(super) fn partitions(&self, db: &Connection) -> rusqlite::Result<Vec<Partition>> {
        let source = match self.viewer {
            Viewer::Operator => "partitions",
            // Three look-ups, however many owners the tenant has.
            Viewer::Run { .. } => {
                "(SELECT NULL AS name UNION ALL SELECT :task UNION ALL SELECT :user WHERE :user != :task)
                 CROSS JOIN partitions ON owner IS name"
            }
        };
        let sql = format!(
            "SELECT key, entries, words, scope, state FROM {source} WHERE {VISIBLE} AND {PARTITION_IS_SEEN}"
        );
        self.query(db, &sql, &[], |row| {
            let (scope, state) = (row.get::<_, Named<_>>(3)?.0, row.get::<_, Named<_>>(4)?.0);
            Ok(Partition {
                key: row.get(0)?,
                entries: row.get(1)?,
                words: row.get(2)?,
                scope,
                state,
            })
        })
    }

    fn newest(
        &self,
        db: &Connection,
        partitions: &[Partition],
        limit: usize,
    ) -> rusqlite::Result<Vec<Entry>> {
        let index =
            if self.expiry == Expiry::Expired { "entries_by_expiry" } else { "entries_by_age" };
        let sql = format!(
            "SELECT * FROM entries INDEXED BY {index} WHERE partition = :partition AND {{selected}} ORDER BY created_us DESC, key DESC LIMIT :limit"
        );
        let mut found: Vec<Kept> = Vec::new();
        for partition in partitions {
            found.extend(self.query(
                db,
                &sql,
                &[(":partition", &partition.key), (":limit", &count(limit))],
                kept,
            )?);
        }
        found.sort_by_key(|it| std::cmp::Reverse((it.entry.created_at, it.key)));
        Ok(found.into_iter().take(limit).map(|it| it.entry).collect())
    }

    fn count(&self, db: &Connection, partitions: &[Partition]) -> rusqlite::Result<usize> {
        let sql =
            "SELECT count(*) FROM entries WHERE partition = :partition AND expires_us <= :now";
        let mut total = 0;
        for partition in partitions {
            let expired: i64 =
                self.query(db, sql, &[(":partition", &partition.key)], |row| row.get(0))?[0];
            total += match self.expiry {
                Expiry::Unexpired => partition.entries - expired,
                Expiry::Expired => expired,
                Expiry::Either => partition.entries,
            };
        }
        Ok(total.try_into().unwrap_or(0))
    }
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
            let all = widest.partitions(db)?;
            let each = selections.iter().map(|selection| {
                let is_selected = |partition: &Partition| {
                    selection.scopes.contains(&partition.scope)
                        && selection.states.contains(&partition.state)
                };
                let partitions: Vec<Partition> = all.iter().copied().filter(is_selected).collect();
                // Expired entries have to be sorted, and most often there are none.
                if selection.expiry == Expiry::Expired && selection.count(db, &partitions)? == 0 {
                    return Ok((Vec::new(), 0));
                }
                let newest = selection.newest(db, &partitions, limit)?;
                let count = if newest.len() < limit {
                    newest.len()
                } else {
                    selection.count(db, &partitions)?
                };
                Ok((newest, count))
            });
            each.collect()
        })
        .await
    }

    pub async fn entry(&self, selection: &Selection, id: &str) -> Result<Option<Entry>> {
        let (selection, id) = (selection.clone(), id.to_owned());
        let sql =
            format!("SELECT * FROM entries WHERE id = :id AND {{selected}} AND {ENTRY_IS_SEEN}");
        self.read_quickly(move |db| {
            Ok(selection.query(db, &sql, &[(":id", &id)], kept)?.pop().map(|it| it.entry))
        })
        .await
    }

    /// Gives each entry to `visit`, in the order they were stored, and holds none.
    pub async fn each_entry<S: Send + 'static>(
        &self,
        selection: &Selection,
        mut state: S,
        visit: fn(&mut S, Entry) -> Result<()>,
    ) -> Result<S> {
        let selection = selection.clone();
        self.read(move |db| {
            let mut visited = Ok(());
            selection.query(
                db,
                &format!("SELECT * FROM entries NOT INDEXED WHERE {{selected}} AND {ENTRY_IS_SEEN} ORDER BY key"),
                &[],
                |row| {
                    if visited.is_ok() {
                        visited = visit(&mut state, kept(row)?.entry);
                    }
                    Ok(())
                },
            )?;
            Ok(visited.map(|()| state)?)
        })
        .await
    }
}
