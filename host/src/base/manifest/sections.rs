//! The tables of a manifest, as written. The module that uses each one checks its meaning.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use toml::Spanned;

use crate::base::time::Age;

#[derive(Debug, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct AgentSection {
    pub component: Option<PathBuf>,
    pub instructions: String,
    #[cfg_attr(test, schemars(with = "Option<Vec<String>>"))]
    pub grants: Option<Vec<Spanned<String>>>,
    pub context_tokens: u32,
    pub output_schema: Option<PathBuf>,
    /// Whether it gets a tool with which to ask a person.
    pub ask: bool,
}

impl Default for AgentSection {
    fn default() -> Self {
        Self {
            component: None,
            instructions: String::new(),
            grants: None,
            context_tokens: 32_000,
            output_schema: None,
            ask: false,
        }
    }
}

/// A sum of money.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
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

/// How long each kind of thing is kept. Absent: for ever.
#[derive(Debug, Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct RetentionSection {
    pub traces: Option<Age>,
    pub working: Option<Age>,
    pub episodic: Option<Age>,
    pub semantic: Option<Age>,
}

#[derive(Debug, Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct RedactionSection {
    /// Regular expressions, by the name that their masks carry.
    #[cfg_attr(test, schemars(with = "BTreeMap<String, String>"))]
    pub patterns: BTreeMap<String, Spanned<String>>,
    /// More variables whose values are to be scrubbed.
    pub secret_env: Vec<EnvName>,
}

/// The name of an environment variable.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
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
