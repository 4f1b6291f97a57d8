//! The first page: the figures of `bulkhead stats`, as charts.

#![allow(clippy::cast_precision_loss, reason = "a chart needs no more")]

use std::sync::Arc;

use askama::Template;
use axum::extract::{Query, State};
use serde::Deserialize;

use super::Dashboard;
use super::chart::{Chart, Layout, Narrowing, Series};
use super::page::{Page, Shown, number};
use crate::frontend::present;
use crate::input::parse_moment;
use crate::{Error, Figures, Percentiles, Stats, StopReason};

const SPANS: [&str; 5] = ["1 hour", "24 hours", "7 days", "30 days", "1 year"];

#[derive(Deserialize)]
pub struct Choice {
    since: Option<String>,
}

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview<'a> {
    since: &'a str,
    total: &'a Figures,
    /// Each one's name and value.
    headlines: [(&'a str, String); 5],
    charts: Vec<Chart>,
}

pub async fn page(State(dashboard): State<Arc<Dashboard>>, Query(choice): Query<Choice>) -> Shown {
    let since = choice.since.as_deref().unwrap_or(SPANS[2]);
    let stats = dashboard.host.stats(parse_moment(since).map_err(Error::Input)?).await?;
    let (total, none) = (&stats.total, || "–".to_owned());
    let succeeded = total.stop_reasons.get(&StopReason::Success).copied().unwrap_or(0);
    let headlines = [
        ("Runs", number(total.runs)),
        (
            "Succeeded",
            (succeeded * 1000)
                .checked_div(total.runs)
                .map_or_else(none, |it| format!("{}.{}%", it / 10, it % 10)),
        ),
        ("Median latency", total.latency_ms.map_or_else(none, |it| present::duration(it.p50))),
        ("Tokens", number(total.input_tokens + total.output_tokens)),
        ("Cost", total.cost.map_or_else(none, present::amount)),
    ];
    Page::new("Overview", &Overview { since, total, headlines, charts: charts(&stats) })
}

fn series<'a>(
    name: &'a str,
    class: &'static str,
    filter: Narrowing<'a>,
    value: impl Fn(&Figures) -> f64 + 'a,
) -> Series<'a> {
    Series { name, class, filter, value: Box::new(value) }
}

fn charts(stats: &Stats) -> Vec<Chart> {
    use Narrowing::{All, AtLeastAsSlow, By};
    let counted =
        |title, series: &[Series]| Chart::new(title, stats, series, Layout::Stacked, number);
    let reason = |reason: &StopReason| {
        let (reason, name) = (*reason, reason.as_str());
        series(name, name, By("stopReason", name), move |it| {
            it.stop_reasons.get(&reason).copied().unwrap_or(0) as f64
        })
    };
    let latency = |name, class, pick: fn(Percentiles) -> f64| {
        series(name, class, AtLeastAsSlow, move |it| it.latency_ms.map_or(0.0, pick))
    };
    let latencies = [
        latency("p99", "faint", |it| it.p99),
        latency("p95", "mid", |it| it.p95),
        latency("p50", "strong", |it| it.p50),
    ];
    let tokens = [
        series("in", "strong", All, |it| it.input_tokens as f64),
        series("out", "mid", All, |it| it.output_tokens as f64),
    ];
    let cost = stats
        .total
        .cost
        .map(|_| series("at the manifest's prices", "strong", All, |it| it.cost.unwrap_or(0.0)));
    vec![
        counted("Stop reasons", &stats.total.stop_reasons.keys().map(reason).collect::<Vec<_>>()),
        Chart::new("Latency", stats, &latencies, Layout::Nested, present::duration),
        counted(
            "Tool errors",
            &[series("errors", "tool_failure", By("toolErrors", "true"), |it| {
                it.tool_errors as f64
            })],
        ),
        counted(
            "Policy denials",
            &[series("denials", "refused", By("denials", "true"), |it| it.policy_denials as f64)],
        ),
        counted("Tokens", &tokens),
        Chart::new("Cost", stats, cost.as_slice(), Layout::Stacked, present::amount),
    ]
}
