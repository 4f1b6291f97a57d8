//! Reviewing the entries that runs wrote after they had read untrusted content.

use std::sync::Arc;

use askama::Template;
use axum::extract::{Query, State};
use axum::response::Response;
use axum::{Extension, Form};
use serde::Deserialize;

use super::Dashboard;
use super::card::Outcome;
use super::guard::Person;
use super::memory::why_link;
use super::page::{Page, Shown, filled, in_full, link, name, number, when};
use crate::frontend::bad_input;
use crate::{Entry, EntryState, Quarantine};

const CARDS: usize = 50;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Narrow {
    tenant: String,
    before: Option<i64>,
}

#[derive(Template)]
#[template(path = "quarantine.html")]
struct Waiting {
    tenant: String,
    found: Quarantine,
}

impl Waiting {
    fn older(&self) -> Option<String> {
        let before = self.found.next?.to_string();
        Some(link("memory", [("tenant", self.tenant.as_str()), ("before", &before)]))
    }
}

/// An import can put another text under the same id, and that is another card.
fn card_id(tenant: &str, entry: &Entry) -> String {
    let shown = serde_json::json!([tenant, entry.id, entry.text, entry.scope, entry.owner]);
    format!("entry-{}", &blake3::hash(shown.to_string().as_bytes()).to_hex()[..32])
}

pub async fn page(
    State(dashboard): State<Arc<Dashboard>>,
    Query(Narrow { tenant, before }): Query<Narrow>,
) -> Shown {
    let found = dashboard.host.quarantine(filled(&tenant), before, CARDS).await?;
    Page::new("Quarantine", &Waiting { tenant, found })
}

#[derive(Deserialize)]
pub struct Review {
    tenant: String,
    accept: Option<String>,
    reject: Option<String>,
    card: Option<String>,
    stay: Option<String>,
}

pub async fn review(
    State(dashboard): State<Arc<Dashboard>>,
    Extension(person): Extension<Person>,
    Form(Review { tenant, accept, reject, card, stay }): Form<Review>,
) -> Shown<Response> {
    let memory = dashboard.host.memory_as_stored(&tenant).await?;
    let id = accept.clone().or(reject.clone()).unwrap_or_default();
    if let Some(card) = card
        && memory.why(&id).await.is_ok_and(|now| card_id(&tenant, &now.entry) != card)
    {
        let changed = bad_input!("the entry has been replaced since this card was made");
        return Outcome::refused(changed.into()).reply(&dashboard, stay.is_some(), "memory");
    }
    let reviewed = memory.review_by(Some(&person.0), accept.as_slice(), reject.as_slice()).await;
    let wanted = if accept.is_some() { EntryState::Live } else { EntryState::Withdrawn };
    let entry = memory.why(&id).await.map(|it| it.entry);
    let outcome = match (entry, reviewed) {
        (Ok(entry), _) if entry.state != EntryState::Quarantined => {
            let what = match entry.state {
                EntryState::Live => "accepted",
                EntryState::Withdrawn if entry.reviewed_by.is_some() => "rejected",
                other => other.as_str(),
            };
            let is_own = entry.state == wanted && entry.reviewed_by.as_ref() == Some(&person.0);
            Outcome::settled(what, entry.reviewed_by.as_deref(), is_own)
                .leading_to(why_link(&tenant, &id), "See the entry")
        }
        (_, Err(error)) | (Err(error), _) => Outcome::refused(error.into()),
        (Ok(_), Ok(_)) => Outcome::refused(bad_input!("it is in quarantine again").into()),
    };
    outcome.reply(&dashboard, stay.is_some(), "memory")
}
