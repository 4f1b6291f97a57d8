//! A thread's earlier turns, as chat messages.

use bulkhead_guest::model::{AssistantMessage, Message, ModelCall, ToolMessage};
use bulkhead_guest::{Attachment, Status, Turn};

pub fn messages(turns: &[Turn]) -> Vec<Message> {
    let assistant =
        |content, calls| Message::Assistant(AssistantMessage { content, calls, extra: None });
    let mut messages = Vec::new();
    for turn in turns {
        messages.push(Message::User(turn.goal.clone()));
        messages.extend(attached(&turn.attachments));
        let is_waiting = turn.stop_reason == "blocked";
        for call in &turn.calls {
            // A question's `arguments` is its text, as JSON.
            let (name, arguments) = match &call.tool {
                Some(name) => (name.clone(), call.arguments.clone()),
                None => ("ask_user".to_owned(), format!(r#"{{"question":{}}}"#, call.arguments)),
            };
            // Nine letters and digits, the only form that Mistral's templates accept.
            let id = format!("past{:05}", messages.len());
            let content = match call.status {
                Some(status) => result_text(status, &call.content),
                None if is_waiting => "This waits for a person. Do not call it again.".to_owned(),
                None => "The turn ended before this had a result.".to_owned(),
            };
            messages.push(assistant(
                None,
                vec![ModelCall { id: id.clone(), name, arguments, extra: None }],
            ));
            messages.push(Message::Tool(ToolMessage { call_id: id, content }));
            messages.extend(attached(&call.attachments));
        }
        // Many servers refuse a user's message that follows a tool's, or another of the user's.
        let ending = || format!("(No answer: the turn stopped as {}.)", turn.stop_reason);
        messages.push(assistant(Some(turn.answer.clone().unwrap_or_else(ending)), Vec::new()));
    }
    messages
}

pub fn attached(attachments: &[Attachment]) -> impl Iterator<Item = Message> {
    attachments.iter().map(|it| Message::Attachment(it.id.clone()))
}

pub fn result_text(status: Status, content: &str) -> String {
    match status {
        Status::Ok => content.to_owned(),
        Status::Refused => format!("Refused: {content}"),
        Status::Error => format!("Error: {content}"),
    }
}
