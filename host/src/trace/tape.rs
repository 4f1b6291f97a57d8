//! The part of a journal that the agent has yet to go through again.

use std::collections::{HashMap, VecDeque};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Halt, Line, parse};
use crate::error::Result;
use crate::secret::same_but_for_secrets;
use crate::vocabulary::{EventType, Source};

/// The first point where an agent did something other than what is recorded.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Divergence {
    pub step: u32,
    /// Absent where the recording had ended.
    pub recorded: Option<Happening>,
    pub replayed: Happening,
}

/// One side of a [`Divergence`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Happening {
    #[serde(rename = "type")]
    pub kind: EventType,
    pub data: Value,
}

#[derive(Default)]
pub struct Tape {
    lines: VecDeque<Line>,
    /// What people said, by call id. They decide in any order, so it is looked up.
    said: HashMap<(EventType, String), Line>,
    /// Whether another agent is being held against the recording. It is judged by what it does, so
    /// it may explain itself otherwise and leave out a read.
    deeds_only: bool,
}

impl Tape {
    pub fn new(lines: impl IntoIterator<Item = Line>, deeds_only: bool) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct About {
            call_id: String,
        }

        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Resumed {
            retry_from: Option<u32>,
        }
        let mut tape = Self { deeds_only, ..Self::default() };
        for line in lines {
            if line.kind == EventType::Resumed {
                if let Some(from) = parse::<Resumed>(&line)?.retry_from {
                    while tape.lines.pop_back_if(|it| it.seq >= from).is_some() {}
                }
            } else if is_from_a_person(line.kind) {
                tape.said.insert((line.kind, parse::<About>(&line)?.call_id), line);
            } else if is_sequenced(line.kind, line.call) && !tape.ignores(line.kind, line.call) {
                tape.lines.push_back(line);
            }
        }
        Ok(tape)
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub fn front(&self) -> Option<&Line> {
        self.lines.front()
    }

    pub fn ignores(&self, kind: EventType, call: u32) -> bool {
        self.deeds_only && call == 0 && kind.source() == Source::Guest
    }

    pub fn said(&self, kind: EventType, call_id: &str) -> Option<&Line> {
        self.said.get(&(kind, call_id.to_owned()))
    }

    /// Takes the next record, which must be of one of `kinds` and agree with `data`. None at the end.
    pub fn take(
        &mut self,
        step: u32,
        kinds: &[EventType],
        data: &Value,
    ) -> Result<Option<Line>, Halt> {
        while let Some(line) = self.lines.front() {
            let recorded = parse(line)?;
            if kinds.contains(&line.kind) && agree(&recorded, data) {
                return Ok(self.lines.pop_front());
            }
            let may_skip = self.deeds_only && line.kind == EventType::MemoryRead;
            if !may_skip {
                let recorded = Some(Happening { kind: line.kind, data: recorded });
                return Err(diverged(step, recorded, kinds[0], data.clone()));
            }
            self.lines.pop_front();
        }
        Ok(None)
    }

    /// Takes the next record if it happened inside this tool call.
    pub fn take_from_call(&mut self, call: u32) -> Option<Line> {
        self.lines.pop_front_if(|line| line.call == call)
    }
}

pub fn diverged(step: u32, recorded: Option<Happening>, kind: EventType, data: Value) -> Halt {
    Halt::Diverged(Box::new(Divergence { step, recorded, replayed: Happening { kind, data } }))
}

/// Whether the record has all that was replayed. It may have more, such as the reply to a request.
fn agree(recorded: &Value, replayed: &Value) -> bool {
    replayed.as_object().is_some_and(|fields| {
        fields.iter().all(|(key, value)| same_but_for_secrets(&recorded[key], value))
    })
}

fn is_from_a_person(kind: EventType) -> bool {
    matches!(
        kind,
        EventType::ApprovalDecided | EventType::QuestionAnswered | EventType::DoubtResolved
    )
}

/// Whether every pass through the run meets this record at the same point.
pub fn is_sequenced(kind: EventType, call: u32) -> bool {
    match kind {
        EventType::RunStarted | EventType::Stop | EventType::Resumed => false,
        // Where the agent's output is cut depends on the redaction patterns of the day.
        EventType::OutputCaptured => call != 0,
        _ => !is_from_a_person(kind),
    }
}
