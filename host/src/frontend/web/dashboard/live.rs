//! What an open page asks for again and again, to follow its run.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Dashboard;
use super::page::{Shown, state};
use crate::frontend::present::{self, text};
use crate::frontend::web::driver::{Reports, Update};
use crate::frontend::web::{Refusal, whole_run_id};
use crate::{Follower, Host, Result, Run, RunError, RunSummary, StopReason};

const CARDS_AGE_S: i64 = 2;

/// For each run that this process drives, what the model has written so far of its latest reply.
#[derive(Clone, Default)]
pub struct Drafts(Arc<Mutex<HashMap<String, Arc<Mutex<String>>>>>);

impl Drafts {
    pub fn of(&self, host: &Host, run: &str) -> String {
        let draft = self.0.lock().get(run).map(|it| it.lock().clone());
        text::block(&host.mask(&draft.unwrap_or_default()))
    }
}

impl Dashboard {
    /// Returns the run's id once the store has it, or has what was said to it.
    pub(super) async fn drive<F>(&self, work: impl FnOnce(Follower) -> F) -> Result<String, Refusal>
    where
        F: Future<Output = Result<Run, RunError>> + Send + 'static,
    {
        self.driver.check_is_open()?;
        let mut updates = self.driver.drive(Reports::Said, work);
        let run = loop {
            match updates.next().await? {
                Update::Accepted(run) => break run,
                Update::Stopped(run) => return Ok(run.run_id),
                _ => {}
            }
        };
        let (Drafts(drafts), draft, id) =
            (self.drafts.clone(), Arc::<Mutex<String>>::default(), run.clone());
        drafts.lock().insert(id.clone(), draft.clone());
        tokio::spawn(async move {
            let mut latest = None;
            while let Some(Ok(update)) = updates.next_if_kept().await {
                match update {
                    Update::Text { reply, text } if latest.replace(reply) == Some(reply) => {
                        draft.lock().push_str(&text);
                    }
                    Update::Text { text, .. } => *draft.lock() = text,
                    Update::TextDropped { .. } => draft.lock().clear(),
                    _ => {}
                }
            }
            // A decision may have taken the run up again already.
            drafts.lock().retain(|run, it| *run != id || !Arc::ptr_eq(it, &draft));
        });
        Ok(run)
    }
}

#[derive(Deserialize)]
pub struct Seen {
    /// When the last event on the page was.
    last: Option<Timestamp>,
}

/// All but `version` is the text of the element that has that id.
#[derive(Serialize)]
pub struct Pulse {
    version: String,
    time: String,
    draft: String,
}

/// It changes whenever the run's page would.
pub fn version_of(run: &RunSummary) -> String {
    // A card also changes with later turns, with totals and with the clock.
    let waits = run.stop_reason == Some(StopReason::Blocked);
    let moment = if waits { Timestamp::now().as_second() / CARDS_AGE_S } else { 0 };
    format!("{}-{}-{moment}", run.records, state(run.stop_reason))
}

/// The store has a run's time only up to its last record, and a model may take long after that.
pub fn time_of(run: &RunSummary, last: Option<Timestamp>) -> String {
    let since =
        last.filter(|_| run.stop_reason.is_none()).map(|it| Timestamp::now().duration_since(it));
    present::duration(run.duration_ms + since.map_or(0.0, |it| it.as_millis_f64().max(0.0)))
}

pub async fn pulse(
    State(dashboard): State<Arc<Dashboard>>,
    Path(id): Path<String>,
    Query(Seen { last }): Query<Seen>,
) -> Shown<Json<Pulse>> {
    let host = &dashboard.host;
    let run = host.summary(whole_run_id(&id)?).await?;
    let draft = dashboard.drafts.of(host, &id);
    Ok(Json(Pulse { version: version_of(&run), time: time_of(&run, last), draft }))
}
