//! Starting a run, and going on with one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Agent, Host, RunOptions, RunRef};
use crate::base::error::{Error, Result};
use crate::base::run_error::RunError;
use crate::base::secret::Redactor;
use crate::base::types::StopReason;
use crate::run::{
    self, Continuation, Ending, Environment, Policy, Run, Stopped, TokenScope, Tools,
};
use crate::services::sandbox::LinkedAgent;
use crate::storage::journal;
use crate::storage::journal::Progress;
use crate::storage::record::Start;
use crate::storage::store::{MAX_TRIES, Occasion, RunSummary, Sealed, StoredRun};

/// How often to look whether a run that someone else drives has stopped.
const POLL: Duration = Duration::from_millis(25);
const LOGGED_WHY_BYTES: usize = 500;
const LAST_WAIT: Duration = Duration::from_secs(2);

enum SetUp<'a> {
    /// Its id, its agent, where it takes place, and its first record.
    New(Box<(String, &'a Agent, Environment, Arc<Start>)>),
    /// The run that has its idempotency key.
    Repeats(Box<Run>),
}

impl Host {
    /// Runs an agent to its first stop, and stores the run.
    ///
    /// An error means that nothing of the run is stored, and so that it wrote nothing, unless it says that
    /// Postgres went away during a commit. The answer and
    /// the held calls are as the agent gave them, and the events are masked.
    pub async fn run(&self, agent: &Agent, options: RunOptions) -> Result<Run> {
        Ok(self.try_run(agent, options).await?)
    }

    /// As [`run`](Self::run), with an error that can be matched on.
    pub async fn try_run(&self, agent: &Agent, options: RunOptions) -> Result<Run, RunError> {
        // Boxed, or the run would keep the room that this takes.
        let (id, agent, environment, start) = match Box::pin(self.set_up(agent, options)).await? {
            SetUp::New(new) => *new,
            SetUp::Repeats(first) => return Ok(*first),
        };
        match self.begin_in_order(&environment, &id, start, &agent.linked).await {
            Err(taken @ RunError::Other(Error::Conflict(_))) => {
                Box::pin(self.first_of_request(&environment)).await?.ok_or(taken)
            }
            stopped => Ok(self.report(&stopped?, &environment)?),
        }
    }

    async fn set_up<'a>(
        &'a self,
        agent: &'a Agent,
        options: RunOptions,
    ) -> Result<SetUp<'a>, RunError> {
        let is_confined = options.scope.as_ref().is_some_and(|it| it.tools.is_some());
        let in_set_up = TokenScope::not_its_fault(options.scope.as_ref());
        let agent = if is_confined {
            self.confined(agent).await.map_err(|it| in_set_up(it.into()))?
        } else {
            agent
        };
        let (id, linked) = (run::new_run_id(), &agent.linked);
        let environment = self.environment(Some(linked), None).await.map_err(in_set_up)?;
        let environment = options.environment(environment, None)?;
        let start =
            self.start(&id, linked.version(), &linked.wasm.digest, options, &environment).await?;
        if let Some(first) = self.first_of_request(&environment).await? {
            return Ok(SetUp::Repeats(first.into()));
        }
        self.ready_memory(&start.identity.tenant).await.map_err(in_set_up)?;
        self.keep(agent).await?;
        Ok(SetUp::New(Box::new((id, agent, environment, start.into()))))
    }

    /// Among replicas, a turn can arrive before any has resumed the one before it. It then does that first.
    async fn begin_in_order(
        &self,
        environment: &Environment,
        id: &str,
        start: Arc<Start>,
        agent: &LinkedAgent,
    ) -> Result<Stopped, RunError> {
        while environment.served && environment.store.is_shared() {
            let following = Environment { follows: true, ..environment.clone() };
            let earlier = match Box::pin(following.begin(id, start.clone(), Some(agent))).await {
                Err(RunError::GoingOn { run_id }) => run_id,
                stopped => return stopped,
            };
            let retry = Continuation::retry(None).by("its thread's next turn").served();
            let resumed = async {
                Box::pin(self.for_own_run(&earlier).await?.try_proceed(&earlier, retry)).await
            };
            match resumed.await {
                Ok(Run { stop_reason: Some(StopReason::Interrupted), .. }) => {
                    let why = "the thread's last turn was interrupted again, so nothing was changed. Try again shortly";
                    return Err(Error::Busy(why.to_owned()).into());
                }
                Ok(_) | Err(RunError::GoingOn { .. } | RunError::TakenUp { .. }) => {}
                Err(
                    full @ (RunError::TooManyRuns
                    | RunError::Other(Error::Busy(_) | Error::Host(_))),
                ) => return Err(full),
                // One that can't be resumed must not hold up its thread for good.
                Err(_) => break,
            }
        }
        environment.begin(id, start, Some(agent)).await
    }

    /// Sets up the store, the tools and the model now, so that a fault in them shows before the first run.
    pub async fn prepare(&self, agent: &Agent) -> Result<()> {
        self.environment(Some(&agent.linked), None).await?;
        self.prepare_delegates(&agent.linked).await?;
        self.follow_folders().await
    }

    /// False for a project that names neither an agent nor a model, and so can only be a [gateway](Self::gateway).
    pub fn has_an_agent(&self) -> bool {
        self.manifest().model().is_some() || self.manifest().agent.component.is_some()
    }

    /// Goes on with a run that is blocked, was interrupted or is [`resumable`](Run::resumable), in this
    /// process or any other.
    ///
    /// The run keeps its agent, grants and limits. Tools, policy and the model are today's. An error
    /// means that nothing was changed, unless it says otherwise. To resume a run that needs no resuming returns it as it stands.
    pub async fn proceed(&self, run: &str, continuation: Continuation) -> Result<Run> {
        Ok(self.try_proceed(run, continuation).await?)
    }

    /// As [`proceed`](Self::proceed), with an error that can be matched on.
    pub async fn try_proceed(
        &self,
        run: &str,
        continuation: Continuation,
    ) -> Result<Run, RunError> {
        continuation.check()?;
        if let Some(scope) = &continuation.scope {
            self.check_within(run, scope).await?;
        }
        let (store, occasion) = (self.store_or_empty().await?, continuation.occasion());
        let summary = self.find(run, continuation.tenant.as_deref()).await?;
        summary.check_is_a_root()?;
        let id = summary.run_id;
        if continuation.cancellation_under_way().is_some_and(|it| self.0.control.cancel(&id, it)) {
            // It stops whatever becomes of this host, and only the store can say how.
            self.until_cancelled(&id, run::CANCEL_PATIENCE).await?;
        } else if let Some(asked) = continuation.cancellation_under_way()
            && summary.stop_reason.is_none()
            && store.is_shared()
        {
            // The replica that has it may be gone, and then its lease has to run out.
            let time = run::CANCEL_PATIENCE + self.0.lease;
            let why = self
                .redactor_for(&store.run(&id).await?)
                .await?
                .label(&asked.stop.why.unwrap_or_default());
            store.ask_to_cancel(&id, (why, asked.spares_a_doubt), time).await?;
            self.until_cancelled(&id, time).await?;
            store.withdraw_cancellation(&id).await?;
        } else if occasion == Occasion::Resume && summary.stop_reason.is_none() && summary.tries > 0
        {
            // A server is at it already.
            let _waiting = self.capacity().room_to_wait()?;
            self.until_stopped(&id).await?;
        } else if summary.stop_reason.is_none() {
            // This process may have just dropped its lease.
            store.pay_what_is_owed().await;
        }
        let stored = store.run(&id).await?;
        if let Some(case) = stored.summary.eval_case {
            return Err(RunError::OfAnEval { run_id: id, case });
        }
        let recording = self.unsealed(&stored).await?;
        let needs_a_person = stored.summary.restored || stored.summary.tries >= MAX_TRIES;
        let record = continuation
            .to_record(&recording)?
            .filter(|_| !(occasion == Occasion::Automatic && needs_a_person));
        let Some(record) = record else {
            return Ok(recording.to_run(&journal::masked(&stored.records))?);
        };
        let start = recording.start()?;
        if let Some(stop) = continuation.cancellation() {
            continuation.check_spares_children(&store, &id).await?;
            let redactor = &self.redactor_for(&stored).await?;
            let ending = Ending { start: &start, webhooks: &self.webhooks_of(&id).await? };
            ending.store_for_idle(&store, redactor, &stored, stop).await?;
            return Ok(self.outcome(&id).await.inspect(|run| self.tell_of(run, redactor))?);
        }
        let in_set_up = TokenScope::not_its_fault(continuation.scope.as_ref());
        let (environment, agent) = self.as_recorded(&stored, &start).await.map_err(in_set_up)?;
        // This process may have loaded the manifest days ago.
        if continuation.approves()
            && let Some(edited) = self.manifest().as_edited()?
        {
            let policy = Arc::new(Policy::of_any_tools(&edited, &environment.tools.toolbox)?);
            let tools = Arc::new(Tools { policy, ..Tools::clone(&environment.tools) });
            let as_edited = Environment { tools, ..environment.clone() };
            Box::pin(as_edited.check_said(&recording, &mut record.clone(), &continuation)).await?;
        }
        let (follower, served) = (continuation.follower.clone(), continuation.served);
        let environment = Environment { follower, served, ..environment };
        let stopped =
            environment.proceed(&stored, recording, agent.as_ref(), (record, continuation)).await?;
        Ok(self.report(&stopped, &environment)?)
    }

    /// It knows the run's own credentials too.
    async fn redactor_for(&self, run: &StoredRun) -> Result<Arc<Redactor>> {
        let (redactor, place) =
            (self.redactor().await?, Sealed::Credentials(&run.summary.run_id).place());
        Ok(redactor.with(
            &run.credentials
                .as_ref()
                .and_then(|it| redactor.unseal(it, &place))
                .unwrap_or_default(),
        ))
    }

    async fn find(&self, run: &str, tenant: Option<&str>) -> Result<RunSummary, RunError> {
        let missing = || self.no_such_run(run);
        // What `last` or the start of an id names depends on other tenants' runs.
        if tenant.is_some() && !Run::is_whole_id(run) {
            return Err(missing());
        }
        let summary = match self.summary(run).await {
            Err(Error::NotFound(_)) => return Err(missing()),
            found => found?,
        };
        match tenant {
            Some(tenant) if self.heading(&summary.run_id).await?.1.tenant != self.scrub(tenant) => {
                Err(missing())
            }
            _ => Ok(summary),
        }
    }

    /// A stored run as [`run`](Self::run) returns it: the answer and the held calls in the clear, and
    /// the events masked. A held call's totals are as they stand now.
    pub async fn outcome(&self, run: &str) -> Result<Run> {
        let stored = self.store_or_empty().await?.run(run).await?;
        if stored.summary.erased {
            return self.trace(&RunRef::Stored(stored.summary.run_id)).await;
        }
        let recording = self.scrubbed(self.unsealed(&stored).await?)?;
        let mut run = recording.to_run(&self.shown(&stored)?.lines)?;
        for waiting in run.waiting.iter_mut().filter(|it| !it.totals.is_empty()) {
            waiting.bring_totals_up_to_date(self.store().await?, &recording).await?;
        }
        Ok(run)
    }

    /// The run that has this one's idempotency key, once it has stopped.
    pub(super) async fn first_of_request(
        &self,
        environment: &Environment,
    ) -> Result<Option<Run>, RunError> {
        let Some(request) = environment.request else { return Ok(None) };
        let Some(RunSummary { run_id: id, stop_reason, .. }) =
            environment.store.run_of_request(request).await?
        else {
            return Ok(None);
        };
        let mut waiting =
            stop_reason.is_none().then(|| self.capacity().room_to_wait()).transpose()?;
        let accepted = || {
            environment
                .follower
                .observer
                .as_ref()
                .inspect(|tell| tell(Progress::Run { run_id: &id }))
        };
        loop {
            if let Some(_room) = waiting.take() {
                accepted();
                // An outage that this request has sat through is its answer too.
                if self.until_stopped(&id).await?.stop_reason != Some(StopReason::Interrupted) {
                    return Ok(Some(self.outcome(&id).await?));
                }
            }
            let run = self.outcome(&id).await?;
            let can_go_on =
                run.resumable || matches!(run.stop_reason, None | Some(StopReason::Interrupted));
            if !can_go_on || self.check_is_own(&id).await.is_err() {
                accepted();
                return Ok(Some(run));
            }
            let mut retry = Continuation::retry(None)
                .by("a retried request")
                .followed_by(environment.follower.clone());
            retry.credentials = environment.credentials.clone();
            // A server may have loaded the manifest days ago.
            let host = if environment.served { self.as_edited()? } else { self.clone() };
            match Box::pin(host.try_proceed(&id, retry)).await {
                Err(RunError::GoingOn { .. } | RunError::TakenUp { .. }) => {
                    tokio::time::sleep(POLL).await;
                }
                resumed => return resumed.map(Some),
            }
            waiting = Some(self.capacity().room_to_wait()?);
        }
    }

    /// A host that is told to stop gives its runs a moment to store that they have.
    async fn until_cancelled(&self, id: &str, patience: Duration) -> Result<()> {
        let (store, mut until) = (self.store().await?, Instant::now() + patience);
        while store.summary(id).await?.stop_reason.is_none() {
            if self.is_interrupted() {
                until = until.min(Instant::now() + LAST_WAIT);
            }
            if Instant::now() > until {
                return Err(Error::Host(format!(
                    "run {id} was told to stop, but the store does not have its end yet. Cancel it again"
                )));
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    async fn until_stopped(&self, id: &str) -> Result<RunSummary> {
        loop {
            let summary = self.store().await?.summary(id).await?;
            if summary.stop_reason.is_some() {
                return Ok(summary);
            }
            if self.is_interrupted() {
                return Err(Error::Host(format!(
                    "the host was told to stop while run {id} was going on"
                )));
            }
            tokio::time::sleep(POLL).await;
        }
    }

    pub(super) fn report(&self, stopped: &Stopped, environment: &Environment) -> Result<Run> {
        stopped.to_run().inspect(|run| self.tell_of(run, &environment.redactor))
    }

    fn tell_of(&self, run: &Run, redactor: &Redactor) {
        let stop_reason = run.stop_reason.unwrap_or(StopReason::Interrupted);
        self.0.control.meter.stopped(stop_reason);
        if let Some(tell) = &self.0.observer {
            // The reason for a hold quotes the call, and is for its approver.
            let why = run.why.as_deref().filter(|_| stop_reason != StopReason::Blocked);
            let why = why.map(|why| redactor.label(redactor.excerpt(why, LOGGED_WHY_BYTES)));
            tell(Progress::Stopped {
                run_id: &run.run_id,
                stop_reason,
                why: why.as_ref().map(|it| it.get().as_str()),
            });
        }
        self.export_spans(run, redactor);
    }

    #[cfg_attr(not(feature = "telemetry"), allow(unused_variables, clippy::unused_self))]
    fn export_spans(&self, run: &Run, redactor: &Redactor) {
        #[cfg(feature = "telemetry")]
        self.0.telemetry.as_ref().inspect(|telemetry| telemetry.export(run, redactor));
    }
}
