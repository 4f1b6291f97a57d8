//! A store's tables in Postgres, which any number of processes on any number of machines may share.

mod address;
mod dialect;
mod keeper;
mod link;
mod migrate;
mod pool;
mod session;
mod tls;
mod transaction;
mod wire;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{broadcast, oneshot};

pub use address::Address;
pub use pool::Lane;

use crate::base::error::Result;
use crate::base::files;
use crate::storage::sql::{
    Db, Done, Owed, Patience, STOP_GRACE, Secret, StoreError, Ticket, Weight,
};
use keeper::Keeper;
use pool::Pool;
use transaction::{Database, Terms};

pub struct Postgres {
    database: Arc<Database>,
    pool: Arc<Pool>,
}

impl Postgres {
    /// Makes the tables if there are none. A process counts as alive for `lease` after each sign of life.
    pub async fn open(address: &Address, lease: Duration) -> Result<Self> {
        let address = Arc::new(address.clone());
        let own = address.clone();
        let found = files::unblock(move || migrate::open(&own)).await?;
        let keeper = Keeper::new(address.clone(), lease);
        let database = Arc::new(Database { address, found, keeper });
        Ok(Self { pool: Pool::new(database.clone()), database })
    }

    /// Whether there are a store's tables. It makes none.
    pub async fn exists(address: &Address) -> Result<bool> {
        let address = address.clone();
        files::unblock(move || migrate::exists(&address)).await
    }

    pub fn secret(&self) -> Secret {
        Secret(Some(self.database.found.secret))
    }

    /// Queues one transaction at once. Those of one lane are made in the order of the calls. It is made even
    /// if the future is dropped, and `ended` is then called before the lane's next one begins.
    pub fn queue<T, W, E>(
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
        let ((reply, replied), ticket) = (oneshot::channel(), Ticket::default());
        let (own, terms) = (ticket.clone(), Terms::write(weight == Weight::Alone, &patience));
        self.pool.give(lane, move |worker| {
            let done = own.begin().and_then(|()| session::run(worker, terms, work));
            ended(&done);
            drop(reply.send(done));
        });
        ticket.wait(patience, replied)
    }

    /// It is broken off if the future is dropped, as when a run's time is up.
    pub async fn read<T: Send + 'static>(
        &self,
        job: impl FnOnce(&dyn Db) -> Done<T> + Send + 'static,
    ) -> Done<T> {
        let ((reply, replied), wanted) = (oneshot::channel(), Arc::new(()));
        let terms = Terms::read(Arc::downgrade(&wanted));
        self.pool.give(None, move |worker| drop(reply.send(session::run(worker, terms, job))));
        replied.await.unwrap_or_else(|_| Err(StoreError::engine("its thread has stopped")))
    }

    pub fn owe(&self, lane: Option<&Lane>, change: Owed) {
        self.pool.owe(lane, change);
    }

    /// Ends once nothing is owed.
    pub async fn pay_what_is_owed(&self) {
        while self.pool.is_owed_anything() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    /// Whether the lease of this name is sure to last still, by this machine's clocks.
    pub fn still_holds(&self, name: &str) -> bool {
        self.database.keeper.current().is_some_and(|it| *it == *name)
    }

    /// Has the process count as alive from now on.
    pub fn warm_up(&self) {
        self.database.keeper.start();
    }

    /// Has it count as gone at once, until it next needs to hold something.
    pub async fn leave(&self) {
        let database = self.database.clone();
        drop(tokio::task::spawn_blocking(move || database.keeper.stop(STOP_GRACE)).await);
    }

    /// The ids of the runs that other processes say to look at.
    pub fn hints(&self) -> broadcast::Receiver<String> {
        self.database.keeper.hints()
    }
}

impl Drop for Postgres {
    /// Gives what is queued a moment.
    fn drop(&mut self) {
        self.pool.close(Instant::now() + STOP_GRACE);
        self.database.keeper.stop(STOP_GRACE);
    }
}
