//! What the store remembers of an entry that is gone, so that a later erasure still finds the runs that have its text.

use rusqlite::Connection;

use super::entry::Kept;
use crate::base::json;
use crate::base::types::Scope;

/// What to forget.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Forget {
    /// One entry, by its id, and the earlier versions that it corrects.
    Entry(String),
    /// Every entry that this user owns.
    User(String),
}

impl Forget {
    pub(super) fn digest(&self, tenant: &str) -> String {
        match self {
            Self::Entry(id) => json::digest_of(&(tenant, "entry", id)),
            Self::User(user) => json::digest_of(&(tenant, "user", user)),
        }
    }
}

pub(super) fn author_digest(tenant: &str, user_key: Option<&[u8]>) -> String {
    json::digest_of(&(tenant, "author", user_key))
}

pub(super) fn departed(db: &Connection, name: &str) -> rusqlite::Result<Vec<String>> {
    let sql = "SELECT id FROM runs WHERE key IN (SELECT run FROM departed WHERE name = keyed(?1))";
    db.prepare_cached(sql)?.query_map([name], |row| row.get(0))?.collect()
}

pub(super) fn was_forgotten(db: &Connection, tenant: &str, id: &str) -> rusqlite::Result<bool> {
    db.prepare_cached("SELECT 1 FROM forgotten WHERE digest = ?1")?
        .exists([Forget::Entry(id.to_owned()).digest(tenant)])
}

/// Keeps track of the runs whose traces have the text of an entry that is about to go.
pub(super) fn note_departure(
    db: &Connection,
    Kept { key, tenant, entry, .. }: &Kept,
) -> rusqlite::Result<()> {
    let sql =
        "INSERT OR IGNORE INTO departed SELECT keyed(?1), run FROM entry_reads WHERE entry = ?2
        UNION SELECT keyed(?1), key FROM runs WHERE id = ?3 AND NOT erased";
    let user = entry.owner.clone().filter(|_| entry.scope != Scope::Task).map(Forget::User);
    let author: Option<[u8; 16]> = db
        .prepare_cached("SELECT author FROM entries WHERE key = ?1")?
        .query_row([key], |row| row.get(0))?;
    let names =
        user.into_iter().chain([Forget::Entry(entry.id.clone())]).map(|it| it.digest(tenant));
    for name in names.chain(author.map(|key| author_digest(tenant, Some(&key)))) {
        db.prepare_cached(sql)?.execute((name, key, entry.writer()))?;
    }
    Ok(())
}
