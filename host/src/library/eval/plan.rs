//! Checks every case and gets it ready, before any of them runs.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use regex::Regex;
use serde_json::Value;

use super::case::{Case, Part, Ruling, Word};
use super::files::{Filed, Written, error_in, read_values};
use super::referee::Referee;
use super::thread::Thread;
use super::transcript::Transcript;
use super::{history, shape, tool_names};
use crate::base::attachment::Attachment;
use crate::base::error::{Error, Result};
use crate::base::{json, names};
use crate::library::host::{Agent, AgentOptions, DEFAULT_TENANT, Gateway, Host};
use crate::run::{Environment, Policy};
use crate::services::model::{Model, Script};
use crate::storage::record::History;
use crate::storage::store::{Entry, Store};

pub struct Plan {
    pub case: Case,
    /// Of the case as it is written, and its transcript.
    pub digest: String,
    pub subject: Subject,
    /// Set where the case asks for a model's judgement.
    pub referee: Option<Arc<Referee>>,
}

pub enum Subject {
    Run(Box<RunPlan>),
    Transcript(Box<Transcript>),
    Thread(Box<Thread>),
}

/// Who makes the calls.
pub enum Actor {
    Agent(Agent),
    /// The case lists them.
    Client(Box<Gateway>),
}

pub struct RunPlan {
    pub actor: Actor,
    /// One for each of the case's parts.
    pub models: Vec<Models>,
    pub memory: Arc<[Entry]>,
    pub history: Option<History>,
    pub attachments: Vec<Attachment>,
    /// The project's, with the case's changes.
    pub policy: Arc<Policy>,
}

/// What answers in one turn, where that is not a manifest's own model.
pub struct Models {
    pub own: Option<Arc<Model>>,
    pub of_delegates: BTreeMap<String, Arc<Model>>,
}

/// What all cases that are runs share. A suite of transcripts needs none of it.
struct Project {
    agent: Agent,
    options: AgentOptions,
    seed: Arc<[Entry]>,
}

/// A suite whose cases have all been checked.
pub struct Plans {
    cases: Vec<Planned>,
    project: Option<Project>,
    referee: Option<Arc<Referee>>,
    live: bool,
}

enum Planned {
    /// It is planned anew when its turn comes, so that a suite need not hold every script and attachment.
    Run(Written),
    Past(Arc<Plan>),
}

impl Plan {
    fn new(mut case: Case, subject: Subject, referee: Option<Arc<Referee>>) -> Self {
        let events = case.transcript.take().and(match &subject {
            Subject::Transcript(transcript) => Some(transcript.events()),
            _ => None,
        });
        Self { digest: json::digest_of(&(&case, events)), case, subject, referee }
    }
}

impl Plans {
    pub async fn of(
        host: &Host,
        cases: Vec<Written>,
        agent: &AgentOptions,
        live: bool,
    ) -> Result<Self> {
        let mut plans = Self { cases: Vec::new(), project: None, referee: None, live };
        let mut past = Vec::new();
        for written in cases {
            let filed = written.parse()?;
            let checked = plans.check(host, &filed).await.map_err(|it| filed.place(it))?;
            let Some(subject) = checked else {
                let project = match &plans.project {
                    Some(project) => project,
                    None => plans.project.insert(Project::load(host, agent).await?),
                };
                project.plan(host, &filed, live).await.map_err(|it| filed.place(it))?;
                plans.cases.push(Planned::Run(written));
                continue;
            };
            let plan = Arc::new(Plan::new(filed.case, subject, plans.referee.clone()));
            past.push((filed.file, plan.clone()));
            plans.cases.push(Planned::Past(plan));
        }
        check_transcripts_tools(&past).map(|()| plans)
    }

    /// Gives what has happened already, for a case that is no run.
    async fn check(&mut self, host: &Host, filed: &Filed) -> Result<Option<Subject>> {
        let case = &filed.case;
        shape::check(case).map_err(Error::Input)?;
        if case.expectations().any(|it| it.max_cost.is_some()) && host.manifest().price().is_none()
        {
            let why = "`maxCost` needs prices. Add price = { input = …, output = … } under [model]";
            return Err(Error::Input(why.to_owned()));
        }
        if self.referee.is_none() && case.expectations().any(|it| !it.judge.is_empty()) {
            self.referee = Some(Arc::new(Referee::of(host).await?));
        }
        if let Some(value) = &case.transcript {
            return Ok(Some(Subject::Transcript(Box::new(transcript(filed, value)?))));
        }
        let Case { thread: Some(thread), tenant, user, .. } = case else { return Ok(None) };
        let thread = Thread::read(host, tenant.as_deref(), user.as_deref(), thread).await?;
        let called = thread.path.calls.iter().map(|call| call.tool.as_str()).collect();
        tool_names::check_near(case, &called).map_err(Error::Input)?;
        Ok(Some(Subject::Thread(Box::new(thread))))
    }

    /// How often each case is tried. What has happened is judged once.
    pub fn tries(&self, repeat: usize) -> Vec<usize> {
        self.cases.iter().map(|it| if matches!(it, Planned::Run(_)) { repeat } else { 1 }).collect()
    }

    pub async fn get(&self, host: &Host, index: usize) -> Result<Arc<Plan>> {
        let (filed, project) = match (&self.cases[index], &self.project) {
            (Planned::Past(plan), _) => return Ok(plan.clone()),
            (Planned::Run(written), Some(project)) => (written.parse()?, project),
            (Planned::Run(_), None) => unreachable!("a run is checked against the project"),
        };
        // Not bad input, which would say that no case has run.
        let run = project.plan(host, &filed, self.live).await;
        let run = run.map_err(|cause| Error::host("read a case again", filed.place(cause)))?;
        Ok(Arc::new(Plan::new(filed.case, Subject::Run(Box::new(run)), self.referee.clone())))
    }
}

/// A transcript that declares no tools is held to those that any in the suite has called.
fn check_transcripts_tools(past: &[(Arc<Path>, Arc<Plan>)]) -> Result<()> {
    let transcripts = || {
        past.iter().filter_map(|(file, plan)| match &plan.subject {
            Subject::Transcript(transcript) => Some((file, &plan.case, transcript)),
            _ => None,
        })
    };
    let called: BTreeSet<&str> =
        transcripts().flat_map(|it| &it.2.path.calls).map(|call| call.tool.as_str()).collect();
    for (file, case, transcript) in transcripts() {
        let checked = match case.tools.as_ref().or(transcript.declared_tools.as_ref()) {
            Some(declared) => {
                let tools =
                    declared.iter().chain(transcript.path.calls.iter().map(|call| &call.tool));
                tool_names::check_among(
                    tool_names::named(case),
                    &tools.map(String::as_str).collect(),
                )
            }
            None => tool_names::check_near(case, &called),
        };
        checked.map_err(|cause| error_in(file, case, cause))?;
    }
    Ok(())
}

/// Those that are written in the case, or in the file that it names.
fn messages<'a>(filed: &Filed, value: &'a Value) -> Result<Cow<'a, [Value]>> {
    Ok(match filed.path_in(value) {
        Some(path) => read_values(&path)?.into(),
        None => value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).into(),
    })
}

fn transcript(filed: &Filed, value: &Value) -> Result<Transcript> {
    let pattern = filed.case.error_pattern.as_deref().map(Regex::new).transpose();
    let pattern =
        pattern.map_err(|cause| Error::Input(format!("`errorPattern` is not valid: {cause}")))?;
    Transcript::read(&messages(filed, value)?, pattern.as_ref())
        .map_err(|cause| Error::Input(format!("the transcript can't be judged: {cause}")))
}

impl Actor {
    pub async fn environment(
        &self,
        host: &Host,
        script: Option<Arc<Model>>,
    ) -> Result<Environment> {
        match self {
            Self::Agent(agent) => host.environment(Some(&agent.linked), script).await,
            Self::Client(gateway) => Ok(gateway.environment.clone()),
        }
    }
}

impl Project {
    async fn load(host: &Host, agent: &AgentOptions) -> Result<Self> {
        let (options, agent) = (agent.clone(), host.agent(agent.clone()).await?);
        host.tools().await?;
        host.keep(&agent).await?;
        let memory = host.memory_in(&Store::private()?, DEFAULT_TENANT);
        if let Some(seed) = &host.manifest().memory.seed {
            memory.load_seed(&host.manifest().resolve(seed)).await?;
        }
        let seed = memory.own_entries().await?;
        // A case's trace goes to the real store, and would take a forgotten entry back in.
        let seed = host.store().await?.not_forgotten(DEFAULT_TENANT, seed).await?;
        Ok(Self { agent, options, seed: seed.into() })
    }

    async fn plan(&self, host: &Host, filed: &Filed, live: bool) -> Result<RunPlan> {
        let case = &filed.case;
        let models = case
            .parts()
            .iter()
            .map(|it| models(host, filed, it, live))
            .collect::<Result<Vec<_>>>()?;
        let actor = match case.calls {
            Some(_) => Actor::Client(host.gateway(&self.options).await?.into()),
            None => Actor::Agent(self.agent.clone()),
        };
        let environment = actor.environment(host, models[0].own.clone()).await?;
        if live
            && case.calls.is_none()
            && environment.model.as_ref().is_none_or(|model| !model.is_remote())
        {
            return Err(Error::Input(
                "--live needs an agent that calls a model, and a `base_url` under [model]"
                    .to_owned(),
            ));
        }

        // A model may make a tool up, and a case may forbid the attempt.
        let scripted = case
            .parts()
            .into_iter()
            .flat_map(|it| it.script.into_iter().chain(it.scripts.values()))
            .filter_map(Value::as_array)
            .flatten()
            .filter_map(|it| it["tool_calls"].as_array())
            .flatten();
        let scripted: HashSet<&str> = scripted
            .filter_map(|call| call["function"]["name"].as_str())
            .chain(case.calls.iter().flatten().map(|call| call.name.as_str()))
            .collect();
        let named = tool_names::named(case)
            .into_iter()
            .filter(|(key, name)| *key != "toolsNotAttempted" || !scripted.contains(name.as_str()));
        tool_names::check_among(
            named,
            &environment.tools.toolbox.of_the_tree().iter().map(|it| &*it.spec.name).collect(),
        )
        .map_err(Error::Input)?;

        let memory = match &case.memory {
            None => self.seed.clone(),
            Some(written) => {
                let memory = host.memory_in(&environment.store, DEFAULT_TENANT);
                let check = |(number, entry): (usize, &_)| {
                    memory
                        .check(Clone::clone(entry))
                        .map_err(|cause| Error::Input(format!("memory entry {number}: {cause}")))
                };
                (1..).zip(written).map(check).collect::<Result<_>>()?
            }
        };
        check_ids(case, &memory, environment.retrieval.has_folders()).map_err(Error::Input)?;
        let read_history = |value| {
            history::from_messages(&messages(filed, value)?, &environment.tools.toolbox)
                .map_err(|cause| Error::Input(format!("`history` can't be read: {cause}")))
        };
        let history = case.history.as_ref().map(read_history).transpose()?;
        let policy = match &case.policy {
            Some(changes) => Arc::new(
                environment
                    .tools
                    .policy
                    .changed(changes, &environment.tools.toolbox)
                    .map_err(Error::Input)?,
            ),
            None => environment.tools.policy.clone(),
        };
        case.plan
            .iter()
            .try_for_each(|plan| plan.check(&environment.tools.toolbox))
            .map_err(Error::Input)?;
        // A delegate's own policy may have it.
        let is_own = |tool: &str| environment.tools.toolbox.get(tool).is_some();
        let expires =
            |tool: &str| policy.guards(tool).expires.or(policy.expires).is_some() || !is_own(tool);
        let waits_out =
            |said: &[Ruling]| said.iter().any(|it| matches!(it, Ruling::Short(Word::Expire)));
        if let Some((tool, _)) = case
            .parts()
            .iter()
            .flat_map(|it| it.approvals)
            .find(|(tool, said)| waits_out(said) && !expires(tool))
        {
            return Err(Error::Input(format!(
                "`approvals` lets a call of `{tool}` expire, but the policy has no `expires` for it"
            )));
        }
        let paths = case.attachments.iter().filter_map(|it| filed.path_in(&it.as_str().into()));
        let attachments = paths.map(Attachment::load).collect::<Result<_>>()?;
        Ok(RunPlan { actor, models, memory, history, attachments, policy })
    }
}

fn models(host: &Host, filed: &Filed, part: &Part, live: bool) -> Result<Models> {
    let tree = host.manifest().tree();
    let delegates = || tree.iter().flat_map(|it| it.delegates.keys()).map(String::as_str);
    if let Some(name) = part.scripts.keys().find(|name| delegates().all(|it| it != *name)) {
        return Err(Error::Input(format!(
            "`scripts` names `{name}`, which is not an agent. {}",
            names::suggest(name, delegates())
        )));
    }
    let model = |value| script(filed, value).map(|it| Arc::new(Model::Script(it)));
    let of_delegates =
        part.scripts.iter().filter(|_| !live).map(|(name, it)| Ok((name.clone(), model(it)?)));
    Ok(Models {
        own: part.script.filter(|_| !live).map(model).transpose()?,
        of_delegates: of_delegates.collect::<Result<_>>()?,
    })
}

fn script(filed: &Filed, value: &Value) -> Result<Script> {
    if let Some(path) = filed.path_in(value) {
        return Script::load(&path);
    }
    let replies = serde_json::from_value(value.clone());
    let replies = replies.map_err(|_| {
        Error::Input("`script` must be a list of assistant messages, or a path to one".to_owned())
    })?;
    Script::new(replies).map_err(|cause| Error::Input(format!("script {cause}")))
}

fn check_ids(case: &Case, memory: &[Entry], has_passages: bool) -> Result<(), String> {
    let mut ids = BTreeSet::new();
    if let Some(entry) = memory.iter().find(|entry| !ids.insert(entry.id.as_str())) {
        return Err(format!("two memory entries have the id `{}`", entry.id));
    }
    let mut named =
        case.expectations().flat_map(|it| it.memory_included.iter().chain(&*it.memory_omitted));
    match named.find(|id| {
        !(ids.contains(id.as_str()) || (has_passages && id.starts_with(Entry::PASSAGE_PREFIX)))
    }) {
        Some(id) => Err(format!(
            "`{id}` is not an entry of the case's memory. {}",
            names::suggest(id, ids.into_iter().take(50))
        )),
        None => Ok(()),
    }
}
