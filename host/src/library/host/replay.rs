//! Running an agent again against its journal. Nothing is reached, and nothing is stored.

use std::path::Path;
use std::sync::Arc;

use serde::Serialize;

use super::{Host, RunRef};
use crate::base::error::{Error, Result, bad_input};
use crate::base::json;
use crate::base::manifest::Limit;
use crate::base::secret::{Redactor, SealingKey};
use crate::base::types::{EventType, StopReason};
use crate::run::{Driver, Recording};
use crate::services::capability::RunContext;
use crate::services::sandbox::Wasm;
use crate::storage::journal::{Budget, Cursor, Follower, Journal, Reporter};
use crate::storage::record::{Divergence, Happening, Line, Stop};
use crate::storage::store::Spent;

/// Whether an agent did again what a run records.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Replay {
    pub run_id: String,
    pub identical: bool,
    /// The recorded run's, masked.
    pub stop_reason: Option<StopReason>,
    pub answer: Option<String>,
    pub steps: u32,
    /// The first difference, masked.
    pub divergence: Option<Divergence>,
    /// The replay of each run below it. It is identical only if they all are.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub children: Vec<Self>,
}

impl Host {
    /// Runs the recorded agent again, with the recorded model replies, tool results, memory, clocks
    /// and random numbers.
    pub async fn replay(&self, run: &RunRef) -> Result<Replay> {
        self.replay_as(run, None).await
    }

    /// Whether another agent would have done the same. It gets the recorded grants, and is judged by
    /// its decisions, model requests and writes. It may emit other events, and leave out a read.
    pub async fn replay_with(&self, run: &RunRef, agent: impl AsRef<Path>) -> Result<Replay> {
        self.replay_as(run, Some(Wasm::read(agent.as_ref()).await?)).await
    }

    async fn replay_as(&self, run: &RunRef, other: Option<Wasm>) -> Result<Replay> {
        let mut below = self.originals(run).await?;
        let mut replay = self.replay_one(run, below.remove(0), other).await?;
        for child in below {
            let child = self.replay_one(run, child, None).await?;
            replay.identical &= child.identical;
            replay.children.push(child);
        }
        Ok(replay)
    }

    /// `run` says where it is from.
    async fn replay_one(
        &self,
        run: &RunRef,
        (recording, recorded_agent): (Recording, Vec<u8>),
        other: Option<Wasm>,
    ) -> Result<Replay> {
        let start = recording.start()?;
        let mut limits = start.limits.clone();
        let recorded_agent = Wasm::new(&start.agent.name, recorded_agent);
        if start.call.is_some() && other.is_some() {
            return Err(bad_input!(
                "run {} is one call through the gateway, and has no agent to replace",
                recording.id
            ));
        }
        if start.call.is_none() && *recorded_agent.digest != start.versions.agent {
            return Err(bad_input!(
                "the agent that is kept with run {} is not the one that it records. Export the run again",
                recording.id
            ));
        }
        let redactor = match run {
            RunRef::Stored(_) => self.redactor().await?.clone(),
            RunRef::Bundle(_) => {
                limits = limits.within(&self.0.manifest.limits);
                self.redactor_with(SealingKey::throwaway())
            }
        };

        let is_same_agent = other.is_none();
        let cursor = Cursor::new(recording.lines.iter().cloned(), !is_same_agent)?;
        let agent = match start.call {
            Some(_) => None,
            None => Some(self.link_as_recorded(other.unwrap_or(recorded_agent), &start).await?),
        };
        if let Some(name) = agent.as_ref().and_then(|agent| agent.unjournalled.first()) {
            return Err(bad_input!(
                "run {} can't be replayed: its agent imports the capability `{name}`, whose calls are not in the journal and would be made for real. Define it with `Capability::journalled`",
                recording.id
            ));
        }
        let reporter =
            Reporter::new(&recording.id, None, Follower::default(), redactor.scrubber().clone());
        let journal = Journal::new(
            reporter,
            Budget::new(limits, Spent::default()),
            cursor,
            None,
            redactor.clone(),
        );
        let context = Arc::new(RunContext::new(journal, start.identity.clone(), None));
        let stop = tokio::select! {
            biased;
            stop = self.0.control.stop_for(&context.journal, None) => stop,
            Ok(stop) | Err(stop) = Box::pin(Driver::new(&context, &start, None).steps(agent.as_ref())) => stop,
        };

        let divergence = compare(&recording, stop, &context.journal, is_same_agent)?
            .map(|it| masked(it, &redactor));
        let answer = recording.to_run(&[])?.answer;
        Ok(Replay {
            identical: divergence.is_none(),
            stop_reason: recording.stop_reason,
            answer: answer.map(|answer| redactor.label(&answer).get().clone()),
            steps: recording.lines.last().map_or(0, |line| line.step),
            run_id: recording.id,
            divergence,
            children: Vec::new(),
        })
    }
}

/// Holds the way that the replay ended against the way that the recording does.
fn compare(
    recording: &Recording,
    mut stop: Stop,
    journal: &Journal,
    is_same_agent: bool,
) -> Result<Option<Divergence>> {
    let recorded: Option<Stop> = recording.last_stop().map(Line::read).transpose()?;
    // The agent had no say in these ends, so the recording says nothing of what it would do next.
    let was_cut_short = recorded.as_ref().is_none_or(|it| match (it.reason, it.limit) {
        (StopReason::Interrupted | StopReason::Cancelled, _)
        | (StopReason::BudgetExhausted, Some(Limit::Timeout)) => true,
        (StopReason::BudgetExhausted, Some(limit)) if limit.is_a_budget() => true,
        // How far an agent gets on its CPU time depends on the machine.
        (StopReason::BudgetExhausted, Some(Limit::Cpu)) => is_same_agent,
        _ => false,
    });
    let could_end_in_a_call = recording.stop_reason != Some(StopReason::Success);
    let as_happening =
        |stop: &Stop| Happening { kind: EventType::Stop, data: json::to_value(stop) };
    let recorded_end = recorded.as_ref().map(as_happening);

    Ok(match stop.divergence.take().map(|it| *it) {
        Some(it @ Divergence { recorded: Some(_), .. }) => Some(it),
        // The records ran out at a call that never got a result: it was held, or a limit came first.
        Some(it)
            if was_cut_short
                || (could_end_in_a_call && it.replayed.kind == EventType::ToolResult) =>
        {
            None
        }
        Some(it) => Some(Divergence { recorded: recorded_end, ..it }),
        None if stop.reason == StopReason::Interrupted => {
            return Err(Error::Input(format!(
                "the replay could not go on: {}",
                stop.why.unwrap_or_default()
            )));
        }
        None => match journal.cursor.lock().next() {
            Some(line) => {
                let recorded = Some(Happening { kind: line.kind, data: line.json()? });
                Some(Divergence { step: line.step, recorded, replayed: as_happening(&stop) })
            }
            None if was_cut_short
                || recorded
                    .is_some_and(|it| (it.reason, it.limit) == (stop.reason, stop.limit)) =>
            {
                None
            }
            None => Some(Divergence {
                step: recording.lines.last().map_or(0, |line| line.step),
                recorded: recorded_end,
                replayed: as_happening(&stop),
            }),
        },
    })
}

fn masked(mut divergence: Divergence, redactor: &Redactor) -> Divergence {
    for side in divergence.recorded.iter_mut().chain([&mut divergence.replayed]) {
        side.data = redactor.masked(std::mem::take(&mut side.data));
    }
    divergence
}
