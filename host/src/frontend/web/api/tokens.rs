//! Who may ask for what.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use http::StatusCode;
use http::header::AUTHORIZATION;
use http::request::Parts;

use super::Api;
use crate::Result;
use crate::frontend::bad_input;
use crate::frontend::web::{Refusal, Token};

const BACKEND: &str = "BULKHEAD_TOKEN";
const APPROVER: &str = "BULKHEAD_APPROVER_TOKEN";
const SHORTEST: usize = 16;

pub struct Tokens {
    backend: Token,
    approver: Option<Token>,
}

/// A request that showed a token. Either may read. It is checked before the body is read.
pub struct Caller {
    is_backend: bool,
    may_approve: bool,
}

impl Tokens {
    pub const VARIABLES: [&str; 2] = [BACKEND, APPROVER];

    pub fn from_env() -> Result<Self> {
        let read = |name: &str| match std::env::var(name).ok().as_deref().map(str::trim) {
            Some(secret)
                if secret.len() >= SHORTEST && secret.bytes().all(|it| it.is_ascii_graphic()) =>
            {
                Ok(Token::new(secret))
            }
            _ => Err(bad_input!(
                "{name} must hold a token of at least {SHORTEST} characters, with no spaces. Make one with `openssl rand -hex 16`"
            )),
        };
        // One that is set and blank is a mistake, and must not leave approving to the other token.
        let (backend, approver) =
            (read(BACKEND)?, std::env::var_os(APPROVER).map(|_| read(APPROVER)).transpose()?);
        if approver == Some(backend) {
            return Err(bad_input!(
                "{APPROVER} is the same as {BACKEND}. Give it another value, or unset it"
            ));
        }
        Ok(Self { backend, approver })
    }
}

impl FromRequestParts<Arc<Api>> for Caller {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, api: &Arc<Api>) -> Result<Self, Refusal> {
        let header = request
            .headers
            .get(AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '));
        let shown = header
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, secret)| Token::new(secret.trim()));
        let Tokens { backend, approver } = api.tokens;
        let caller = Self {
            is_backend: shown == Some(backend),
            may_approve: shown == Some(approver.unwrap_or(backend)),
        };
        if caller.is_backend || caller.may_approve {
            Ok(caller)
        } else {
            Err(Refusal::new(
                StatusCode::UNAUTHORIZED,
                format!("send the token in {BACKEND} as `Authorization: Bearer …`"),
            ))
        }
    }
}

impl Caller {
    pub fn check_is_backend(&self) -> Result<(), Refusal> {
        needs(self.is_backend, BACKEND)
    }

    pub fn check_may_approve(&self) -> Result<(), Refusal> {
        needs(self.may_approve, APPROVER)
    }
}

fn needs(has_it: bool, variable: &str) -> Result<(), Refusal> {
    has_it.then_some(()).ok_or_else(|| {
        Refusal::new(StatusCode::FORBIDDEN, format!("this needs the token in {variable}"))
    })
}
