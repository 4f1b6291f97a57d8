//! Access tokens by OAuth 2's client credentials (RFC 6749, section 4.4). They are kept only in memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use url::{Url, form_urlencoded};

use super::{FORM, Network, Origin, Request, up_to};
use crate::base::json;
use crate::base::manifest::{OAuth, SecretIn};
use crate::base::secret::{Learned, Scrubber};

const PATIENCE: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 32 << 10;
/// A token is replaced this long before it expires, or a tenth of its life if that is less.
const MARGIN: Duration = Duration::from_mins(1);
/// So that few tokens are good at once, and all of those are scrubbed.
const PAUSE_AFTER_A_VAIN_RENEWAL: Duration = Duration::from_mins(5);

#[derive(Default)]
pub struct TokenSources(parking_lot::Mutex<HashMap<String, Arc<TokenSource>>>);

pub struct TokenSource {
    name: String,
    origin: Origin,
    request: Request,
    learned: Learned,
    /// Locked while a new one is fetched, so that many calls make one request.
    kept: tokio::sync::Mutex<Option<Kept>>,
    /// When an API last refused a new token as well. That 401 was not about the token.
    renewed_in_vain: parking_lot::Mutex<Option<Instant>>,
}

struct Kept {
    header: HeaderValue,
    /// Absent: until an API refuses it.
    until: Option<Instant>,
}

pub fn basic(user: &str, password: &str) -> HeaderValue {
    let value = format!("Basic {}", STANDARD.encode(format!("{user}:{password}")));
    let mut header = HeaderValue::try_from(value).expect("base64 fits in a header");
    header.set_sensitive(true);
    header
}

impl TokenSources {
    pub fn get(
        &self,
        oauth: &OAuth,
        secret: &SecretString,
        learned: &Learned,
    ) -> Result<Arc<TokenSource>, String> {
        let url = Url::parse(&oauth.token_url)
            .ok()
            .filter(|url| url.username().is_empty() && url.password().is_none());
        let (Some(origin), Some(url)) = (url.as_ref().and_then(Origin::of), url) else {
            return Err("`token_url` must look like https://login.example.com/token, with no credential in it".to_owned());
        };
        let (name, request) = (json::digest_of(oauth), request(oauth, url, secret.expose_secret()));
        let source = TokenSource {
            name: name.clone(),
            origin,
            request,
            learned: learned.clone(),
            kept: None.into(),
            renewed_in_vain: None.into(),
        };
        Ok(self.0.lock().entry(name).or_insert(Arc::new(source)).clone())
    }
}

fn request(oauth: &OAuth, url: Url, secret: &str) -> Request {
    let mut headers = HeaderMap::from_iter([
        (CONTENT_TYPE, HeaderValue::from_static(FORM)),
        (ACCEPT, HeaderValue::from_static("application/json")),
    ]);
    let mut form = form_urlencoded::Serializer::new(String::new());
    form.append_pair("grant_type", "client_credentials").extend_pairs(&oauth.params);
    if !oauth.scopes.is_empty() {
        form.append_pair("scope", &oauth.scopes.join(" "));
    }
    if oauth.secret_in == Some(SecretIn::Body) {
        form.append_pair("client_id", &oauth.client_id).append_pair("client_secret", secret);
    } else {
        // Section 2.3.1 has both encoded as in a form first.
        let encoded = |it: &str| form_urlencoded::byte_serialize(it.as_bytes()).collect::<String>();
        headers.insert(AUTHORIZATION, basic(&encoded(&oauth.client_id), &encoded(secret)));
    }
    Request { method: Method::POST, url, headers, body: form.finish().into_bytes() }
}

impl TokenSource {
    pub fn renewing_may_help(&self) -> bool {
        self.renewed_in_vain.lock().is_none_or(|at| at.elapsed() > PAUSE_AFTER_A_VAIN_RENEWAL)
    }

    pub fn note_a_vain_renewal(&self) {
        *self.renewed_in_vain.lock() = Some(Instant::now());
    }

    /// A bearer token other than the one that was `refused`, and whether it was fetched just now.
    pub async fn token(
        &self,
        network: &Network,
        refused: Option<&HeaderValue>,
    ) -> Result<(HeaderValue, bool), String> {
        let getting = async {
            let mut kept = self.kept.lock().await;
            kept.take_if(|it| {
                Some(&it.header) == refused || it.until.is_some_and(|until| until <= Instant::now())
            });
            Ok(match &*kept {
                Some(token) => (token.header.clone(), false),
                None => (kept.insert(self.fetch(network).await?).header.clone(), true),
            })
        };
        let too_slow = |_| Err(format!("it did not answer within {} s", PATIENCE.as_secs()));
        let got = tokio::time::timeout(PATIENCE, getting).await.unwrap_or_else(too_slow);
        got.map_err(|cause: String| format!("no OAuth token came from {}: {cause}", self.origin))
    }

    async fn fetch(&self, network: &Network) -> Result<Kept, String> {
        // An issuer may give the same token again, which a scrubber would take out.
        let (asked_at, unscrubbed) = (Instant::now(), Scrubber::default());
        let sending = network.send(self.request.clone(), &unscrubbed, up_to(MAX_REPLY_BYTES));
        let response = sending.await.map_err(|cause| cause.to_string())?;
        let reply: Value = serde_json::from_slice(&response.body).unwrap_or_default();
        if !response.status.is_success() {
            let code = reply["error"].as_str().map(|it| format!(", with `{it}`"));
            return Err(format!("it answered {}{}", response.status, code.unwrap_or_default()));
        }
        let token = reply["access_token"].as_str().filter(|it| !it.is_empty());
        let header = token.and_then(|it| HeaderValue::try_from(format!("Bearer {it}")).ok());
        let (Some(token), Some(mut header)) = (token, header) else {
            return Err("its reply has no `access_token`".to_owned());
        };
        header.set_sensitive(true);
        self.learned.add(&self.name, token);
        // Some issuers give the number as a text.
        let life = &reply["expires_in"];
        let life = life.as_f64().or_else(|| life.as_str()?.parse().ok());
        let life = life.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let until =
            life.and_then(|it| asked_at.checked_add(it.saturating_sub(MARGIN.min(it / 10))));
        Ok(Kept { header, until })
    }
}
