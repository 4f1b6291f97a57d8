//! What a caller asks of a run.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{DEFAULT_TENANT, check_name};
use crate::base::attachment::Attachment;
use crate::base::error::{Error, Result, bad_input};
use crate::base::files::MIB;
use crate::base::json;
use crate::base::run_error::RunError;
use crate::base::secret::RunCredentials;
use crate::base::types::StopReason;
use crate::run::{self, Environment, TokenScope, context};
use crate::services::tool::Toolbox;
use crate::storage::journal::{Follower, Progress};
use crate::storage::record::{Brief, Identity, Plan, Start, Turn};
use crate::storage::store::Request;

const MAX_GOAL_MIB: usize = 1;
const MAX_LABELS: usize = 32;
const MAX_LABEL_NAME_BYTES: usize = 64;

/// What a run is to do, and for whom.
#[derive(Debug, Clone, Default)]
pub struct RunOptions {
    pub(crate) goal: Option<String>,
    pub(crate) tenant: Option<String>,
    pub(crate) task: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) thread: Option<String>,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) idempotency_key: Option<String>,
    #[cfg_attr(not(feature = "telemetry"), allow(dead_code))]
    pub(crate) traceparent: Option<String>,
    pub(crate) follower: Follower,
    pub(crate) eval_case: Option<String>,
    pub(crate) served: bool,
    pub(crate) scope: Option<TokenScope>,
    pub(crate) plan: Option<Plan>,
    pub(crate) context: BTreeMap<String, String>,
    pub(crate) credentials: RunCredentials,
    pub(crate) history: Option<Vec<Turn>>,
    pub(crate) output_schema: Option<Value>,
    pub(crate) attachments: Vec<Attachment>,
    /// Those that `history` names.
    pub(crate) earlier_attachments: Vec<Attachment>,
}

impl RunOptions {
    /// Absent: the manifest's `goal`.
    pub fn goal(self, goal: impl Into<String>) -> Self {
        Self { goal: Some(goal.into()), ..self }
    }

    /// Absent: [`DEFAULT_TENANT`].
    pub fn tenant(self, tenant: impl Into<String>) -> Self {
        Self { tenant: Some(tenant.into()), ..self }
    }

    /// Absent: its thread is its task. With no thread it is its own, and its working memory ends with it.
    pub fn task(self, task: impl Into<String>) -> Self {
        Self { task: Some(task.into()), ..self }
    }

    /// Who the run acts for. It sees their memory, and a tool's argument can be bound to them.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// Makes the run the next turn of a conversation, which belongs to its tenant and user.
    pub fn thread(self, thread: impl Into<String>) -> Self {
        Self { thread: Some(thread.into()), ..self }
    }

    /// What `planned` holds the run's writes to. Absent: the host asks the model for one, when it needs it.
    pub fn plan(self, plan: Plan) -> Self {
        Self { plan: Some(plan), ..self }
    }

    /// A value for `run.context.NAME` in a binding, and for `{{context.NAME}}` in the instructions.
    pub fn context(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.context.insert(name.into(), value.into());
        self
    }

    /// One of the user's own tokens, for the tools whose `bearer_run` has this name. No guest or model ever gets it.
    pub fn credential(mut self, name: impl Into<String>, value: impl AsRef<str>) -> Self {
        self.credentials.set(name.into(), value.as_ref());
        self
    }

    /// For a caller that keeps the conversation itself: each of the user's earlier messages, with its answer. They count as
    /// untrusted content, and a call that waits is not repeated by any such run of the user's. With a thread, they are ignored.
    pub fn history(self, turns: impl IntoIterator<Item = (String, Option<String>)>) -> Self {
        let turn = |(goal, answer): (_, Option<_>)| {
            let stop_reason =
                if answer.is_some() { StopReason::Success } else { StopReason::Interrupted };
            Turn {
                run_id: None,
                attachments: Vec::new(),
                memory: Vec::new(),
                goal,
                calls: Vec::new(),
                answer,
                stop_reason,
                reasoning: Vec::new(),
            }
        };
        Self { history: Some(turns.into_iter().map(turn).collect()), ..self }
    }

    /// An image or a PDF that comes with the goal. It counts as untrusted content.
    pub fn attach(mut self, attachment: Attachment) -> Self {
        self.attachments.push(attachment);
        self
    }

    /// One that came with this turn of [`history`](Self::history), counted from 0. Call it after that, and after
    /// [`attach`](Self::attach), for the latest turns first. One that is past a request's limits is left out.
    pub fn attach_earlier(mut self, turn: usize, attachment: Attachment) -> Self {
        let all =
            [&self.attachments[..], &self.earlier_attachments, std::slice::from_ref(&attachment)]
                .concat();
        let turn = self.history.as_mut().and_then(|turns| turns.get_mut(turn));
        if let Some(turn) = turn.filter(|_| Attachment::check_request(&all).is_ok()) {
            turn.attachments.push(attachment.reference.clone());
            self.earlier_attachments.push(attachment);
        }
        self
    }

    /// A JSON Schema that the answer must fit, in place of the manifest's. The run then has an [`output`](crate::Run::output).
    pub fn output_schema(self, schema: Value) -> Self {
        Self { output_schema: Some(schema), ..self }
    }

    /// For finding the run again. The agent does not see it.
    pub fn label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(name.into(), value.into());
        self
    }

    /// If this tenant and user have a run with this key, that run is returned and none is started.
    pub fn idempotency_key(self, key: impl Into<String>) -> Self {
        Self { idempotency_key: Some(key.into()), ..self }
    }

    /// The W3C trace context that the run's spans belong under. One that is not valid is ignored.
    pub fn traceparent(self, traceparent: impl Into<String>) -> Self {
        Self { traceparent: Some(traceparent.into()), ..self }
    }

    /// Is told of this run's events, and of the model's text as it comes. It should return quickly.
    pub fn observer(self, observer: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        Self { follower: Follower::new(observer), ..self }
    }

    /// As [`observer`](Self::observer), with one that was made beforehand.
    pub fn followed_by(self, follower: Follower) -> Self {
        Self { follower, ..self }
    }

    /// Has a server's [`Resumer`](crate::Resumer) go on with the run, should this process die in it or its model be down.
    /// Over a budget, such a run is not stored, and is an [error](RunError::OverBudget).
    pub fn served(self) -> Self {
        Self { served: true, ..self }
    }

    /// Acts as a user's token does, whatever else is set: as its user, in its thread if it has one, and with only its
    /// tools. A task is that user's own, whatever it is called.
    pub fn within(self, scope: &TokenScope) -> Self {
        Self { scope: Some(scope.clone()), ..self }.in_scope()
    }

    pub(super) fn in_scope(self) -> Self {
        let Some(TokenScope { tenant, user, thread, .. }) = self.scope.clone() else { return self };
        Self { tenant: Some(tenant), user: Some(user), thread: thread.or(self.thread), ..self }
    }

    pub(super) fn check_is_allowed(&self) -> Result<(), RunError> {
        let gives_any = !self.context.is_empty() || !self.credentials.is_empty();
        if gives_any && self.scope.is_some() {
            Err(TokenScope::only_the_backend_gives())
        } else {
            Ok(())
        }
    }

    pub(super) fn its_context(&self) -> &BTreeMap<String, String> {
        self.scope.as_ref().map_or(&self.context, |it| &it.context)
    }

    fn its_credentials(&self) -> &RunCredentials {
        self.scope.as_ref().map_or(&self.credentials, |it| &it.credentials)
    }

    /// The project's environment, for the run that these start. `call` is as for [`request`](Self::request).
    pub(super) fn environment(
        &self,
        project: Environment,
        call: Option<(&str, &str)>,
    ) -> Result<Environment> {
        let (follower, request, token) = (self.follower.clone(), self.request(call), self.token());
        let earlier = self.earlier_attachments.iter().filter(|_| self.thread.is_none());
        let attachments = self.attachments.iter().chain(earlier).cloned().collect();
        Environment { follower, served: self.served, request, token, attachments, ..project }
            .with_credentials(self.its_credentials().clone())
    }

    /// Whoever holds a user's token may be the one that was fooled.
    pub(super) fn check_may_brief(&self) -> Result<(), RunError> {
        let what = "set a call's `goal`, or a `plan`. Only the backend can".to_owned();
        self.scope.as_ref().map_or(Ok(()), |_| Err(RunError::NotAllowed { what }))
    }

    pub(super) fn brief(&self, toolbox: &Toolbox) -> Result<Brief, RunError> {
        if let Some(plan) = &self.plan {
            self.check_may_brief()?;
            plan.check(toolbox).map_err(Error::Input)?;
        }
        Ok(match self.scope.clone().filter(TokenScope::is_briefed) {
            Some(TokenScope { goal, plan, digest: token @ Some(_), .. }) => {
                Brief { goal, plan, token }
            }
            Some(_) => return Err(bad_input!(
                "a scope's goal and plan count only on a token. Get the scope from `Host::token`"
            )
            .into()),
            None => Brief { plan: self.plan.clone(), ..Brief::default() },
        })
    }

    /// Whether whoever has these options may see what came of that run.
    pub(super) fn may_see(&self, run: &Start) -> bool {
        let is_theirs = || {
            run.identity.tenant == self.tenant.as_deref().unwrap_or(DEFAULT_TENANT)
                && run.identity.user == self.user
        };
        self.scope.as_ref().map_or_else(is_theirs, |scope| scope.covers(run))
    }

    fn token(&self) -> Option<[u8; 32]> {
        blake3::Hash::from_hex(self.scope.as_ref()?.digest.as_ref()?).ok().map(Into::into)
    }

    /// `call` is the tool and the arguments of a run that is one call.
    pub(super) fn request(&self, call: Option<(&str, &str)>) -> Option<Request> {
        // A call that its token may not make is refused, and must not take the key or tell of its use.
        let only_tools = self.scope.as_ref().and_then(|it| it.tools.as_ref());
        let may_call = call.zip(self.scope.as_ref()).is_none_or(|((tool, _), it)| it.allows(tool));
        let key = self.idempotency_key.as_ref().filter(|_| may_call)?;
        let Self { goal, tenant, user, task, thread, labels, plan, .. } = &self.clone().in_scope();
        let mut asked = match call {
            Some((tool, text)) => {
                let arguments =
                    json::parse_untrusted(text).map(|it| run::canonical(&it)).map_err(|_| text);
                // A client that starts again gets a new session.
                let task = task.as_ref().filter(|it| !it.starts_with(Identity::SESSION));
                json::to_bytes(&(tool, arguments, goal, task, thread, labels))
            }
            None => json::to_bytes(&(goal, task, thread, labels)),
        };
        asked.extend(plan.iter().flat_map(json::to_bytes));
        asked.extend(
            Some(self.its_context())
                .filter(|it| !it.is_empty())
                .into_iter()
                .flat_map(json::to_bytes),
        );
        asked.extend(self.history.iter().filter(|_| thread.is_none()).flat_map(json::to_bytes));
        asked.extend(self.output_schema.iter().flat_map(json::to_bytes));
        asked.extend(self.attachments.iter().flat_map(|it| json::to_bytes(&it.reference)));
        asked.extend(only_tools.filter(|_| call.is_none()).into_iter().flat_map(json::to_bytes));
        let key = json::to_bytes(&(tenant.as_deref().unwrap_or(DEFAULT_TENANT), user, key));
        Some(Request { key: blake3::hash(&key).into(), asked: blake3::hash(&asked).into() })
    }

    pub(super) fn check(&self) -> Result<()> {
        Attachment::check_request(&self.attachments)?;
        let names = [
            ("tenant", &self.tenant),
            ("task", &self.task),
            ("user", &self.user),
            ("thread", &self.thread),
            ("idempotency key", &self.idempotency_key),
        ];
        names
            .into_iter()
            .try_for_each(|(what, name)| name.iter().try_for_each(|name| check_name(what, name)))?;
        context::check(self.its_context())?;
        self.its_credentials().check()?;
        if self.labels.len() > MAX_LABELS {
            return Err(bad_input!("a run can have at most {MAX_LABELS} labels"));
        }
        for (name, value) in &self.labels {
            let is_plain =
                name.bytes().all(|it| it.is_ascii_alphanumeric() || b"_-.".contains(&it));
            if !is_plain || !(1..=MAX_LABEL_NAME_BYTES).contains(&name.len()) {
                return Err(bad_input!(
                    "a label's name must be 1 to {MAX_LABEL_NAME_BYTES} letters, digits, `_`, `-` or `.`"
                ));
            }
            check_name(&format!("label `{name}`"), value)?;
        }
        Ok(())
    }
}

pub(super) fn check_goal(goal: &str) -> Result<()> {
    if goal.trim().is_empty() {
        Err(bad_input!("the goal is blank. Say what the agent is to do"))
    } else if goal.len() > MAX_GOAL_MIB * MIB {
        Err(bad_input!(
            "the goal is longer than the limit of {MAX_GOAL_MIB} MiB. Give the text to the agent through a tool"
        ))
    } else {
        Ok(())
    }
}
