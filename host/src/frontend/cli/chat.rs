//! `bulkhead chat`.

use std::sync::Arc;

use parking_lot::Mutex;

use super::args::ChatArgs;
use super::screen::Screen;
use super::{App, Exit, prompt, report, signals};
use crate::frontend::present::text;
use crate::{Error, Follower, Progress, Result, Run, RunOptions};

/// Prints the model's text as it comes.
struct Typist {
    screen: Arc<Screen>,
    /// The number of the reply on the current line, and its text so far.
    current: Mutex<Option<(u32, String)>>,
}

impl Typist {
    fn follower(self: &Arc<Self>) -> Follower {
        let typist = self.clone();
        Follower::new(move |progress| match progress {
            Progress::Text { reply, text, .. } => typist.add(reply, text),
            Progress::TextDropped { reply, .. } => typist.add(reply, " [dropped]"),
            _ => {}
        })
    }

    fn add(&self, reply: u32, piece: &str) {
        let mut current = self.current.lock();
        let ended = current.take_if(|(number, _)| *number != reply).map_or("", |_| "\n");
        let start = if current.is_none() { "agent> " } else { "" };
        current.get_or_insert((reply, String::new())).1.push_str(piece);
        let lines: Vec<String> = piece.split('\n').map(text::line).collect();
        let _ = self.screen.write(&format!("{ended}{start}{}", lines.join("\n     | ")));
    }

    /// Ends the line, and returns what was on it.
    fn finish(&self) -> Option<String> {
        let (_, typed) = self.current.lock().take()?;
        let _ = self.screen.write("\n");
        Some(typed)
    }
}

impl App {
    /// From a pipe, its exit code is that of its worst turn.
    pub(super) async fn chat(&self, args: ChatArgs) -> Result<Exit> {
        let agent = self.host.agent(args.grants.for_agent(args.guest)).await?;
        self.host.prepare(&agent).await?;
        let thread =
            args.thread.unwrap_or_else(|| format!("{:020x}", rand::random::<u128>() >> 48));
        self.screen.share();
        let to_end = if prompt::can_ask() { " Ctrl-D ends it." } else { "" };
        self.screen.tell(&format!(
            "To come back to this conversation, pass --thread {}.{to_end}",
            text::shell_word(&thread)
        ));

        let typist = Arc::new(Typist { screen: self.screen.clone(), current: Mutex::default() });
        let follower = if self.common.json { Follower::default() } else { typist.follower() };
        let options = RunOptions::from(args.whose).thread(thread).followed_by(follower.clone());
        let (interrupted, mut exit) = (signals::interrupt_on_signal(&self.host), Exit::Success);
        while let Some(line) = interrupted.run_until_cancelled(prompt::next_turn()).await.flatten()
        {
            let line = line.map_err(|cause| match cause.kind() {
                std::io::ErrorKind::InvalidData => {
                    Error::Input("the input is not UTF-8 text. Save it as UTF-8".to_owned())
                }
                _ => Error::Input(format!("can't read the input: {cause}")),
            })?;
            if line.trim().is_empty() {
                continue;
            }
            let mut run = self.host.run(&agent, options.clone().goal(line.trim())).await?;
            self.show_turn(&run, &typist)?;
            while let Some(decided) = self.ask_about(&run, &interrupted).await {
                run = self.host.proceed(&run.run_id, decided.followed_by(follower.clone())).await?;
                self.show_turn(&run, &typist)?;
            }
            exit = match (exit, Exit::of(run.stop_reason)) {
                (so_far @ Exit::Stopped, _) | (so_far, Exit::Success) => so_far,
                (_, worse) => worse,
            };
        }
        Ok(if prompt::can_ask() { Exit::Success } else { exit })
    }

    fn show_turn(&self, run: &Run, typist: &Typist) -> Result<()> {
        let typed = typist.finish();
        let Some(answer) = run.answer.as_deref().filter(|_| !self.common.json) else {
            return self.show(run, |run| report::outcome(run, Some(&self.common)));
        };
        if typed.is_none_or(|typed| typed.trim() != answer.trim()) {
            typist.add(0, answer);
            typist.finish();
        }
        report::sources(run).for_each(|line| self.screen.tell(&line));
        Ok(())
    }
}
