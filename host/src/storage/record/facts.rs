//! What catching up compares. `docs/reference/trace.md` writes the encoding down.
//!
//! Each fact is named here one by one, so neither a new field of a record nor a new wording of the
//! host's changes what a stored run is held to. To compare anything else takes a new [`ENCODING`],
//! with these rules kept for the runs that were started under this one.

use serde::Serialize;
use serde_json::Value;

use super::{
    AnswerRejected, CapabilityRequest, Decision, Lookup, MemoryWrite, ModelCall, Reason, Record,
};
use crate::base::types::{Scope, Tier};

/// A run's first record has it. One of store format 1 has none, and is of encoding 1.
pub const ENCODING: u32 = 1;

/// What an agent did or asked, without what the host answered or how it put it.
#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
pub enum Facts<'a> {
    /// The record's place in the run is all.
    None {},
    Packet {
        run_id: &'a str,
        goal: &'a str,
        observed: Vec<&'a str>,
        tools: &'a [String],
        memory: &'a [String],
        reasons: Vec<(&'a str, Reason)>,
    },
    Said {
        kind: &'static str,
        text: &'a str,
    },
    Calls(Vec<([&'a str; 2], &'a Value, Option<&'a str>)>),
    Question {
        call_id: &'a str,
        question: &'a str,
    },
    Call {
        call_id: &'a str,
    },
    Search {
        operation: &'static str,
        tiers: &'a [Tier],
        query: &'a str,
        limit: u32,
    },
    Get {
        operation: &'static str,
        tiers: &'a [Tier],
        id: &'a str,
    },
    Write {
        tier: Tier,
        scope: Scope,
        text: &'a str,
    },
    Model {
        request: &'a str,
        messages: usize,
    },
    Capability {
        capability: &'a str,
        function: &'a str,
        arguments: &'a Value,
    },
    Emitted {
        subject: &'a str,
        why: &'a str,
        payload: Option<&'a Value>,
    },
}

impl Record {
    pub(crate) fn facts(&self) -> Facts<'_> {
        let emitted = |subject, why, payload| Facts::Emitted { subject, why, payload };
        match self {
            Self::ContextBuilt(it) => Facts::Packet {
                run_id: &it.run_id,
                goal: &it.goal,
                observed: it.observations.iter().map(|it| it.call_id.as_str()).collect(),
                tools: &it.tools_disclosed,
                memory: &it.memory_refs,
                reasons: it
                    .memory_reasons
                    .iter()
                    .chain(&it.omitted_refs)
                    .map(|it| (&*it.id, it.reason))
                    .collect(),
            },
            Self::Decision(Decision::Answer { answer })
            | Self::AnswerRejected(AnswerRejected { answer, .. }) => {
                Facts::Said { kind: "answer", text: answer }
            }
            Self::Decision(Decision::Ask { call_id, question }) => {
                Facts::Question { call_id, question }
            }
            Self::Decision(Decision::Stop { stop_reason, why }) => {
                Facts::Said { kind: stop_reason.as_str(), text: why }
            }
            Self::Decision(Decision::Call { calls }) => Facts::Calls(
                calls
                    .iter()
                    .map(|it| ([&*it.id, &it.tool], &it.arguments, it.unparsed.as_deref()))
                    .collect(),
            ),
            Self::Ruling(it) => Facts::Call { call_id: &it.call_id },
            Self::ToolResult(it) => Facts::Call { call_id: &it.call_id },
            Self::MemoryRead(it) => it.lookup.facts(),
            &Self::MemoryWrite(MemoryWrite { tier, scope, ref text, .. }) => {
                Facts::Write { tier, scope, text }
            }
            &Self::ModelCall(ModelCall { ref request, messages, .. }) => {
                Facts::Model { request, messages }
            }
            Self::CapabilityStarted(request) => request.facts(),
            Self::CapabilityCall(it) => it.request.facts(),
            Self::ToolSelected(it) => emitted(&it.tool, &it.why, None),
            Self::AlternativeRejected(it) => emitted(&it.tool, &it.why, None),
            Self::ContextPruned(it) => emitted(&it.what, &it.why, None),
            Self::BoundaryCrossing(it) => emitted(&it.boundary, &it.why, None),
            Self::Custom(it) => emitted(&it.name, &it.why, Some(&it.payload)),
            _ => Facts::None {},
        }
    }
}

impl Lookup {
    pub(crate) fn facts(&self) -> Facts<'_> {
        match self {
            Self::Search { tiers, query, limit } => {
                Facts::Search { operation: "search", tiers, query, limit: *limit }
            }
            Self::Get { tiers, id } => Facts::Get { operation: "get", tiers, id },
        }
    }
}

impl CapabilityRequest {
    pub(crate) fn facts(&self) -> Facts<'_> {
        let Self { capability, function, arguments } = self;
        Facts::Capability { capability, function, arguments }
    }
}
