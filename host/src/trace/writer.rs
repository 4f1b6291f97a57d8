//! Turns what happens into redacted records, and gathers them for the next commit.

use std::sync::Arc;
use std::time::Duration;

use super::{Facts, Line, tally};
use crate::error::Result;
use crate::secret::{Payload, Redactor, Scrubbed};
use crate::store::{Batch, Counts, Record, StoredRun};
use crate::vocabulary::EventType;

pub struct Writer {
    run_id: String,
    tenant: String,
    redactor: Arc<Redactor>,
    records: Vec<Record<Payload>>,
    counts: Counts,
    next_seq: u32,
    pub(super) pending: Batch,
}

impl Writer {
    pub fn new(
        run_id: &str,
        tenant: &str,
        redactor: Arc<Redactor>,
        stored: Option<&StoredRun>,
    ) -> Self {
        let (records, counts) =
            stored.map(|it| (it.records.clone(), it.counts.clone())).unwrap_or_default();
        let next_seq = records.last().map_or(0, |last| last.seq + 1);
        let pending = Batch { after: next_seq, ..Batch::default() };
        Self {
            run_id: run_id.to_owned(),
            tenant: tenant.to_owned(),
            redactor,
            records,
            counts,
            next_seq,
            pending,
        }
    }

    /// Returns the record as views show it.
    pub fn append(
        &mut self,
        step: u32,
        call: u32,
        kind: EventType,
        duration: Option<Duration>,
        data: &Scrubbed,
    ) -> Line {
        tally::recount(&mut self.counts, kind, &Facts::of(kind, data.text()));
        let seq = self.next_seq;
        self.next_seq += 1;
        let data = self.redactor.payload(data, || place(&self.run_id, seq));
        let record = Record { seq, step, call, kind, at: crate::time::now(), duration, data };
        let shown = record.with(record.data.get().shown.clone());
        self.records.push(record.with(record.data.get().clone()));
        self.pending.records.push(record);
        shown
    }

    pub fn take_batch(&mut self) -> Batch {
        let batch = std::mem::replace(
            &mut self.pending,
            Batch { after: self.next_seq, ..Batch::default() },
        );
        Batch { tenant: self.tenant.clone(), counts: self.counts.clone(), ..batch }
    }

    /// All of the run's records, from every stretch of it.
    pub fn records(&self) -> &[Record<Payload>] {
        &self.records
    }
}

/// The records as views show them.
pub fn masked(records: &[Record<Payload>]) -> Vec<Line> {
    records.iter().map(|record| record.with(record.data.shown.clone())).collect()
}

/// The records as they were before masking.
pub fn originals(
    run_id: &str,
    records: &[Record<Payload>],
    redactor: &Redactor,
) -> Result<Vec<Line>> {
    let open = |record: &Record<Payload>| {
        Ok(record.with(redactor.original(&record.data, &place(run_id, record.seq))?))
    };
    records.iter().map(open).collect()
}

fn place(run_id: &str, seq: u32) -> String {
    format!("{run_id}/{seq}")
}
