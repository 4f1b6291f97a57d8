//! A user's conversations, as a chat shows them and goes on with them.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use serde::Serialize;

use super::{Agent, DEFAULT_TENANT, Host, RunOptions};
use crate::base::attachment::{Attachment, AttachmentRef};
use crate::base::error::{Error, Result};
use crate::base::run_error::RunError;
use crate::base::secret::Payload;
use crate::base::types::{StopReason, WaitKind};
use crate::run::{Continuation, Recording, Run, TokenScope};
use crate::storage::journal::{self, Said};
use crate::storage::record::{Delegated, Heading, History, Identity, Line, Row, ShownStop, Wait};
use crate::storage::store::{Owner, RunSummary, StoredThread};

const TITLE_CHARS: usize = 100;

/// One of a user's conversations, as a list shows it. It is not masked.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ThreadSummary {
    pub id: String,
    /// The start of its first message.
    pub title: String,
    pub turns: u32,
    /// When its last turn began.
    pub updated_at: Timestamp,
    /// That turn's run. The next page is before it.
    #[serde(skip)]
    pub last_run: String,
}

/// One run, as its user sees it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Turn {
    pub run_id: String,
    /// Absent while it is going on.
    pub stop_reason: Option<StopReason>,
    pub waits_for: Option<WaitKind>,
    /// Each with the number of its record.
    pub said: Vec<(u32, Said)>,
    pub started_at: Timestamp,
    /// Whether it is a call through the gateway, whose message nobody said.
    pub is_a_call: bool,
    /// The files that came with its message.
    pub attachments: Vec<AttachmentRef>,
    /// The calls of it that went to other agents.
    pub delegated: Vec<Delegated>,
}

/// The thread that a run is part of, as an operator reads it. It is not masked.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Conversation {
    pub tenant: String,
    pub user: Option<String>,
    pub thread: Option<String>,
    pub context: BTreeMap<String, String>,
    /// Each message and answer that the run's caller gave as its history, and that is no stored turn.
    pub brought: Vec<(String, Option<String>)>,
    /// The oldest first.
    pub turns: Vec<Turn>,
    /// The `before` of the page before this one, if there is one.
    pub earlier: Option<String>,
}

impl Conversation {
    /// It changes whenever the user says more.
    pub fn last_word(&self) -> String {
        let messages = self.turns.iter().filter(|it| !it.is_a_call).flat_map(|turn| {
            let said = turn.said.iter().filter(|it| matches!(it.1, Said::Message { .. }));
            said.map(|(seq, _)| format!("{}-{seq}", turn.run_id))
        });
        messages.last().unwrap_or_default()
    }

    /// For its next turn.
    pub fn options(&self) -> RunOptions {
        let Self { tenant, user, thread, context, .. } = self.clone();
        RunOptions { tenant: Some(tenant), user, thread, context, ..RunOptions::default() }
    }
}

fn first_wait(run: &Recording) -> Option<Wait> {
    let stop = run.last_stop().filter(|_| run.stop_reason == Some(StopReason::Blocked))?;
    ShownStop::of(stop).waiting.into_iter().next()
}

/// `hidden` has the ids of the calls so far that the token's holder may not see, and gets those of these lines.
pub(super) fn said_in(
    lines: &[Line],
    scope: Option<&TokenScope>,
    hidden: &mut HashSet<String>,
) -> Result<Vec<(u32, Said)>> {
    let mut said = Vec::new();
    for line in lines {
        said.extend(Said::of(line.record()?).into_iter().map(|it| (line.seq, it)));
    }
    said.retain(|(_, it)| match it {
        Said::Call { call_id, tool, .. } if scope.is_some_and(|it| !it.allows(tool)) => {
            hidden.insert(call_id.clone());
            false
        }
        Said::Held { call_id } | Said::Decided { call_id, .. } | Said::Result { call_id, .. } => {
            !hidden.contains(call_id)
        }
        _ => true,
    });
    Ok(said)
}

impl Turn {
    fn of(run: &Recording, scope: Option<&TokenScope>) -> Result<Self> {
        let mut hidden = HashSet::new();
        let said = said_in(&run.lines, scope, &mut hidden)?;
        let first = run.lines.first();
        let heading = first.and_then(|it| it.read::<Box<Heading>>().ok());
        Ok(Self {
            run_id: run.id.clone(),
            stop_reason: run.stop_reason,
            waits_for: first_wait(run).map(|it| it.kind),
            said,
            started_at: first.map(|it| it.at).unwrap_or_default(),
            is_a_call: run.start().is_ok_and(|it| it.call.is_some()),
            attachments: heading.map(|it| it.attachments).unwrap_or_default(),
            delegated: run.each::<Delegated>().filter(|it| !hidden.contains(&it.call_id)).collect(),
        })
    }
}

impl Host {
    /// As [`try_run`](Self::try_run), but where the thread's last turn waits for an answer, the goal is that answer.
    pub async fn converse(&self, agent: &Agent, options: RunOptions) -> Result<Run, RunError> {
        let options = options.in_scope();
        let Some((host, run, wait)) = self.open_question(&options).await? else {
            return self.try_run(agent, options).await;
        };
        if !options.attachments.is_empty() {
            let why = "the agent waits for an answer to its question, and an answer can't have attachments. Answer in text first";
            return Err(Error::Input(why.to_owned()).into());
        }
        let mut answer = Continuation::answer(options.goal.clone().unwrap_or_default())
            .call(wait.call_id)
            .followed_by(options.follower.clone());
        (answer.served, answer.credentials) = (options.served, options.credentials.clone());
        answer.request = options.request(None);
        Box::pin(host.try_proceed(&run, options.scope.iter().fold(answer, Continuation::within)))
            .await
    }

    async fn open_question(
        &self,
        options: &RunOptions,
    ) -> Result<Option<(Self, String, Wait)>, RunError> {
        let store = self.store().await?;
        options.check_is_allowed()?;
        // A retry gets its first run, and answers no question that has come of that.
        if let Some(request) = options.request(None)
            && store.run_of_request(request).await?.is_some()
        {
            return Ok(None);
        }
        let owner = self.owner(options)?;
        let last = match options.thread {
            Some(_) => store.turns(owner, None, 1).await?.pop(),
            None => None,
        };
        let Some(last) = last.filter(|it| it.0.stop_reason == Some(StopReason::Blocked)) else {
            return Ok(None);
        };
        let run = self.opened(last).await?;
        let start = run.start()?;
        let may_answer = start.identity.context == *options.its_context()
            && options.scope.as_ref().is_none_or(|it| it.may_steer(&start));
        let Some(wait) = first_wait(&run).filter(|it| may_answer && it.kind == WaitKind::Question)
        else {
            return Ok(None);
        };
        Ok(self.for_own_run(&run.id).await.ok().map(|host| (host, run.id, wait)))
    }

    /// The threads of the tenant and user that `whose` names, the latest first. `before` is a thread's `last_run`.
    pub async fn threads(
        &self,
        whose: &RunOptions,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<ThreadSummary>, RunError> {
        let (owner, redactor) = (self.reader(whose)?, self.redactor().await?);
        let summary = |StoredThread { turns, first: (id, record), last }| {
            let first: Box<Heading> =
                journal::originals(&id, &[record], redactor)?.remove(0).read()?;
            Ok(ThreadSummary {
                id: first.thread.unwrap_or_default(),
                title: self.scrub(&first.goal).chars().take(TITLE_CHARS).collect(),
                updated_at: last.started_at,
                last_run: last.run_id,
                turns,
            })
        };
        self.store().await?.threads(owner, before, limit).await?.into_iter().map(summary).collect()
    }

    /// The turns of the thread that `whose` names, the latest first. `before` is a run's id.
    pub async fn turns(
        &self,
        whose: &RunOptions,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Turn>, RunError> {
        let (owner, mut turns) = (self.reader(whose)?, Vec::new());
        for stored in self.store().await?.turns(owner, before, limit).await? {
            turns.push(Turn::of(&self.opened(stored).await?, whose.scope.as_ref())?);
        }
        Ok(turns)
    }

    /// One run, as the holder of this token may see it.
    pub async fn turn(&self, run: &str, scope: Option<&TokenScope>) -> Result<Turn, RunError> {
        if let Some(scope) = scope {
            self.check_within(run, scope).await?;
        }
        let stored = self.store().await?.run(run).await?;
        let records = if stored.summary.erased { Vec::new() } else { stored.records };
        Ok(Turn::of(&self.opened((stored.summary, records)).await?, scope)?)
    }

    /// The latest turns of the run's thread, also those after it. `before` is a run's id. A delegate's run has its root's.
    pub async fn conversation(
        &self,
        run: &str,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Conversation> {
        let store = self.store_or_empty().await?;
        let own = store.summary(run).await?;
        let stored = store.run(own.root.as_ref().unwrap_or(&own.run_id)).await?;
        let run = self.scrubbed(self.unsealed(&stored).await?)?;
        let Identity { tenant, user, thread, context, .. } = run.start()?.identity.clone();
        let mut turns = Vec::new();
        if thread.is_some() && stored.summary.eval_case.is_none() {
            let owner = Owner::new(&tenant, user.as_deref(), thread.as_deref());
            for turn in store.turns_and_calls(owner, before, limit.saturating_add(1)).await? {
                turns.push(Turn::of(&self.opened(turn).await?, None)?);
            }
        } else {
            turns.push(Turn::of(&run, None)?);
        }
        let has_more = turns.len() > limit;
        turns.truncate(limit);
        turns.reverse();
        let given = run.each::<History>().flat_map(|it| it.turns).filter(|it| it.run_id.is_none());
        Ok(Conversation {
            brought: given.map(|it| (it.goal, it.answer)).collect(),
            earlier: turns.first().filter(|_| has_more).map(|it| it.run_id.clone()),
            tenant,
            user,
            thread,
            context,
            turns,
        })
    }

    /// A file that came with a run, by its id.
    pub async fn attachment(&self, run: &str, id: &str) -> Result<Attachment> {
        let stored = self.store_or_empty().await?.run(run).await?;
        let run = self.scrubbed(self.unsealed(&stored).await?)?;
        let found = run.each::<Attachment>().find(|it| it.reference.id == id);
        found.ok_or_else(|| Error::NotFound(format!("run {} has no attachment `{id}`", run.id)))
    }

    pub(super) async fn opened(
        &self,
        (run, records): (RunSummary, Vec<Row<Payload>>),
    ) -> Result<Recording> {
        let lines = journal::originals(&run.run_id, &records, self.redactor().await?)?;
        self.scrubbed(Recording { id: run.run_id, stop_reason: run.stop_reason, lines })
    }

    fn reader(&self, whose: &RunOptions) -> Result<Owner, RunError> {
        if whose.scope.as_ref().is_some_and(TokenScope::is_briefed) {
            let what = "read the user's conversations, since it has a goal or a plan".to_owned();
            return Err(RunError::NotAllowed { what });
        }
        Ok(self.owner(&whose.clone().in_scope())?)
    }

    fn owner(&self, whose: &RunOptions) -> Result<Owner> {
        whose.check()?;
        let [tenant, user, thread] =
            [&whose.tenant, &whose.user, &whose.thread].map(|it| Some(self.scrub(it.as_ref()?)));
        Ok(Owner::new(
            tenant.as_deref().unwrap_or(DEFAULT_TENANT),
            user.as_deref(),
            thread.as_deref(),
        ))
    }
}
