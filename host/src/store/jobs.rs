//! The ways to ask the store for something: reads, writes, and an operator's transactions.

use std::sync::Arc;

use futures_util::future::{Either, ready};
use rusqlite::Connection;
use tokio::sync::oneshot;

use super::{Store, batch};
use crate::error::{Error, Result};

/// SQLite's steps between two looks at whether a read is to be broken off.
const STEPS_BETWEEN_CHECKS: i32 = 100;
/// About half a millisecond.
const CHECKS_IN_A_QUICK_READ: usize = 100;

/// Lets a job use `?` on both SQLite's errors and its own.
pub(super) enum Failure {
    Sqlite(rusqlite::Error),
    Ours(Error),
    /// Rolls back a claim that must wait for its turn.
    ThreadBusy,
}

impl From<rusqlite::Error> for Failure {
    fn from(error: rusqlite::Error) -> Self {
        Self::Sqlite(error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Ours(error)
    }
}

impl Store {
    /// An operator's change: all or nothing, and on disk before it is acknowledged.
    pub(super) async fn transact<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T> {
        self.submit(|db| batch::transact(db, true, work)).await
    }

    /// A job that writes nothing. It is broken off if the future is dropped, as when a run's time is
    /// up, so that a slow search holds up no other run.
    pub(super) async fn read<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Connection) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T> {
        let (_wanted, is_unwanted) = interest();
        self.submit(move |db| unless(db, is_unwanted, job)).await
    }

    /// As [`read`](Self::read), for a job that is most often short and may be started twice. Its queries
    /// see one moment, and take the file's lock once.
    pub(super) async fn read_quickly<T: Send + 'static>(
        &self,
        job: impl Fn(&Connection) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T> {
        let mut checks = 0..CHECKS_IN_A_QUICK_READ;
        let takes_long = move || checks.next().is_none();
        if let Some(done) =
            self.0.worker.try_now(|db| in_snapshot(db, |db| unless(db, takes_long, &job)))
        {
            return done.map_err(|failure| self.error(failure));
        }
        let (_wanted, is_unwanted) = interest();
        self.submit(move |db| in_snapshot(db, |db| unless(db, is_unwanted, job))).await
    }

    /// Queues the job at once. It runs even if the future is dropped, so a write is never half done.
    pub(super) fn submit<T, F>(&self, job: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Connection) -> Result<T, Failure> + Send + 'static,
    {
        let (reply, replied) = oneshot::channel();
        self.0.worker.give(move |db| drop(reply.send(job(db))));
        let store = self.clone();
        async move {
            let stopped = |_| store.unusable(&"its thread has stopped");
            replied.await.map_err(stopped)?.map_err(|failure| store.error(failure))
        }
    }

    /// As [`submit`](Self::submit), for one transaction. If it `is_small`, it may be tried twice.
    pub(super) fn submit_write<T, F>(
        &self,
        is_small: bool,
        job: F,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Fn(&mut Connection) -> Result<T, Failure> + Send + 'static,
    {
        match is_small.then(|| self.0.worker.try_now(&job)).flatten() {
            Some(done) => Either::Left(ready(done.map_err(|failure| self.error(failure)))),
            None => Either::Right(self.submit(job)),
        }
    }

    /// Keeps the store's thread busy until the result is dropped.
    #[cfg(test)]
    pub fn stall(&self) -> impl Sized + use<> {
        let (release, released) = std::sync::mpsc::channel::<()>();
        self.0.worker.give(move |_| released.recv().unwrap_or_default());
        release
    }

    fn error(&self, failure: Failure) -> Error {
        match failure {
            Failure::Sqlite(cause) => self.unusable(&cause),
            Failure::Ours(error) => error,
            Failure::ThreadBusy => self.unusable(&"the thread is busy"),
        }
    }

    fn unusable(&self, cause: &dyn std::fmt::Display) -> Error {
        Error::host(format_args!("use the store in {}", self.0.folder.display()), cause)
    }
}

/// Something to hold while a job's result is wanted, and a test of whether it has been let go.
fn interest() -> (Arc<()>, impl Fn() -> bool + Send + 'static) {
    let wanted = Arc::new(());
    let still_wanted = Arc::downgrade(&wanted);
    (wanted, move || still_wanted.strong_count() == 0)
}

/// Breaks the job off once `gives_up` says so.
fn unless<T>(
    db: &mut Connection,
    gives_up: impl FnMut() -> bool + Send + 'static,
    job: impl FnOnce(&Connection) -> Result<T, Failure>,
) -> Result<T, Failure> {
    db.progress_handler(STEPS_BETWEEN_CHECKS, Some(gives_up))?;
    let read = job(db);
    db.progress_handler(0, None::<fn() -> bool>)?;
    read
}

fn in_snapshot<T>(
    db: &mut Connection,
    job: impl FnOnce(&mut Connection) -> Result<T, Failure>,
) -> Result<T, Failure> {
    db.prepare_cached("BEGIN DEFERRED")?.execute([])?;
    let read = job(db);
    if !db.is_autocommit() {
        db.prepare_cached("ROLLBACK")?.execute([])?;
    }
    read
}

#[cfg(test)]
mod tests {
    use super::super::{RunFilter, open};
    use super::*;

    #[tokio::test]
    async fn a_read_that_nobody_waits_for_is_broken_off() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).await.unwrap();
        let endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n";
        let reading =
            store.read(move |db| Ok(db.query_row(endless, [], |row| row.get::<_, i64>(0))?));
        tokio::time::timeout(std::time::Duration::from_millis(20), reading).await.unwrap_err();
        assert_eq!(store.runs(RunFilter::default()).await.unwrap().len(), 0);
    }

    #[tokio::test]
    async fn a_job_that_would_wait_or_take_long_leaves_the_callers_thread() {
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

        let other = Connection::open(folder.path().join(open::FILE_NAME)).unwrap();
        other.execute_batch("BEGIN IMMEDIATE").unwrap();
        let writing = store.submit_write(true, |db| {
            batch::transact(db, false, |_| Ok(std::thread::current().id()))
        });
        other.execute_batch("COMMIT").unwrap();
        assert_ne!(writing.await.unwrap(), caller);
        assert_ne!(count_to(100_000).await.unwrap(), caller);
    }

    #[tokio::test]
    async fn the_wal_starts_afresh_under_commits_that_never_pause() {
        let parent = tempfile::tempdir().unwrap();
        let [first, second] = ["first", "second"].map(|name| parent.path().join(name));
        // A store that is moved has a path that leads nowhere, as after a change of working directory.
        for (opened, then) in [(&first, &first), (&first, &second)] {
            let store = Store::open(opened).await.unwrap();
            std::fs::rename(opened, then).unwrap();
            let rewrite = "INSERT OR REPLACE INTO components VALUES ('', randomblob(200000))";
            for _ in 0..1000 {
                store.submit_write(true, |db| Ok(db.execute(rewrite, [])?)).await.unwrap();
            }
            let wal = then.join(format!("{}-wal", open::FILE_NAME));
            assert!(wal.metadata().unwrap().len() < 100 << 20);
        }
    }
}
