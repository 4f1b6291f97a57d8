//! Who does a store's jobs: its own thread, in the order they were given, or at times their caller.
//!
//! To wake a thread and be woken by it takes longer than a small query or commit. So a caller does such
//! a job itself if the connection is idle, and hands it over as soon as it would wait or take long.

use std::cell::LazyCell;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use rusqlite::hooks::Wal;
use rusqlite::{Connection, ErrorCode};

use super::{Failure, open};
use crate::error::{Error, Result};

const WAL_PAGES_BEFORE_CHECKPOINT: i32 = 4000;

type Job = Box<dyn FnOnce(&mut Connection) + Send>;

enum Task {
    Job(Job),
    Checkpoint,
    End,
}

pub struct Worker {
    desk: Arc<Desk>,
    /// A store in memory has none. It waits for no disk and no lock, so its caller does each job.
    thread: Option<(mpsc::Sender<Task>, JoinHandle<()>)>,
}

struct Desk {
    connection: Mutex<Connection>,
    queued_jobs: AtomicUsize,
}

impl Worker {
    pub fn with_thread(mut connection: Connection, file: PathBuf) -> Result<Self> {
        let doing = "start the store's thread";
        let ((tasks, queue), is_due) = (mpsc::channel(), Arc::new(AtomicBool::new(false)));
        let (ask, was_asked) = (tasks.clone(), is_due.clone());
        // In place of SQLite's own checkpoints, which would have a committing caller wait for the disk.
        let after_commit = move |_: &mut Wal, pages| {
            if pages >= WAL_PAGES_BEFORE_CHECKPOINT && !was_asked.swap(true, Ordering::SeqCst) {
                drop(ask.send(Task::Checkpoint));
            }
            Ok(())
        };
        connection.wal_hook(Some(after_commit)).map_err(|cause| Error::host(doing, cause))?;

        let desk = Desk::new(connection);
        let own = desk.clone();
        let work = move || {
            let beside = LazyCell::new(|| open::for_checkpoints(&file).ok());
            for task in queue {
                match task {
                    Task::Job(job) => {
                        job(&mut own.connection());
                        own.queued_jobs.fetch_sub(1, Ordering::SeqCst);
                    }
                    Task::Checkpoint => {
                        // One that fails loses nothing, and the next commit asks again.
                        let _ = own.checkpoint(beside.as_ref());
                        is_due.store(false, Ordering::SeqCst);
                    }
                    Task::End => break,
                }
            }
        };
        let thread = std::thread::Builder::new().name("bulkhead-store".to_owned()).spawn(work);
        Ok(Self { desk, thread: Some((tasks, thread.map_err(|cause| Error::host(doing, cause))?)) })
    }

    pub fn without_thread(connection: Connection) -> Self {
        Self { desk: Desk::new(connection), thread: None }
    }

    pub fn give(&self, job: impl FnOnce(&mut Connection) + Send + 'static) {
        let Some((tasks, _)) = &self.thread else { return job(&mut self.desk.connection()) };
        self.desk.queued_jobs.fetch_add(1, Ordering::SeqCst);
        drop(tasks.send(Task::Job(Box::new(job))));
    }

    /// None if the job must be given instead, in which case it has changed nothing.
    pub fn try_now<T>(
        &self,
        job: impl FnOnce(&mut Connection) -> Result<T, Failure>,
    ) -> Option<Result<T, Failure>> {
        if self.desk.queued_jobs.load(Ordering::SeqCst) > 0 {
            return None;
        }
        let mut db = self.desk.connection.try_lock().ok()?;
        let done = open::waiting_at_most(&mut db, Duration::ZERO, job).ok()?;
        let gave_up = matches!(&done, Err(Failure::Sqlite(cause)) if matches!(
            cause.sqlite_error_code(),
            Some(ErrorCode::DatabaseBusy | ErrorCode::OperationInterrupted)
        ));
        (!gave_up).then_some(done)
    }
}

impl Desk {
    fn new(connection: Connection) -> Arc<Self> {
        Arc::new(Self { connection: connection.into(), queued_jobs: 0.into() })
    }

    fn connection(&self) -> MutexGuard<'_, Connection> {
        self.connection.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Callers go on committing during two passes through the connection `beside`, which only save time.
    /// The WAL starts afresh after a pass that leaves nothing, so the last and shortest keeps them out.
    fn checkpoint(&self, beside: Option<&Connection>) -> rusqlite::Result<()> {
        let is_emptied_by = |db: &Connection| {
            db.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |row| {
                Ok(row.get::<_, i64>("log")? == row.get::<_, i64>("checkpointed")?)
            })
        };
        if let Some(beside) = beside {
            let _ = is_emptied_by(beside).and_then(|_| is_emptied_by(beside));
        }
        let mut db = self.connection();
        if is_emptied_by(&db)? { open::start_wal(&mut db) } else { Ok(()) }
    }
}

impl Drop for Worker {
    /// Waits for queued jobs.
    fn drop(&mut self) {
        if let Some((tasks, thread)) = self.thread.take() {
            drop(tasks.send(Task::End));
            let _ = thread.join();
        }
    }
}
