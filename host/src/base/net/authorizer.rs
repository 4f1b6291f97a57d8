//! Adding a place's credentials to a request, on its way out.

use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue, StatusCode};
use secrecy::{ExposeSecret, SecretString};

use super::oauth::{TokenSource, TokenSources, basic};
use super::{Arriving, NetError, Network, Request, settable_header};
use crate::base::manifest::{Auth, Basic};
use crate::base::names;
use crate::base::secret::{Credentials, RunCredentials, Scrubber};

/// What a host has to make an [`Authorizer`] with.
pub struct Keys<'a> {
    credentials: &'a Credentials,
    scrubber: &'a Scrubber,
    network: &'a Arc<Network>,
    /// Tables with the same `oauth` share a token, since some issuers count them.
    sources: TokenSources,
}

impl<'a> Keys<'a> {
    pub fn new(
        credentials: &'a Credentials,
        scrubber: &'a Scrubber,
        network: &'a Arc<Network>,
    ) -> Self {
        Self { credentials, scrubber, network, sources: TokenSources::default() }
    }
}

#[derive(Clone)]
pub struct Authorizer {
    network: Arc<Network>,
    headers: HeaderMap,
    query: Vec<(String, SecretString)>,
    oauth: Option<Arc<TokenSource>>,
    of_run: Option<String>,
}

/// A request that has its credentials.
pub struct Signed<'a> {
    pub request: Request,
    network: &'a Network,
    /// Set where its token is one that was kept, and so may have been revoked.
    renewable: Option<&'a TokenSource>,
}

impl Authorizer {
    pub fn new(auth: &Auth, keys: &Keys, needed_for: &str) -> Result<Self, String> {
        let Auth { bearer_env, headers_env, query_env, basic, oauth, bearer_run } = auth;
        let (known, mut headers) = (keys.credentials, HeaderMap::new());
        let bearer = bearer_env.iter().map(|it| (AUTHORIZATION.as_str(), "Bearer ", it));
        for (name, prefix, variable) in
            bearer.chain(headers_env.iter().map(|(name, variable)| (name.as_str(), "", variable)))
        {
            let header = settable_header(name)
                .ok_or_else(|| format!("`{name}` is not a header that can carry a credential"))?;
            let value = known.header(variable, prefix, needed_for).map_err(|it| it.to_string())?;
            if headers.insert(header, value).is_some() {
                return Err(format!("the header `{name}` is set twice. Keep one"));
            }
        }
        let ways = [
            headers.contains_key(AUTHORIZATION),
            basic.is_some(),
            oauth.is_some(),
            bearer_run.is_some(),
        ];
        if ways.into_iter().filter(|it| *it).count() > 1 {
            return Err("the header `authorization` is set twice. Keep one of `bearer_env`, `bearer_run`, `basic` and `oauth`".to_owned());
        }
        bearer_run.iter().try_for_each(|name| names::check_plain("a credential", name))?;
        if let Some(basic) = basic {
            headers.insert(AUTHORIZATION, basic_of(basic, known, needed_for)?);
        }
        let secret =
            |variable| known.for_request(variable, needed_for).map_err(|it| it.to_string());
        let query = query_env.iter().map(|(name, variable)| Ok((name.clone(), secret(variable)?)));
        let oauth = oauth.as_ref().map(|oauth| {
            keys.sources.get(oauth, &secret(&oauth.client_secret_env)?, &keys.scrubber.learned)
        });
        Ok(Self {
            query: query.collect::<Result<_, String>>()?,
            oauth: oauth.transpose()?,
            network: keys.network.clone(),
            of_run: bearer_run.clone(),
            headers,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.headers.is_empty() && self.query.is_empty() && !self.sets_header("authorization")
    }

    pub fn sets_header(&self, name: &str) -> bool {
        let has_a_token = self.oauth.is_some() || self.of_run.is_some();
        self.headers.contains_key(name) || (has_a_token && AUTHORIZATION == name)
    }

    fn sets_parameter(&self, name: &str) -> bool {
        self.query.iter().any(|(own, _)| names::are_alike(own, name))
    }

    /// After an error, nothing has gone to the request's own origin.
    pub async fn sign(
        &self,
        mut request: Request,
        run: &RunCredentials,
    ) -> Result<Signed<'_>, String> {
        // A server that insists on a key sends its dummy.
        let is_own = |pair: &&str| {
            url::form_urlencoded::parse(pair.as_bytes()).any(|it| self.sets_parameter(&it.0))
        };
        if let Some(query) =
            request.url.query().filter(|it| it.split('&').any(|pair| is_own(&pair)))
        {
            let rest = query.split('&').filter(|it| !is_own(it)).collect::<Vec<_>>().join("&");
            request.url.set_query(Some(&rest));
        }
        for (name, value) in &self.query {
            request.url.query_pairs_mut().append_pair(name, value.expose_secret());
        }
        request.headers.extend(self.headers.clone());
        if let Some(name) = &self.of_run {
            let lacks = || format!("the run does not have the user's credential `{name}`");
            request.headers.insert(AUTHORIZATION, run.bearer(name).ok_or_else(lacks)?);
        }
        let mut renewable = None;
        if let Some(source) = self.oauth.as_deref() {
            let (token, is_new) = source.token(&self.network, None).await?;
            request.headers.insert(AUTHORIZATION, token);
            renewable = (!is_new).then_some(source);
        }
        Ok(Signed { request, network: &self.network, renewable })
    }
}

fn basic_of(given: &Basic, known: &Credentials, needed_for: &str) -> Result<HeaderValue, String> {
    let secret = |variable| known.for_request(variable, needed_for).map_err(|it| it.to_string());
    let user = match (&given.user, &given.user_env, &given.password_env) {
        (Some(user), None, Some(_)) => user.as_str().into(),
        (None, Some(variable), _) => secret(variable)?,
        _ => {
            return Err(
                "`basic` takes `user` with `password_env`, or `user_env` with or without it"
                    .to_owned(),
            );
        }
    };
    if user.expose_secret().contains(':') {
        return Err(
            "the user of `basic` can't have a `:`. Give the password in `password_env`".to_owned()
        );
    }
    let password = given.password_env.as_ref().map(secret).transpose()?.unwrap_or_default();
    Ok(basic(user.expose_secret(), password.expose_secret()))
}

impl Signed<'_> {
    /// A 401 says that nothing was done, so the request may go again with a new token.
    pub async fn open(self) -> Result<Arriving, NetError> {
        let Self { mut request, network, renewable } = self;
        let Some(source) = renewable else { return network.open(request).await };
        let first = network.open(request.clone()).await?;
        if first.status() != StatusCode::UNAUTHORIZED || !source.renewing_may_help() {
            return Ok(first);
        }
        let refused = request.headers.get(AUTHORIZATION);
        let Ok((token, _)) = source.token(network, refused).await else { return Ok(first) };
        request.headers.insert(AUTHORIZATION, token);
        let second = network.open(request).await?;
        if second.status() == StatusCode::UNAUTHORIZED {
            source.note_a_vain_renewal();
        }
        Ok(second)
    }
}
