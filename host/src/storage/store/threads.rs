//! The turns of a thread.

use super::entries::{self, EVERY_TENANT};
use super::owner::key;
use super::runs::MAX_TRIES;
use super::{Entry, NewRun, Owner, RunSummary, Store, StoredRun, runs};
use crate::base::error::Result;
use crate::base::run_error::RunError;
use crate::base::secret::Payload;
use crate::base::types::StopReason;
use crate::storage::record::Row;
use crate::storage::sql::{Db, Done, Lock, Secret, StoreError, Value, Weight, hex, owned, values};

macro_rules! is_alike {
    () => {
        "(eval_case IS NULL OR EXISTS (SELECT 1 FROM runs AS own WHERE own.id = ?4 AND own.eval_case IS NOT NULL))"
    };
}

/// An eval's turns are in a store or a tenant of their own while they go on, and no other run may see them afterwards.
const IS_ALIKE: &str = is_alike!();
/// The turns of the thread whose keys are the first parameters, as the run `?4` sees them. Neither a gateway's call nor a child is a turn.
/// Where these are ordered, a `+ 0` keeps Postgres from going through all runs by their keys.
const TURNS: &str = concat!(
    "runs WHERE thread_key = ?1 AND user_key IS ?2 AND tenant_key = ?3 AND component IS NOT NULL AND parent IS NULL AND ",
    is_alike!()
);

/// A thread, as one of its turns sees it.
#[derive(Clone)]
pub(super) struct Thread {
    /// The thread's, the user's and the tenant's, as they are stored.
    keys: [Option<Vec<u8>>; 3],
    run_id: String,
    follows: bool,
}

impl Store {
    /// Whether the host made this name, for the turns of a thread that name no task.
    pub fn is_task_of_thread(&self, owner: Owner, task: &str) -> bool {
        [self.secret(), Secret::default()]
            .into_iter()
            .any(|secret| owner.task(secret).is_some_and(|it| it == task))
    }

    /// The task of a thread's turns that name none. A thread from format 1 keeps the one that it had, and
    /// with it its working memory.
    pub async fn task_of_thread(&self, tenant: &str, owner: Owner) -> Result<Option<String>> {
        let Some(old) = owner.task(Secret::default()) else { return Ok(None) };
        if self.0.was_format_1.get().is_none() {
            let was =
                self.read_quickly(|db| db.has("settings WHERE name = 'was_format_1'", &[])).await?;
            self.0.was_format_1.get_or_init(|| was);
        }
        let values = owned![tenant, old, owner.thread, owner.user, owner.tenant];
        let sql = "SELECT EXISTS (SELECT 1 FROM partitions WHERE tenant = ?1 AND owner = ?2) OR EXISTS
            (SELECT 1 FROM runs WHERE thread_key = keyed(?3) AND user_key IS keyed(?4) AND tenant_key = keyed(?5) AND task = ?2)";
        let is_old = self.0.was_format_1.get() == Some(&true)
            && self.read_quickly(move |db| db.one(sql, &values)).await?;
        Ok(if is_old { Some(old) } else { owner.task(self.secret()) })
    }

    /// How many turns came before this one, whether any run of its thread has read untrusted content, and whether any turn is unvetted.
    pub async fn thread_so_far(&self, run_id: &str, owner: Owner) -> Result<(u32, bool, bool)> {
        let values = Thread::new(owner, self.secret(), run_id).values();
        let sql = format!(
            "SELECT count(*) FILTER (WHERE key < (SELECT key FROM runs WHERE id = ?4)), count(*) FILTER (WHERE unvetted) > 0,
                EXISTS (SELECT 1 FROM runs INDEXED BY tainted_threads WHERE untrusted
                    AND thread_key = ?1 AND user_key IS ?2 AND tenant_key = ?3 AND {IS_ALIKE}) FROM {TURNS}"
        );
        self.read_quickly(move |db| {
            let found =
                db.first(&sql, &values, |row| Ok((row.get(0)?, row.get(2)?, row.get(1)?)))?;
            Ok(found.unwrap_or_default())
        })
        .await
    }

    /// Whether any run of the thread has read untrusted content. With no thread, that is any of the user's calls
    /// through the gateway that had none either. For an eval case, it is any of the case's own.
    pub async fn is_tainted(&self, owner: Owner, of_eval: bool) -> Result<bool> {
        let rows = if owner.thread.is_some() {
            "runs INDEXED BY tainted_threads WHERE untrusted
             AND thread_key = keyed(?1) AND user_key IS keyed(?2) AND tenant_key = keyed(?3) AND (eval_case IS NOT NULL) = ?4"
        } else {
            "runs INDEXED BY tainted_calls WHERE untrusted AND thread_key IS NULL AND component IS NULL
             AND user_key IS keyed(?2) AND tenant_key = keyed(?3) AND (eval_case IS NOT NULL) = ?4"
        };
        self.read_quickly(move |db| {
            db.has(rows, values![owner.thread, owner.user, owner.tenant, of_eval])
        })
        .await
    }

    /// Those of these entries that some run of the thread has read.
    pub async fn read_in_thread(
        &self,
        (run_id, tenant): (&str, &str),
        owner: Owner,
        ids: Vec<String>,
    ) -> Result<Vec<Entry>> {
        let values =
            owned![owner.thread, owner.user, owner.tenant, run_id, tenant, EVERY_TENANT, ids];
        let condition = format!("tenant IN (?5, ?6) AND id IN (SELECT value FROM json_each(?7)) AND EXISTS (
            SELECT 1 FROM runs CROSS JOIN entry_reads WHERE run = runs.key AND entry = entries.key
                AND thread_key = keyed(?1) AND user_key IS keyed(?2) AND tenant_key = keyed(?3) AND {IS_ALIKE})");
        let found = self.read(move |db| entries::find(db, &condition, &values)).await?;
        Ok(found.into_iter().map(|it| it.entry).collect())
    }

    /// The name that a task gets where it must be the user's own, whatever it is called.
    pub fn own_task(&self, user: Owner, name: &str) -> String {
        user.task_prefix(self.secret()) + &hex(&self.secret().key(&key(&format!("task\0{name}"))))
    }

    /// The turns before this one, the latest first, each with the records that say what was asked and done.
    pub async fn turns_before(
        &self,
        run_id: &str,
        owner: Owner,
        limit: usize,
    ) -> Result<Vec<(RunSummary, Vec<Row<Payload>>)>> {
        let values = [Thread::new(owner, self.secret(), run_id).values(), owned![limit]].concat();
        self.read(move |db| {
            let sql = format!(
                "SELECT * FROM {TURNS} AND key /* + 0 */ < (SELECT key FROM runs WHERE id = ?4) AND NOT erased ORDER BY key /* + 0 */ DESC LIMIT ?5"
            );
            let turns = db.all(&sql, &values, |row| {
                let summary = runs::summary(row, &[])?;
                let may_lack_results = summary.stop_reason != Some(StopReason::Success);
                Ok((summary, owned![row.get::<i64>("key")?, may_lack_results]))
            })?;
            let (summaries, each): (Vec<_>, Vec<_>) = turns.into_iter().unzip();
            let records = "SELECT * FROM whole_records WHERE run = ?1
                AND (type IN ('run_started', 'decision', 'tool_result', 'question_answered', 'approval_decided', 'delegated')
                    OR (?2 AND type IN ('policy_decision', 'tool_started', 'stop')) OR (type = 'context_built' AND step = 1)
                    OR (type = 'model_call' AND call = 0 AND instr(data, 'reasoning_content') > 0)) ORDER BY seq";
            Ok(summaries.into_iter().zip(db.all_for_each(records, &each, runs::record)?).collect())
        })
        .await
    }

    /// Whether no other turn is going on. One whose process is gone is let go of here, so that it is fenced
    /// out even if that process is in the middle of a commit.
    pub(super) async fn make_free(&self, thread: &Thread) -> Result<bool, RunError> {
        let own = thread.clone();
        let (holders, dead, cut_short) = self
            .read_quickly(move |db| {
                let sql = format!("SELECT holder FROM {TURNS} AND id != ?4 AND holder IS NOT NULL");
                let holders: Vec<String> = db.column(&sql, &own.values())?;
                let sql = format!("SELECT id FROM {}", cut_short());
                let cut_short =
                    if own.follows { db.column(&sql, &own.values())?.pop() } else { None };
                Ok((holders.len(), db.dead_among(holders)?, cut_short))
            })
            .await?;
        if dead.len() < holders {
            return Ok(false);
        } else if let Some(run_id) = cut_short {
            return Err(RunError::GoingOn { run_id });
        }
        if !dead.is_empty() {
            let values = [thread.values(), owned![dead]].concat();
            let sql = format!(
                "UPDATE runs SET holder = NULL WHERE holder IN (SELECT value FROM json_each(?5)) AND key IN (SELECT key FROM {TURNS})"
            );
            self.write(Weight::Small, move |tx| tx.run(&sql, &values)).await?;
        }
        Ok(true)
    }
}

/// The thread's last other turn, if a server has it or is yet to resume it.
fn cut_short() -> String {
    format!(
        "runs WHERE key = (SELECT max(key /* + 0 */) FROM {TURNS} AND id != ?4) AND served AND tries < {MAX_TRIES}
            AND NOT restored AND (stop_reason IS NULL OR stop_reason = 'interrupted')"
    )
}

impl Thread {
    fn new(owner: Owner, secret: Secret, run_id: &str) -> Self {
        let keys =
            [owner.thread, owner.user, Some(owner.tenant)].map(|key| Some(secret.key(&key?)));
        Self { keys, run_id: run_id.to_owned(), follows: false }
    }

    /// None for a run that takes no turn.
    pub fn of_new(run: &NewRun, secret: Secret) -> Option<Self> {
        run.owner.thread.and(run.agent_digest.as_ref()).filter(|_| run.above.is_none())?;
        Some(Self { follows: run.follows, ..Self::new(run.owner, secret, &run.id) })
    }

    pub fn of_stored(run: &StoredRun) -> Option<Self> {
        run.summary
            .thread
            .as_ref()
            .and(run.agent_digest.as_ref())
            .filter(|_| run.summary.root.is_none())?;
        Some(Self {
            keys: run.owner_keys.clone(),
            run_id: run.summary.run_id.clone(),
            follows: false,
        })
    }

    fn values(&self) -> Vec<Value<'static>> {
        owned![self.keys[0], self.keys[1], self.keys[2], self.run_id]
    }

    /// Taken before a new turn gets its key, so that a thread's keys are in the order of its turns.
    pub fn lock(&self, tx: &dyn Db) -> Done {
        tx.lock(&[Lock::on(
            "thread",
            &self.keys.each_ref().map(|it| it.as_deref().unwrap_or_default()),
        )])
    }

    /// Fails if any process, living or not, holds another turn. The `||` keeps Postgres from the index of all held runs.
    pub fn check_is_free(&self, tx: &dyn Db) -> Done {
        let mut is_free =
            format!("NOT EXISTS (SELECT 1 FROM {TURNS} AND id != ?4 AND holder || '' IS NOT NULL)");
        if self.follows {
            is_free = format!("{is_free} AND NOT EXISTS (SELECT 1 FROM {})", cut_short());
        }
        tx.must(&is_free, &self.values(), || StoreError::ThreadBusy)
    }

    /// Whether it has a later turn.
    pub fn has_gone_on(&self, db: &dyn Db) -> Done<bool> {
        db.has(
            &format!("{TURNS} AND key /* + 0 */ > (SELECT key FROM runs WHERE id = ?4)"),
            &self.values(),
        )
    }
}
