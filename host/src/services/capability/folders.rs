//! The folders that a tool is granted, and the ones that it never can be.

use crate::base::paths::walk;
use std::fs;
use std::path::{Path, PathBuf};

use toml::Spanned;
use wasmtime_wasi::{FsPerms, WasiCtxBuilder};

use crate::base::error::{Error, Result};
use crate::base::manifest::{DirGrant, Manifest};

pub struct Folder {
    /// With no symlink in it.
    pub host: PathBuf,
    /// As the manifest has it.
    pub named: PathBuf,
    guest: String,
    pub write: bool,
}

/// What the host keeps for itself.
pub struct Protected<'a> {
    /// Holds the sealing key too.
    pub store: &'a Path,
    pub cache: Option<&'a Path>,
}

impl Folder {
    pub fn new(
        manifest: &Manifest,
        grant: &Spanned<DirGrant>,
        protected: &Protected,
    ) -> Result<Self> {
        let folder = Self::unchecked(manifest, grant.get_ref());
        folder
            .objection(manifest, protected)
            .map_or(Ok(folder), |why| Err(refusal(manifest, grant, &why)))
    }

    /// For a component that the manifest does not name.
    pub fn check_none_can_replace(manifest: &Manifest, component: &Path) -> Result<()> {
        let mut grants = manifest.tool_tables().flat_map(|tool| &tool.dirs);
        let able =
            grants.find(|grant| Self::unchecked(manifest, grant.get_ref()).can_replace(component));
        able.map_or(Ok(()), |grant| Err(refusal(manifest, grant, &could_replace(component))))
    }

    fn unchecked(manifest: &Manifest, DirGrant { host, guest, write }: &DirGrant) -> Self {
        let (named, guest) = (manifest.resolve(host), guest.clone().unwrap_or_default());
        Self { host: real_path(&named), named, guest, write: *write }
    }

    fn objection(&self, manifest: &Manifest, protected: &Protected) -> Option<String> {
        let private = [
            ("the store and its sealing key", Some(protected.store)),
            ("the compile cache", protected.cache),
        ];
        for (what, path) in private.into_iter().filter_map(|(what, path)| Some((what, path?))) {
            let real = real_path(path);
            if real.starts_with(&self.host)
                || self.host.starts_with(&real)
                || self.can_replace(path)
            {
                return Some(format!(
                    "it would expose {what}, in {}. Grant a folder apart from that",
                    path.display()
                ));
            }
        }
        // It holds every process's environment, and so every credential.
        if self.host.starts_with("/proc") {
            return Some("it would expose the host's credentials".to_owned());
        }

        let other_grants = manifest
            .tool_tables()
            .flat_map(|tool| &tool.dirs)
            .map(|grant| manifest.resolve(&grant.get_ref().host));
        let mut trusted =
            manifest.trusted_files().chain(other_grants).chain(std::env::current_exe());
        if let Some(path) = trusted.find(|path| self.can_replace(path)) {
            return Some(could_replace(&path));
        }
        let has_documents = |(folder, is_deep): &(PathBuf, bool)| {
            let folder = walk(folder).0;
            self.host == folder || (*is_deep && self.host.starts_with(folder))
        };
        if let Some((folder, _)) =
            manifest.trusted_documents().find(|it| self.write && has_documents(it))
        {
            return Some(format!(
                "a guest could write the documents in {}, which runs trust. Set `trusted = false` in their [[knowledge]] table",
                folder.display()
            ));
        }
        if self.host.exists() && !self.host.is_dir() {
            return Some("it is not a folder".to_owned());
        }
        (!self.write && !self.host.exists())
            .then(|| "it does not exist. Create it, or correct the path".to_owned())
    }

    /// Whether a guest could change what `path` leads to: the file itself, or a folder or a
    /// symlink on the way to it.
    fn can_replace(&self, path: &Path) -> bool {
        self.write
            && walk(path).1.iter().any(|step| *step != self.host && step.starts_with(&self.host))
    }

    pub(super) fn open_in(&self, wasi: &mut WasiCtxBuilder) -> wasmtime::Result<()> {
        let perms = if self.write { FsPerms::ReadWrite } else { FsPerms::ReadOnly };
        let created = if self.write { fs::create_dir_all(&self.host) } else { Ok(()) };
        let opened = created
            .map_err(Into::into)
            .and_then(|()| wasi.preopened_dir(&self.host, &self.guest, perms));
        opened.map(drop).map_err(|cause| {
            cause.context(format!("the folder granted as {} can't be opened", self.guest))
        })
    }
}

fn refusal(manifest: &Manifest, grant: &Spanned<DirGrant>, why: &str) -> Error {
    manifest.error_at(
        grant.span(),
        format!("the folder `{}` can't be granted: {why}", grant.get_ref().host.display()),
    )
}

fn could_replace(path: &Path) -> String {
    format!(
        "with write = true, a tool could replace {}. Grant a folder apart from that",
        path.display()
    )
}

fn real_path(path: &Path) -> PathBuf {
    walk(path).0
}
