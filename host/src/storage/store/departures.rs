//! What the store remembers of an entry that is gone, so that a later erasure still finds the runs that have its text.

use super::entry::Kept;
use crate::base::error::Error;
use crate::base::json;
use crate::base::types::Scope;
use crate::storage::sql::{Db, Done, values};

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

pub(super) fn departed(db: &dyn Db, name: &str) -> Done<Vec<String>> {
    db.column(
        "SELECT id FROM runs WHERE key IN (SELECT run FROM departed WHERE name = keyed(?1))",
        values![name],
    )
}

pub(super) fn was_forgotten(db: &dyn Db, tenant: &str, id: &str) -> Done<bool> {
    db.has("forgotten WHERE digest = ?1", values![Forget::Entry(id.to_owned()).digest(tenant)])
}

/// Another run can delete only working memory. So only that has to be held while its read is stored.
pub(super) fn note_reads(
    tx: &dyn Db,
    run: &str,
    tenant: &str,
    ids: &[String],
    holds_them: bool,
) -> Done {
    // Passages are under no tenant.
    const READ: &str =
        "FROM entries WHERE tenant IN (?2, '') AND id IN (SELECT value FROM json_each(?3))";
    let mut ids = ids.to_vec();
    ids.sort_unstable();
    ids.dedup();
    let held = if holds_them { "/* FOR KEY SHARE */" } else { "" };
    let sql = format!(
        "INSERT INTO entry_reads SELECT key, (SELECT key FROM runs WHERE id = ?1) {READ} {held} ON CONFLICT DO NOTHING"
    );
    tx.run(&sql, values![run, tenant, ids])?;
    // Storing the read now would bring the text back.
    let digests: Vec<_> = ids.iter().map(|id| Forget::Entry(id.clone()).digest(tenant)).collect();
    let none_is_forgotten = format!(
        "NOT EXISTS (SELECT 1 FROM forgotten WHERE digest IN (SELECT value FROM json_each(?1))) OR (SELECT count(DISTINCT id) {READ}) = ?4"
    );
    tx.must(&none_is_forgotten, values![digests, tenant, ids, ids.len()], || {
        Error::Host("an entry was forgotten just after the run read it".to_owned()).into()
    })
}

/// Keeps track of the runs whose traces have the text of an entry that is about to go.
pub(super) fn note_departure(db: &dyn Db, Kept { key, tenant, entry, .. }: &Kept) -> Done {
    let sql = "INSERT INTO departed SELECT keyed(?1), run FROM entry_reads WHERE entry = ?2
        UNION SELECT keyed(?1), key FROM runs WHERE id = ?3 AND NOT erased ON CONFLICT DO NOTHING";
    let user = entry.owner.clone().filter(|_| entry.scope != Scope::Task).map(Forget::User);
    let author: Option<[u8; 16]> = db
        .first("SELECT author FROM entries WHERE key = ?1 /* FOR UPDATE */", values![key], |row| {
            row.get(0)
        })?
        .flatten();
    let names =
        user.into_iter().chain([Forget::Entry(entry.id.clone())]).map(|it| it.digest(tenant));
    for name in names.chain(author.map(|key| author_digest(tenant, Some(&key)))) {
        db.run(sql, values![name, key, entry.writer()])?;
    }
    Ok(())
}
