//! Reading. It has connections of its own, so it neither waits for a write nor holds one up.

use std::sync::Arc;

use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode};
use tokio::sync::Semaphore;

use super::open::Files;
use super::{Store, StoreError};
use crate::base::error::Result;
use crate::base::files;

/// Each takes two open files.
const MAX_READERS: usize = 4;
/// SQLite's steps between two looks at whether a read is to be broken off.
const STEPS_BETWEEN_CHECKS: i32 = 100;
/// About half a millisecond.
const CHECKS_IN_A_QUICK_READ: usize = 100;

pub struct Readers {
    pub files: Arc<Files>,
    idle: Mutex<Vec<Connection>>,
    turns: Arc<Semaphore>,
}

impl Readers {
    pub fn new(files: Arc<Files>) -> Arc<Self> {
        Arc::new(Self { files, idle: Mutex::default(), turns: Semaphore::new(MAX_READERS).into() })
    }

    fn lend<T>(
        &self,
        job: impl FnOnce(&mut Connection) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let idle = || self.idle.lock();
        if !self.files.are_in_place() {
            return Err(StoreError::Removed);
        }
        let known = idle().pop();
        let mut db = known.map_or_else(|| self.files.connect(), Ok)?;
        let read = job(&mut db);
        idle().push(db);
        read
    }
}

impl Store {
    /// It is broken off if the future is dropped, as when a run's time is up.
    pub(super) async fn read<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Connection) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T> {
        let Some(readers) = self.0.readers.clone() else {
            return self.submit(|writer| unless(&mut writer.db, || false, job)).await;
        };
        let turn = readers.turns.clone().acquire_owned().await;
        let wanted = Arc::new(());
        let still_wanted = Arc::downgrade(&wanted);
        let reading = move || {
            let _turn = turn;
            Ok(readers.lend(|db| unless(db, move || still_wanted.strong_count() == 0, job)))
        };
        files::unblock(reading).await?.map_err(|failure| self.error(failure))
    }

    /// As [`read`](Self::read), for a job that is most often short and may be started twice. Its queries
    /// see one moment, and take the file's lock once.
    pub(super) async fn read_quickly<T: Send + 'static>(
        &self,
        job: impl Fn(&Connection) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T> {
        let mut checks = 0..CHECKS_IN_A_QUICK_READ;
        let takes_long = move || checks.next().is_none();
        let in_place = self
            .0
            .worker
            .idle_writer()
            .map(|mut writer| unless(&mut writer.db, takes_long, |db| in_snapshot(db, &job)));
        match in_place {
            Some(Err(StoreError::Sqlite(cause)))
                if matches!(
                    cause.sqlite_error_code(),
                    Some(ErrorCode::DatabaseBusy | ErrorCode::OperationInterrupted)
                ) => {}
            Some(done) => return done.map_err(|failure| self.error(failure)),
            None => {}
        }
        self.read(move |db| in_snapshot(db, job)).await
    }
}

/// Breaks the job off once `gives_up` says so.
fn unless<T>(
    db: &mut Connection,
    gives_up: impl FnMut() -> bool + Send + 'static,
    job: impl FnOnce(&Connection) -> Result<T, StoreError>,
) -> Result<T, StoreError> {
    db.progress_handler(STEPS_BETWEEN_CHECKS, Some(gives_up))?;
    let read = job(db);
    db.progress_handler(0, None::<fn() -> bool>)?;
    if !db.is_autocommit() {
        db.prepare_cached("ROLLBACK")?.execute([])?;
    }
    read
}

/// The rest of a read sees one moment of the store.
pub(super) fn in_snapshot<T>(
    db: &Connection,
    job: impl FnOnce(&Connection) -> Result<T, StoreError>,
) -> Result<T, StoreError> {
    db.prepare_cached("BEGIN DEFERRED")?.execute([])?;
    job(db)
}

#[cfg(test)]
mod tests {
    use super::super::RunFilter;
    use super::*;

    #[tokio::test]
    async fn a_read_that_nobody_waits_for_is_broken_off() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).await.unwrap();
        let endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n";
        for _ in 0..MAX_READERS {
            let reading =
                store.read(move |db| Ok(db.query_row(endless, [], |row| row.get::<_, i64>(0))?));
            tokio::time::timeout(std::time::Duration::from_millis(20), reading).await.unwrap_err();
        }
        assert_eq!(store.runs(RunFilter::default()).await.unwrap().len(), 0);
    }

    #[tokio::test]
    async fn a_read_that_takes_long_or_finds_the_writer_busy_leaves_the_callers_thread() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).await.unwrap();
        let count_to = |last: u32| {
            store.read_quickly(move |db| {
                let sql = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT ?1) SELECT count(*) FROM n";
                db.query_row(sql, [last], |_| Ok(()))?;
                Ok(std::thread::current().id())
            })
        };
        let caller = std::thread::current().id();
        assert_eq!(count_to(10).await.unwrap(), caller);
        assert_ne!(count_to(100_000).await.unwrap(), caller);
        let _stalled = store.stall();
        assert_ne!(count_to(10).await.unwrap(), caller);
    }
}
