//! The sandbox of an MCP server's process: bubblewrap's namespaces, with only what the manifest grants in them.

mod authority;
mod filter;
mod network;
mod packages;
mod programs;
mod proxy;
mod start;
mod view;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use proxy::Proxy;
pub use start::Fenced;

use super::find_program;
use crate::base::error::{Error, Result, bad_input};
use crate::base::manifest::ToolSection;
use crate::services::capability::{Folder, Routes};
use crate::services::tool::Loader;
use network::Ways;
use packages::Package;
use view::View;

const DEFAULT_MEMORY_MIB: u64 = 4096;
const DEFAULT_THREADS: u64 = 512;

pub struct Fence {
    bwrap: PathBuf,
    /// What runs inside.
    command: Vec<OsString>,
    folder: PathBuf,
    view: View,
    /// Absent for a download, which has the machine's own network.
    ways: Option<Arc<Ways>>,
    memory_mib: u64,
    threads: Option<u64>,
}

/// The memory of each process in MiB, and how many threads there may be, where the kernel can hold the child to that.
pub fn limits(section: &ToolSection) -> (u64, Option<u64>) {
    let kernel = rustix::system::uname();
    let mut numbers =
        kernel.release().to_str().unwrap_or_default().split('.').map(str::parse::<u32>);
    let version = [(); 2].map(|()| numbers.next().and_then(Result::ok).unwrap_or_default());
    // Before that, the count is of all the user's processes. Root is never counted.
    let is_counted = version >= [5, 14] && !rustix::process::getuid().is_root();
    let threads = section.max_threads.map_or(DEFAULT_THREADS, |it| it.get().into());
    (
        section.max_memory_mib.map_or(DEFAULT_MEMORY_MIB, |it| it.get().into()),
        is_counted.then_some(threads),
    )
}

fn cannot(why: impl std::fmt::Display) -> Error {
    bad_input!("the sandbox can't be set up, so the server was not started: {why}")
}

impl Fence {
    /// With nothing in it but the system.
    fn empty(loader: &Loader, section: &ToolSection, folder: &Path) -> Result<Self> {
        let bwrap = find_program("bwrap", folder, std::env::var_os("PATH"))
            .ok_or_else(|| cannot("`bwrap` is not on the PATH. Install bubblewrap"))?;
        let (memory_mib, threads) = limits(section);
        let view = View::of_the_system(loader.manifest, folder, &loader.protected)?;
        Ok(Self {
            bwrap,
            command: Vec::new(),
            folder: folder.to_owned(),
            view,
            ways: None,
            memory_mib,
            threads,
        })
    }

    /// `search` is the child's `PATH`.
    pub async fn new(
        loader: &Loader<'_>,
        section: &ToolSection,
        (command, folder): (&[String], &Path),
        search: Option<OsString>,
    ) -> Result<Self> {
        let mut fence = Self::empty(loader, section, folder)?;
        for grant in &section.dirs {
            fence.view.grant(&Folder::new(loader.manifest, grant, &loader.protected)?)?;
        }
        let routes = Routes::new(loader.manifest, section, &loader.keys)?;
        fence.ways = Some(Arc::new(Ways::new(routes, &section.tcp).map_err(Error::Input)?));
        let (program, arguments) = if let Some(package) =
            Package::named_by(command).map_err(Error::Input)?
        {
            (package.show_in(&mut fence.view, loader, search.as_deref())?, package.arguments)
        } else {
            let missing = || {
                bad_input!(
                    "the MCP server `{}` can't be started: there is no such program",
                    command.join(" ")
                )
            };
            let program = find_program(&command[0], folder, search.clone()).ok_or_else(missing)?;
            fence.view.show_program(&program, search.as_deref());
            (program, &command[1..])
        };
        for word in arguments {
            for name in [&**word].into_iter().chain(word.split_once('=').map(|it| it.1)) {
                fence.view.show_named(&folder.join(name));
                warn_of_keys_in(loader, &folder.join(name));
            }
        }
        // So that a machine which can't do it is not taken for a server that is down.
        fence.command = ["/bin/sh", "-c", ":"].map(Into::into).into();
        fence.run(Vec::new()).await.map_err(|why| {
            cannot(format!("{why}. It needs bubblewrap 0.8 or later, and a machine that lets a user make namespaces"))
        })?;
        fence.command =
            [program.into()].into_iter().chain(arguments.iter().map(Into::into)).collect();
        Ok(fence)
    }

    /// Installs the package that the command names. Returns whether it names one.
    pub async fn fetch(
        loader: &Loader<'_>,
        section: &ToolSection,
        command: &[String],
        folder: &Path,
    ) -> Result<bool> {
        let Some(package) = Package::named_by(command).map_err(Error::Input)? else {
            return Ok(false);
        };
        let mut fence = Self::empty(loader, section, folder)?;
        let staged = package.stage(loader)?;
        let settings;
        (fence.command, settings) =
            package.installer(&mut fence.view, loader.manifest, (folder, staged.path()))?;
        let failed = |why| bad_input!("`{}` could not be fetched: {why}", command.join(" "));
        fence.run(settings).await.map_err(failed)?;
        package.keep(loader, staged).map(|()| true)
    }

    pub fn has_a_proxy(&self) -> bool {
        self.ways.as_ref().is_some_and(|it| it.has_http())
    }
}

/// Such as a `.env` that the command names.
fn warn_of_keys_in(loader: &Loader<'_>, file: &Path) {
    let bytes = file.is_file().then(|| crate::base::files::read_bytes(file, 1).ok()).flatten();
    if bytes.is_some_and(|it| loader.scrubber.bytes(&it) != it) {
        loader.warn(&format!(
            "{} holds one of the host's keys, and the sandboxed server whose command names it can read it",
            file.display()
        ));
    }
}
