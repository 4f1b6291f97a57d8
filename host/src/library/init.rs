//! A new project, from a template that is built in.

use std::path::{Path, PathBuf};
use std::{fs, io};

use include_dir::{Dir, DirEntry, include_dir};

use crate::base::error::{Error, Result, bad_input};

const IGNORED: &str = ".gitignore";
static TEMPLATES: Dir = include_dir!("$CARGO_MANIFEST_DIR/templates");

/// Makes `folder` from the template of this name, and returns its files. It replaces nothing.
pub fn create(folder: &Path, template: &str) -> Result<Vec<PathBuf>> {
    let root = TEMPLATES
        .get_dir(template)
        .ok_or_else(|| Error::Host(format!("there is no template `{template}`")))?;
    let mut files = files_in(root, root.path());
    // A repository has one already, and the store must still stay out of it.
    let ignored =
        files.extract_if(.., |(path, _)| path == IGNORED && folder.join(path).is_file()).next();
    if let Some((taken, _)) =
        files.iter().find(|(path, _)| folder.join(path).symlink_metadata().is_ok())
    {
        return Err(bad_input!(
            "{} exists already, so nothing was made. Name a new folder",
            folder.join(taken).display()
        ));
    }
    for (done, (path, contents)) in files.iter().enumerate() {
        write(&folder.join(path), contents).map_err(|cause| {
            files[..=done].iter().for_each(|(path, _)| drop(fs::remove_file(folder.join(path))));
            bad_input!("can't write {}: {}", folder.join(path).display(), cause.kind())
        })?;
    }
    if let Some((path, lines)) = ignored {
        let file = fs::File::options().append(true).open(folder.join(&path));
        file.and_then(|mut file| io::Write::write_all(&mut file, &[b"\n", lines].concat()))
            .map_err(|cause| {
                bad_input!(
                    "the project was made, but can't add `.bulkhead/` to {}: {}",
                    folder.join(&path).display(),
                    cause.kind()
                )
            })?;
    }
    Ok(files.into_iter().map(|(path, _)| path).collect())
}

/// A file that Cargo or Git would act on is kept with `.in` after its name.
fn files_in(folder: &'static Dir, root: &Path) -> Vec<(PathBuf, &'static [u8])> {
    let each = folder.entries().iter().flat_map(|entry| match entry {
        DirEntry::Dir(inner) => files_in(inner, root),
        DirEntry::File(file) => {
            let path = file.path().strip_prefix(root).unwrap_or(file.path()).to_string_lossy();
            vec![(path.strip_suffix(".in").unwrap_or(&path).into(), file.contents())]
        }
    });
    each.collect()
}

fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut options = fs::File::options();
    if path.extension().is_some_and(|extension| extension == "sh") {
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o777);
    }
    io::Write::write_all(&mut options.write(true).create_new(true).open(path)?, contents)
}
