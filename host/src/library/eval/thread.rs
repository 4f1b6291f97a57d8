//! The calls that a gateway's client made in one thread.

use std::collections::BTreeSet;

use super::path::Path;
use crate::base::error::{Result, bad_input};
use crate::library::host::{DEFAULT_TENANT, Host};
use crate::run::Recording;
use crate::services::tool::Toolbox;
use crate::storage::store::RunFilter;

const MAX_CALLS: usize = 20_000;

/// A stored thread, as it is judged.
pub struct Thread {
    pub path: Path,
    pub last_run_id: String,
}

impl Thread {
    pub async fn read(
        host: &Host,
        tenant: Option<&str>,
        user: Option<&str>,
        thread: &str,
    ) -> Result<Self> {
        let tenant = tenant.unwrap_or(DEFAULT_TENANT);
        let calls = host.calls_of_thread(tenant, user, thread).await?;
        let users = calls.iter().map(|it| Ok(it.start()?.identity.user.clone()));
        if users.collect::<Result<BTreeSet<_>>>()?.len() > 1 {
            return Err(bad_input!(
                "more than one user has a thread `{thread}`. Name one with `user`"
            ));
        }
        let Some(last) = calls.last() else {
            return Err(bad_input!(
                "the store has no call through the gateway in the thread `{thread}`. Check the case's `user` and `tenant`, and --store"
            ));
        };
        let mut paths = Vec::new();
        for call in &calls {
            let below = call.below(host.store().await?, host.redactor().await?).await?;
            paths.push(Path::of_tree(call, &below, &Toolbox::default()));
        }
        let paths = paths.into_iter();
        Ok(Self {
            last_run_id: last.id.clone(),
            path: Path::of_calls(paths.collect::<Result<_>>()?),
        })
    }
}

impl Host {
    /// The oldest first. With no `user`, those of any.
    pub(super) async fn calls_of_thread(
        &self,
        tenant: &str,
        user: Option<&str>,
        thread: &str,
    ) -> Result<Vec<Recording>> {
        let (store, mut calls) = (self.store_or_empty().await?, Vec::new());
        let [tenant, user, thread] =
            [Some(tenant), user, Some(thread)].map(|it| it.map(str::to_owned));
        let filter = RunFilter {
            tenant,
            user,
            thread,
            of_eval: Some(false),
            limit: Some(MAX_CALLS + 1),
            ..RunFilter::default()
        };
        let runs = store.runs(filter).await?;
        if runs.len() > MAX_CALLS {
            return Err(bad_input!("the thread has more runs than the limit of {MAX_CALLS}"));
        }
        for run in runs.iter().rev() {
            let stored = store.run(&run.run_id).await?;
            if stored.agent_digest.is_none() {
                calls.push(self.unsealed(&stored).await?);
            }
        }
        Ok(calls)
    }
}
