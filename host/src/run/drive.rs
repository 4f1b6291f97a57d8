//! The loop. It is the same whether the run is new, catching up or being replayed.

use std::sync::Arc;

use super::call::{Carried, Ruled, ToolResult};
use super::decision::{Call, Decision};
use super::packet::{Observation, Packets};
use super::person::{Answer, Approval};
use super::stop::{Stop, Wait, WaitKind};
use super::{LoneCall, Start, Tools, gate};
use crate::capability::RunContext;
use crate::capability::bindings::agent as wit;
use crate::error::Error;
use crate::manifest::Limit;
use crate::sandbox::LinkedAgent;
use crate::trace;
use crate::vocabulary::{EventType, StopReason, ToolStatus, Verdict};

struct Driver<'a> {
    run: &'a Arc<RunContext>,
    tools: Option<&'a Tools>,
    calls: u32,
    tool_errors: usize,
}

/// Takes a run from its first step to its next stop.
pub async fn drive(
    start: &Start,
    agent: Option<&LinkedAgent>,
    run: &Arc<RunContext>,
    tools: Option<&Tools>,
) -> Stop {
    let mut driver = Driver { run, tools, calls: 0, tool_errors: 0 };
    if start.untrusted {
        run.journal.distrust();
    }
    let (Ok(stop) | Err(stop)) = match (agent, &start.call) {
        (Some(agent), _) => driver.steps(start, agent).await,
        (None, Some(call)) => driver.lone_call(call).await,
        (None, None) => {
            Err(Error::Host("the run has neither an agent nor a call".to_owned()).into())
        }
    };
    stop
}

impl Driver<'_> {
    async fn steps(&mut self, start: &Start, agent: &LinkedAgent) -> Result<Stop, Stop> {
        let (journal, limits) = (&self.run.journal, &self.run.journal.limits);
        let mut instance = agent.instantiate(self.run, start.random_seed()).await?;
        let mut packets = Packets::new(start, self.run, &agent.readable_tiers);
        let (mut step, mut observations) = (0, Vec::new());
        loop {
            step += 1;
            limits.check(Limit::Steps, step as usize)?;
            journal.check_room()?;
            journal.begin_step(step);

            let summary = format!(
                "step {step} of {}; calls so far: {}; errors: {}",
                limits.max_steps, self.calls, self.tool_errors
            );
            let context = packets.build(step, summary, observations).await?;
            if journal.is_live() {
                journal.waiting_for("the agent is deciding");
            }
            let decision = self.witness(instance.decide(context).await?)?;
            if let Some(flaw) = decision.flaw() {
                return Ok(Stop::new(StopReason::InvalidDecision, flaw));
            }
            observations = match decision {
                Decision::Answer { .. } => return Ok(Stop::success()),
                Decision::Stop { stop_reason, why } => {
                    return Ok(Stop::new(stop_reason, format!("the agent stopped: {why}")));
                }
                Decision::Ask { call_id, .. } => vec![self.ask(call_id)?],
                Decision::Call { calls } => self.call(&calls).await?,
            };
        }
    }

    /// The caller decided on the call, and its result is the answer.
    async fn lone_call(&mut self, LoneCall { tool, arguments }: &LoneCall) -> Result<Stop, Stop> {
        self.run.journal.begin_step(1);
        let call = wit::Call { tool: tool.clone(), arguments: arguments.clone() };
        let observed = match self.witness(wit::Decision::Call(vec![call]))? {
            Decision::Call { calls } => self.call(&calls).await?.pop(),
            _ => None,
        };
        let Observation { status, content, .. } =
            observed.ok_or_else(|| Error::Host("the run's call is missing".to_owned()))?;
        Ok(match status {
            ToolStatus::Ok => {
                self.witness(wit::Decision::Answer(content)).map(|_| Stop::success())?
            }
            ToolStatus::Refused => Stop::new(StopReason::Refused, content),
            ToolStatus::Error => Stop::new(StopReason::ToolFailure, content),
        })
    }

    /// The decision as it is recorded, which is without known secrets.
    fn witness(&self, decision: wit::Decision) -> Result<Decision, Stop> {
        let journal = &self.run.journal;
        let decision = Decision::read(decision, self.calls, &journal.limits)?;
        Ok(match journal.witness(0, EventType::Decision, &decision)? {
            Some(data) => {
                trace::read::<Decision>(EventType::Decision, &data)?.completed_from(decision)
            }
            None => decision,
        })
    }

    fn ask(&mut self, call_id: String) -> Result<Observation, Stop> {
        self.calls += 1;
        match self.run.journal.said(EventType::QuestionAnswered, &call_id)? {
            Some(Answer { text, .. }) => {
                Ok(Observation { call_id, tool: None, status: ToolStatus::Ok, content: text })
            }
            None => Err(Stop::blocked(vec![Wait {
                call_id,
                kind: WaitKind::Question,
                why: "the agent asks a person".to_owned(),
            }])),
        }
    }

    /// Rules on all of the calls before any runs, so a decision that is denied in part has no effect,
    /// and a person sees all that is held at once.
    async fn call(&mut self, calls: &[Call]) -> Result<Vec<Observation>, Stop> {
        let mut ruled = Vec::new();
        for call in calls {
            self.calls += 1;
            ruled.push(Ruled {
                number: self.calls,
                call,
                ruling: gate::rule(self.run, self.tools, call)?,
            });
        }
        let first_denied = ruled.iter().position(|it| it.ruling.verdict == Some(Verdict::Deny));

        let mut observations = Vec::new();
        for (index, next) in ruled.iter().enumerate().skip(first_denied.unwrap_or(0)) {
            match next.carry_out(self.run, self.tools).await? {
                Carried::Out(result) => observations.push(self.observe(result)?),
                Carried::Held(wait) => return Err(self.block(wait, &ruled[index + 1..])?),
            }
        }
        Ok(observations)
    }

    fn observe(&mut self, result: ToolResult) -> Result<Observation, Stop> {
        let ToolResult { call_id, tool, status, content, denied_by_person, limit, .. } = result;
        let limits = &self.run.journal.limits;
        if let Some(limit) = limit.filter(|limit| limit.is_shared()) {
            return Err(limits.breach(limit).into());
        }
        if status == ToolStatus::Refused && !denied_by_person {
            return Err(Stop::new(StopReason::Refused, content));
        }
        self.tool_errors += usize::from(status == ToolStatus::Error);
        if let Err(breach) = limits.check(Limit::ToolErrors, self.tool_errors) {
            let why = format!("{tool} failed: {content}. With that, the run {breach}");
            return Err(Stop {
                limit: Some(breach.limit),
                ..Stop::new(StopReason::ToolFailure, why)
            });
        }
        Ok(Observation { call_id, tool: Some(tool), status, content })
    }

    fn block(&self, first: Wait, later: &[Ruled]) -> Result<Stop, Stop> {
        let mut waiting = vec![first];
        for held in later.iter().filter(|it| it.ruling.verdict == Some(Verdict::ApprovalRequired)) {
            if self
                .run
                .journal
                .said::<Approval>(EventType::ApprovalDecided, &held.call.id)?
                .is_none()
            {
                waiting.push(held.wait(WaitKind::Approval, held.ruling.why.clone()));
            }
        }
        Ok(Stop::blocked(waiting))
    }
}
