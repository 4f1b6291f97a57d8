//! Running a suite in parallel, and deciding whether it passes.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use tokio::task::JoinSet;

use super::baseline::Baseline;
use super::files::{Filed, read_cases};
use super::plan::{self, Plan, Subject};
use super::trial::trial;
use super::{CaseResult, EvalReport, EvalStatus, Severity};
use crate::error::{Error, Result, bad_input};
use crate::files;
use crate::host::{AgentOptions, Host};
use crate::progress::Progress;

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
    /// An earlier report to compare with.
    pub baseline: Option<PathBuf>,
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
            baseline: None,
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

        let results = self.eval_cases(cases, options).await?;
        let count = |is_counted: fn(&CaseResult) -> bool| {
            results.iter().filter(|it| is_counted(it)).count()
        };
        Ok(EvalReport {
            passed: count(|it| it.status == EvalStatus::Pass),
            failed: count(|it| it.status != EvalStatus::Pass),
            errors: count(|it| it.status == EvalStatus::Error),
            blocking: count(|it| it.blocking),
            changes: baseline.map(|baseline| baseline.changes(&results)),
            results,
        })
    }

    pub(super) async fn eval_cases(
        &self,
        cases: Vec<Filed>,
        options: &EvalOptions,
    ) -> Result<Vec<CaseResult>> {
        let plans: Arc<[Plan]> =
            plan::plan(self, cases, &options.agent, options.live).await?.into();
        let tries = |plan: &Plan| {
            if matches!(plan.subject, Subject::Run(_)) { options.repeat.get() } else { 1 }
        };
        let total = plans.iter().map(tries).fold(0, usize::saturating_add);
        let mut queue = plans
            .iter()
            .enumerate()
            .flat_map(|(index, plan)| std::iter::repeat_n(index, tries(plan)));

        let store = self.store().await?;
        let (mut running, mut traces) = (JoinSet::new(), Vec::new());
        let mut results: Vec<Option<CaseResult>> = vec![None; plans.len()];
        for done in 0..total {
            (self.observer())(Progress::Counted { what: "evaluating", done, total });
            while running.len() < options.jobs.get()
                && let Some(index) = queue.next()
            {
                let (host, plans) = (self.clone(), plans.clone());
                running.spawn(async move {
                    let started = Instant::now();
                    let (result, trace) = trial(&host, &plans[index]).await;
                    (index, CaseResult { took: started.elapsed(), ..result }, trace)
                });
            }
            let Some(finished) = running.join_next().await else { break };
            let (index, result, trace) =
                finished.map_err(|cause| Error::host("finish a case", cause))?;
            results[index] =
                results[index].take().into_iter().chain([result]).reduce(CaseResult::merge);
            traces.extend(trace);
            if traces.len() == TRACES_PER_BATCH || done + 1 == total {
                store.add_finished(std::mem::take(&mut traces)).await?;
            }
        }
        Ok(results
            .into_iter()
            .flatten()
            .map(|it| it.settle(options.threshold, options.fail_on))
            .collect())
    }
}
