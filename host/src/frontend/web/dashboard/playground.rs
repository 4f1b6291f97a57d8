//! Chatting with the agent as a chosen user. Its runs are real ones, in threads of their own.

use std::collections::BTreeSet;
use std::sync::Arc;

use askama::Template;
use axum::extract::{Query, State};
use axum::response::Redirect;
use axum::{Extension, Form};
use serde::Deserialize;

use super::Dashboard;
use super::guard::Person;
use super::page::{Page, Shown, filled, name, number, state};
use super::run::Followed;
use super::thread::{TURNS, Transcript};
use super::timeline::Timeline;
use crate::frontend::bad_input;
use crate::frontend::present::text;
use crate::frontend::web::whole_run_id;
use crate::{
    AgentOptions, CaseResult, Conversation, Host, Incident, Result, RunOptions, Said, ToolStatus,
};

/// It names the person who played the user.
const LABEL: &str = "playground";
const THREAD_PREFIX: &str = "playground-";

#[derive(Deserialize)]
pub struct View {
    run: Option<String>,
}

#[derive(Template)]
#[template(path = "playground.html")]
struct Playground {
    chat: Option<Chat>,
}

/// A thread, with the turn whose trace is beside it.
struct Chat {
    conversation: Conversation,
    it: Followed,
    timeline: Timeline,
}

impl Chat {
    fn transcript(&self) -> Transcript<'_> {
        Transcript { conversation: &self.conversation, run_id: &self.it.run.run_id }
    }
}

/// Nobody may speak for a user in a thread of that user's own.
async fn own_conversation(host: &Host, run: &str) -> Result<Conversation> {
    let conversation = host.conversation(whole_run_id(run)?, None, TURNS).await?;
    let is_own = conversation.thread.as_ref().is_some_and(|it| it.starts_with(THREAD_PREFIX))
        && host.summary(run).await?.labels.contains_key(LABEL);
    is_own
        .then_some(conversation)
        .ok_or_else(|| bad_input!("run {run} was not begun in the playground"))
}

pub async fn page(
    State(dashboard): State<Arc<Dashboard>>,
    Extension(reader): Extension<Person>,
    Query(View { run }): Query<View>,
) -> Shown {
    let Some(run) = run else { return Page::new("Playground", &Playground { chat: None }) };
    let it = Followed::new(&dashboard, whole_run_id(&run)?, &reader).await?;
    let conversation = own_conversation(&dashboard.host, &run).await?;
    let timeline = Timeline::new(&it.run, None);
    Page::new("Playground", &Playground { chat: Some(Chat { conversation, it, timeline }) })
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Message {
    text: String,
    /// A run of the thread to go on with. With none, the other fields say whose the new thread is.
    run: Option<String>,
    user: String,
    tenant: String,
    context: String,
}

impl Message {
    fn in_a_new_thread(&self) -> Result<RunOptions> {
        let mut options =
            RunOptions::default().thread(format!("{THREAD_PREFIX}{:016x}", rand::random::<u64>()));
        options = filled(&self.user).into_iter().fold(options, RunOptions::user);
        options = filled(&self.tenant).into_iter().fold(options, RunOptions::tenant);
        self.context.lines().filter_map(filled).try_fold(options, |options, line| {
            let (name, value) = line
                .split_once('=')
                .ok_or_else(|| bad_input!("each line of the context must be NAME=VALUE"))?;
            Ok(options.context(name.trim(), value.trim()))
        })
    }
}

pub async fn send(
    State(dashboard): State<Arc<Dashboard>>,
    Extension(person): Extension<Person>,
    Form(message): Form<Message>,
) -> Shown<Redirect> {
    let host = dashboard.host.as_edited()?;
    let options = match &message.run {
        Some(run) => own_conversation(&host, run).await?.options(),
        None => message.in_a_new_thread()?,
    };
    let options = options.goal(message.text.replace("\r\n", "\n")).label(LABEL, person.0);
    let chatting = |follower| async move {
        let agent = host.try_agent(AgentOptions::default()).await?;
        host.converse(&agent, options.followed_by(follower)).await
    };
    let run = dashboard.drive(chatting).await?;
    Ok(dashboard.redirect(&format!("playground?run={run}")))
}

#[derive(Deserialize)]
pub struct Case {
    run: String,
    #[serde(default)]
    id: String,
    #[serde(default)]
    contains: String,
}

#[derive(Template)]
#[template(path = "saved.html")]
struct Saved {
    run: String,
    file: String,
    result: CaseResult,
}

/// The case expects the turn to stop as it did, and to call the tools that it called.
pub async fn save_case(
    State(dashboard): State<Arc<Dashboard>>,
    Form(Case { run, id, contains }): Form<Case>,
) -> Shown {
    let host = dashboard.host.as_edited()?;
    own_conversation(&host, &run).await?;
    let turn = host.turn(&run, None).await?;
    let said = || turn.said.iter().map(|it| &it.1);
    let has_run = |id: &String| {
        said().any(|it| matches!(it, Said::Result { call_id, status: ToolStatus::Ok, .. } if call_id == id))
    };
    let called = said().filter_map(|it| match it {
        Said::Call { call_id, tool, .. } if has_run(call_id) => Some(tool.clone()),
        _ => None,
    });
    let mut incident = Incident::default();
    let id = filled(&id).map_or_else(|| format!("playground-{}", &run[..8]), str::to_owned);
    (incident.case_id, incident.stop_reason) = (Some(id), turn.stop_reason.into_iter().collect());
    incident.tools_called.extend(called.collect::<BTreeSet<_>>());
    incident.answer_contains.extend(filled(&contains).map(str::to_owned));
    let (file, result) = Box::pin(host.add_case(&run, incident)).await?;
    Page::new("A new case", &Saved { run, file: file.display().to_string(), result })
}
