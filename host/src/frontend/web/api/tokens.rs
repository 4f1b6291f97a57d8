//! Who may ask for what.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use http::StatusCode;
use http::header::AUTHORIZATION;
use http::request::Parts;

use super::Api;
use crate::frontend::bad_input;
use crate::frontend::web::{Refusal, Token};
use crate::{Result, TokenScope};

use crate::frontend::web::PROXY_SECRET;

const BACKEND: &str = "BULKHEAD_TOKEN";
const APPROVER: &str = "BULKHEAD_APPROVER_TOKEN";
const MONITOR: &str = "BULKHEAD_METRICS_TOKEN";

pub struct Tokens {
    backend: Token,
    approver: Option<Token>,
    monitor: Option<Token>,
}

/// A request that showed one of the server's own tokens. Either may read. It is checked before the body is read.
#[derive(Clone, Copy)]
pub struct Caller {
    is_backend: bool,
    may_approve: bool,
}

/// As [`Caller`], or a request with a user's token. Such a token reaches only the routes that take this.
#[derive(Clone)]
pub enum Anyone {
    Operator(Caller),
    User(Arc<TokenScope>),
}

/// As [`Caller`], or a request with the token that reads the metrics and nothing else.
pub struct Monitor;

impl Tokens {
    pub const VARIABLES: [&str; 4] = [BACKEND, APPROVER, MONITOR, PROXY_SECRET];

    pub fn from_env() -> Result<Self> {
        let read = Token::from_env;
        // One that is set and blank is a mistake, and must not leave approving to the other token.
        let (backend, approver) =
            (read(BACKEND)?, std::env::var_os(APPROVER).map(|_| read(APPROVER)).transpose()?);
        if approver == Some(backend) {
            return Err(bad_input!(
                "{APPROVER} is the same as {BACKEND}. Give it another value, or unset it"
            ));
        }
        let monitor = std::env::var_os(MONITOR).map(|_| read(MONITOR)).transpose()?;
        if monitor.is_some_and(|it| it == backend || Some(it) == approver) {
            return Err(bad_input!(
                "{MONITOR} is the same as another token. Give it another value, or unset it"
            ));
        }
        Ok(Self { backend, approver, monitor })
    }
}

fn bearer(request: &Parts) -> &str {
    let header =
        request.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    header
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map_or("", |(_, secret)| secret.trim())
}

impl FromRequestParts<Arc<Api>> for Monitor {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, api: &Arc<Api>) -> Result<Self, Refusal> {
        if Some(Token::new(bearer(request))) != api.tokens.monitor {
            Caller::from_request_parts(request, api).await?;
        }
        Ok(Self)
    }
}

impl FromRequestParts<Arc<Api>> for Anyone {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, api: &Arc<Api>) -> Result<Self, Refusal> {
        let secret = bearer(request);
        let (shown, Tokens { backend, approver, .. }) = (Token::new(secret), &api.tokens);
        let caller = Caller {
            is_backend: shown == *backend,
            may_approve: shown == approver.unwrap_or(*backend),
        };
        if caller.is_backend || caller.may_approve {
            return Ok(Self::Operator(caller));
        }
        let scope = api
            .host
            .token(secret)
            .await
            .map_err(|error| Refusal::from(error).told_to_outsider())?;
        scope.map(Arc::new).map(Self::User).ok_or_else(|| {
            let message = format!("send the token in {BACKEND}, or a user's token that has not expired, as `Authorization: Bearer …`");
            Refusal::new(StatusCode::UNAUTHORIZED, message)
        })
    }
}

impl FromRequestParts<Arc<Api>> for Caller {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, api: &Arc<Api>) -> Result<Self, Refusal> {
        Anyone::from_request_parts(request, api).await?.operator()
    }
}

impl Anyone {
    pub fn scope(&self) -> Option<&TokenScope> {
        if let Self::User(scope) = self { Some(scope) } else { None }
    }

    pub fn operator(&self) -> Result<Caller, Refusal> {
        match self {
            Self::Operator(caller) => Ok(*caller),
            Self::User(_) => {
                Err(Refusal::new(StatusCode::FORBIDDEN, "a user's token does not reach this route"))
            }
        }
    }

    /// All but the approver may start runs and make calls.
    pub fn check_may_act(&self) -> Result<(), Refusal> {
        if let Self::Operator(caller) = self { caller.check_is_backend() } else { Ok(()) }
    }
}

impl Caller {
    pub fn check_is_backend(self) -> Result<(), Refusal> {
        needs(self.is_backend, BACKEND)
    }

    pub fn check_may_approve(self) -> Result<(), Refusal> {
        needs(self.may_approve, APPROVER)
    }
}

fn needs(has_it: bool, variable: &str) -> Result<(), Refusal> {
    has_it.then_some(()).ok_or_else(|| {
        Refusal::new(StatusCode::FORBIDDEN, format!("this needs the token in {variable}"))
    })
}
