//! `model`.

use serde_json::json;

use super::bindings::imports::{model as wit, types};
use super::{Caller, GuestState};
use crate::error::Error;
use crate::json;
use crate::manifest::Limit;
use crate::model::{Assistant, Call, Chat, Completion, Message, ModelError, OfferedTool, Outcome};
use crate::trace::{Effects, Halt};
use crate::vocabulary::EventType;

async fn complete(Caller { run, call, .. }: Caller, chat: Chat) -> Result<Completion, Halt> {
    let journal = &run.journal;
    journal.limits.check(Limit::ModelCalls, journal.tally().model_calls + 1)?;
    // A chat grows with each step, and its parts are in the journal already.
    let bytes = json::to_bytes(&chat);
    let request = json!({ "request": json::digest(&bytes), "messages": chat.messages.len() });
    let (mut waited, mut outlasts_the_run) = (false, false);
    let live = async {
        let model = run
            .outside()?
            .model
            .as_ref()
            .ok_or_else(|| Error::Host("this run has no model".to_owned()))?;
        waited = model.is_remote();
        if waited {
            journal.commit().await?;
        }
        let prepared = run.conversation().prepare(&chat, model.name());
        let completion = model.complete(&prepared, bytes.len(), journal, call).await?;
        outlasts_the_run = completion.outlasts_the_run;
        Ok((completion, Effects::default()))
    };
    let completion = journal.exchange(call, EventType::ModelCall, request, live).await?;
    if waited {
        journal.commit().await?;
    }
    if outlasts_the_run && call == 0 {
        return Err(journal.limits.breach(Limit::Timeout).into());
    }
    if let Outcome::Reply(reply) = &completion.outcome {
        run.conversation().note(&chat, &reply.message);
    }
    // A script costs nothing.
    if completion.attempts > 0 {
        journal.limits.check(Limit::Tokens, journal.tally().usage.total())?;
    }
    Ok(completion)
}

impl wit::Host for GuestState {
    async fn complete(
        &mut self,
        messages: Vec<wit::Message>,
        tools: Vec<types::ToolSpec>,
    ) -> wasmtime::Result<Result<wit::Reply, wit::ModelError>> {
        let offer = |types::ToolSpec { name, description, parameters, .. }| OfferedTool {
            name,
            description,
            parameters,
        };
        let chat = Chat {
            messages: messages.into_iter().map(Into::into).collect(),
            tools: tools.into_iter().map(offer).collect(),
        };
        Ok(match complete(self.admit()?, chat).await?.outcome {
            Outcome::Reply(reply) => {
                Ok(wit::Reply { message: reply.message.into(), finish: reply.finish.into() })
            }
            Outcome::Error(ModelError::Unavailable(why)) => Err(wit::ModelError::Unavailable(why)),
            Outcome::Error(ModelError::Rejected(why)) => Err(wit::ModelError::Rejected(why)),
            Outcome::Error(ModelError::Malformed(why)) => Err(wit::ModelError::Malformed(why)),
        })
    }
}

impl From<wit::Message> for Message {
    fn from(message: wit::Message) -> Self {
        match message {
            wit::Message::System(content) => Self::System(content),
            wit::Message::User(content) => Self::User(content),
            wit::Message::Tool(wit::ToolMessage { call_id, content }) => {
                Self::Tool { id: call_id, content }
            }
            wit::Message::Assistant(wit::AssistantMessage { content, calls, extra }) => {
                let call = |wit::ModelCall { id, name, arguments, extra }| Call {
                    id,
                    name,
                    arguments,
                    extra,
                };
                Self::Assistant(Assistant {
                    content,
                    calls: calls.into_iter().map(call).collect(),
                    extra,
                })
            }
        }
    }
}

impl From<Assistant> for wit::AssistantMessage {
    fn from(Assistant { content, calls, extra }: Assistant) -> Self {
        let call =
            |Call { id, name, arguments, extra }| wit::ModelCall { id, name, arguments, extra };
        Self { content, calls: calls.into_iter().map(call).collect(), extra }
    }
}
