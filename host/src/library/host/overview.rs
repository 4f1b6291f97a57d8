//! What an operator looks at: stored runs, what waits for a person, past evals, and the store's health.

use std::path::Path;

use serde::Serialize;

use super::{Host, RunRef};
use crate::base::error::{Error, Result};
use crate::run::Waiting;
use crate::services::memory::Memory;
use crate::storage::store::{
    Entry, EvalOutcome, EvalSummary, Location, Quarantine, RunFilter, RunSummary,
};

/// A run as lists show it, with what it needs from a person.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct WaitingRun {
    #[serde(flatten)]
    pub summary: RunSummary,
    /// In the clear, since a person decides on it. Empty if the run has gone on since it was listed.
    pub waiting: Vec<Waiting>,
}

impl Host {
    /// Adds to each listed run what it waits for.
    pub async fn with_waiting(&self, runs: Vec<RunSummary>) -> Result<Vec<WaitingRun>> {
        let mut all = Vec::new();
        for summary in runs {
            let run = match self.outcome(&summary.run_id).await {
                // One run that the sealing key does not open must not hide the others.
                Err(Error::Input(_)) => self.trace(&RunRef::Stored(summary.run_id.clone())).await,
                other => other,
            };
            match run {
                Err(Error::NotFound(_)) => {}
                run => all.push(WaitingRun { waiting: run?.waiting, summary }),
            }
        }
        Ok(all)
    }

    /// The stored runs, the newest first.
    pub async fn runs(&self, mut filter: RunFilter) -> Result<Vec<RunSummary>> {
        // With no store there is nothing to match, and loading the sealing key would make one.
        for value in filter.labels.values_mut().filter(|_| self.has_store()) {
            value.clone_from(self.redactor().await?.label(value).get());
        }
        self.store_or_empty().await?.runs(filter).await
    }

    /// One run as lists show it, without reading its records.
    pub async fn summary(&self, run: &str) -> Result<RunSummary> {
        self.store_or_empty().await?.summary(run).await
    }

    /// How many runs wait for a person, and how many entries wait for review, in all tenants.
    pub async fn backlog(&self) -> Result<(u32, u32)> {
        self.store_or_empty().await?.backlog().await
    }

    /// The newest entries that wait for review in any tenant, each with its tenant.
    pub async fn quarantined(&self, limit: usize) -> Result<Vec<(String, Entry)>> {
        Ok(self.quarantine(None, None, limit).await?.entries)
    }

    /// A page of the entries that wait for review, in one tenant or in all.
    pub async fn quarantine(
        &self,
        tenant: Option<&str>,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Quarantine> {
        let tenant = tenant.map(|it| self.scrub(it));
        let mut page = self.store_or_empty().await?.quarantine(tenant, before, limit).await?;
        for (_, entry) in &mut page.entries {
            entry.text = self.scrub(&entry.text);
        }
        Ok(page)
    }

    /// As [`memory`](Self::memory), without loading the project's seed into that tenant.
    pub async fn memory_as_stored(&self, tenant: &str) -> Result<Memory> {
        Ok(self.memory_in(self.store().await?, tenant))
    }

    /// As [`Memory::review`], without loading the project's seed into that tenant.
    pub async fn review(
        &self,
        tenant: &str,
        accepted: &[String],
        rejected: &[String],
    ) -> Result<Vec<Entry>> {
        self.memory_as_stored(tenant).await?.review(accepted, rejected).await
    }

    /// Past evals, from the one with this number back.
    pub async fn evals(&self, from: i64, limit: usize) -> Result<Vec<EvalSummary>> {
        self.store_or_empty().await?.evals(from, limit).await
    }

    /// How the cases of a past eval came out, those that did not pass first.
    pub async fn eval_outcomes(
        &self,
        eval: i64,
        skip: usize,
        limit: usize,
    ) -> Result<Vec<EvalOutcome>> {
        self.store_or_empty().await?.eval_outcomes(eval, skip, limit).await
    }

    /// The number of the latest eval that judged this run, and how its case came out.
    pub async fn eval_of_run(&self, run: &str) -> Result<Option<(i64, EvalOutcome)>> {
        self.store_or_empty().await?.eval_of_run(run).await
    }

    /// The store's folder, if the first use would make a new store there.
    pub fn missing_store(&self) -> Option<&Path> {
        self.0.store_location.folder().filter(|_| !self.has_store())
    }

    /// How many open files to set aside for connections to Postgres. With SQLite, none.
    pub fn files_for_the_pool(&self) -> u64 {
        if let Location::Postgres(address) = &self.0.store_location {
            address.open_files()
        } else {
            0
        }
    }

    /// Opens or makes the store now, and not at its first use.
    pub async fn open_store(&self) -> Result<()> {
        self.store().await.map(drop)
    }

    /// Makes a small write. It fails while the store is full, locked, removed or out of reach.
    pub async fn check_health(&self) -> Result<()> {
        self.store().await?.check_health().await
    }
}
