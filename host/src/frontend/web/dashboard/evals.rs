//! The results of past evals.

use std::sync::Arc;

use askama::Template;
use axum::extract::{Path, Query, State};
use serde::Deserialize;

use super::Dashboard;
use super::page::{Page, Shown, number, when};
use crate::frontend::present::text;
use crate::{Error, EvalOutcome, EvalSummary};

const ROWS: usize = 100;

#[derive(Deserialize)]
pub struct Paging {
    from: Option<u32>,
}

#[derive(Template)]
#[template(path = "evals.html")]
struct Evals {
    evals: Vec<EvalSummary>,
    next: Option<i64>,
}

pub async fn list(State(dashboard): State<Arc<Dashboard>>, Query(paging): Query<Paging>) -> Shown {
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

pub async fn results(
    State(dashboard): State<Arc<Dashboard>>,
    Path(wanted): Path<i64>,
    Query(paging): Query<Paging>,
) -> Shown {
    let (host, from) = (&dashboard.host, paging.from.unwrap_or(0) as usize);
    let eval = host.evals(wanted, 1).await?.pop().filter(|it| it.number == wanted);
    let eval = eval.ok_or_else(|| Error::NotFound(format!("there is no eval {wanted}")))?;
    let next = Some(from + ROWS).filter(|next| *next < (eval.passed + eval.failed) as usize);
    let outcomes = host.eval_outcomes(wanted, from, ROWS).await?;
    Page::new(format!("Eval {wanted}"), &Results { eval, outcomes, next })
}
