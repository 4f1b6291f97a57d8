//! The ways to give a job to a store's engine. Unless its error says otherwise, a write that fails was not made, and never will be.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::Either;

use super::{Engine, Store};
use crate::base::error::{Error, Result};
use crate::storage::postgres::Lane;
use crate::storage::sql::{
    Db, Done, LOCK_PATIENCE, Patience, STOP_GRACE, Secret, StoreError, Value, Weight,
};

/// A health check fails if a write takes longer than this.
const HEALTH_PATIENCE: Duration = Duration::from_secs(2);
/// How long one transaction of long work holds its locks.
pub const TURN: Duration = Duration::from_millis(40);
/// Longer than other processes take between two tries at SQLite's lock.
const PAUSE: Duration = Duration::from_millis(4);

impl Store {
    /// An operator's change: all or nothing, and on disk before it is acknowledged.
    pub(super) async fn transact<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Db) -> Done<T> + Send + 'static,
    ) -> Result<T> {
        self.write(Weight::Synced, work).await
    }

    pub(super) async fn write<T: Send + 'static>(
        &self,
        weight: Weight,
        work: impl FnOnce(&dyn Db) -> Done<T> + Send + 'static,
    ) -> Result<T> {
        let written = self.queue((weight, None), Patience::of(LOCK_PATIENCE), work, |_| ());
        written.await.map_err(|failure| self.error(failure))
    }

    /// Queues one transaction at once. Those of one lane are made in the order of the calls. It is made even
    /// if the future is dropped, and `ended` is then called before the lane's next one begins.
    pub(super) fn queue<T, W, E>(
        &self,
        (weight, lane): (Weight, Option<&Lane>),
        patience: Patience,
        work: W,
        ended: E,
    ) -> impl Future<Output = Done<T>> + use<T, W, E>
    where
        T: Send + 'static,
        W: FnOnce(&dyn Db) -> Done<T> + Send + 'static,
        E: FnOnce(&Done<T>) + Send + 'static,
    {
        match &self.0.engine {
            Engine::Sqlite(it) => Either::Left(it.queue(weight, patience, work, ended)),
            Engine::Postgres(it) => Either::Right(it.queue((weight, lane), patience, work, ended)),
        }
    }

    /// It is broken off if the future is dropped, as when a run's time is up.
    pub(super) async fn read<T: Send + 'static>(
        &self,
        job: impl FnOnce(&dyn Db) -> Done<T> + Send + 'static,
    ) -> Result<T> {
        let done = match &self.0.engine {
            Engine::Sqlite(it) => it.read(job).await,
            Engine::Postgres(it) => it.read(job).await,
        };
        done.map_err(|failure| self.error(failure))
    }

    /// As [`read`](Self::read), for a job that is most often short and may be started twice.
    pub(super) async fn read_quickly<T: Send + 'static>(
        &self,
        job: impl Fn(&dyn Db) -> Done<T> + Send + 'static,
    ) -> Result<T> {
        let done = match &self.0.engine {
            Engine::Sqlite(it) => it.read_quickly(job).await,
            Engine::Postgres(it) => it.read(job).await,
        };
        done.map_err(|failure| self.error(failure))
    }

    /// The first column of each row.
    pub(super) async fn keys(&self, sql: String, values: Vec<Value<'static>>) -> Result<Vec<i64>> {
        self.read(move |db| db.column(&sql, &values)).await
    }

    /// One transaction of long work, after a pause in which others can write.
    pub(super) async fn take_a_turn<T: Send + 'static>(
        &self,
        weight: Weight,
        work: impl FnOnce(&dyn Db) -> Done<T> + Send + 'static,
    ) -> Result<T> {
        tokio::time::sleep(PAUSE).await;
        self.write(weight, work).await
    }

    /// Does `work` for each key, in short transactions so that runs go on beside it, and adds up what it returns.
    pub(super) async fn in_turns<K: Send + 'static>(
        &self,
        weight: Weight,
        keys: Vec<K>,
        work: impl Fn(&dyn Db, K) -> Done<usize> + Send + Sync + 'static,
    ) -> Result<usize> {
        let (work, mut rest, mut total) = (Arc::new(work), keys.into_iter(), 0);
        while rest.len() > 0 {
            let work = work.clone();
            let turn = move |tx: &dyn Db| {
                let started = Instant::now();
                while started.elapsed() < TURN
                    && let Some(key) = rest.next()
                {
                    total += work(tx, key)?;
                }
                Ok((rest, total))
            };
            (rest, total) = self.take_a_turn(weight, turn).await?;
        }
        Ok(total)
    }

    /// Makes a change as soon as the store takes writes, however long that is from now.
    pub(super) fn owe(
        &self,
        lane: Option<&Lane>,
        change: impl Fn(&dyn Db) -> Done + Send + 'static,
    ) {
        match &self.0.engine {
            Engine::Sqlite(it) => it.owe(Box::new(change)),
            Engine::Postgres(it) => it.owe(lane, Box::new(change)),
        }
    }

    /// Gives what is owed a moment to be stored, since a read does not wait for it.
    pub async fn pay_what_is_owed(&self) {
        let caught_up = match &self.0.engine {
            Engine::Sqlite(it) => Either::Left(it.pay_what_is_owed()),
            Engine::Postgres(it) => Either::Right(it.pay_what_is_owed()),
        };
        drop(tokio::time::timeout(STOP_GRACE, caught_up).await);
    }

    /// Does now what a process's first commit would wait for. From then on it counts as using the store.
    pub fn warm_up(&self) {
        match &self.0.engine {
            Engine::Sqlite(it) => it.warm_up(),
            Engine::Postgres(it) => it.warm_up(),
        }
    }

    /// Tells the others that this process is gone, unless it holds a run. A file's lock says that by itself.
    pub async fn leave(&self) {
        if let Engine::Postgres(it) = &self.0.engine
            && Arc::strong_count(&self.0.holdings) == 1
        {
            self.pay_what_is_owed().await;
            it.leave().await;
        }
    }

    /// Fails while the store is full, locked, removed or out of reach.
    pub async fn check_health(&self) -> Result<()> {
        let patience = Patience::of(HEALTH_PATIENCE);
        let checked = match &self.0.engine {
            Engine::Sqlite(it) => it.check_health(patience).await,
            Engine::Postgres(_) => {
                // Each transaction writes its row in `commits`.
                let write = |tx: &dyn Db| tx.holder().and_then(|_| tx.run("SELECT 1", &[]));
                self.queue((Weight::Small, None), patience, write, |_| ()).await
            }
        };
        checked.map_err(|failure| self.error(failure))
    }

    /// Clears what was deleted from the store's files. Postgres leaves that to its own vacuum.
    pub(super) async fn sweep(&self) -> Result<()> {
        let Engine::Sqlite(it) = &self.0.engine else { return Ok(()) };
        it.sweep().await.map_err(|failure| self.error(failure))
    }

    /// Makes searches faster after a large import.
    pub(super) async fn merge_index(&self) {
        if let Engine::Sqlite(it) = &self.0.engine {
            drop(it.merge_index(PAUSE).await);
        }
    }

    pub(super) fn secret(&self) -> Secret {
        match &self.0.engine {
            Engine::Sqlite(it) => it.secret(),
            Engine::Postgres(it) => it.secret(),
        }
    }

    pub(super) fn error(&self, failure: StoreError) -> Error {
        match failure {
            StoreError::Ours(error) => error,
            cause => {
                Error::host(format_args!("use the store in {}", self.0.location), cause.to_string())
            }
        }
    }
}
