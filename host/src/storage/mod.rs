//! What is kept: a run's records, the journal that writes and replays them, and the store under both.

pub mod journal;
pub mod record;
pub mod store;
