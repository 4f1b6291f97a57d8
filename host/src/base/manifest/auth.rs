//! The keys that give a request its credentials. A REST tool, an MCP server's URL and a component's `http` share them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::EnvName;
use crate::base::names::named_enum;

/// Adds the keys to a table. With serde's `flatten`, a misspelt key would get no line and no hint.
///
/// A table's JSON is part of its tool's version. So a key that format 1 lacked is left out unless it is set.
macro_rules! with_credentials {
    ($(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$meta])*
        #[derive(Debug, Serialize, Deserialize)]
        #[cfg_attr(test, derive(schemars::JsonSchema))]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($fields)*
            pub bearer_env: Option<EnvName>,
            /// The variable that holds each named header's value.
            #[serde(default)]
            pub headers_env: BTreeMap<String, EnvName>,
            #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
            pub query_env: BTreeMap<String, EnvName>,
            #[serde(skip_serializing_if = "Option::is_none")]
            pub basic: Option<Basic>,
            #[serde(skip_serializing_if = "Option::is_none")]
            pub oauth: Option<OAuth>,
            /// The name of one of the run's own credentials.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub bearer_run: Option<String>,
        }

        impl $name {
            #[allow(dead_code, reason = "`Auth` has it too")]
            pub fn auth(&self) -> Auth {
                Auth {
                    bearer_env: self.bearer_env.clone(),
                    headers_env: self.headers_env.clone(),
                    query_env: self.query_env.clone(),
                    basic: self.basic.clone(),
                    oauth: self.oauth.clone(),
                    bearer_run: self.bearer_run.clone(),
                }
            }

            pub fn variables(&self) -> impl Iterator<Item = &EnvName> {
                let basic = self.basic.iter().flat_map(|it| it.user_env.iter().chain(&it.password_env));
                let named = self.headers_env.values().chain(self.query_env.values());
                self.bearer_env.iter().chain(named).chain(basic).chain(self.oauth.iter().map(|it| &it.client_secret_env))
            }
        }
    };
}
pub(super) use with_credentials;

with_credentials! {
    /// Those keys alone.
    pub struct Auth {}
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Basic {
    pub user: Option<String>,
    pub user_env: Option<EnvName>,
    pub password_env: Option<EnvName>,
}

/// OAuth 2's client credentials.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct OAuth {
    pub token_url: String,
    pub client_id: String,
    pub client_secret_env: EnvName,
    #[serde(default)]
    pub scopes: Vec<String>,
    /// More fields for the form, such as `audience`.
    #[serde(default)]
    pub params: BTreeMap<String, String>,
    pub secret_in: Option<SecretIn>,
}

named_enum! {
    pub enum SecretIn as "place for the secret" {
        Header = "header",
        Body = "body",
    }
}
