//! `bulkhead runs` and `bulkhead stats`.

use clap::Args;
use jiff::Timestamp;

use super::App;
use super::args::label;
use crate::frontend::STATS_SINCE;
use crate::frontend::present::{self, text};
use crate::input::parse_moment;
use crate::{Figures, Result, RunFilter, RunSummary, Stats, StopReason};

const RUNS_LISTED: usize = 50;

#[derive(Args)]
pub struct RunsArgs {
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    #[arg(long, value_name = "ID")]
    thread: Option<String>,
    #[arg(long, value_name = "NAME=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
    /// It called this tool, or tried to
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    #[arg(long, value_name = "REASON")]
    stop_reason: Option<StopReason>,
    /// It is no older than this, such as "2 days" or 2026-01-31
    #[arg(long, value_name = "AGE", value_parser = parse_moment)]
    since: Option<Timestamp>,
    /// It is older than this
    #[arg(long, value_name = "AGE", value_parser = parse_moment)]
    until: Option<Timestamp>,
    /// It waits for a person
    #[arg(long)]
    waiting: bool,
    /// It is the run of an eval case, or is not
    #[arg(long, value_name = "true|false", hide_possible_values = true)]
    eval: Option<bool>,
    /// [default: 50, or all with --json]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
}

#[derive(Args)]
pub struct StatsArgs {
    /// An age such as "12 hours", or a date
    #[arg(long, value_name = "AGE", value_parser = parse_moment, default_value = STATS_SINCE)]
    since: Timestamp,
    /// Only this tenant's runs
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Only this user's runs
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

impl App {
    pub(super) async fn runs(&self, args: RunsArgs) -> Result<()> {
        let limit = args.limit.or((!self.common.json).then_some(RUNS_LISTED));
        let mut filter = RunFilter::default();
        (filter.tenant, filter.user, filter.thread) = (args.tenant, args.user, args.thread);
        (filter.labels, filter.tool) = (args.label.into_iter().collect(), args.tool);
        (filter.since, filter.until, filter.limit) = (args.since, args.until, limit);
        (filter.stop_reason, filter.waiting) = (args.stop_reason, args.waiting);
        filter.of_eval = args.eval;
        self.show(&self.host.runs(filter).await?, |found| runs(found, limit.unwrap_or(usize::MAX)))
    }

    pub(super) async fn stats(&self, args: StatsArgs) -> Result<()> {
        self.show(&self.host.stats_of(args.since, args.tenant, args.user).await?, stats)
    }
}

fn runs(runs: &[RunSummary], limit: usize) -> String {
    if runs.is_empty() {
        return "no runs".to_owned();
    }
    let row = |run: &RunSummary| {
        let state = run.stop_reason.map_or("running", StopReason::as_str).to_owned();
        let started = run.started_at.strftime("%F %T").to_string();
        [
            run.run_id.clone(),
            started,
            state,
            run.steps.to_string(),
            run.agent.clone(),
            text::brief(run.user.as_deref().unwrap_or_default(), 24),
            match (&run.parent_run_id, &run.eval_case) {
                (Some(parent), _) => {
                    text::brief(&format!("(part of {parent:.8}) {}", run.goal), 60)
                }
                (None, Some(case)) => text::brief(&format!("(eval {case}) {}", run.goal), 60),
                (None, None) => text::brief(&run.goal, 60),
            },
        ]
    };
    let table = text::table(
        ["RUN", "STARTED (UTC)", "STOP REASON", "STEPS", "AGENT", "USER", "GOAL"],
        runs.iter().map(row),
    );
    if runs.len() < limit {
        table
    } else {
        format!("{table}\n(the newest {limit}; --limit shows more)")
    }
}

fn stats(stats: &Stats) -> String {
    if stats.total.runs == 0 {
        return format!("no runs since {}", stats.total.since.strftime("%F %R UTC"));
    }
    let row = |name: String, it: &Figures| {
        let [p50, p95, p99] = it
            .latency_ms
            .map(|it| [it.p50, it.p95, it.p99].map(present::duration))
            .unwrap_or_default();
        let reasons: Vec<String> =
            it.stop_reasons.iter().map(|(reason, count)| format!("{count} {reason}")).collect();
        let [runs, errors, denials] =
            [it.runs, it.tool_errors, it.policy_denials].map(|count| count.to_string());
        let (tokens, cost) = (
            format!("{} / {}", it.input_tokens, it.output_tokens),
            it.cost.map_or("-".to_owned(), present::amount),
        );
        [name, runs, errors, denials, tokens, cost, p50, p95, p99, reasons.join(", ")]
    };
    let buckets = stats
        .buckets
        .iter()
        .filter(|it| it.runs > 0)
        .map(|it| row(it.since.strftime("%F %R").to_string(), it));
    text::table(
        [
            "FROM (UTC)",
            "RUNS",
            "TOOL ERRORS",
            "DENIALS",
            "TOKENS IN / OUT",
            "COST",
            "P50",
            "P95",
            "P99",
            "STOP REASONS",
        ],
        buckets.chain([row("in all".to_owned(), &stats.total)]),
    )
}
