//! Where a tool may send HTTP requests, and the credentials that the host adds for each place.

use std::sync::Arc;

use http::header::{AUTHORIZATION, CONTENT_LENGTH};
use http::{HeaderMap, HeaderName, Method};
use toml::Spanned;
use wasmtime_wasi_http::DEFAULT_FORBIDDEN_HEADERS;

use crate::error::Result;
use crate::manifest::{HttpGrant, Manifest, ToolSection};
use crate::names;
use crate::net::{Network, Origin};
use crate::secret::Credentials;

/// Not TRACE, which echoes the credential, nor CONNECT, which opens a tunnel.
const METHODS: &[&str] = &["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];

pub struct Routes {
    granted: Vec<Route>,
    pub(super) network: Arc<Network>,
    /// Whether the manifest vouches for what comes back.
    pub(super) trusted: bool,
}

pub struct Route {
    pub origin: Origin,
    methods: Vec<Method>,
    pub credentials: HeaderMap,
}

impl Routes {
    pub fn new(
        manifest: &Manifest,
        section: &ToolSection,
        credentials: &Credentials,
        network: Arc<Network>,
    ) -> Result<Self> {
        let route = |grant: &Spanned<HttpGrant>| {
            Route::new(grant.get_ref(), credentials)
                .map_err(|cause| manifest.error_at(grant.span(), cause))
        };
        Ok(Self {
            trusted: section.trusted == Some(true),
            granted: section.http.iter().map(route).collect::<Result<_>>()?,
            network,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.granted.is_empty()
    }

    pub fn can_write(&self) -> bool {
        self.granted
            .iter()
            .flat_map(|route| &route.methods)
            .any(|method| !matches!(*method, Method::GET | Method::HEAD))
    }

    /// The route for this request, or why there is none.
    pub(super) fn find(&self, origin: &Origin, method: &Method) -> Result<&Route, String> {
        let mut to_origin = self.granted.iter().filter(|route| route.origin == *origin).peekable();
        if to_origin.peek().is_none() {
            return Err("this origin is not granted".to_owned());
        }
        to_origin
            .find(|route| route.methods.contains(method))
            .ok_or_else(|| "this method is not granted for this origin".to_owned())
    }
}

impl Route {
    fn new(grant: &HttpGrant, known: &Credentials) -> Result<Self, String> {
        let origin = Origin::parse(&grant.origin)?;
        let methods = match &grant.methods {
            None => vec![Method::GET, Method::HEAD],
            Some(names) if names.is_empty() => {
                return Err("`methods` is empty. Name one, or leave the key out for GET and HEAD"
                    .to_owned());
            }
            Some(names) => names.iter().map(|name| method(name)).collect::<Result<_, _>>()?,
        };

        let mut credentials = HeaderMap::new();
        let bearer =
            grant.bearer_env.iter().map(|variable| (AUTHORIZATION.as_str(), "Bearer ", variable));
        for (name, prefix, variable) in bearer
            .chain(grant.headers_env.iter().map(|(name, variable)| (name.as_str(), "", variable)))
        {
            let header = HeaderName::try_from(name)
                .ok()
                .filter(|it| !DEFAULT_FORBIDDEN_HEADERS.contains(it) && it != CONTENT_LENGTH);
            let header = header
                .ok_or_else(|| format!("`{name}` is not a header that can carry a credential"))?;
            let value = known
                .header(variable, prefix, &origin.to_string())
                .map_err(|cause| cause.to_string())?;
            if credentials.insert(header, value).is_some() {
                return Err(format!("the header `{name}` is set twice. Keep one"));
            }
        }
        Ok(Self { origin, methods, credentials })
    }
}

fn method(name: &str) -> Result<Method, String> {
    let known = METHODS.iter().find(|known| known.eq_ignore_ascii_case(name.trim()));
    known.and_then(|known| known.parse().ok()).ok_or_else(|| {
        format!(
            "the method `{name}` can't be granted. {}",
            names::suggest(name, METHODS.iter().copied())
        )
    })
}
