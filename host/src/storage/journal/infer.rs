//! The adapter for an agent that emits nothing. It knows what was offered and what was called, and
//! never why, so it can drift from what the agent really did.

use super::event::Event;
use crate::base::types::Source;
use crate::storage::record::{AlternativeRejected, Decision, Packet, ToolSelected};

/// For one decision. The packet lists every tool.
const MAX_ALTERNATIVES: usize = 20;

/// The same events, with inferred ones before each call if the agent emitted none of its own.
pub fn with_inferred(events: Vec<Event>) -> Vec<Event> {
    if events.iter().any(|event| event.source == Source::Guest && event.parent_span_id.is_none()) {
        return events;
    }
    let Some(Packet { tools_disclosed: offered, .. }) = events.iter().find_map(Event::read) else {
        return events;
    };
    let mut all = Vec::with_capacity(events.len());
    for event in events {
        if let Some(Decision::Call { calls }) = event.read()
            && !calls.is_empty()
        {
            let selected = |tool| ToolSelected { tool, why: "the agent called it".to_owned() };
            let rejected = |tool| AlternativeRejected {
                tool,
                why: "it was offered, and not called".to_owned(),
            };
            let passed_over =
                offered.iter().filter(|tool| calls.iter().all(|call| call.tool != **tool));
            all.extend(calls.iter().map(|call| event.inferred(selected(call.tool.clone()))));
            all.extend(
                passed_over
                    .take(MAX_ALTERNATIVES)
                    .map(|tool| event.inferred(rejected(tool.clone()))),
            );
        }
        all.push(event);
    }
    all
}
