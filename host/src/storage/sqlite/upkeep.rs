//! Looking after the file: whether it takes writes, clearing what was deleted, and merging the index.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rusqlite::Connection;

use super::{Sqlite, migrate, wipe};
use crate::storage::sql::{Db, Done, LOCK_PATIENCE, Patience, StoreError, Weight, values};

/// What a health check must get onto a disk that has failed a write. A small one may still fit.
const HEALTH_BYTES: u32 = 256 << 10;
const WAIT_IN_A_TRY: Duration = Duration::from_millis(20);
const WAIT_BETWEEN_TRIES: Duration = Duration::from_millis(100);
/// How long another process may go on reading, as a backup does, before an erasure gives up on the WAL.
const READER_PATIENCE: Duration = Duration::from_mins(10);
const PAGES_MERGED_AT_ONCE: i64 = 200;

impl Sqlite {
    /// Fails while the store is full, locked or removed.
    pub async fn check_health(&self, patience: Patience) -> Done {
        let flags = self.worker.flags.clone();
        let has_failed = flags.disk_has_failed.load(Ordering::Relaxed);
        let write = move |tx: &dyn Db| {
            let sql = "UPDATE settings SET value = randomblob(?1) WHERE name = 'health'";
            tx.run(sql, values![if has_failed { HEALTH_BYTES } else { 8 }])
        };
        let healed = move |done: &Done| {
            flags.disk_has_failed.fetch_and(!(has_failed && done.is_ok()), Ordering::Relaxed);
        };
        self.queue(Weight::Large, patience, write, healed).await
    }

    /// Moves the WAL into the file, which [wipes](wipe) each page, and empties it. That can't be done while
    /// another process reads it, and runs go on between the tries.
    pub async fn sweep(&self) -> Done {
        self.submit(|writer| {
            let (pages, page_bytes): (i64, i64) = writer.db.query_row(
                "SELECT page_count, page_size FROM pragma_page_count, pragma_page_size",
                [],
                |row| row.try_into(),
            )?;
            if pages * page_bytes >= wipe::MAX_WIPED_BYTES
                || page_bytes != i64::from(wipe::PAGE_BYTES)
            {
                writer.db.execute_batch("VACUUM")?;
            }
            Ok(migrate::wipe_old_pages(&writer.db)?)
        })
        .await?;
        // Not on the connection that writes: another's checkpoint has that drop the pages that it has cached.
        let empty_the_wal = |db: &Connection| {
            let is_busy = |mode| {
                db.query_row(&format!("PRAGMA wal_checkpoint({mode})"), [], |row| {
                    row.get::<_, bool>(0)
                })
            };
            db.busy_timeout(WAIT_IN_A_TRY)?;
            let is_busy = is_busy("PASSIVE").and_then(|_| is_busy("TRUNCATE"));
            db.busy_timeout(LOCK_PATIENCE)?;
            Ok(!is_busy?)
        };
        let started = Instant::now();
        while !self.with_a_reader(empty_the_wal).await? {
            if started.elapsed() > READER_PATIENCE {
                return Err(StoreError::engine("another process is reading it"));
            }
            tokio::time::sleep(WAIT_BETWEEN_TRIES).await;
        }
        Ok(())
    }

    /// As FTS5's manual has it: a negative count begins to merge all pieces, and a positive one goes on.
    /// Others can write in each `pause`.
    pub async fn merge_index(&self, pause: Duration) -> Done {
        let merge = |pages: i64| {
            self.write(move |tx| {
                let changes = || tx.one::<i64>("SELECT total_changes()", &[]);
                let before = changes()?;
                tx.run(
                    "INSERT INTO entry_words (entry_words, rank) VALUES ('merge', ?1)",
                    values![pages],
                )?;
                Ok(changes()? - before >= 2)
            })
        };
        let mut pages = -PAGES_MERGED_AT_ONCE;
        while merge(pages).await? {
            pages = PAGES_MERGED_AT_ONCE;
            tokio::time::sleep(pause).await;
        }
        Ok(())
    }
}
