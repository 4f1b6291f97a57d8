//! Explain a choice in the trace. Needs the `event-sink` grant.

use crate::Value;
use crate::bindings::imports::bulkhead::agent::event_sink::{CustomEvent, Event, emit};

pub fn tool_selected(tool: &str, why: &str) {
    emit(&Event::ToolSelected(tool.to_owned()), why);
}

pub fn alternative_rejected(tool: &str, why: &str) {
    emit(&Event::AlternativeRejected(tool.to_owned()), why);
}

pub fn context_pruned(what: &str, why: &str) {
    emit(&Event::ContextPruned(what.to_owned()), why);
}

pub fn boundary_crossing(boundary: &str, why: &str) {
    emit(&Event::BoundaryCrossing(boundary.to_owned()), why);
}

pub fn custom(name: &str, payload: &Value, why: &str) {
    let event = CustomEvent { name: name.to_owned(), payload: Some(payload.to_string()) };
    emit(&Event::Custom(event), why);
}
