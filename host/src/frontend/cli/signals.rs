//! Ctrl-C and SIGTERM.

use tokio_util::sync::CancellationToken;

use crate::Host;

/// What a shell reports for a process that Ctrl-C killed.
const KILLED: i32 = 130;

/// The first signal stops the host's runs with a named reason.
pub fn interrupt_on_signal(host: &Host) -> CancellationToken {
    let host = host.clone();
    on_signal(move || host.interrupt())
}

/// The first signal calls `first`, and cancels the token. A second one ends the process at once.
pub fn on_signal(first: impl FnOnce() + Send + 'static) -> CancellationToken {
    let signalled = CancellationToken::new();
    // Where signals can't be caught, they kill the process, and its runs show as interrupted all the same.
    if let Ok(mut signals) = Signals::listen() {
        let signalled = signalled.clone();
        tokio::spawn(async move {
            signals.next().await;
            first();
            signalled.cancel();
            signals.next().await;
            std::process::exit(KILLED);
        });
    }
    signalled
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
