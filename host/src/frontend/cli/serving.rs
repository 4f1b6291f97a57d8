//! The commands that serve until they are told to stop.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::args::{GrantArgs, WhoseArgs};
use super::log::LogFormat;
use super::{App, signals};
use crate::frontend::mcp;
use crate::frontend::web::{self, Api, PageOrigin, Room, Tokens};
use crate::{CallOutcome, HostBuilder, Result, RunError, RunOptions, WaitKind};

#[cfg(feature = "dashboard")]
#[derive(Args)]
pub struct UiArgs {
    /// [default: any that is free]
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true)]
    port: u16,
    /// Who decides [default: your login name]
    #[arg(long, value_name = "NAME", conflicts_with = "user_header")]
    by: Option<String>,
    /// Stand behind a sign-in proxy, which names the person in this header. It must also send
    /// `BULKHEAD_PROXY_SECRET` in the header Bulkhead-Proxy-Secret
    #[arg(long, value_name = "NAME", requires = "origin")]
    user_header: Option<http::HeaderName>,
    /// Where browsers reach that proxy, such as <https://bulkhead.example.com>
    #[arg(long, value_name = "ORIGIN", requires = "user_header")]
    origin: Option<PageOrigin>,
    /// The address to listen on, if that proxy is on another machine
    #[arg(long, value_name = "ADDRESS", requires = "user_header")]
    host: Option<IpAddr>,
    /// Let that proxy's users start runs as any user, in the playground
    #[arg(long, requires = "user_header")]
    playground: bool,
}

#[derive(Args)]
pub struct ServeArgs {
    /// 0 takes any that is free
    #[arg(long, value_name = "N", default_value_t = 8420)]
    port: u16,
    /// The address to listen on. It speaks plain HTTP, so put any other behind a proxy with TLS
    #[arg(long, value_name = "ADDRESS", default_value_t = Ipv4Addr::LOCALHOST.into())]
    host: IpAddr,
    /// Let pages of this origin call the API from a browser. It may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<PageOrigin>,
    /// How many runs may go on at once. More are answered with 429
    #[arg(long, value_name = "N", default_value = "256")]
    max_runs: NonZeroU16,
    /// How long runs get to finish after SIGTERM. The rest resume at the next start
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    drain: u32,
    /// Delete what is past its age under [retention] as time goes by
    #[arg(long)]
    prune: bool,
    /// How the log on stderr is written
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t)]
    pub log_format: LogFormat,
    #[command(flatten)]
    grants: GrantArgs,
}

#[derive(Args)]
pub struct McpArgs {
    /// Start the project's MCP servers, and pass on their tools too
    #[arg(long)]
    all_tools: bool,
    #[command(flatten)]
    grants: GrantArgs,
    /// The conversation that the calls belong to
    #[arg(long, value_name = "ID")]
    thread: Option<String>,
    #[command(flatten)]
    whose: WhoseArgs,
}

/// The server's tokens are credentials like any other, and are scrubbed.
pub fn with_tokens(builder: HostBuilder) -> HostBuilder {
    let set =
        Tokens::VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var(name).ok()?)));
    set.fold(builder, |builder, (name, value)| builder.secret(name, value))
}

impl App {
    #[cfg(feature = "dashboard")]
    pub(super) async fn ui(&self, args: UiArgs) -> Result<()> {
        let door = match args.user_header.zip(args.origin) {
            Some((header, origin)) => web::Door::behind_proxy(header, origin)?,
            None => web::Door::for_one(args.by.or_else(super::running::login_name).as_deref())?,
        };
        let has_playground = args.playground || !door.is_shared();
        let dashboard = web::Dashboard::open(self.host.clone(), door, has_playground).await?;
        let address = SocketAddr::new(args.host.unwrap_or(Ipv4Addr::LOCALHOST.into()), args.port);
        let (listener, address) = web::listen(address).await?;
        let stop = signals::on_signal(|| ());
        self.announce("the dashboard is at", &dashboard.url(address))?;
        dashboard.serve(listener, stop).await
    }

    pub(super) async fn serve(&self, args: ServeArgs) -> Result<()> {
        let (tokens, address) = (Tokens::from_env()?, SocketAddr::new(args.host, args.port));
        let wanted = args.max_runs.get().into();
        let room = Room::for_runs(&self.host, wanted);
        if room.runs < wanted {
            self.screen.warn(&format!("this process may open only {} files, so it takes {} runs at once. For {wanted}, raise `ulimit -n` to {}", room.files, room.runs, Room::files_needed(&self.host, wanted)));
        }
        let screen = self.screen.clone();
        let failed = Arc::new(move |error: &str, run_id: Option<&str>| screen.fail(error, run_id));
        let api =
            Api::open(self.host.clone(), args.grants.for_agent(None), tokens, room, failed).await?;
        let (listener, address) = web::listen(address).await?;
        if !address.ip().is_loopback() {
            self.screen.warn("other machines can reach this, and its tokens travel in the clear. Put it behind a proxy with TLS");
        }
        let screen = self.screen.clone();
        let stop = signals::on_signal(move || {
            screen.tell("stopping, once the runs that are going on have ended");
        });
        self.screen.share();
        let ready = || self.announce("listening on", &format!("http://{address}"));
        let _pruning = args
            .prune
            .then(|| AbortOnDropHandle::new(tokio::spawn(self.host.clone().keep_pruned())));
        let drain = Duration::from_secs(args.drain.into());
        api.serve((listener, args.allow_origin), stop, drain, ready).await
    }

    pub(super) async fn mcp(&self, args: McpArgs) -> Result<()> {
        let (grants, options) = (
            args.grants.for_agent(None),
            args.thread.into_iter().fold(args.whose.into(), RunOptions::thread),
        );
        let session = if args.all_tools {
            self.host.tool_session_with_all_tools(&grants, options).await?
        } else {
            self.host.tool_session(&grants, options).await?
        };
        self.screen.share();
        let (screen, host, flags) =
            (self.screen.clone(), self.host.clone(), self.common.as_flags());
        let operator = move |news: Result<&CallOutcome, &RunError>| match news {
            Ok(CallOutcome { run_id, waits_for, .. }) => {
                let verb =
                    if *waits_for == Some(WaitKind::Approval) { "approve" } else { "resolve" };
                screen.tell(&format!("a call waits for a person. See it with `bulkhead trace {run_id}{flags}`, and then {verb} it"));
            }
            Err(error) => screen.warn(&host.scrub(&error.to_string())),
        };
        mcp::serve(session, Arc::new(operator), signals::on_signal(|| ())).await
    }

    fn announce(&self, what: &str, url: &str) -> Result<()> {
        self.screen.share();
        self.show(&json!({ "url": url }), |_| format!("{what} {url}"))
    }
}
