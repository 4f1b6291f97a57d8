//! What a run has asked of people and what came of it, for whoever is about to decide.

use std::collections::HashSet;

use super::Host;
use crate::base::error::Result;
use crate::base::types::{EventType, StopReason, ToolStatus, WaitKind};
use crate::run::{Recording, Waiting};
use crate::storage::record::{
    self, Delegated, Line, Record, Response, Stop, Target, ToolResult, ToolStarted, Wait,
    WaitEnded, split_call_id,
};

const CUT_SHORT: &str = "the run was cut short while this call was under way";

/// A run's holds and writes, with those of its delegates. It is not masked.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Situation {
    /// Absent while the run is going on.
    pub stop_reason: Option<StopReason>,
    /// Whether nothing can make the run go on.
    pub has_ended: bool,
    /// The oldest first.
    pub holds: Vec<Hold>,
    pub writes: Vec<Write>,
}

/// One time that a run turned to a person.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Hold {
    /// Unique in its run. A call that is held again gets another.
    pub key: String,
    pub call_id: String,
    pub kind: WaitKind,
    pub state: HoldState,
    pub fate: Fate,
}

/// What became of a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fate {
    /// It has yet to run, or is under way.
    Pending,
    Made,
    /// The tool gave an error.
    Failed,
    NotMade,
    /// It was begun, and nothing says how it ended.
    Unknown,
    /// An approval did not let it run, and it went to a person once more.
    HeldAgain,
}

#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum HoldState {
    /// It can be decided now. With `was_cut_short`, the run has to be resumed first.
    #[non_exhaustive]
    Open {
        waiting: Box<Waiting>,
        targets: Vec<Target>,
        was_cut_short: bool,
    },
    /// It is not decided, and the run is at other work.
    Pending,
    Decided(WaitEnded),
    /// The run was resumed, by this person if any.
    Resumed(Option<String>),
    /// It ended with no decision, for this reason.
    Lapsed(String),
}

/// A call of a write tool that has begun.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Write {
    pub run_id: String,
    pub call_id: String,
    pub tool: String,
    pub fate: Fate,
}

/// A root, and then the runs below it.
struct Tree(Vec<Recording>);

#[derive(Default)]
struct Holds(Vec<Hold>);

impl Host {
    /// What a root has asked of people, and the writes that its tree has begun.
    pub async fn situation(&self, run: &str) -> Result<Situation> {
        let store = self.store_or_empty().await?;
        let root = self.unsealed(&store.run(run).await?).await?;
        let below = root.below(&store, self.redactor().await?).await?;
        let tree = Tree(
            [root].into_iter().chain(below).map(|it| self.scrubbed(it)).collect::<Result<_>>()?,
        );
        let (root, writes) = (&tree.0[0], tree.writes());

        let mut holds = Holds::of(root);
        let waits = root.last_stop().and_then(|it| it.read::<Stop>().ok()).map(|it| it.waiting);
        for mut waiting in root.waiting(waits.unwrap_or_default()) {
            if !waiting.totals.is_empty() {
                waiting.bring_totals_up_to_date(&store, root).await?;
            }
            let ruling = tree.owner_of(&waiting.call_id).and_then(|(run, id)| run.ruling(id));
            let targets = ruling.and_then(|it| it.flow).map(|it| it.targets).unwrap_or_default();
            if let Some(hold) = holds.pending(&waiting.call_id) {
                hold.state =
                    HoldState::Open { waiting: Box::new(waiting), targets, was_cut_short: false };
            }
        }
        if let Some(write) = writes.iter().find(|it| it.fate == Fate::Unknown) {
            match root.stop_reason {
                Some(StopReason::Interrupted) => holds.add_cut(tree.cut_short(write)),
                Some(reason) if reason.is_final() => {
                    holds.add_cut(HoldState::Lapsed(why_it_ended(root)));
                }
                _ => {}
            }
        }
        let mut held_later = HashSet::new();
        for hold in holds.0.iter_mut().rev().filter(|it| it.kind == WaitKind::Approval) {
            let own = tree.owner_of(&hold.call_id).map(|(run, id)| tree.fate(run, id));
            let is_last = held_later.insert(hold.call_id.clone());
            hold.fate = if is_last { own.unwrap_or(Fate::Pending) } else { Fate::HeldAgain };
        }
        Ok(Situation {
            stop_reason: root.stop_reason,
            has_ended: root.has_ended(),
            holds: holds.0,
            writes,
        })
    }

    /// Fails as going on with the run would, where its manifest, a key or a tool is missing. It changes nothing.
    pub async fn check_can_go_on(&self, run: &str) -> Result<()> {
        let (host, stored) = (self.for_run(run).await?, self.store().await?.run(run).await?);
        let start = host.unsealed(&stored).await?.start()?;
        let (_, agent) = Box::pin(host.as_recorded(&stored, &start)).await?;
        match agent {
            Some(agent) => Box::pin(host.prepare_delegates(&agent)).await,
            None => Ok(()),
        }
    }
}

fn why_it_ended(run: &Recording) -> String {
    let why = run.each::<Stop>().next_back().and_then(|it| it.why);
    why.unwrap_or_else(|| "the run has ended".to_owned())
}

impl Tree {
    /// The run whose own call this is, and the id that it has there.
    fn owner_of<'a>(&self, mut call_id: &'a str) -> Option<(&Recording, &'a str)> {
        let mut run = &self.0[0];
        while let Some((own, rest)) = split_call_id(call_id) {
            let child = run.each::<Delegated>().find(|it| it.call_id == own)?.child_run_id;
            (run, call_id) = (self.0.iter().find(|it| it.id == child)?, rest);
        }
        Some((run, call_id))
    }

    fn fate(&self, run: &Recording, call_id: &str) -> Fate {
        let root = &self.0[0];
        let denies_it = |it: WaitEnded| {
            it.call_id == call_id
                && matches!(it.response, Response::Resolution { happened: false, .. })
        };
        let is_its_result =
            |it: &&Line| it.kind == EventType::ToolResult && record::call_id(it.call) == call_id;
        let result =
            run.lines.iter().filter(is_its_result).flat_map(Line::read::<ToolResult>).next();
        match result.map(|it| it.status) {
            Some(ToolStatus::Ok) => Fate::Made,
            Some(ToolStatus::Error) if !run.each().any(denies_it) => Fate::Failed,
            Some(_) => Fate::NotMade,
            None if root.stop_reason.is_none() => Fate::Pending,
            None if run.each::<ToolStarted>().any(|it| it.call_id == call_id) => Fate::Unknown,
            None if root.has_ended() && run.has_begun(call_id) => Fate::Unknown,
            None if root.has_ended() => Fate::NotMade,
            None => Fate::Pending,
        }
    }

    fn writes(&self) -> Vec<Write> {
        let mut writes = Vec::new();
        for run in &self.0 {
            for ToolStarted { call_id, tool } in run.each() {
                let fate = self.fate(run, &call_id);
                writes.push(Write { run_id: run.id.clone(), fate, call_id, tool });
            }
        }
        writes
    }

    fn cut_short(&self, write: &Write) -> HoldState {
        let wait = Wait {
            call_id: write.call_id.clone(),
            kind: WaitKind::InDoubt,
            why: CUT_SHORT.to_owned(),
            expires_at: None,
            child: None,
        };
        let run = self.0.iter().find(|it| it.id == write.run_id);
        run.and_then(|it| it.waiting(vec![wait]).pop()).map_or(HoldState::Pending, |waiting| {
            HoldState::Open { waiting: Box::new(waiting), targets: Vec::new(), was_cut_short: true }
        })
    }
}

impl Holds {
    /// None of them is open yet.
    fn of(run: &Recording) -> Self {
        let mut holds = Self::default();
        for record in run.lines.iter().filter_map(|line| line.record().ok()) {
            match record {
                Record::Stop(stop) if stop.reason == StopReason::Blocked => {
                    holds.lapse(
                        |id| stop.waiting.iter().all(|it| it.call_id != id),
                        "it no longer waits",
                    );
                    for Wait { call_id, kind, .. } in stop.waiting {
                        if holds.pending(&call_id).is_none() {
                            holds.add(call_id, kind, HoldState::Pending);
                        }
                    }
                }
                Record::WaitEnded(ended) => {
                    if let Some(hold) = holds.pending(&ended.call_id) {
                        hold.state = HoldState::Decided(ended);
                    }
                }
                Record::ToolResult(it) => holds.lapse(|id| id == it.call_id, &it.content),
                Record::Resumed(it) => holds.add_cut(HoldState::Resumed(it.by)),
                _ => {}
            }
        }
        if run.has_ended() {
            holds.lapse(|_| true, &why_it_ended(run));
        }
        holds
    }

    fn add(&mut self, call_id: String, kind: WaitKind, state: HoldState) {
        let earlier = self.0.iter().filter(|it| it.call_id == call_id).count();
        self.0.push(Hold {
            key: format!("{call_id}-{earlier}"),
            call_id,
            kind,
            state,
            fate: Fate::Pending,
        });
    }

    /// A break in the run is the hold of no call, so that the resumption which ends it has the same key.
    fn add_cut(&mut self, state: HoldState) {
        self.add(String::new(), WaitKind::InDoubt, state);
    }

    fn pending(&mut self, call_id: &str) -> Option<&mut Hold> {
        self.0.iter_mut().find(|it| it.call_id == call_id && matches!(it.state, HoldState::Pending))
    }

    fn lapse(&mut self, is_meant: impl Fn(&str) -> bool, why: &str) {
        for hold in &mut self.0 {
            if matches!(hold.state, HoldState::Pending) && is_meant(&hold.call_id) {
                hold.state = HoldState::Lapsed(why.to_owned());
            }
        }
    }
}
