//! What users and tenants have used of their budgets. It is kept apart from their runs, so pruning frees none.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::{Owner, Store};
use crate::base::error::Result;
use crate::base::manifest::{Allowance, Breach, Limit, Manifest, Price};
use crate::base::time;
use crate::storage::record::Usage;
use crate::storage::sql::{Db, Done, Lock, values};

/// So that a check reads at most this many rows. What is used in one slot is freed together, with its last use.
const SLOTS_IN_A_WINDOW: i64 = 100;

/// A manifest's budgets.
pub struct Budgets {
    allowances: Vec<(Limit, Allowance)>,
    price: Option<Price>,
}

/// The budgets that one run draws on.
#[derive(Clone)]
pub struct Account {
    pub budgets: Arc<Budgets>,
    pub owner: Owner,
}

/// A budget that is used up.
#[derive(Debug)]
pub struct Overrun {
    pub breach: Breach,
    pub retry_after: Duration,
}

#[derive(Default)]
struct Used {
    runs: i64,
    tokens: usize,
    cost: f64,
}

impl Budgets {
    pub fn of(manifest: &Manifest) -> Option<Arc<Self>> {
        let allowances: Vec<_> =
            manifest.budgets.each().map(|(limit, it)| (limit, *it.get_ref())).collect();
        (!allowances.is_empty()).then(|| Arc::new(Self { allowances, price: manifest.price() }))
    }

    /// A child keeps to its own and to its parent's.
    pub fn both(own: Option<Arc<Self>>, parents: Option<Arc<Self>>) -> Option<Arc<Self>> {
        let (Some(one), Some(other)) = (&own, &parents) else { return own.or(parents) };
        let allowances = [&one.allowances[..], &other.allowances].concat();
        Some(Arc::new(Self { allowances, price: one.price.or(other.price) }))
    }
}

impl Used {
    /// The part of the allowance that this leaves no room in.
    fn exhausts(&self, allowance: &Allowance) -> Option<String> {
        let runs = allowance.runs.filter(|max| self.runs >= i64::from(*max));
        let tokens = allowance.tokens.filter(|max| self.tokens >= *max);
        let cost = allowance.cost.filter(|max| self.cost >= max.0);
        let runs = runs.map(|max| format!("runs = {max}"));
        runs.or(tokens.map(|max| format!("tokens = {max}")))
            .or(cost.map(|max| format!("cost = {}", max.0)))
    }
}

impl Store {
    /// For a run that is under way, which a count of runs does not stop.
    pub async fn overrun(&self, account: Account) -> Result<Option<Overrun>> {
        self.read_quickly(move |db| account.overrun(db, false)).await
    }
}

impl Account {
    /// Each budget that applies, with the `user_key` of its rows. A run with no user has only its tenant's.
    fn each(&self) -> impl Iterator<Item = (Limit, Allowance, Option<[u8; 16]>)> {
        self.budgets.allowances.iter().filter_map(|&(limit, allowance)| match limit {
            Limit::UserBudget => Some((limit, allowance, Some(self.owner.user?))),
            _ => Some((limit, allowance, None)),
        })
    }

    /// Counts a new run, unless a budget has no room for it.
    pub(super) fn admit(&self, tx: &dyn Db) -> Done<Option<Overrun>> {
        let of_budget = |(.., user): (_, _, Option<[u8; 16]>)| {
            Lock::on("budget", &[&self.owner.tenant, &user.unwrap_or_default()])
        };
        tx.lock(&self.each().map(of_budget).collect::<Vec<_>>())?;
        let overrun = self.overrun(tx, true)?;
        if overrun.is_none() {
            self.charge(tx, 1, Usage::default())?;
        }
        Ok(overrun)
    }

    /// Of several, the one that lasts longest.
    fn overrun(&self, db: &dyn Db, is_new: bool) -> Done<Option<Overrun>> {
        let slots = "SELECT last_us, runs, tokens, cost FROM spending
            WHERE tenant_key = keyed(?1) AND user_key = ?2 AND last_us > ?3 ORDER BY slot_us DESC";
        let (now, mut overruns) = (time::now(), Vec::new());
        for (limit, allowance, user) in self.each() {
            let allowance = Allowance { runs: allowance.runs.filter(|_| is_new), ..allowance };
            let (whose, since) = (user_key(db, user), allowance.window.before(now));
            // From the newest back. There is room again once the slot that fills the budget has left the window.
            let (mut used, mut last) = (Used::default(), now);
            db.all(slots, values![self.owner.tenant, whose, since], |row| {
                if used.exhausts(&allowance).is_none() {
                    last = row.get(0)?;
                    used.runs += row.get::<i64>(1)?;
                    used.tokens = used.tokens.saturating_add(row.get(2)?);
                    used.cost += row.get::<f64>(3)?;
                }
                Ok(())
            })?;
            overruns.extend(used.exhausts(&allowance).map(|part| {
                Overrun {
                    breach: Breach { limit, value: format!("{part} in {}", allowance.window) },
                    retry_after: allowance
                        .window
                        .after(last)
                        .duration_since(time::now())
                        .try_into()
                        .unwrap_or_default(),
                }
            }));
        }
        Ok(overruns.into_iter().max_by_key(|it| it.retry_after))
    }

    pub(super) fn charge(&self, tx: &dyn Db, runs: u32, usage: Usage) -> Done {
        let add = "INSERT INTO spending VALUES (keyed(?1), ?2, ?3, ?4, ?5, ?6, ?7, ?8)
            ON CONFLICT (tenant_key, user_key, slot_us) DO UPDATE SET last_us = ?4, counts_until_us = ?5,
                runs = spending.runs + ?6, tokens = spending.tokens + ?7, cost = spending.cost + ?8";
        let tidy = "DELETE FROM spending WHERE tenant_key = keyed(?1) AND user_key = ?2
            AND slot_us < ?3 AND last_us < ?3 AND counts_until_us < ?4";
        let cost = usage.cost_at(self.budgets.price).unwrap_or(0.0);
        // A server's count may be anything, and a slot's sum must not overflow.
        let (time, tokens) = (time::now(), u32::try_from(usage.total()).unwrap_or(u32::MAX));
        // A child may have two budgets for one user or tenant, and both read the same rows.
        let mut windows = BTreeMap::<_, Vec<_>>::new();
        self.each().for_each(|(_, it, user)| windows.entry(user).or_default().push(it.window));
        for (user, mut windows) in windows {
            windows.sort_by_key(|it| it.after(time));
            let (shortest, longest) = (windows[0], windows[windows.len() - 1]);
            let [since, now, soonest, until] =
                [longest.before(time), time, shortest.after(time), longest.after(time)]
                    .map(Timestamp::as_microsecond);
            let slot = now - now % ((soonest - now) / SLOTS_IN_A_WINDOW).max(1);
            let user = user_key(tx, user);
            tx.run(tidy, values![self.owner.tenant, user, since, now])?;
            tx.run(add, values![self.owner.tenant, user, slot, now, until, runs, tokens, cost])?;
        }
        Ok(())
    }
}

fn user_key(db: &dyn Db, user: Option<[u8; 16]>) -> Vec<u8> {
    user.map(|it| db.secret().key(&it)).unwrap_or_default()
}

/// Today's budgets reach back to `counted_since`.
pub(super) fn prune(tx: &dyn Db, counted_since: Timestamp) -> Done {
    tx.run(
        "DELETE FROM spending WHERE counts_until_us < ?1 AND last_us < ?2",
        values![time::now(), counted_since],
    )
}

/// The tenant's own rows stay.
pub(super) fn forget_user(tx: &dyn Db, user: Owner) -> Done {
    let sql = "DELETE FROM spending WHERE tenant_key = keyed(?1) AND user_key = keyed(?2)";
    tx.run(sql, values![user.tenant, user.user])
}
