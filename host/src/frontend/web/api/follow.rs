//! A run's updates as a stream: live while its reader keeps up, and otherwise from the store.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use futures_util::{Stream, stream};

use crate::frontend::web::Refusal;
use crate::frontend::web::driver::{MAX_UNREAD_BYTES, Update, Updates};
use crate::{EventType, Host, Said, TokenScope};

/// How often to look for a run's new events. The run may be another process's.
const POLL: Duration = Duration::from_millis(100);
/// How long a run whose process is gone gets to be taken over, before its reader is told that it was interrupted.
const TAKEOVER_PATIENCE: Duration = Duration::from_secs(3);

pub struct Following {
    pub host: Host,
    pub run_id: String,
    /// The number of the last event that the reader has.
    pub seen: Option<u32>,
    pub live: Option<Updates>,
    pub reading: Reading,
}

pub enum Reading {
    Events,
    /// What a chat shows to the holder of this token, from the user's last message on.
    Said(Option<Box<TokenScope>>),
}

fn is_a_message(said: &Said) -> bool {
    matches!(said, Said::Message { .. })
}

impl Following {
    /// It has no end of its own.
    pub fn into_stream(self) -> impl Stream<Item = Result<Update, Refusal>> + Send {
        stream::unfold((self, VecDeque::new()), async |(mut following, mut read)| {
            let update = following.next(&mut read).await;
            following.seen = following.seen.max(match &update {
                Ok(Update::Event(event)) => Some(event.seq),
                Ok(Update::Said { seq, .. }) => Some(*seq),
                _ => None,
            });
            Some((update, (following, read)))
        })
    }

    async fn next(&mut self, read: &mut VecDeque<Update>) -> Result<Update, Refusal> {
        if let Some(live) = &mut self.live {
            // A retried request joins its run in the middle, or after its end.
            let needs_the_start = matches!(self.reading, Reading::Said(_)) && self.seen.is_none();
            match live.next_if_kept().await {
                Some(Ok(Update::Said { seq, said })) if said.iter().any(is_a_message) => {
                    return Ok(Update::Said { seq, said });
                }
                Some(update) if !needs_the_start || update.is_err() => return update,
                _ => {}
            }
            self.live = None;
        }
        let mut abandoned_at = None;
        loop {
            match read.pop_front() {
                Some(Update::Stopped(run))
                    if run.events.last().is_none_or(|last| last.kind != EventType::Stop)
                        && abandoned_at.get_or_insert_with(Instant::now).elapsed()
                            < TAKEOVER_PATIENCE =>
                {
                    tokio::time::sleep(POLL).await;
                }
                Some(update) => return Ok(update),
                None => {}
            }
            *read = self.stored().await?;
            if read.is_empty() {
                tokio::time::sleep(POLL).await;
            }
        }
    }

    /// The next events, as many as may lie unread, or else the run's stop if it has one.
    async fn stored(&mut self) -> Result<VecDeque<Update>, Refusal> {
        let (summary, seen) = (self.host.summary(&self.run_id).await?, self.seen.unwrap_or(0));
        let has_news = summary.stop_reason.is_some() || summary.records > seen.saturating_add(1);
        if let Reading::Said(scope) = &self.reading
            && (has_news || self.seen.is_none())
        {
            return self.stored_said(scope.clone().as_deref(), summary.records).await;
        } else if !has_news {
            return Ok(VecDeque::new());
        }
        let run = self.host.outcome(&self.run_id).await?;
        let (new, mut updates, mut bytes) =
            (run.events.partition_point(|it| it.seq <= seen), VecDeque::new(), 0);
        // An inferred event shares its number, so a batch never ends between two that do.
        for events in run.events[new..].chunk_by(|one, next| one.seq == next.seq) {
            if bytes > MAX_UNREAD_BYTES {
                return Ok(updates);
            }
            updates.extend(events.iter().map(|event| Update::Event(Box::new(event.clone()))));
            bytes += events.iter().map(crate::Event::data_bytes).sum::<usize>();
        }
        if updates.is_empty() {
            // The records that are left are no events.
            self.seen = self.seen.max(summary.records.checked_sub(1));
            updates.extend(run.stop_reason.map(|_| Update::Stopped(Box::new(run))));
        }
        Ok(updates)
    }

    /// The run had at least so many `records`.
    async fn stored_said(
        &mut self,
        scope: Option<&TokenScope>,
        records: u32,
    ) -> Result<VecDeque<Update>, Refusal> {
        let turn = self.host.turn(&self.run_id, scope).await?;
        let first = match self.seen {
            Some(seen) => turn.said.partition_point(|(seq, _)| *seq <= seen),
            None => turn.said.iter().rposition(|(_, it)| is_a_message(it)).unwrap_or(0),
        };
        let update = |all: &[(u32, Said)]| Update::Said {
            seq: all[0].0,
            said: all.iter().map(|it| it.1.clone()).collect(),
        };
        let mut updates: VecDeque<_> =
            turn.said[first..].chunk_by(|one, next| one.0 == next.0).map(update).collect();
        if updates.is_empty() {
            self.seen = self.seen.max(records.checked_sub(1));
            if turn.stop_reason.is_some() {
                let run = self.host.outcome(&self.run_id).await?;
                // It may have gone on in between.
                let is_as_read = self.host.summary(&self.run_id).await?.records == records;
                updates.extend(is_as_read.then(|| Update::Stopped(Box::new(run))));
            }
        }
        Ok(updates)
    }
}
