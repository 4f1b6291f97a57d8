//! Keeps deleted bytes out of the store's file, so that an erasure need not write the file anew.
//!
//! `secure_delete` zeroes a row when it is deleted. But when SQLite rebalances a page, it can leave a
//! copy of a row that has moved in that page's unused middle, and nothing says later which pages have
//! one. So this file system for SQLite zeroes that middle in each page on its way to the file, and is
//! the usual one in all else. The layout is in <https://sqlite.org/fileformat.html#b_tree_pages>.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::ptr;
use std::sync::{Once, OnceLock};

use rusqlite::ffi::{self, sqlite3_file, sqlite3_io_methods, sqlite3_vfs};

const NAME: &CStr = c"bulkhead";
pub const PAGE_BYTES: u16 = 4096;
const LENGTH: usize = PAGE_BYTES as usize;
/// With `auto_vacuum`, the second page and then each at this distance is a map, which may look like a b-tree page.
const PAGES_BETWEEN_MAPS: i64 = PAGE_BYTES as i64 / 5 + 1;
/// Where the file's header has a number that is zero unless `auto_vacuum` is on.
const AUTO_VACUUM_AT: i64 = 52;
/// A page of another kind starts with a page's number. In a file of twice this size, that number
/// could be taken for the mark of a b-tree page.
pub const MAX_WIPED_BYTES: i64 = 64 << 30;

/// The usual methods of a database file, and the same with ours for writing.
static METHODS: OnceLock<(sqlite3_io_methods, sqlite3_io_methods)> = OnceLock::new();
static USUAL: OnceLock<Usual> = OnceLock::new();

struct Usual(*mut sqlite3_vfs);

// SAFETY: SQLite's own file system is static, and is made to be used from any thread.
unsafe impl Send for Usual {}
unsafe impl Sync for Usual {}

/// The name to open a store with.
pub fn file_system() -> &'static CStr {
    static REGISTER: Once = Once::new();
    // SAFETY: `sqlite3_vfs_find` gives null or a static struct. Its copy is leaked, as SQLite demands.
    REGISTER.call_once(|| unsafe {
        let usual = USUAL.get_or_init(|| Usual(ffi::sqlite3_vfs_find(ptr::null())));
        if let Some(usual) = usual.0.as_ref() {
            let ours = sqlite3_vfs { zName: NAME.as_ptr(), xOpen: Some(open), ..*usual };
            ffi::sqlite3_vfs_register(Box::leak(Box::new(ours)), 0);
        }
    });
    NAME
}

unsafe extern "C" fn open(
    _: *mut sqlite3_vfs,
    name: ffi::sqlite3_filename,
    file: *mut sqlite3_file,
    flags: c_int,
    out_flags: *mut c_int,
) -> c_int {
    // SAFETY: the arguments are SQLite's, and `file` has the size that the usual file system asks for.
    unsafe {
        let Some(&Usual(usual)) = USUAL.get() else { return ffi::SQLITE_CANTOPEN };
        let Some(open) = (*usual).xOpen else { return ffi::SQLITE_CANTOPEN };
        let code = open(usual, name, file, flags, out_flags);
        if code == ffi::SQLITE_OK
            && flags & ffi::SQLITE_OPEN_MAIN_DB != 0
            && let Some(&methods) = (*file).pMethods.as_ref()
        {
            let both = || (methods, sqlite3_io_methods { xWrite: Some(write), ..methods });
            (*file).pMethods = &raw const METHODS.get_or_init(both).1;
        }
        code
    }
}

unsafe extern "C" fn write(
    file: *mut sqlite3_file,
    data: *const c_void,
    length: c_int,
    offset: i64,
) -> c_int {
    let Some((
        sqlite3_io_methods {
            xRead: Some(read), xWrite: Some(write), xFileSize: Some(measure), ..
        },
        _,
    )) = METHODS.get()
    else {
        return ffi::SQLITE_IOERR_WRITE;
    };
    // SAFETY: `file` was opened with these methods, and SQLite passes `length` bytes at `data`.
    unsafe {
        let (mut size, mut has_maps) = (0, 0_u32);
        let may_be_a_map = offset / i64::from(PAGE_BYTES) % PAGES_BETWEEN_MAPS == 1;
        // The first page starts with the file's header, and has only the schema.
        if length == c_int::from(PAGE_BYTES)
            && offset > 0
            && (!may_be_a_map
                || (read(file, (&raw mut has_maps).cast(), 4, AUTO_VACUUM_AT) == ffi::SQLITE_OK
                    && has_maps == 0))
            && let mut page = data.cast::<[u8; LENGTH]>().read()
            && let Some(unused) = unused_middle(&page).and_then(|range| page.get_mut(range))
            && unused.iter().any(|byte| *byte != 0)
            && measure(file, &raw mut size) == ffi::SQLITE_OK
            && size < MAX_WIPED_BYTES
        {
            unused.fill(0);
            return write(file, page.as_ptr().cast(), length, offset);
        }
        write(file, data, length, offset)
    }
}

/// From the end of a b-tree page's list of cells to the start of their contents.
fn unused_middle(page: &[u8; LENGTH]) -> Option<Range<usize>> {
    let number = |at: usize| usize::from(u16::from_be_bytes([page[at], page[at + 1]]));
    let header = match page[0] {
        2 | 5 => 12,
        10 | 13 => 8,
        _ => return None,
    };
    Some(header + 2 * number(3)..number(5))
}

#[cfg(test)]
mod tests {
    use rand::rngs::ChaCha20Rng;
    use rand::{RngExt, SeedableRng};

    use super::super::Sqlite;
    use crate::storage::sql::{Db, values};

    #[tokio::test]
    async fn no_copy_of_an_erased_row_is_left_however_the_pages_were_rebalanced() {
        let folder = tempfile::tempdir().unwrap();
        let store = Sqlite::open(folder.path(), |_| Ok(())).await.unwrap();
        let churn = |tx: &dyn Db| {
            let mut random = ChaCha20Rng::seed_from_u64(7);
            tx.run("CREATE TABLE rows (key INTEGER PRIMARY KEY, text TEXT UNIQUE)", &[])?;
            for number in 0..6000 {
                let (key, times) = (random.random_range(0..1500_u32), random.random_range(1..60));
                let word = if key % 7 == 0 { "quokka " } else { "filler " };
                let text = format!("{:x}{number} {}", random.random::<u16>(), word.repeat(times));
                tx.run("REPLACE INTO rows VALUES (?1, ?2)", values![key, text])?;
            }
            Ok(())
        };
        store.write(churn).await.unwrap();
        store.write(|tx| tx.run("DELETE FROM rows WHERE key % 7 = 0", &[])).await.unwrap();
        store.sweep().await.unwrap();
        let rewrite = "UPDATE rows SET text = replace(text, 'filler', 'FILLER')";
        store.write(move |tx| tx.run(rewrite, &[])).await.unwrap();

        let check = store.read(|db| db.one::<String>("PRAGMA integrity_check", &[]));
        assert_eq!(check.await.unwrap(), "ok");
        for file in ["bulkhead.db", "bulkhead.db-wal"] {
            let bytes = std::fs::read(folder.path().join(file)).unwrap();
            assert!(!bytes.windows(6).any(|it| it == b"quokka"), "{file}");
        }
    }
}
