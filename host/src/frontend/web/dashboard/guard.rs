//! Keeps out every other site in the browser and every other user of the machine, and says who is left.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, HOST, ORIGIN, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use http::uri::Authority;
use http::{HeaderName, HeaderValue, StatusCode, Uri};

use super::Dashboard;
use crate::Result;
use crate::frontend::bad_input;
use crate::frontend::web::{PROXY_SECRET, PageOrigin, Token};

const OWN_FILES_ONLY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    form-action 'self'; base-uri 'self'; frame-ancestors 'none'";

const SECRET_HEADER: &str = "bulkhead-proxy-secret";
const MAX_NAME_BYTES: usize = 256;

/// How people get in.
pub enum Door {
    /// The token is the first part of every path. A cookie would also go to every other port of this machine.
    Local {
        token: String,
        person: Person,
    },
    Proxy(Proxy),
}

pub struct Proxy {
    secret: Token,
    user_header: HeaderName,
    origin: HeaderValue,
}

/// Whoever sent a request.
#[derive(Clone)]
pub struct Person(pub String);

impl Person {
    fn named(name: &str) -> Option<Self> {
        let name = name.trim();
        (1..=MAX_NAME_BYTES).contains(&name.len()).then(|| Self(name.to_owned()))
    }
}

impl Door {
    pub fn for_one(name: Option<&str>) -> Result<Self> {
        let person = name.and_then(Person::named).ok_or_else(|| {
            bad_input!(
                "each decision names a person. Pass --by with a name of 1 to {MAX_NAME_BYTES} bytes"
            )
        })?;
        Ok(Self::Local { token: format!("{:032x}", rand::random::<u128>()), person })
    }

    pub fn behind_proxy(user_header: HeaderName, origin: PageOrigin) -> Result<Self> {
        Ok(Self::Proxy(Proxy {
            secret: Token::from_env(PROXY_SECRET)?,
            user_header,
            origin: origin.0,
        }))
    }

    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Proxy(_))
    }

    /// The path that all pages are below.
    pub fn base(&self) -> String {
        match self {
            Self::Local { token, .. } => format!("/{token}/"),
            Self::Proxy(_) => "/".to_owned(),
        }
    }
}

pub async fn check(
    State(dashboard): State<Arc<Dashboard>>,
    mut request: Request,
    next: Next,
) -> Response {
    let admitted = match &dashboard.door {
        Door::Local { token, person } => admit(&request, token).map(|page| (page, person.clone())),
        Door::Proxy(proxy) => proxy.admit(&request).map(|person| (request.uri().clone(), person)),
    };
    let response = match admitted {
        Ok((page, person)) => {
            request.extensions_mut().insert(person);
            *request.uri_mut() = page;
            next.run(request).await
        }
        Err(why) => (StatusCode::FORBIDDEN, why).into_response(),
    };
    let headers = [
        (CONTENT_SECURITY_POLICY, OWN_FILES_ONLY),
        // With `no-referrer`, a browser would send our own forms with the origin `null`.
        (REFERRER_POLICY, "same-origin"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-store"),
    ];
    (headers, response).into_response()
}

/// The request's path, without the token.
fn admit(request: &Request, token: &str) -> Result<Uri, &'static str> {
    let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    // Any port, as a tunnel may have changed it. Another name is a site that has pointed its DNS here.
    let is_local = |host: &Authority| ["127.0.0.1", "localhost", "[::1]"].contains(&host.host());
    let host = header(HOST)
        .and_then(|host| host.parse().ok())
        .filter(is_local)
        .ok_or("Open the dashboard at 127.0.0.1 or localhost.")?;
    check_origin(request, format!("http://{host}").as_bytes())?;
    let path = request.uri().path().trim_start_matches('/');
    let (shown, page) = path.split_once('/').unwrap_or((path, ""));
    let page = format!("/{page}?{}", request.uri().query().unwrap_or_default()).parse().ok();
    page.filter(|_| Token::new(shown) == Token::new(token))
        .ok_or("Open the whole address that `bulkhead ui` printed. It changes with each start.")
}

impl Proxy {
    fn admit(&self, request: &Request) -> Result<Person, &'static str> {
        // A proxy that adds its header beside a client's own would let the client choose.
        let only = |name: &str| match request.headers().get_all(name).iter().collect::<Vec<_>>()[..]
        {
            [value] => str::from_utf8(value.as_bytes()).ok(),
            _ => None,
        };
        if only(SECRET_HEADER).map(Token::new) != Some(self.secret) {
            return Err("Open the dashboard through its sign-in proxy.");
        }
        check_origin(request, self.origin.as_bytes())?;
        only(self.user_header.as_str())
            .and_then(Person::named)
            .ok_or("The sign-in proxy did not name one person.")
    }
}

fn check_origin(request: &Request, own: &[u8]) -> Result<(), &'static str> {
    let origin = request.headers().get(ORIGIN);
    let is_own = origin.map_or(request.method().is_safe(), |it| it.as_bytes() == own);
    is_own.then_some(()).ok_or("Only the dashboard's own pages may send this.")
}
