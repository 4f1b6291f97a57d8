//! Finding runs, and the figures that charts are made of.

use crate::storage::record::Usage;
use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{RunSummary, Store, owner, quarantine, runs};
use crate::base::error::Result;
use crate::base::json;
use crate::base::types::StopReason;
use crate::storage::sql::{Param, Value, values};

/// Spelt as its index is, or SQLite would not use that. A child's waits are its root's.
pub(super) const WAITS: &str = "stop_reason = 'blocked' AND eval_case IS NULL AND parent IS NULL";

/// Of a run that has no stop, and whose process is gone. The parameter `dead` lists the dead holders.
pub(super) fn abandoned(dead: &str) -> String {
    format!(
        "stop_reason IS NULL AND (holder IS NULL OR holder IN (SELECT value FROM json_each({dead})))"
    )
}

fn interrupted(dead: &str) -> String {
    format!("(stop_reason = 'interrupted' OR {})", abandoned(dead))
}

/// Of a root that was cut short while a write of its tree was under way.
fn in_doubt(dead: &str) -> String {
    let writing =
        "SELECT coalesce(root, id) FROM ledger JOIN runs ON id = run_id WHERE stage = 'begun'";
    format!("id IN ({writing}) AND eval_case IS NULL AND {}", interrupted(dead))
}

/// Narrows a list of runs. A run must fit all that is set.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
#[expect(clippy::struct_excessive_bools, reason = "each narrows the list by itself")]
pub struct RunFilter {
    pub tenant: Option<String>,
    pub user: Option<String>,
    pub thread: Option<String>,
    /// It has the tenant and the user of the run with this id.
    pub user_of: Option<String>,
    /// It has the tenant, the user and the thread of the run with this id.
    pub thread_of: Option<String>,
    pub labels: BTreeMap<String, String>,
    /// It called this tool, or tried to.
    pub tool: Option<String>,
    pub stop_reason: Option<StopReason>,
    /// It started at or after this.
    pub since: Option<Timestamp>,
    /// It started before this.
    pub until: Option<Timestamp>,
    /// It waits for a person.
    pub waiting: bool,
    /// It was interrupted during a write, which may or may not have happened.
    pub in_doubt: bool,
    /// It is going on.
    pub running: bool,
    /// It has stopped for any reason but `success`, `blocked` and `cancelled`.
    pub failed: bool,
    /// Whether it is the run of an eval case.
    pub of_eval: Option<bool>,
    pub with_tool_errors: bool,
    pub with_denials: bool,
    /// It took at least this long.
    pub min_duration_ms: Option<f64>,
    /// It was stored before the run with this id. The last id of one page gives the next.
    pub before: Option<String>,
    pub limit: Option<usize>,
}

/// What the charts need of one run.
pub struct Sample {
    pub started_at: Timestamp,
    pub stop_reason: Option<StopReason>,
    pub duration_ms: f64,
    pub tool_errors: u32,
    pub denials: u32,
    pub usage: Usage,
    pub is_a_child: bool,
}

/// What waits in the whole store.
#[derive(Default)]
pub struct Queues {
    pub waiting_calls: u32,
    /// When the run that has waited longest came to its stop.
    pub waiting_since: Option<Timestamp>,
    pub notices: u32,
}

impl RunFilter {
    /// As SQL, with the values of its parameters.
    fn conditions(self, dead_processes: &[String]) -> (String, Vec<Value<'static>>) {
        fn some(value: Option<impl Param>) -> Option<Value<'static>> {
            value.map(|it| it.value().into_owned())
        }
        let key = |name: Option<String>| some(name.as_deref().map(owner::key));
        let is_interrupted = self.stop_reason == Some(StopReason::Interrupted);
        let with_the_dead = |is_set: bool| some(is_set.then(|| dead_processes.to_vec()));
        let its = |column: &str| format!("(SELECT {column} FROM runs WHERE id = ?)");
        let (tenant, user) = (its("tenant_key"), its("user_key"));
        let same_user = format!("tenant_key = {tenant} AND user_key = {user}");
        let same_thread = format!(
            "thread_key = {} AND tenant_key = {tenant} AND (user_key = {user} OR coalesce(user_key, {user}) IS NULL)",
            its("thread_key")
        );
        let failed = format!(
            "(stop_reason NOT IN ('success', 'blocked', 'cancelled') OR {})",
            abandoned("?")
        );
        let running = format!("stop_reason IS NULL AND NOT ({})", abandoned("?"));
        let given = [
            ("tenant_key = keyed(?)", key(self.tenant)),
            ("user_key = keyed(?)", key(self.user)),
            ("thread_key = keyed(?)", key(self.thread)),
            ("instr(tools, ?) > 0", some(self.tool.map(|tool| format!(" {tool} ")))),
            (
                "stop_reason = ?",
                some(self.stop_reason.filter(|_| !is_interrupted).map(StopReason::as_str)),
            ),
            (&same_user, some(self.user_of)),
            (&same_thread, some(self.thread_of)),
            (&interrupted("?"), with_the_dead(is_interrupted)),
            (&in_doubt("?"), with_the_dead(self.in_doubt)),
            (&running, with_the_dead(self.running)),
            (&failed, with_the_dead(self.failed)),
            ("started_us >= ?", some(self.since)),
            ("started_us < ?", some(self.until)),
            ("(eval_case IS NOT NULL) = ?", some(self.of_eval)),
            ("active_us / 1e3 >= ?", some(self.min_duration_ms)),
            ("key < (SELECT key FROM runs WHERE id = ?)", some(self.before)),
        ];
        // Labels are stored as a JSON object with no spaces. Inside a name or a value, no quote follows a comma.
        let labelled = self.labels.iter().map(|(name, value)| {
            let pair = format!(",{}:{}", json::to_raw(name), json::to_raw(value));
            ("instr(',' || substr(labels, 2), ?) > 0", some(Some(pair)))
        });
        let plain = [
            ("true", true),
            (WAITS, self.waiting),
            ("tool_errors > 0", self.with_tool_errors),
            ("denials > 0", self.with_denials),
        ];
        let mut conditions: Vec<_> =
            plain.iter().filter(|it| it.1).map(|it| it.0.to_owned()).collect();
        let mut values = Vec::new();
        for (sql, value) in given.into_iter().chain(labelled).filter(|it| it.1.is_some()) {
            values.extend(value);
            conditions.push(sql.replace('?', &format!("?{}", values.len())));
        }
        (conditions.join(" AND "), values)
    }
}

impl Store {
    /// The newest first. The labels' values must be masked as the runs' are.
    pub async fn runs(&self, filter: RunFilter) -> Result<Vec<RunSummary>> {
        self.read(move |db| {
            runs::check_cursor(db, filter.before.as_deref())?;
            let (dead, limit) = (runs::dead_processes(db)?, filter.limit.unwrap_or(usize::MAX));
            // Or Postgres may go through all runs by their keys.
            let key = if filter.thread.is_some() || filter.thread_of.is_some() {
                "key /* + 0 */"
            } else {
                "key"
            };
            let (conditions, mut values) = filter.conditions(&dead);
            values.push(limit.value().into_owned());
            let sql = format!(
                "SELECT * FROM runs WHERE {conditions} ORDER BY {key} DESC LIMIT ?{}",
                values.len()
            );
            let mut found = Vec::new();
            db.stream(&sql, &values, &mut |row| {
                runs::summary(row, &dead).map(|it| found.push(it))
            })?;
            Ok(found)
        })
        .await
    }

    /// How many runs wait for a person, and how many entries for review.
    pub async fn backlog(&self) -> Result<(u32, u32)> {
        let sql = format!(
            "SELECT (SELECT count(*) FROM runs WHERE {WAITS}) + (SELECT count(*) FROM runs WHERE {})",
            in_doubt("?1")
        );
        self.read(move |db| {
            Ok((db.one(&sql, values![runs::dead_processes(db)?])?, quarantine::count(db, "")?))
        })
        .await
    }

    /// It reads the last record of each run that waits.
    pub async fn queues(&self) -> Result<Queues> {
        #[derive(serde::Deserialize)]
        struct Stop {
            waiting: Vec<serde::de::IgnoredAny>,
        }
        self.read(|db| {
            let mut queues = Queues { notices: db.one("SELECT count(*) FROM notices", &[])?, ..Queues::default() };
            let sql = format!("SELECT at_us, data FROM runs JOIN records ON run = key AND seq = records - 1 WHERE {WAITS}");
            db.stream(&sql, &[], &mut |row| {
                let at = row.get(0)?;
                queues.waiting_calls += row.json::<Stop>(1).map_or(1, |it| it.waiting.len().try_into().unwrap_or(1));
                queues.waiting_since = Some(queues.waiting_since.map_or(at, |it| it.min(at)));
                Ok(())
            })?;
            Ok(queues)
        })
        .await
    }

    /// Of each run that fits the filter.
    pub async fn samples(&self, filter: RunFilter) -> Result<Vec<Sample>> {
        self.read(move |db| {
            let (dead, mut samples) = (runs::dead_processes(db)?, Vec::new());
            let (conditions, values) = filter.conditions(&dead);
            let sql = format!(
                "SELECT stop_reason, holder, active_us, started_us, tool_errors, denials, input_tokens, output_tokens, cost, parent IS NOT NULL
                 FROM runs WHERE {conditions}",
            );
            db.stream(&sql, &values, &mut |row| {
                samples.push(Sample {
                    stop_reason: runs::stop_reason(row, &dead)?,
                    duration_ms: runs::duration_ms(row)?,
                    started_at: row.get(3)?,
                    tool_errors: row.get(4)?,
                    denials: row.get(5)?,
                    is_a_child: row.get(9)?,
                    usage: Usage {
                        input_tokens: row.get::<u32>(6)? as usize,
                        output_tokens: row.get::<u32>(7)? as usize,
                        cost: row.get::<Option<f64>>(8)?.map(Into::into),
                        ..Usage::default()
                    },
                });
                Ok(())
            })?;
            Ok(samples)
        })
        .await
    }
}
