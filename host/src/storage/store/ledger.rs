//! The ledger: each write that is yet to start, has begun, or has happened and still counts.
//!
//! It only keeps and finds them. The rules that go by it are in `run/claim.rs`.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::runs::IS_OPEN;
use super::{Owner, Store, plans, trees};
use crate::base::decimal::Decimal;
use crate::base::error::Result;
use crate::base::manifest::Per;
use crate::base::names::named_enum;
use crate::base::{json, time};
use crate::storage::record::Identity;
use crate::storage::sql::{Db, Done, Lock, Weight, owned, values};

/// How long a write is remembered whose run ended before anyone said whether it took effect.
const UNSETTLED_FOR: SignedDuration = SignedDuration::from_hours(30 * 24);

const STARTED: &str = "('begun', 'done')";

named_enum! {
    pub enum Stage as "stage of a call" {
        /// Allowed, and yet to start. It may stand behind a call that is held.
        Queued = "queued",
        Held = "held",
        /// Under way, or in doubt.
        Begun = "begun",
        Done = "done",
    }
}

/// A call as the ledger knows it.
#[derive(Clone)]
pub struct LedgerCall {
    /// Absent for a call of a turn that an eval case gives.
    pub run_id: Option<String>,
    pub call_id: String,
    pub tool: String,
    pub owner: Owner,
    /// Two calls are the same if they share one.
    pub fingerprints: Vec<[u8; 32]>,
    /// By the argument's name.
    pub amounts: BTreeMap<String, Decimal>,
}

impl LedgerCall {
    /// With no fingerprints and no amounts. `ids` are the run's and the call's.
    pub fn bare(tool: &str, ids: (Option<&str>, &str), identity: &Identity) -> Self {
        Self {
            run_id: ids.0.map(str::to_owned),
            call_id: ids.1.to_owned(),
            tool: tool.to_owned(),
            owner: Owner::new(
                &identity.tenant,
                identity.user.as_deref(),
                Some(identity.conversation(ids.0)),
            ),
            fingerprints: Vec::new(),
            amounts: BTreeMap::new(),
        }
    }
}

pub struct LedgerEntry {
    pub call: LedgerCall,
    pub stage: Stage,
    pub at: Timestamp,
    pub expires_at: Option<Timestamp>,
    /// Absent if no rule counts it once it has its result.
    pub counts_until: Option<Timestamp>,
}

/// What the rules need to know before they rule on a call.
#[derive(Clone)]
pub struct Inquiry {
    pub call: LedgerCall,
    /// The same call matters if it ran after this.
    pub ran_since: Timestamp,
    pub sums: Vec<SumOf>,
    /// The digests of the plan's entries that it fits.
    pub plan_entries: Vec<[u8; 32]>,
}

impl Inquiry {
    /// Asks only for the same calls that are pending.
    pub fn about(call: LedgerCall) -> Self {
        Self { call, ran_since: Timestamp::MAX, sums: Vec::new(), plan_entries: Vec::new() }
    }
}

#[derive(Clone)]
pub struct SumOf {
    /// Absent: the calls are counted.
    pub argument: Option<String>,
    pub per: Per,
    pub since: Timestamp,
}

/// The ledger's answer. The call that was asked about is in none of it.
pub struct Standing {
    pub now: Timestamp,
    /// The latest first.
    pub same_calls: Vec<SameCall>,
    pub sums: Vec<Decimal>,
    /// How often each entry has been used.
    pub plan_uses: Vec<u32>,
}

impl Standing {
    pub fn empty() -> Self {
        Self { now: time::now(), same_calls: Vec::new(), sums: Vec::new(), plan_uses: Vec::new() }
    }
}

pub struct SameCall {
    pub run_id: Option<String>,
    pub call_id: Option<String>,
    pub is_of_this_user: bool,
    pub stage: Stage,
    /// Whether it can still run, or get its result.
    pub is_pending: bool,
    /// Whether its run is known to wait for a person. If not, that is going on, or was interrupted.
    pub is_blocked: bool,
    pub at: Timestamp,
}

impl Store {
    /// For advice only: it may be out of date by the time that it is acted on.
    pub async fn standing(&self, inquiry: Inquiry) -> Result<Standing> {
        self.read_quickly(move |db| standing(db, &inquiry)).await
    }

    /// For the calls of the turns that an eval case gives.
    pub async fn add_to_ledger(&self, entries: Vec<LedgerEntry>) -> Result<()> {
        self.write(Weight::Small, move |tx| entries.iter().try_for_each(|it| enter(tx, it))).await
    }

    /// The ids of the open runs of format 1 whose calls are not in the ledger yet.
    pub async fn runs_before_the_ledger(&self) -> Result<Vec<String>> {
        self.read_quickly(|db| {
            let sql = format!("SELECT id FROM runs WHERE key IN (SELECT run FROM before_the_ledger) AND {IS_OPEN} ORDER BY key");
            db.column(&sql, &[])
        })
        .await
    }

    /// Does nothing if another process has done it since.
    pub async fn bring_into_ledger(&self, run_id: String, entries: Vec<LedgerEntry>) -> Result<()> {
        self.write(Weight::Alone, move |tx| {
            let sql =
                "DELETE FROM before_the_ledger WHERE run = (SELECT key FROM runs WHERE id = ?1)";
            if tx.change(sql, values![run_id])? == 0 {
                return Ok(());
            }
            for entry in &entries {
                // Two that are yet to start would each keep the other from it.
                let inquiry = Inquiry::about(entry.call.clone());
                if entry.stage == Stage::Begun || standing(tx, &inquiry)?.same_calls.is_empty() {
                    enter(tx, entry)?;
                }
            }
            Ok(())
        })
        .await
    }
}

/// Keeps every other inquiry waiting whose answer this call could change. What can only lower a sum, or end a
/// call's wait, needs no lock: a ruling that has missed it is only the stricter.
pub(super) fn lock(tx: &dyn Db, Inquiry { call, sums, plan_entries, .. }: &Inquiry) -> Done {
    let (Owner { tenant, user, .. }, tool) = (call.owner, call.tool.as_bytes());
    let digests = call.fingerprints.iter().chain(plan_entries).map(|it| Lock::on("call", &[it]));
    let totals = sums.iter().map(|of| match of.per {
        Per::Tenant => Lock::on("total", &[&tenant, tool]),
        _ => Lock::on("total", &[&tenant, tool, &user.unwrap_or_default()]),
    });
    tx.lock(&digests.chain(totals).collect::<Vec<_>>())
}

pub(super) fn standing(db: &dyn Db, inquiry: &Inquiry) -> Done<Standing> {
    let (mut same_calls, now) = (same_calls(db, inquiry)?, time::now());
    same_calls.sort_by_key(|it| std::cmp::Reverse(it.at));
    let sums =
        inquiry.sums.iter().map(|of| sum(db, &inquiry.call, of)).collect::<Result<_, _>>()?;
    let plan_uses =
        inquiry.plan_entries.iter().map(|it| plans::uses(db, it)).collect::<Result<_, _>>()?;
    Ok(Standing { now, same_calls, sums, plan_uses })
}

/// A run that was cancelled, erased or deleted needs no word with the ledger: its calls are no longer pending.
fn same_calls(db: &dyn Db, Inquiry { call, ran_since, .. }: &Inquiry) -> Done<Vec<SameCall>> {
    let sql = format!(
        "SELECT * FROM (SELECT run_id, call_id, user_key IS NOT DISTINCT FROM keyed(?2) AS is_own, stage, at_us,
            stage != 'done' AND coalesce(expires_us > ?3, true)
                AND (run_id IS NULL OR EXISTS (SELECT 1 FROM runs WHERE id = run_id AND {IS_OPEN})) AS is_pending,
            run_id IS NULL OR EXISTS (SELECT 1 FROM runs WHERE id = run_id AND stop_reason = 'blocked') AS is_blocked
         FROM fingerprints JOIN ledger ON key = call
         WHERE fingerprint = keyed(?1) AND (run_id IS DISTINCT FROM ?4 OR call_id IS DISTINCT FROM ?5)) AS same
         WHERE is_pending OR (stage IN {STARTED} AND at_us > ?6) OR (stage = 'begun' AND at_us > ?7)"
    );
    let now = time::now();
    let each = call.fingerprints.iter().map(|fingerprint| {
        owned![
            fingerprint,
            call.owner.user,
            now,
            call.run_id,
            call.call_id,
            ran_since,
            now - UNSETTLED_FOR
        ]
    });
    let found = db.all_for_each(&sql, &each.collect::<Vec<_>>(), |row| {
        Ok(SameCall {
            run_id: row.get(0)?,
            call_id: row.get(1)?,
            is_of_this_user: row.get(2)?,
            stage: row.named(3)?,
            at: row.get(4)?,
            is_pending: row.get(5)?,
            is_blocked: row.get(6)?,
        })
    })?;
    Ok(found.into_iter().flatten().collect())
}

fn sum(db: &dyn Db, call: &LedgerCall, of: &SumOf) -> Done<Decimal> {
    let whose = match of.per {
        Per::Tenant => "tenant_key = keyed(?3)",
        Per::User => "tenant_key = keyed(?3) AND user_key IS keyed(?4)",
        Per::Thread => {
            "tenant_key = keyed(?3) AND user_key IS keyed(?4) AND thread_key = keyed(?5)"
        }
        Per::Run => &format!("run_id IN ({})", trees::ids_in_trees_of("id = ?6")),
    };
    let sql = format!(
        "SELECT amounts, count(*) FROM ledger WHERE {whose} AND tool = ?1 AND at_us > ?2
            AND stage IN {STARTED} AND (run_id IS DISTINCT FROM ?6 OR call_id IS DISTINCT FROM ?7) GROUP BY amounts"
    );
    let (Owner { tenant, user, thread }, mut sum) = (call.owner, Decimal::default());
    db.all(
        &sql,
        values![call.tool, of.since, tenant, user, thread, call.run_id, call.call_id],
        |row| {
            let amount = match &of.argument {
                Some(name) => row.json::<BTreeMap<String, Decimal>>(0)?.remove(name),
                None => Some(Decimal::one()),
            };
            sum.add(&amount.unwrap_or_default(), row.get(1)?);
            Ok(())
        },
    )?;
    Ok(sum)
}

/// A call that is there already keeps its fingerprints, so an edited one counts under all its values.
pub(super) fn enter(tx: &dyn Db, entry: &LedgerEntry) -> Done {
    let LedgerEntry { call, stage, at, expires_at, counts_until } = entry;
    let (Owner { tenant, user, thread }, amounts) =
        (call.owner, json::to_value(&call.amounts).to_string());
    let sql = "INSERT INTO ledger (run_id, call_id, tool, tenant_key, user_key, thread_key, stage, at_us, expires_us, counts_until_us, amounts)
        VALUES (?1, ?2, ?3, keyed(?4), keyed(?5), keyed(?6), ?7, ?8, ?9, ?10, ?11)
        ON CONFLICT (run_id, call_id) DO UPDATE SET stage = ?7, at_us = ?8, expires_us = ?9, counts_until_us = ?10, amounts = ?11
        RETURNING key";
    let key: i64 = tx.one(
        sql,
        values![
            call.run_id,
            call.call_id,
            call.tool,
            tenant,
            user,
            thread,
            stage.as_str(),
            at,
            expires_at,
            counts_until,
            amounts
        ],
    )?;
    let mark = "INSERT INTO fingerprints VALUES (keyed(?1), ?2) ON CONFLICT DO NOTHING";
    call.fingerprints.iter().try_for_each(|it| tx.run(mark, values![it, key]))
}

/// A call has its result, or a person has denied it.
pub(super) fn settle(tx: &dyn Db, run: &str, call_id: &str, happened: bool) -> Done {
    let sql = "DELETE FROM ledger WHERE run_id = ?1 AND call_id = ?2 AND (NOT ?3 OR counts_until_us IS NULL)";
    tx.run(sql, values![run, call_id, happened])?;
    tx.run(
        "UPDATE ledger SET stage = 'done' WHERE run_id = ?1 AND call_id = ?2",
        values![run, call_id],
    )
}

/// Drops the calls that no rule counts any more, and whose runs are gone. Today's rules reach back to `counted_since`.
pub(super) fn prune(tx: &dyn Db, counted_since: Timestamp) -> Done {
    let sql = format!("DELETE FROM ledger WHERE NOT EXISTS (SELECT 1 FROM runs WHERE id = run_id) AND (stage NOT IN {STARTED}
        OR (coalesce(counts_until_us, 0) < ?1 AND at_us < ?2 AND (stage = 'done' OR at_us < ?3)))");
    let now = time::now();
    tx.run(&sql, values![now, counted_since, now - UNSETTLED_FOR])
}

/// What they were paid still counts for their tenant, with nothing to say whose it was.
pub(super) fn forget_user(tx: &dyn Db, user: Owner) -> Done {
    const THEIRS: &str = "tenant_key = keyed(?1) AND user_key = keyed(?2)";
    let steps = [
        format!(
            "DELETE FROM ledger WHERE {THEIRS} AND (stage NOT IN {STARTED} OR counts_until_us IS NULL)"
        ),
        format!("DELETE FROM fingerprints WHERE call IN (SELECT key FROM ledger WHERE {THEIRS})"),
        format!(
            "UPDATE ledger SET run_id = NULL, call_id = NULL, user_key = ?3, thread_key = NULL, stage = 'done' WHERE {THEIRS}"
        ),
    ];
    steps.iter().try_for_each(|sql| tx.run(sql, values![user.tenant, user.user, Vec::<u8>::new()]))
}
