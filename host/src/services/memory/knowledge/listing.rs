//! Finding a folder's documents, and reading them.

use crate::base::paths::walk;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use cap_primitives::ambient_authority;
use cap_primitives::fs::{OpenOptions, open, open_ambient_dir};
use globset::{GlobBuilder, GlobMatcher};
use walkdir::{DirEntry, WalkDir};

use crate::base::error::{Error, Result, bad_input};
use crate::base::files;

const MAX_FILES: usize = 100_000;
const MAX_FILE_MIB: usize = 8;

#[derive(Clone, Copy)]
pub enum Form {
    Markdown,
    Html,
    Text,
}

#[derive(Clone)]
pub struct Listing {
    pub root: PathBuf,
    pattern: GlobMatcher,
    /// A stranger's link could lead to any file of the host's.
    follows_links: bool,
    /// The real paths of the folders that strangers write to, of which a trusted folder takes nothing.
    off_limits: Vec<PathBuf>,
}

impl Form {
    fn of(file: &Path) -> Option<Self> {
        match file.extension()?.to_str()?.to_lowercase().as_str() {
            "md" | "markdown" | "mdx" => Some(Self::Markdown),
            "html" | "htm" | "xhtml" => Some(Self::Html),
            "txt" | "text" => Some(Self::Text),
            _ => None,
        }
    }
}

impl Listing {
    pub fn new(root: PathBuf, pattern: &str, follows_links: bool) -> Result<Self, String> {
        let glob = GlobBuilder::new(pattern).literal_separator(true).case_insensitive(true).build();
        let pattern = glob
            .map_err(|cause| format!("`path` is not a pattern: {}", cause.kind()))?
            .compile_matcher();
        Ok(Self { root, pattern, follows_links, off_limits: Vec::new() })
    }

    /// Each folder comes with whether those below it count too.
    pub fn apart_from(
        mut self,
        folders: impl Iterator<Item = (PathBuf, bool)>,
    ) -> Result<Self, String> {
        let own = walk(&self.root).0;
        for (folder, is_deep) in folders {
            let real = walk(&folder).0;
            if own == real || (is_deep && own.starts_with(&real)) {
                return Err(format!(
                    "runs trust these documents, and strangers or guests write to {}. Set `trusted = false`, or move them",
                    folder.display()
                ));
            }
            self.off_limits.extend((!own.starts_with(&real)).then_some(real));
        }
        Ok(self)
    }

    fn is_off_limits(&self, entry: &DirEntry) -> bool {
        let is_inside = |step: &PathBuf| self.off_limits.iter().any(|it| step.starts_with(it));
        !self.off_limits.is_empty()
            && (entry.path_is_symlink() || entry.file_type().is_dir())
            && walk(entry.path()).1.iter().any(is_inside)
    }

    /// Each by its path in the folder, in order. There is at least one.
    pub fn files(&self) -> Result<Vec<(String, Form)>> {
        let pattern = self.pattern.glob().glob();
        let depth = if pattern.contains("**") { usize::MAX } else { pattern.split('/').count() };
        let is_shown =
            |it: &DirEntry| it.depth() == 0 || !(is_hidden(it.path()) || self.is_off_limits(it));
        let all = WalkDir::new(&self.root).follow_links(self.follows_links).max_depth(depth);
        let mut found = Vec::new();
        for entry in all.into_iter().filter_entry(is_shown) {
            let entry = match entry {
                Ok(entry) => entry,
                // An editor's lock is a hidden link to nothing.
                Err(cause)
                    if cause.depth() > 0
                        && (!self.follows_links || cause.path().is_some_and(is_hidden)) =>
                {
                    continue;
                }
                Err(cause) => {
                    let path = cause.path().unwrap_or(&self.root).to_owned();
                    return Err(Error::unreadable(&path, &cause.into()));
                }
            };
            let inside = entry.path().strip_prefix(&self.root).unwrap_or(entry.path());
            if let Some(form) = Form::of(inside)
                .filter(|_| entry.file_type().is_file() && self.pattern.is_match(inside))
            {
                found.push((
                    inside.iter().map(|it| it.to_string_lossy()).collect::<Vec<_>>().join("/"),
                    form,
                ));
            }
            if found.len() > MAX_FILES {
                return Err(bad_input!(
                    "{} has more than the limit of {MAX_FILES} documents",
                    self.root.display()
                ));
            }
        }
        if found.is_empty() {
            return Err(bad_input!(
                "no Markdown, text or HTML file matches {}",
                self.root.join(pattern).display()
            ));
        }
        found.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(found)
    }

    pub fn read(&self, file: &str) -> Result<String> {
        let path = self.root.join(file);
        let opened = if self.follows_links { File::open(&path) } else { self.open_inside(file) };
        files::read_text_from(
            opened.map_err(|cause| Error::unreadable(&path, &cause))?,
            &path,
            MAX_FILE_MIB,
        )
    }

    /// It may have become a link or a pipe since it was listed.
    fn open_inside(&self, file: &str) -> io::Result<File> {
        let mut options = OpenOptions::new();
        #[cfg(target_os = "linux")]
        cap_primitives::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_NONBLOCK);
        open(&open_ambient_dir(&self.root, ambient_authority())?, file.as_ref(), options.read(true))
    }
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}
