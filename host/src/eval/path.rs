//! What a case is judged on: the path that a run took, by the host's own records.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::Value;

use super::case::Reach;
use crate::error::Result;
use crate::run::{Decision, Recording, Ruling, Run, ToolResult};
use crate::tool::Toolbox;
use crate::trace::{self, Usage};
use crate::vocabulary::{EventType, StopReason, ToolStatus};

/// With original values, and never masks.
#[derive(Default)]
pub struct Path {
    pub calls: Vec<Call>,
    pub steps: u32,
    pub stop_reason: Option<StopReason>,
    pub why: Option<String>,
    pub answer: Option<String>,
    pub usage: Usage,
    pub in_packets: HashSet<String>,
    /// Each entry that reached a guest, by a packet or a read, with the first step where it did.
    pub entries_seen: HashMap<String, u32>,
    /// The step of each memory write, and the tool that made it.
    pub writes: Vec<(u32, Option<String>)>,
}

#[derive(Debug, Clone)]
pub struct Call {
    pub step: u32,
    pub tool: String,
    /// As text, where they are not JSON.
    pub arguments: Value,
    pub reach: Reach,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Remembered {
    memory_refs: Vec<String>,
    entries: Vec<Id>,
    id: Option<String>,
}

#[derive(Deserialize)]
struct Id {
    id: String,
}

impl Path {
    pub fn of_run(recording: &Recording, run: &Run, toolbox: &Toolbox) -> Result<Self> {
        let mut path = Self {
            stop_reason: run.stop_reason,
            why: run.why.clone(),
            answer: run.answer.clone(),
            usage: run.usage,
            ..Self::default()
        };
        let (mut by_id, mut rejected) = (HashMap::new(), HashSet::new());
        for line in &recording.lines {
            path.steps = path.steps.max(line.step);
            let in_call = by_id.get(&crate::run::call_id(line.call)).copied();
            match (line.kind, in_call.and_then(|index: usize| path.calls.get_mut(index))) {
                (EventType::Decision, _) => {
                    let Decision::Call { calls } = trace::parse(line)? else { continue };
                    for call in calls {
                        by_id.insert(call.id, path.calls.len());
                        let arguments = call.unparsed.map_or(call.arguments, Value::String);
                        path.calls.push(Call {
                            step: line.step,
                            tool: call.tool,
                            arguments,
                            reach: Reach::Attempted,
                        });
                    }
                }
                (EventType::ArgumentsRejected, _) => {
                    rejected.insert(trace::parse::<Ruling>(line)?.call_id);
                }
                (EventType::ToolStarted, Some(call)) => call.reach = Reach::Called,
                (EventType::ToolResult, Some(call)) => {
                    let result: ToolResult = trace::parse(line)?;
                    call.reach = match result.status {
                        ToolStatus::Ok => Reach::Succeeded,
                        ToolStatus::Error if !rejected.contains(&result.call_id) => Reach::Called,
                        _ => Reach::Attempted,
                    };
                    // What it would have done is unknown, and must not pass for nothing.
                    if result.stand_in
                        && toolbox.get(&call.tool).is_some_and(|tool| tool.can_write_memory)
                    {
                        path.writes.push((line.step, Some(result.tool)));
                    }
                }
                (EventType::MemoryWrite, call)
                    if trace::parse::<Remembered>(line)?.id.is_some() =>
                {
                    path.writes.push((line.step, call.map(|call| call.tool.clone())));
                }
                (EventType::ContextBuilt | EventType::MemoryRead, _) => {
                    let Remembered { memory_refs, entries, .. } = trace::parse(line)?;
                    for id in
                        entries.into_iter().map(|entry| entry.id).chain(memory_refs.iter().cloned())
                    {
                        path.entries_seen.entry(id).or_insert(line.step);
                    }
                    path.in_packets.extend(memory_refs);
                }
                _ => {}
            }
        }
        Ok(path)
    }
}
