//! Which project a run belongs to. Several may share one store.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Host;
use super::builder::{HostBuilder, beside};
use crate::base::error::{Result, bad_input, conflict};
use crate::base::manifest::{Manifest, Webhook};
use crate::base::run_error::RunError;
use crate::run::Run;
use crate::storage::journal;
use crate::storage::record::{Heading, Start};

fn are_one_file(one: &Path, other: &Path) -> bool {
    one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}

/// The manifest that a run was started with.
struct Recorded {
    run: String,
    /// Format 1 has only the path as it was typed, which may fit a file here and one beside the store.
    files: Vec<PathBuf>,
    digest: Option<String>,
}

/// Whose a run is, as a server sees it.
pub(super) enum Belonging {
    Own,
    /// Its manifest is gone. The project may have moved, or may be another.
    Unknown(PathBuf),
    Other(PathBuf),
}

impl Host {
    /// The run's whole id and its first record, unmasked. A path or a tenant can look like an email address.
    pub(super) async fn heading(&self, run: &str) -> Result<(String, Box<Heading>)> {
        let (run, first) = self.store_or_empty().await?.first_record(run).await?;
        let heading =
            journal::originals(&run, &[first], self.redactor().await?)?.remove(0).read()?;
        Ok((run, heading))
    }

    /// None unless `run` is a whole id, and its run has a first record that can be gone on from.
    pub(super) async fn start_of(&self, run: &str) -> Result<Option<Arc<Start>>> {
        if !Run::is_whole_id(run) {
            return Ok(None);
        }
        let (run, first) = self.store_or_empty().await?.first_record(run).await?;
        Ok(journal::originals(&run, &[first], self.redactor().await?)?.remove(0).read().ok())
    }

    pub(super) fn no_such_run(&self, run: &str) -> RunError {
        RunError::NoSuchRun { run: run.to_owned(), store: self.0.store_location.to_string().into() }
    }

    async fn manifest_of(&self, run: &str) -> Result<Recorded> {
        let ((run, started), folder) = (self.heading(run).await?, beside(&self.0.store_location));
        let files = match (started.manifest_location, started.manifest.map(PathBuf::from)) {
            (Some(location), _) => vec![folder.join(location)],
            (None, Some(typed)) => match folder.join(&typed) {
                there if !there.exists() || are_one_file(&there, &typed) => vec![typed],
                there if typed.exists() => vec![typed, there],
                there => vec![there],
            },
            (None, None) => Vec::new(),
        };
        Ok(Recorded { run, files, digest: started.manifest_digest })
    }

    fn has_manifest(&self, file: &Path) -> bool {
        self.manifest().location().is_some_and(|own| are_one_file(own, file))
    }

    /// A manifest with the same text is this project's too, as after a deploy to a new folder.
    pub(super) async fn belonging(&self, run: &str) -> Result<Belonging> {
        let Recorded { files, digest, .. } = self.manifest_of(run).await?;
        let Some(file) = files.into_iter().next() else { return Ok(Belonging::Own) };
        let digest = digest.or_else(|| Manifest::load(&file).ok()?.digest());
        Ok(if self.has_manifest(&file) || (digest.is_some() && digest == self.0.manifest_digest) {
            Belonging::Own
        } else if file.exists() {
            Belonging::Other(file)
        } else {
            Belonging::Unknown(file)
        })
    }

    /// Those of the run's own project. To end a run takes nothing else of it, so one that can't be read has none.
    pub(super) async fn webhooks_of(&self, run: &str) -> Result<Arc<[Webhook]>> {
        Ok(match self.belonging(run).await? {
            Belonging::Other(file) => {
                Manifest::load(file).unwrap_or_default().webhooks().cloned().collect()
            }
            Belonging::Own | Belonging::Unknown(_) => self.0.webhooks.clone(),
        })
    }

    /// A server has one project's tools and policy.
    pub(super) async fn check_is_own(&self, run: &str) -> Result<()> {
        match self.belonging(run).await? {
            Belonging::Other(file) => Err(conflict!(
                "run {run} was started with {}, which is not this server's manifest. Go on with it there, or on the command line",
                file.display()
            )),
            Belonging::Own | Belonging::Unknown(_) => Ok(()),
        }
    }

    /// This host with its manifest as that is now, if the run is one of that manifest's. A server goes on with runs so.
    pub async fn for_own_run(&self, run: &str) -> Result<Self> {
        self.check_is_own(run).await.and_then(|()| self.as_edited())
    }

    /// This store with the manifest that the run was started with, as that is now. So the run goes on under
    /// its own project's tools and policy.
    pub async fn for_run(&self, run: &str) -> Result<Self> {
        let Recorded { run, files, .. } = self.manifest_of(run).await?;
        match &files[..] {
            [one, other, ..] => Err(bad_input!(
                "run {run} was started with either {} or {}. Name the one with --manifest",
                one.display(),
                other.display()
            )),
            [file] if !file.exists() => Err(bad_input!(
                "run {run} was started with {}, which is not there. Name it with --manifest",
                file.display()
            )),
            [file] if !self.has_manifest(file) => {
                // As short as it can be, since messages and commands for a person have it.
                let here = std::env::current_dir().unwrap_or_default();
                self.with_manifest(Manifest::load(file.strip_prefix(here).unwrap_or(file))?)
            }
            _ => self.as_edited(),
        }
    }

    /// This store with this host's manifest as that is now. The process may have loaded it days ago.
    pub fn as_edited(&self) -> Result<Self> {
        self.manifest()
            .as_edited()?
            .map_or_else(|| Ok(self.clone()), |edited| self.with_manifest(edited))
    }

    /// The host is kept while the file stays the same, so that its tools are started once.
    fn with_manifest(&self, manifest: Manifest) -> Result<Self> {
        let mut others = self.0.other_manifests.lock();
        let file = manifest.location().map(Path::to_owned).unwrap_or_default();
        if let Some(known) =
            others.get(&file).filter(|it| it.0.manifest_digest == manifest.digest())
        {
            return Ok(known.clone());
        }
        let host = HostBuilder::beside(self, manifest).build()?;
        others.insert(file, host.clone());
        Ok(host)
    }

    /// The hosts that this one has made for other manifests.
    pub(super) fn others(&self) -> Vec<Self> {
        self.0.other_manifests.lock().values().cloned().collect()
    }

    /// Whether the two are clones of one host.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
