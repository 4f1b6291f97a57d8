//! The agent's native events: what the model chose, what it passed over, and the reasons it stated.

use bulkhead_guest::model::AssistantMessage;
use bulkhead_guest::{ToolSpec, Value, events};

/// A longer reason is pointed to, not cut: a cut could split a value that the host would have masked.
const LONGEST_WHY: usize = 4000;
/// The packet lists every tool, so a project with hundreds need not have an event for each.
const MAX_ALTERNATIVES: usize = 4;

pub fn choice(reply: &AssistantMessage, offered: &[ToolSpec]) {
    let reasoning = reasoning(reply);
    let why = match reasoning.len() {
        0 => "the model chose it and gave no reason",
        1..=LONGEST_WHY => &reasoning,
        _ => "the model chose it; its reasons are in the model call",
    };
    for call in &reply.calls {
        events::tool_selected(&call.name, why);
    }

    let passed_over =
        offered.iter().filter(|tool| reply.calls.iter().all(|call| call.name != tool.name));
    let (named, unnamed): (Vec<_>, Vec<_>) =
        passed_over.partition(|tool| reasoning.contains(&tool.name));
    let named = named.into_iter().map(|tool| (tool, why));
    let unnamed =
        unnamed.into_iter().map(|tool| (tool, "the model was offered it, and did not call it"));
    for (tool, why) in named.chain(unnamed).take(MAX_ALTERNATIVES) {
        events::alternative_rejected(&tool.name, why);
    }
}

/// llama.cpp and others send `reasoning_content`, and Ollama and others `reasoning`.
fn reasoning(reply: &AssistantMessage) -> String {
    let extra: Value =
        reply.extra.as_deref().and_then(|text| text.parse().ok()).unwrap_or_default();
    let stated = [
        extra["reasoning_content"].as_str(),
        extra["reasoning"].as_str(),
        reply.content.as_deref(),
    ];
    stated
        .into_iter()
        .flatten()
        .map(str::trim)
        .find(|text| !text.is_empty())
        .unwrap_or_default()
        .to_owned()
}
