//! What a call must pass before it runs: its bound arguments, its tool's schema, and then policy.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Tools;
use super::decision::Call;
use crate::capability::RunContext;
use crate::manifest::Unknown;
use crate::tool::Bound;
use crate::trace::{self, Halt};
use crate::vocabulary::{EventType, SideEffect, Verdict};
use crate::{json, names};

/// The data of a `policy_decision` event, or with no verdict, of `arguments_rejected`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ruling {
    pub call_id: String,
    pub tool: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub side_effect: Option<SideEffect>,
    /// The digest of the component that the verdict is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub component: Option<String>,
    /// The digest of what that component was granted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reach: Option<String>,
    /// The arguments that the host fills.
    #[serde(default, skip_serializing_if = "Bound::is_empty")]
    pub bound: Bound,
    pub why: String,
}

/// The recorded ruling on this call, or else a new one.
pub fn rule(run: &RunContext, tools: Option<&Tools>, call: &Call) -> Result<Ruling, Halt> {
    let journal = &run.journal;
    let kinds = [EventType::PolicyDecision, EventType::ArgumentsRejected];
    if let Some(recorded) = journal.recorded(&kinds, &call.reference())? {
        return Ok(trace::parse(&recorded)?);
    }
    let ruling = Tools::present(tools)?.judge(run, call);
    let kind = if ruling.verdict.is_some() {
        EventType::PolicyDecision
    } else {
        EventType::ArgumentsRejected
    };
    let recorded = journal.record(0, kind, None, &ruling);
    Ok(trace::as_recorded(kind, ruling, &recorded)?)
}

impl Tools {
    fn judge(&self, run: &RunContext, call: &Call) -> Ruling {
        let ruling = |verdict, why| Ruling {
            call_id: call.id.clone(),
            tool: call.tool.clone(),
            verdict,
            side_effect: None,
            component: None,
            reach: None,
            bound: Bound::default(),
            why,
        };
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
        if let Some(number) = &call.inexact_number {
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
}
