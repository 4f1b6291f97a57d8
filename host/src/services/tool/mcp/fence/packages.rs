//! A server that `npx` or `uvx` would download. It is installed beforehand, and runs from there with neither.
//!
//! A package's own scripts wrote its folder, so no link in it decides what a child sees.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::TempDir;

use super::view::View;
use crate::base::error::{Error, Result, bad_input};
use crate::base::manifest::Manifest;
use crate::base::{files, json};
use crate::services::tool::Loader;
use crate::services::tool::mcp::find_program;

/// Where the child has the folder, since a Python environment can't be moved.
const INSIDE: &str = "/opt/server";
const CERTIFICATES: [&str; 2] = ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"];
const PASSED_ON: [&str; 9] = [
    "PATH",
    "LANG",
    "HTTPS_PROXY",
    "https_proxy",
    "NO_PROXY",
    "no_proxy",
    "NPM_CONFIG_REGISTRY",
    "npm_config_registry",
    "UV_DEFAULT_INDEX",
];

pub struct Package<'a> {
    launcher: &'a str,
    is_npm: bool,
    /// What to tell the installer.
    wanted: Vec<&'a str>,
    /// Absent: the package says.
    program: Option<&'a str>,
    pub arguments: &'a [String],
}

impl<'a> Package<'a> {
    pub fn named_by(command: &'a [String]) -> Result<Option<Self>, String> {
        let (launcher, mut rest) = (command[0].as_str(), &command[1..]);
        let is_npm = match launcher.rsplit('/').next() {
            Some("npx") => true,
            Some("uvx") => false,
            _ => return Ok(None),
        };
        let mut take = || {
            rest.split_off_first()
                .map(String::as_str)
                .ok_or(format!("`{launcher}` names no package"))
        };
        let (mut packages, mut options) = (Vec::new(), Vec::new());
        let named = loop {
            let word = take()?;
            let (flag, value) =
                word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
            match (flag, is_npm) {
                ("-y" | "--yes" | "-q" | "--quiet" | "--", _) => {}
                ("-p" | "--package", true) | ("--from", false) => {
                    packages.push(value.map_or_else(&mut take, Ok)?);
                }
                ("--with" | "-p" | "--python", false) => {
                    options.extend([flag, value.map_or_else(&mut take, Ok)?]);
                }
                _ if flag.starts_with('-') => {
                    return Err(format!(
                        "in the sandbox, `{launcher}` does not take `{flag}`. Install the server yourself, and name its program"
                    ));
                }
                _ => break word,
            }
        };
        let program = match (is_npm, packages.is_empty()) {
            (true, true) => None,
            (true, false) => Some(named),
            (false, _) => named.split(['@', '=', '<', '>', '~', '!', '[']).next(),
        };
        packages.extend(packages.is_empty().then_some(named));
        Ok(Some(Self {
            launcher,
            is_npm,
            wanted: [options, packages].concat(),
            program,
            arguments: rest,
        }))
    }

    fn folder(&self, loader: &Loader) -> Result<PathBuf> {
        let all = loader.sandbox.cache.folder_for("servers");
        let all = all.ok_or_else(|| bad_input!("a server is fetched into the cache folder, and there is none. Set BULKHEAD_CACHE_DIR"))?;
        Ok(all.join(json::digest_of(&(self.is_npm, &self.wanted))))
    }

    fn show_interpreter(&self, view: &mut View, search: Option<&OsStr>) {
        let name = if self.is_npm { "node" } else { "python3" };
        find_program(name, Path::new("/"), search.map(OsStr::to_owned))
            .inspect(|it| view.show_program(it, search));
    }

    /// Returns its program, as the child has that.
    pub fn show_in(
        &self,
        view: &mut View,
        loader: &Loader,
        search: Option<&OsStr>,
    ) -> Result<PathBuf> {
        let (folder, wanted) = (self.folder(loader)?, self.wanted.join(" "));
        if !folder.is_dir() {
            return Err(bad_input!(
                "the package {wanted} has not been downloaded, and a sandbox can't do that. Run `bulkhead fetch` once"
            ));
        }
        self.show_interpreter(view, search);
        view.put(&folder, INSIDE.as_ref(), false);
        let programs = if self.is_npm { "node_modules/.bin" } else { "bin" };
        let name = self.program.map(str::to_owned).or_else(|| main_program(&folder));
        let program = name
            .map(|it| Path::new(programs).join(it))
            .filter(|it| folder.join(it).symlink_metadata().is_ok());
        let fix = if self.is_npm { "--package" } else { "--from" };
        let missing = || {
            bad_input!(
                "the package {wanted} has no such program, or several. Name the package with {fix}, and then its program"
            )
        };
        Ok(Path::new(INSIDE).join(program.ok_or_else(missing)?))
    }

    pub fn stage(&self, loader: &Loader) -> Result<TempDir> {
        let folder = self.folder(loader)?;
        TempDir::new_in(folder.parent().unwrap_or(&folder))
            .map_err(|cause| Error::host("write to the cache folder", cause))
    }

    /// The command that installs it into `staged`, and its settings.
    #[allow(clippy::type_complexity, reason = "a command and an environment")]
    pub fn installer(
        &self,
        view: &mut View,
        manifest: &Manifest,
        (folder, staged): (&Path, &Path),
    ) -> Result<(Vec<OsString>, Vec<(String, OsString)>)> {
        let (name, words, places): (_, &[_], &[_]) = if self.is_npm {
            (
                "npm",
                &["install", "--prefix", INSIDE, "--no-audit", "--no-fund", "--no-update-notifier"],
                &[("NPM_CONFIG_CACHE", "cache")],
            )
        } else {
            let places = &[
                ("UV_CACHE_DIR", "cache"),
                ("UV_TOOL_DIR", "tools"),
                ("UV_TOOL_BIN_DIR", "bin"),
                ("UV_PYTHON_INSTALL_DIR", "python"),
            ];
            (
                "uv",
                &["tool", "install", "--no-config", "--compile-bytecode", "--link-mode", "copy"],
                places,
            )
        };
        let (search, beside) =
            (std::env::var_os("PATH"), Path::new(self.launcher).with_file_name(name));
        let installer = find_program(&beside.to_string_lossy(), folder, search.clone());
        let installer =
            installer.ok_or_else(|| bad_input!("`{name}` is not on the PATH. Install it"))?;
        view.show_program(&installer, search.as_deref());
        self.show_interpreter(view, search.as_deref());
        view.put(staged, INSIDE.as_ref(), true);
        let certificates = CERTIFICATES.iter().filter_map(std::env::var_os).map(PathBuf::from);
        for file in ["/etc/hosts", "/etc/resolv.conf", "/etc/nsswitch.conf"]
            .map(PathBuf::from)
            .into_iter()
            .chain(certificates)
        {
            view.show(&file);
        }
        let passed = PASSED_ON
            .iter()
            .chain(&CERTIFICATES)
            .filter(|name| manifest.secret_variables().all(|it| it.as_str() != **name));
        // A URL with an `@` has a password.
        let is_no_key = |value: &OsString| {
            !value.to_string_lossy().split_once("://").is_some_and(|it| it.1.contains('@'))
        };
        let passed = passed.filter_map(|name| {
            Some(((*name).to_owned(), std::env::var_os(name).filter(is_no_key)?))
        });
        let places = places
            .iter()
            .map(|(name, place)| ((*name).to_owned(), Path::new(INSIDE).join(place).into()));
        let command =
            [installer.into()].into_iter().chain(words.iter().chain(&self.wanted).map(Into::into));
        Ok((command.collect(), passed.chain(places).collect()))
    }

    pub fn keep(&self, loader: &Loader, staged: TempDir) -> Result<()> {
        let (folder, old) = (self.folder(loader)?, self.stage(loader)?);
        drop(std::fs::remove_dir_all(staged.path().join("cache")));
        drop(std::fs::rename(&folder, old.path().join("old")));
        std::fs::rename(staged.keep(), folder)
            .map_err(|cause| Error::host("write to the cache folder", cause))
    }
}

/// As `npx` chooses it: the package's only one, or else the one that has its name.
fn main_program(folder: &Path) -> Option<String> {
    let read = |of: PathBuf| {
        let file = Some(of.join("package.json")).filter(|it| it.is_file())?;
        serde_json::from_str::<Value>(&files::read_text(&file, 4).ok()?).ok()
    };
    let package = read(folder.to_owned())?["dependencies"].as_object()?.keys().next()?.clone();
    let about = read(folder.join("node_modules").join(&package))?;
    let only = about["bin"].as_object().filter(|it| it.len() == 1).and_then(|it| it.keys().next());
    only.unwrap_or(&package).rsplit('/').next().map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_is_split_as_its_launcher_would() {
        for (command, expected) in [
            ("npx -y @scope/server@1.2 docs -y", "@scope/server@1.2 | None | docs -y"),
            ("/usr/bin/npx --package=a -p b serve x", r#"a b | Some("serve") | x"#),
            ("uvx server==1.2 --repository .", r#"server==1.2 | Some("server") | --repository ."#),
            ("uvx --with=b==2 --from a[all] serve", r#"--with b==2 a[all] | Some("serve") | "#),
        ] {
            let command: Vec<_> = command.split(' ').map(str::to_owned).collect();
            let it = Package::named_by(&command).unwrap().unwrap();
            assert_eq!(
                format!("{} | {:?} | {}", it.wanted.join(" "), it.program, it.arguments.join(" ")),
                expected
            );
        }
        for command in [&["npx", "-y"][..], &["npx", "-c", "x"], &["uvx", "--from"]] {
            assert!(
                Package::named_by(&command.iter().map(|it| (*it).to_owned()).collect::<Vec<_>>())
                    .is_err()
            );
        }
    }
}
