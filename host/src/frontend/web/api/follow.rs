//! A run's updates as a stream: live while its reader keeps up, and otherwise from the store.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use futures_util::{Stream, stream};

use crate::frontend::web::Refusal;
use crate::frontend::web::driver::{MAX_UNREAD_BYTES, Update, Updates};
use crate::{EventType, News, Said, Tail};

/// How often to look for a run's new events. The run may be another process's.
const POLL: Duration = Duration::from_millis(100);
/// How long a run whose process is gone gets to be taken over, before its reader is told that it was interrupted.
const TAKEOVER_PATIENCE: Duration = Duration::from_secs(3);

pub struct Following {
    pub tail: Tail,
    /// The number of the last event that the reader has.
    pub seen: Option<u32>,
    pub live: Option<Updates>,
    pub reading: Reading,
}

pub enum Reading {
    Events,
    /// What a chat shows, from the user's last message on.
    Said,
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
            let needs_the_start = matches!(self.reading, Reading::Said) && self.seen.is_none();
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
        if matches!(self.reading, Reading::Events) {
            let news = self.tail.events(self.seen.unwrap_or(0), MAX_UNREAD_BYTES).await?;
            return Ok(updates(news, |all| {
                all.into_iter().map(Box::new).map(Update::Event).collect()
            }));
        }
        Ok(updates(self.tail.said().await?, |said| {
            let first = match self.seen {
                Some(seen) => said.partition_point(|(seq, _)| *seq <= seen),
                None => said.iter().rposition(|(_, it)| is_a_message(it)).unwrap_or(0),
            };
            let update = |all: &[(u32, Said)]| Update::Said {
                seq: all[0].0,
                said: all.iter().map(|it| it.1.clone()).collect(),
            };
            said[first..].chunk_by(|one, next| one.0 == next.0).map(update).collect()
        }))
    }
}

fn updates<T>(news: News<T>, of: impl FnOnce(Vec<T>) -> VecDeque<Update>) -> VecDeque<Update> {
    match news {
        News::More(items) => of(items),
        News::Stopped(run) => [Update::Stopped(run)].into(),
    }
}
