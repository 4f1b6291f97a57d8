//! Following a path through its symlinks.

use std::fs;
use std::path::{Component, Path, PathBuf};

/// Where a path ends, and every place that it passes on the way. Unlike `canonicalize`, this shows
/// the symlinks, and takes a path whose end does not exist yet.
pub fn walk(path: &Path) -> (PathBuf, Vec<PathBuf>) {
    /// Where Linux gives up too.
    const MAX_SYMLINKS: usize = 40;

    fn follow(path: &Path, here: &mut PathBuf, passed: &mut Vec<PathBuf>, symlinks: &mut usize) {
        for component in path.components() {
            match component {
                Component::CurDir => {}
                Component::ParentDir => drop(here.pop()),
                _ => {
                    here.push(component);
                    passed.push(here.clone());
                    if let Some(target) =
                        fs::read_link(&here).ok().filter(|_| *symlinks < MAX_SYMLINKS)
                    {
                        *symlinks += 1;
                        here.pop();
                        follow(&target, here, passed, symlinks);
                    } else if cfg!(not(target_os = "linux"))
                        && let Ok(spelled_as_on_disk) = here.canonicalize()
                    {
                        // Other systems' disks often ignore letter case.
                        *here = spelled_as_on_disk;
                    }
                }
            }
        }
    }

    let (mut here, mut passed) = (PathBuf::new(), Vec::new());
    follow(&std::env::current_dir().unwrap_or_default().join(path), &mut here, &mut passed, &mut 0);
    passed.push(here.clone());
    (here, passed)
}
