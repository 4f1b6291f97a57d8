//! Reading users' files, and writing private ones.

use std::fs::{DirBuilder, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use tempfile::NamedTempFile;

use crate::base::error::{Error, Result, bad_input};

pub const MIB: usize = 1 << 20;

/// Opens a text file as UTF-8, honouring and dropping a byte order mark.
pub fn open_text(path: &Path) -> Result<impl BufRead + Send + use<>> {
    File::open(path).map(decoded).map_err(|cause| Error::unreadable(path, &cause))
}

fn decoded(file: File) -> impl BufRead + Send {
    BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file))
}

pub fn read_text(path: &Path, max_mib: usize) -> Result<String> {
    read_text_from(
        File::open(path).map_err(|cause| Error::unreadable(path, &cause))?,
        path,
        max_mib,
    )
}

pub fn read_text_from(file: File, path: &Path, max_mib: usize) -> Result<String> {
    String::from_utf8(read_up_to(decoded(file), path, max_mib)?)
        .map_err(|_| Error::unreadable(path, &io::ErrorKind::InvalidData.into()))
}

/// Why a line that looks right may not parse, as a sentence to add to the parser's. Lines count from 1.
pub fn pasting_hint(text: &str, line: usize) -> &'static str {
    match text
        .lines()
        .nth(line.saturating_sub(1))
        .unwrap_or_default()
        .trim_start_matches([' ', '\t'])
    {
        it if it.starts_with("```") => ". Remove the Markdown fence",
        it if it.starts_with("//") => ". This format has no `//` comments",
        it if it.contains('\u{a0}') => ". The line has a no-break space",
        _ => "",
    }
}

pub fn read_bytes(path: &Path, max_mib: usize) -> Result<Vec<u8>> {
    read_up_to(File::open(path).map_err(|cause| Error::unreadable(path, &cause))?, path, max_mib)
}

fn read_up_to(reader: impl Read, path: &Path, max_mib: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = reader.take((max_mib * MIB) as u64 + 1).read_to_end(&mut bytes);
    if read.map_err(|cause| Error::unreadable(path, &cause))? > max_mib * MIB {
        return Err(bad_input!("{} is larger than the limit of {max_mib} MiB", path.display()));
    }
    Ok(bytes)
}

/// Creates a folder that only this user can enter.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

/// What `sudo bulkhead` makes in a store must stay usable for the user whose store it is. Only root can
/// give a file away, so for any other user this does nothing.
pub fn give_to_folders_owner(path: &Path) {
    #[cfg(unix)]
    if rustix::process::geteuid().is_root()
        && let Some(Ok(folder)) = path.parent().map(Path::metadata)
    {
        use std::os::unix::fs::{MetadataExt, lchown};
        // With a second name, it could be any file of root's.
        if path
            .symlink_metadata()
            .is_ok_and(|it| it.uid() != folder.uid() && (it.is_dir() || it.nlink() == 1))
        {
            let _ = lchown(path, Some(folder.uid()), Some(folder.gid()));
        }
    }
}

/// A private file beside `path`, whole and on disk. Persisting it makes it appear all at once.
pub fn stage(path: &Path, contents: &[u8]) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// Who may read a new file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readers {
    Owner,
    /// Whoever may read the user's other files.
    Usual,
}

/// Writes a file that the user named, whole or not at all, and makes its folder if need be.
pub fn replace(path: &Path, contents: &[u8], readers: Readers) -> Result<()> {
    let write = || {
        // Such as /dev/stdout, which must be written to and not replaced.
        if path.symlink_metadata().is_ok_and(|it| !it.is_file()) {
            return std::fs::write(path, contents);
        }
        let folder = path.parent().unwrap_or(Path::new(""));
        std::fs::create_dir_all(folder)?;
        let mut builder = tempfile::Builder::new();
        if readers == Readers::Usual {
            #[cfg(unix)]
            builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        }
        let mut file = builder.tempfile_in(folder)?;
        file.write_all(contents)?;
        file.persist(path).map(drop).map_err(io::Error::from)
    };
    write().map_err(|cause| bad_input!("can't write {}: {}", path.display(), cause.kind()))
}

/// Whether the machine, or this process's share of it, has run out of memory, address space or files.
pub fn is_shortage(error: &(dyn std::error::Error + 'static)) -> bool {
    let is_it = |cause: &(dyn std::error::Error + 'static)| {
        #[cfg(unix)]
        {
            use rustix::io::Errno;
            let of_std = cause.downcast_ref().and_then(Errno::from_io_error);
            if let Some(code) = of_std.or(cause.downcast_ref().copied()) {
                return [Errno::NOMEM, Errno::MFILE, Errno::NFILE, Errno::NOBUFS].contains(&code);
            }
        }
        cause.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::OutOfMemory)
    };
    std::iter::successors(Some(error), |cause| (*cause).source()).any(is_it)
}

/// Runs file work or a compile off the executor's threads.
pub async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|cause| Error::host("finish background work", cause))?
}
