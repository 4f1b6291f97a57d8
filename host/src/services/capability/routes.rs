//! Where a tool may send HTTP requests, and the credentials that the host adds for each place.

use http::Method;
use toml::Spanned;

use crate::base::error::Result;
use crate::base::manifest::{HttpGrant, Manifest, ToolSection};
use crate::base::names;
use crate::base::net::{Authorizer, Keys, Origin};

/// Not TRACE, which echoes the credential, nor CONNECT, which opens a tunnel.
const METHODS: &[&str] = &["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];

pub struct Routes {
    granted: Vec<Route>,
    /// Whether the manifest vouches for what comes back.
    pub(super) trusted: bool,
}

#[derive(Clone)]
pub struct Route {
    pub origin: Origin,
    pub methods: Vec<Method>,
    pub authorizer: Authorizer,
}

impl Routes {
    pub fn new(manifest: &Manifest, section: &ToolSection, keys: &Keys) -> Result<Self> {
        let route = |grant: &Spanned<HttpGrant>| {
            Route::new(grant.get_ref(), keys)
                .map_err(|cause| manifest.error_at(grant.span(), cause))
        };
        Ok(Self {
            trusted: section.trusted == Some(true),
            granted: section.http.iter().map(route).collect::<Result<_>>()?,
        })
    }

    /// For the tools of one API.
    pub fn one(route: Route, section: &ToolSection) -> Self {
        Self { trusted: section.trusted == Some(true), granted: vec![route] }
    }

    pub fn is_empty(&self) -> bool {
        self.granted.is_empty()
    }

    pub fn origins(&self) -> impl Iterator<Item = &Origin> {
        self.granted.iter().map(|route| &route.origin)
    }

    /// With no method that changes anything.
    pub fn for_reading(&self) -> Self {
        let mut granted = self.granted.clone();
        for route in &mut granted {
            route.methods.retain(|it| matches!(*it, Method::GET | Method::HEAD));
        }
        Self { granted, ..*self }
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
    fn new(grant: &HttpGrant, keys: &Keys) -> Result<Self, String> {
        let origin = Origin::parse(&grant.origin)?;
        let methods = match &grant.methods {
            None => vec![Method::GET, Method::HEAD],
            Some(names) if names.is_empty() => {
                return Err("`methods` is empty. Name one, or leave the key out for GET and HEAD"
                    .to_owned());
            }
            Some(names) => {
                names.iter().map(|name| grantable_method(name)).collect::<Result<_, _>>()?
            }
        };
        let authorizer = Authorizer::new(&grant.auth(), keys, &origin.to_string())?;
        Ok(Self { origin, methods, authorizer })
    }
}

pub fn grantable_method(name: &str) -> Result<Method, String> {
    let known = METHODS.iter().find(|known| known.eq_ignore_ascii_case(name.trim()));
    known.and_then(|known| known.parse().ok()).ok_or_else(|| {
        format!(
            "the method `{name}` can't be granted. {}",
            names::suggest(name, METHODS.iter().copied())
        )
    })
}
