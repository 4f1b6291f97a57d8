//! The entries that wait for review, across tenants.

use super::entries::{PARTITION_IS_SEEN, kept};
use super::{Entry, Store};
use crate::base::error::Result;
use crate::base::time;
use crate::storage::sql::{Db, Done, values};

/// One page of the entries that wait for review.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Quarantine {
    /// The newest first, each with its tenant.
    pub entries: Vec<(String, Entry)>,
    /// How many there are on all pages.
    pub count: u32,
    /// The `before` of the next page, if there is one.
    pub next: Option<i64>,
}

/// Its parameters are the present, and a tenant or the empty text for all.
fn waiting() -> String {
    format!(
        "entries WHERE (expires_us IS NULL OR expires_us > ?1) AND partition IN
            (SELECT key FROM partitions WHERE state = 'quarantined' AND (?2 = '' OR tenant = ?2) AND {PARTITION_IS_SEEN})"
    )
}

pub(super) fn count(db: &dyn Db, tenant: &str) -> Done<u32> {
    db.one(&format!("SELECT count(*) FROM {}", waiting()), values![time::now(), tenant])
}

impl Store {
    pub async fn quarantine(
        &self,
        tenant: Option<String>,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Quarantine> {
        let (tenant, before) = (tenant.unwrap_or_default(), before.unwrap_or(i64::MAX));
        let sql = format!("SELECT * FROM {} AND +key < ?3 ORDER BY +key DESC LIMIT ?4", waiting());
        self.read(move |db| {
            db.snapshot()?;
            let mut found =
                db.all(&sql, values![time::now(), tenant, before, limit.saturating_add(1)], kept)?;
            let next = found.get(limit).map(|it| it.key + 1);
            found.truncate(limit);
            let entries = found.into_iter().map(|it| (it.tenant, it.entry)).collect();
            Ok(Quarantine { entries, count: count(db, &tenant)?, next })
        })
        .await
    }
}
