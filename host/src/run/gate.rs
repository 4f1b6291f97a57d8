//! What a call must pass before it runs: its bound arguments, its tool's schema, and then policy.

use serde_json::Value;

use super::tools::Tools;
use super::view::Recording;
use crate::base::manifest::Unknown;
use crate::base::run_error::RunError;
use crate::base::types::Verdict;
use crate::base::{json, names};
use crate::services::capability::RunContext;
use crate::storage::journal::Halt;
use crate::storage::record::{Bound, Facts, Record, Response, Ruling, ToolCall, WaitEnded};

/// The recorded ruling on this call, or else a new one.
pub fn rule(
    run: &RunContext,
    tools: Option<&Tools>,
    call: &ToolCall,
    inexact_number: Option<&str>,
) -> Result<Ruling, Halt> {
    match run.journal.recorded(&Facts::Call { call_id: &call.id })? {
        Some(recorded) => Ok(recorded),
        None => Ok(run.journal.record(
            0,
            None,
            Tools::present(tools)?.judge(run, call, inexact_number),
        )?),
    }
}

impl Tools {
    fn judge(&self, run: &RunContext, call: &ToolCall, inexact_number: Option<&str>) -> Ruling {
        let (call_id, tool) = (call.id.clone(), call.tool.clone());
        let blank = Ruling { call_id, tool, ..Ruling::default() };
        let ruling = |verdict, why| Ruling { verdict, why, ..blank.clone() };
        let Some(tool) = self.toolbox.get(&call.tool) else {
            let why = format!("there is no tool named `{}`", call.tool);
            return match self.policy.unknown {
                Unknown::Deny => ruling(Some(Verdict::Deny), why),
                Unknown::Error => {
                    let offered = self.disclosed.iter().map(|tool| tool.name.as_str());
                    ruling(None, format!("{why}. {}", names::suggest(&call.tool, offered)))
                }
            };
        };
        let rejected =
            |why| Ruling { component: Some(tool.version.to_string()), ..ruling(None, why) };
        if let Some(Err(cause)) = call.unparsed.as_deref().map(json::parse_arguments) {
            return rejected(format!("the arguments are not valid JSON: {cause}"));
        }
        if let Some(number) = inexact_number {
            return rejected(format!(
                "the number {number} has more digits than can be kept exactly. Send fewer, or a string where the tool takes one"
            ));
        }
        let (bound, (verdict, why)) = match tool.bindings.fill(&run.journal.run_id, &run.identity) {
            Err(why) => {
                (Bound::default(), (Verdict::Deny, format!("{} can't be called: {why}", call.tool)))
            }
            Ok(bound) => {
                let arguments = bound.apply(&call.arguments);
                if let Err(cause) =
                    bound.check(&arguments).and_then(|()| tool.schema.check(&arguments))
                {
                    return rejected(format!(
                        "the arguments do not fit the tool's schema: {cause}"
                    ));
                }
                let judged = self.policy.judge(tool, &arguments);
                (bound, judged)
            }
        };
        Ruling {
            side_effect: Some(tool.spec.side_effect),
            component: Some(tool.version.to_string()),
            reach: Some(tool.reach.clone()),
            bound,
            ..ruling(Some(verdict), why)
        }
    }

    /// What stands of a ruling that may be days old. The stricter verdict holds, and a ruling covers
    /// only the component that it was about, with the reach that it had.
    pub fn review(&self, ruling: &Ruling, arguments: &Value) -> (Verdict, String) {
        let (name, then) = (&ruling.tool, ruling.verdict.unwrap_or(Verdict::Deny));
        let now = match self.toolbox.get(name) {
            None => (Verdict::Deny, format!("the manifest no longer has a tool named `{name}`")),
            Some(tool) if ruling.component.as_deref() != Some(&tool.version) => (
                Verdict::Deny,
                format!("the component behind {name} has changed since the call was made"),
            ),
            Some(tool) if ruling.reach.as_ref() != Some(&tool.reach) => (
                Verdict::Deny,
                format!(
                    "the grants, folders, origins or bindings of {name} have changed since the call was made"
                ),
            ),
            Some(tool) => {
                let (verdict, why) = self.policy.judge(tool, &ruling.bound.apply(arguments));
                (verdict, format!("the policy has changed since the call was made: {why}"))
            }
        };
        if now.0 > then { now } else { (then, ruling.why.clone()) }
    }

    /// Turns down an approval that could not be acted on, so that the run stays as it is. The call is
    /// checked again when it starts.
    pub fn check_approval(&self, run: &Recording, said: &Record) -> Result<(), RunError> {
        let Record::WaitEnded(WaitEnded {
            call_id,
            response: Response::Approval { approved: true, .. },
            ..
        }) = said
        else {
            return Ok(());
        };
        let (Some(call), Some(ruling)) = (run.held_call(call_id), run.ruling(call_id)) else {
            return Ok(());
        };
        match self.review(&ruling, &call.arguments) {
            (Verdict::Deny, why) => Err(RunError::NowDenied { call_id: call_id.clone(), why }),
            _ => Ok(()),
        }
    }
}
