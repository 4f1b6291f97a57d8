//! Forgetting entries and users, and finding each run that has a copy of their words.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::Serialize;

use super::departures::{Forget, author_digest, departed, was_forgotten};
use super::entry::Kept;
use super::listing::WAITS;
use super::outline::erase_run;
use super::runs::IS_OPEN;
use super::{Entry, Owner, Store, entries, history, ledger, spending, tokens, trees};
use crate::base::error::Result;
use crate::storage::sql::{Db, Done, Secret, Weight, values};

const OWNED: &str = "partition IN (SELECT key FROM partitions WHERE tenant = ?1 AND owner = ?2 AND scope != 'task')";

/// More runs and entries than this would hold up other users' runs, were they erased in one transaction.
const MAX_ERASED_AT_ONCE: usize = 200;

/// What was forgotten, or in a dry run would be.
#[derive(Debug, Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Forgotten {
    pub dry_run: bool,
    pub entries: Vec<String>,
    /// The runs that read or wrote them. Only their outline is left.
    pub erased_runs: Vec<String>,
    /// Those of them that had not ended, and now have.
    pub ended_runs: Vec<String>,
}

/// What was erased of a user, or in a dry run would be. It has none of their words.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Receipt {
    pub dry_run: bool,
    pub at: Timestamp,
    pub tenant: String,
    pub user: String,
    /// Those that the user owned, or that their runs wrote.
    pub entries: Vec<String>,
    pub threads: u32,
    /// How many tokens acted as the user.
    pub tokens: u32,
    /// The user's runs, which are deleted.
    pub runs: Vec<String>,
    /// Those of them that waited for a person. Their held calls will never run.
    pub pending_approvals: Vec<String>,
    /// Others' runs that had read one of the entries. Only their outline is left.
    pub erased_runs: Vec<String>,
}

impl Store {
    pub async fn forget(&self, tenant: &str, what: Forget, dry_run: bool) -> Result<Forgotten> {
        self.settle_imports(Some(tenant)).await?;
        let plan = self.forget_at_once(tenant, what.clone(), true).await?;
        if dry_run {
            return Ok(plan);
        }
        // The last step finds an entry's versions by its id, so that has to stay until then.
        let entries = if matches!(what, Forget::User(_)) { &plan.entries[..] } else { &[] };
        let was_large = self.erase_the_bulk(tenant, &plan.erased_runs, entries, &[]).await?;
        let rest = self.forget_at_once(tenant, what, false).await?;
        Ok(if was_large {
            Forgotten {
                dry_run,
                entries: union(plan.entries, rest.entries),
                erased_runs: union(plan.erased_runs, rest.erased_runs),
                ended_runs: union(plan.ended_runs, rest.ended_runs),
            }
        } else {
            rest
        })
    }

    pub async fn forget_user(&self, tenant: &str, user: &str, dry_run: bool) -> Result<Receipt> {
        self.settle_imports(Some(tenant)).await?;
        let plan = self.forget_user_at_once(tenant, user, true).await?;
        if dry_run {
            return Ok(plan);
        }
        let was_large =
            self.erase_the_bulk(tenant, &plan.erased_runs, &plan.entries, &plan.runs).await?;
        let rest = self.forget_user_at_once(tenant, user, false).await?;
        Ok(if was_large {
            Receipt {
                entries: union(plan.entries, rest.entries),
                threads: plan.threads.max(rest.threads),
                runs: union(plan.runs, rest.runs),
                pending_approvals: union(plan.pending_approvals, rest.pending_approvals),
                erased_runs: union(plan.erased_runs, rest.erased_runs),
                ..rest
            }
        } else {
            rest
        })
    }

    /// Carries out a large erasure's plan in turns, and says whether it was one. Each thing goes before
    /// that by which it was found, so after a kill the same command finds the rest.
    async fn erase_the_bulk(
        &self,
        tenant: &str,
        others_runs: &[String],
        entries: &[String],
        own_runs: &[String],
    ) -> Result<bool> {
        if others_runs.len() + entries.len() + own_runs.len() <= MAX_ERASED_AT_ONCE {
            return Ok(false);
        }
        let newest_first = |ids: &[String]| ids.iter().rev().cloned().collect::<Vec<_>>();
        self.in_turns(Weight::Alone, newest_first(others_runs), |tx, id| {
            erase_run(tx, &id).map(|()| 1)
        })
        .await?;
        let tenant = tenant.to_owned();
        let remove = move |tx: &dyn Db, id: String| {
            entries::by_id(tx, &tenant, &id)?.iter().try_for_each(|it| erase_entry(tx, it))?;
            Ok(1)
        };
        self.in_turns(Weight::Alone, newest_first(entries), remove).await?;
        let delete =
            |tx: &dyn Db, id: String| tx.change("DELETE FROM runs WHERE id = ?1", values![id]);
        self.in_turns(Weight::Alone, newest_first(own_runs), delete).await.map(|_| true)
    }

    async fn forget_at_once(&self, tenant: &str, what: Forget, dry_run: bool) -> Result<Forgotten> {
        let tenant = tenant.to_owned();
        self.erase(dry_run, move |tx| {
            let departed = departed(tx, &what.digest(&tenant))?;
            let doomed = match &what {
                Forget::Entry(id)
                    if !departed.is_empty() && entries::by_id(tx, &tenant, id)?.is_none() =>
                {
                    Vec::new()
                }
                Forget::Entry(id) => history::versions(tx, &tenant, id)?,
                Forget::User(user) => entries::find(tx, OWNED, values![tenant, user])?,
            };
            forget_entries(tx, &doomed, departed, dry_run)
        })
        .await
    }

    async fn forget_user_at_once(
        &self,
        tenant: &str,
        user: &str,
        dry_run: bool,
    ) -> Result<Receipt> {
        const THEIRS: &str = "FROM runs WHERE user_key = keyed(?1) AND tenant_key = keyed(?2)";
        let (tenant, user, secret) = (tenant.to_owned(), user.to_owned(), self.secret());
        self.erase(dry_run, move |tx| {
            let owner = Owner::new(&tenant, Some(&user), None);
            let keys = values![owner.user, owner.tenant];
            let runs: Vec<String> = tx.column(&format!("SELECT id {THEIRS} ORDER BY key"), keys)?;
            let pending_approvals = tx.column(&format!("SELECT id {THEIRS} AND {WAITS}"), keys)?;
            let threads = tx.one(&format!("SELECT count(DISTINCT thread_key) {THEIRS}"), keys)?;

            let (doomed, departed) = left_by(tx, &tenant, &user, &runs, secret)?;
            let Forgotten { entries, mut erased_runs, .. } =
                forget_entries(tx, &doomed, departed, dry_run)?;
            let own = BTreeSet::from_iter(&runs);
            erased_runs.retain(|id| !own.contains(id));
            if !dry_run {
                // A process that is driving one of these can store no more of it.
                tx.run(&format!("DELETE {THEIRS}"), keys)?;
                ledger::forget_user(tx, owner)?;
                spending::forget_user(tx, owner)?;
            }
            Ok(Receipt {
                dry_run,
                at: Timestamp::now(),
                tenant,
                user,
                entries,
                threads,
                tokens: tokens::forget_user(tx, owner, dry_run)?,
                runs,
                pending_approvals,
                erased_runs,
            })
        })
        .await
    }

    /// Those of the entries that have not been forgotten.
    pub async fn not_forgotten(&self, tenant: &str, entries: Vec<Entry>) -> Result<Vec<Entry>> {
        let tenant = tenant.to_owned();
        self.read(move |db| {
            let keep = |entry: Entry| {
                was_forgotten(db, &tenant, &entry.id).map(|was| (!was).then_some(entry)).transpose()
            };
            entries.into_iter().filter_map(keep).collect()
        })
        .await
    }
}

/// The entries that a user owns or wrote, and the runs that had read one that is gone already.
fn left_by(
    db: &dyn Db,
    tenant: &str,
    user: &str,
    runs: &[String],
    secret: Secret,
) -> Done<(Vec<Kept>, Vec<String>)> {
    const OF_TASKS: &str = "partition IN (SELECT key FROM partitions WHERE tenant = ?1 AND owner >= ?2 AND owner < ?2 || 'g')";
    let owner = Owner::new(tenant, Some(user), None);
    let mut found = entries::find(db, OWNED, values![tenant, user])?;
    let mut readers = departed(db, &Forget::User(user.to_owned()).digest(tenant))?;
    // Format 1 made a thread's task, and an author's digest, with no secret.
    for secret in [secret, Secret::default()] {
        found.extend(entries::find(db, OF_TASKS, values![tenant, owner.task_prefix(secret)])?);
        let author = owner.user.map(|user| secret.key(&user));
        readers.extend(departed(db, &author_digest(tenant, author.as_deref()))?);
    }
    found.extend(entries::find(
        db,
        "author = keyed(?2) AND tenant || '' = ?1",
        values![tenant, owner.user],
    )?);
    for run in runs {
        found.extend(entries::find(
            db,
            "origin ->> 'runId' = ?2 AND tenant || '' = ?1",
            values![tenant, run],
        )?);
    }
    Ok((history::with_corrections(db, found)?, readers))
}

fn union(mut first: Vec<String>, second: Vec<String>) -> Vec<String> {
    let known = BTreeSet::from_iter(&first);
    let new: Vec<_> = second.into_iter().filter(|id| !known.contains(id)).collect();
    first.extend(new);
    first
}

fn forget_entries(
    tx: &dyn Db,
    doomed: &[Kept],
    departed: Vec<String>,
    dry_run: bool,
) -> Done<Forgotten> {
    let entries = doomed.iter().map(|it| it.entry.id.clone()).collect();
    let mut report = Forgotten { dry_run, entries, ..Forgotten::default() };
    let mut readers = holding_the_text(tx, doomed)?;
    readers.extend(departed);
    // What one run of a tree has read can reach any other.
    let trees = trees::ids_in_trees_of("id IN (SELECT value FROM json_each(?1))");
    readers.extend(tx.column(&trees, values![readers.iter().cloned().collect::<Vec<_>>()])?);
    // A turn's packet has a copy of the turns before it.
    let later_turns = "SELECT later.id FROM (SELECT min(key) AS first, thread_key, user_key, tenant_key FROM runs
            WHERE id IN (SELECT value FROM json_each(?1)) AND eval_case IS NULL GROUP BY 2, 3, 4) AS it
        JOIN runs AS later ON later.thread_key = it.thread_key AND later.user_key IS NOT DISTINCT FROM it.user_key
            AND later.tenant_key = it.tenant_key AND later.key > it.first";
    readers.extend(tx.column(later_turns, values![readers.iter().cloned().collect::<Vec<_>>()])?);
    let sql = format!(
        "SELECT id, {IS_OPEN} AND eval_case IS NULL FROM runs WHERE id IN (SELECT value FROM json_each(?1)) ORDER BY id"
    );
    tx.all(&sql, values![Vec::from_iter(readers)], |row| {
        let id: String = row.get(0)?;
        report.ended_runs.extend(row.get::<bool>(1)?.then(|| id.clone()));
        report.erased_runs.push(id);
        Ok(())
    })?;
    if dry_run {
        return Ok(report);
    }

    report.erased_runs.iter().try_for_each(|id| erase_run(tx, id))?;
    doomed.iter().try_for_each(|kept| erase_entry(tx, kept))?;
    for id in &report.erased_runs {
        tx.run(
            "DELETE FROM departed WHERE run = (SELECT key FROM runs WHERE id = ?1)",
            values![id],
        )?;
    }
    Ok(report)
}

fn erase_entry(tx: &dyn Db, kept: &Kept) -> Done {
    entries::remove(tx, kept)?;
    let name = Forget::Entry(kept.entry.id.clone()).digest(&kept.tenant);
    tx.run("INSERT INTO forgotten VALUES (?1) ON CONFLICT DO NOTHING", values![name])
}

/// The runs that read or wrote any of these entries.
fn holding_the_text(db: &dyn Db, doomed: &[Kept]) -> Done<BTreeSet<String>> {
    let mut runs = BTreeSet::from_iter(history::readers(db, doomed)?);
    runs.extend(doomed.iter().filter_map(|it| it.entry.writer().map(str::to_owned)));
    if doomed.is_empty() {
        return Ok(runs);
    }
    // An eval's run reads its own copy of an entry, from the seed or from its case.
    let sql =
        "SELECT id, data, sealed IS NOT NULL FROM runs INDEXED BY eval_runs CROSS JOIN records
        WHERE run = key AND eval_case IS NOT NULL AND type IN ('memory_recalled', 'memory_read')";
    let all = |field: fn(&Entry) -> &str| {
        doomed.iter().map(|it| field(&it.entry)).collect::<BTreeSet<_>>()
    };
    let (ids, texts) = (all(|it| &it.id), all(|it| &it.text));
    db.stream(sql, &[], &mut |row| {
        let (read, is_masked): (serde_json::Value, bool) = (row.json(1)?, row.get(2)?);
        let is_doomed = |entry: &serde_json::Value| {
            entry["id"].as_str().is_some_and(|id| ids.contains(id))
                && (is_masked || entry["text"].as_str().is_some_and(|text| texts.contains(text)))
        };
        if read["entries"].as_array().is_some_and(|entries| entries.iter().any(is_doomed)) {
            runs.insert(row.get(0)?);
        }
        Ok(())
    })?;
    Ok(runs)
}
