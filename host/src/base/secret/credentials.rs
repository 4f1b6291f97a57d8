use std::collections::BTreeMap;

use http::HeaderValue;
use secrecy::{ExposeSecret, SecretString};

use super::{Scrubber, SealingKey, SigningKey};
use crate::base::error::{Result, bad_input};
use crate::base::manifest::{EnvName, Manifest};

/// The values of the variables that a manifest names. One leaves here only for a request, as a signature, or in the
/// environment of an MCP server that the manifest gives it to.
pub struct Credentials {
    values: BTreeMap<String, SecretString>,
}

/// A credential on its way to a child process.
pub struct Exposed(String, SecretString);

impl Exposed {
    pub fn give_to(&self, command: &mut std::process::Command) {
        command.env(&self.0, self.1.expose_secret());
    }
}

impl Credentials {
    /// Takes each value from `given`, or else from the environment. A blank one counts as unset.
    pub fn gather(manifest: &Manifest, mut given: BTreeMap<String, SecretString>) -> Self {
        for name in manifest.secret_variables().map(EnvName::as_str).chain([SealingKey::VARIABLE]) {
            if let Ok(value) = std::env::var(name) {
                given.entry(name.to_owned()).or_insert_with(|| value.into());
            }
        }
        // `KEY=$(cat file)` and `.env` files leave line ends behind.
        let trimmed =
            given.into_iter().map(|(name, value)| (name, value.expose_secret().trim().into()));
        Self {
            values: trimmed
                .filter(|(_, value): &(_, SecretString)| !value.expose_secret().is_empty())
                .collect(),
        }
    }

    /// For looking at tools that will not be called.
    pub fn placeholders(manifest: &Manifest) -> Self {
        Self {
            values: manifest
                .secret_variables()
                .map(|name| (name.as_str().to_owned(), "none".into()))
                .collect(),
        }
    }

    pub fn scrubber(&self) -> Result<Scrubber> {
        Scrubber::new(self.values.values().map(ExposeSecret::expose_secret))
    }

    /// The variables whose values are too short to tell from ordinary text.
    pub fn too_short_to_scrub(&self) -> impl Iterator<Item = &str> {
        let short =
            self.values.iter().filter(|(_, value)| !Scrubber::covers(value.expose_secret()));
        short.map(|(name, _)| name.as_str())
    }

    pub fn sealing_key(&self) -> Option<Result<SealingKey>> {
        let value = self.values.get(SealingKey::VARIABLE)?;
        Some(SealingKey::parse(value.expose_secret(), SealingKey::VARIABLE))
    }

    pub fn signing_key(&self, variable: &EnvName) -> Result<SigningKey> {
        let name = variable.as_str();
        SigningKey::parse(self.get(name, "signing webhooks")?.expose_secret()).ok_or_else(|| {
            bad_input!("the variable {name} is not base64, with or without `whsec_` before it. Make a secret with `echo whsec_$(openssl rand -base64 32)`")
        })
    }

    pub fn for_process(&self, variable: &EnvName, program: &str) -> Result<Exposed> {
        Ok(Exposed(variable.as_str().to_owned(), self.get(variable.as_str(), program)?.clone()))
    }

    pub fn for_request(&self, variable: &EnvName, needed_for: &str) -> Result<SecretString> {
        self.get(variable.as_str(), needed_for).cloned()
    }

    fn get(&self, name: &str, needed_for: &str) -> Result<&SecretString> {
        self.values.get(name).ok_or_else(|| {
            bad_input!("the variable {name} is not set. Set it to the credential for {needed_for}")
        })
    }

    /// The variable's value after `prefix`, as a header that no `Debug` output shows.
    pub fn header(
        &self,
        variable: &EnvName,
        prefix: &str,
        needed_for: &str,
    ) -> Result<HeaderValue> {
        let name = variable.as_str();
        let value = self.get(name, needed_for)?;
        let mut header = HeaderValue::from_str(&format!("{prefix}{}", value.expose_secret())).map_err(|_| {
            bad_input!("the variable {name} holds a line break or a control character, which a header can't carry")
        })?;
        header.set_sensitive(true);
        Ok(header)
    }
}
