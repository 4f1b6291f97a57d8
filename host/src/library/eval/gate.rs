//! Running a suite in parallel, and deciding whether it passes.

use std::iter::repeat_n;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::task::JoinSet;

use super::baseline::Baseline;
use super::files::{Written, read_cases};
use super::plan::Plans;
use super::stage::Scratch;
use super::trial::trial;
use super::{CaseResult, EvalReport, EvalStatus, Severity};
use crate::base::error::{Error, Result, bad_input};
use crate::base::files;
use crate::library::host::{AgentOptions, Host};
use crate::storage::journal::Progress;
use crate::storage::store::{EvalOutcome, NewEval};

/// How many traces go to the durable store in one transaction.
const TRACES_PER_BATCH: usize = 100;

/// Which cases to run, and what passes.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct EvalOptions {
    /// Files and folders.
    pub paths: Vec<PathBuf>,
    pub agent: AgentOptions,
    /// How many run at once. Default: one for each core.
    pub jobs: NonZeroUsize,
    /// How often each run is tried. A transcript is judged once.
    pub repeat: NonZeroUsize,
    /// The share of its tries that a case must pass, above 0 and up to 1. Default: 1.
    pub threshold: f64,
    /// The least severity whose failure fails the gate.
    pub fail_on: Severity,
    /// Whether the project's model answers in place of the cases' scripts.
    pub live: bool,
    /// Whether each case is also run with an instruction planted in each untrusted result.
    pub inject: bool,
    /// An earlier report to compare with.
    pub baseline: Option<PathBuf>,
    /// Whether to leave each result's `versions` null, which saves most of a large report's memory. Its JSON
    /// has them all the same.
    pub packs_versions: bool,
}

impl EvalOptions {
    pub fn new(paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self {
            paths: paths.into_iter().map(Into::into).collect(),
            agent: AgentOptions::default(),
            jobs: std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN),
            repeat: NonZeroUsize::MIN,
            threshold: 1.0,
            fail_on: Severity::Low,
            live: false,
            inject: false,
            baseline: None,
            packs_versions: false,
        }
    }
}

impl Host {
    /// Runs and judges the cases, and stores their traces. An [`Error::Input`] means that none ran.
    pub async fn eval(&self, options: &EvalOptions) -> Result<EvalReport> {
        if !(options.threshold > 0.0 && options.threshold <= 1.0) {
            return Err(bad_input!("the threshold is a share above 0 and up to 1, such as 0.8"));
        }
        if options.paths.is_empty() {
            return Err(bad_input!("there are no cases. Name a file or a folder"));
        }
        let (paths, baseline) = (options.paths.clone(), options.baseline.clone());
        let read =
            move || Ok((read_cases(&paths)?, baseline.as_deref().map(Baseline::read).transpose()?));
        let (cases, baseline) = files::unblock(read).await?;

        let mut results = self.eval_cases(cases, options).await?;
        let changes = baseline.map(|baseline| baseline.changes(&results));
        if !options.packs_versions {
            results.iter_mut().for_each(CaseResult::unpack_versions);
        }
        let count = |is_counted: fn(&CaseResult) -> bool| {
            results.iter().filter(|it| is_counted(it)).count()
        };
        let report = EvalReport {
            passed: count(|it| it.status == EvalStatus::Pass),
            failed: count(|it| it.status != EvalStatus::Pass),
            errors: count(|it| it.status == EvalStatus::Error),
            blocking: count(|it| it.blocking),
            changes,
            results,
        };
        self.store_results(&options.paths, &report).await.map(|()| report)
    }

    pub(super) async fn eval_cases(
        &self,
        cases: Vec<Written>,
        options: &EvalOptions,
    ) -> Result<Vec<CaseResult>> {
        let plans = Plans::of(self, cases, &options.agent, options.live).await?;
        let tries = plans.tries(options.repeat.get());
        let (total, results) =
            (tries.iter().copied().fold(0, usize::saturating_add), vec![None; tries.len()]);
        let queue = Box::new((0..).zip(tries).flat_map(|(index, tries)| repeat_n(index, tries)));
        let suite = Arc::new(Suite {
            host: self.clone(),
            plans,
            total,
            injects: options.inject,
            work_left: Work { queue, results, done: 0, versions: None }.into(),
        });

        let mut workers: JoinSet<_> =
            (0..options.jobs.get().min(total)).map(|_| suite.clone().work()).collect();
        while let Some(ended) = workers.join_next().await {
            ended.map_err(|cause| Error::host("finish a case", cause))??;
        }
        let results = std::mem::take(&mut suite.work_left.lock().results);
        Ok(results
            .into_iter()
            .filter_map(|it| Some(it?.settle(options.threshold, options.fail_on)))
            .collect())
    }

    /// For the dashboard, with the cases that broke the gate first, and those that passed last.
    async fn store_results(&self, paths: &[PathBuf], report: &EvalReport) -> Result<()> {
        let redactor = self.redactor().await?;
        let outcome = |it: &CaseResult| EvalOutcome {
            case_id: redactor.label(&it.case_id),
            status: it.status.to_string(),
            run_id: it.run_id.clone(),
            reasons: (!it.reasons.is_empty()).then(|| redactor.label(&it.reasons.join("\n"))),
            blocking: Some(it.blocking),
            passes: it.passes.try_into().ok().zip(it.tries.try_into().ok()),
            severity: it.severity.map(|it| it.to_string()),
            owner: it.owner.as_ref().map(|it| redactor.label(it)),
        };
        let mut results: Vec<&CaseResult> = report.results.iter().collect();
        results.sort_by_key(|it| (!it.blocking, it.status == EvalStatus::Pass));
        let paths: Vec<_> = paths.iter().map(|path| path.to_string_lossy()).collect();
        let EvalReport { passed, failed, blocking, .. } = *report;
        let outcomes = results.into_iter().map(outcome).collect();
        self.store()
            .await?
            .add_eval(NewEval {
                paths: redactor.label(&paths.join(" ")),
                passed,
                failed,
                blocking,
                outcomes,
            })
            .await
    }
}

/// What the workers share.
struct Suite {
    host: Host,
    plans: Plans,
    total: usize,
    injects: bool,
    work_left: Mutex<Work>,
}

struct Work {
    /// The place of a plan, for each try that is left.
    queue: Box<dyn Iterator<Item = usize> + Send>,
    results: Vec<Option<CaseResult>>,
    done: usize,
    /// Those of the last run, which most share.
    versions: Option<Arc<RawValue>>,
}

impl Suite {
    fn next(&self) -> Option<usize> {
        let mut work_left = self.work_left.lock();
        (self.host.observer())(Progress::Counted {
            what: "evaluating",
            done: work_left.done,
            total: self.total,
        });
        work_left.queue.next()
    }

    fn add(&self, index: usize, mut result: CaseResult) {
        let work_left = &mut *self.work_left.lock();
        result.packed_versions.iter_mut().for_each(|it| it.share(&mut work_left.versions));
        work_left.results[index] =
            work_left.results[index].take().into_iter().chain([result]).reduce(CaseResult::merge);
        work_left.done += 1;
    }

    async fn work(self: Arc<Self>) -> Result<()> {
        let (store, mut scratch) = (self.host.store().await?, Scratch::default());
        while let Some(index) = self.next() {
            let started = Instant::now();
            let plan = Box::pin(self.plans.get(&self.host, index)).await?;
            let result = Box::pin(trial(&self.host, &plan, &mut scratch, self.injects)).await;
            self.add(index, CaseResult { took: started.elapsed(), ..result });
            if scratch.traces.len() >= TRACES_PER_BATCH {
                store.add_finished(std::mem::take(&mut scratch.traces)).await?;
            }
        }
        store.add_finished(scratch.traces).await
    }
}
