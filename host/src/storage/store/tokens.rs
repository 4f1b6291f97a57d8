//! Users' tokens. Only a digest of each is kept, so a copy of the store gives none away.

use jiff::Timestamp;

use super::{Owner, Store, runs, sealing};
use crate::base::error::Result;
use crate::base::run_error::RunError;
use crate::base::secret::{Payload, Redacted};
use crate::base::time;
use crate::storage::sql::{Db, Done, StoreError, values};

impl Store {
    /// Also drops those that have expired.
    pub async fn add_token(
        &self,
        digest: [u8; 32],
        user: Owner,
        expires_at: Timestamp,
        scope: Redacted<Payload>,
        credentials: Option<Redacted<Vec<u8>>>,
    ) -> Result<()> {
        let sealing = self.0.sealing.clone();
        self.transact(move |tx| {
            sealing::check_once(tx, &sealing, &tx.holder()?)?;
            prune(tx)?;
            let Payload { shown, sealed, .. } = scope.get();
            let sql = "INSERT INTO tokens VALUES (?1, keyed(?2), keyed(?3), ?4, ?5, ?6, ?7)";
            let credentials = credentials.as_ref().map(|it| &it.get()[..]);
            tx.run(
                sql,
                values![
                    digest,
                    user.tenant,
                    user.user,
                    expires_at,
                    shown.get(),
                    sealed.as_deref(),
                    credentials
                ],
            )
        })
        .await
    }

    /// What a token allows and its sealed credentials, unless it has expired.
    pub async fn token(&self, digest: [u8; 32]) -> Result<Option<(Payload, Option<Vec<u8>>)>> {
        let sql =
            "SELECT data, sealed, credentials FROM tokens WHERE digest = ?1 AND expires_us > ?2";
        self.read_quickly(move |db| {
            db.first(sql, values![digest, time::now()], |row| {
                Ok((runs::payload(row)?, row.get("credentials")?))
            })
        })
        .await
    }
}

/// A request can take long enough for its token to expire, or its user to be forgotten.
pub(super) fn check(tx: &dyn Db, digest: [u8; 32]) -> Done {
    tx.must(
        "EXISTS (SELECT 1 FROM tokens WHERE digest = ?1 AND expires_us > ?2)",
        values![digest, time::now()],
        || {
            let what = "act once it has expired, or its user is forgotten".to_owned();
            StoreError::Refused(RunError::NotAllowed { what })
        },
    )
}

pub(super) fn prune(tx: &dyn Db) -> Done {
    let sql = "DELETE FROM tokens WHERE digest IN (SELECT digest FROM tokens WHERE expires_us <= ?1 /* FOR UPDATE SKIP LOCKED */)";
    tx.run(sql, values![time::now()])
}

/// Returns how many the user had.
pub(super) fn forget_user(tx: &dyn Db, user: Owner, dry_run: bool) -> Done<u32> {
    const THEIRS: &str = "FROM tokens WHERE user_key = keyed(?1) AND tenant_key = keyed(?2)";
    let count = tx.one(&format!("SELECT count(*) {THEIRS}"), values![user.user, user.tenant])?;
    if !dry_run {
        tx.run(&format!("DELETE {THEIRS}"), values![user.user, user.tenant])?;
    }
    Ok(count)
}
