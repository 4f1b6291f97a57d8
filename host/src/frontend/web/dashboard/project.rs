//! What `bulkhead inspect` shows.

use std::sync::Arc;

use askama::Template;
use axum::extract::State;

use super::Dashboard;
use super::page::{Page, Shown};
use crate::frontend::present::audit::{self, Block};
use crate::frontend::present::text;

#[derive(Template)]
#[template(path = "project.html")]
struct Project {
    unsandboxed: Vec<String>,
    blocks: Vec<Block>,
}

pub async fn page(State(dashboard): State<Arc<Dashboard>>) -> Shown {
    let host = dashboard.host.as_edited()?;
    let audit = Box::pin(host.audit()).await?;
    Page::new("Project", &Project { blocks: audit::blocks(&audit), unsandboxed: audit.unsandboxed })
}
