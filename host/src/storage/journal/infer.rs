//! The adapter for an agent that emits nothing. It knows what was offered and what was called, and
//! never why, so it can drift from what the agent really did.

use super::event::Event;
use crate::base::types::{EventType, Source};
use crate::storage::record::{AlternativeRejected, Decision, Packet, ToolSelected};

/// For one decision. The packet lists every tool.
const MAX_ALTERNATIVES: usize = 20;

/// What is known of a run from the events so far.
#[derive(Default)]
pub struct Inference {
    has_its_own: bool,
    offered: Option<Vec<String>>,
}

impl Inference {
    /// The kinds of event that it learns from.
    pub fn kinds() -> impl Iterator<Item = EventType> {
        let all = EventType::ALL.iter().copied();
        all.filter(|it| it.source() == Source::Guest || *it == EventType::ContextBuilt)
    }

    pub fn learn(&mut self, events: &[Event]) {
        self.has_its_own |=
            events.iter().any(|it| it.source == Source::Guest && it.parent_span_id.is_none());
        if !self.has_its_own && self.offered.is_none() {
            self.offered =
                events.iter().find_map(Event::read::<Packet>).map(|it| it.tools_disclosed);
        }
    }

    /// The same events, with inferred ones before each call if the agent emits none of its own.
    pub fn add_to(&mut self, events: Vec<Event>) -> Vec<Event> {
        self.learn(&events);
        match &self.offered {
            Some(offered) if !self.has_its_own => with_inferred(events, offered),
            _ => events,
        }
    }
}

fn with_inferred(events: Vec<Event>, offered: &[String]) -> Vec<Event> {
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
