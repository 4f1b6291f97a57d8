//! A user's threads and their turns, for showing to that user.

use super::{Owner, RunSummary, Store, runs};
use crate::base::error::Result;
use crate::base::secret::Payload;
use crate::storage::record::Row;
use crate::storage::sql::{Value, owned};

/// The first parameters are the tenant, the user, the thread, the run that a page is before, and its size.
const TURNS: &str = "runs WHERE tenant_key = keyed(?1) AND user_key IS keyed(?2) AND eval_case IS NULL AND parent IS NULL AND NOT erased";
/// A call through the gateway has no agent.
const OF_AN_AGENT: &str = "component IS NOT NULL";
const CURSOR: &str = "(SELECT key FROM runs WHERE id = ?4)";

type StoredTurn = (RunSummary, Vec<Row<Payload>>);

pub struct StoredThread {
    pub turns: u32,
    /// The id of its first run that is still stored, with that run's first record.
    pub first: (String, Row<Payload>),
    pub last: RunSummary,
}

fn values(owner: Owner, before: Option<&str>, limit: usize) -> Vec<Value<'static>> {
    owned![owner.tenant, owner.user, owner.thread, before.unwrap_or_default().to_owned(), limit]
}

impl Store {
    /// The user's threads, or just the owner's, by their last turns, the latest first.
    pub async fn threads(
        &self,
        owner: Owner,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<StoredThread>> {
        let (values, before) = (values(owner, before, limit), before.map(str::to_owned));
        let sql = format!(
            "SELECT runs.*, turns, (SELECT id FROM runs AS earliest WHERE earliest.key = first) AS first_id, first FROM runs JOIN (
                SELECT min(key) AS first, max(key) AS last, count(*) AS turns FROM {TURNS} AND {OF_AN_AGENT} AND thread_key = coalesce(keyed(?3), thread_key)
                GROUP BY thread_key HAVING ?4 = '' OR max(key) < {CURSOR} ORDER BY last DESC LIMIT ?5
            ) AS threads ON key = last ORDER BY last DESC"
        );
        self.read(move |db| {
            db.snapshot()?;
            runs::check_cursor(db, before.as_deref())?;
            let found = db.all(&sql, &values, |row| {
                Ok((
                    (row.get("turns")?, row.get("first_id")?, runs::summary(row, &[])?),
                    owned![row.get::<i64>("first")?],
                ))
            })?;
            let (found, each): (Vec<_>, Vec<_>) = found.into_iter().unzip();
            let firsts = db.all_for_each(
                "SELECT * FROM whole_records WHERE run = ?1 AND seq = 0",
                &each,
                runs::record,
            )?;
            let thread = |((turns, id, last), mut first): (_, Vec<_>)| {
                Some(StoredThread { turns, first: (id, first.pop()?), last })
            };
            Ok(found.into_iter().zip(firsts).filter_map(thread).collect())
        })
        .await
    }

    /// The latest first, each with the records that a chat shows.
    pub async fn turns(
        &self,
        owner: Owner,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<StoredTurn>> {
        self.turns_where(OF_AN_AGENT, owner, before, limit).await
    }

    /// As [`turns`](Self::turns), with the thread's calls through the gateway.
    pub async fn turns_and_calls(
        &self,
        owner: Owner,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<StoredTurn>> {
        self.turns_where("true", owner, before, limit).await
    }

    async fn turns_where(
        &self,
        condition: &str,
        owner: Owner,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<StoredTurn>> {
        let (values, before) = (values(owner, before, limit), before.map(str::to_owned));
        // The `+ 0` keeps Postgres from going through all runs by their keys.
        let sql = format!(
            "SELECT * FROM {TURNS} AND {condition} AND thread_key = keyed(?3) AND (?4 = '' OR key /* + 0 */ < {CURSOR}) ORDER BY key /* + 0 */ DESC LIMIT ?5"
        );
        self.read(move |db| {
            let dead = runs::dead_processes(db)?;
            db.snapshot()?;
            runs::check_cursor(db, before.as_deref())?;
            let found = db.all(&sql, &values, |row| Ok((runs::summary(row, &dead)?, owned![row.get::<i64>("key")?])))?;
            let (summaries, each): (Vec<_>, Vec<_>) = found.into_iter().unzip();
            let records = "SELECT * FROM whole_records WHERE run = ?1
                AND type IN ('run_started', 'decision', 'tool_result', 'question_answered', 'approval_decided', 'delegated', 'stop') ORDER BY seq";
            Ok(summaries.into_iter().zip(db.all_for_each(records, &each, runs::record)?).collect())
        })
        .await
    }
}
