//! The tables of a manifest, as written. The module that uses each one checks its meaning.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::limits::Seconds;
use crate::vocabulary::{Scope, SideEffect, Verdict};

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AgentSection {
    pub component: Option<PathBuf>,
    pub instructions: String,
    pub grants: Option<Vec<Spanned<String>>>,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelSection {
    pub base_url: Option<Spanned<String>>,
    pub name: Option<String>,
    pub api_key_env: Option<EnvName>,
    pub params: serde_json::Map<String, serde_json::Value>,
    pub timeout_s: Seconds,
    pub script: Option<PathBuf>,
    pub price: Option<Price>,
}

/// For a million tokens, in any currency.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub input: Amount,
    pub output: Amount,
}

/// A sum of money.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct Amount(pub f64);

impl TryFrom<f64> for Amount {
    type Error = &'static str;

    fn try_from(amount: f64) -> Result<Self, Self::Error> {
        if amount.is_finite() && amount >= 0.0 {
            Ok(Self(amount))
        } else {
            Err("a price or a cost must be 0 or more")
        }
    }
}

impl Default for ModelSection {
    fn default() -> Self {
        Self {
            base_url: None,
            name: None,
            api_key_env: None,
            params: serde_json::Map::new(),
            timeout_s: Seconds::new(120),
            script: None,
            price: None,
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MemorySection {
    pub seed: Option<PathBuf>,
    pub scopes: Vec<Scope>,
    pub packet_entries: u16,
    pub packet_tokens: usize,
    pub embeddings: Option<EmbeddingsSection>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EmbeddingsSection {
    pub base_url: Spanned<String>,
    pub name: String,
    pub api_key_env: Option<EnvName>,
    pub timeout_s: Option<Seconds>,
}

/// How long each kind of thing is kept. Absent: for ever.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RetentionSection {
    pub traces: Option<Age>,
    pub working: Option<Age>,
    pub episodic: Option<Age>,
    pub semantic: Option<Age>,
}

/// Such as "30 days" or "12h".
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Age(jiff::Span);

impl Age {
    pub fn ago(self) -> jiff::Timestamp {
        let utc = jiff::tz::TimeZone::UTC;
        let then = utc.to_datetime(jiff::Timestamp::now()).checked_sub(self.0);
        then.and_then(|then| utc.to_timestamp(then)).unwrap_or(jiff::Timestamp::MIN)
    }
}

impl TryFrom<String> for Age {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let span =
            text.trim().to_lowercase().parse::<jiff::Span>().ok().filter(jiff::Span::is_positive);
        span.map(Self).ok_or_else(|| {
            format!(r#"`{text}` is not an age. Write one such as "30 days" or "12 hours""#)
        })
    }
}

impl Default for MemorySection {
    fn default() -> Self {
        Self {
            seed: None,
            scopes: vec![Scope::Project, Scope::Task],
            packet_entries: 20,
            packet_tokens: 2000,
            embeddings: None,
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ToolSection {
    pub component: Spanned<PathBuf>,
    #[serde(default)]
    pub grants: Vec<Spanned<String>>,
    #[serde(default)]
    pub dirs: Vec<Spanned<DirGrant>>,
    #[serde(default)]
    pub http: Vec<Spanned<HttpGrant>>,
    #[serde(default)]
    pub side_effect: SideEffects,
    /// Whether what it returns is trusted. Absent: unless it comes from the network.
    pub trusted: Option<bool>,
}

/// The operator's word on a component's tools: one class for all, or one for each by name.
#[derive(Debug, Default)]
pub struct SideEffects {
    pub all: Option<SideEffect>,
    pub by_tool: BTreeMap<String, SideEffect>,
}

impl<'de> Deserialize<'de> for SideEffects {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = SideEffects;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a side effect, or a table of them by tool name")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<SideEffects, E> {
                Ok(SideEffects {
                    all: Some(text.parse().map_err(E::custom)?),
                    by_tool: BTreeMap::new(),
                })
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<SideEffects, A::Error> {
                let by_tool = Deserialize::deserialize(de::value::MapAccessDeserializer::new(map))?;
                Ok(SideEffects { all: None, by_tool })
            }
        }

        deserializer.deserialize_any(Either)
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DirGrant {
    pub host: PathBuf,
    pub guest: String,
    #[serde(default)]
    pub write: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HttpGrant {
    pub origin: String,
    /// Absent: GET and HEAD.
    pub methods: Option<Vec<String>>,
    pub bearer_env: Option<EnvName>,
    /// The variable that holds each named header's value.
    #[serde(default)]
    pub headers_env: BTreeMap<String, EnvName>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PolicySection {
    pub read: Verdict,
    pub draft: Verdict,
    pub write: Verdict,
    pub tools: BTreeMap<String, Spanned<Verdict>>,
}

impl Default for PolicySection {
    fn default() -> Self {
        Self {
            read: Verdict::Allow,
            draft: Verdict::Allow,
            write: Verdict::ApprovalRequired,
            tools: BTreeMap::new(),
        }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RedactionSection {
    /// Regular expressions, by the name that their masks carry.
    pub patterns: BTreeMap<String, Spanned<String>>,
    /// More variables whose values are to be scrubbed.
    pub secret_env: Vec<EnvName>,
}

/// The name of an environment variable.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct EnvName(String);

impl EnvName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for EnvName {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        if !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        {
            Ok(Self(name))
        } else {
            // Not quoted back: it may be the key itself.
            Err(
                "this takes the name of an environment variable, such as MY_API_KEY, and not its value",
            )
        }
    }
}
