//! The commands that drive a run.

use std::sync::Arc;

use tokio::sync::Notify;

use super::args::{Decide, Held, RunArgs};
use super::{App, Exit, prompt, report};
use crate::{Continuation, Host, Result, Run, RunOptions, StopReason};

/// What a shell reports for a process that Ctrl-C killed.
const KILLED: i32 = 130;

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

        let options = maybe(RunOptions::default(), args.goal, RunOptions::goal);
        let options = maybe(options, args.tenant, RunOptions::tenant);
        let options = maybe(options, args.task, RunOptions::task);
        let options = maybe(options, args.user, RunOptions::user);
        self.see_through(self.host.run(&agent, options)).await
    }

    pub(super) async fn decide(&self, continuation: Continuation, args: Decide) -> Result<Exit> {
        self.proceed(maybe(continuation, args.reason, Continuation::reason), args.held).await
    }

    pub(super) async fn proceed(&self, continuation: Continuation, held: Held) -> Result<Exit> {
        let continuation = maybe(continuation, held.call, Continuation::call);
        let continuation = maybe(continuation, held.by.or_else(login_name), Continuation::by);
        self.see_through(self.host.proceed(&held.run, continuation)).await
    }

    /// Prints the run's outcome. On a terminal, a person may decide on the spot, and the run goes on.
    async fn see_through(&self, running: impl Future<Output = Result<Run>>) -> Result<Exit> {
        let interrupted = interrupt_on_signal(self.host.clone());
        let mut run = running.await?;
        loop {
            self.show(&run, |run| report::outcome(run, Some(&self.common)))?;
            let Some(waiting) =
                run.waiting.first().filter(|_| !self.common.json && prompt::is_possible())
            else {
                break;
            };
            let decided = tokio::select! {
                decided = prompt::ask(waiting.clone()) => decided,
                () = interrupted.notified() => None,
            };
            let Some(decided) = decided else { break };
            run = self
                .host
                .proceed(
                    &run.run_id,
                    maybe(decided.call(&waiting.call_id), login_name(), Continuation::by),
                )
                .await?;
        }
        Ok(match run.stop_reason {
            Some(StopReason::Success) => Exit::Success,
            Some(StopReason::Blocked) => Exit::Waiting,
            _ => Exit::Stopped,
        })
    }
}

fn login_name() -> Option<String> {
    ["USER", "LOGNAME", "USERNAME"].into_iter().find_map(|variable| std::env::var(variable).ok())
}

/// The first signal stops the run with a named reason. A second one ends the process at once.
pub fn interrupt_on_signal(host: Host) -> Arc<Notify> {
    let interrupted = Arc::new(Notify::new());
    let notify = interrupted.clone();
    // Where signals can't be caught, they kill the process, and the run shows as interrupted all the same.
    if let Ok(mut signals) = Signals::listen() {
        tokio::spawn(async move {
            signals.next().await;
            host.interrupt();
            notify.notify_one();
            signals.next().await;
            std::process::exit(KILLED);
        });
    }
    interrupted
}

#[cfg(unix)]
struct Signals([tokio::signal::unix::Signal; 2]);

#[cfg(unix)]
impl Signals {
    fn listen() -> std::io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => (),
            _ = terminate.recv() => (),
        }
    }
}

#[cfg(windows)]
struct Signals(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    fn listen() -> std::io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    async fn next(&mut self) {
        self.0.recv().await;
    }
}
