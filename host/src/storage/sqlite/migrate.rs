//! Bringing a store's format up to date. Each step is one transaction.

use rusqlite::{Connection, Transaction};
use rusqlite_migration::{HookError, HookResult, M, Migrations};

use super::session::{Place, serve_keyed};
use crate::storage::sql::{Db, Done, Secret};

/// Puts every entry in an empty index. What an entry's words are is not the engine's to know.
pub type Reindex = fn(&dyn Db) -> Done;

pub fn to_latest(db: &mut Connection, reindex: Reindex) -> rusqlite_migration::Result<()> {
    let steps = vec![
        M::up(include_str!("format1.sql")),
        M::up_with_hook(include_str!("format2.sql"), move |tx| finish_format_2(tx, reindex)),
    ];
    Migrations::new(steps).to_latest(db)
}

fn finish_format_2(tx: &Transaction, reindex: Reindex) -> HookResult {
    let secret: [u8; 32] = rand::random();
    tx.execute("INSERT INTO settings VALUES ('secret', ?1)", [secret])?;
    serve_keyed(tx, Secret(Some(secret)))?;
    tx.execute_batch(
        "UPDATE runs SET tenant_key = keyed(tenant_key), user_key = keyed(user_key), thread_key = keyed(thread_key),
            request_key = keyed(request_key), request = keyed(request);
         UPDATE entries SET author = keyed(author) WHERE author IS NOT NULL;
         UPDATE departed SET name = keyed(name)",
    )?;
    // Format 1 had other stems, and folded case and accents otherwise.
    if tx.prepare("SELECT 1 FROM entries")?.exists([])? {
        tx.execute("INSERT INTO entry_words (entry_words) VALUES ('delete-all')", [])?;
        reindex(&Place::default().session(tx))
            .map_err(|cause| HookError::Hook(cause.to_string()))?;
        tx.execute("INSERT INTO entry_words (entry_words) VALUES ('optimize')", [])?;
    }
    Ok(())
}

/// Format 1 left stale bytes in its pages' free space, and only writing the file anew clears them.
pub fn wipe_old_pages(db: &Connection) -> rusqlite::Result<()> {
    if db.prepare("SELECT 1 FROM settings WHERE name = 'needs_vacuum'")?.exists([])? {
        db.execute_batch("VACUUM; DELETE FROM settings WHERE name = 'needs_vacuum'")?;
    }
    Ok(())
}
