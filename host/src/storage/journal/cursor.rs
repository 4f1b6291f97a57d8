//! Where an agent stands in its journal, and the records that it has yet to go through again.

use std::collections::{HashMap, VecDeque};

use jiff::Timestamp;
use serde_json::Value;

use super::Halt;
use crate::base::error::Result;
use crate::base::json;
use crate::base::secret::same_but_for_secrets;
use crate::base::types::{EventType, Source, WaitKind};
use crate::storage::record::{
    Data, Divergence, Happening, Line, Record, Resumed, WaitEnded, call_id,
};

#[derive(Default)]
pub struct Cursor {
    pub step: u32,
    /// When the last host record that the run has passed was first written. It is the time as the agent
    /// knows it, and so the same on every pass.
    pub time: Timestamp,
    lines: VecDeque<Line>,
    /// People decide in any order, so these are looked up.
    pub(super) responses: HashMap<(WaitKind, String), WaitEnded>,
    /// Whether another agent is being held against the recording. It is judged by what it does, so
    /// it may explain itself otherwise and leave out a read.
    deeds_only: bool,
}

impl Cursor {
    /// `lines` are originals, from the run's first.
    pub fn new(lines: impl IntoIterator<Item = Line>, deeds_only: bool) -> Result<Self> {
        let mut cursor = Self { deeds_only, ..Self::default() };
        for line in lines {
            if line.kind == EventType::RunStarted && line.seq == 0 {
                cursor.time = line.at;
            } else if line.kind == EventType::Resumed {
                if let Some(from) = line.read::<Resumed>()?.retry_from {
                    while cursor.lines.pop_back_if(|it| it.seq >= from).is_some() {}
                }
            } else if WaitEnded::KINDS.contains(&line.kind) {
                let ended = WaitEnded::of(line.record()?);
                cursor
                    .responses
                    .extend(ended.map(|it| ((it.response.kind(), it.call_id.clone()), it)));
            } else if is_sequenced(line.kind, line.call) && !cursor.ignores(line.kind, line.call) {
                // An approval does not reach past a later ruling on its call.
                if line.kind == EventType::PolicyDecision && line.call != 0 {
                    cursor.responses.remove(&(WaitKind::Approval, call_id(line.call)));
                }
                // The child has had what was said to it before this.
                if line.kind == EventType::ChildStopped {
                    let of_child = call_id(line.call) + ".";
                    cursor.responses.retain(|(_, id), _| !id.starts_with(&of_child));
                }
                cursor.lines.push_back(line);
            }
        }
        Ok(cursor)
    }

    pub fn is_at_the_end(&self) -> bool {
        self.lines.is_empty()
    }

    /// The first record that the agent has not come to.
    pub fn next(&self) -> Option<&Line> {
        self.lines.front()
    }

    pub(super) fn ignores(&self, kind: EventType, call: u32) -> bool {
        self.deeds_only && call == 0 && kind.source() == Source::Guest
    }

    /// Takes the next record, if it is of one of `kinds` and has these facts.
    pub(super) fn take(&mut self, kinds: &[EventType], facts: &Value) -> Option<(Record, Line)> {
        while let Some(line) = self.lines.front() {
            if kinds.contains(&line.kind)
                && let Ok(record) = line.record()
                && same_but_for_secrets(&json::to_value(&record.facts()), facts)
            {
                return self.lines.pop_front().map(|line| (record, line));
            }
            if !(self.deeds_only && line.kind == EventType::MemoryRead) {
                break;
            }
            self.lines.pop_front();
        }
        None
    }

    /// Takes the next record if it happened inside this tool call.
    pub(super) fn take_from_call(&mut self, call: u32) -> Option<Line> {
        self.lines.pop_front_if(|line| line.call == call)
    }

    /// Takes the next record if it is of one of `kinds`, and happened in no tool call.
    pub(super) fn take_any(&mut self, kinds: &[EventType]) -> Option<Line> {
        self.lines.pop_front_if(|line| line.call == 0 && kinds.contains(&line.kind))
    }

    pub(super) fn keep_time(&mut self, passed: &Line) {
        if passed.kind.source() == Source::Host {
            self.time = self.time.max(passed.at);
        }
    }

    pub(super) fn diverged(&self, kind: EventType, data: Value) -> Halt {
        let recorded =
            self.next().map(|it| Happening { kind: it.kind, data: it.json().unwrap_or_default() });
        let replayed = Happening { kind, data };
        Halt::Diverged(Box::new(Divergence { step: self.step, recorded, replayed }))
    }
}

/// Whether every pass through the run meets this record at the same point.
pub fn is_sequenced(kind: EventType, call: u32) -> bool {
    match kind {
        EventType::RunStarted
        | EventType::Stop
        | EventType::Resumed
        | EventType::AttachmentStored => false,
        // Where the agent's output is cut depends on the redaction patterns of the day.
        EventType::OutputCaptured => call != 0,
        _ => !WaitEnded::KINDS.contains(&kind),
    }
}
