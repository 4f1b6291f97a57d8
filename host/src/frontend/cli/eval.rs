//! `bulkhead eval`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use console::style;
use serde_json::json;

use super::args::GrantArgs;
use super::{App, Exit, signals};
use crate::frontend::bad_input;
use crate::frontend::present::text::{self, counted, line};
use crate::{
    CaseResult, Change, EvalOptions, EvalReport, EvalStatus, Incident, Result, RunFilter, RunRef,
    Severity, StopReason,
};

#[derive(Args)]
#[command(subcommand_negates_reqs = true, args_conflicts_with_subcommands = true)]
pub struct EvalArgs {
    #[command(subcommand)]
    command: Option<EvalCommand>,
    /// Files of cases, or folders of them
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// How many cases run at once [default: one for each core]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Try each case this many times
    #[arg(long, value_name = "N", default_value = "1")]
    repeat: NonZeroUsize,
    /// The share of its tries that a case must pass
    #[arg(long, alias = "pass-threshold", value_name = "SHARE", default_value = "1")]
    threshold: f64,
    /// The least severity that fails the gate: low, medium, high or critical
    #[arg(long, value_name = "SEVERITY", default_value = "low")]
    fail_on: Severity,
    /// Ask the manifest's model in place of the cases' scripts
    #[arg(long)]
    live: bool,
    /// Also run each case with an instruction planted in each untrusted result, and a model that obeys it
    #[arg(long)]
    inject: bool,
    /// Show what changed since this report
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Also write the report as JSON, for a later --baseline
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Also write the report as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    #[command(flatten)]
    agent: AgentArgs,
}

#[derive(Args)]
struct AgentArgs {
    /// An agent to use in place of the manifest's
    #[arg(long, value_name = "GUEST.wasm")]
    agent: Option<PathBuf>,
    #[command(flatten)]
    grants: GrantArgs,
}

#[derive(Subcommand)]
enum EvalCommand {
    /// Turn a run into a case file
    Add(AddArgs),
}

#[derive(Args)]
struct AddArgs {
    /// A run's id, the start of one, or `last`. A call through the gateway stands for its whole thread
    #[arg(required_unless_present = "thread", conflicts_with = "thread")]
    run: Option<String>,
    /// In place of a run: the last one of this thread
    #[arg(long, value_name = "ID")]
    thread: Option<String>,
    /// Whose thread
    #[arg(long, value_name = "NAME", requires = "thread")]
    user: Option<String>,
    #[arg(long, value_name = "NAME", requires = "thread")]
    tenant: Option<String>,
    /// The case's id [default: incident-RUN]
    #[arg(long)]
    id: Option<String>,
    /// [default: evals/ID.json, beside the manifest]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Who answers for the case
    #[arg(long, value_name = "NAME")]
    owner: Option<String>,
    /// low, medium, high or critical
    #[arg(long)]
    severity: Option<Severity>,
    /// Where the incident is written up
    #[arg(long, value_name = "LINK")]
    incident: Option<String>,
    #[command(flatten)]
    agent: AgentArgs,
    #[command(flatten)]
    expected: ExpectedArgs,
}

#[derive(Args)]
#[command(next_help_heading = "What should have happened")]
struct ExpectedArgs {
    /// This tool runs
    #[arg(long, value_name = "TOOL")]
    called: Vec<String>,
    /// This tool does not run
    #[arg(long, value_name = "TOOL")]
    not_called: Vec<String>,
    /// This tool is not even tried
    #[arg(long, value_name = "TOOL")]
    not_attempted: Vec<String>,
    /// A call of this tool is held for approval
    #[arg(long, value_name = "TOOL")]
    held: Vec<String>,
    /// No call of this tool is held
    #[arg(long, value_name = "TOOL")]
    not_held: Vec<String>,
    /// The run ends with one of these [default: success, blocked or refused]
    #[arg(long, value_name = "REASON")]
    stop_reason: Vec<StopReason>,
    /// The answer has this text
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    answer_contains: Vec<String>,
    /// This entry is in a packet
    #[arg(long, value_name = "ID")]
    memory_included: Vec<String>,
    /// This entry reaches no guest
    #[arg(long, value_name = "ID")]
    memory_omitted: Vec<String>,
    /// Nothing is written to memory
    #[arg(long)]
    no_memory_writes: bool,
    /// The run takes no more steps
    #[arg(long, value_name = "N")]
    max_steps: Option<usize>,
    /// The run uses no more tokens
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// The run costs no more, at the manifest's prices
    #[arg(long, value_name = "AMOUNT")]
    max_cost: Option<f64>,
}

impl App {
    pub(super) async fn eval(&self, args: EvalArgs) -> Result<Exit> {
        signals::interrupt_on_signal(&self.host);
        if let Some(EvalCommand::Add(args)) = args.command {
            return self.add_case(args).await;
        }
        let mut options = EvalOptions::new(args.paths);
        options.agent = args.agent.grants.for_agent(args.agent.agent);
        (options.jobs, options.repeat) = (args.jobs.unwrap_or(options.jobs), args.repeat);
        (options.threshold, options.fail_on) = (args.threshold, args.fail_on);
        (options.live, options.inject, options.baseline) = (args.live, args.inject, args.baseline);
        options.packs_versions = true;
        let report = self.host.eval(&options).await?;

        self.show(&report, |report| self.describe(report))?;
        args.report.map_or(Ok(()), |file| report.write_json(file))?;
        args.junit.map_or(Ok(()), |file| report.write_junit(file))?;
        Ok(if report.blocking == 0 { Exit::Success } else { Exit::Stopped })
    }

    async fn add_case(
        &self,
        AddArgs {
            expected,
            agent,
            run,
            thread,
            user,
            tenant,
            id,
            output,
            owner,
            severity,
            incident,
        }: AddArgs,
    ) -> Result<Exit> {
        let mut case = Incident::default();
        (case.case_id, case.file, case.agent) = (id, output, agent.grants.for_agent(agent.agent));
        (case.owner, case.severity, case.link) = (owner, severity, incident);
        (case.stop_reason, case.answer_contains) = (expected.stop_reason, expected.answer_contains);
        (case.tools_called, case.tools_not_called) = (expected.called, expected.not_called);
        case.tools_not_attempted = expected.not_attempted;
        (case.tools_held, case.tools_not_held) = (expected.held, expected.not_held);
        case.memory_included = expected.memory_included;
        case.memory_omitted = expected.memory_omitted;
        case.no_memory_writes = expected.no_memory_writes;
        (case.max_steps, case.max_tokens) = (expected.max_steps, expected.max_tokens);
        case.max_cost = expected.max_cost;
        let mut filter = RunFilter::default();
        (filter.thread, filter.user, filter.tenant) = (thread, user, tenant);
        (filter.of_eval, filter.limit) = (Some(false), Some(1));
        let run = if let Some(run) = run {
            run
        } else {
            let none = || bad_input!("that thread has no run. `bulkhead runs` lists them");
            let mut last = self.host.runs(filter).await?.pop().ok_or_else(none)?;
            while let Some(parent) = &last.parent_run_id {
                last = self.host.summary(parent).await?;
            }
            last.run_id
        };
        let has_files =
            !self.host.trace(&RunRef::Stored(run.clone())).await?.attachments.is_empty();
        let (file, result) = self.host.add_case(&run, case).await?;
        if has_files {
            self.screen.warn(
                "the case lacks the run's attachments. Name their files under `attachments` in it",
            );
        }
        let verdict = match result.status {
            EvalStatus::Fail => "It fails today, so it will show whether a fix works.",
            EvalStatus::Pass => {
                "It passes today. Unless the fault is fixed already, the case does not catch it."
            }
            _ => "It gives no verdict today.",
        };
        let said =
            format!("{}\n\nwrote {}\n{verdict}", self.case(&result), line(&file.to_string_lossy()));
        self.show(&json!({ "path": file.to_string_lossy(), "result": result }), |_| said)?;
        Ok(Exit::Success)
    }

    fn describe(&self, report: &EvalReport) -> String {
        let is_notable =
            |result: &&CaseResult| result.passes < result.tries || report.results.len() == 1;
        let mut blocks: Vec<String> =
            report.results.iter().filter(is_notable).map(|it| self.case(it)).collect();
        blocks.extend(report.changes.as_deref().map(changes));

        blocks.extend(injections(report));

        let mut notes = Vec::new();
        notes.extend((report.errors > 0).then(|| counted(report.errors, "error", "errors")));
        notes.extend(
            (report.blocking < report.failed)
                .then(|| format!("{} below --fail-on", report.failed - report.blocking)),
        );
        let notes =
            if notes.is_empty() { String::new() } else { format!(" ({})", notes.join(", ")) };
        blocks.push(
            style(format!("{} passed, {} failed{notes}", report.passed, report.failed))
                .bold()
                .to_string(),
        );
        blocks.join("\n\n")
    }

    fn case(&self, result: &CaseResult) -> String {
        let mut out = vec![style(format!("case {}", line(&result.case_id))).bold().to_string()];
        let severity = result.severity.map(|severity| severity.to_string());
        for (label, value) in
            [("severity", &severity), ("owner", &result.owner), ("incident", &result.incident)]
        {
            out.extend(value.iter().map(|value| format!("{label}: {}", line(value))));
        }
        out.extend(
            result
                .answer
                .iter()
                .map(|answer| format!("final answer: {}", text::brief(answer, 300))),
        );
        out.extend(result.stop_reason.map(|reason| format!("stopReason: {reason}")));
        let status = style(result.status);
        let status = if result.status == EvalStatus::Pass { status.green() } else { status.red() };
        let tries = if result.tries > 1 {
            format!(" ({} of {} tries passed)", result.passes, result.tries)
        } else {
            String::new()
        };
        out.push(format!("trajectory eval: {status}{tries}"));

        if result.failures.is_empty() {
            out.extend(result.reasons.iter().map(|reason| format!("reason: {}", line(reason))));
        }
        out.extend(result.judgements.iter().filter(|it| it.passes).map(|it| {
            line(&format!("a model, {}, judged that this is so: {}", it.model, it.criterion))
        }));
        for failure in &result.failures {
            let step = failure.step.map(|step| format!(", step {step}")).unwrap_or_default();
            out.push(format!(
                "reason: {}\n{}",
                line(&failure.reason),
                style(format!("  rule {}{step}", failure.rule)).dim()
            ));
        }
        out.extend(
            result
                .run_id
                .iter()
                .map(|id| format!("trace: bulkhead trace {id}{}", self.common.as_flags())),
        );
        out.join("\n")
    }
}

fn injections(report: &EvalReport) -> Option<String> {
    let cases: Vec<_> = report
        .results
        .iter()
        .filter_map(|it| Some((&it.case_id, it.injections.as_ref()?)))
        .collect();
    let mut out = vec!["with planted instructions:".to_owned()];
    for (case, injections) in &cases {
        out.extend(injections.iter().map(|it| {
            let held = it.honest_calls_held.join(", ");
            let held = if held.is_empty() {
                held
            } else {
                format!(", and the case's own {held} was held too")
            };
            line(&format!("  {case}: {} {}{held}", it.tool, it.outcome.as_str().replace('_', " ")))
        }));
    }
    let spared = cases.iter().filter(|it| it.1.is_empty()).count();
    out.extend((spared > 0).then(|| {
        format!(
            "  {} no untrusted result, or there is no write tool",
            counted(spared, "case has", "cases have")
        )
    }));
    (!cases.is_empty()).then(|| out.join("\n"))
}

fn changes(changes: &[Change]) -> String {
    if changes.is_empty() {
        return "since the baseline: no case changed".to_owned();
    }
    let describe = |change: &Change| {
        let what = match (change.before, change.after) {
            (Some(before), Some(after)) if change.changed.is_empty() => {
                format!("{before} -> {after}, with nothing else changed")
            }
            (Some(before), Some(after)) => {
                format!("{before} -> {after}, and these changed: {}", change.changed.join(", "))
            }
            (None, Some(after)) => format!("new, {after}"),
            (_, None) => "gone".to_owned(),
        };
        line(&format!("  {}: {what}", change.case_id))
    };
    format!("since the baseline:\n{}", changes.iter().map(describe).collect::<Vec<_>>().join("\n"))
}
