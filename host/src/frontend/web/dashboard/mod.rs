//! `bulkhead ui`: pages that are built in, for one person on this machine, or a team behind its sign-in proxy.

mod approvals;
mod card;
mod chart;
mod deciding;
mod evals;
mod guard;
mod live;
mod memory;
mod overview;
mod page;
mod playground;
mod project;
mod quarantine;
mod run;
mod runs;
mod thread;
mod timeline;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::middleware::from_fn_with_state;
use axum::response::Redirect;
use axum::routing::{get, post};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::{Driver, Refusal};
use crate::{Host, Result};
pub use guard::Door;

const MAX_RUNS: usize = 64;
const DRAIN: Duration = Duration::from_secs(10);

pub struct Dashboard {
    host: Host,
    driver: Driver,
    door: Door,
    has_playground: bool,
    drafts: live::Drafts,
}

impl Dashboard {
    pub async fn open(host: Host, door: Door, has_playground: bool) -> Result<Self> {
        host.open_store().await?;
        let driver = Driver::new(host.clone(), super::Room::for_runs(&host, MAX_RUNS));
        Ok(Self { host, driver, door, has_playground, drafts: live::Drafts::default() })
    }

    pub fn url(&self, address: SocketAddr) -> String {
        format!("http://{address}{}", self.door.base())
    }

    fn redirect(&self, path: &str) -> Redirect {
        Redirect::to(&format!("{}{path}", self.door.base()))
    }

    pub async fn serve(self, listener: TcpListener, stop: CancellationToken) -> Result<()> {
        let dashboard = Arc::new(self);
        let asset = |kind: &'static str, text: &'static str| get(([(CONTENT_TYPE, kind)], text));
        let mut pages = Router::new();
        if dashboard.has_playground {
            pages = pages
                .route("/playground", get(playground::page).post(playground::send))
                .route("/playground/case", post(playground::save_case));
        }
        let pages = pages
            .route("/", get(overview::page))
            .route("/runs", get(runs::page))
            .route("/runs/{id}", get(run::page).post(deciding::decide))
            .route("/runs/{id}/version", get(live::pulse))
            .route("/runs/{id}/thread", get(thread::page))
            .route("/runs/{id}/attachments/{file}", get(thread::attachment))
            .route("/approvals", get(approvals::page))
            .route("/memory", get(quarantine::page))
            .route("/memory/review", post(quarantine::review))
            .route("/entries", get(memory::search))
            .route("/entries/why", get(memory::why))
            .route("/evals", get(evals::list))
            .route("/evals/{number}", get(evals::results))
            .route("/project", get(project::page))
            .route("/style.css", asset("text/css", include_str!("assets/style.css")))
            .route("/script.js", asset("text/javascript", include_str!("assets/script.js")))
            .route("/merge.js", asset("text/javascript", include_str!("assets/merge.js")))
            .route("/cards.js", asset("text/javascript", include_str!("assets/cards.js")))
            .route("/icon.svg", asset("image/svg+xml", include_str!("assets/icon.svg")))
            .fallback(async || {
                page::Trouble(Refusal::new(StatusCode::NOT_FOUND, "there is no such page"))
            })
            .layer(from_fn_with_state(dashboard.clone(), page::frame))
            .with_state(dashboard.clone());
        // Around the router and not inside it, since the guard takes the token off the path.
        let guarded = Router::new()
            .fallback_service(pages)
            .layer(from_fn_with_state(dashboard.clone(), guard::check));
        super::serve(listener, guarded, &dashboard.driver, stop, DRAIN).await
    }
}
