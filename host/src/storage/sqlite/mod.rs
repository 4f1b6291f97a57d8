//! A store's tables in one SQLite file. One process writes at a time, so a transaction needs no other lock.

mod backup;
mod liveness;
mod migrate;
mod open;
mod reads;
mod scratch;
mod session;
mod upkeep;
mod wipe;
mod worker;
mod writer;
mod writes;

use std::path::Path;
use std::sync::Arc;

pub use scratch::FirstLines;

use crate::base::error::Result;
use crate::base::files;
use crate::storage::sql::Secret;
use migrate::Reindex;
use session::Place;
use worker::Worker;

pub struct Sqlite {
    /// A store in memory has none.
    readers: Option<Arc<reads::Readers>>,
    /// Dropped early, so that queued jobs are done before the process's lock is let go.
    worker: Worker,
    place: Arc<Place>,
}

impl Sqlite {
    pub async fn open(folder: &Path, reindex: Reindex) -> Result<Self> {
        let (folder, own) = (folder.to_owned(), folder.to_owned());
        let (connection, files) = files::unblock(move || open::connect(&own, reindex)).await?;
        let place = Arc::new(Place { folder, secret: files.secret, ..Place::default() });
        let files = Arc::new(files);
        let worker = Worker::with_thread(connection, files.clone(), place.clone())?;
        Ok(Self { readers: Some(reads::Readers::new(files)), worker, place })
    }

    pub fn exists(folder: &Path) -> bool {
        folder.join(open::FILE_NAME).exists()
    }

    pub fn in_memory() -> Result<Self> {
        let place =
            Arc::new(Place { process: liveness::ProcessLock::sole().into(), ..Place::default() });
        let worker = Worker::without_thread(open::in_memory()?, place.clone());
        Ok(Self { readers: None, worker, place })
    }

    pub fn is_in_memory(&self) -> bool {
        self.readers.is_none()
    }

    pub fn secret(&self) -> Secret {
        self.place.secret
    }
}
