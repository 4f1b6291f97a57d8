//! A case's tool results, and no real write unless it asks for one.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;

use super::arguments::are_equal;
use super::case::{Case, GivenResult};
use crate::base::types::SideEffect;
use crate::services::capability::RunContext;
use crate::services::tool::{Outcome, Runner, Toolbox};
use crate::storage::journal::Halt;

/// What a write returns where the case gives it no result.
const DEFAULT_RESULT: &str = "ok";

pub struct StandIn {
    toolbox: Arc<Toolbox>,
    run_writes: bool,
    /// Each tool's results, and whether each has been given out.
    results: Mutex<BTreeMap<String, Vec<(GivenResult, bool)>>>,
}

impl StandIn {
    pub fn new(case: &Case, toolbox: Arc<Toolbox>) -> Self {
        let unused = |results: &[GivenResult]| {
            results.iter().map(|result| (result.clone(), false)).collect()
        };
        let results =
            case.tool_results.iter().map(|(tool, results)| (tool.clone(), unused(results)));
        Self { toolbox, run_writes: case.run_writes, results: Mutex::new(results.collect()) }
    }

    /// A live model calls in its own order, and as often as it likes. So a result for these very
    /// arguments comes first, then the next unused one, and then the last again.
    fn given(&self, tool: &str, arguments: &Value) -> Option<Result<String, String>> {
        let mut results = self.results.lock();
        let results = results.get_mut(tool)?;
        let rank = |(index, (given, used)): &(usize, &(GivenResult, bool))| {
            let fit = given
                .args
                .as_ref()
                .map_or(1, |args| if are_equal(args, arguments) { 0 } else { 2 });
            (fit, *used, if *used { usize::MAX - index } else { *index })
        };
        let (index, _) = results.iter().enumerate().min_by_key(rank)?;
        results[index].1 = true;
        Some(results[index].0.result.clone())
    }
}

#[async_trait::async_trait]
impl Runner for StandIn {
    async fn call(
        &self,
        name: &str,
        arguments: &Value,
        run: &Arc<RunContext>,
        call: u32,
    ) -> Result<Outcome, Halt> {
        let may_run = self
            .toolbox
            .get(name)
            .filter(|tool| self.run_writes || tool.spec.side_effect != SideEffect::Write);
        let result = match (self.given(name, arguments), may_run) {
            (Some(result), _) => result,
            (None, Some(tool)) => return tool.runner.call(name, arguments, run, call).await,
            (None, None) => Ok(DEFAULT_RESULT.to_owned()),
        };
        Ok(Outcome { stand_in: true, ..result.into() })
    }
}
