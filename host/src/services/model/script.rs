//! A model that needs no server: a list of assistant messages, given out in order.

use crate::base::manifest::ModelApi;
use std::path::Path;

use serde_json::{Map, Value};

use super::Chat;
use super::chat::assistant;
use crate::base::error::{Result, bad_input};
use crate::base::{files, json};
use crate::storage::record::{Completion, Finish, ModelError, ModelOutcome, Reply, Usage};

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
            check(reply).map_err(|cause| format!("message {number}: {cause}"))?;
        }
        Ok(Self { digest: json::digest_of(&replies), replies })
    }

    /// `earlier` counts the run's model calls so far, so a script starts afresh for each run.
    pub fn complete(&self, chat: &Chat, chat_bytes: usize, earlier: usize) -> Completion {
        let finish = Finish::Complete;
        let outcome = match self
            .replies
            .get(earlier)
            .map(|reply| assistant(reply.clone(), finish, &chat.messages))
        {
            Some(Ok(message)) => ModelOutcome::Reply(Reply { message, finish, blocks: None }),
            Some(Err(cause)) => ModelOutcome::Error(ModelError::Malformed(cause)),
            None => ModelOutcome::Error(ModelError::Unavailable(format!(
                "the model's script has run out: reply {} was asked for, and it has {}",
                earlier + 1,
                self.replies.len()
            ))),
        };
        let reply_bytes = self.replies.get(earlier).map_or(0, |reply| json::to_bytes(reply).len());
        let usage = Usage::estimate(chat_bytes, reply_bytes);
        Completion {
            model: NAME.to_owned(),
            server: None,
            account: None,
            api: ModelApi::Chat,
            passed_over: Vec::new(),
            outcome,
            usage,
            attempts: 0,
            outlasts_the_run: false,
        }
    }
}

fn check(reply: &Map<String, Value>) -> Result<(), String> {
    let is_assistant =
        |role: &&Value| role.as_str().is_some_and(|it| it.trim().eq_ignore_ascii_case("assistant"));
    if let Some(role) = reply.get("role").filter(|role| !is_assistant(role)) {
        return Err(format!(r#"its role is {role}, and must be "assistant""#));
    }
    // Other keys are a provider's own, and are kept.
    for (key, meant) in
        reply.keys().flat_map(|key| ["content", "tool_calls"].map(|meant| (key, meant)))
    {
        if key != meant && strsim::damerau_levenshtein(&key.to_lowercase(), meant) <= 1 {
            return Err(format!("unknown key `{key}`. Did you mean `{meant}`?"));
        }
    }
    if !reply.contains_key("content") && !reply.contains_key("tool_calls") {
        return Err("it has neither `content` nor `tool_calls`".to_owned());
    }
    assistant(reply.clone(), Finish::Complete, &[]).map(drop)
}
