//! Storing a run's stop, with the notice that its webhooks get of it.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::view::{Recording, Run};
use crate::base::error::Result;
use crate::base::manifest::{Topic, Webhook};
use crate::base::run_error::RunError;
use crate::base::secret::Redactor;
use crate::base::types::{EventType, StopReason};
use crate::storage::journal::{self, Journal, Writer};
use crate::storage::record::{Identity, Line, Record, Row, Start, Stop};
use crate::storage::store::{Batch, NewNotice, Occasion, Patience, StopCause, Store, StoredRun};

/// How long a cancellation waits for the store.
pub const CANCEL_PATIENCE: Duration = Duration::from_secs(15);

/// A run that has come to a stop.
pub struct Stopped {
    pub original: Recording,
    /// Whether it has read untrusted content.
    pub is_tainted: bool,
    masked: Vec<Line>,
}

impl Stopped {
    pub fn to_run(&self) -> Result<Run> {
        self.original.to_run(&self.masked)
    }

    fn record(journal: &Journal, stop: &Stop) -> Result<Self> {
        journal.note(0, None, stop.clone());
        let (id, records) = (journal.run_id.clone(), journal.rows());
        let lines = journal::originals(&id, &records, &journal.redactor)?;
        let original = Recording { id, stop_reason: Some(stop.reason), lines };
        Ok(Self { original, is_tainted: journal.taint.is_set(), masked: journal::masked(&records) })
    }
}

fn has_children<T>(records: &[Row<T>]) -> bool {
    records.iter().any(|it| it.kind == EventType::Delegated)
}

/// A run that is to stop, and who is told of that.
pub struct Ending<'a> {
    pub start: &'a Start,
    pub webhooks: &'a [Webhook],
}

impl Ending<'_> {
    /// For a run that this process has been driving. `interrupted` ends the wait for the store sooner.
    pub async fn store(
        &self,
        journal: &Journal,
        stop: Stop,
        interrupted: CancellationToken,
    ) -> Result<Stopped> {
        let stopped = Stopped::record(journal, &stop)?;
        let outage = stopped.original.outage().is_some();
        let has_ended = stopped.original.has_ended();
        let notice = self.notice(&journal.redactor, &stop, Some(&stopped.original));
        let describe = |last: &mut Batch| {
            (last.stop, last.notice) = (Some(stop.reason), notice);
            last.cause = outage
                .then_some(StopCause::ModelIsDown)
                .or(stop.host_was_told_to.then_some(StopCause::HostWasToldToStop));
            // Only a root is resumed, and that takes its children along.
            let waits = stop.waiting.iter().filter(|_| self.start.parent.is_none());
            last.expires_at = waits.filter_map(|wait| wait.expires_at).min();
            last.ends_children = has_ended && has_children(&stopped.original.lines);
            last.ended_task = Some(self.start.identity.task.clone())
                .filter(|task| has_ended && *task == journal.run_id);
            // Whoever cancelled it is told so, and counts on it.
            last.sync = stop.reason == StopReason::Cancelled;
        };
        match journal.commit_with(Some(interrupted), describe).await {
            Ok(()) => Ok(stopped),
            Err(_) if stop.reason == StopReason::Interrupted => Ok(stopped),
            // What is not stored did not happen, so even an answer does not count.
            Err(error) => Stopped::record(journal, &error.into()),
        }
    }

    /// For a run that nobody is driving. That takes no agent, no tool and no key but the sealing key.
    pub async fn store_for_idle(
        &self,
        store: &Store,
        redactor: &Arc<Redactor>,
        stored: &StoredRun,
        stop: Stop,
    ) -> Result<(), RunError> {
        let (id, identity) = (&stored.summary.run_id, &self.start.identity);
        let mut writer = Writer::new(id, &identity.tenant, redactor.clone(), Some(stored));
        let (notice, reason, record) =
            (self.notice(redactor, &stop, None), stop.reason, Record::from(stop));
        writer.append(stored.summary.steps, &record, &redactor.scrubber().clean(&record));
        let last = Batch {
            spent: stored.spent,
            sync: true,
            stop: Some(reason),
            ended_task: (identity.task == *id).then(|| id.clone()),
            notice,
            ends_children: has_children(&stored.records),
            ..writer.take_batch()
        };
        store
            .take_over(stored, false, Occasion::Decision, last, Patience::of(CANCEL_PATIENCE))
            .await
            .map(drop)
    }

    /// None where nobody is to be told.
    fn notice(
        &self,
        redactor: &Redactor,
        stop: &Stop,
        run: Option<&Recording>,
    ) -> Option<NewNotice> {
        let topic = match stop.reason {
            _ if self.start.eval_case.is_some() || self.start.parent.is_some() => return None,
            StopReason::Interrupted => return None,
            StopReason::Blocked => Topic::Waiting,
            _ => Topic::Finished,
        };
        let receivers: Vec<_> =
            self.webhooks.iter().filter(|it| it.on.contains(&topic)).map(Webhook::digest).collect();
        receivers.first()?;
        let Identity { tenant, user, thread, .. } = &self.start.identity;
        let waiting = run.map(|it| it.waiting(stop.waiting.clone())).unwrap_or_default();
        let mut data = json!({ "tenant": tenant, "user": user, "thread": thread, "stopReason": stop.reason, "waiting": waiting });
        if run.is_some_and(|it| it.outage().is_some()) {
            data["resumable"] = true.into();
        }
        Some(NewNotice { receivers, topic, data: redactor.json(data) })
    }
}
