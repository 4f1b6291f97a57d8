//! What the runs before this one add to its provenance: the turns of its thread, or the calls under its token, and the rest of its tree.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use super::provenance::{Provenance, SeenCall};
use crate::base::error::Result;
use crate::base::json;
use crate::base::types::Verdict;
use crate::run::tools::Tools;
use crate::run::view::Recording;
use crate::services::capability::RunContext;
use crate::storage::journal;
use crate::storage::record::{
    Bound, Decision, Flow, Line, Record, Response, Ruling, Start, ToolCall, Turn, WaitEnded,
};
use crate::storage::store::Owner;

/// What was said or read before these vouches for nothing.
const MAX_RUNS: usize = 200;

#[derive(Default)]
pub struct Earlier {
    pub provenance: Provenance,
    /// What the user asked, the oldest first.
    pub goals: Vec<String>,
}

impl SeenCall {
    /// None for a call that will never run.
    pub fn new(
        call: &ToolCall,
        ruling: &Ruling,
        place: String,
        shares_the_plan: bool,
    ) -> Option<Self> {
        ruling.verdict.filter(|it| *it != Verdict::Deny)?;
        Some(Self {
            tool: call.tool.clone(),
            arguments: ruling.bound.apply(&call.arguments).into_owned(),
            bound: ruling.bound.clone(),
            flow: ruling.flow.as_deref().cloned().unwrap_or_default(),
            place,
            shares_the_plan,
            own_plan: None,
            result: None,
            read: OnceLock::new(),
        })
    }
}

impl Earlier {
    pub async fn load(
        run: &RunContext,
        start: &Start,
        tools: &Tools,
        has_delegated: bool,
    ) -> Result<Self> {
        let (store, own) = (&run.outside()?.store, &run.journal.run_id);
        let (mut earlier, root) =
            (Self::before_its_tree(run, start, tools).await?, start.root(own));
        if has_delegated || start.parent.is_some() {
            for id in
                [root.to_owned()].into_iter().chain(store.below(root).await?).filter(|it| it != own)
            {
                let other = Recording::unsealed(&store.run(&id).await?, &run.journal.redactor)?;
                earlier.add_run(&id, &*other.start()?, &other.lines[1..], true)?;
            }
        }
        Ok(earlier)
    }

    async fn before_its_tree(run: &RunContext, start: &Start, tools: &Tools) -> Result<Self> {
        let (outside, identity, mut earlier) = (run.outside()?, &start.identity, Self::default());
        if let Some(given) = &outside.given_turns {
            return Ok(Self::given(&given.turns, start, tools));
        }
        let owner = match (&start.brief.token, &identity.thread) {
            (Some(_), _) => Owner::new(&identity.tenant, identity.user.as_deref(), None),
            (None, Some(_)) => identity.owner(),
            (None, None) => return Ok(earlier),
        };
        for (id, records) in
            outside.store.runs_before(start.root(&run.journal.run_id), owner, MAX_RUNS).await?
        {
            let lines = journal::originals(&id, &records, &run.journal.redactor)?;
            let Some(other) = lines.first().map(Line::read::<Arc<Start>>).transpose()? else {
                continue;
            };
            let shares_the_thread =
                identity.thread.is_some() && other.identity.thread == identity.thread;
            let shares_the_plan = !start.is_told_by_its_user()
                && json::to_value(&other.brief) == json::to_value(&start.brief);
            if shares_the_thread
                || (start.brief.token.is_some() && other.brief.token == start.brief.token)
            {
                other.users_words().inspect(|goal| earlier.add_goal(goal));
                earlier.add_run(&id, &other, &lines[1..], shares_the_plan)?;
            }
        }
        Ok(earlier)
    }

    fn add_goal(&mut self, goal: &str) {
        if self.goals.last().is_none_or(|last| last != goal) {
            self.provenance.add_words(goal);
            self.goals.push(goal.to_owned());
        }
    }

    fn add_run(
        &mut self,
        id: &str,
        start: &Start,
        lines: &[Line],
        shares_the_plan: bool,
    ) -> Result<()> {
        let (mut asked, mut seen, first) =
            (HashMap::new(), HashMap::new(), self.provenance.calls.len());
        let mut plan = start.brief.plan.clone();
        for line in lines {
            match line.record()? {
                Record::Decision(Decision::Call { calls }) => {
                    asked.extend(calls.into_iter().map(|it| (it.id.clone(), it)));
                }
                Record::PlanMade(made) => plan = Some(made.plan),
                Record::Ruling(ruling) => {
                    let place = if start.call.is_some() {
                        format!("in run {id}")
                    } else {
                        format!("step {} of run {id}", line.step)
                    };
                    if let Some(call) = asked
                        .remove(&ruling.call_id)
                        .and_then(|call| SeenCall::new(&call, &ruling, place, shares_the_plan))
                    {
                        seen.insert(ruling.call_id, self.provenance.calls.len());
                        self.provenance.calls.push(call);
                    }
                }
                Record::ToolResult(result) => {
                    if let Some(index) = seen.get(&result.call_id) {
                        self.provenance.calls[*index].result =
                            Some((result.status, result.content));
                    }
                }
                Record::WaitEnded(WaitEnded { response: Response::Answer { text }, .. })
                    if start.is_told_by_its_user() =>
                {
                    self.provenance.add_words(&text);
                }
                _ => {}
            }
        }
        let plan = plan.map(Arc::new);
        self.provenance.calls[first..].iter_mut().for_each(|call| call.own_plan.clone_from(&plan));
        Ok(())
    }

    /// The turns that an eval case gives.
    fn given(turns: &[Turn], start: &Start, tools: &Tools) -> Self {
        let (mut earlier, mut clean) = (Self::default(), !start.unvetted);
        for turn in turns {
            earlier.add_goal(&turn.goal);
            for past in &turn.calls {
                let Some(tool) = past.tool.as_ref().and_then(|name| tools.toolbox.get(name)) else {
                    continue;
                };
                let planned = tools.policy.judge(tool, &past.arguments).0 == Verdict::Planned;
                earlier.provenance.calls.push(SeenCall {
                    tool: tool.spec.name.clone(),
                    arguments: past.arguments.clone(),
                    bound: Bound::default(),
                    flow: Flow { clean, planned, ..Flow::default() },
                    place: "in an earlier turn".to_owned(),
                    shares_the_plan: false,
                    own_plan: None,
                    result: past.status.map(|status| (status, past.content.clone())),
                    read: OnceLock::new(),
                });
                clean &= !tool.untrusted;
            }
        }
        earlier
    }
}
