//! Turns records into masked rows, and commits them under a run's lease.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::Budget;
use crate::base::error::Result;
use crate::base::secret::{Payload, Redactor, Scrubbed};
use crate::base::types::{ToolStatus, Verdict};
use crate::storage::record::{Found, Line, Record, Row};
use crate::storage::store::{Batch, Counts, Entry, Lease, Patience, StoredRun};

/// How long a commit may wait for the store once the run's time is up.
const LAST_COMMIT: Duration = Duration::from_secs(2);

/// Gathers a run's new rows for its next commit.
pub struct Writer {
    run_id: String,
    tenant: String,
    redactor: Arc<Redactor>,
    pub(super) rows: Vec<Row<Payload>>,
    counts: Counts,
    pending: Batch,
}

/// The right to add to a run.
pub struct Recorder {
    pub writer: Writer,
    pub lease: Lease,
}

/// What is stored in the same transaction as a record.
#[derive(Default)]
pub struct Effects {
    pub written: Option<Entry>,
    pub read_ids: Vec<String>,
}

impl Effects {
    pub fn reading(found: &Found) -> Self {
        Self { written: None, read_ids: found.entries.iter().map(|it| it.id.clone()).collect() }
    }
}

impl Writer {
    pub fn new(
        run_id: &str,
        tenant: &str,
        redactor: Arc<Redactor>,
        stored: Option<&StoredRun>,
    ) -> Self {
        let (rows, counts) =
            stored.map(|it| (it.records.clone(), it.counts.clone())).unwrap_or_default();
        let pending = Batch { after: next_seq(&rows), ..Batch::default() };
        Self {
            run_id: run_id.to_owned(),
            tenant: tenant.to_owned(),
            redactor,
            rows,
            counts,
            pending,
        }
    }

    /// For a record that is made before there is a journal. Returns it as views show it.
    pub fn append(&mut self, step: u32, record: &Record, clean: &Scrubbed) -> Line {
        self.add((step, 0), record, clean, None)
    }

    fn add(
        &mut self,
        (step, call): (u32, u32),
        record: &Record,
        clean: &Scrubbed,
        duration: Option<Duration>,
    ) -> Line {
        count(&mut self.counts, record);
        let (seq, kind, at) = (next_seq(&self.rows), record.kind(), crate::base::time::now());
        let data = self.redactor.payload(clean, || place(&self.run_id, seq));
        let row = Row { seq, step, call, kind, at, duration, data };
        let shown = row.with(row.data.get().shown.clone());
        self.rows.push(row.with(row.data.get().clone()));
        self.pending.records.push(row);
        shown
    }

    pub fn take_batch(&mut self) -> Batch {
        let next = Batch { after: next_seq(&self.rows), ..Batch::default() };
        let batch = std::mem::replace(&mut self.pending, next);
        Batch { tenant: self.tenant.clone(), counts: self.counts.clone(), ..batch }
    }
}

impl Recorder {
    /// `place` is the step and the call. Returns the record as views show it.
    pub(super) fn append(
        &mut self,
        place: (u32, u32),
        record: &Record,
        clean: &Scrubbed,
        took: Option<Duration>,
        effects: Effects,
    ) -> Line {
        self.writer.pending.written.extend(effects.written);
        self.writer.pending.read_ids.extend(effects.read_ids);
        self.writer.add(place, record, clean, took)
    }

    pub(super) fn commit<F: FnOnce(&mut Batch)>(
        &mut self,
        budget: &Budget,
        stop: Option<CancellationToken>,
        finish: F,
    ) -> impl Future<Output = Result<()>> + use<F> {
        let (spent, run_has_written) = (budget.spent(), budget.used().writes > 0);
        let mut batch = Batch { spent, run_has_written, ..self.writer.take_batch() };
        finish(&mut batch);
        let until = budget.deadline().max(Instant::now() + LAST_COMMIT);
        self.lease.commit(batch, Patience { until, stop })
    }
}

/// Adds a new record to what lists and charts know of its run.
fn count(counts: &mut Counts, record: &Record) {
    let add = |total: u32, more: usize| total.saturating_add(more.try_into().unwrap_or(u32::MAX));
    counts.untrusted |= record.is_untrusted();
    match record {
        Record::Ruling(ruling) => {
            counts.denials += u32::from(ruling.verdict == Some(Verdict::Deny));
            // With no component, the name is the agent's own invention.
            if ruling.component.is_some() && !counts.tools.contains(&ruling.tool) {
                counts.tools.push(ruling.tool.clone());
            }
        }
        Record::ToolResult(result) => {
            counts.tool_errors += u32::from(result.status == ToolStatus::Error);
        }
        Record::ModelCall(call) => {
            counts.input_tokens = add(counts.input_tokens, call.completion.usage.input_tokens);
            counts.output_tokens = add(counts.output_tokens, call.completion.usage.output_tokens);
        }
        _ => {}
    }
}

fn next_seq(rows: &[Row<Payload>]) -> u32 {
    rows.last().map_or(0, |last| last.seq + 1)
}

/// The rows as views show them.
pub fn masked(rows: &[Row<Payload>]) -> Vec<Line> {
    rows.iter().map(|row| row.with(row.data.shown.clone())).collect()
}

/// The rows as they were before masking.
pub fn originals(run_id: &str, rows: &[Row<Payload>], redactor: &Redactor) -> Result<Vec<Line>> {
    let open =
        |row: &Row<Payload>| Ok(row.with(redactor.original(&row.data, &place(run_id, row.seq))?));
    rows.iter().map(open).collect()
}

fn place(run_id: &str, seq: u32) -> String {
    format!("{run_id}/{seq}")
}
