//! Deleting runs and users, undoing what a run wrote, and keeping a copy of the store.

use std::path::Path;
use std::time::Duration;

use super::{Host, check_name};
use crate::base::error::{Result, bad_input};
use crate::base::time::Age;
use crate::base::types::Tier;
use crate::storage::journal::Progress;
use crate::storage::store::{Owner, Pruned, Receipt, Rollback, Store};

const MOST_BETWEEN_PRUNINGS: Duration = Duration::from_mins(10);

impl Host {
    /// Deletes what is past its age under `[retention]`, and expired entries, in every tenant. It never
    /// drops a run that waits for a person or is going on.
    pub async fn prune(&self) -> Result<Pruned> {
        self.prune_as(false).await
    }

    /// [Prunes](Self::prune) again and again, for as long as it is polled. A failure goes to the observer.
    pub async fn keep_pruned(self) {
        let ages = &self.0.manifest.retention;
        let latest = [ages.traces, ages.working, ages.episodic, ages.semantic]
            .into_iter()
            .flatten()
            .map(Age::ago)
            .max();
        let shortest = latest
            .and_then(|at| Duration::try_from(jiff::Timestamp::now().duration_since(at)).ok());
        let pause = shortest.map_or(MOST_BETWEEN_PRUNINGS, |it| {
            (it / 2).clamp(Duration::from_secs(1), MOST_BETWEEN_PRUNINGS)
        });
        loop {
            if let Err(error) = self.prune().await {
                self.observer()(Progress::Warning(&format!(
                    "pruning failed, and is tried again: {error}"
                )));
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// What [`prune`](Self::prune) would do.
    pub async fn prune_dry_run(&self) -> Result<Pruned> {
        self.prune_as(true).await
    }

    /// Deletes a run and those below it for good, and returns its id. The entries that it wrote stay.
    pub async fn delete_run(&self, run: &str) -> Result<String> {
        let store = self.store_or_empty().await?;
        let summary = store.summary(run).await?;
        summary.check_is_a_root()?;
        store.delete_run(&summary.run_id).await.map(|()| summary.run_id)
    }

    /// Withdraws the entries that a run wrote, and lists the runs that had read them.
    pub async fn rollback(&self, run: &str) -> Result<Rollback> {
        let store = self.store_or_empty().await?;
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

    /// Erases a user's memory, threads, runs and pending approvals, for good.
    pub async fn forget_user(&self, tenant: &str, user: &str) -> Result<Receipt> {
        self.forget_user_as(tenant, user, false).await
    }

    /// What [`forget_user`](Self::forget_user) would do.
    pub async fn forget_user_dry_run(&self, tenant: &str, user: &str) -> Result<Receipt> {
        self.forget_user_as(tenant, user, true).await
    }

    /// Copies the store to a new SQLite file while runs go on, and returns its size. The sealing key is not in it.
    pub async fn backup(&self, file: impl AsRef<Path>) -> Result<u64> {
        self.check_store_exists().await?;
        self.store().await?.backup(file.as_ref()).await
    }

    async fn forget_user_as(&self, tenant: &str, user: &str, dry_run: bool) -> Result<Receipt> {
        check_name("user", user)?;
        self.check_store_exists().await?;
        // Loads the seed first, or it would bring the user's entries in afterwards.
        let memory = self.memory(tenant).await?;
        let user = self.scrub(user);
        if !dry_run {
            self.capacity().turn_away(Owner::new(&memory.tenant, Some(&user), None));
        }
        memory.store.forget_user(&memory.tenant, &user, dry_run).await
    }

    /// In the wrong folder, a new and empty store would be copied or searched with success.
    pub(super) async fn check_store_exists(&self) -> Result<()> {
        let location = &self.0.store_location;
        if !Store::exists(location).await? {
            return Err(bad_input!(
                "there is no store in {location}. Name its folder or URL with --store"
            ));
        }
        Ok(())
    }

    async fn prune_as(&self, dry_run: bool) -> Result<Pruned> {
        let ages = &self.0.manifest.retention;
        let tiers = [
            (Tier::Working, ages.working),
            (Tier::Episodic, ages.episodic),
            (Tier::Semantic, ages.semantic),
        ];
        let tiers = tiers.into_iter().filter_map(|(tier, age)| Some((tier, age?.ago()))).collect();
        let tree = self.0.manifest.tree();
        let of_budgets =
            tree.iter().flat_map(|it| it.budgets.each()).map(|(_, it)| it.get_ref().window.ago());
        let counted_since =
            of_budgets.chain(tree.iter().filter_map(|it| it.policy.counts_since())).min();
        let counted_since = counted_since.unwrap_or(jiff::Timestamp::MAX);
        self.store().await?.prune(ages.traces.map(Age::ago), tiers, counted_since, dry_run).await
    }
}
