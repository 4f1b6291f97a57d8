//! An MCP server's process: a minimal environment, and no life beyond the host's.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::sync::watch;
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};

use super::fence::{Fence, Fenced, Proxy};
use super::find_program;
use crate::base::error::{Result, bad_input};
use crate::base::manifest::{Manifest, ToolSection};
use crate::base::secret::Exposed;
use crate::services::tool::Loader;

/// What the official SDKs pass on, and the locale and the temporary folder.
const INHERITED: &[&str] = &[
    "HOME",
    "LANG",
    "LOGNAME",
    "PATH",
    "SHELL",
    "TERM",
    "TMPDIR",
    "USER",
    "APPDATA",
    "LOCALAPPDATA",
    "PATHEXT",
    "SYSTEMROOT",
    "TEMP",
    "USERPROFILE",
];
/// Lines are kept whole or not at all, since half of a secret is no longer scrubbed.
const KEPT_LINES: usize = 8;
const MAX_LINE_BYTES: usize = 1000;
/// How long to wait for what a dying server is still printing.
const LAST_WORDS: Duration = Duration::from_millis(200);

pub struct Launch {
    program: PathBuf,
    arguments: Vec<String>,
    folder: PathBuf,
    settings: Vec<(String, OsString)>,
    credentials: Vec<Exposed>,
    fence: Option<Fence>,
}

pub struct Process {
    server: Child,
    printed: watch::Receiver<VecDeque<String>>,
    #[cfg(unix)]
    _group: Group,
    fenced: Option<Fenced>,
}

/// Where a server starts.
pub fn folder_of(manifest: &Manifest) -> PathBuf {
    let folder = manifest.resolve(Path::new("."));
    folder.canonicalize().unwrap_or(folder)
}

impl Launch {
    pub async fn new(
        loader: &Loader<'_>,
        command: &[String],
        section: &ToolSection,
    ) -> Result<Self> {
        let (manifest, program) = (loader.manifest, Path::new(&command[0]));
        let (folder, is_sandboxed) = (folder_of(manifest), section.is_sandboxed());
        // A sandbox has a home and a temporary folder of its own.
        let is_kept_back = |name: &str| {
            manifest.secret_variables().any(|it| it.as_str() == name)
                || (is_sandboxed && ["HOME", "TMPDIR", "TEMP"].contains(&name))
        };
        let inherited = INHERITED.iter().filter(|name| !is_kept_back(name));
        let inherited =
            inherited.filter_map(|name| Some(((*name).to_owned(), std::env::var_os(name)?)));
        let set =
            section.set_env.iter().map(|(name, value)| (name.as_str().to_owned(), value.into()));
        let settings: Vec<(String, OsString)> = inherited.chain(set).collect();
        let search = settings.iter().rfind(|it| it.0 == "PATH").map(|it| it.1.clone());
        let credentials =
            section.env.iter().map(|name| loader.credentials.for_process(name, &command[0]));
        let credentials = credentials.collect::<Result<_>>()?;
        let mut fence = None;
        if is_sandboxed {
            fence = Some(Fence::new(loader, section, (command, &folder), search).await?);
        } else if cfg!(unix) && find_program(&command[0], &folder, search).is_none() {
            return Err(bad_input!(
                "the MCP server `{}` can't be started: there is no such program",
                command.join(" ")
            ));
        }
        Ok(Self {
            program: if program.components().count() > 1 {
                folder.join(program)
            } else {
                program.to_owned()
            },
            arguments: command[1..].to_vec(),
            folder,
            settings,
            credentials,
            fence,
        })
    }

    pub fn has_a_proxy(&self) -> bool {
        self.fence.as_ref().is_some_and(Fence::has_a_proxy)
    }

    pub async fn start(&self) -> io::Result<(Process, ChildStdout, ChildStdin)> {
        let (fenced, mut starting) =
            self.fence.as_ref().map(|it| it.command(&self.settings)).transpose()?.unzip();
        let mut command = fenced.unwrap_or_else(|| {
            let mut command = Command::new(&self.program);
            command
                .args(&self.arguments)
                .current_dir(&self.folder)
                .env_clear()
                .envs(self.settings.iter().cloned());
            command
        });
        for credential in &self.credentials {
            credential.give_to(command.as_std_mut());
        }
        #[cfg(unix)]
        command.process_group(0);
        let mut server = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        drop(command);
        #[cfg(unix)]
        let group = Group::of(&server)?;
        let (Some(input), Some(output), Some(errors)) =
            (server.stdin.take(), server.stdout.take(), server.stderr.take())
        else {
            return Err(io::Error::other("it has no pipes"));
        };
        let (keep, printed) = watch::channel(VecDeque::new());
        tokio::spawn(keep_the_end(errors, keep));
        let mut process = Process {
            fenced: None,
            server,
            printed,
            #[cfg(unix)]
            _group: group,
        };
        if let Some(starting) = &mut starting {
            // One that has given up fails its handshake, which then quotes what it printed.
            process.fenced = starting.finish().await?;
        }
        Ok((process, output, input))
    }
}

/// Reads all of it, or a server that logs much would block on a full pipe.
async fn keep_the_end(errors: ChildStderr, keep: watch::Sender<VecDeque<String>>) {
    let codec = AnyDelimiterCodec::new_with_max_length(b"\n".to_vec(), Vec::new(), MAX_LINE_BYTES);
    let (mut lines, mut was_too_long) = (FramedRead::new(errors, codec), false);
    loop {
        match lines.next().await {
            Some(Ok(line)) => keep.send_modify(|kept| {
                kept.push_back(String::from_utf8_lossy(&line).trim().to_owned());
                kept.drain(..kept.len().saturating_sub(KEPT_LINES));
            }),
            Some(Err(tokio_util::codec::AnyDelimiterCodecError::MaxChunkLengthExceeded)) => {
                was_too_long = true;
            }
            // The stream reports an end after each error, and then goes on.
            None if std::mem::take(&mut was_too_long) => {}
            Some(Err(_)) | None => return,
        }
    }
}

impl Process {
    pub async fn last_words(&self) -> String {
        let mut printed = self.printed.clone();
        let _ = tokio::time::timeout(LAST_WORDS, printed.wait_for(|_| false)).await;
        let lines = self.printed.borrow();
        lines
            .iter()
            .map(String::as_str)
            .filter(|line| !line.is_empty())
            .collect::<Vec<_>>()
            .join(" / ")
    }

    pub fn proxy(&self) -> Option<&Proxy> {
        self.fenced.as_ref()?.proxy.as_deref()
    }

    pub async fn ended(&mut self) {
        let _ = self.server.wait().await;
    }
}

/// The server's process group, so that what a launcher such as `npx` starts ends too. A watcher in it waits
/// on a pipe from the host, and so kills the group even when the host itself is killed.
#[cfg(unix)]
struct Group {
    id: rustix::process::Pid,
    _watcher: Child,
}

#[cfg(unix)]
impl Group {
    fn of(server: &Child) -> io::Result<Self> {
        let id = server.id().and_then(|id| rustix::process::Pid::from_raw(id.try_into().ok()?));
        let id = id.ok_or_else(|| io::Error::other("its group has no id"))?;
        let mut watcher = Command::new("/bin/sh");
        watcher.args(["-c", "read _; kill -s KILL 0"]).env_clear().process_group(id.as_raw_pid());
        let watcher =
            watcher.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self { id, _watcher: watcher })
    }
}

#[cfg(unix)]
impl Drop for Group {
    /// The watcher has not been reaped, so the id is still this group's.
    fn drop(&mut self) {
        let _ = rustix::process::kill_process_group(self.id, rustix::process::Signal::KILL);
    }
}
