//! Deciding on the spot. An empty line leaves the run waiting.

use std::io::{IsTerminal, stderr, stdin, stdout};

use crate::frontend::present::text;
use crate::{Continuation, WaitKind, Waiting};

/// The call is printed on stdout, so that must be in view too.
pub fn is_possible() -> bool {
    can_ask() && stdout().is_terminal()
}

pub fn can_ask() -> bool {
    stdin().is_terminal() && stderr().is_terminal()
}

pub fn confirm(question: &str) -> bool {
    read(&format!("{question} [y/N] "))
        .is_some_and(|word| ["y", "yes"].contains(&&*word.to_lowercase()))
}

pub fn confirm_forgetting() -> crate::Result<()> {
    let refused = || crate::Error::Input("nothing was forgotten".to_owned());
    confirm("This can't be undone. Forget?").then_some(()).ok_or_else(refused)
}

/// The next line of a conversation. None at the end of the input.
pub async fn next_turn() -> Option<std::io::Result<String>> {
    if can_ask() {
        eprint!("you> ");
    }
    tokio::task::spawn_blocking(|| stdin().lines().next()).await.ok()?
}

pub async fn ask(waiting: Waiting) -> Option<Continuation> {
    tokio::task::spawn_blocking(move || ask_blocking(&waiting)).await.ok()?
}

fn ask_blocking(waiting: &Waiting) -> Option<Continuation> {
    let call = text::line(&waiting.call_id);
    match waiting.kind {
        WaitKind::Question => {
            read("\nYour answer (Enter to leave it for later): ").map(Continuation::answer)
        }
        WaitKind::InDoubt => {
            yes_or_no(&format!("Did {call} take effect?")).map(Continuation::resolve)
        }
        WaitKind::Approval if yes_or_no(&format!("Approve {call}?"))? => {
            Some(waiting.hold.into_iter().fold(Continuation::approve(), Continuation::hold))
        }
        WaitKind::Approval => Some(match read("Tell the agent why (optional): ") {
            Some(reason) => Continuation::deny().reason(reason),
            None => Continuation::deny(),
        }),
        _ => None,
    }
}

fn yes_or_no(question: &str) -> Option<bool> {
    let prompt = format!("\n{question} [y]es, [n]o, or Enter to leave it for later: ");
    std::iter::from_fn(|| read(&prompt)).find_map(|word| match word.to_lowercase().as_str() {
        "y" | "yes" => Some(true),
        "n" | "no" => Some(false),
        _ => None,
    })
}

fn read(prompt: &str) -> Option<String> {
    // What was typed before the call was shown is no decision on it.
    #[cfg(unix)]
    let _ = rustix::termios::tcflush(stdin(), rustix::termios::QueueSelector::IFlush);
    eprint!("{prompt}");
    let line = stdin().lines().next()?.ok()?;
    Some(line.trim().to_owned()).filter(|line| !line.is_empty())
}
