//! The pages that are lists: runs, approvals, quarantined memory and evals.

use std::sync::Arc;

use askama::Template;
use axum::Form;
use axum::extract::{Path, Query, RawQuery, State};
use axum::response::Redirect;
use serde::Deserialize;

use super::Dashboard;
use super::page::{Page, Shown, link, number, state, when};
use super::run::WaitCard;
use crate::frontend::present::{self, text};
use crate::frontend::web::filter;
use crate::{Entry, Error, EvalOutcome, EvalSummary, RunFilter, RunSummary, StopReason};

/// For lists whose items are long.
const CARDS: usize = 20;
const ROWS: usize = 100;
/// The filters that the form has a field for.
const IN_THE_FORM: [&str; 7] = ["stopReason", "user", "thread", "tool", "label", "since", "before"];

#[derive(Deserialize)]
pub struct Paging {
    before: Option<String>,
    from: Option<u32>,
}

#[derive(Template)]
#[template(path = "runs.html")]
struct RunList {
    pairs: Vec<(String, String)>,
    runs: Vec<RunSummary>,
    next: Option<String>,
}

impl RunList {
    fn value(&self, key: &str) -> &str {
        self.pairs.iter().find(|(name, _)| name == key).map_or("", |(_, value)| value)
    }

    fn others(&self) -> impl Iterator<Item = &(String, String)> {
        self.pairs.iter().filter(|(key, _)| !IN_THE_FORM.contains(&key.as_str()))
    }

    /// This list from its start, with one filter changed, or taken away if `value` is empty.
    fn with(&self, key: &str, value: &str) -> String {
        let kept = self.pairs.iter().filter(|(name, _)| name != key && name != "before");
        link(
            "runs",
            kept.map(|(name, value)| (name.as_str(), value.as_str()))
                .chain((!value.is_empty()).then_some((key, value))),
        )
    }
}

pub async fn runs(State(dashboard): State<Arc<Dashboard>>, RawQuery(query): RawQuery) -> Shown {
    // A form sends its empty fields too.
    let mut pairs = filter::pairs(query.as_deref());
    pairs.retain(|(_, value)| !value.trim().is_empty());
    let (runs, next) = filter::page_of_runs(&dashboard.host, filter::read(&pairs)?).await?;
    Page::new("Runs", &RunList { pairs, runs, next })
}

#[derive(Template)]
#[template(path = "approvals.html")]
struct Approvals {
    /// Each run, with what it holds or why that can't be shown.
    waiting: Vec<(RunSummary, Result<Vec<WaitCard>, Error>)>,
    next: Option<String>,
}

pub async fn approvals(
    State(dashboard): State<Arc<Dashboard>>,
    Query(Paging { before, .. }): Query<Paging>,
) -> Shown {
    let mut filter = RunFilter::default();
    (filter.waiting, filter.before, filter.limit) = (true, before, Some(CARDS));
    let ((runs, next), mut waiting) =
        (filter::page_of_runs(&dashboard.host, filter).await?, Vec::new());
    for run in runs {
        let held = WaitCard::in_run(&dashboard.host, &run.run_id).await;
        waiting.push((run, held));
    }
    Page::new("Approvals", &Approvals { waiting, next })
}

#[derive(Template)]
#[template(path = "quarantine.html")]
struct Quarantine {
    /// Each with its tenant.
    entries: Vec<(String, Entry)>,
}

pub async fn quarantine(State(dashboard): State<Arc<Dashboard>>) -> Shown {
    let entries = dashboard.host.quarantined(ROWS).await?;
    Page::new("Quarantine", &Quarantine { entries })
}

#[derive(Deserialize)]
pub struct Review {
    tenant: String,
    accept: Option<String>,
    reject: Option<String>,
}

pub async fn review(
    State(dashboard): State<Arc<Dashboard>>,
    Form(review): Form<Review>,
) -> Shown<Redirect> {
    dashboard
        .host
        .review(&review.tenant, review.accept.as_slice(), review.reject.as_slice())
        .await?;
    Ok(Redirect::to(&format!("/{}/memory", dashboard.token)))
}

#[derive(Template)]
#[template(path = "evals.html")]
struct Evals {
    evals: Vec<EvalSummary>,
    next: Option<i64>,
}

pub async fn evals(State(dashboard): State<Arc<Dashboard>>, Query(paging): Query<Paging>) -> Shown {
    let mut evals = dashboard.host.evals(paging.from.map_or(i64::MAX, i64::from), ROWS + 1).await?;
    let next = evals.get(ROWS).map(|it| it.number);
    evals.truncate(ROWS);
    Page::new("Evals", &Evals { evals, next })
}

#[derive(Template)]
#[template(path = "eval.html")]
struct Results {
    eval: EvalSummary,
    outcomes: Vec<EvalOutcome>,
    next: Option<usize>,
}

pub async fn eval(
    State(dashboard): State<Arc<Dashboard>>,
    Path(wanted): Path<i64>,
    Query(paging): Query<Paging>,
) -> Shown {
    let (host, from) = (&dashboard.host, paging.from.unwrap_or(0) as usize);
    let eval = host.evals(wanted, 1).await?.pop().filter(|it| it.number == wanted);
    let eval = eval.ok_or_else(|| Error::NotFound(format!("there is no eval {wanted}")))?;
    let next = Some(from + ROWS).filter(|next| *next < (eval.passed + eval.failed) as usize);
    Page::new(
        format!("Eval {wanted}"),
        &Results { eval, outcomes: host.eval_outcomes(wanted, from, ROWS).await?, next },
    )
}
