//! Keeps out every other site in the browser, and every other user of the machine.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, HOST, ORIGIN, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use http::uri::Authority;
use http::{StatusCode, Uri};

use super::Dashboard;
use crate::frontend::web::Token;

const OWN_FILES_ONLY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    form-action 'self'; base-uri 'self'; frame-ancestors 'none'";

pub async fn check(
    State(dashboard): State<Arc<Dashboard>>,
    mut request: Request,
    next: Next,
) -> Response {
    let response = match admit(&request, &dashboard.token) {
        Ok(page) => {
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
    if !header(ORIGIN)
        .map_or(request.method().is_safe(), |origin| origin == format!("http://{host}"))
    {
        return Err("Only the dashboard's own pages may send this.");
    }
    let path = request.uri().path().trim_start_matches('/');
    let (shown, page) = path.split_once('/').unwrap_or((path, ""));
    let page = format!("/{page}?{}", request.uri().query().unwrap_or_default()).parse().ok();
    page.filter(|_| Token::new(shown) == Token::new(token))
        .ok_or("Open the whole address that `bulkhead ui` printed. It changes with each start.")
}
