//! Deleting runs, and undoing what one wrote.

use super::Host;
use crate::error::Result;
use crate::manifest::Age;
use crate::store::{Pruned, Rollback};
use crate::vocabulary::Tier;

impl Host {
    /// Deletes what is past its age under `[retention]`, and expired entries, in every tenant. It never
    /// drops a run that waits for a person or is going on.
    pub async fn prune(&self) -> Result<Pruned> {
        self.prune_as(false).await
    }

    /// What [`prune`](Self::prune) would do.
    pub async fn prune_dry_run(&self) -> Result<Pruned> {
        self.prune_as(true).await
    }

    /// Deletes a run for good, and returns its id. The entries that it wrote stay.
    pub async fn delete_run(&self, run: &str) -> Result<String> {
        let store = self.store().await?;
        let id = store.run(run).await?.summary.run_id;
        store.delete_run(&id).await.map(|()| id)
    }

    /// Withdraws the entries that a run wrote, and lists the runs that had read them.
    pub async fn rollback(&self, run: &str) -> Result<Rollback> {
        let store = self.store().await?;
        // Entries outlast the run that wrote them, and keep its whole id.
        let stored = store.run(run).await.map(|it| it.summary.run_id);
        let mut rollback = store.rollback(stored.as_deref().unwrap_or(run)).await?;
        if rollback.withdrawn.is_empty() {
            stored?;
        }
        for entry in &mut rollback.withdrawn {
            entry.text = self.scrub(&entry.text);
        }
        Ok(rollback)
    }

    async fn prune_as(&self, dry_run: bool) -> Result<Pruned> {
        let ages = &self.0.manifest.retention;
        let tiers = [
            (Tier::Working, ages.working),
            (Tier::Episodic, ages.episodic),
            (Tier::Semantic, ages.semantic),
        ];
        let tiers = tiers.into_iter().filter_map(|(tier, age)| Some((tier, age?.ago()))).collect();
        self.store().await?.prune(ages.traces.map(Age::ago), tiers, dry_run).await
    }
}
