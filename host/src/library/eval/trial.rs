//! One try at one case.

use std::sync::Arc;

use serde_json::Value;

use super::case::{Case, Expected};
use super::judge::Judge;
use super::path::Path;
use super::plan::{Plan, RunPlan, Subject};
use super::play::play;
use super::report::{CaseResult, EvalStatus};
use super::stand_in::StandIn;
use super::trajectory;
use super::transcript::Transcript;
use crate::base::error::{Error, Result, bad_input};
use crate::base::manifest::Limit;
use crate::base::secret::RunCredentials;
use crate::base::types::{EventType, StopReason};
use crate::library::host::{DEFAULT_TENANT, Host, RunOptions};
use crate::run::{self, Environment, Recording, Run, Tools};
use crate::storage::journal::Writer;
use crate::storage::record::{
    AgentVersion, Heading, Identity, ModelCall, ModelOutcome, Record, Stop,
};
use crate::storage::store::{Batch, Entry, Finished, NewRun, Store};

/// The thread of a case that has a `history` or `calls`.
const THREAD: &str = "eval";

/// A private store that one worker uses for case after case, with the memory that it holds.
#[derive(Default)]
pub struct Scratch(Option<Used>);

struct Used {
    store: Store,
    tenant: String,
    /// Absent if the run may have changed the memory.
    held: Option<Arc<[Entry]>>,
}

impl Scratch {
    /// With these entries, and nothing else. One that is not given back is never used again.
    async fn take(&mut self, host: &Host, tenant: &str, memory: &Arc<[Entry]>) -> Result<Store> {
        let store = match self.0.take() {
            Some(Used { store, tenant: last, held: Some(held) })
                if last == tenant && Arc::ptr_eq(&held, memory) =>
            {
                return Ok(store);
            }
            Some(Used { store, tenant: last, .. }) => {
                store.delete_tenant(&last).await.map(|()| store)?
            }
            None => host.private_store().await?,
        };
        add_memory(host, &store, tenant, memory).await.map(|()| store)
    }

    async fn give_back(
        &mut self,
        store: Store,
        tenant: &str,
        held: Option<Arc<[Entry]>>,
    ) -> Result<Finished> {
        let trace = store.take_runs().await?;
        self.0 = Some(Used { store, tenant: tenant.to_owned(), held });
        Ok(trace)
    }
}

async fn add_memory(host: &Host, store: &Store, tenant: &str, memory: &Arc<[Entry]>) -> Result<()> {
    if let Some(language) = host.manifest().memory.language {
        store.set_language(tenant, language).await?;
    }
    store.add_entries(tenant, memory.clone()).await
}

/// The result, and the trace if it has yet to reach the durable store.
pub async fn trial(
    host: &Host,
    plan: &Plan,
    scratch: &mut Scratch,
) -> (CaseResult, Option<Finished>) {
    let mut result = CaseResult::blank(plan);
    let tried = match &plan.subject {
        _ if host.is_interrupted() => Err(Error::Host("the host was told to stop".to_owned())),
        Subject::Run(run) => try_run(host, &plan.case, run, scratch, &mut result).await,
        Subject::Thread(thread) => host.redactor().await.map(|redactor| {
            let judge = Judge { path: &thread.path, redactor, price: host.manifest().price() };
            record(&mut result, &judge, &plan.case.expected, None);
            result.run_id = Some(thread.last_run_id.clone());
            None
        }),
        Subject::Transcript(transcript) => {
            try_transcript(host, &plan.case, transcript, scratch, &mut result).await
        }
    };
    let trace = tried.unwrap_or_else(|error| {
        result.fail_with_error(host.scrub(&error.to_string()));
        None
    });
    (result, trace)
}

fn credentials(case: &Case) -> Result<RunCredentials> {
    let mut credentials = RunCredentials::default();
    for (name, variable) in &case.credentials_env {
        let unset = |_| {
            bad_input!(
                "the variable {} is not set. Set it to the credential `{name}`",
                variable.as_str()
            )
        };
        credentials.set(name.clone(), &std::env::var(variable.as_str()).map_err(unset)?);
    }
    Ok(credentials)
}

async fn try_run(
    host: &Host,
    case: &Case,
    plan: &RunPlan,
    scratch: &mut Scratch,
    result: &mut CaseResult,
) -> Result<Option<Finished>> {
    let environment = plan.actor.environment(host, plan.script.clone()).await?;
    let mut environment = environment.with_credentials(credentials(case)?)?;
    let toolbox = &environment.tools.toolbox;
    let tools = match case.policy {
        Some(_) => Tools::new(toolbox.clone(), plan.policy.clone()),
        None => Tools::clone(&environment.tools),
    };
    environment.tools =
        Arc::new(Tools { stand_in: Some(Arc::new(StandIn::new(case, toolbox.clone()))), ..tools });
    (environment.observer, environment.given_turns) = (None, plan.history.clone());
    environment.attachments.clone_from(&plan.attachments);

    // A real write must be on disk before it starts. There, a tenant of its own keeps the case apart.
    let tenant = if case.run_writes {
        format!("eval-{}", run::new_run_id())
    } else {
        case.tenant.as_deref().map_or(DEFAULT_TENANT.to_owned(), |it| host.scrub(it))
    };
    let options = RunOptions {
        goal: case.input.clone().or(case.goal.clone()),
        plan: case.plan.clone(),
        tenant: Some(tenant.clone()),
        task: case.task.clone(),
        user: case.user.clone(),
        context: case.context.clone(),
        output_schema: case.output_schema.clone(),
        attachments: plan.attachments.clone(),
        thread: (plan.history.is_some() || case.calls.is_some()).then(|| THREAD.to_owned()),
        eval_case: Some(case.id.clone()),
        ..RunOptions::default()
    };
    if case.run_writes {
        host.follow_folders().await?;
        add_memory(host, &environment.store, &tenant, &plan.memory).await?;
    } else {
        environment.store = scratch.take(host, &tenant, &plan.memory).await?;
    }

    let played = Box::pin(play(host, &environment, case, plan, options)).await;
    let trace = if case.run_writes {
        environment.store.drop_counts_of(&tenant).await?;
        environment.store.delete_tenant(&tenant).await.map(|()| None)
    } else {
        let has_written =
            |(it, _): &(Recording, _)| it.of_kind(EventType::MemoryWrite).next().is_some();
        let is_unchanged = played.as_ref().is_ok_and(|runs| !runs.iter().any(has_written));
        scratch
            .give_back(
                environment.store.clone(),
                &tenant,
                is_unchanged.then(|| plan.memory.clone()),
            )
            .await
            .map(Some)
    };
    let mut played = played?;

    let paths = played
        .iter()
        .map(|(recording, run)| Path::of_run(recording, run, &environment.tools.toolbox));
    let mut paths = paths.collect::<Result<Vec<_>>>()?;
    let path = if case.calls.is_some() { Path::of_calls(paths) } else { paths.remove(0) };
    let price = host.manifest().price();
    let judge = Judge { path: &path, redactor: &environment.redactor, price };
    record(result, &judge, &case.expected, Some(StopReason::Success));
    if let Some(why) =
        played.iter().find_map(|(recording, run)| why_no_verdict(&environment, recording, run))
    {
        result.fail_with_error(judge.mask(&why));
    }
    let Some((_, run)) = played.pop() else { return trace };
    if let (Value::Object(versions), Value::Object(of_run)) =
        (&mut result.versions, environment.redactor.masked(run.versions))
    {
        versions.extend(of_run);
    }
    result.run_id = Some(run.run_id);
    trace
}

fn record(
    result: &mut CaseResult,
    judge: &Judge,
    expected: &Expected,
    default_stop: Option<StopReason>,
) {
    let of_trajectory = expected.trajectory.iter().flat_map(|it| trajectory::judge(judge, it));
    let failures = judge.failures(expected, of_trajectory, default_stop);
    result.status = if failures.is_empty() { EvalStatus::Pass } else { EvalStatus::Fail };
    result.passes = usize::from(failures.is_empty());
    result.reasons = failures.iter().map(|failure| failure.reason.clone()).collect();
    result.failures = failures;
    result.answer = judge.path.answer.as_deref().map(|answer| judge.mask(answer));
    (result.stop_reason, result.steps) = (judge.path.stop_reason, judge.path.steps);
    (result.usage, result.cost) = (judge.path.usage, judge.cost());
}

/// A run that got no word from its model, or that the host cut short, shows nothing of the agent.
fn why_no_verdict(environment: &Environment, recording: &Recording, run: &Run) -> Option<String> {
    let model_error =
        match recording.each::<ModelCall>().next_back().map(|it| it.completion.outcome) {
            Some(ModelOutcome::Error(error)) => Some(error.parts().1.to_owned()),
            _ => None,
        };
    let may_have_hung = run.limit == Some(Limit::Timeout)
        && environment.model.as_ref().is_some_and(|model| model.is_remote());
    let was_cut_short = may_have_hung || run.stop_reason == Some(StopReason::Interrupted);
    model_error.or(run.why.clone().filter(|_| was_cut_short))
}

async fn try_transcript(
    host: &Host,
    case: &Case,
    transcript: &Transcript,
    scratch: &mut Scratch,
    result: &mut CaseResult,
) -> Result<Option<Finished>> {
    const AGENT: &str = "a transcript";
    let (path, redactor) = (&transcript.path, host.redactor().await?);
    let judge = Judge { path, redactor, price: None };
    record(result, &judge, &case.expected, None);
    // The user has the transcript already, so it is stored only where a failure points into it.
    if result.status == EvalStatus::Pass {
        return Ok(None);
    }

    let id = run::new_run_id();
    let mut writer = Writer::new(&id, DEFAULT_TENANT, redactor.clone(), None);
    let (goal, eval_case) = (transcript.goal().to_owned(), Some(case.id.clone()));
    let agent = AgentVersion { name: AGENT.to_owned(), ..AgentVersion::default() };
    let mut append =
        |step, record: Record| writer.append(step, &record, &redactor.scrubber().clean(&record));
    let started_at =
        append(0, Box::new(Heading { goal, eval_case, agent, ..Heading::default() }).into()).at;
    for (step, record) in transcript.events() {
        append(step, record);
    }
    if let Some(reason) = path.stop_reason {
        append(path.steps, Stop { why: path.why.clone(), ..Stop::plain(reason) }.into());
    }

    let identity =
        Identity { tenant: DEFAULT_TENANT.to_owned(), task: id.clone(), ..Identity::default() };
    let listing = run::listing(&id, AGENT, transcript.goal(), &identity, started_at, redactor);
    let listing = NewRun { eval_case: Some(redactor.label(&case.id)), ..listing };
    let store = scratch.take(host, DEFAULT_TENANT, &Arc::default()).await?;
    let whole = Batch { stop: path.stop_reason, ..writer.take_batch() };
    // Nobody else can write to a private store, so there is nothing to wait for.
    store
        .begin_run(
            listing,
            None,
            whole,
            crate::storage::store::Patience::of(std::time::Duration::ZERO),
        )
        .await?;
    result.run_id = Some(id);
    scratch.give_back(store, DEFAULT_TENANT, Some(Arc::default())).await.map(Some)
}
