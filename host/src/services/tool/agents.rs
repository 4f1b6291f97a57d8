//! The tools by which an agent turns to someone else: to a delegate, to a person, or back to the agent that handed over.
//! The run's loop acts on them, so all that is here is what a model is told.

use std::sync::Arc;

use serde_json::{Value, json};

use super::source::Source;
use super::{Kind, Outcome, Runner};
use crate::base::json::digest_of;
use crate::base::manifest::ToolSection;
use crate::base::types::{SideEffect, ToolSpec};
use crate::services::capability::RunContext;
use crate::storage::journal::Halt;

pub const ASK: &str = "ask_user";
pub const HAND_BACK: &str = "hand_back";

struct Words;

fn source(
    kind: Kind,
    (name, description): (&str, &str),
    (argument, meaning): (&str, &str),
    origin: String,
) -> Source {
    let parameters = json!({
        "type": "object", "required": [argument], "additionalProperties": false,
        "properties": { argument: { "type": "string", "pattern": "\\S", "description": meaning } },
    });
    let spec = ToolSpec {
        name: name.to_owned(),
        description: description.to_owned(),
        parameters,
        side_effect: SideEffect::Read,
    };
    let version = digest_of(&(&spec, &origin)).into();
    Source {
        untrusted: false,
        reaches_outside: false,
        ..Source::new(origin, kind, vec![(spec, version)], Arc::new(Words))
    }
}

pub fn delegate(section: &ToolSection, file: &std::path::Path) -> Source {
    let named = [&section.name, &section.description].map(|it| it.as_deref().unwrap_or_default());
    let (handoff, origin) = (section.handoff == Some(true), file.display().to_string());
    let goal = if handoff {
        "What the user needs. The agent also gets the conversation"
    } else {
        "What the agent is to do, with all that it must know"
    };
    source(Kind::Agent { handoff }, named.into(), ("goal", goal), origin)
}

pub fn ask() -> Source {
    let description = "Asks the user a question, and waits for the answer. Call it alone, and only for what you can't find out.";
    source(
        Kind::Dialogue,
        (ASK, description),
        ("question", "As the user is to read it"),
        "`ask` under [agent]".to_owned(),
    )
}

pub fn hand_back() -> Source {
    let description = "Gives the conversation back to the agent that handed it to you. Call it when the user wants what is not your job.";
    source(
        Kind::Dialogue,
        (HAND_BACK, description),
        ("reason", "What the user wants now"),
        "a handoff".to_owned(),
    )
}

#[async_trait::async_trait]
impl Runner for Words {
    async fn call(
        &self,
        name: &str,
        arguments: &Value,
        _: &Arc<RunContext>,
        _: u32,
    ) -> Result<Outcome, Halt> {
        let reason = arguments["reason"].as_str().filter(|_| name == HAND_BACK).map(str::to_owned);
        Ok(reason
            .ok_or_else(|| {
                "nobody was asked. Make this call alone, with no other beside it".to_owned()
            })
            .into())
    }
}
