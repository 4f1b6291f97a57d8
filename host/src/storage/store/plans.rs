//! What `planned` needs from other runs: the entries that they used, the plan that they share, and what they read.

use super::runs::THE_RUN;
use super::{Owner, Store, runs};
use crate::base::error::{Error, Result};
use crate::base::secret::{Payload, Redacted};
use crate::storage::record::Row;
use crate::storage::sql::{Db, Done, Weight, owned, values};

/// One use of a plan's entry.
#[derive(Clone, Copy)]
pub struct PlanUse {
    /// A digest of the entry, and of the runs that share it.
    pub entry: [u8; 32],
    /// The digest of the token that brought the plan.
    pub token: Option<[u8; 32]>,
}

pub(super) fn uses(db: &dyn Db, entry: &[u8; 32]) -> Done<u32> {
    db.one("SELECT count(*) FROM plan_uses WHERE entry = keyed(?1)", values![entry])
}

/// An expired token's uses are gone, so its plan would seem unused.
fn check_token(tx: &dyn Db, token: Option<[u8; 32]>) -> Done {
    token.into_iter().try_for_each(|token| {
        tx.must(
            "EXISTS (SELECT 1 FROM tokens WHERE digest = ?1 /* FOR KEY SHARE */)",
            values![token],
            || Error::Host("the token that brought the run's plan has expired".to_owned()).into(),
        )
    })
}

pub(super) fn note_use(tx: &dyn Db, run: &str, PlanUse { entry, token }: PlanUse) -> Done {
    check_token(tx, token)?;
    let sql =
        format!("INSERT INTO plan_uses VALUES (keyed(?2), iif(?3 IS NULL, {THE_RUN}, NULL), ?3)");
    tx.run(&sql, values![run, entry, token])
}

fn shared(db: &dyn Db, request: [u8; 32]) -> Done<Option<Payload>> {
    db.first(
        "SELECT data, sealed FROM shared_plans WHERE request = keyed(?1)",
        values![request],
        runs::payload,
    )
}

impl Store {
    /// `request` is a digest of a goal, and of the runs that share its plan.
    pub async fn shared_plan(&self, request: [u8; 32]) -> Result<Option<Payload>> {
        self.read_quickly(move |db| shared(db, request)).await
    }

    /// Returns the plan that stands, which is another run's if that was first.
    pub async fn share_plan(
        &self,
        request: [u8; 32],
        run_id: &str,
        token: Option<[u8; 32]>,
        plan: Redacted<Payload>,
    ) -> Result<Option<Payload>> {
        let run_id = run_id.to_owned();
        self.write(Weight::Large, move |tx| {
            check_token(tx, token)?;
            let sql = "INSERT INTO shared_plans SELECT keyed(?1), iif(?3 IS NULL, key, NULL), ?3, ?4, ?5 FROM runs WHERE id = ?2 AND NOT erased
                ON CONFLICT DO NOTHING";
            let Payload { shown, sealed, .. } = plan.get();
            tx.run(sql, values![request, run_id, token, shown.get(), sealed.as_deref()])?;
            shared(tx, request)
        })
        .await
    }

    /// The latest of the owner's runs before this one, the oldest first, each with its id and the records of what it
    /// was asked, called and read. With no thread, they are from all of the user's.
    pub async fn runs_before(
        &self,
        run_id: &str,
        owner: Owner,
        limit: usize,
    ) -> Result<Vec<(String, Vec<Row<Payload>>)>> {
        let run_id = run_id.to_owned();
        self.read(move |db| {
            let (whose, key) = if owner.thread.is_some() {
                ("thread_key = keyed(?4) AND user_key IS keyed(?3)", "key /* + 0 */")
            } else {
                ("user_key = keyed(?3)", "key")
            };
            let earlier = format!(
                "SELECT key, id FROM runs WHERE {whose} AND tenant_key = keyed(?2) AND NOT erased
                    AND (eval_case IS NULL) = (SELECT eval_case IS NULL FROM runs WHERE id = ?1)
                    AND {key} < (SELECT key FROM runs WHERE id = ?1) ORDER BY {key} DESC LIMIT ?5"
            );
            let records = "SELECT * FROM whole_records WHERE run = ?1 AND type IN
                    ('run_started', 'decision', 'plan_made', 'policy_decision', 'tool_result', 'question_answered') ORDER BY seq";
            let values = values![run_id, owner.tenant, owner.user, owner.thread, limit];
            let found = db.all(&earlier, values, |row| Ok((owned![row.get::<i64>(0)?], row.get::<String>(1)?)))?;
            let (keys, ids): (Vec<_>, Vec<_>) = found.into_iter().rev().unzip();
            Ok(ids.into_iter().zip(db.all_for_each(records, &keys, runs::record)?).collect())
        })
        .await
    }
}
