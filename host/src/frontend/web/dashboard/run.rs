//! One run's page.

use std::sync::Arc;

use askama::Template;
use axum::Extension;
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde::Deserialize;

use super::card::{Cards, in_words, what_happened};
use super::guard::Person;
use super::page::{Page, Shown, link, name, number, state, when};
use super::timeline::Timeline;
use super::{Dashboard, live};
use crate::frontend::present::{self, text};
use crate::{Comparison, EvalOutcome, Fate, Result, Run, RunRef, Situation, StopReason, Write};

#[derive(Deserialize)]
pub struct View {
    view: Option<String>,
    from: Option<u32>,
}

/// A run, with all that a page needs to follow it and decide on it.
pub struct Followed {
    pub run: Run,
    pub version: String,
    pub time: String,
    pub draft: String,
    pub cards: Cards,
    /// None for a delegate's run, an eval's or an erased one, where nobody decides.
    pub situation: Option<Result<Situation>>,
}

#[derive(Template)]
#[template(path = "run.html")]
struct RunPage {
    it: Followed,
    verdict: Option<(i64, EvalOutcome)>,
    comparison: Comparison,
    as_wrapper: bool,
    timeline: Timeline,
}

impl Followed {
    pub async fn new(dashboard: &Dashboard, id: &str, reader: &Person) -> Result<Self> {
        let host = &dashboard.host;
        // Before the rest, so that a page is never older than its version says.
        let summary = host.summary(id).await?;
        let version = live::version_of(&summary);
        let run = host.trace(&RunRef::Stored(id.to_owned())).await?;
        let (mut cards, mut situation) = (Cards::default(), None);
        if !run.erased && run.eval_case.is_none() && run.parent_run_id.is_none() {
            let found = async {
                let found = host.situation(id).await?;
                cards.add(host, (id, &found), reader, true).await.map(|()| found)
            };
            situation = Some(found.await);
        }
        let (time, draft) =
            (live::time_of(&summary, Some(last_heard_of(&run))), dashboard.drafts.of(host, id));
        Ok(Self { run, version, time, draft, cards, situation })
    }

    /// What its page polls, if the run can still change.
    pub fn pulse(&self) -> Option<String> {
        let may_go_on =
            self.run.resumable || !self.run.stop_reason.is_some_and(StopReason::is_final);
        let (path, last) =
            (format!("runs/{}/version", self.run.run_id), last_heard_of(&self.run).to_string());
        may_go_on.then(|| link(&path, [("last", last.as_str())]))
    }

    fn readable(&self) -> Option<&Situation> {
        self.situation.as_ref()?.as_ref().ok()
    }

    /// A card has buttons of its own.
    fn can_be_steered(&self) -> bool {
        self.situation.is_some() && self.cards.open.is_empty() && self.pulse().is_some()
    }

    fn writes(&self) -> &[Write] {
        self.readable().map_or(&[], |it| &it.writes)
    }

    fn made_writes(&self) -> usize {
        self.writes().iter().filter(|it| it.fate == Fate::Made).count()
    }

    /// The timeline is masked, and a name is often an email address.
    fn decisions(&self) -> Vec<String> {
        let holds = self.readable().into_iter().flat_map(|it| &it.holds);
        let named = holds.filter_map(|hold| {
            let (what, by) = what_happened(hold)?;
            Some(name(format!("{} {what} by {}", hold.call_id, by?).trim_start()))
        });
        named.collect()
    }
}

fn last_heard_of(run: &Run) -> Timestamp {
    run.events.last().map_or(run.started_at, |it| it.at)
}

pub async fn page(
    State(dashboard): State<Arc<Dashboard>>,
    Extension(reader): Extension<Person>,
    Path(id): Path<String>,
    Query(view): Query<View>,
) -> Shown<Response> {
    // `last` names another run a moment later, so a page is only ever at a whole id.
    let whole = dashboard.host.summary(&id).await?.run_id;
    if whole != id {
        return Ok(dashboard.redirect(&format!("runs/{whole}")).into_response());
    }
    let it = Followed::new(&dashboard, &id, &reader).await?;
    let page = RunPage {
        verdict: dashboard.host.eval_of_run(&id).await?,
        comparison: it.run.compare(),
        as_wrapper: view.view.is_some_and(|it| it == "wrapper"),
        timeline: Timeline::new(&it.run, view.from.map(|it| it as usize)),
        it,
    };
    Ok(Page::new(format!("Run {id}"), &page)?.into_response())
}
