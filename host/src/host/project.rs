//! Which project a run belongs to. Several may share one store.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;

use super::{Host, HostBuilder};
use crate::error::{Result, bad_input, conflict};
use crate::manifest::Manifest;
use crate::trace;

/// The folder that the store's is in.
fn beside(store: &Path) -> PathBuf {
    let store = std::path::absolute(store).unwrap_or_default();
    let is_plain = |part| !matches!(part, Component::ParentDir);
    let store = if store.components().all(is_plain) {
        store
    } else {
        store.canonicalize().unwrap_or(store)
    };
    store.parent().unwrap_or(&store).to_owned()
}

/// What a run records of where its manifest is.
pub(super) fn location(manifest: &Manifest, store: &Path) -> Option<String> {
    let (file, folder) = (manifest.location()?, beside(store));
    let inside = file.strip_prefix(&folder).ok().filter(|_| folder.parent().is_some());
    Some(inside.unwrap_or(file).to_string_lossy().into_owned())
}

impl Host {
    /// The run's whole id, and the manifest that it was started with.
    async fn manifest_of(&self, run: &str) -> Result<(String, Option<PathBuf>)> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Started {
            manifest: Option<PathBuf>,
            manifest_location: Option<PathBuf>,
        }
        let (id, first) = self.store_or_empty().await?.first_record(run).await?;
        // A path can be masked, as one with an email address in it is.
        let original = trace::originals(&id, &[first], self.redactor().await?)?.remove(0);
        let (started, folder) = (trace::parse::<Started>(&original)?, beside(&self.0.store_folder));
        // Format 1 has only the path as it was typed, most often in the folder that has the store.
        let typed = started
            .manifest
            .map(|path| Some(folder.join(&path)).filter(|it| it.exists()).unwrap_or(path));
        Ok((id, started.manifest_location.map(|path| folder.join(path)).or(typed)))
    }

    fn has_manifest(&self, file: &Path) -> bool {
        let own = self.manifest().location().and_then(|it| it.canonicalize().ok());
        own.is_some() && own == file.canonicalize().ok()
    }

    /// A server has one project's tools and policy. A run whose manifest is gone counts as its own, since
    /// the project may have moved.
    pub(crate) async fn check_is_own(&self, run: &str) -> Result<()> {
        match self.manifest_of(run).await? {
            (id, Some(file)) if file.exists() && !self.has_manifest(&file) => Err(conflict!(
                "run {id} was started with {}, which is not this server's manifest. Go on with it there, or on the command line",
                file.display()
            )),
            _ => Ok(()),
        }
    }

    /// This store with the manifest that the run was started with, as that is now. So the run goes on under
    /// its own project's tools and policy.
    pub(crate) async fn for_run(&self, run: &str) -> Result<Self> {
        let file = match self.manifest_of(run).await? {
            (id, Some(file)) if !file.exists() => {
                return Err(bad_input!(
                    "run {id} was started with {}, which is not there. Name it with --manifest",
                    file.display()
                ));
            }
            (_, Some(file)) if !self.has_manifest(&file) => file,
            _ => return self.as_edited(),
        };
        // As short as it can be, since messages and commands for a person have it.
        let here = std::env::current_dir().unwrap_or_default();
        self.with_manifest(Manifest::load(file.strip_prefix(here).unwrap_or(&file))?)
    }

    fn as_edited(&self) -> Result<Self> {
        self.manifest()
            .as_edited()?
            .map_or_else(|| Ok(self.clone()), |edited| self.with_manifest(edited))
    }

    fn with_manifest(&self, manifest: Manifest) -> Result<Self> {
        HostBuilder::beside(self, manifest).build()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
