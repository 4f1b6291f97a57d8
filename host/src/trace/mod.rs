//! The journal that a run writes and can be replayed from, and the events that are a view of it.

mod infer;
mod journal;
mod stopwatch;
mod tally;
mod tape;
mod writer;

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

pub use infer::with_inferred;
pub use journal::{Effects, Journal, Recorder};
pub use tally::{Facts, Tally, Usage};
pub use tape::{Divergence, Happening, Tape};
pub use writer::{Writer, masked, originals};

use crate::error::{Error, Result, bad_input};
use crate::manifest::Breach;
use crate::secret::Scrubbed;
use crate::store::Record;
use crate::vocabulary::EventType;

/// A record with its data as JSON text, either masked or original.
pub type Line = Record<Arc<RawValue>>;

/// Why the host ends a guest's work. It passes through the guest as a trap, which no guest can catch.
#[derive(Debug, thiserror::Error)]
pub enum Halt {
    #[error(transparent)]
    Limit(#[from] Breach),
    #[error("the agent did not repeat what its journal records for step {}", .0.step)]
    Diverged(Box<Divergence>),
    #[error(transparent)]
    Host(#[from] Error),
}

/// Reads a record's data. It may come from a bundle, so it may be anything.
pub fn parse<T: DeserializeOwned>(line: &Line) -> Result<T> {
    serde_json::from_str(line.data.get()).map_err(|cause| {
        bad_input!("record {} ({}) of the run is damaged: {cause}", line.seq, line.kind)
    })
}

/// As [`parse`], for a record's data alone.
pub fn read<T: DeserializeOwned>(kind: EventType, data: &RawValue) -> Result<T> {
    serde_json::from_str(data.get())
        .map_err(|cause| bad_input!("a {kind} record of the run is damaged: {cause}"))
}

/// The data as its record has it, which is without known secrets.
pub fn as_recorded<T: DeserializeOwned>(kind: EventType, data: T, record: &Scrubbed) -> Result<T> {
    if record.has_changed { read(kind, record.text()) } else { Ok(data) }
}
