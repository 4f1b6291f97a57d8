//! `event-sink`.

use serde_json::Value;

use super::GuestState;
use super::bindings::imports::event_sink::{CustomEvent, Event, Host};
use crate::base::json::parse_untrusted;
use crate::base::manifest::Limit;
use crate::storage::journal::Halt;
use crate::storage::record::{
    AlternativeRejected, BoundaryCrossing, ContextPruned, Custom, ToolSelected,
};

impl Host for GuestState {
    async fn emit(&mut self, event: Event, why: String) -> wasmtime::Result<()> {
        let caller = self.admit()?;
        let (journal, call) = (&caller.run.journal, caller.call);
        let bytes = match &event {
            Event::ToolSelected(text)
            | Event::AlternativeRejected(text)
            | Event::ContextPruned(text)
            | Event::BoundaryCrossing(text) => text.len(),
            Event::Custom(it) => it.name.len() + it.payload.as_ref().map_or(0, String::len),
        };
        journal.budget.check(Limit::EventBytes, bytes + why.len()).map_err(Halt::from)?;
        match event {
            Event::ToolSelected(tool) => drop(journal.witness(call, ToolSelected { tool, why })?),
            Event::AlternativeRejected(tool) => {
                drop(journal.witness(call, AlternativeRejected { tool, why })?);
            }
            Event::ContextPruned(what) => drop(journal.witness(call, ContextPruned { what, why })?),
            Event::BoundaryCrossing(boundary) => {
                drop(journal.witness(call, BoundaryCrossing { boundary, why })?);
            }
            Event::Custom(CustomEvent { name, payload }) => {
                let payload =
                    payload.map(|text| parse_untrusted(&text).unwrap_or(Value::String(text)));
                journal.witness(call, Custom { name, why, payload: payload.into() })?;
            }
        }
        Ok(())
    }
}
