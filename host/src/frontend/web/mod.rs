//! The HTTP API and the dashboard. They only translate between HTTP and the library.

mod api;
mod connections;
#[cfg(feature = "dashboard")]
mod dashboard;
mod driver;
mod filter;

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;

use http::StatusCode;
use tokio::net::{TcpListener, TcpSocket};
use tokio_util::sync::CancellationToken;

pub use api::{Api, PageOrigin, Tokens};
pub use connections::Room;
#[cfg(feature = "dashboard")]
pub use dashboard::{Dashboard, Door};

use crate::frontend::{bad_input, present};
use crate::{Error, Host, Result, RunError};
use driver::Driver;

/// A burst of clients waits here until it is accepted.
const BACKLOG: u32 = 4096;
/// How long clients get to read their last responses.
const GOODBYE: Duration = Duration::from_secs(1);
/// The variable with the secret that the dashboard shares with a sign-in proxy.
const PROXY_SECRET: &str = "BULKHEAD_PROXY_SECRET";
const SHORTEST_TOKEN: usize = 16;

pub async fn listen(address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let listening = async {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address)?;
        let listener = socket.listen(BACKLOG)?;
        listener.local_addr().map(|bound| (listener, bound))
    };
    listening.await.map_err(|cause| {
        bad_input!("can't listen on {address}: {}. Choose another with --port", cause.kind())
    })
}

/// Serves until `stop`, and then gives the runs that are going on this long to end.
async fn serve(
    listener: TcpListener,
    routes: Router,
    driver: &Driver,
    stop: CancellationToken,
    drain: Duration,
) -> Result<()> {
    let serving =
        tokio::spawn(connections::accept(listener, routes, driver.room.connections, stop.clone()));
    stop.cancelled().await;
    driver.drain(drain).await;
    drop(tokio::time::timeout(GOODBYE, serving).await);
    Ok(())
}

/// Why a request was not carried out.
#[derive(Clone)]
pub struct Refusal {
    status: StatusCode,
    message: String,
    /// What a user's token gets, where that differs.
    for_outsider: Option<String>,
    /// The message that a user's token did not get.
    withheld: Option<String>,
    /// Absent: a second, for what may pass.
    retry_after: Option<Duration>,
}

impl Refusal {
    fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
            for_outsider: None,
            withheld: None,
            retry_after: None,
        }
    }

    fn told_to_outsider(mut self) -> Self {
        if let Some(told) = self.for_outsider.take() {
            self.withheld = Some(std::mem::replace(&mut self.message, told));
        }
        self
    }

    /// As the operator may know it.
    fn cause(&self) -> &str {
        self.withheld.as_ref().unwrap_or(&self.message)
    }

    fn scrubbed(self, host: &Host) -> Self {
        Self {
            message: host.scrub(&self.message),
            for_outsider: self.for_outsider.map(|it| host.scrub(&it)),
            ..self
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        RunError::from(error).into()
    }
}

impl From<RunError> for Refusal {
    fn from(cause: RunError) -> Self {
        let error = Error::from(cause.clone());
        let status = match (&cause, &error) {
            (RunError::NotAllowed { .. }, _) => StatusCode::FORBIDDEN,
            (_, Error::Input(_)) => StatusCode::BAD_REQUEST,
            (_, Error::NotFound(_)) => StatusCode::NOT_FOUND,
            (_, Error::Conflict(_) | Error::NotGranted(_)) => StatusCode::CONFLICT,
            (_, Error::Busy(_)) => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        let retry_after = if let RunError::OverBudget { retry_after, .. } = cause {
            Some(retry_after)
        } else {
            None
        };
        Self {
            status,
            message: error.to_string(),
            for_outsider: Some(present::for_outsider(&cause)),
            withheld: None,
            retry_after,
        }
    }
}

/// A secret that a client must show. Its digest is compared, which takes the same time for any guess.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Token(blake3::Hash);

impl Token {
    fn new(secret: &str) -> Self {
        Self(blake3::hash(secret.as_bytes()))
    }

    fn from_env(name: &str) -> Result<Self> {
        match std::env::var(name).ok().as_deref().map(str::trim) {
            Some(secret)
                if secret.len() >= SHORTEST_TOKEN
                    && secret.bytes().all(|it| it.is_ascii_graphic()) =>
            {
                Ok(Self::new(secret))
            }
            _ => Err(bad_input!(
                "{name} must hold a token of at least {SHORTEST_TOKEN} characters, with no spaces. Make one with `openssl rand -hex 16`"
            )),
        }
    }
}

/// `last` and the start of an id are for a person at a terminal. Here they would name a stranger's run.
fn whole_run_id(id: &str) -> Result<&str> {
    if crate::Run::is_whole_id(id) {
        Ok(id)
    } else {
        Err(Error::NotFound("there is no such run. Give its whole id".to_owned()))
    }
}
