//! Agents, kept by digest, so that a run can go on and be replayed after its file has changed.

use std::sync::Arc;

use rusqlite::OptionalExtension;

use super::Store;
use super::jobs::Weight;
use crate::base::error::{Error, Result};

impl Store {
    pub async fn keep_component(&self, digest: &str, wasm: Arc<[u8]>) -> Result<()> {
        let (wanted, digest) = (digest.to_owned(), digest.to_owned());
        let is_kept = self.read_quickly(move |db| {
            Ok(db
                .prepare_cached("SELECT 1 FROM components WHERE digest = ?1")?
                .exists([&wanted])?)
        });
        // Looking first spares the write lock, and copying the bytes, nearly every time.
        if !is_kept.await? {
            let sql = "INSERT OR IGNORE INTO components VALUES (?1, ?2)";
            self.write(Weight::Large, move |tx| Ok(tx.execute(sql, (&digest, &*wasm))?)).await?;
        }
        Ok(())
    }

    pub async fn component(&self, digest: &str) -> Result<Vec<u8>> {
        let digest = digest.to_owned();
        self.read(move |db| {
            let wasm =
                db.query_row("SELECT wasm FROM components WHERE digest = ?1", [&digest], |row| {
                    row.get(0)
                });
            Ok(wasm
                .optional()?
                .ok_or_else(|| Error::Host(format!("the store has lost the component {digest}")))?)
        })
        .await
    }
}
