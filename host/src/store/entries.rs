//! Memory entries, and the one rule for who sees which.

use std::sync::Arc;

use jiff::Timestamp;
use rusqlite::{Connection, Row, ToSql, params};
use serde::{Deserialize, Serialize};

use super::Store;
use super::columns::{Json, Micros, Named, count};
use crate::error::Result;
use crate::json;
use crate::vocabulary::{Scope, Tier};

/// One thing remembered.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Entry {
    /// Unique within its tenant.
    pub id: String,
    pub scope: Scope,
    pub text: String,
    pub tier: Tier,
    /// The task or user that it belongs to. With none, the whole tenant can see it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub thread: Option<String>,
    pub created_at: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Timestamp>,
    pub origin: EntryOrigin,
}

/// Where an entry came from. The host sets it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase", rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum EntryOrigin {
    Seed,
    Import,
    #[non_exhaustive]
    Run {
        run_id: String,
        /// The digest of the component that wrote it.
        component: String,
    },
}

/// Whose eyes a query looks through.
#[derive(Debug, Clone)]
pub enum Viewer {
    /// Sees the whole tenant, expired entries too.
    Operator,
    /// Sees entries that have not expired, and have no owner or are this task's or user's.
    Run { task: String, user: Option<String> },
}

/// The entries that a query may return.
#[derive(Debug, Clone)]
pub struct Selection {
    pub tenant: String,
    pub viewer: Viewer,
    pub scopes: Vec<Scope>,
    pub tiers: Vec<Tier>,
}

/// An owner is matched by the entry's scope, so a task that is named like a user sees nothing of theirs.
const VISIBLE: &str = "tenant = :tenant
    AND instr(:scopes, scope) AND instr(:tiers, tier)
    AND (:task IS NULL OR (
        (expires_us IS NULL OR expires_us > :now)
        AND (owner IS NULL OR (scope != 'user' AND owner = :task) OR (scope != 'task' AND owner = :user))))";

impl Store {
    /// Entries that have any of the words, the best match first.
    pub async fn matching_entries(
        &self,
        selection: &Selection,
        words: &[String],
        limit: usize,
    ) -> Result<Vec<Entry>> {
        if words.is_empty() {
            return Ok(Vec::new());
        }
        // Quoted, a word is never an operator.
        let quoted: Vec<String> =
            words.iter().map(|word| format!("\"{}\"", word.replace('"', "\"\""))).collect();
        let sql = format!(
            "SELECT entries.* FROM entry_words CROSS JOIN entries ON key = entry_words.rowid
             WHERE entry_words MATCH :subject AND {VISIBLE} ORDER BY rank, created_us DESC, id LIMIT :limit"
        );
        self.select(sql, selection, Some(quoted.join(" OR ")), limit).await
    }

    pub async fn newest_entries(&self, selection: &Selection, limit: usize) -> Result<Vec<Entry>> {
        let sql = format!(
            "SELECT * FROM entries WHERE {VISIBLE} ORDER BY created_us DESC, key DESC LIMIT :limit"
        );
        self.select(sql, selection, None, limit).await
    }

    pub async fn entry(&self, selection: &Selection, id: &str) -> Result<Option<Entry>> {
        let sql = format!("SELECT * FROM entries WHERE id = :subject AND {VISIBLE} LIMIT :limit");
        Ok(self.select(sql, selection, Some(id.to_owned()), 1).await?.pop())
    }

    /// Deletes a task's working memory, and returns the number of entries that it had.
    pub async fn end_task(&self, tenant: &str, task: &str) -> Result<usize> {
        let (tenant, task) = (tenant.to_owned(), task.to_owned());
        self.submit(move |db| Ok(end_task(db, &tenant, &task)?)).await
    }

    pub async fn delete_tenant(&self, tenant: &str) -> Result<()> {
        let tenant = tenant.to_owned();
        self.submit(move |db| {
            Ok(db.execute("DELETE FROM entries WHERE tenant = ?1", [tenant]).map(drop)?)
        })
        .await
    }

    /// Adds entries whose ids are known to be new.
    pub async fn add_entries(&self, tenant: &str, entries: Arc<[Entry]>) -> Result<()> {
        let tenant = tenant.to_owned();
        self.submit(move |db| {
            let tx = db.transaction()?;
            entries.iter().try_for_each(|entry| insert(&tx, &tenant, entry))?;
            Ok(tx.commit()?)
        })
        .await
    }

    async fn select(
        &self,
        sql: String,
        selection: &Selection,
        subject: Option<String>,
        limit: usize,
    ) -> Result<Vec<Entry>> {
        let Selection { tenant, viewer, scopes, tiers } = selection.clone();
        let (task, user) = match viewer {
            Viewer::Operator => (None, None),
            Viewer::Run { task, user } => (Some(task), user),
        };
        let (scopes, tiers) =
            (json::to_value(&scopes).to_string(), json::to_value(&tiers).to_string());
        self.read(move |db| {
            let (now, limit) = (Timestamp::now().as_microsecond(), count(limit));
            let mut values: Vec<(&str, &dyn ToSql)> = vec![
                (":tenant", &tenant),
                (":scopes", &scopes),
                (":tiers", &tiers),
                (":task", &task),
                (":user", &user),
                (":now", &now),
                (":limit", &limit),
            ];
            if subject.is_some() {
                values.push((":subject", &subject));
            }
            Ok(db.prepare_cached(&sql)?.query_map(&*values, entry)?.collect::<Result<_, _>>()?)
        })
        .await
    }
}

pub(super) fn entry(row: &Row) -> rusqlite::Result<Entry> {
    Ok(Entry {
        id: row.get("id")?,
        scope: row.get::<_, Named<_>>("scope")?.0,
        text: row.get("text")?,
        tier: row.get::<_, Named<_>>("tier")?.0,
        owner: row.get("owner")?,
        thread: row.get("thread")?,
        created_at: row.get::<_, Micros<_>>("created_us")?.0,
        expires_at: row.get::<_, Option<Micros<_>>>("expires_us")?.map(|it| it.0),
        origin: row.get::<_, Json<_>>("origin")?.0,
    })
}

pub(super) fn insert(db: &Connection, tenant: &str, entry: &Entry) -> rusqlite::Result<()> {
    let sql = "INSERT INTO entries (tenant, id, scope, tier, owner, thread, text, created_us, expires_us, origin)
               VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)";
    execute_with(db, sql, tenant, entry)
}

/// Keeps the row, and with it the record of which runs read it.
pub(super) fn replace(db: &Connection, tenant: &str, entry: &Entry) -> rusqlite::Result<()> {
    let sql =
        "UPDATE entries SET (scope, tier, owner, thread, text, created_us, expires_us, origin)
               = (?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10) WHERE tenant = ?1 AND id = ?2";
    execute_with(db, sql, tenant, entry)
}

fn execute_with(db: &Connection, sql: &str, tenant: &str, entry: &Entry) -> rusqlite::Result<()> {
    let values = params![
        tenant,
        entry.id,
        entry.scope.as_str(),
        entry.tier.as_str(),
        entry.owner,
        entry.thread,
        entry.text,
        entry.created_at.as_microsecond(),
        entry.expires_at.map(Timestamp::as_microsecond),
        json::to_value(&entry.origin).to_string(),
    ];
    db.prepare_cached(sql)?.execute(values).map(drop)
}

pub(super) fn end_task(db: &Connection, tenant: &str, task: &str) -> rusqlite::Result<usize> {
    db.prepare_cached("DELETE FROM entries WHERE tier = 'working' AND tenant = ?1 AND owner = ?2 AND scope = 'task'")?
        .execute((tenant, task))
}
