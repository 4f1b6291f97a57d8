//! Compiled components and tools' descriptions, by digest. All of it can be made again, so a cache
//! that can't be read or written only costs time.
//!
//! Wasmtime's own cache unpacks a file on each load, where this maps it, and never asks who can write to its folder.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use etcetera::BaseStrategy;
use wasmtime::Engine;
use wasmtime::component::Component;

use crate::base::files;
use crate::base::types::ToolSpec;
use crate::storage::journal::{Observer, Progress};

const UNUSED_FOR: Duration = Duration::from_hours(30 * 24);

#[derive(Clone)]
pub struct Cache {
    /// For this engine's version and settings. Absent if it can't be trusted.
    folder: Option<PathBuf>,
}

impl Cache {
    const VARIABLE: &str = "BULKHEAD_CACHE_DIR";

    /// The user's own, and never in a project: what is in it runs as native code.
    pub fn default_folder() -> Option<PathBuf> {
        let named = std::env::var_os(Self::VARIABLE).filter(|folder| !folder.is_empty());
        named
            .map(PathBuf::from)
            .or_else(|| Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("bulkhead")))
    }

    pub(super) fn open(root: Option<PathBuf>, engine: &Engine, observer: &Observer) -> Self {
        let mut settings = DefaultHasher::new();
        (env!("CARGO_PKG_VERSION"), engine.precompile_compatibility_hash()).hash(&mut settings);
        let folder = root.map(|root| root.join(format!("{:016x}", settings.finish()))).filter(|folder| {
            let opened = files::create_private_dir(folder).and_then(|()| check_private(folder));
            if let Err(cause) = &opened {
                let (folder, variable) = (folder.display(), Self::VARIABLE);
                observer(Progress::Warning(&format!("compiling without the cache in {folder}: {cause}. Set {variable} to a folder of your own")));
            }
            opened.is_ok()
        });
        Self { folder }
    }

    #[allow(unsafe_code)]
    pub(super) fn component(&self, engine: &Engine, digest: &str) -> Option<Component> {
        // SAFETY: only this user can write to the folder, no guest can be granted it, and a file
        // in it is replaced whole and never changed. So the file is what `keep_component` wrote.
        unsafe { Component::deserialize_file(engine, self.path(digest, "cwasm")?) }.ok()
    }

    pub(super) fn keep_component(&self, digest: &str, component: &Component) {
        if let Ok(code) = component.serialize() {
            self.keep(digest, "cwasm", &code);
        }
        self.trim();
    }

    /// Removes what no host has made or read for a month, whatever its engine. One that has it mapped keeps it.
    fn trim(&self) {
        let root = self.folder.as_deref().and_then(Path::parent);
        let inside = |folder: &Path| {
            fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path())
        };
        // The root is whatever the user named, so only what has the form of our own names goes.
        let is_ours = |path: &PathBuf, digits: usize| {
            let name = path.file_stem().unwrap_or_default().as_encoded_bytes();
            name.len() == digits && name.iter().all(u8::is_ascii_hexdigit)
        };
        let is_private = |it: &PathBuf| !it.is_symlink() && check_private(it).is_ok();
        let is_kept = |it: &PathBuf| it.extension().is_some_and(|it| it == "cwasm" || it == "json");
        let folders =
            root.into_iter().flat_map(inside).filter(|it| is_ours(it, 16) && is_private(it));
        for file in folders.flat_map(|it| inside(&it)).filter(|it| is_ours(it, 64) && is_kept(it)) {
            let last_use = file.metadata().and_then(|it| Ok(it.accessed()?.max(it.modified()?)));
            if last_use.is_ok_and(|it| it.elapsed().is_ok_and(|age| age > UNUSED_FOR)) {
                let _ = fs::remove_file(file);
            }
        }
    }

    /// For what is downloaded, and is the same for every engine.
    pub fn folder_for(&self, what: &str) -> Option<PathBuf> {
        let folder = self.folder.as_deref()?.with_file_name(what);
        files::create_private_dir(&folder)
            .and_then(|()| check_private(&folder))
            .ok()
            .map(|()| folder)
    }

    pub fn description(&self, digest: &str) -> Option<Vec<ToolSpec>> {
        serde_json::from_slice(&fs::read(self.path(digest, "json")?).ok()?).ok()
    }

    pub fn keep_description(&self, digest: &str, specs: &[ToolSpec]) {
        self.keep(digest, "json", crate::base::json::to_value(&specs).to_string().as_bytes());
    }

    fn keep(&self, digest: &str, extension: &str, contents: &[u8]) {
        if let Some(path) = self.path(digest, extension) {
            let _ = files::stage(&path, contents).map(|file| file.persist(&path));
        }
    }

    fn path(&self, digest: &str, extension: &str) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(digest).with_extension(extension))
    }
}

#[cfg(unix)]
fn check_private(folder: &Path) -> io::Result<()> {
    use std::os::unix::fs::MetadataExt;

    let metadata = fs::metadata(folder)?;
    if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o022 != 0 {
        return Err(io::Error::other("another user could write to it"));
    }
    Ok(())
}

/// A user's profile is private by default.
#[cfg(not(unix))]
fn check_private(_: &Path) -> io::Result<()> {
    Ok(())
}
