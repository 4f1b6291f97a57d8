//! The commands that drive a run.

use tokio_util::sync::CancellationToken;

use super::args::{ApproveArgs, Decide, RunArgs, WaitArgs};
use super::{App, Exit, prompt, report, signals};
use crate::{Continuation, Plan, Result, Run, RunOptions};

/// Applies `set` if there is a value.
fn maybe<B, V>(builder: B, value: Option<V>, set: impl FnOnce(B, V) -> B) -> B {
    match value {
        Some(value) => set(builder, value),
        None => builder,
    }
}

impl App {
    pub(super) async fn run(&self, args: RunArgs) -> Result<Exit> {
        let agent = self.host.agent(args.grants.for_agent(args.guest)).await?;

        let options = maybe(
            maybe(args.whose.into(), args.goal, RunOptions::goal),
            args.thread,
            RunOptions::thread,
        );
        let options = maybe(options, args.plan.map(Plan::load).transpose()?, RunOptions::plan);
        let options = args.attach.iter().try_fold(options, |it, file| {
            crate::Attachment::load(file).map(|file| it.attach(file))
        })?;
        Box::pin(self.see_through(Box::pin(self.host.run(&agent, options)))).await
    }

    pub(super) async fn approve(&self, args: ApproveArgs) -> Result<Exit> {
        let approval = maybe(Continuation::approve(), args.hold, Continuation::hold);
        let approval =
            args.set.into_iter().fold(approval, |it, (name, typed)| it.set_typed(name, typed));
        self.decide(
            if args.accept_changes { approval.accept_changes() } else { approval },
            args.decide,
        )
        .await
    }

    pub(super) async fn decide(&self, continuation: Continuation, args: Decide) -> Result<Exit> {
        self.proceed(maybe(continuation, args.reason, Continuation::reason), args.held).await
    }

    pub(super) async fn proceed(&self, continuation: Continuation, held: WaitArgs) -> Result<Exit> {
        let continuation = held
            .credentials
            .credential
            .into_iter()
            .fold(continuation, |it, (name, value)| it.credential(name, value));
        let continuation = maybe(continuation, held.call, Continuation::call);
        let continuation = maybe(continuation, held.by.or_else(login_name), Continuation::by);
        Box::pin(self.see_through(Box::pin(self.host.proceed(&held.run, continuation)))).await
    }

    pub(super) async fn cancel(&self, run: &str, reason: Option<String>) -> Result<()> {
        let cancel = maybe(
            maybe(Continuation::cancel(), reason, Continuation::reason),
            login_name(),
            Continuation::by,
        );
        self.show(&self.host.proceed(run, cancel).await?, |run| {
            report::outcome(run, None).trim_start().to_owned()
        })
    }

    /// What a person at the terminal says to the first thing that the run waits for.
    pub(super) async fn ask_about(
        &self,
        run: &Run,
        interrupted: &CancellationToken,
    ) -> Option<Continuation> {
        let waiting = run.waiting.first().filter(|_| !self.common.json && prompt::is_possible())?;
        let decided = interrupted.run_until_cancelled(prompt::ask(waiting.clone())).await??;
        Some(maybe(decided.call(&waiting.call_id), login_name(), Continuation::by))
    }

    /// Prints the run's outcome. On a terminal, a person may decide on the spot, and the run goes on.
    async fn see_through(&self, running: impl Future<Output = Result<Run>>) -> Result<Exit> {
        let interrupted = signals::interrupt_on_signal(&self.host);
        let mut run = running.await?;
        loop {
            self.show(&run, |run| report::outcome(run, Some(&self.common)))?;
            let Some(decided) = self.ask_about(&run, &interrupted).await else { break };
            run = self.host.proceed(&run.run_id, decided).await?;
        }
        Ok(Exit::of(run.stop_reason))
    }
}

pub(super) fn login_name() -> Option<String> {
    let named = |variable| std::env::var(variable).ok().filter(|it| !it.trim().is_empty());
    ["USER", "LOGNAME", "USERNAME"].into_iter().find_map(named).or_else(|| whoami::username().ok())
}
