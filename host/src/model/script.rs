//! A model that needs no server: a list of assistant messages, given out in order.

use std::path::Path;

use serde_json::{Map, Value};

use super::{Chat, Completion, Finish, ModelError, Outcome, Reply, wire};
use crate::error::{Result, bad_input};
use crate::trace::Usage;
use crate::{files, json};

pub const NAME: &str = "script";
const MAX_MIB: usize = 16;

pub struct Script {
    replies: Vec<Map<String, Value>>,
    pub digest: String,
}

impl Script {
    pub fn load(path: &Path) -> Result<Self> {
        let name = path.display();
        let replies = serde_json::from_str(&files::read_text(path, MAX_MIB)?).map_err(|cause| {
            let example = r#"[{"content": "Hello"}]"#;
            bad_input!(
                "{name}: {cause}. A script is a JSON list of assistant messages, such as {example}"
            )
        })?;
        Self::new(replies).map_err(|cause| bad_input!("{name}, {cause}"))
    }

    pub fn new(replies: Vec<Map<String, Value>>) -> Result<Self, String> {
        for (number, reply) in (1..).zip(&replies) {
            let is_assistant = reply.get("role").is_none_or(|role| {
                role.as_str().is_some_and(|role| role.eq_ignore_ascii_case("assistant"))
            });
            if !is_assistant || !(reply.contains_key("content") || reply.contains_key("tool_calls"))
            {
                return Err(format!(
                    "message {number}: it must be an assistant's, with `content` or `tool_calls`"
                ));
            }
            wire::assistant(reply.clone(), Finish::Complete, &[])
                .map_err(|cause| format!("message {number}: {cause}"))?;
        }
        Ok(Self { digest: json::digest_of(&replies), replies })
    }

    /// `earlier` counts the run's model calls so far, so a script starts afresh for each run.
    pub fn complete(&self, chat: &Chat, chat_bytes: usize, earlier: usize) -> Completion {
        let finish = Finish::Complete;
        let outcome = match self
            .replies
            .get(earlier)
            .map(|reply| wire::assistant(reply.clone(), finish, &chat.messages))
        {
            Some(Ok(message)) => Outcome::Reply(Reply { message, finish }),
            Some(Err(cause)) => Outcome::Error(ModelError::Malformed(cause)),
            None => Outcome::Error(ModelError::Unavailable(format!(
                "the model's script has run out: reply {} was asked for, and it has {}",
                earlier + 1,
                self.replies.len()
            ))),
        };
        let reply_bytes = self.replies.get(earlier).map_or(0, |reply| json::to_bytes(reply).len());
        let usage = Usage::estimate(chat_bytes, reply_bytes);
        Completion { model: NAME.to_owned(), outcome, usage, attempts: 0 }
    }
}
