//! Copying a store while others write to it.

use std::io::ErrorKind;
use std::path::Path;

use rusqlite::OpenFlags;

use super::{Store, open};
use crate::base::error::{Result, bad_input};
use crate::base::files;

impl Store {
    /// Writes one moment of the store to a new file, whole or not at all, and returns its size. It has
    /// a connection of its own, so no run waits for it.
    pub async fn backup(&self, file: &Path) -> Result<u64> {
        let (source, file) = (self.0.folder.join(open::FILE_NAME), file.to_owned());
        if file.symlink_metadata().is_ok() {
            return Err(bad_input!("{} exists already. Name a new file", file.display()));
        }
        files::unblock(move || {
            copy(&source, &file)
                .map_err(|cause| bad_input!("can't write {}: {cause}", file.display()))
        })
        .await
    }
}

fn copy(source: &Path, file: &Path) -> anyhow::Result<u64> {
    let staged = files::stage(file, b"").map_err(|cause| match cause.kind() {
        ErrorKind::NotFound => anyhow::anyhow!("its folder does not exist"),
        other => anyhow::anyhow!(other),
    })?;
    let name = staged.path().to_str().ok_or_else(|| anyhow::anyhow!("its path is not UTF-8"))?;
    open::open(source, OpenFlags::empty())?.execute("VACUUM INTO ?1", [name])?;
    // A run that could go on may since have done more, so after a restore only a person may resume it.
    let mark = "UPDATE runs SET restored = 1, holder = NULL
        WHERE coalesce(stop_reason, 'interrupted') IN ('interrupted', 'agent_failure') OR outage_us IS NOT NULL";
    open::open(staged.path(), OpenFlags::empty())?
        .execute_batch(&format!("PRAGMA secure_delete = ON; {mark}"))?;
    staged.as_file().sync_all()?;
    Ok(staged.persist_noclobber(file)?.metadata()?.len())
}
