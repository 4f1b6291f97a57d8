//! Searching a tenant's memory, and why an entry is there.

use std::sync::Arc;

use askama::Template;
use axum::extract::{Query, State};
use serde::Deserialize;

use super::Dashboard;
use super::page::{Page, Shown, filled, in_full, link, name, when};
use crate::frontend::present::{entry, text};
use crate::{DEFAULT_TENANT, Entry, Host, Memory, MemoryFilter, Provenance, Result};

const ROWS: usize = 50;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Search {
    q: String,
    tenant: String,
    user: String,
    all: String,
}

#[derive(Deserialize)]
pub struct Named {
    #[serde(default)]
    tenant: String,
    id: String,
}

#[derive(Template)]
#[template(path = "entries.html")]
struct Found {
    search: Search,
    entries: Vec<Entry>,
}

#[derive(Template)]
#[template(path = "why.html")]
struct Why {
    tenant: String,
    why: Provenance,
}

pub fn why_link(tenant: &str, id: &str) -> String {
    link("entries/why", [("tenant", tenant), ("id", id)])
}

/// A slip in a tenant's name must not make that tenant.
async fn memory_of(host: &Host, tenant: &str) -> Result<Memory> {
    match filled(tenant) {
        None | Some(DEFAULT_TENANT) => host.memory(DEFAULT_TENANT).await,
        Some(tenant) => host.memory_as_stored(tenant).await,
    }
}

pub async fn search(
    State(dashboard): State<Arc<Dashboard>>,
    Query(search): Query<Search>,
) -> Shown {
    let memory = memory_of(&dashboard.host, &search.tenant).await?;
    let user = filled(&search.user).map(str::to_owned);
    let mut filter = MemoryFilter::default();
    (filter.user, filter.all, filter.limit) = (user, search.all == "any", Some(ROWS));
    let entries = match filled(&search.q) {
        Some(query) => memory.search(query, &filter).await?,
        None => memory.list(&filter).await?.into_iter().rev().collect(),
    };
    Page::new("Memory", &Found { search, entries })
}

pub async fn why(
    State(dashboard): State<Arc<Dashboard>>,
    Query(Named { tenant, id }): Query<Named>,
) -> Shown {
    let why = memory_of(&dashboard.host, &tenant).await?.why(&id).await?;
    Page::new("An entry", &Why { tenant, why })
}
