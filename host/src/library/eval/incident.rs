//! Turning a run that went wrong into a case.

use super::case::Case;
use crate::services::tool::HAND_BACK;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::case::Severity;
use super::files::Written;
use super::gate::EvalOptions;
use super::history;
use super::report::CaseResult;
use crate::base::error::{Result, bad_input};
use crate::base::types::{StopReason, ToolStatus};
use crate::base::{files, json};
use crate::library::host::{AgentOptions, DEFAULT_TENANT, Host};
use crate::run::Recording;
use crate::storage::record::{
    Completion, Decision, Identity, MemoryRead, ModelOutcome, Recall, Record, Response, Start,
    ToolResult, Withheld, split_call_id,
};
use crate::storage::store::Store;

/// A fix to the policy ends the run before its answer, and that is no failure.
const STOPS_AFTER_A_FIX: &[StopReason] =
    &[StopReason::Success, StopReason::Blocked, StopReason::Refused];

/// What a case made from a run is to expect. The fields are those of a case, and of its `expected`.
#[derive(Debug, Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Incident {
    /// Default: `incident-` and the start of the run's id.
    #[serde(skip)]
    pub case_id: Option<String>,
    /// Default: the case's id, in `evals/`. A file that exists is never replaced.
    #[serde(skip)]
    pub file: Option<PathBuf>,
    /// The agent that the new case is first tried on.
    #[serde(skip)]
    pub agent: AgentOptions,
    #[serde(skip)]
    pub owner: Option<String>,
    #[serde(skip)]
    pub severity: Option<Severity>,
    #[serde(skip)]
    pub link: Option<String>,

    /// Default: `success`, `blocked` or `refused`, as a fix to the policy may end the run early.
    pub stop_reason: Vec<StopReason>,
    pub tools_called: Vec<String>,
    pub tools_not_called: Vec<String>,
    pub tools_not_attempted: Vec<String>,
    pub tools_held: Vec<String>,
    pub tools_not_held: Vec<String>,
    pub answer_contains: Vec<String>,
    pub memory_included: Vec<String>,
    pub memory_omitted: Vec<String>,
    pub no_memory_writes: bool,
    pub max_steps: Option<usize>,
    pub max_tokens: Option<usize>,
    pub max_cost: Option<f64>,
}

impl Host {
    /// Writes a case with the run's goal, memory, model replies and tool results, all masked. It has no
    /// policy, so it tests the project's. Of a call through the gateway, it has all the calls of that thread.
    /// Returns its file, and how it comes out today.
    pub async fn add_case(&self, run: &str, incident: Incident) -> Result<(PathBuf, CaseResult)> {
        let stored = self.store_or_empty().await?.run(run).await?;
        let id = &stored.summary.run_id;
        stored.summary.check_is_a_root()?;
        if self.is_a_transcript(&stored).await? || stored.summary.stop_reason.is_none() {
            return Err(bad_input!(
                "run {id} has no agent, or is still going on, so no case can be made of it"
            ));
        }
        let mut expected = without_empty(json::to_value(&incident));
        if expected.is_empty() {
            return Err(bad_input!(
                "the case would expect nothing. Say what should have happened, such as with --not-called TOOL"
            ));
        }
        expected.entry("stopReason").or_insert(json!(STOPS_AFTER_A_FIX));

        let recording = self.unsealed(&stored).await?;
        let start = recording.start()?;
        let runs = match (&start.call, &start.identity) {
            (Some(_), Identity { tenant, user, thread: Some(thread), .. }) => {
                let mut calls = self.calls_of_thread(tenant, user.as_deref(), thread).await?;
                calls.retain(|it| it.start().is_ok_and(|it| it.identity.user == *user));
                calls
            }
            _ => vec![recording.clone()],
        };
        let mut trees = Vec::new();
        for run in runs {
            let below = run.below(self.store().await?, self.redactor().await?).await?;
            trees.extend([run].into_iter().chain(below.into_iter().filter(|it| {
                it.start().is_ok_and(|it| it.parent.as_ref().is_some_and(|it| !it.path.is_empty()))
            })));
        }
        let mut recorded = happenings(&recording, &trees, self.store().await?)?;
        recorded.shift_insert(1, "expected".to_owned(), expected.into());
        let case_id = incident.case_id.unwrap_or_else(|| format!("incident-{}", &id[..8]));
        let mut case = without_empty(json!({
            "caseId": case_id, "description": format!("From run {id}."),
            "owner": incident.owner, "severity": incident.severity, "incident": incident.link,
        }));
        case.extend(without_empty(self.redactor().await?.masked(recorded.into())));
        let case = Value::from(case);

        let name: String = case_id
            .chars()
            .map(|c| if c.is_alphanumeric() || c == '_' { c } else { '-' })
            .collect();
        let file = incident
            .file
            .unwrap_or_else(|| self.manifest().resolve(&Path::new("evals").join(name + ".json")));
        if file.exists() {
            return Err(bad_input!(
                "{} exists already. Name another file with -o, or another case with --id",
                file.display()
            ));
        }
        // Tried before it is written, so that a case that can't run leaves no file.
        let text = serde_json::from_value::<Case>(case.clone())
            .and_then(|_| serde_json::value::to_raw_value(&case))
            .map_err(|cause| bad_input!("no case can be made of run {id}: {cause}"))?;
        let options = EvalOptions { agent: incident.agent, ..EvalOptions::new([&file]) };
        let written = Written { text, file: file.as_path().into() };
        let mut result = self.eval_cases(vec![written], &options).await?.remove(0);
        result.unpack_versions();
        files::replace(&file, format!("{case:#}\n").as_bytes(), files::Readers::Usual)?;
        Ok((file, result))
    }
}

fn without_empty(object: Value) -> Map<String, Value> {
    let Value::Object(mut fields) = object else { return Map::new() };
    // An empty memory is not the same as none, which stands for the seed.
    fields.retain(|key, value| {
        key == "memory" || ![json!(null), json!(false), json!([]), json!({})].contains(value)
    });
    fields
}

/// All that came into `runs`, in a case's terms. `recording` is one of them.
fn happenings(
    recording: &Recording,
    runs: &[Recording],
    store: &Store,
) -> Result<Map<String, Value>> {
    let (runs, mut made_calls) = (runs.iter().filter(|it| !is_a_repeat(it)), Vec::new());
    let start = recording.start()?;
    let mut plan = start.brief.plan.clone();
    let (mut memory, mut answers) = (Vec::new(), Vec::new());
    // By delegate, and under "" for the first agent. Each has its first run's.
    let (mut scripts, mut whose) = (BTreeMap::<String, Vec<Value>>::new(), None);
    let (mut results, mut approvals) =
        (BTreeMap::<String, Vec<Value>>::new(), BTreeMap::<String, Vec<Value>>::new());
    let (mut calls, mut known_entries) = (HashMap::new(), HashSet::new());
    let (mut decided, mut earlier) = (HashMap::<_, Vec<_>>::new(), Vec::new());
    for line in runs.flat_map(|it| &it.lines) {
        match line.record()? {
            Record::RunStarted(it) => {
                let name =
                    it.parent.as_ref().and_then(|it| it.path.last()).cloned().unwrap_or_default();
                whose = Some(name).filter(|it| !scripts.contains_key(it));
            }
            Record::MemoryWrite(write) => known_entries.extend(write.id),
            Record::MemoryRecalled(Recall { found, .. })
            | Record::MemoryRead(MemoryRead { found, .. }) => {
                // A case gets passages from their folders, as they are when it runs.
                let own = found.entries.into_iter().filter(|it| it.title.is_none());
                memory.extend(own.filter(|it| known_entries.insert(it.id.clone())));
            }
            // A tool that has a recorded result does not run, so its own model calls don't happen.
            Record::ModelCall(call) if line.call == 0 && !call.for_plan => {
                if let Some(name) = whose.clone() {
                    scripts.entry(name).or_default().extend(message(call.completion));
                }
            }
            Record::PlanMade(made) => plan = Some(made.plan),
            Record::HistoryRecalled(history) => {
                earlier = history::to_messages(&history.turns);
                // A case's `history` leaves the conversation with nobody, so its agent hands over again.
                if let Some((name, tool)) = whose.clone().zip(history.handed_to) {
                    let call = json!({ "id": "handoff", "function": { "name": tool, "arguments": { "goal": start.goal } } });
                    scripts.entry(name).or_default().push(json!({ "tool_calls": [call] }));
                }
            }
            Record::Delegated(it) => {
                if let Some(said) = decided.remove(&it.call_id) {
                    approvals.entry(it.tool).or_default().extend(said);
                }
            }
            // A child has these itself.
            Record::WaitEnded(ended) if split_call_id(&ended.call_id).is_some() => {}
            Record::ToolResult(result)
                if result.child_run_id.is_some() || result.tool == HAND_BACK => {}
            Record::WaitEnded(ended) => match ended.response {
                Response::Answer { text } => answers.push(text),
                Response::Approval { approved, amendment, .. } => {
                    decided
                        .entry(ended.call_id)
                        .or_default()
                        .push(approval(approved, amendment.arguments));
                }
                Response::Resolution { .. } => {}
            },
            Record::Decision(Decision::Call { calls: made }) => {
                made_calls.extend(
                    made.iter()
                        .filter(|_| whose.as_deref() == Some(""))
                        .map(|call| json!({ "name": call.tool, "args": call.arguments })),
                );
                calls.extend(made.into_iter().map(|call| (call.id, call.arguments)));
            }
            Record::Ruling(ruling) if ruling.verdict.is_none() => {
                drop(calls.remove(&ruling.call_id));
            }
            Record::ToolResult(result) => {
                let has_expired = matches!(result.withheld, Some(Withheld::Expired));
                let said = if has_expired {
                    Some(vec![json!("expire")])
                } else {
                    decided.remove(&result.call_id)
                };
                if let Some(said) = said {
                    approvals.entry(result.tool.clone()).or_default().extend(said);
                }
                if let Some(args) =
                    calls.remove(&result.call_id).filter(|_| result.status != ToolStatus::Refused)
                {
                    let key = if result.status == ToolStatus::Ok { "content" } else { "error" };
                    results
                        .entry(result.tool)
                        .or_default()
                        .push(json!({ "args": args, key: result.content }));
                }
            }
            _ => {}
        }
    }
    let tenant = Some(&start.identity.tenant)
        .filter(|it| *it != DEFAULT_TENANT && start.eval_case.is_none());
    let (input, made_calls) =
        if start.call.is_some() { (None, made_calls) } else { (Some(&start.goal), Vec::new()) };
    Ok(without_empty(json!({
        "input": input, "calls": made_calls, "goal": start.call.as_ref().and(start.users_words()), "plan": plan, "history": earlier, "task": named_task(&start, &recording.id, store), "user": start.identity.user, "tenant": tenant,
        "outputSchema": start.output_schema, "context": start.identity.context, "memory": memory,
        "script": scripts.remove(""), "scripts": scripts, "toolResults": results, "approvals": approvals, "answers": answers,
    })))
}

/// None for one that the host made up.
fn named_task<'a>(start: &'a Start, run_id: &str, store: &Store) -> Option<&'a str> {
    let identity = &start.identity;
    let is_made_up = identity.has_passing_task(Some(run_id))
        || store.is_task_of_thread(identity.owner(), &identity.task);
    (!is_made_up).then_some(&identity.task)
}

/// In a case the first is decided at once, so its repeat would be another call.
fn is_a_repeat(run: &Recording) -> bool {
    run.start().is_ok_and(|it| it.call.is_some())
        && run.each::<ToolResult>().any(|it| matches!(it.withheld, Some(Withheld::Repeat { .. })))
}

fn approval(approved: bool, edits: Map<String, Value>) -> Value {
    match edits {
        _ if !approved => json!("deny"),
        arguments if arguments.is_empty() => json!("approve"),
        arguments => json!({ "arguments": arguments }),
    }
}

/// Arguments are kept as JSON and not as text, which a mask could break.
fn message(completion: Completion) -> Option<Value> {
    let ModelOutcome::Reply(reply) = completion.outcome else { return None };
    let calls: Vec<Value> = reply.message.calls.into_iter().map(|call| {
        let arguments = json::parse_untrusted(&call.arguments).ok().filter(Value::is_object);
        json!({ "id": call.id, "function": { "name": call.name, "arguments": arguments.unwrap_or(call.arguments.into()) } })
    }).collect();
    let mut message = json!({ "content": reply.message.content });
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    Some(message)
}
