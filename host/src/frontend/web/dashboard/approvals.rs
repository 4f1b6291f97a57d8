//! All that waits for a person.

use std::sync::Arc;

use askama::Template;
use axum::Extension;
use axum::extract::{Query, State};
use serde::Deserialize;

use super::Dashboard;
use super::card::Cards;
use super::guard::Person;
use super::page::{Page, Shown};
use crate::frontend::present::text;
use crate::frontend::web::filter;
use crate::{Error, Run, RunFilter};

const RUNS: usize = 20;
/// A page that stays open gains cards, and only so many of their runs are followed.
const MAX_SHOWN: usize = 200;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct View {
    before: Option<String>,
    /// The runs that an open page has cards of, with commas between them.
    shown: String,
}

#[derive(Template)]
#[template(path = "approvals.html")]
struct Approvals {
    cards: Cards,
    /// The runs whose cards can't be made, each with the cause.
    unreadable: Vec<(String, String)>,
    next: Option<String>,
    is_first_page: bool,
}

pub async fn page(
    State(dashboard): State<Arc<Dashboard>>,
    Extension(reader): Extension<Person>,
    Query(View { before, shown }): Query<View>,
) -> Shown {
    let (host, mut narrow) = (&dashboard.host, RunFilter::default());
    (narrow.limit, narrow.in_doubt) = (Some(RUNS), true);
    let is_first_page = before.is_none();
    let in_doubt = if is_first_page { host.runs(narrow.clone()).await? } else { Vec::new() };
    (narrow.in_doubt, narrow.waiting, narrow.before) = (false, true, before);
    let (waiting, next) = filter::page_of_runs(host, narrow).await?;
    let shown: Vec<_> =
        shown.split(',').filter(|it| Run::is_whole_id(it)).take(MAX_SHOWN).collect();
    let new = in_doubt
        .iter()
        .chain(&waiting)
        .map(|it| it.run_id.as_str())
        .filter(|it| !shown.contains(it));

    let (mut cards, mut unreadable) = (Cards::default(), Vec::new());
    for (run, is_new) in
        shown.iter().map(|it| (*it, false)).chain(new.map(|it| (it, true))).collect::<Vec<_>>()
    {
        let added =
            async { cards.add(host, (run, &host.situation(run).await?), &reader, is_new).await };
        match added.await {
            Ok(()) | Err(Error::NotFound(_)) => {}
            Err(cause) => unreadable.push((run.to_owned(), cause.to_string())),
        }
    }
    Page::new("Approvals", &Approvals { cards, unreadable, next, is_first_page })
}
