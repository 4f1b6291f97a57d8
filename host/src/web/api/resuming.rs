//! Resuming the runs that a crash, a full disk or a model's outage left unfinished, as there is room.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;

use super::Api;
use crate::host::Belonging;
use crate::run::Slot;
use crate::store::MAX_TRIES;
use crate::web::Refusal;
use crate::{Continuation, Progress, Result};

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

/// The runs that this server leaves to someone else. Each was warned of once.
#[derive(Default)]
pub struct Resumer {
    left: HashSet<String>,
}

impl Resumer {
    /// Until the future is dropped.
    pub async fn keep_at_it(mut self, api: Arc<Api>) {
        loop {
            // A store that fails is for the health check to report.
            drop(self.resume_due(&api, true).await);
            if let Ok(store) = api.host.store().await {
                drop(store.finish_imports().await);
            }
            tokio::time::sleep(BETWEEN_LOOKS).await;
        }
    }

    /// The oldest first. Unless it `waits` for room, it ends when there is none.
    pub async fn resume_due(&mut self, api: &Api, waits: bool) -> Result<()> {
        let (host, mut left) = (&api.host, HashSet::new());
        let warn = |id: &str, why: &str| {
            host.observer()(Progress::Warning(&format!("run {id} was not resumed: {why}")));
        };
        for run in host.store().await?.due_for_resuming().await? {
            let id = run.id;
            if self.left.contains(&id) {
                left.insert(id);
                continue;
            }
            let why_not = match host.belonging(&id).await {
                Ok(Belonging::Other(file) | Belonging::Unknown(file)) => Some(format!(
                    "it was started with {}, which is not this server's manifest",
                    file.display()
                )),
                _ if run.tries >= MAX_TRIES => Some(format!(
                    "it was interrupted again after each of {MAX_TRIES} tries. `bulkhead resume {id}` tries once more"
                )),
                _ => None,
            };
            if let Some(why) = why_not {
                warn(&id, &why);
                left.insert(id);
                continue;
            }
            let slot = if waits {
                Ok(host.capacity().next_free_slot().await)
            } else {
                host.capacity().slot()
            };
            let Ok(slot) = slot else { break };
            if let Err(Refusal { status, message }) = resume(api, id.clone(), slot).await
                && status == StatusCode::BAD_REQUEST
            {
                warn(&id, &message);
                left.insert(id);
            }
        }
        self.left = left;
        Ok(())
    }
}

/// Returns once the run is going on. Any refusal but 400 may pass.
async fn resume(api: &Api, id: String, slot: Slot) -> Result<(), Refusal> {
    api.driver.check_is_open()?;
    // A manifest that is broken now may be in the middle of an edit.
    let host = api
        .host
        .as_edited()
        .map_err(|cause| Refusal::new(StatusCode::CONFLICT, cause.to_string()))?;
    let retry = Continuation::retry(Some(slot)).by("the server");
    let work = |follower| async move { host.proceed(&id, retry.followed_by(follower)).await };
    api.driver.drive(false, work).next().await.map(drop)
}
