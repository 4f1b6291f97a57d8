//! `model`.

use super::bindings::imports::{model as wit, types};
use super::{Caller, GuestState};
use crate::base::error::Error;
use crate::base::manifest::Limit;
use crate::services::model::{Chat, Message, OfferedTool};
use crate::storage::journal::{Effects, Halt};
use crate::storage::record::{
    Assistant, Completion, Facts, ModelCall, ModelError, ModelOutcome, RequestedCall,
};

async fn complete(Caller { run, call, .. }: Caller, mut chat: Chat) -> Result<Completion, Halt> {
    let journal = &run.journal;
    journal.budget.check(Limit::ModelCalls, journal.budget.used().model_calls + 1)?;
    let ((request, bytes), messages) = (chat.digest(), chat.messages.len());
    // On each pass alike, since a signature holds only for the files that were sent.
    run.attachments.lock().choose(&mut chat);
    let (mut waited, mut outlasts_the_run) = (false, false);
    let live = async {
        let model = &run.outside()?.model;
        let model =
            model.as_ref().ok_or_else(|| Error::Host("this run has no model".to_owned()))?;
        waited = model.is_remote();
        if waited {
            journal.commit().await?;
        }
        run.check_budgets().await?;
        // Only the agent is given attachments.
        if waited && call == 0 {
            Box::pin(run.open_attachments(&mut chat)).await?;
        }
        let completion = model.complete(&chat, bytes, &run.conversation, journal, call).await?;
        outlasts_the_run = completion.outlasts_the_run;
        Ok((
            ModelCall { request: request.clone(), messages, for_plan: false, completion },
            Effects::default(),
        ))
    };
    let asked = Facts::Model { request: &request, messages };
    let completion = journal.exchange(call, asked, live).await?.completion;
    if waited {
        journal.commit().await?;
    }
    if outlasts_the_run && call == 0 {
        return Err(journal.budget.limits.breach(Limit::Timeout).into());
    }
    run.conversation.lock().note(&chat, &completion);
    // A script costs nothing.
    if completion.attempts > 0 {
        journal.budget.check(Limit::Tokens, journal.budget.used().tokens.total())?;
    }
    Ok(completion)
}

type Replied = wasmtime::Result<Result<wit::Reply, wit::ModelError>>;

impl wit::Host for GuestState {
    async fn complete(
        &mut self,
        messages: Vec<wit::Message>,
        tools: Vec<types::ToolSpec>,
    ) -> Replied {
        self.ask(messages, tools, None).await
    }

    async fn complete_typed(
        &mut self,
        messages: Vec<wit::Message>,
        tools: Vec<types::ToolSpec>,
        schema: String,
    ) -> Replied {
        self.ask(messages, tools, Some(schema)).await
    }
}

impl GuestState {
    async fn ask(
        &mut self,
        messages: Vec<wit::Message>,
        tools: Vec<types::ToolSpec>,
        output: Option<String>,
    ) -> Replied {
        let offer = |types::ToolSpec { name, description, parameters, .. }| OfferedTool {
            name,
            description,
            parameters,
        };
        let chat = Chat {
            messages: messages.into_iter().map(Into::into).collect(),
            tools: tools.into_iter().map(offer).collect(),
            output,
            ..Chat::default()
        };
        Ok(match complete(self.admit()?, chat).await?.outcome {
            ModelOutcome::Reply(reply) => {
                Ok(wit::Reply { message: reply.message.into(), finish: reply.finish.into() })
            }
            ModelOutcome::Error(ModelError::Unavailable(why)) => {
                Err(wit::ModelError::Unavailable(why))
            }
            ModelOutcome::Error(ModelError::Rejected(why)) => Err(wit::ModelError::Rejected(why)),
            ModelOutcome::Error(ModelError::Malformed(why)) => Err(wit::ModelError::Malformed(why)),
        })
    }
}

impl From<wit::Message> for Message {
    fn from(message: wit::Message) -> Self {
        match message {
            wit::Message::System(content) => Self::System(content),
            wit::Message::User(content) => Self::User(content),
            wit::Message::Attachment(id) => Self::Attachment(id),
            wit::Message::Tool(wit::ToolMessage { call_id, content }) => {
                Self::Tool { id: call_id, content }
            }
            wit::Message::Assistant(wit::AssistantMessage { content, calls, extra }) => {
                let call = |wit::ModelCall { id, name, arguments, extra }| RequestedCall {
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
        let call = |RequestedCall { id, name, arguments, extra }| wit::ModelCall {
            id,
            name,
            arguments,
            extra,
        };
        Self { content, calls: calls.into_iter().map(call).collect(), extra }
    }
}
