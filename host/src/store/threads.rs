//! Whose a run is, and the turns of a thread.

use std::fmt::Write;
use std::path::Path;

use rusqlite::Connection;

use super::columns::count;
use super::{Record, RunSummary, Store, holder, runs};
use crate::error::Result;
use crate::secret::Payload;

/// Of a run `it`, and another turn `other` of its thread.
const SAME_THREAD: &str = "other.thread_key = it.thread_key AND other.user_key IS it.user_key
    AND other.tenant_key = it.tenant_key AND other.eval_case IS NULL";

type Key = [u8; 16];

/// Digests of a run's names. All three make a thread, so two users who give one id get a thread each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Owner {
    pub(super) tenant: Key,
    pub(super) user: Option<Key>,
    pub(super) thread: Option<Key>,
}

pub(super) fn key(name: &str) -> Key {
    let hash = blake3::hash(name.as_bytes());
    std::array::from_fn(|index| hash.as_bytes()[index])
}

fn hex(key: &[u8]) -> String {
    key.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

impl Owner {
    pub fn new(tenant: &str, user: Option<&str>, thread: Option<&str>) -> Self {
        Self { tenant: key(tenant), user: user.map(key), thread: thread.map(key) }
    }

    pub fn is_same_user(&self, other: &Self) -> bool {
        (self.tenant, self.user) == (other.tenant, other.user)
    }

    /// The task of a thread's turns that name none.
    pub fn task(&self) -> Option<String> {
        Some(self.task_prefix() + &hex(&self.thread?))
    }

    /// How the tasks of all this user's threads start.
    pub(super) fn task_prefix(&self) -> String {
        format!("thread-{}-", hex(self.user.as_ref().map_or(&[], |key| key)))
    }
}

impl Store {
    /// How many turns came before this one, and whether any other has read untrusted content.
    pub async fn thread_so_far(&self, run_id: &str) -> Result<(u32, bool)> {
        let run_id = run_id.to_owned();
        self.read(move |db| {
            let sql = format!(
                "SELECT count(*) FILTER (WHERE other.key < it.key), total(other.untrusted) > 0
                 FROM runs AS it JOIN runs AS other ON {SAME_THREAD} WHERE it.id = ?1"
            );
            Ok(db.prepare_cached(&sql)?.query_row([run_id], |row| row.try_into())?)
        })
        .await
    }

    /// The turns before this one, the latest first, each with the records that say what was asked and done.
    pub async fn turns_before(
        &self,
        run_id: &str,
        limit: usize,
    ) -> Result<Vec<(RunSummary, Vec<Record<Payload>>)>> {
        let run_id = run_id.to_owned();
        self.read(move |db| {
            let mut turns = db.prepare_cached(&format!(
                "SELECT other.* FROM runs AS it JOIN runs AS other ON {SAME_THREAD}
                 WHERE it.id = ?1 AND other.key < it.key AND NOT other.erased ORDER BY other.key DESC LIMIT ?2"
            ))?;
            let mut records = db.prepare_cached(
                "SELECT * FROM records WHERE run = ?1
                 AND type IN ('run_started', 'decision', 'tool_result', 'question_answered') ORDER BY seq",
            )?;
            let turns = turns.query_map((run_id, count(limit)), |row| {
                let records = records.query_map([row.get::<_, i64>("key")?], runs::record)?;
                Ok((runs::summary(row, &[])?, records.collect::<Result<_, _>>()?))
            })?;
            Ok(turns.collect::<Result<_, _>>()?)
        })
        .await
    }
}

/// Whether a living process holds another turn of this run's thread.
pub(super) fn is_busy(db: &Connection, folder: &Path, run: i64) -> rusqlite::Result<bool> {
    let mut query = db.prepare_cached(&format!(
        "SELECT other.holder FROM runs AS it JOIN runs AS other ON {SAME_THREAD}
         WHERE it.key = ?1 AND other.key != it.key AND other.holder IS NOT NULL"
    ))?;
    let holders: Vec<String> =
        query.query_map([run], |row| row.get(0))?.collect::<Result<_, _>>()?;
    Ok(holders.iter().any(|name| holder::is_alive(folder, name)))
}
