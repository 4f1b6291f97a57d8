//! What a call must pass before it runs: its bound arguments, its tool's schema, policy, the plan, and then its [`Claim`].

use std::collections::BTreeSet;

use serde_json::Value;

use super::claim::{Claim, setting_digest};
use super::flow::Tracker;
use super::guards::Addend;
use super::tools::Tools;
use crate::base::decimal::Decimal;
use crate::base::manifest::Unknown;
use crate::base::types::{SideEffect, Verdict};
use crate::base::{json, names};
use crate::services::capability::RunContext;
use crate::services::tool::{Kind, Tool};
use crate::storage::journal::Halt;
use crate::storage::record::{Amendment, Bound, Facts, Identity, Ruling, ToolCall};

/// A call, and whose it is.
#[derive(Clone, Copy)]
pub struct Asked<'a> {
    pub run_id: &'a str,
    pub identity: &'a Identity,
    pub call: &'a ToolCall,
    pub is_overtaken: bool,
}

impl<'a> Asked<'a> {
    pub fn of(run: &'a RunContext, call: &'a ToolCall) -> Self {
        let is_overtaken = run.outside.as_ref().is_some_and(|it| it.is_overtaken);
        Self { run_id: &run.journal.run_id, identity: &run.identity, call, is_overtaken }
    }
}

/// Why a call that was ruled on earlier can't run now.
pub enum Obstacle {
    ToolChanged(String),
    Unfit(String),
    Denied(String),
}

impl Obstacle {
    pub fn into_why(self) -> String {
        let (Self::ToolChanged(why) | Self::Unfit(why) | Self::Denied(why)) = self;
        why
    }
}

/// The recorded ruling on this call, or else a new one.
pub async fn rule(
    run: &RunContext,
    tools: Option<&Tools>,
    flow: &mut Tracker<'_>,
    (call, number): (&ToolCall, u32),
    inexact_number: Option<&str>,
) -> Result<Ruling, Halt> {
    flow.catch_up()?;
    if let Some(recorded) = run.journal.recorded(&Facts::Call { call_id: &call.id })? {
        return Ok(recorded);
    }
    let (tools, asked) = (Tools::present(tools)?, Asked::of(run, call));
    let ruling = tools.judge(asked, inexact_number);
    let ruling = tools.unless_it_lacks_a_credential(run, ruling);
    let may_run = ruling.verdict.is_some_and(|verdict| verdict != Verdict::Deny);
    let Some(tool) = tools.toolbox.get(&call.tool).filter(|_| may_run) else {
        return Ok(run.journal.record(0, None, ruling)?);
    };
    let (ruling, candidates) = flow.rule(call, number, ruling).await?;
    let claim = Claim { candidates, ..tools.claim(tool, asked, ruling, &Amendment::default()) };
    Ok(claim.record_ruling(run).await?)
}

impl Tools {
    /// An eval's calls get their results from its case, and one that is really made fails without it.
    fn unless_it_lacks_a_credential(&self, run: &RunContext, ruling: Ruling) -> Ruling {
        let tool = self.toolbox.get(&ruling.tool).filter(|_| self.stand_in.is_none());
        match tool.and_then(|it| it.needs.iter().find(|name| !run.credentials.has(name))) {
            Some(name) if ruling.verdict != Some(Verdict::Deny) => {
                let why = format!(
                    "{} can't be called: it needs the user's credential `{name}`, and this run has none",
                    ruling.tool
                );
                ruling.denied(why, None)
            }
            _ => ruling,
        }
    }

    fn judge(
        &self,
        Asked { run_id, identity, call, .. }: Asked,
        inexact_number: Option<&str>,
    ) -> Ruling {
        let blank =
            Ruling { call_id: call.id.clone(), tool: call.tool.clone(), ..Ruling::default() };
        if !identity.may_call(&call.tool) {
            return blank.denied(
                format!("`{}` is not among the tools that this user's token allows", call.tool),
                None,
            );
        }
        let Some(tool) = self.toolbox.get(&call.tool) else {
            let withheld = self.toolbox.withheld.get(&call.tool).cloned();
            let why = withheld.unwrap_or_else(|| format!("there is no tool named `{}`", call.tool));
            return match self.policy.unknown {
                Unknown::Deny => blank.denied(why, None),
                Unknown::Error => {
                    let offered = self
                        .disclosed
                        .iter()
                        .map(|tool| tool.name.as_str())
                        .filter(|it| identity.may_call(it));
                    Ruling {
                        why: format!("{why}. {}", names::suggest(&call.tool, offered)),
                        ..blank
                    }
                }
            };
        };
        let rejected =
            |why| Ruling { component: Some(tool.version.to_string()), why, ..blank.clone() };
        if let Some(Err(cause)) = call.unparsed.as_deref().map(json::parse_arguments) {
            return rejected(format!("the arguments are not valid JSON: {cause}"));
        }
        if let Some(number) = inexact_number {
            return rejected(format!(
                "the number {number} has more digits than can be kept exactly. Send fewer, or a string where the tool takes one"
            ));
        }
        match tool.bindings.fill(run_id, identity) {
            Ok(bound) => {
                self.by_policy(tool, call, bound, &call.arguments).unwrap_or_else(rejected)
            }
            Err(why) => {
                about(tool, call).denied(format!("{} can't be called: {why}", call.tool), None)
            }
        }
    }

    /// An error says why the arguments don't fit.
    fn by_policy(
        &self,
        tool: &Tool,
        call: &ToolCall,
        bound: Bound,
        given: &Value,
    ) -> Result<Ruling, String> {
        let arguments = bound.apply(given);
        let fit = bound.check(&arguments).and_then(|()| tool.schema.check(&arguments));
        fit.and_then(|()| self.policy.guards(&call.tool).check(&arguments))
            .map_err(|cause| format!("the arguments do not fit the tool's schema: {cause}"))?;
        let (verdict, why) = self.policy.judge(tool, &arguments);
        Ok(Ruling { verdict: Some(verdict), why, bound, ..about(tool, call) })
    }

    /// `ruling` is policy's, and does not deny the call.
    pub fn claim(&self, tool: &Tool, asked: Asked, ruling: Ruling, amendment: &Amendment) -> Claim {
        let (Asked { run_id, identity, call, .. }, guards) =
            (asked, self.policy.guards(&ruling.tool).clone());
        let edited = amendment.apply(&call.arguments);
        let (arguments, writes) = (ruling.bound.apply(&edited), writes(tool, &ruling));
        let known_as = |arguments: &Value| {
            guards.ledger_call(tool, (Some(run_id), &call.id), identity, arguments)
        };
        let in_ledger = (writes || guards.use_the_ledger()).then(|| {
            let mut in_ledger = known_as(&arguments);
            // The agent knows it by what it asked for.
            if !amendment.arguments.is_empty() {
                in_ledger
                    .fingerprints
                    .extend(known_as(&ruling.bound.apply(&call.arguments)).fingerprints);
            }
            in_ledger
        });
        let one_call = || Addend { amount: Decimal::one(), is_proper: true };
        let addends = guards
            .totals
            .iter()
            .map(|(_, summed)| summed.as_ref().map_or_else(one_call, |it| it.addend(&arguments)))
            .collect();
        Claim {
            in_ledger,
            addends,
            is_overtaken: asked.is_overtaken && writes,
            candidates: Vec::new(),
            was_allowed: false,
            approved: None,
            expires: guards.expires.or(self.policy.expires),
            settings: tool.settings.clone(),
            ruling,
            guards,
        }
    }

    /// What stands of a ruling that may be days old, with the approval if there is one. Policy is today's, and
    /// a ruling covers only the tool that it was about, with the reach that it had.
    pub fn review(
        &self,
        asked: Asked,
        then: &Ruling,
        approval: Option<&Amendment>,
    ) -> Result<(&Tool, Claim), Obstacle> {
        let (name, unchanged) = (&then.tool, Amendment::default());
        let gone = || {
            let withheld = self.toolbox.withheld.get(name).cloned();
            Obstacle::Denied(
                withheld
                    .unwrap_or_else(|| format!("the manifest no longer has a tool named `{name}`")),
            )
        };
        let (tool, amendment) =
            (self.toolbox.get(name).ok_or_else(gone)?, approval.unwrap_or(&unchanged));
        let accepted = amendment
            .accepted
            .as_ref()
            .filter(|it| *it.component == *tool.version && it.reach == tool.reach);
        let bound = match (accepted, what_changed(then, tool)) {
            (Some(accepted), _) => accepted.bound.clone(),
            (None, Some(why)) => return Err(Obstacle::ToolChanged(why)),
            (None, None) => then.bound.clone(),
        };
        let now = self.by_policy(tool, asked.call, bound, &amendment.apply(&asked.call.arguments));
        let mut now = now.map_err(Obstacle::Unfit)?;
        now.flow.clone_from(&then.flow);
        // What the run had read when it made the call does not change, so that is not ruled on again.
        if now.verdict == Some(Verdict::Planned) {
            let has_passed = then.flow.as_ref().is_some_and(|it| it.clean || it.entry.is_some());
            now.verdict = Some(if has_passed { Verdict::Allow } else { Verdict::ApprovalRequired });
        }
        if now.verdict > then.verdict && amendment.arguments.is_empty() {
            now.why = format!("the policy has changed since the call was made: {}", now.why);
        }
        if now.verdict == Some(Verdict::Deny) {
            return Err(Obstacle::Denied(now.why));
        }
        now.side_effect = now.side_effect.max(then.side_effect);
        let approved = approval.map(|_| then.hold.as_deref().cloned().unwrap_or_default());
        Ok((
            tool,
            Claim {
                approved,
                was_allowed: !then.holds(),
                ..self.claim(tool, asked, now, amendment)
            },
        ))
    }
}

/// A ruling on this tool as it is, with no verdict yet.
fn about(tool: &Tool, call: &ToolCall) -> Ruling {
    Ruling {
        call_id: call.id.clone(),
        tool: call.tool.clone(),
        side_effect: Some(tool.spec.side_effect),
        component: Some(tool.version.to_string()),
        reach: Some(tool.reach.clone()),
        ..Ruling::default()
    }
}

pub fn writes(tool: &Tool, ruling: &Ruling) -> bool {
    [Some(tool.spec.side_effect), ruling.side_effect].contains(&Some(SideEffect::Write))
}

/// None if the tool is the one that the ruling was about.
pub fn what_changed(then: &Ruling, tool: &Tool) -> Option<String> {
    let name = &then.tool;
    let is_same_code = then.component.as_deref() == Some(&tool.version);
    let what = match (is_same_code, then.reach.as_ref() == Some(&tool.reach)) {
        (true, true) => return None,
        (true, false) => format!("the grants, folders, origins or bindings of {name} have"),
        _ if tool.kind == Kind::Component => format!("the component behind {name} has"),
        _ => format!("the definition of {name} has"),
    };
    let keys: Vec<String> =
        changed_settings(then, tool).iter().map(|key| format!("`{key}`")).collect();
    let keys = if keys.is_empty() { String::new() } else { format!(", in {}", keys.join(" and ")) };
    Some(format!("{what} changed since the call was made{keys}"))
}

/// None are known for a call that was not held, or that store format 1 held.
pub fn changed_settings<'a>(then: &'a Ruling, tool: &'a Tool) -> BTreeSet<&'a str> {
    let Some(hold) = &then.hold else { return BTreeSet::new() };
    let keys = tool.settings.keys().copied().chain(hold.settings.keys().map(String::as_str));
    keys.filter(|key| {
        hold.settings.get(*key) != tool.settings.get(key).map(setting_digest).as_ref()
    })
    .collect()
}
