//! Beginning a run or taking one up again: getting its turn and its lease, and driving it to its stop.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::capacity::{Place, Slot};
use super::continuation::Continuation;
use super::control::Control;
use super::drive::Driver;
use super::ending::{Ending, Stopped};
use super::environment::Environment;
use super::view::Recording;
use crate::base::error::{Error, Result, bad_input};
use crate::base::json;
use crate::base::run_error::RunError;
use crate::base::secret::{Redacted, Redactor, RunCredentials};
use crate::base::types::{EventType, StopReason};
use crate::services::capability::{Outside, OwnWrites, RunContext};
use crate::services::sandbox::LinkedAgent;
use crate::services::tool::MEMORY_WRITE;
use crate::storage::journal::{
    self, Budget, Cursor, Journal, Progress, Recorder, Reporter, Writer,
};
use crate::storage::record::{Identity, Record, Start, Stop};
use crate::storage::store::{
    Account, Admission, Batch, NewRun, Patience, Sealed, Spent, StoredRun,
};

/// How much of a goal the list of runs has.
const LISTED_GOAL_BYTES: usize = 200;

/// How long a run that a server resumes by itself waits for its turn. It is tried again later.
const RESUME_PATIENCE: Duration = Duration::from_secs(1);

/// What lists show of a run.
pub fn listing(
    id: &str,
    agent: &str,
    goal: &str,
    identity: &Identity,
    started_at: Timestamp,
    redactor: &Redactor,
) -> NewRun {
    NewRun {
        id: id.to_owned(),
        agent_digest: None,
        eval_case: None,
        agent: redactor.label(agent),
        goal: redactor.label(redactor.excerpt(goal, LISTED_GOAL_BYTES)),
        tenant: redactor.label(&identity.tenant),
        task: (identity.task != id).then(|| redactor.label(&identity.task)),
        user: identity.user.as_deref().map(|user| redactor.label(user)),
        thread: identity.thread.as_deref().map(|thread| redactor.label(thread)),
        labels: BTreeMap::new(),
        owner: identity.owner(),
        request: None,
        token: None,
        above: None,
        served: false,
        follows: false,
        started_at,
    }
}

/// A user may have chosen the value, and must not rub out a name or an instruction with it.
fn check_are_secrets(credentials: &RunCredentials, start: &Start) -> Result<()> {
    if credentials.is_empty() {
        return Ok(());
    }
    let mut fixed = json::to_value(start);
    // The user may well paste it into these.
    for said in ["goal", "history", "call", "labels"] {
        fixed[said].take();
    }
    fixed["brief"]["goal"].take();
    if credentials.are_in(&fixed) {
        return Err(bad_input!(
            "a credential is also in the run's names, context, plan, instructions, tools or limits, so it is no secret"
        ));
    }
    Ok(())
}

impl Environment {
    fn sealed_credentials(&self, run_id: &str) -> Option<Redacted<Vec<u8>>> {
        self.redactor.seal(&self.credentials, &Sealed::Credentials(run_id).place())
    }

    /// A run that is one call has no agent.
    pub async fn begin(
        &self,
        id: &str,
        start: impl Into<Arc<Start>>,
        agent: Option<&LinkedAgent>,
    ) -> Result<Stopped, RunError> {
        let (redactor, start): (_, Arc<Start>) = (&self.redactor, start.into());
        if !start.attachments.is_empty() && !agent.is_some_and(LinkedAgent::sees_attachments) {
            let why =
                "only an agent that is built against bulkhead:agent@0.2.0 can see attachments";
            return Err(Error::Input(why.to_owned()).into());
        }
        let record = Record::from(start.clone());
        // The agent gets what is recorded, which is without known secrets.
        let clean = redactor.scrubber().clean(&record);
        if clean.has_changed {
            check_are_secrets(&self.credentials, &start)?;
        }
        let start: Arc<Start> = journal::as_recorded(record.clone(), Some(&clean))?;
        let (_place, patience) = self.wait_for_turn(&start, None).await?;
        let mut writer = Writer::new(id, &start.identity.tenant, redactor.clone(), None);
        let first = writer.append(0, &record, &clean);
        let mut stored = std::collections::HashSet::new();
        for attachment in self.attachments.iter().filter(|it| stored.insert(&it.reference.id)) {
            let record = attachment.clone().into();
            writer.append(0, &record, &redactor.scrubber().clean(&record));
        }
        let label = |(name, value): (&String, &String)| (name.clone(), redactor.label(value));
        let listing = NewRun {
            agent_digest: agent.map(|agent| agent.wasm.digest.to_string()),
            eval_case: start.eval_case.as_deref().map(|case| redactor.label(case)),
            labels: start.labels.iter().map(label).collect(),
            request: self.request,
            token: self.token,
            above: start.parent.as_ref().map(|it| (it.run_id.clone(), it.root.clone())),
            served: self.served,
            follows: self.follows,
            ..listing(id, &start.agent.name, &start.goal, &start.identity, first.at, redactor)
        };
        let account = self.account(&start);
        // Its root has been counted.
        let admission = account
            .clone()
            .filter(|_| start.parent.is_none())
            .map(|account| Admission { account, turns_away: self.served });
        let batch = Batch { credentials: self.sealed_credentials(id), ..writer.take_batch() };
        let mut lease = self.store.begin_run(listing, admission, batch, patience).await?;
        let overrun = lease.overrun.take();
        let (budget, cursor) =
            (Budget::new(start.limits.clone(), Spent::default()), Cursor::new([first], false)?);
        let run = self.context(
            id,
            &start,
            budget,
            cursor,
            Recorder { writer, lease, account, meter: self.control.meter.clone() },
        );
        run.journal.reporter.said(0, || Some(start.clone().into()));
        Ok(match overrun {
            Some(overrun) => self.end(&start, &run.journal, overrun.breach.into()).await?,
            None => self.drive(&start, agent, run).await?,
        })
    }

    fn account(&self, start: &Start) -> Option<Account> {
        self.budgets.clone().map(|budgets| Account { budgets, owner: start.identity.owner() })
    }

    /// Goes on with `stored`, whose originals are `recording`, after adding what was `said`.
    pub async fn proceed(
        &self,
        stored: &StoredRun,
        recording: Recording,
        agent: Option<&LinkedAgent>,
        said: (Record, Continuation),
    ) -> Result<Stopped, RunError> {
        let (id, fresh) = (&stored.summary.run_id, said.1.fresh_credentials()?);
        let open = |sealed| self.redactor.unseal(sealed, &Sealed::Credentials(id).place());
        let kept = match stored.credentials.as_deref().map(open) {
            Some(None) if fresh.is_empty() => {
                return Err(bad_input!(
                    "the sealing key does not open the credentials of run {id}. Give them again"
                )
                .into());
            }
            kept => kept.flatten().unwrap_or_default(),
        };
        check_are_secrets(fresh, &*recording.start()?)?;
        let own = self.clone().with_credentials(kept.renewed(fresh))?;
        Box::pin(own.take_up(stored, recording, agent, said)).await
    }

    async fn take_up(
        &self,
        stored: &StoredRun,
        recording: Recording,
        agent: Option<&LinkedAgent>,
        (mut said, continuation): (Record, Continuation),
    ) -> Result<Stopped, RunError> {
        let entered = self.check_said(&recording, &mut said, &continuation).await?;
        let (start, occasion) = (recording.start()?, continuation.occasion());
        let lost = recording.outage().map_or(Duration::ZERO, |outage| outage.took);
        let spent = Spent { active: stored.spent.active.saturating_sub(lost), ..stored.spent };
        let Recording { id, lines, .. } = recording;
        let (_place, patience) = self.wait_for_turn(&start, continuation.slot).await?;

        let clean = self.redactor.scrubber().clean(&said);
        let mut writer =
            Writer::new(&id, &start.identity.tenant, self.redactor.clone(), Some(stored));
        let shown = writer.append(stored.summary.steps, &said, &clean);
        let cursor =
            Cursor::new(lines.into_iter().chain([shown.with(clean.text().clone())]), false)?;
        let credentials = self.sealed_credentials(&id);
        let first = Batch {
            spent,
            entered,
            credentials,
            answer_key: continuation.request,
            sync: true,
            ..writer.take_batch()
        };
        let lease = self.store.take_over(stored, self.served, occasion, first, patience).await?;
        if stored.records.last().is_some_and(|last| last.kind != EventType::Stop) {
            self.control.meter.takeovers.inc();
            self.observer.as_ref().inspect(|tell| tell(Progress::TakenOver { run_id: &id }));
        }
        let budget = Budget::new(start.limits.clone(), spent);
        let run = self.context(
            &id,
            &start,
            budget,
            cursor,
            Recorder {
                writer,
                lease,
                account: self.account(&start),
                meter: self.control.meter.clone(),
            },
        );
        run.journal.reporter.event(&shown);
        run.journal.reporter.said(shown.seq, || shown.with(clean.text().clone()).record().ok());
        Ok(self.drive(&start, agent, run).await?)
    }

    /// Also gives what is left of the time that it may wait, for the store and other processes' turns.
    async fn wait_for_turn(
        &self,
        start: &Start,
        slot: Option<Slot>,
    ) -> Result<(Option<Place<'_>>, Patience), RunError> {
        let (Control { capacity, interrupted, .. }, identity) = (&*self.control, &start.identity);
        let time = if slot.is_some() { RESUME_PATIENCE } else { start.limits.timeout_s.0 };
        let patience = Patience { stop: Some(interrupted.clone()), ..Patience::of(time) };
        // A child goes on in its root's place.
        if start.parent.is_some() {
            return Ok((None, patience.at_least(RESUME_PATIENCE)));
        }
        let takes_turns =
            identity.thread.is_some() && start.eval_case.is_none() && start.call.is_none();
        let mut place = capacity.admit(takes_turns.then(|| identity.owner()), slot)?;
        tokio::select! {
            biased;
            reached = place.reach_the_front() => reached?,
            () = interrupted.cancelled() => return Err(Error::told_to_stop().into()),
            () = tokio::time::sleep_until(patience.until.into()) => return Err(Error::thread_is_busy().into()),
        }
        Ok((Some(place), patience.at_least(RESUME_PATIENCE)))
    }

    fn context(
        &self,
        id: &str,
        start: &Start,
        budget: Budget,
        cursor: Cursor,
        recorder: Recorder,
    ) -> Arc<RunContext> {
        let is_overtaken = recorder.lease.is_overtaken
            || self.inherited.as_ref().is_some_and(|it| it.is_overtaken);
        let is_denied =
            self.tools.policy.denies_memory_writes() || !start.identity.may_call(MEMORY_WRITE);
        let outside = Outside {
            own_writes: match (is_denied, is_overtaken) {
                (true, _) => OwnWrites::Denied,
                (_, true) => OwnWrites::Quarantined,
                _ => OwnWrites::Allowed,
            },
            is_overtaken,
            account: recorder.account.clone(),
            store: self.store.clone(),
            model: self.model.clone(),
            planner: self.planner.clone(),
            retrieval: self.retrieval.clone(),
            given_turns: self.given_turns.clone(),
            parent: start.parent.clone(),
        };
        let (observer, scrubber) = (self.observer.clone(), self.redactor.scrubber().clone());
        let reporter = Reporter::new(id, observer, self.follower.clone(), scrubber);
        reporter.accepted();
        let journal = Journal::new(reporter, budget, cursor, Some(recorder), self.redactor.clone());
        let journal = journal.under(self.inherited.as_ref().map(|it| it.writing.clone()));
        let context = RunContext::new(journal, start.identity.clone(), Some(outside));
        Arc::new(RunContext { credentials: self.credentials.clone(), ..context })
    }

    async fn drive(
        &self,
        start: &Start,
        agent: Option<&LinkedAgent>,
        run: Arc<RunContext>,
    ) -> Result<Stopped> {
        let (journal, _under_way) = (&run.journal, self.control.meter.under_way());
        let mut stop = tokio::select! {
            biased;
            stop = self.control.stop_for(journal, Some(&self.store)) => stop,
            Ok(stop) | Err(stop) = Box::pin(Driver::new(&run, start, Some((&self.tools, self))).steps(agent)) => stop,
        };
        // A run that did not get as far as before has not ended, and must stay open to `resume`.
        if !journal.is_live()
            && !matches!(stop.reason, StopReason::Interrupted | StopReason::Cancelled)
        {
            let why = stop.why.unwrap_or_default();
            stop = Stop::new(StopReason::Interrupted, format!("while catching up, {why}"));
        }
        self.end(start, journal, stop).await
    }

    async fn end(&self, start: &Start, journal: &Journal, stop: Stop) -> Result<Stopped> {
        Ending { start, webhooks: &self.webhooks }
            .store(journal, stop, self.control.interrupted.clone())
            .await
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::base::manifest::Limits;
    use crate::base::secret::SealingKey;
    use crate::run::control::Cancellation;
    use crate::run::view::new_run_id;
    use crate::storage::journal::Follower;
    use crate::storage::record::{Resumed, ToolStarted};
    use crate::storage::store::{DEFAULT_LEASE, Location, Store};

    async fn live_journal() -> (tempfile::TempDir, Store, Journal) {
        let folder = tempfile::tempdir().unwrap();
        let store =
            Store::open(&Location::Folder(folder.path().into()), DEFAULT_LEASE).await.unwrap();
        let redactor =
            Arc::new(Redactor::new(Arc::default(), Arc::default(), SealingKey::throwaway()));
        let (id, patience) = (new_run_id(), Patience::of(Duration::from_secs(15)));
        let new = listing(&id, "agent", "goal", &Identity::default(), Timestamp::now(), &redactor);
        let lease = store.begin_run(new, None, Batch::default(), patience).await.unwrap();
        let recorder = Recorder {
            writer: Writer::new(&id, "t", redactor.clone(), None),
            lease,
            account: None,
            meter: Arc::default(),
        };
        let reporter = Reporter::new(&id, None, Follower::default(), Arc::default());
        let budget = Budget::new(Limits::default(), Spent::default());
        let journal = Journal::new(reporter, budget, Cursor::default(), Some(recorder), redactor);
        (folder, store, journal)
    }

    #[tokio::test]
    async fn only_an_operator_cancels_a_run_that_is_driven_with_a_write_in_doubt() {
        let ((_folder, store, journal), control) = (live_journal().await, Control::default());
        let started = serde_json::json!({ "callId": "call_1", "tool": "pay" });
        journal.note(1, None, serde_json::from_value::<ToolStarted>(started).unwrap());
        let mut stop = Box::pin(control.stop_for(&journal, Some(&store)));
        assert!((&mut stop).now_or_never().is_none());
        for (spares_a_doubt, stops) in [(true, false), (false, true)] {
            let cancellation =
                Cancellation { stop: Stop::plain(StopReason::Cancelled), spares_a_doubt };
            assert!(control.cancel(&journal.run_id, cancellation));
            assert_eq!((&mut stop).now_or_never().is_some(), stops);
        }
    }

    #[tokio::test]
    async fn a_commit_with_nothing_new_waits_for_those_before_it() {
        let (_folder, store, journal) = live_journal().await;
        journal.note(0, None, Resumed { by: None, retry_from: None });
        let release = store.stall();
        assert!(journal.commit().now_or_never().is_none());
        assert!(journal.commit().now_or_never().is_none());
        drop(release);
        journal.commit().await.unwrap();
    }
}
