//! A card is one thing to decide. It keeps its place on the page, and then says what became of it.

use askama::Template;
use axum::response::{Html, IntoResponse, Response};
use http::StatusCode;
use jiff::Timestamp;
use serde_json::Value;

use super::Dashboard;
use super::guard::Person;
use super::page::{Page, Shown, in_full, name, rendered, when};
use super::thread::Transcript;
use crate::frontend::present::text;
use crate::frontend::web::Refusal;
use crate::record::{Response as Word, Target, WaitEnded};
use crate::{Conversation, Fate, Hold, HoldState, Host, Result, Situation, WaitKind, Waiting};

/// Those before them are on the thread's page, and the card says so.
pub const TURNS_ON_A_CARD: usize = 200;
/// A call that expires gets a new card, since its buttons are others.
pub const EXPIRED: &str = "-expired";

/// What a person decides on. Nothing of it is masked or cut, and no character of it is invisible.
#[derive(Template)]
#[template(path = "held.html")]
pub struct Card {
    id: String,
    run_id: String,
    waiting: Box<Waiting>,
    targets: Vec<Target>,
    was_cut_short: bool,
    has_expired: bool,
    conversation: Conversation,
    /// Why the run could not go on from here.
    obstacle: Option<String>,
}

/// What became of a card, or why a decision on it was not taken.
#[derive(Clone, Template)]
#[template(path = "outcome.html")]
pub struct Outcome {
    /// The id of its card.
    card: String,
    status: StatusCode,
    text: String,
    link: Option<(String, &'static str)>,
    is_settled: bool,
    /// Whether there will be no more to say.
    is_final: bool,
}

/// A run's cards, with the outcomes of those that it once had.
#[derive(Default, Template)]
#[template(path = "cards.html")]
pub struct Cards {
    pub open: Vec<Card>,
    pub outcomes: Vec<Outcome>,
}

impl askama::filters::HtmlSafe for Card {}
impl askama::filters::HtmlSafe for Outcome {}
impl askama::filters::HtmlSafe for Cards {}

pub fn id_of(run_id: &str, hold: &Hold) -> String {
    format!("hold-{run_id}-{}", hold.key)
}

impl Cards {
    /// To look for an obstacle can start the run's tools, so that is done only with `checks`.
    pub async fn add(
        &mut self,
        host: &Host,
        (run_id, situation): (&str, &Situation),
        reader: &Person,
        checks: bool,
    ) -> Result<()> {
        for hold in &situation.holds {
            let is_own = what_happened(hold).is_some_and(|it| it.1 == Some(&reader.0));
            if let Some(outcome) = Outcome::of_hold(run_id, situation, hold, is_own) {
                self.outcomes.extend([
                    Outcome { card: outcome.card.clone() + EXPIRED, ..outcome.clone() },
                    outcome,
                ]);
            }
        }
        if !situation.holds.iter().any(|it| matches!(it.state, HoldState::Open { .. })) {
            return Ok(());
        }
        let conversation = host.conversation(run_id, None, TURNS_ON_A_CARD).await?;
        let obstacle = if checks { host.check_can_go_on(run_id).await.err() } else { None };
        for hold in &situation.holds {
            if let HoldState::Open { waiting, targets, was_cut_short, .. } = hold.state.clone() {
                let (mut id, has_expired) = (
                    id_of(run_id, hold),
                    waiting.expires_at.is_some_and(|at| at <= Timestamp::now()),
                );
                if has_expired {
                    let text =
                        "It has expired, and will never run. Its new card comes last.".to_owned();
                    self.outcomes.push(Outcome {
                        card: id.clone(),
                        text,
                        ..Outcome::settled("expired", None, false)
                    });
                    id += EXPIRED;
                }
                self.open.push(Card {
                    id,
                    has_expired,
                    run_id: run_id.to_owned(),
                    conversation: conversation.clone(),
                    obstacle: obstacle.as_ref().map(ToString::to_string),
                    waiting,
                    targets,
                    was_cut_short,
                });
            }
        }
        Ok(())
    }
}

impl Card {
    fn needs_resuming(&self) -> bool {
        self.was_cut_short || self.has_expired
    }

    fn transcript(&self) -> Transcript<'_> {
        Transcript { conversation: &self.conversation, run_id: &self.run_id }
    }

    /// Each value has a frame of its own, so that the lines of a text can't pass for other arguments.
    fn arguments(&self) -> Vec<(String, String)> {
        let mut rows = Vec::new();
        self.waiting.arguments.iter().for_each(|it| flatten("", it, &mut rows));
        rows
    }

    /// Whether a new value for this argument needs room for several lines.
    fn is_long(&self, argument: &str) -> bool {
        let value = self.waiting.arguments.as_ref().map_or(&Value::Null, |it| &it[argument]);
        value.is_object() || value.is_array() || value.as_str().is_some_and(|it| it.contains('\n'))
    }
}

fn flatten(path: &str, value: &Value, rows: &mut Vec<(String, String)>) {
    let below = |step: String| if path.is_empty() { step } else { format!("{path} › {step}") };
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            for (key, value) in fields {
                flatten(&below(name(&Value::from(key.as_str()).to_string())), value, rows);
            }
        }
        Value::Array(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                flatten(&below(index.to_string()), item, rows);
            }
        }
        Value::String(text) => rows.push((path.to_owned(), in_full(&format!("\"{text}\"")))),
        other => rows.push((path.to_owned(), other.to_string())),
    }
}

/// What follows the name of a call. None while there is nothing to say.
pub fn in_words(fate: Fate) -> Option<&'static str> {
    Some(match fate {
        Fate::Made => "was made",
        Fate::Failed => "gave an error",
        Fate::NotMade => "was not made",
        Fate::Unknown => "may or may not have been made",
        Fate::HeldAgain => "was then held again, and has another card",
        _ => return None,
    })
}

/// What a person did, as a card says it.
pub mod did {
    pub const APPROVED: &str = "approved";
    pub const DENIED: &str = "denied";
    pub const ANSWERED: &str = "answered";
    pub const DONE: &str = "marked as done";
    pub const NOT_DONE: &str = "marked as not done";
    pub const RESUMED: &str = "resumed";
    pub const CANCELLED: &str = "cancelled";
}

/// What was done about a hold, and who did it. None while it is not settled.
pub fn what_happened(hold: &Hold) -> Option<(&'static str, Option<&str>)> {
    Some(match &hold.state {
        HoldState::Decided(WaitEnded { by, response, .. }) => {
            let what = match response {
                Word::Approval { approved: true, .. } => did::APPROVED,
                Word::Approval { .. } => did::DENIED,
                Word::Answer { .. } => did::ANSWERED,
                Word::Resolution { happened: true, .. } => did::DONE,
                _ => did::NOT_DONE,
            };
            (what, by.as_deref())
        }
        HoldState::Resumed(by) => (did::RESUMED, by.as_deref()),
        HoldState::Lapsed(_) => ("lapsed", None),
        _ => return None,
    })
}

impl Outcome {
    /// `is_own` says that it is what the reader asked for.
    pub fn settled(what: &str, by: Option<&str>, is_own: bool) -> Self {
        let by = by.map(|it| format!(" by {}", name(it))).unwrap_or_default();
        let (status, text) = if is_own {
            (StatusCode::OK, format!("{}{}{by}.", what[..1].to_uppercase(), &what[1..]))
        } else {
            (StatusCode::CONFLICT, format!("It was already {what}{by}."))
        };
        Self { card: String::new(), status, text, link: None, is_settled: true, is_final: true }
    }

    pub fn refused(Refusal { status, message, .. }: Refusal) -> Self {
        let text = format!("Not done: {}", text::line(&message));
        Self { card: String::new(), status, text, link: None, is_settled: false, is_final: false }
    }

    pub fn leading_to(self, path: String, words: &'static str) -> Self {
        Self { link: Some((path, words)), ..self }
    }

    /// The word is stored, and the record has yet to say what came of it.
    pub fn passed_on(what: &str, by: &Person) -> Self {
        Self { is_final: false, ..Self::settled(what, Some(&by.0), true) }
    }

    pub fn of_hold(run_id: &str, situation: &Situation, hold: &Hold, is_own: bool) -> Option<Self> {
        let (what, by) = what_happened(hold)?;
        let mut outcome = Self::settled(what, by, is_own);
        match &hold.state {
            HoldState::Lapsed(why) => {
                outcome.text = format!("It waits no longer: {}", text::line(why));
            }
            HoldState::Decided(WaitEnded {
                response: Word::Approval { approved: true, amendment, .. },
                ..
            }) => {
                let edits = amendment
                    .arguments
                    .iter()
                    .map(|(key, value)| name(&format!(" With {key} = {value}.")));
                outcome.text.extend(edits);
                outcome
                    .text
                    .extend(in_words(hold.fate).into_iter().flat_map(|it| [" The call ", it, "."]));
                outcome.is_final =
                    situation.has_ended || !matches!(hold.fate, Fate::Pending | Fate::Unknown);
            }
            _ => {}
        }
        Some(
            Self { card: id_of(run_id, hold), ..outcome }
                .leading_to(format!("runs/{run_id}"), "See the run"),
        )
    }

    /// A page's script stays where it is, and puts this in the card. A plain form goes on to `next`.
    pub fn reply(self, dashboard: &Dashboard, stays: bool, next: &str) -> Shown<Response> {
        Ok(if stays {
            Html(dashboard.host.scrub(&rendered(&self)?)).into_response()
        } else if self.status.is_success() {
            dashboard.redirect(next).into_response()
        } else {
            (self.status, Page::new("Not done", &NotDone { outcome: &self })?).into_response()
        })
    }
}

#[derive(Template)]
#[template(
    source = r#"<h1>Not done</h1><div class="card notice" role="alert">{{ outcome }}</div>"#,
    ext = "html"
)]
struct NotDone<'a> {
    outcome: &'a Outcome,
}
