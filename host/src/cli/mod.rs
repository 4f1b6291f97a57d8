//! The `bulkhead` command. It only translates between a terminal and the library.

mod args;
mod eval;
mod memory;
mod prompt;
mod report;
mod running;
mod screen;
mod text;
mod timeline;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{CommandFactory, Parser};
use serde::Serialize;

use crate::{Continuation, Error, Host, HostBuilder, Manifest, Result, RunRef};
use args::{Cli, Command, Common, RunArgs, RunsCommand};
use screen::Screen;

#[derive(Clone, Copy)]
enum Exit {
    Success = 0,
    Stopped = 1,
    BadInput = 2,
    NotGranted = 3,
    Waiting = 4,
}

struct App {
    host: Host,
    screen: Arc<Screen>,
    common: Common,
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let screen = Arc::new(Screen::new(!cli.common.json));
    // One run needs one thread, and starts sooner without the others.
    let mut runtime = match cli.command {
        Some(Command::Eval(_)) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let outcome = match runtime.enable_all().build() {
        Ok(runtime) => {
            let outcome = runtime.block_on(execute(cli, screen.clone()));
            // A guest may have left a thread blocked on a file, and a prompt may still be reading.
            runtime.shutdown_background();
            outcome
        }
        Err(cause) => Err(Error::Host(format!("can't start: {cause}"))),
    };
    screen.stop_waiting();
    let exit = outcome.unwrap_or_else(|error| {
        screen.tell(&format!("error: {}", text::lines(&error.to_string())));
        match error {
            Error::Input(_) => Exit::BadInput,
            Error::NotGranted(_) => Exit::NotGranted,
            Error::Host(_) => Exit::Stopped,
        }
    });
    ExitCode::from(exit as u8)
}

async fn execute(Cli { command, run, common }: Cli, screen: Arc<Screen>) -> Result<Exit> {
    let command = match command {
        None => {
            check_is_no_command(run.guest.as_deref())?;
            Command::Run(run)
        }
        Some(_) if run != RunArgs::default() => {
            return Err(Error::Input("put a command's own arguments after its name".to_owned()));
        }
        Some(command) => command,
    };
    let mut app = App::open(common, screen)?;
    if let Some(run) = command.continued_run().filter(|_| app.common.manifest.is_none()) {
        app = app.for_run(run).await?;
    }
    app.execute(command).await.map_err(|error| match error {
        Error::Input(message) => Error::Input(app.host.scrub(&message)),
        Error::NotGranted(message) => Error::NotGranted(app.host.scrub(&message)),
        Error::Host(message) => Error::Host(app.host.scrub(&message)),
    })
}

/// With no command, the first word is a guest's path. A bare word is more likely a mistyped command.
fn check_is_no_command(guest: Option<&Path>) -> Result<()> {
    let Some(word) = guest
        .filter(|path| !path.exists())
        .and_then(Path::to_str)
        .filter(|word| !word.contains(['.', '/', '\\']))
    else {
        return Ok(());
    };
    let cli = Cli::command();
    let fix = if word.contains(' ') {
        "To give a goal, put --goal before it".to_owned()
    } else {
        crate::names::suggest(word, cli.get_subcommands().map(clap::Command::get_name))
    };
    Err(Error::Input(format!("`{word}` is neither a command nor a file. {fix}")))
}

impl App {
    fn open(common: Common, screen: Arc<Screen>) -> Result<Self> {
        let default = Path::new(Manifest::FILE_NAME);
        let manifest = common.manifest.as_deref().or(default.exists().then_some(default));
        let manifest = manifest.map(Manifest::load).transpose()?.unwrap_or_default();
        let observer = screen.clone();
        let builder = Host::builder(manifest).observer(move |progress| observer.observe(progress));
        let host = common.store.iter().fold(builder, HostBuilder::store).build()?;
        Ok(Self { host, screen, common })
    }

    /// With the manifest that the run was started with, and not whichever is in this folder.
    async fn for_run(self, run: &str) -> Result<Self> {
        let run = self.host.trace(&RunRef::Stored(run.to_owned())).await?;
        match run.manifest.filter(|path| path != Manifest::FILE_NAME) {
            None => Ok(self),
            Some(path) if Path::new(&path).exists() => {
                Self::open(Common { manifest: Some(path.into()), ..self.common }, self.screen)
            }
            Some(path) => Err(Error::Input(format!(
                "run {} was started with {path}, which is not here. Name it with --manifest",
                run.run_id
            ))),
        }
    }

    async fn execute(&self, command: Command) -> Result<Exit> {
        let host = &self.host;
        match command {
            Command::Run(args) => return self.run(args).await,
            Command::Eval(args) => return self.eval(*args).await,
            Command::Approve(args) => return self.decide(Continuation::approve(), args).await,
            Command::Deny(args) => return self.decide(Continuation::deny(), args).await,
            Command::Resolve { decide, happened, .. } => {
                return self.decide(Continuation::resolve(happened), decide).await;
            }
            Command::Answer { held, text } => {
                return self.proceed(Continuation::answer(text), held).await;
            }
            Command::Resume { run } => {
                return self
                    .proceed(Continuation::resume(), args::Held { run, call: None, by: None })
                    .await;
            }
            Command::Replay { run, with } => {
                self.screen.waiting("replaying");
                let replay = match with {
                    Some(agent) => host.replay_with(&locate(run), agent).await?,
                    None => host.replay(&locate(run)).await?,
                };
                self.show(&replay, report::replay)?;
                return Ok(if replay.identical { Exit::Success } else { Exit::Stopped });
            }
            Command::Inspect { guest } => {
                self.show(&host.inspect(guest).await?, report::inspection)?;
            }
            Command::Runs { command: Some(RunsCommand::Delete { run }), .. } => {
                let id = host.delete_run(&run).await?;
                self.show(&serde_json::json!({ "deleted": id }), |_| format!("deleted run {id}"))?;
            }
            Command::Prune { dry_run } => {
                self.screen.waiting("pruning");
                self.show(
                    &if dry_run { host.prune_dry_run().await? } else { host.prune().await? },
                    report::pruned,
                )?;
            }
            Command::Runs { command: None, limit } => {
                let limit = limit.unwrap_or(if self.common.json {
                    usize::MAX
                } else {
                    report::RUNS_LISTED
                });
                self.show(&host.runs(limit).await?, |runs| report::runs(runs, limit))?;
            }
            Command::Trace { run, unmask } => {
                let place = locate(run);
                let run = if unmask {
                    host.trace_unmasked(&place).await?
                } else {
                    host.trace(&place).await?
                };
                let commands = (matches!(place, RunRef::Stored(_)) && run.eval_case.is_none())
                    .then_some(&self.common);
                self.show(&run, |run| timeline::whole(run) + &report::outcome(run, commands))?;
            }
            Command::Export { run, output, with_originals } => {
                let exported = if with_originals {
                    host.export_with_originals(&run, output).await?
                } else {
                    host.export(&run, output).await?
                };
                self.show(&exported, report::exported)?;
            }
            Command::Memory { command, tenant } => self.memory(command, &tenant).await?,
        }
        Ok(Exit::Success)
    }

    fn show<T: Serialize>(&self, result: &T, for_people: impl FnOnce(&T) -> String) -> Result<()> {
        let text = if self.common.json {
            serde_json::to_string(result).map(|json| text::json(&json))
        } else {
            Ok(for_people(result))
        };
        let printed = text.map_err(Into::into).and_then(|text| self.screen.print(&text));
        printed.map_err(|cause| Error::Host(format!("can't print the result: {cause}")))
    }
}

/// A run's id has no dot or slash, so a name with one is meant as a file even if there is none.
fn locate(name: String) -> RunRef {
    if Path::new(&name).is_file() || name.contains(['.', '/', '\\']) {
        RunRef::Bundle(name.into())
    } else {
        RunRef::Stored(name)
    }
}
