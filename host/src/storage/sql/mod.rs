//! The seam between the store's rules and the two engines that keep its tables.

mod db;
mod error;
mod job;
mod row;
mod secret;
mod value;

pub use db::{Db, Lock};
pub use error::{Done, StoreError};
pub use job::{LOCK_PATIENCE, Owed, Patience, STOP_GRACE, Ticket, Weight};
pub use row::{Columns, Row};
pub use secret::{Secret, hex};
pub use value::{Kind, Param, Value, dot, vector_bytes, vector_from};
pub(crate) use value::{owned, values};

/// The format of the store's tables, which is the same on both engines.
pub const FORMAT: u32 = 2;
