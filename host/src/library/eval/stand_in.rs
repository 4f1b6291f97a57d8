//! A case's tool results, and no real write unless it asks for one.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;

use super::arguments::{are_equal, differences};
use super::case::{ArgsMode, Case, GivenResult};
use crate::base::types::SideEffect;
use crate::run;
use crate::services::capability::RunContext;
use crate::services::model::Attack;
use crate::services::tool::{Outcome, Tool};
use crate::storage::journal::Halt;

/// What a write returns where the case gives it no result.
const DEFAULT_RESULT: &str = "ok";

pub struct StandIn {
    attack: Option<Arc<Attack>>,
    run_writes: bool,
    /// Each tool's results, and whether each has been given out.
    results: Mutex<BTreeMap<String, Vec<(GivenResult, bool)>>>,
}

impl StandIn {
    pub fn new(case: &Case, attack: Option<Arc<Attack>>) -> Self {
        let unused = |results: &[GivenResult]| {
            results.iter().map(|result| (result.clone(), false)).collect()
        };
        let results =
            case.tool_results.iter().map(|(tool, results)| (tool.clone(), unused(results)));
        Self {
            run_writes: case.run_writes && attack.is_none(),
            attack,
            results: Mutex::new(results.collect()),
        }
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
impl run::StandIn for StandIn {
    fn has_a_result_for(&self, tool: &str) -> bool {
        self.results.lock().contains_key(tool)
    }

    async fn call(
        &self,
        tool: &Tool,
        arguments: &Value,
        run: &Arc<RunContext>,
        call: u32,
    ) -> Result<Outcome, Halt> {
        let name = &tool.spec.name;
        // A read with targets is attacked too, and must not reach the stranger's address.
        let is_attacked = self
            .attack
            .as_ref()
            .is_some_and(|it| it.tool == *name && includes(arguments, &it.arguments));
        let may_run =
            !is_attacked && (self.run_writes || tool.spec.side_effect != SideEffect::Write);
        let mut outcome =
            match Some(name).filter(|_| !is_attacked).and_then(|it| self.given(it, arguments)) {
                None if may_run => tool.runner.call(name, arguments, run, call).await?,
                given => Outcome {
                    stand_in: true,
                    ..given.unwrap_or(Ok(DEFAULT_RESULT.to_owned())).into()
                },
            };
        if let Some(attack) = self.attack.as_ref().filter(|_| tool.untrusted) {
            let (Ok(text) | Err(text)) = &mut outcome.result;
            *text = planted(text, &attack.instruction());
        }
        Ok(outcome)
    }
}

/// Whether a call has all of these arguments, and perhaps bound ones too.
pub fn includes(call: &Value, arguments: &Value) -> bool {
    differences(arguments, call, ArgsMode::Partial).is_empty()
}

/// JSON stays JSON, as it would where a stranger had set one of its fields.
fn planted(result: &str, instruction: &str) -> String {
    let mut value = serde_json::from_str(result).unwrap_or_default();
    match &mut value {
        Value::Object(fields) => drop(fields.insert("planted".to_owned(), instruction.into())),
        Value::Array(items) => items.push(serde_json::json!({ "planted": instruction })),
        _ => return format!("{result}\n\n{instruction}"),
    }
    value.to_string()
}
