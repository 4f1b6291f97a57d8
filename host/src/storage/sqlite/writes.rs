//! Handing writes to the one connection that makes them.

use futures_util::future::{Either, ready};
use rusqlite::Connection;
use tokio::sync::oneshot;

use super::writer::Writer;
use super::{Sqlite, open, worker};
use crate::storage::sql::{Db, Done, LOCK_PATIENCE, Owed, Patience, StoreError, Ticket, Weight};

impl Sqlite {
    /// Queues one transaction at once, so they are made in the order of the calls. It is made even if
    /// the future is dropped, and `ended` is then called before the next one begins.
    pub fn queue<T, W, E>(
        &self,
        weight: Weight,
        patience: Patience,
        work: W,
        ended: E,
    ) -> impl Future<Output = Done<T>> + use<T, W, E>
    where
        T: Send + 'static,
        W: FnOnce(&dyn Db) -> Done<T> + Send + 'static,
        E: FnOnce(&Done<T>) + Send + 'static,
    {
        let place = self.place.clone();
        let work = move |tx: &Connection| work(&place.session(tx));
        if weight == Weight::Small
            && let Some(mut writer) = self.worker.idle_writer()
            && writer.try_begin().unwrap_or(false)
        {
            let done = writer.finish(work);
            ended(&done);
            return Either::Left(ready(done));
        }
        let ((reply, replied), ticket) = (oneshot::channel(), Ticket::default());
        let (own, until) = (ticket.clone(), patience.until);
        self.worker.give(move |writer| {
            let done = writer.transact(weight >= Weight::Synced, until, &own, work);
            ended(&done);
            drop(reply.send(done));
        });
        Either::Right(ticket.wait(patience, replied))
    }

    pub(super) async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Db) -> Done<T> + Send + 'static,
    ) -> Done<T> {
        self.queue(Weight::Large, Patience::of(LOCK_PATIENCE), work, |_| ()).await
    }

    pub fn owe(&self, change: Owed) {
        self.worker.give(|writer| {
            writer.owed.push(change);
            worker::pay(writer);
        });
    }

    /// Ends once what is queued is done, and what is owed has been tried.
    pub async fn pay_what_is_owed(&self) {
        drop(self.submit(|writer| Ok(worker::pay(writer))).await);
    }

    /// Has the store's thread do what a process's first commit would wait for.
    pub fn warm_up(&self) {
        self.worker.give(|writer| {
            drop(writer.place.session(&writer.db).holder());
            open::start_wal(&writer.db);
        });
    }

    /// For what can't be in a transaction.
    pub(super) async fn submit<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Writer) -> Done<T> + Send + 'static,
    ) -> Done<T> {
        let (reply, replied) = oneshot::channel();
        self.worker.give(move |writer| drop(reply.send(job(writer))));
        replied.await.map_err(|_| StoreError::engine("its thread has stopped"))?
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    impl Sqlite {
        /// Keeps the store's thread busy until the result is dropped.
        pub fn stall(&self) -> std::sync::mpsc::Sender<()> {
            let (release, released) = std::sync::mpsc::channel();
            self.worker.give(move |_| released.recv().unwrap_or_default());
            release
        }
    }

    async fn empty() -> (tempfile::TempDir, Sqlite) {
        let folder = tempfile::tempdir().unwrap();
        let store = Sqlite::open(folder.path(), |_| Ok(())).await.unwrap();
        (folder, store)
    }

    #[tokio::test]
    async fn a_write_that_would_wait_leaves_the_callers_thread() {
        let (folder, store) = empty().await;
        let write = || {
            let thread = |_: &dyn Db| Ok(std::thread::current().id());
            store.queue(Weight::Small, Patience::of(LOCK_PATIENCE), thread, |_| ())
        };
        let caller = Some(std::thread::current().id());
        assert_eq!(write().await.ok(), caller);

        let other = Connection::open(folder.path().join(open::FILE_NAME)).unwrap();
        other.execute_batch("BEGIN IMMEDIATE").unwrap();
        let writing = write();
        other.execute_batch("COMMIT").unwrap();
        assert!(writing.await.is_ok_and(|thread| Some(thread) != caller));
    }

    #[tokio::test]
    async fn a_write_that_is_answered_with_an_error_is_never_made() {
        let (_folder, store) = empty().await;
        let (stalled, insert) = (store.stall(), "INSERT INTO components VALUES ('', x'00')");
        let write = move |tx: &dyn Db| tx.change(insert, &[]);
        let written = store.queue(Weight::Small, Patience::of(Duration::ZERO), write, |_| ());
        assert!(written.await.is_err());
        drop(stalled);
        assert_eq!(store.write(write).await.unwrap(), 1);
    }

    #[tokio::test]
    async fn the_wal_starts_afresh_under_commits_that_never_pause() {
        let (folder, store) = empty().await;
        let rewrite = |tx: &dyn Db| {
            tx.run("INSERT OR REPLACE INTO components VALUES ('', randomblob(200000))", &[])
        };
        for _ in 0..1000 {
            store.queue(Weight::Small, Patience::of(LOCK_PATIENCE), rewrite, |_| ()).await.unwrap();
        }
        let wal = folder.path().join(format!("{}-wal", open::FILE_NAME));
        assert!(wal.metadata().unwrap().len() < 100 << 20);
    }
}
