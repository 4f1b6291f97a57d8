//! A `[[webhooks]]` table: who is told when a run stops.

use serde::Deserialize;
use url::Url;

use super::EnvName;
use crate::base::json;
use crate::base::names::named_enum;

#[derive(Debug, Clone, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    pub url: ReceiverUrl,
    pub secret_env: EnvName,
    #[serde(default = "every_topic")]
    pub on: Vec<Topic>,
}

impl Webhook {
    /// What a stored notice knows its receiver by. The URL itself may hold a token.
    pub fn digest(&self) -> String {
        json::digest_of(&self.url.0)
    }
}

named_enum! {
    /// What a notice is about.
    pub enum Topic as "kind of notice" {
        Waiting = "waiting",
        Finished = "finished",
    }
}

fn every_topic() -> Vec<Topic> {
    Topic::ALL.to_vec()
}

#[derive(Debug, Clone, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(try_from = "String")]
pub struct ReceiverUrl(#[cfg_attr(test, schemars(with = "String"))] pub Url);

impl TryFrom<String> for ReceiverUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let url = Url::parse(&text).ok().filter(|it| matches!(it.scheme(), "http" | "https"));
        match url.ok_or("a webhook's `url` must look like https://backend.example.com/hooks")? {
            url if url.username().is_empty() && url.password().is_none() => Ok(Self(url)),
            _ => {
                Err("a webhook's `url` must not hold a credential. Its signature says who sent it")
            }
        }
    }
}
