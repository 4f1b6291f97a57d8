//! Reading a run back, from the store or from a bundle, and making a bundle.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Host;
use crate::base::error::{Result, bad_input};
use crate::base::{files, json};
use crate::run::{Bundle, Recording, Run};
use crate::storage::journal;
use crate::storage::store::StoredRun;

/// Where to find a run.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum RunRef {
    /// In the store: by its id, by the start of just one id, or `last`.
    Stored(String),
    /// In a file that [`Host::export`] wrote. No store is opened for it.
    Bundle(PathBuf),
}

/// What went into a bundle.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Exported {
    pub run_id: String,
    pub path: PathBuf,
    /// How many records have masks.
    pub masked_records: usize,
    /// False where the originals of those were left out.
    pub replayable: bool,
}

impl Host {
    /// A run with its events, all masked.
    pub async fn trace(&self, run: &RunRef) -> Result<Run> {
        let recording = match run {
            RunRef::Stored(name) => masked(&self.store_or_empty().await?.run(name).await?),
            RunRef::Bundle(path) => read_bundle(path).await?.masked,
        };
        let recording = self.scrubbed(recording)?;
        recording.to_run(&recording.lines)
    }

    /// As [`trace`](Self::trace), with the originals in place of the masks. It needs the sealing key.
    pub async fn trace_unmasked(&self, run: &RunRef) -> Result<Run> {
        let recording = self.scrubbed(self.originals(run).await?.swap_remove(0).0)?;
        recording.to_run(&recording.lines)
    }

    /// Writes a run and its agent to one file, with the masks and not what is behind them.
    pub async fn export(&self, run: &str, file: impl AsRef<Path>) -> Result<Exported> {
        self.bundle(run, file.as_ref(), false).await
    }

    /// As [`export`](Self::export), with the originals of masked data in the clear.
    pub async fn export_with_originals(
        &self,
        run: &str,
        file: impl AsRef<Path>,
    ) -> Result<Exported> {
        self.bundle(run, file.as_ref(), true).await
    }

    async fn bundle(&self, run: &str, file: &Path, with_originals: bool) -> Result<Exported> {
        let store = self.store_or_empty().await?;
        let stored = store.run(run).await?;
        let (mut bundle, mut masked_records) = self.bundle_of(&stored, with_originals).await?;
        for id in store.below(&stored.summary.run_id).await? {
            let (child, more) = self.bundle_of(&store.run(&id).await?, with_originals).await?;
            bundle.children.push(child);
            masked_records += more;
        }
        let (run_id, path) = (stored.summary.run_id, file.to_owned());
        let exported = Exported {
            run_id,
            path: path.clone(),
            masked_records,
            replayable: with_originals || masked_records == 0,
        };
        files::unblock(move || bundle.write(&path)).await?;
        Ok(exported)
    }

    /// Of the one run, with how many of its records have masks.
    async fn bundle_of(&self, stored: &StoredRun, with_originals: bool) -> Result<(Bundle, usize)> {
        let (id, masked) = (&stored.summary.run_id, self.shown(stored)?);
        if stored.summary.stop_reason.is_none() {
            return Err(bad_input!("run {id} is still going on. Export it once it has stopped"));
        }
        let masked_records = stored.records.iter().filter(|record| record.data.has_masks()).count();
        let original = match (masked_records, with_originals) {
            (0, _) => Some(masked.clone()),
            (_, true) => Some(self.scrubbed(self.unsealed(stored).await?)?),
            (_, false) => None,
        };
        let agent = self.recorded_agent(stored).await?;
        if self.0.scrubber.finds(&agent) {
            return Err(bad_input!(
                "run {id} can't be exported: a credential is built into its agent. Change that credential first"
            ));
        }
        Ok((Bundle { masked, original, agent, children: Vec::new() }, masked_records))
    }

    /// The runs below this one, each after its parent, as [`trace`](Self::trace) gives them.
    pub async fn traces_below(&self, run: &RunRef) -> Result<Vec<Run>> {
        let mut recordings = Vec::new();
        match run {
            RunRef::Stored(name) => {
                let store = self.store_or_empty().await?;
                for id in store.below(&store.summary(name).await?.run_id).await? {
                    recordings.push(masked(&store.run(&id).await?));
                }
            }
            RunRef::Bundle(path) => {
                recordings
                    .extend(read_bundle(path).await?.children.into_iter().map(|it| it.masked));
            }
        }
        recordings
            .into_iter()
            .map(|it| self.scrubbed(it).and_then(|it| it.to_run(&it.lines)))
            .collect()
    }

    /// The run as it was before masking, and then each run below it. Each comes with its agent's bytes.
    pub(super) async fn originals(&self, run: &RunRef) -> Result<Vec<(Recording, Vec<u8>)>> {
        let path = match run {
            RunRef::Bundle(path) => path,
            RunRef::Stored(name) => {
                let (store, mut all) = (self.store_or_empty().await?, Vec::new());
                let id = store.summary(name).await?.run_id;
                for id in [id.clone()].into_iter().chain(store.below(&id).await?) {
                    let stored = store.run(&id).await?;
                    all.push((self.unsealed(&stored).await?, self.recorded_agent(&stored).await?));
                }
                return Ok(all);
            }
        };
        let missing = || {
            bad_input!(
                "{} has masks in place of some of the run's data, so it can't be replayed or unmasked. \
                 Ask for a bundle made with `bulkhead export --with-originals`",
                path.display()
            )
        };
        let mut bundle = read_bundle(path).await?;
        let children = std::mem::take(&mut bundle.children);
        [bundle]
            .into_iter()
            .chain(children)
            .map(|it| Ok((it.original.ok_or_else(missing)?, it.agent)))
            .collect()
    }

    pub(super) async fn recorded_agent(&self, stored: &StoredRun) -> Result<Vec<u8>> {
        check_is_whole(stored)?;
        match &stored.agent_digest {
            Some(digest) => self.store().await?.component(digest).await,
            None if self.is_a_transcript(stored).await? => Err(bad_input!(
                "run {} is a transcript, and has no agent. It can only be traced",
                stored.summary.run_id
            )),
            // It is one call through the gateway.
            None => Ok(Vec::new()),
        }
    }

    pub(crate) async fn is_a_transcript(&self, stored: &StoredRun) -> Result<bool> {
        let may_be_one = stored.agent_digest.is_none() && stored.summary.eval_case.is_some();
        Ok(may_be_one && self.start_of(&stored.summary.run_id).await?.is_none())
    }

    pub(crate) async fn unsealed(&self, stored: &StoredRun) -> Result<Recording> {
        check_is_whole(stored)?;
        Recording::unsealed(stored, self.redactor().await?)
    }

    pub(super) fn shown(&self, stored: &StoredRun) -> Result<Recording> {
        self.scrubbed(masked(stored))
    }

    /// A run may have been stored before one of its values was known to be a secret.
    pub(super) fn scrubbed(&self, mut recording: Recording) -> Result<Recording> {
        let scrubber = &self.0.scrubber;
        for line in
            recording.lines.iter_mut().filter(|line| scrubber.finds(line.data.get().as_bytes()))
        {
            let mut data = line.json()?;
            scrubber.json(&mut data);
            line.data = json::to_raw(&data);
        }
        Ok(recording)
    }
}

fn check_is_whole(stored: &StoredRun) -> Result<()> {
    if stored.summary.erased {
        let id = &stored.summary.run_id;
        return Err(bad_input!(
            "run {id} had read an entry that was forgotten, so only its outline is left. It can only be traced"
        ));
    }
    Ok(())
}

fn masked(stored: &StoredRun) -> Recording {
    Recording {
        id: stored.summary.run_id.clone(),
        stop_reason: stored.summary.stop_reason,
        lines: journal::masked(&stored.records),
    }
}

async fn read_bundle(path: &Path) -> Result<Bundle> {
    let path = path.to_owned();
    files::unblock(move || Bundle::read(&path)).await
}
