//! `event-sink`.

use serde_json::{Value, json};

use super::GuestState;
use super::bindings::imports::event_sink::{CustomEvent, Event, Host};
use crate::json::parse_untrusted;
use crate::manifest::Limit;
use crate::trace::Halt;
use crate::vocabulary::EventType;

impl Host for GuestState {
    async fn emit(&mut self, event: Event, why: String) -> wasmtime::Result<()> {
        let caller = self.admit()?;
        let (kind, key, subject, payload) = match event {
            Event::ToolSelected(tool) => (EventType::ToolSelected, "tool", tool, None),
            Event::AlternativeRejected(tool) => {
                (EventType::AlternativeRejected, "tool", tool, None)
            }
            Event::ContextPruned(what) => (EventType::ContextPruned, "what", what, None),
            Event::BoundaryCrossing(boundary) => {
                (EventType::BoundaryCrossing, "boundary", boundary, None)
            }
            Event::Custom(CustomEvent { name, payload }) => {
                (EventType::Custom, "name", name, payload)
            }
        };
        let journal = &caller.run.journal;
        let bytes = subject.len() + why.len() + payload.as_ref().map_or(0, String::len);
        journal.limits.check(Limit::EventBytes, bytes).map_err(Halt::from)?;

        let mut data = json!({ key: subject, "why": why });
        if kind == EventType::Custom {
            data["payload"] =
                payload.map(|text| parse_untrusted(&text).unwrap_or(Value::String(text))).into();
        }
        journal.witness(caller.call, kind, &data)?;
        Ok(())
    }
}
