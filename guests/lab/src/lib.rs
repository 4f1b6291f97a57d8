//! What `plain` and `native` have in common, so that they differ only in what they say of it.

use bulkhead_guest::{Context, Decision, StopReason, ToolSpec, json};

/// Calls the tool whose name starts with the goal's first word, and answers with its result.
/// `explain` is told of each tool, with the word and whether the tool was chosen.
pub fn decide(mut context: Context, explain: impl Fn(&ToolSpec, &str, bool)) -> Decision {
    if let Some(result) = context.observations.pop() {
        return result.or_stop().map_or_else(|stop| stop, Decision::Answer);
    }
    let (verb, subject) = context.goal.split_once(' ').unwrap_or_default();
    let (fitting, others): (Vec<_>, Vec<_>) =
        context.tools.iter().partition(|tool| tool.name.split('_').next() == Some(verb));
    let [chosen] = fitting[..] else {
        return Decision::stop(StopReason::Refused, "no one tool fits the goal");
    };
    for tool in others {
        explain(tool, verb, false);
    }
    explain(chosen, verb, true);
    Decision::call(&chosen.name, &json!({ "subject": subject }))
}
