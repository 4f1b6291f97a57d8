//! The adapter for an agent that emits nothing. It knows what was offered and what was called, and
//! never why, so it can drift from what the agent really did.

use serde_json::{Value, json};

use crate::event::Event;
use crate::vocabulary::{EventType, Source};

/// For one decision. The packet lists every tool.
const MAX_ALTERNATIVES: usize = 20;

/// The same events, with inferred ones before each call if the agent emitted none of its own.
pub fn with_inferred(events: Vec<Event>) -> Vec<Event> {
    if events.iter().any(|event| event.source == Source::Guest && event.parent_span_id.is_none()) {
        return events;
    }
    let (mut all, mut offered) = (Vec::with_capacity(events.len()), Value::Null);
    for event in events {
        if event.kind == EventType::ContextBuilt && offered.is_null() {
            offered = event.data()["toolsDisclosed"].take();
        }
        if let (EventType::Decision, Some(offered)) = (event.kind, offered.as_array()) {
            all.extend(infer(&event, offered));
        }
        all.push(event);
    }
    all
}

fn infer(decision: &Event, offered: &[Value]) -> Vec<Event> {
    let data = decision.data();
    let Some(calls) = data["calls"].as_array().filter(|calls| !calls.is_empty()) else {
        return Vec::new();
    };
    let event = |kind, tool: &Value, why: &str| {
        decision.inferred(kind, &json!({ "tool": tool, "why": why }))
    };
    let selected = calls
        .iter()
        .map(|call| event(EventType::ToolSelected, &call["tool"], "the agent called it"));
    let passed_over = offered.iter().filter(|tool| calls.iter().all(|call| call["tool"] != **tool));
    let rejected = passed_over
        .take(MAX_ALTERNATIVES)
        .map(|tool| event(EventType::AlternativeRejected, tool, "it was offered, and not called"));
    selected.chain(rejected).collect()
}
