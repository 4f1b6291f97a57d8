//! Turns records into masked rows, and commits them under a run's lease.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::{Budget, Meter};
use crate::base::error::Result;
use crate::base::secret::{Payload, Redactor, Scrubbed};
use crate::base::types::{Tier, ToolStatus};
use crate::storage::record::{Cost, Found, Line, Record, Response, Row, WaitEnded};
use crate::storage::store::{
    Account, Batch, Counts, Entry, Inquiry, Lease, LedgerEntry, Patience, PlanUse, Sealed,
    Standing, StoredRun,
};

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
    /// Absent where the manifest has no budgets.
    pub account: Option<Account>,
    pub meter: Arc<Meter>,
}

/// A record that was made inside the transaction that stored it.
pub(super) struct Decided {
    pub record: Record,
    pub clean: Scrubbed,
    row: Row<Payload>,
}

/// What is stored in the same transaction as a record.
#[derive(Default)]
pub struct Effects {
    pub written: Option<Entry>,
    pub read_ids: Vec<String>,
    pub has_read_working_memory: bool,
}

impl Effects {
    pub fn reading(found: &Found) -> Self {
        Self {
            written: None,
            read_ids: found.entries.iter().map(|it| it.id.clone()).collect(),
            has_read_working_memory: found.entries.iter().any(|it| it.tier == Tier::Working),
        }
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
        place: (u32, u32),
        record: &Record,
        clean: &Scrubbed,
        duration: Option<Duration>,
    ) -> Line {
        let row = self.pending.add(&self.run_id, &self.redactor, place, (record, clean), duration);
        self.keep(record, row)
    }

    fn keep(&mut self, record: &Record, row: Row<Payload>) -> Line {
        count(&mut self.counts, record);
        let shown = row.with(row.data.shown.clone());
        self.rows.push(row);
        shown
    }

    pub fn take_batch(&mut self) -> Batch {
        let next = Batch { after: next_seq(&self.rows), ..Batch::default() };
        let batch = std::mem::replace(&mut self.pending, next);
        Batch { tenant: self.tenant.clone(), counts: self.counts.clone(), ..batch }
    }
}

impl Batch {
    /// Adds the record's row, and what follows from it for the ledger and the budgets.
    fn add(
        &mut self,
        run_id: &str,
        redactor: &Redactor,
        (step, call): (u32, u32),
        (record, clean): (&Record, &Scrubbed),
        duration: Option<Duration>,
    ) -> Row<Payload> {
        match record {
            Record::ToolResult(it) => {
                self.settled.push((it.call_id.clone(), it.status == ToolStatus::Ok || it.acted));
            }
            // Its result may have to wait for the calls before it.
            Record::WaitEnded(WaitEnded {
                call_id,
                response: Response::Approval { approved: false, .. },
                ..
            }) => {
                self.settled.push((call_id.clone(), false));
            }
            Record::ModelCall(call) => self.usage.add(call.completion.usage),
            _ => {}
        }
        let (seq, kind, at) = (self.progress().0, record.kind(), crate::base::time::now());
        let data = match record {
            Record::AttachmentStored(_) => {
                redactor.sealed_payload(clean, "data", &place(run_id, seq))
            }
            Record::RunStarted(_) => redactor.payload_in_parts(clean, &place(run_id, seq)),
            _ => redactor.payload(clean, || place(run_id, seq)),
        };
        let row = Row { seq, step, call, kind, at, duration, data };
        let mut kept = row.with(row.data.get().clone());
        if !kept.data.has_masks() {
            // Only the store needs them, and a run keeps its rows for as long as it goes on.
            kept.data.parts = None;
        }
        self.records.push(row);
        kept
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
        self.writer.pending.has_read_working_memory |= effects.has_read_working_memory;
        self.meter.count(record, took);
        self.writer.add(place, record, clean, took)
    }

    pub(super) fn commit<F: FnOnce(&mut Batch)>(
        &mut self,
        budget: &Budget,
        stop: Option<CancellationToken>,
        finish: F,
    ) -> impl Future<Output = Result<()>> + use<F> {
        let (mut batch, patience) = self.next_batch(budget, stop);
        finish(&mut batch);
        self.lease.commit(batch, patience)
    }

    /// Commits, with one more record that `decide` makes. Nothing may be added until that is [adopted](Self::adopt).
    pub(super) fn commit_by_ledger<F>(
        &mut self,
        budget: &Budget,
        place: (u32, u32),
        sync: bool,
        inquiry: Inquiry,
        decide: F,
    ) -> impl Future<Output = Result<Decided>> + use<F>
    where
        F: FnOnce(&Standing) -> (Record, Option<LedgerEntry>, Option<PlanUse>) + Send + 'static,
    {
        let (batch, patience) = self.next_batch(budget, None);
        let (run_id, redactor) = (self.writer.run_id.clone(), self.writer.redactor.clone());
        self.lease.commit_by_ledger(
            Batch { sync, ..batch },
            patience,
            inquiry,
            move |standing, batch| {
                let (record, entered, plan_use) = decide(standing);
                let clean = redactor.scrubber().clean(&record);
                let row = batch.add(&run_id, &redactor, place, (&record, &clean), None);
                count(&mut batch.counts, &record);
                (batch.entered, batch.plan_use) = (entered, plan_use);
                Decided { record, clean, row }
            },
        )
    }

    /// Returns the record as views show it.
    pub(super) fn adopt(&mut self, decided: &Decided) -> Line {
        self.writer.pending.after = decided.row.seq + 1;
        self.writer.keep(&decided.record, decided.row.clone())
    }

    fn next_batch(
        &mut self,
        budget: &Budget,
        stop: Option<CancellationToken>,
    ) -> (Batch, Patience) {
        let (spent, run_has_written) = (budget.spent(), budget.used().writes > 0);
        let batch = Batch {
            spent,
            run_has_written,
            account: self.account.clone(),
            ..self.writer.take_batch()
        };
        let until = budget.deadline().max(Instant::now() + LAST_COMMIT);
        (batch, Patience { until, stop })
    }
}

/// Adds a new record to what lists and charts know of its run.
fn count(counts: &mut Counts, record: &Record) {
    let add = |total: u32, more: usize| total.saturating_add(more.try_into().unwrap_or(u32::MAX));
    counts.untrusted |= record.is_untrusted();
    counts.unvetted |= record.is_unvetted();
    match record {
        Record::Ruling(ruling) => {
            counts.denials += u32::from(ruling.ends_the_run());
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
            counts.cost = Cost::sum(counts.cost, call.completion.usage.cost);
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
    Sealed::Record { run_id, seq }.place()
}
