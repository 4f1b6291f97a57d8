//! Keying the digests of names with a secret of the store's own.
//!
//! A plain hash of a user's name is the same in every store, and a table of common names reverses it.
//! The key goes over that hash and not over the name, since format 1 kept only the hash.

use rusqlite::Connection;
use rusqlite::functions::FunctionFlags;
use rusqlite::types::{Value, ValueRef};

/// A private store has none, and keeps digests as they are until its runs are copied out.
#[derive(Clone, Copy, Default)]
pub struct Secret(Option<[u8; 32]>);

impl Secret {
    pub fn create(db: &Connection) -> rusqlite::Result<Self> {
        let secret: [u8; 32] = rand::random();
        db.execute("INSERT INTO settings VALUES ('secret', ?1)", [secret])?;
        Ok(Self(Some(secret)))
    }

    pub fn read(db: &Connection) -> rusqlite::Result<Self> {
        db.query_row("SELECT value FROM settings WHERE name = 'secret'", [], |row| row.get(0))
            .map(|secret| Self(Some(secret)))
    }

    /// As long as the digest, up to 32 bytes.
    pub fn key(self, digest: &[u8]) -> Vec<u8> {
        self.0.map_or_else(
            || digest.to_vec(),
            |secret| {
                blake3::keyed_hash(&secret, digest).as_bytes()[..digest.len().min(32)].to_vec()
            },
        )
    }

    /// Gives SQL the function `keyed`, which takes a digest as bytes or as hex.
    pub fn serve_on(self, db: &Connection) -> rusqlite::Result<()> {
        let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
        db.create_scalar_function("keyed", 1, flags, move |call| {
            Ok(match call.get_raw(0) {
                ValueRef::Blob(digest) => Value::Blob(self.key(digest)),
                ValueRef::Text(digest) => Value::Text(hex(&self.key(digest))),
                _ => Value::Null,
            })
        })
    }
}

pub fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}
