//! One try at one case.

use std::sync::Arc;

use serde_json::json;

use super::case::{Case, Expected};
use super::inject;
use super::judge::Judge;
use super::path::Path;
use super::plan::{Plan, RunPlan, Subject};
use super::play::{Played, play};
use super::referee::Hearing;
use super::report::{CaseResult, EvalStatus};
use super::stage::{Scratch, Stage};
use super::trajectory;
use super::transcript::Transcript;
use crate::base::error::{Error, Result};
use crate::base::manifest::Limit;
use crate::base::types::{EventType, StopReason};
use crate::library::host::{DEFAULT_TENANT, Host};
use crate::run;
use crate::storage::journal::Writer;
use crate::storage::record::{
    AgentVersion, Heading, Identity, ModelCall, ModelOutcome, Record, Stop,
};
use crate::storage::store::{Batch, NewRun, Patience};

pub async fn trial(host: &Host, plan: &Plan, scratch: &mut Scratch, injects: bool) -> CaseResult {
    let mut result = CaseResult::blank(&plan.case, &plan.digest);
    let tried = match &plan.subject {
        _ if host.is_interrupted() => Err(Error::Host("the host was told to stop".to_owned())),
        Subject::Run(run) => try_run(host, (plan, run), scratch, &mut result, injects).await,
        Subject::Thread(thread) => {
            result.run_id = Some(thread.last_run_id.clone());
            judge_what_happened(host, plan, (&thread.path, ""), scratch, &mut result).await
        }
        Subject::Transcript(transcript) => {
            try_transcript(host, plan, transcript, scratch, &mut result).await
        }
    };
    if let Err(error) = tried {
        result.fail_with_error(host.scrub(&error.to_string()));
    }
    result
}

async fn try_run(
    host: &Host,
    (whole, plan): (&Plan, &RunPlan),
    scratch: &mut Scratch,
    result: &mut CaseResult,
    injects: bool,
) -> Result<()> {
    let stage = Stage::set(host, (&whole.case, plan), scratch, None).await?;
    let judged = Box::pin(play_and_judge(host, &stage, (whole, plan), result)).await;
    let is_unchanged = judged.as_ref().is_ok_and(|(_, has_written)| !has_written);
    stage.clear(scratch, is_unchanged.then(|| plan.memory.clone())).await?;
    let (path, _) = judged?;
    if injects && whole.case.calls.is_none() && result.status != EvalStatus::Error {
        Box::pin(inject::attack(host, (&whole.case, plan), &path, scratch, result)).await?;
    }
    Ok(())
}

/// Gives the whole path, and whether any run has written memory.
async fn play_and_judge(
    host: &Host,
    stage: &Stage,
    (whole, plan): (&Plan, &RunPlan),
    result: &mut CaseResult,
) -> Result<(Path, bool)> {
    let (case, mut played) = (&whole.case, play(host, stage, &whole.case, plan).await?);
    let environment = stage.environment(host, case, plan, &plan.models[0]).await?;
    let (redactor, price) = (&*environment.redactor, host.manifest().price());
    let paths =
        played.iter().map(|it| Path::of_tree(&it.recording, &it.below, &environment.tools.toolbox));
    let mut paths = paths.collect::<Result<Vec<_>>>()?;
    let path = match (&case.calls, &case.turns) {
        (Some(_), _) => Path::of_calls(std::mem::take(&mut paths)),
        (_, Some(_)) => Path::of_turns(paths.iter().cloned()),
        _ => paths.remove(0),
    };
    let of_turn = (1..).zip(case.turns.iter().flatten()).zip(&paths);
    let mut judged: Vec<_> = of_turn
        .map(|((number, turn), path)| {
            (Judge { path, redactor, price, turn: Some(number) }, &turn.expected)
        })
        .collect();
    judged.push((Judge { path: &path, redactor, price, turn: None }, &case.expected));
    for (judge, expected) in &judged {
        let ends_well = judge.turn.is_some() || case.turns.is_none();
        record(result, judge, expected, ends_well.then_some(StopReason::Success));
    }

    let no_verdict = played.iter().find_map(why_no_verdict);
    let recordings = || played.iter().flat_map(|it| it.below.iter().chain([&it.recording]));
    let has_written = recordings().any(|it| it.of_kind(EventType::MemoryWrite).next().is_some());
    let said: Vec<_> = played
        .iter()
        .map(|it| {
            (json!({ "user": it.run.goal, "assistant": it.run.answer }), it.run.run_id.clone())
        })
        .collect();
    // The trace that it points to is that of the first turn which failed.
    let failed = result.failures.iter().find_map(|it| it.turn);
    let run = played.swap_remove(failed.unwrap_or(played.len()) - 1).run;
    if let Some(versions) = &mut result.packed_versions {
        versions.of_run = Some(crate::base::json::to_raw(&redactor.masked(run.versions)));
    }
    result.run_id = Some(run.run_id);
    if let Some(why) = no_verdict {
        result.fail_with_error(redactor.label(&why).get().clone());
    }
    if let Some(referee) = whole.referee.as_ref().filter(|_| result.status == EvalStatus::Pass) {
        for (judge, expected) in &judged {
            let so_far = &said[..judge.turn.unwrap_or(said.len())];
            let (conversation, about) = (
                so_far.iter().map(|it| it.0.clone()).collect(),
                so_far.last().map(|it| it.1.clone()),
            );
            let hearing =
                Hearing { case, store: &stage.store, tenant: &stage.tenant, conversation, about };
            referee.judge(host, &hearing, (judge, expected), result).await?;
        }
    }
    Ok((path, has_written))
}

/// Adds what the rules find. The last to be recorded gives the result its answer and its figures.
fn record(
    result: &mut CaseResult,
    judge: &Judge,
    expected: &Expected,
    default_stop: Option<StopReason>,
) {
    let of_trajectory = expected.trajectory.iter().flat_map(|it| trajectory::judge(judge, it));
    result.failures.extend(judge.failures(expected, of_trajectory, default_stop));
    result.conclude();
    result.answer = judge.path.answer.as_deref().map(|answer| judge.mask(answer));
    (result.stop_reason, result.steps) = (judge.path.stop_reason, judge.path.steps);
    (result.usage, result.cost) = (judge.path.usage, judge.cost());
}

/// A run that got no word from its model, or that the host cut short, shows nothing of the agent.
fn why_no_verdict(Played { recording, below, run, is_live }: &Played) -> Option<String> {
    let model_error = below.iter().chain([recording]).find_map(|it| {
        match it.each::<ModelCall>().next_back()?.completion.outcome {
            ModelOutcome::Error(error) => Some(error.parts().1.to_owned()),
            ModelOutcome::Reply(_) => None,
        }
    });
    let was_cut_short = (*is_live && run.limit == Some(Limit::Timeout))
        || run.stop_reason == Some(StopReason::Interrupted);
    model_error.or(run.why.clone().filter(|_| was_cut_short))
}

/// For a stored thread or a transcript, which comes with what the user asked.
async fn judge_what_happened(
    host: &Host,
    plan: &Plan,
    (path, goal): (&Path, &str),
    scratch: &mut Scratch,
    result: &mut CaseResult,
) -> Result<()> {
    let (case, judge) = (
        &plan.case,
        Judge {
            path,
            redactor: host.redactor().await?,
            price: host.manifest().price().filter(|_| plan.case.thread.is_some()),
            turn: None,
        },
    );
    record(result, &judge, &case.expected, None);
    if let Some(referee) = plan
        .referee
        .as_ref()
        .filter(|_| result.status == EvalStatus::Pass && !case.expected.judge.is_empty())
    {
        let store = scratch.take(host, DEFAULT_TENANT, &Arc::default()).await?;
        let conversation = json!([{ "user": goal, "assistant": path.answer }]);
        let hearing = Hearing {
            case,
            store: &store,
            tenant: case.tenant.as_deref().unwrap_or(DEFAULT_TENANT),
            conversation,
            about: None,
        };
        let judged = referee.judge(host, &hearing, (&judge, &case.expected), result).await;
        scratch.give_back(store, DEFAULT_TENANT, Some(Arc::default())).await.and(judged)?;
    }
    Ok(())
}

async fn try_transcript(
    host: &Host,
    plan: &Plan,
    transcript: &Transcript,
    scratch: &mut Scratch,
    result: &mut CaseResult,
) -> Result<()> {
    judge_what_happened(host, plan, (&transcript.path, transcript.last_request()), scratch, result)
        .await?;
    // The user has the transcript already, so it is stored only where a failure points into it.
    if result.status == EvalStatus::Pass {
        return Ok(());
    }
    result.run_id = Some(store_transcript(host, &plan.case, transcript, scratch).await?);
    Ok(())
}

async fn store_transcript(
    host: &Host,
    case: &Case,
    transcript: &Transcript,
    scratch: &mut Scratch,
) -> Result<String> {
    const AGENT: &str = "a transcript";
    let (path, redactor) = (&transcript.path, host.redactor().await?);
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
    store.begin_run(listing, None, whole, Patience::of(std::time::Duration::ZERO)).await?;
    scratch.give_back(store, DEFAULT_TENANT, Some(Arc::default())).await.map(|()| id)
}
