//! Reading a stored run as it grows.

use std::collections::HashSet;

use super::Host;
use super::conversations::said_in;
use crate::base::error::{Result, bad_input};
use crate::base::run_error::RunError;
use crate::base::secret::Payload;
use crate::run::{Recording, Run, TokenScope};
use crate::storage::journal::{self, Event, Inference, Said};
use crate::storage::record::Row;
use crate::storage::store::RunSummary;

const RECORDS_AT_ONCE: u32 = 64;

/// A place in a run, which may be going on in any process. Each call reads only the records that are new.
pub struct Tail {
    host: Host,
    run_id: String,
    /// The number of the first record that it has not read.
    next: u32,
    inference: Option<Inference>,
    scope: Option<TokenScope>,
    hidden_calls: HashSet<String>,
}

/// What has come of a run since the last look.
#[derive(Debug)]
pub enum News<T> {
    /// Empty while there is nothing new.
    More(Vec<T>),
    /// All has been read, and the run is at a stop.
    Stopped(Box<Run>),
}

impl Host {
    /// Read either its events or what is said, and not both.
    pub fn tail(&self, run: &str) -> Tail {
        let (host, run_id) = (self.clone(), run.to_owned());
        Tail { host, run_id, next: 0, inference: None, scope: None, hidden_calls: HashSet::new() }
    }
}

impl Tail {
    /// Has [`said`](Self::said) give only what the holder of this token may see.
    pub fn within(self, scope: &TokenScope) -> Self {
        Self { scope: Some(scope.clone()), next: 0, ..self }
    }

    pub fn run_id(&self) -> &str {
        &self.run_id
    }

    /// The next events after the one numbered `seen`, masked. It stops adding to them past `max_bytes` of data.
    pub async fn events(&mut self, seen: u32, max_bytes: usize) -> Result<News<Event>> {
        if self.scope.is_some() {
            return Err(bad_input!("a run's events are not for the holder of a user's token"));
        }
        let store = self.host.store().await?.clone();
        self.next = self.next.max(seen.saturating_add(1));
        loop {
            let (summary, mut rows) = self.read(RECORDS_AT_ONCE).await?;
            let mut bytes = 0;
            rows.retain(|row| {
                let has_room = bytes <= max_bytes;
                bytes += row.data.shown.get().len();
                has_room
            });
            let Some(last) = rows.last() else { return self.stop_after(&summary).await };
            if self.inference.is_none() {
                let kinds = Inference::kinds().map(|it| it.to_string()).collect();
                let firsts = self.as_events(&store.firsts_of(&self.run_id, kinds).await?)?;
                self.inference.insert(Inference::default()).learn(&firsts);
            }
            let events = self.as_events(&rows)?;
            self.next = last.seq + 1;
            if !events.is_empty() {
                return Ok(News::More(self.inference.get_or_insert_default().add_to(events)));
            }
        }
    }

    /// What a chat shows, each with the number of its record.
    pub async fn said(&mut self) -> Result<News<(u32, Said)>, RunError> {
        if let Some(scope) = self.scope.as_ref().filter(|_| self.next == 0) {
            self.host.check_within(&self.run_id, scope).await?;
        }
        let (summary, rows) = self.read(u32::MAX).await?;
        if let Some(last) = rows.last().filter(|_| !summary.erased).map(|it| it.seq) {
            let run = self.host.opened((summary.clone(), rows)).await?;
            let said = said_in(&run.lines, self.scope.as_ref(), &mut self.hidden_calls)?;
            self.next = last + 1;
            if !said.is_empty() {
                return Ok(News::More(said));
            }
        }
        Ok(self.stop_after(&summary).await?)
    }

    async fn read(&mut self, limit: u32) -> Result<(RunSummary, Vec<Row<Payload>>)> {
        let (summary, rows) =
            self.host.store().await?.run_from(&self.run_id, self.next, limit).await?;
        // It may have been named as `last`, or by the start of its id.
        self.run_id.clone_from(&summary.run_id);
        Ok((summary, rows))
    }

    fn as_events(&self, rows: &[Row<Payload>]) -> Result<Vec<Event>> {
        let (id, lines) = (self.run_id.clone(), journal::masked(rows));
        let run = self.host.scrubbed(Recording { id, stop_reason: None, lines })?;
        Ok(run.lines.iter().filter_map(|line| Event::of(&run.id, line)).collect())
    }

    /// `read` is the run as it was before its last records were read.
    async fn stop_after<T>(&self, read: &RunSummary) -> Result<News<T>> {
        if read.stop_reason.is_some() {
            let run = self.host.outcome(&self.run_id).await?;
            // It may have gone on in between.
            if self.host.store().await?.records_of(&self.run_id).await? == Some(read.records) {
                return Ok(News::Stopped(Box::new(run)));
            }
        }
        Ok(News::More(Vec::new()))
    }
}
