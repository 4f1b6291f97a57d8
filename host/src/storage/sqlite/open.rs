//! Opening a store's connections, and noticing when its files have gone.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::migrate::Reindex;
use super::session::serve_keyed;
use super::{liveness, migrate, wipe};
use crate::base::error::{Error, Result, bad_input};
use crate::base::files;
use crate::storage::sql::{FORMAT, LOCK_PATIENCE, Secret};

pub const FILE_NAME: &str = "bulkhead.db";

/// An open store's files.
pub struct Files {
    path: PathBuf,
    /// The database and its WAL, each with its number in the file system.
    identities: [(PathBuf, Option<(u64, u64)>); 2],
    pub secret: Secret,
}

/// The connection that writes. It never waits for a lock by itself.
pub fn connect(folder: &Path, reindex: Reindex) -> Result<(Connection, Files)> {
    let path = files::create_private_dir(folder)
        .and_then(|()| std::path::absolute(folder.join(FILE_NAME)))
        .map_err(|cause| {
            bad_input!(
                "can't keep a store in {}: {cause}. Name another folder with --store",
                folder.display()
            )
        })?;
    let name = folder.join(FILE_NAME);
    let failed = |cause: rusqlite::Error| match cause.sqlite_error_code() {
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => bad_input!(
            "{} is damaged, or is not a Bulkhead store. Restore it, or name another folder with --store",
            name.display()
        ),
        _ => Error::host(format_args!("open {}", name.display()), cause),
    };
    // SQLite does not wait for others while it switches to WAL or recovers after a crash, and the
    // migration crate reads the version outside its transaction. So processes open in turn.
    let _turn = take_turn(folder)
        .map_err(|cause| Error::host(format_args!("lock {}", folder.display()), cause))?;
    let mut connection = open(&path, OpenFlags::SQLITE_OPEN_CREATE).map_err(failed)?;
    files::give_to_folders_owner(&path);
    let format: u32 =
        connection.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(failed)?;
    if format > FORMAT {
        return Err(bad_input!(
            "the store in {} is from a newer version of Bulkhead: its format is {format}, and this \
             version reads up to {}. Upgrade Bulkhead, or name another folder with --store",
            folder.display(),
            FORMAT
        ));
    }
    // It would go on writing rows of its own format, which no erasure would find.
    if (1..FORMAT).contains(&format) && !liveness::living(folder).is_empty() {
        return Err(bad_input!(
            "an earlier version of Bulkhead is using the store in {}. Stop it, so that this one can bring the store up to date",
            folder.display()
        ));
    }
    connection
        .execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON",
        )
        .map_err(failed)?;
    if format < FORMAT {
        migrate::to_latest(&mut connection, reindex)
            .map_err(|cause| Error::host(format_args!("set up {}", name.display()), cause))?;
        // With no room for that now, the first erasure does it.
        let _ = migrate::wipe_old_pages(&connection);
    }
    let secret = "SELECT value FROM settings WHERE name = 'secret'";
    let secret = Secret(Some(connection.query_row(secret, [], |row| row.get(0)).map_err(failed)?));
    serve_keyed(&connection, secret).map_err(failed)?;
    connection.busy_timeout(Duration::ZERO).map_err(failed)?;
    let identities = [path.clone(), path.with_extension("db-wal")].map(|file| {
        let identity = identity(&file);
        (file, identity)
    });
    Ok((connection, Files { path, identities, secret }))
}

fn take_turn(folder: &Path) -> io::Result<File> {
    let path = folder.join("open.lock");
    // To lock a file takes no right to write to it, which another user's would not give.
    let file = File::open(&path)
        .or_else(|_| File::create(&path).inspect(|_| files::give_to_folders_owner(&path)))?;
    file.lock().map(|()| file)
}

pub fn open(path: &Path, more: OpenFlags) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX | more;
    let connection = Connection::open_with_flags_and_vfs(path, flags, wipe::file_system())?;
    connection.busy_timeout(LOCK_PATIENCE)?;
    keep_statements(&connection)?;
    connection.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA fullfsync = ON")?;
    Ok(connection)
}

impl Files {
    /// One more connection, for reads and checkpoints.
    pub fn connect(&self) -> rusqlite::Result<Connection> {
        let connection = open(&self.path, OpenFlags::empty())?;
        serve_keyed(&connection, self.secret).map(|()| connection)
    }

    /// SQLite goes on writing to a file that has been removed, and all of that would be lost.
    pub fn are_in_place(&self) -> bool {
        self.identities.iter().all(|(file, then)| identity(file) == *then)
    }
}

#[cfg(unix)]
fn identity(file: &Path) -> Option<(u64, u64)> {
    use std::os::unix::fs::MetadataExt;
    file.metadata().ok().map(|it| (it.dev(), it.ino()))
}

/// An open file can't be removed there.
#[cfg(not(unix))]
fn identity(_: &Path) -> Option<(u64, u64)> {
    None
}

/// The first write to a WAL syncs its header. This is a dummy one, which spares a run that wait: it
/// skips a key, and nothing counts on keys being consecutive.
pub fn start_wal(db: &Connection) {
    // If another process is writing, it has done the same.
    drop(db.execute("UPDATE sqlite_sequence SET seq = seq + 1 WHERE name = 'runs'", []));
}

pub fn in_memory() -> Result<Connection> {
    let make = || -> anyhow::Result<Connection> {
        let mut connection = Connection::open_in_memory()?;
        keep_statements(&connection)?;
        connection.execute_batch("PRAGMA foreign_keys = ON")?;
        migrate::to_latest(&mut connection, |_| Ok(()))?;
        serve_keyed(&connection, Secret::default())?;
        Ok(connection)
    };
    make().map_err(|cause| Error::host("make a store in memory", cause))
}

fn keep_statements(connection: &Connection) -> rusqlite::Result<()> {
    connection.set_prepared_statement_cache_capacity(128);
    // Otherwise a statement is compiled again each time that its `LIMIT` is bound.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true).map(drop)
}
