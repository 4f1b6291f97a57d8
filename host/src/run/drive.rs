//! The loop. It is the same whether the run is new, catching up or being replayed.

use std::sync::Arc;

use futures_util::StreamExt;
use serde_json::json;

use super::call::{Delegator, RuledCall, Settled};
use super::decision::inexact_numbers;
use super::flow::Tracker;
use super::packet::{Observation, Packets};
use super::tools::Tools;
use super::{citations, gate, output};
use crate::base::error::Error;
use crate::base::manifest::Limit;
use crate::base::types::{StopReason, ToolStatus, WaitKind};
use crate::base::{json, time};
use crate::services::capability::RunContext;
use crate::services::capability::bindings::agent as wit;
use crate::services::sandbox::LinkedAgent;
use crate::services::tool::{ASK, HAND_BACK, Schema};
use crate::storage::record::{
    AnswerRejected, Decision, LoneCall, Start, Stop, ToolCall, ToolResult, Wait, with_note,
};

pub struct Driver<'a> {
    run: &'a Arc<RunContext>,
    /// A replay has neither of these.
    tools: Option<&'a Tools>,
    delegator: Option<&'a dyn Delegator>,
    start: &'a Start,
    flow: Tracker<'a>,
    calls: u32,
    tool_errors: usize,
    /// Of the last decision's calls.
    inexact_numbers: Vec<Option<String>>,
    /// Set by a call whose result ends the run: a handoff's answer, or the reason for handing back.
    last_word: Option<ToolResult>,
}

impl<'a> Driver<'a> {
    pub fn new(
        run: &'a Arc<RunContext>,
        start: &'a Start,
        outside: Option<(&'a Tools, &'a dyn Delegator)>,
    ) -> Self {
        let (tools, delegator) = outside.unzip();
        let flow = Tracker::new(run, start, tools);
        Self {
            run,
            tools,
            delegator,
            start,
            flow,
            calls: 0,
            tool_errors: 0,
            inexact_numbers: Vec::new(),
            last_word: None,
        }
    }

    /// Takes the run from its first step to its next stop. A run that is one call has no agent.
    pub async fn steps(mut self, agent: Option<&LinkedAgent>) -> Result<Stop, Stop> {
        let (journal, limits) = (&self.run.journal, &self.run.journal.budget.limits);
        let start = self.start;
        journal.taint.add(start.untrusted, start.unvetted);
        let Some(agent) = agent else { return self.lone_call(start.call.as_ref()).await };
        let mut instance = agent.instantiate(self.run, start.random_seed()).await?;
        self.run.attachments.lock().takes_any = agent.sees_attachments();
        let mut packets = Packets::new(start, self.run, &agent.readable_tiers);
        let schema = start.output_schema.as_ref().map(output::compile).transpose()?;
        let (mut step, mut observations, mut wrong_answers) = (0, Vec::new(), 0);
        loop {
            step += 1;
            limits.check(Limit::Steps, step as usize)?;
            journal.budget.check_room()?;
            journal.cursor.lock().step = step;

            let summary = format!(
                "step {step} of {}; calls so far: {}; errors: {}",
                limits.max_steps, self.calls, self.tool_errors
            );
            packets.build(step, summary, observations).await?;
            if journal.is_live() {
                journal.reporter.waiting_for("the agent is deciding");
            }
            let decision = match packets.handed_to.take() {
                Some(tool) => wit::Decision::Call(vec![wit::Call {
                    tool,
                    arguments: json!({ "goal": start.goal }).to_string(),
                }]),
                None => instance.decide(&packets.context).await?,
            };
            let decision = match decision {
                wit::Decision::Call(calls) if let Some(question) = self.question_in(&calls) => {
                    wit::Decision::Ask(question)
                }
                wit::Decision::Answer(text) if schema.is_some() => {
                    wit::Decision::Answer(output::unfenced(&text).to_owned())
                }
                other => other,
            };
            if let Some(why) = self.reject(&decision, schema.as_ref())? {
                wrong_answers += 1;
                if wrong_answers > output::RETRIES {
                    let why = format!(
                        "the agent gave {wrong_answers} answers that don't fit the output schema. Of the last, {why}"
                    );
                    return Ok(Stop::new(StopReason::InvalidDecision, why));
                }
                observations = vec![Observation {
                    call_id: format!("answer-{wrong_answers}"),
                    tool: None,
                    status: ToolStatus::Error,
                    content: format!(
                        "That answer can't be used: {why}. Answer again, with only JSON that fits the schema."
                    ),
                    attachments: Vec::new(),
                }];
                continue;
            }
            let decision = self.witness(decision)?;
            if let Some(flaw) = decision.flaw() {
                return Ok(Stop::new(StopReason::InvalidDecision, flaw));
            }
            observations = match decision {
                Decision::Answer { answer } => {
                    return Ok(citations::success(self.run, &answer).await?);
                }
                Decision::Stop { stop_reason, why } => {
                    return Ok(Stop::new(stop_reason, format!("the agent stopped: {why}")));
                }
                Decision::Ask { call_id, .. } => vec![self.ask(call_id)?],
                Decision::Call { calls } => self.call(&calls).await?,
            };
            if let Some(ToolResult { content, answers, .. }) = self.last_word.take() {
                self.witness(wit::Decision::Answer(content.clone()))?;
                return Ok(Stop {
                    handed_back: !answers,
                    ..citations::success(self.run, &content).await?
                });
            }
        }
    }

    /// A lone call of the host's `ask_user` is a question like any agent's.
    fn question_in(&self, calls: &[wit::Call]) -> Option<String> {
        let [call] = calls else { return None };
        let is_asking =
            self.start.asks && call.tool == ASK && self.start.tools.iter().any(|it| it.name == ASK);
        let arguments = is_asking.then(|| json::parse_arguments(&call.arguments))?.ok()?;
        arguments["question"].as_str().filter(|it| !it.trim().is_empty()).map(str::to_owned)
    }

    /// The caller decided on the call, and its result is the answer.
    async fn lone_call(&mut self, call: Option<&LoneCall>) -> Result<Stop, Stop> {
        let missing = || Error::Host("the run has neither an agent nor a call".to_owned());
        let LoneCall { tool, arguments, .. } = call.ok_or_else(missing)?.clone();
        self.run.journal.cursor.lock().step = 1;
        let observed =
            match self.witness(wit::Decision::Call(vec![wit::Call { tool, arguments }]))? {
                Decision::Call { calls } => self.call(&calls).await?.pop(),
                _ => None,
            };
        let Observation { status, content, .. } = observed.ok_or_else(missing)?;
        Ok(match status {
            ToolStatus::Ok => {
                self.witness(wit::Decision::Answer(content))?;
                Stop::plain(StopReason::Success)
            }
            ToolStatus::Refused => Stop::new(StopReason::Refused, content),
            ToolStatus::Error => Stop::new(StopReason::ToolFailure, content),
        })
    }

    /// Records an answer that does not fit the schema, and says why. It is judged as it would be stored.
    fn reject(
        &self,
        decision: &wit::Decision,
        schema: Option<&Schema>,
    ) -> Result<Option<String>, Stop> {
        let (wit::Decision::Answer(answer), Some(schema)) = (decision, schema) else {
            return Ok(None);
        };
        let journal = &self.run.journal;
        journal.budget.check(Limit::DecisionBytes, answer.len())?;
        let Err(why) = output::check(schema, &journal.redactor.scrubber().text(answer)) else {
            return Ok(None);
        };
        journal.reporter.drop_text(0);
        Ok(Some(journal.witness(0, AnswerRejected { answer: answer.clone(), why })?.why))
    }

    /// The decision as it is recorded, which is without known secrets.
    fn witness(&mut self, decision: wit::Decision) -> Result<Decision, Stop> {
        let journal = &self.run.journal;
        self.inexact_numbers = inexact_numbers(&decision);
        Ok(journal.witness(0, Decision::read(decision, self.calls, &journal.budget.limits)?)?)
    }

    fn ask(&mut self, call_id: String) -> Result<Observation, Stop> {
        self.calls += 1;
        let (kind, why) = (WaitKind::Question, "the agent asks a person".to_owned());
        match self.run.journal.response(kind, &call_id).and_then(|it| it.for_agent()) {
            Some((status, content)) => {
                self.flow.note_answer(&content);
                Ok(Observation { call_id, tool: None, status, content, attachments: Vec::new() })
            }
            None => {
                Err(self
                    .block(vec![Wait { call_id, kind, why, expires_at: None, child: None }], &[]))
            }
        }
    }

    /// Rules on all of the calls before any runs, so a decision that policy denies in part has no effect,
    /// and a person sees all that is held at once.
    async fn call(&mut self, calls: &[ToolCall]) -> Result<Vec<Observation>, Stop> {
        let (mut ruled, run) = (Vec::new(), self.run);
        for (call, inexact_number) in calls.iter().zip(&self.inexact_numbers) {
            self.calls += 1;
            let ruling = gate::rule(
                run,
                self.tools,
                &mut self.flow,
                (call, self.calls),
                inexact_number.as_deref(),
            )
            .await?;
            self.flow.note_ruling(call, &ruling);
            let Self { start, tools, delegator, calls: number, .. } = *self;
            ruled.push(RuledCall { run, start, tools, delegator, number, call, ruling });
        }
        let first_denied = ruled.iter().position(|it| it.ruling.ends_the_run());

        let (mut observations, mut rest) = (Vec::new(), &ruled[first_denied.unwrap_or(0)..]);
        while !rest.is_empty() && self.last_word.is_none() {
            for next in self.carry_out_next(rest).await? {
                rest = &rest[1..];
                match next {
                    Settled::Done(result) => match self.observe(result) {
                        Ok(observation) => observations.push(observation),
                        Err(stop) => {
                            // The reads that went on beside it are recorded too.
                            rest.iter().try_for_each(|it| {
                                run.journal.recorded_call(it.number).map(drop)
                            })?;
                            return Err(stop);
                        }
                    },
                    Settled::Waits(waits) => return Err(self.block(waits, rest)),
                    Settled::Stops(stop) => return Err(stop),
                }
            }
        }
        Ok(observations)
    }

    /// The first of these calls, and if that is a read, the reads that follow it too.
    async fn carry_out_next(&self, calls: &[RuledCall<'_>]) -> Result<Vec<Settled>, Stop> {
        let (journal, mut settled) = (&self.run.journal, Vec::new());
        let at_once = journal.budget.limits.max_reads_at_once;
        let may_overlap = calls.len() > 1 && at_once > 1 && journal.is_live();
        let reads =
            &calls[..calls.iter().take_while(|it| may_overlap && it.is_a_plain_read()).count()];
        if reads.len() < 2 {
            return Ok(vec![calls[0].carry_out().await?]);
        }
        reads[1..].iter().for_each(|it| journal.hold_back(it.number));
        let each: Vec<_> = reads.iter().map(|it| Box::pin(it.carry_out())).collect();
        let mut in_order = futures_util::stream::iter(each).buffered(at_once);
        for read in reads {
            journal.let_in(read.number);
            settled.extend(in_order.next().await.transpose()?);
        }
        journal.commit().await?;
        Ok(settled)
    }

    fn observe(&mut self, result: ToolResult) -> Result<Observation, Stop> {
        self.flow.note_result(&result);
        let hands_back =
            result.tool == HAND_BACK && self.start.parent.as_ref().is_some_and(|it| it.handoff);
        if result.status == ToolStatus::Ok && (result.answers || hands_back) {
            self.last_word = Some(result.clone());
        }
        let goes_on = result.denied_by_person || result.withheld.is_some();
        let ToolResult { call_id, tool, status, content, note, limit, attachments, .. } = result;
        let limits = &self.run.journal.budget.limits;
        if let Some(limit) = limit.filter(|limit| limit.is_shared()) {
            return Err(limits.breach(limit).into());
        }
        if status == ToolStatus::Refused && !goes_on {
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
        Ok(Observation {
            call_id,
            tool: Some(tool),
            status,
            content: with_note(note.as_deref(), content),
            attachments,
        })
    }

    fn block(&self, first: Vec<Wait>, later: &[RuledCall]) -> Stop {
        let now = time::now();
        let held = later.iter().filter(|it| it.ruling.holds() && it.ruling.expired(now).is_none());
        let waits = held.map(|it| it.ruling.wait());
        let open = waits.filter(|it| self.run.journal.response(it.kind, &it.call_id).is_none());
        let waiting = first.into_iter().chain(open).collect();
        Stop { waiting, ..Stop::new(StopReason::Blocked, "it waits for a person") }
    }
}
