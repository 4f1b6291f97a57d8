//! What a person says to a run.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::response::Response;
use axum::{Extension, Form};
use http::StatusCode;

use super::Dashboard;
use super::card::did;
use super::card::{self, Outcome};
use super::guard::Person;
use super::page::{Shown, filled};
use crate::frontend::bad_input;
use crate::frontend::web::{Refusal, whole_run_id};
use crate::{Continuation, Hold, Result, StopReason};

/// How often the loser of a race looks for the winner's word, which may not be stored yet.
const TRIES: u32 = 30;
const POLL: Duration = Duration::from_millis(50);

/// A form's fields. An edit of an argument is named `set.` and the argument.
struct Said(Vec<(String, String)>);

impl Said {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|it| it.0 == key).map(|it| it.1.as_str())
    }

    /// With what its card will say was done.
    fn word(&self, by: &Person) -> Result<(Continuation, &'static str)> {
        let text = self.get("text").unwrap_or_default();
        let (mut word, what) = match self.get("action").unwrap_or_default() {
            "approve" => (self.approval()?, did::APPROVED),
            "deny" => (Continuation::deny(), did::DENIED),
            "answer" => (Continuation::answer(text), did::ANSWERED),
            "happened" => (Continuation::resolve(true), did::DONE),
            "not_happened" => (Continuation::resolve(false), did::NOT_DONE),
            "resume" => (Continuation::resume(), did::RESUMED),
            "cancel" => (Continuation::cancel(), did::CANCELLED),
            _ => return Err(bad_input!("the form does not say what to do")),
        };
        word = self.get("call").into_iter().fold(word, Continuation::call);
        Ok((filled(text).into_iter().fold(word.by(&by.0), Continuation::reason), what))
    }

    fn approval(&self) -> Result<Continuation> {
        let hold = self.get("hold").map(str::parse).transpose();
        let hold = hold.map_err(|_| bad_input!("`hold` must be a number"))?;
        let edits = self
            .0
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix("set.")?, filled(value)?)));
        let approval = hold.into_iter().fold(Continuation::approve(), Continuation::hold);
        // A browser sends each line break as CRLF.
        Ok(edits
            .fold(approval, |it, (name, value)| it.set_typed(name, value.replace("\r\n", "\n"))))
    }

    fn is_about(&self, run: &str, hold: &Hold) -> bool {
        match self.get("card") {
            Some(id) => id.strip_suffix(card::EXPIRED).unwrap_or(id) == card::id_of(run, hold),
            None => self.get("call") == Some(&hold.call_id),
        }
    }
}

/// Answers once the word is stored. The run goes on, and its pages follow it.
pub async fn decide(
    State(dashboard): State<Arc<Dashboard>>,
    Extension(person): Extension<Person>,
    Path(id): Path<String>,
    Form(fields): Form<Vec<(String, String)>>,
) -> Shown<Response> {
    let (said, run) = (Said(fields), whole_run_id(&id)?);
    let (word, what) = said.word(&person)?;
    // To say the same thing twice is no fault.
    let settled = async || {
        let situation = dashboard.host.situation(run).await.ok()?;
        let hold = situation.holds.iter().rfind(|it| said.is_about(run, it))?;
        let is_own = match card::what_happened(hold)? {
            (_, None) => {
                what == did::CANCELLED && situation.stop_reason == Some(StopReason::Cancelled)
            }
            happened => happened == (what, Some(&person.0)),
        };
        Outcome::of_hold(run, &situation, hold, is_own)
    };
    let outcome = match settled().await {
        Some(outcome) => outcome,
        None => match pass_on(&dashboard, run, &said, (word, what)).await {
            Ok(()) => settled().await.unwrap_or_else(|| Outcome::passed_on(what, &person)),
            Err(refusal) => {
                let mut tries = if refusal.status == StatusCode::CONFLICT { TRIES } else { 0 };
                loop {
                    match settled().await {
                        Some(outcome) => break outcome,
                        None if tries == 0 => break Outcome::refused(refusal),
                        None => tries -= 1,
                    }
                    tokio::time::sleep(POLL).await;
                }
            }
        },
    };
    let page = format!("runs/{run}");
    outcome.leading_to(page.clone(), "See the run").reply(
        &dashboard,
        said.get("stay").is_some(),
        &page,
    )
}

async fn pass_on(
    dashboard: &Dashboard,
    run: &str,
    said: &Said,
    (word, what): (Continuation, &str),
) -> Result<(), Refusal> {
    let host = &dashboard.host;
    if let Some(heard) = said.get("heard").filter(|_| what == did::APPROVED)
        && heard != host.conversation(run, None, card::TURNS_ON_A_CARD).await?.last_word()
    {
        return Err(bad_input!(
            "the user has said more since you last saw this card. Read it, and decide again"
        )
        .into());
    }
    // To cancel needs neither the run's manifest nor its keys.
    let host = if what == did::CANCELLED { host.clone() } else { host.for_run(run).await? };
    let run = run.to_owned();
    let going_on =
        |follower| async move { host.try_proceed(&run, word.followed_by(follower)).await };
    dashboard.drive(going_on).await.map(drop)
}
