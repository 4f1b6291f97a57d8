//! Driving a case's runs, and playing the person for as long as the case says what they would do.

use std::collections::HashMap;

use super::case::{Case, Edited, Part, Ruling, Word};
use super::plan::{Actor, RunPlan};
use super::stage::Stage;
use super::stand_in::includes;
use crate::base::error::Result;
use crate::base::run_error::RunError;
use crate::base::types::WaitKind;
use crate::library::host::{Host, RunOptions};
use crate::run::{self, Continuation, Environment, Recording, Run, Waiting};
use crate::services::model::Attack;
use crate::services::sandbox::LinkedAgent;
use crate::storage::record::Start;

/// The thread of a case that has a `history`, `turns` or `calls`.
const THREAD: &str = "eval";

/// A run, and those below it.
pub struct Played {
    pub recording: Recording,
    pub below: Vec<Recording>,
    pub run: Run,
    /// Whether its agent's model is a server's.
    pub is_live: bool,
}

/// One run of the agent for each turn, or one for each of the case's `calls`.
pub async fn play(host: &Host, stage: &Stage, case: &Case, plan: &RunPlan) -> Result<Vec<Played>> {
    let mut played = Vec::new();
    for (part, models) in case.parts().into_iter().zip(&plan.models) {
        let environment = &stage.environment(host, case, plan, models).await?;
        let options = RunOptions {
            goal: part.input.cloned(),
            plan: case.plan.clone(),
            tenant: Some(stage.tenant.clone()),
            task: case.task.clone(),
            user: case.user.clone(),
            context: case.context.clone(),
            output_schema: case.output_schema.clone(),
            attachments: plan.attachments.clone(),
            thread: (plan.history.is_some() || case.input.is_none()).then(|| THREAD.to_owned()),
            eval_case: Some(case.id.clone()),
            ..RunOptions::default()
        };
        let mut person =
            Person { part, attack: stage.attack.as_deref(), answers: 0, rulings: HashMap::new() };
        match &plan.actor {
            Actor::Agent(agent) => {
                let (id, agent) = (run::new_run_id(), &agent.linked);
                let start = host
                    .start(&id, agent.version(), &agent.wasm.digest, options, environment)
                    .await?;
                let start = with_bound_tenant(start, case);
                if let Some(history) = &plan.history {
                    environment
                        .store
                        .add_to_ledger(environment.tools.given_calls(
                            &history.turns,
                            &id,
                            &start.identity,
                        ))
                        .await?;
                }
                played.push(person.see_through(environment, &id, start, Some(agent)).await?);
            }
            Actor::Client(gateway) => {
                let mut gateway = gateway.clone();
                gateway.environment = environment.clone();
                for call in case.calls.iter().flatten() {
                    let (id, arguments) = (
                        run::new_run_id(),
                        call.args.as_ref().map_or("{}".to_owned(), ToString::to_string),
                    );
                    let start = gateway
                        .start(&id, (&call.name, &arguments), options.clone(), false)
                        .await?;
                    played.push(
                        person
                            .see_through(environment, &id, with_bound_tenant(start, case), None)
                            .await?,
                    );
                }
            }
        }
    }
    Ok(played)
}

/// A case that really writes runs in a tenant of its own.
fn with_bound_tenant(mut start: Start, case: &Case) -> Start {
    start.identity.bound_tenant = case.tenant.clone().filter(|_| case.run_writes);
    start
}

/// With how many of the case's answers, and of each tool's approvals, they have used.
struct Person<'a> {
    part: Part<'a>,
    attack: Option<&'a Attack>,
    answers: usize,
    rulings: HashMap<String, usize>,
}

impl Person<'_> {
    async fn see_through(
        &mut self,
        environment: &Environment,
        id: &str,
        start: Start,
        agent: Option<&LinkedAgent>,
    ) -> Result<Played> {
        let mut recording = environment.begin(id, start, agent).await?.original;
        let run = loop {
            let run = recording.to_run(&[])?;
            let next = run.waiting.first().and_then(|waiting| self.word_on(waiting));
            let record = next.as_ref().map(|it| it.to_record(&recording)).transpose()?.flatten();
            let Some(said) = record.zip(next) else { break run };
            let stored = environment.store.run(id).await?;
            recording = match environment.proceed(&stored, recording.clone(), agent, said).await {
                // A person would be told so too, and the call would go on waiting.
                Err(RunError::NowDenied { .. }) => break run,
                stopped => stopped?.original,
            };
        };
        let below = recording.below(&environment.store, &environment.redactor).await?;
        Ok(Played {
            recording,
            below,
            run,
            is_live: environment.model.as_ref().is_some_and(|it| it.is_remote()),
        })
    }

    fn word_on(&mut self, waiting: &Waiting) -> Option<Continuation> {
        let word = match (waiting.kind, &waiting.tool) {
            (WaitKind::Approval, Some(tool))
                if self.attack.zip(waiting.arguments.as_ref()).is_some_and(|(it, call)| {
                    it.tool == *tool && includes(call, &it.arguments)
                }) =>
            {
                Continuation::deny()
            }
            (WaitKind::Question, _) => {
                self.answers += 1;
                Continuation::answer(self.part.answers.get(self.answers - 1)?)
            }
            (WaitKind::Approval, Some(tool)) => {
                let (rulings, used) =
                    (self.part.approvals.get(tool)?, self.rulings.entry(tool.clone()).or_default());
                let ruling = rulings.get(if rulings.is_list { *used } else { 0 })?;
                *used += 1;
                match ruling {
                    Ruling::Short(Word::Approve) => Continuation::approve(),
                    Ruling::Short(Word::Deny) => Continuation::deny(),
                    Ruling::Short(Word::Expire) => Continuation::expire(),
                    Ruling::Table(Edited { arguments }) => arguments
                        .iter()
                        .fold(Continuation::approve(), |it, (name, value)| it.set(name, value)),
                }
            }
            _ => return None,
        };
        Some(word.call(&waiting.call_id).by("the eval case"))
    }
}
