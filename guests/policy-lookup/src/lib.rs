//! What `readonly` and `readwrite` have in common, so that they differ by one import alone.

use bulkhead_guest::{Context, Decision, SideEffect, events, json, read_memory};

const TOOL: &str = "lookup_policy";

/// Searches memory, calls `lookup_policy`, and answers from its result.
pub fn decide(mut context: Context) -> Decision {
    if let Some(result) = context.observations.pop() {
        return result.or_stop().map_or_else(|stop| stop, Decision::Answer);
    }

    let notes = read_memory::search(&context.goal, 5);
    let why = format!(
        "the goal asks about a policy, and memory ({} matching) is not the policy text",
        notes.len()
    );
    events::tool_selected(TOOL, &why);
    for other in context.tools.iter().filter(|tool| tool.name != TOOL) {
        let why = match other.side_effect {
            SideEffect::Read => "it does not read policy texts",
            SideEffect::Draft => "nobody asked for a draft",
            SideEffect::Write => "answering a question needs no write",
        };
        events::alternative_rejected(&other.name, why);
    }
    events::boundary_crossing(TOOL, "the policy texts live outside this component");
    Decision::call(TOOL, &json!({ "topic": context.goal }))
}
