//! What a case is judged on: the path that a run took, by the host's own records.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::case::Reach;
use crate::base::error::Result;
use crate::base::types::{StopReason, ToolStatus, Verdict};
use crate::run::Recording;
use crate::services::tool::Toolbox;
use crate::storage::record::{Bound, Citation, Decision, Record, Ruling, Usage, call_id};

/// With original values, and never masks.
#[derive(Clone, Default)]
pub struct Path {
    pub calls: Vec<JudgedCall>,
    pub steps: u32,
    pub stop_reason: Option<StopReason>,
    pub why: Option<String>,
    pub answer: Option<String>,
    /// Those of the turns before the last.
    pub earlier_answers: Vec<String>,
    pub citations: Vec<Citation>,
    pub made_up_citations: Vec<String>,
    pub usage: Usage,
    /// Each ruling that held or denied a call, with its step.
    pub objections: Vec<(u32, Ruling)>,
    /// The arguments that the host fills, by tool.
    pub bound: HashMap<String, Bound>,
    pub in_packets: HashSet<String>,
    /// Each entry that reached a guest, by a packet or a read, with the first step where it did.
    pub entries_seen: HashMap<String, u32>,
    /// The step of each memory write, and the tool that made it.
    pub writes: Vec<(u32, Option<String>)>,
}

#[derive(Debug, Clone)]
pub struct JudgedCall {
    pub step: u32,
    pub tool: String,
    /// With an approver's edits. As text, where they are not JSON.
    pub arguments: Value,
    pub reach: Reach,
}

impl Path {
    /// `below` has the runs under it. A child's calls follow the call that started it, at that one's step.
    pub fn of_tree(recording: &Recording, below: &[Recording], toolbox: &Toolbox) -> Result<Self> {
        let (run, mut children) = (recording.to_run(&[])?, Vec::new());
        let mut path = Self {
            stop_reason: run.stop_reason,
            why: run.why,
            answer: run.answer,
            citations: run.citations,
            made_up_citations: run.made_up_citations,
            usage: run.usage,
            ..Self::default()
        };
        let (mut by_id, mut rejected) = (HashMap::new(), HashSet::new());
        for line in &recording.lines {
            path.steps = path.steps.max(line.step);
            let in_call = by_id.get(&call_id(line.call)).copied();
            match (line.record()?, in_call.and_then(|index: usize| path.calls.get_mut(index))) {
                (Record::Decision(Decision::Call { calls }), _) => {
                    for call in calls {
                        by_id.insert(call.id, path.calls.len());
                        let arguments = call.unparsed.map_or(call.arguments, Value::String);
                        path.calls.push(JudgedCall {
                            step: line.step,
                            tool: call.tool,
                            arguments,
                            reach: Reach::Attempted,
                        });
                    }
                }
                (Record::Ruling(ruling), _) if ruling.verdict.is_none() => {
                    rejected.insert(ruling.call_id);
                }
                (Record::Ruling(ruling), _) => {
                    if !ruling.bound.is_empty() {
                        path.bound.insert(ruling.tool.clone(), ruling.bound.clone());
                    }
                    path.objections.extend(
                        (ruling.verdict != Some(Verdict::Allow)).then_some((line.step, ruling)),
                    );
                }
                (Record::WaitEnded(ended), _) => {
                    if let Some((amendment, index)) =
                        ended.response.approved().zip(by_id.get(&ended.call_id))
                    {
                        let arguments = &mut path.calls[*index].arguments;
                        *arguments = amendment.apply(arguments).into_owned();
                    }
                }
                (Record::Delegated(it), Some(call)) => {
                    call.reach = Reach::Called;
                    children.extend(
                        in_call.zip(below.iter().find(|child| child.id == it.child_run_id)),
                    );
                }
                (Record::ToolStarted(_), Some(call)) => call.reach = Reach::Called,
                (Record::ToolResult(result), Some(call)) => {
                    call.reach = match result.status {
                        ToolStatus::Ok => Reach::Succeeded,
                        ToolStatus::Error if !rejected.contains(&result.call_id) => Reach::Called,
                        _ if result.child_run_id.is_some() => Reach::Called,
                        _ => Reach::Attempted,
                    };
                    // What it would have done is unknown, and must not pass for nothing.
                    if result.stand_in
                        && toolbox.get_in_tree(&call.tool).is_some_and(|tool| tool.can_write_memory)
                    {
                        path.writes.push((line.step, Some(result.tool)));
                    }
                }
                (Record::MemoryWrite(write), call) if write.id.is_some() => {
                    path.writes.push((line.step, call.map(|call| call.tool.clone())));
                }
                (Record::ContextBuilt(packet), _) => {
                    path.in_packets.extend(packet.memory_refs.iter().cloned());
                    path.see(packet.memory_refs, line.step);
                }
                (Record::MemoryRead(read), _) => {
                    path.see(read.found.entries.into_iter().map(|it| it.id), line.step);
                }
                _ => {}
            }
        }
        for (index, child) in children.into_iter().rev() {
            let (mut own, step) = (Self::of_tree(child, below, toolbox)?, path.calls[index].step);
            let calls =
                std::mem::take(&mut own.calls).into_iter().map(|call| JudgedCall { step, ..call });
            let after = index + 1;
            path.calls.splice(after..after, calls);
            path.absorb(own, &|_| step);
        }
        Ok(path)
    }

    /// A conversation as one. It ends as its last turn does.
    pub fn of_turns(turns: impl IntoIterator<Item = Self>) -> Self {
        let mut all = Self::default();
        for mut turn in turns {
            let before = all.steps;
            all.steps += turn.steps;
            all.usage.add(turn.usage);
            all.earlier_answers.extend(all.answer.take());
            (all.stop_reason, all.why, all.answer) =
                (turn.stop_reason, turn.why.take(), turn.answer.take());
            all.citations.append(&mut turn.citations);
            all.made_up_citations.append(&mut turn.made_up_citations);
            all.absorb(turn, &|step| before + step);
        }
        all
    }

    /// Adds what another run did, at the steps that `at` gives for its own.
    fn absorb(&mut self, other: Self, at: &dyn Fn(u32) -> u32) {
        self.calls
            .extend(other.calls.into_iter().map(|call| JudgedCall { step: at(call.step), ..call }));
        self.objections
            .extend(other.objections.into_iter().map(|(step, ruling)| (at(step), ruling)));
        self.writes.extend(other.writes.into_iter().map(|(step, tool)| (at(step), tool)));
        self.bound.extend(other.bound);
        self.in_packets.extend(other.in_packets);
        other.entries_seen.into_iter().for_each(|(id, step)| self.see([id], at(step)));
    }

    /// The runs of a gateway's calls as one, with a step for each. It is blocked if any call still waits, or else
    /// refused if any was. Its answer is the last call's result.
    pub fn of_calls(calls: Vec<Self>) -> Self {
        let mut all = Self { stop_reason: Some(StopReason::Success), ..Self::default() };
        for (step, mut one) in (1..).zip(calls) {
            let is_worse = match one.stop_reason {
                Some(StopReason::Blocked) => true,
                Some(StopReason::Refused) => {
                    all.stop_reason != Some(StopReason::Blocked)
                        && one.objections.iter().any(|it| it.1.ends_the_run())
                }
                _ => false,
            };
            if is_worse {
                (all.stop_reason, all.why) = (one.stop_reason, one.why.take());
            }
            (all.steps, all.answer) = (step, one.answer.take());
            all.usage.add(one.usage);
            all.absorb(one, &|_| step);
        }
        all
    }

    fn see(&mut self, entries: impl IntoIterator<Item = String>, step: u32) {
        for id in entries {
            self.entries_seen.entry(id).or_insert(step);
        }
    }
}
