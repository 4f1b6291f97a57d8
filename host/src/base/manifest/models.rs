//! `[model]`, its fallbacks, and `[models.NAME]`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use toml::Spanned;

use super::limits::Seconds;
use super::{Amount, EnvName, Manifest};
use crate::base::error::Result;
use crate::base::names::{self, named_enum};

named_enum! {
    /// The protocol that a model's server speaks.
    #[derive(Default)]
    #[non_exhaustive]
    pub enum ModelApi as "api" {
        #[default]
        Chat = "chat",
        Anthropic = "anthropic",
        Responses = "responses",
        Gemini = "gemini",
    }
}

#[derive(Debug, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct ModelSection {
    pub api: Option<ModelApi>,
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub base_url: Option<Spanned<String>>,
    pub name: Option<String>,
    pub api_key_env: Option<EnvName>,
    pub headers: BTreeMap<String, String>,
    pub headers_env: BTreeMap<String, EnvName>,
    pub params: serde_json::Map<String, serde_json::Value>,
    pub timeout_s: Seconds,
    /// For how long a fault that may pass is tried again.
    pub retry_s: Option<Seconds>,
    pub script: Option<PathBuf>,
    pub price: Option<Price>,
    /// Whether to ask for a stream where someone takes the text as it comes.
    pub stream: bool,
    /// Whether to ask the provider to cache the chat's start.
    pub cache: bool,
    /// Whether to give the provider an answer's schema.
    pub structured_output: bool,
    #[cfg_attr(test, schemars(with = "Vec<ModelSection>"))]
    pub fallback: Vec<Spanned<Self>>,
}

impl Default for ModelSection {
    fn default() -> Self {
        Self {
            api: None,
            base_url: None,
            name: None,
            api_key_env: None,
            headers: BTreeMap::new(),
            headers_env: BTreeMap::new(),
            params: serde_json::Map::new(),
            timeout_s: Seconds::new(120),
            retry_s: None,
            script: None,
            price: None,
            stream: true,
            cache: true,
            structured_output: true,
            fallback: Vec::new(),
        }
    }
}

/// For a million tokens, in any currency.
#[derive(Debug, Clone, Copy, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub input: Amount,
    pub output: Amount,
    /// Absent: as `input`.
    pub cached: Option<Amount>,
    /// Absent: as `input`.
    pub cache_write: Option<Amount>,
}

impl ModelSection {
    /// Only a table that names its `api` has a default, so that no chat leaves the machine for a forgotten line.
    pub fn url(&self) -> Option<&str> {
        let default = self.api.map(|api| match api {
            ModelApi::Chat | ModelApi::Responses => "https://api.openai.com/v1",
            ModelApi::Anthropic => "https://api.anthropic.com/v1",
            ModelApi::Gemini => "https://generativelanguage.googleapis.com/v1beta",
        });
        self.base_url.as_ref().map(|it| it.get_ref().as_str()).or(default)
    }

    pub fn is_remote(&self) -> bool {
        self.url().is_some()
    }

    pub fn key_variables(&self) -> impl Iterator<Item = &EnvName> {
        self.api_key_env.iter().chain(self.headers_env.values())
    }

    pub fn with_fallbacks(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.fallback.iter().map(Spanned::get_ref))
    }
}

impl Manifest {
    /// With their fallbacks.
    pub(crate) fn all_models(&self) -> impl Iterator<Item = &ModelSection> {
        self.model.iter().chain(self.models.values()).flat_map(|it| it.get_ref().with_fallbacks())
    }

    /// The one that `[policy] planner` names.
    pub(crate) fn planner(&self) -> Option<&Spanned<ModelSection>> {
        self.models.get(self.policy.planner.as_ref()?.get_ref())
    }

    pub(super) fn check_models(&self) -> Result<()> {
        for table in self.model.iter().chain(self.models.values()) {
            for fallback in &table.get_ref().fallback {
                let cause = match fallback.get_ref() {
                    it if it.script.is_some() || table.get_ref().script.is_some() => {
                        "a script is no fallback, and has none"
                    }
                    it if !it.fallback.is_empty() => {
                        "a fallback has none of its own. List them one after another"
                    }
                    _ => continue,
                };
                return Err(self.error_at(fallback.span(), cause));
            }
        }
        match (&self.policy.planner, self.planner()) {
            (Some(name), None) => {
                let fix = names::suggest(name.get_ref(), self.models.keys().map(String::as_str));
                Err(self.error_at(
                    name.span(),
                    format!("there is no [models.{}]. {fix}", name.get_ref()),
                ))
            }
            (Some(name), Some(model)) if !model.get_ref().is_remote() => {
                Err(self.error_at(name.span(), "the planner's model needs `base_url` or `api`"))
            }
            _ => Ok(()),
        }
    }
}
