//! Opening a store, and bringing its format up to date.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior};
use rusqlite_migration::{M, Migrations};

use crate::error::{Error, Result, bad_input};
use crate::files;

pub const FILE_NAME: &str = "bulkhead.db";
const MIGRATIONS: &[M] = &[M::up(include_str!("schema.sql"))];
/// Longer than another process takes over the largest import.
pub const BUSY_TIMEOUT: Duration = Duration::from_mins(10);

pub fn connect(folder: &Path) -> Result<Connection> {
    files::create_private_dir(folder).map_err(|cause| {
        bad_input!(
            "can't keep a store in {}: {cause}. Name another folder with --store",
            folder.display()
        )
    })?;
    let path = folder.join(FILE_NAME);
    let failed = |cause: rusqlite::Error| match cause.sqlite_error_code() {
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => bad_input!(
            "{} is damaged, or is not a Bulkhead store. Restore it, or name another folder with --store",
            path.display()
        ),
        _ => Error::host(format_args!("open {}", path.display()), cause),
    };

    // SQLite does not wait for others while it switches to WAL or recovers after a crash, and the
    // migration crate reads the version outside its transaction. So processes open in turn.
    let _turn = File::create(folder.join("open.lock"))
        .and_then(|file| file.lock().map(|()| file))
        .map_err(|cause| Error::host(format_args!("lock {}", folder.display()), cause))?;

    let mut connection = Connection::open(&path).map_err(failed)?;
    connection.busy_timeout(BUSY_TIMEOUT).map_err(failed)?;
    // A transaction that starts as a reader can't wait to become a writer.
    connection.set_transaction_behavior(TransactionBehavior::Immediate);
    keep_statements(&connection).map_err(failed)?;

    let version: u32 =
        connection.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(failed)?;
    if version as usize > MIGRATIONS.len() {
        return Err(bad_input!(
            "the store in {} is from a newer version of Bulkhead: its format is {version}, and this \
             version reads up to {}. Upgrade Bulkhead, or name another folder with --store",
            folder.display(),
            MIGRATIONS.len()
        ));
    }
    connection
        .execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA fullfsync = ON; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
        .map_err(failed)?;
    Migrations::from_slice(MIGRATIONS)
        .to_latest(&mut connection)
        .map_err(|cause| Error::host(format_args!("set up {}", path.display()), cause))?;
    Ok(connection)
}

/// The first write to a WAL syncs its header. This is a dummy one, which spares a run that wait: it
/// skips a key, and nothing counts on keys being consecutive.
pub fn start_wal(db: &mut Connection) -> rusqlite::Result<()> {
    let sql = "UPDATE sqlite_sequence SET seq = seq + 1 WHERE name = 'runs'";
    // If another process is writing, it has done the same.
    waiting_at_most(db, Duration::ZERO, |db| drop(db.execute(sql, [])))
}

/// Does a job with less patience for other processes' locks. An error means that it was not started.
pub fn waiting_at_most<T>(
    db: &mut Connection,
    wait: Duration,
    job: impl FnOnce(&mut Connection) -> T,
) -> rusqlite::Result<T> {
    db.busy_timeout(wait)?;
    let done = job(db);
    let _ = db.busy_timeout(BUSY_TIMEOUT);
    Ok(done)
}

pub fn for_checkpoints(file: &Path) -> rusqlite::Result<Connection> {
    let connection = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    connection
        .execute_batch("PRAGMA synchronous = NORMAL; PRAGMA fullfsync = ON")
        .map(|()| connection)
}

pub fn in_memory() -> Result<Connection> {
    let doing = "make a store in memory";
    let mut connection = Connection::open_in_memory().map_err(|cause| Error::host(doing, cause))?;
    keep_statements(&connection)
        .and_then(|()| connection.execute_batch("PRAGMA foreign_keys = ON"))
        .map_err(|cause| Error::host(doing, cause))?;
    Migrations::from_slice(MIGRATIONS)
        .to_latest(&mut connection)
        .map_err(|cause| Error::host(doing, cause))?;
    Ok(connection)
}

fn keep_statements(connection: &Connection) -> rusqlite::Result<()> {
    connection.set_prepared_statement_cache_capacity(128);
    // Otherwise a statement is compiled again each time that its `LIMIT` is bound.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true).map(drop)
}
