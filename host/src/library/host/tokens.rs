//! Tokens that act as one user, so that the process which holds one has nothing else worth stealing.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::{Host, RunOptions};
use crate::base::error::{Error, Result, bad_input};
use crate::base::run_error::RunError;
use crate::base::secret::RunCredentials;
use crate::base::time;
use crate::run::TokenScope;
use crate::storage::store::{Owner, Sealed};

const PREFIX: &str = "bulkhead_user_";
const LONGEST_LIFE: Duration = Duration::from_hours(365 * 24);

/// A token that has just been made. It can't be shown again.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NewToken {
    pub token: String,
    pub expires_at: Timestamp,
}

impl fmt::Debug for NewToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NewToken").field("expires_at", &self.expires_at).finish_non_exhaustive()
    }
}

fn place(digest: &blake3::Hash) -> String {
    Sealed::Token(&digest.to_hex()).place()
}

fn place_of_credentials(digest: &blake3::Hash) -> String {
    Sealed::Credentials(&digest.to_hex()).place()
}

impl Host {
    pub(super) async fn store_token(&self, scope: &TokenScope, life: Duration) -> Result<NewToken> {
        RunOptions::default().within(scope).check()?;
        if life.is_zero() || life > LONGEST_LIFE {
            return Err(bad_input!(
                "a token lasts from 1 to {} seconds, which is a year",
                LONGEST_LIFE.as_secs()
            ));
        }
        let token =
            format!("{PREFIX}{:032x}{:032x}", rand::random::<u128>(), rand::random::<u128>());
        let (digest, redactor, expires_at) =
            (blake3::hash(token.as_bytes()), self.redactor().await?, time::now() + life);
        let user = Owner::new(&self.scrub(&scope.tenant), Some(&self.scrub(&scope.user)), None);
        let credentials = redactor.seal(&scope.credentials, &place_of_credentials(&digest));
        let redactor = redactor.with(&scope.credentials);
        let clean = redactor.scrubber().clean(scope);
        if clean.has_changed
            && scope.credentials.are_in(&TokenScope { goal: None, ..scope.clone() })
        {
            return Err(bad_input!(
                "a credential is also in the token's names, context or plan, so it is no secret"
            ));
        }
        let scope = redactor.payload(&clean, || place(&digest));
        self.store().await?.add_token(digest.into(), user, expires_at, scope, credentials).await?;
        Ok(NewToken { token, expires_at })
    }

    /// What a token from [`Gateway::make_token`](crate::Gateway::make_token) allows. None if there is no such
    /// token, it has expired, or its user was forgotten.
    pub async fn token(&self, token: &str) -> Result<Option<TokenScope>> {
        if !token.starts_with(PREFIX) {
            return Ok(None);
        }
        let digest = blake3::hash(token.as_bytes());
        let Some((stored, sealed)) = self.store().await?.token(digest.into()).await? else {
            return Ok(None);
        };
        // One that another sealing key made is no token.
        let redactor = self.redactor().await?;
        let open = |sealed: Vec<u8>| redactor.unseal(&sealed, &place_of_credentials(&digest));
        let credentials = sealed.map_or(Some(RunCredentials::default()), open);
        let original = redactor.original(&stored, &place(&digest)).ok();
        let scope = original.and_then(|it| serde_json::from_str(it.get()).ok());
        Ok(scope.zip(credentials).map(|(scope, credentials)| TokenScope {
            credentials,
            digest: Some(digest.to_string()),
            ..scope
        }))
    }

    /// A run that the token may not see counts as not there.
    pub async fn check_within(&self, run: &str, scope: &TokenScope) -> Result<(), RunError> {
        match self.start_of(run).await {
            Ok(Some(start)) if scope.covers(&start) => Ok(()),
            Ok(_) | Err(Error::NotFound(_) | Error::Input(_)) => Err(self.no_such_run(run)),
            Err(other) => Err(other.into()),
        }
    }
}
