//! The `bulkhead` command. It only translates between a terminal and the library.

mod args;
mod chat;
mod eval;
mod grammar;
mod listing;
mod log;
mod memory;
mod project;
mod prompt;
mod report;
mod running;
mod screen;
#[cfg(feature = "servers")]
mod serving;
mod signals;
mod store;
mod timeline;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::{CommandFactory, Parser};
use serde::Serialize;

use crate::{Continuation, Error, Host, HostBuilder, Manifest, Result, RunRef, StopReason};
use args::{Common, RunArgs};
use grammar::{Cli, Command, RunsCommand};
use screen::Screen;
use store::StoreCommand;

#[derive(Clone, Copy)]
enum Exit {
    Success = 0,
    Stopped = 1,
    BadInput = 2,
    NotGranted = 3,
    Waiting = 4,
}

impl Exit {
    fn of(stop: Option<StopReason>) -> Self {
        match stop {
            Some(StopReason::Success) => Self::Success,
            Some(StopReason::Blocked) => Self::Waiting,
            _ => Self::Stopped,
        }
    }
}

struct App {
    host: Host,
    screen: Arc<Screen>,
    common: Common,
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let is_a_server = cli.command.as_ref().is_some_and(Command::is_a_server);
    let shows_runs = !is_a_server && !matches!(cli.command, Some(Command::Chat(_)));
    let screen = Arc::new(Screen::new(
        shows_runs && !cli.common.json,
        cli.command.as_ref().and_then(Command::log_format),
    ));
    // One run needs one thread, and starts sooner without the others.
    let mut runtime = if is_a_server || matches!(cli.command, Some(Command::Eval(_))) {
        tokio::runtime::Builder::new_multi_thread()
    } else {
        tokio::runtime::Builder::new_current_thread()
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
        screen.fail(&error.to_string(), None);
        match error {
            Error::Input(_) | Error::NotFound(_) | Error::Conflict(_) => Exit::BadInput,
            Error::NotGranted(_) => Exit::NotGranted,
            _ => Exit::Stopped,
        }
    });
    screen.flush();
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
    // These make sense with no project, and beside a broken one.
    let manifest = match command {
        Command::Init(_) | Command::Completions { .. } | Command::Schema => None,
        _ => common
            .manifest
            .as_deref()
            .or(Some(Path::new(Manifest::FILE_NAME)).filter(|it| it.exists())),
    };
    let manifest = manifest.map(Manifest::load).transpose()?.unwrap_or_default();
    let observer = screen.clone();
    let builder = Host::builder(manifest).observer(move |progress| observer.observe(progress));
    let builder = match &command {
        Command::Store(StoreCommand::Copy { from, .. }) => builder.store(from),
        _ => common.store.iter().fold(builder, HostBuilder::store),
    };
    let builder = common
        .lease
        .map(|it| Duration::from_secs(it.into()))
        .into_iter()
        .fold(builder, HostBuilder::lease);
    #[cfg(feature = "telemetry")]
    let builder = builder.telemetry_from_env();
    #[cfg(feature = "servers")]
    let builder = match command {
        Command::Serve(_) => serving::with_tokens(builder).servers_may_be_down(),
        _ if command.is_a_server() => serving::with_tokens(builder),
        _ => builder,
    };
    let host = builder.build()?;

    let mut app = App { host, screen, common };
    if let Some(run) = command.continued_run().filter(|_| app.common.manifest.is_none()) {
        let host = app.host.for_run(run).await?;
        app.common.manifest =
            host.manifest().path().filter(|_| !host.is(&app.host)).map(Path::to_owned);
        app.host = host;
    }
    // A run makes a store as a matter of course. For these, a new one most often means the wrong folder.
    let expects_a_store =
        command.is_a_server() || matches!(command, Command::Memory { .. } | Command::Prune { .. });
    if let Some(folder) = app.host.missing_store().filter(|_| expects_a_store) {
        app.screen.warn(&format!(
            "there is no store in {}, so this starts a new one. To use another, pass --store",
            folder.display()
        ));
    }
    let outcome = Box::pin(app.execute(command)).await;
    app.host.shutdown().await;
    outcome.map_err(|error| error.map_message(|message| app.host.scrub(message)))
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
        crate::input::suggest(word, cli.get_subcommands().map(clap::Command::get_name))
    };
    Err(Error::Input(format!("`{word}` is neither a command nor a file. {fix}")))
}

impl App {
    async fn execute(&self, command: Command) -> Result<Exit> {
        let host = &self.host;
        match command {
            Command::Run(args) => return Box::pin(self.run(args)).await,
            Command::Eval(args) => return self.eval(*args).await,
            Command::Approve(args) => return self.approve(args).await,
            Command::Deny(args) => return self.decide(Continuation::deny(), args).await,
            Command::Resolve { decide, happened, .. } => {
                return self.decide(Continuation::resolve(happened), decide).await;
            }
            Command::Answer { held, text } => {
                return self.proceed(Continuation::answer(text), held).await;
            }
            Command::Resume { run, credentials } => {
                return self
                    .proceed(
                        Continuation::resume(),
                        args::WaitArgs { run, call: None, by: None, credentials },
                    )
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
            Command::Cancel { run, reason } => self.cancel(&run, reason).await?,
            Command::Chat(args) => return Box::pin(self.chat(args)).await,
            Command::Init(args) => self.init(&args)?,
            Command::Inspect { guest: Some(guest) } => {
                self.show(&host.inspect(guest).await?, report::inspection)?;
            }
            Command::Inspect { guest: None } => {
                self.show(&host.audit().await?, crate::frontend::present::audit::as_text)?;
            }
            Command::Lock { check } => return self.lock(check).await,
            Command::Fetch => self.fetch().await?,
            Command::Stats(args) => self.stats(args).await?,
            Command::Compare { run } => {
                let run = host.trace(&locate(run)).await?;
                self.show(&run.compare(), |comparison| timeline::compared(&run, comparison))?;
            }
            Command::Forget(args) => self.forget_user(args).await?,
            Command::Store(command) => self.store(command).await?,
            Command::Backup { file } => self.backup(&file).await?,
            #[cfg(feature = "dashboard")]
            Command::Ui(args) => self.ui(args).await?,
            #[cfg(feature = "servers")]
            Command::Serve(args) => self.serve(args).await?,
            #[cfg(feature = "servers")]
            Command::Mcp(args) => self.mcp(args).await?,
            Command::Schema => self.print(Manifest::JSON_SCHEMA)?,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "bulkhead", &mut script);
                self.print(&String::from_utf8_lossy(&script))?;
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
            Command::Runs { command: None, filter } => self.runs(*filter).await?,
            Command::Trace { run, unmask } => self.trace(locate(run), unmask).await?,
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

    async fn trace(&self, place: RunRef, unmask: bool) -> Result<()> {
        let host = &self.host;

        let run =
            if unmask { host.trace_unmasked(&place).await? } else { host.trace(&place).await? };
        let commands = (matches!(place, RunRef::Stored(_))
            && run.eval_case.is_none()
            && run.parent_run_id.is_none())
        .then_some(&self.common);
        let below = if run.child_run_ids.is_empty() {
            Vec::new()
        } else {
            host.traces_below(&place).await?
        };
        let timelines =
            [&run].into_iter().chain(&below).map(timeline::whole).collect::<Vec<_>>().join("\n");
        self.show(&run, |run| timelines + &report::outcome(run, commands))
    }

    fn show<T: Serialize>(&self, result: &T, for_people: impl FnOnce(&T) -> String) -> Result<()> {
        if !self.common.json {
            return self.print(&for_people(result));
        }
        self.screen
            .print_json(result)
            .map_err(|cause| crate::frontend::cannot("print the result", cause))
    }

    fn print(&self, text: &str) -> Result<()> {
        self.screen.print(text).map_err(|cause| crate::frontend::cannot("print the result", cause))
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
