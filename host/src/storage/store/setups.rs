//! A run's *setup*: its tools and versions. They are the end of its first record, and each set is stored once.

use serde_json::value::RawValue;

use super::Store;
use crate::base::error::Result;
use crate::base::secret::{Parts, Payload};
use crate::storage::sql::{Db, Done, Row, StoreError, Weight, values};

pub(super) const KEEP: &str = "INSERT INTO setups VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING";
const UNUSED: &str =
    "setups WHERE digest IN (SELECT digest FROM setups EXCEPT SELECT setup FROM runs)";

pub(super) fn keep(tx: &dyn Db, Parts { common, digest, .. }: &Parts) -> Done {
    tx.run(KEEP, values![*digest, common.shown.get(), common.sealed.as_deref()])
}

/// `row` is of the view `whole_records`.
pub(super) fn joined(own: Payload, row: Row) -> Done<Payload> {
    let Some(digest) = row.get("setup")? else { return Ok(own) };
    let common =
        Payload::new(row.json::<Box<RawValue>>("setup_data")?.into(), row.get("setup_sealed")?);
    Payload::of_parts(Parts { own, common, digest })
        .ok_or_else(|| StoreError::engine("the first record of one of its runs is damaged"))
}

impl Store {
    pub(super) async fn drop_unused_setups(&self) -> Result<()> {
        if self.read(|db| db.has(UNUSED, &[])).await? {
            // Alone, or a run that is beginning could count on one that goes.
            self.write(Weight::Alone, |tx| tx.run(&format!("DELETE FROM {UNUSED}"), &[])).await?;
        }
        Ok(())
    }
}
