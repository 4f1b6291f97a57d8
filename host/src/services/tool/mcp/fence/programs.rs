//! What a program needs beside itself: its interpreter, and the libraries that were installed with each.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::view::View;
use crate::base::paths::walk;
use crate::services::tool::mcp::find_program;

/// Of programs that each need the next.
const MAX_DEPTH: usize = 4;
/// The rest of an installation's folder, such as that of `~/.local`, may hold anything.
const BESIDE_BIN: [&str; 5] = ["bin", "lib", "lib64", "libexec", "pyvenv.cfg"];

impl View {
    /// `search` is the `PATH` on which `env` finds an interpreter.
    pub fn show_program(&mut self, program: &Path, search: Option<&OsStr>) {
        let mut next = vec![program.to_owned()];
        for _ in 0..MAX_DEPTH {
            for program in std::mem::take(&mut next) {
                // The child's own files name the next, and must not be able to name a key.
                if is_a_program(&program) && self.is_out_of_reach(&program) {
                    self.show(&program);
                    // Each link on the way is the program under another name.
                    let names = walk(&program).1.into_iter().filter(|it| it.is_file());
                    next.extend(names.filter_map(|it| self.show_installation(&it)));
                    next.extend(interpreter(&program, search));
                }
            }
            next.sort();
            next.dedup();
        }
    }

    /// For a word of the command, which may be a file's name.
    pub fn show_named(&mut self, path: &Path) {
        if path.is_file() && self.is_out_of_reach(path) {
            self.show(path);
            self.show_node_modules(&walk(path).0);
        }
    }

    fn show_node_modules(&mut self, file: &Path) {
        file.ancestors()
            .filter(|it| it.ends_with("node_modules"))
            .last()
            .inspect(|it| self.show(it));
    }

    /// Returns the Python that it was made from, if it is one of Python's environments.
    fn show_installation(&mut self, file: &Path) -> Option<PathBuf> {
        self.show_node_modules(file);
        let folder = file.parent()?;
        let root = folder.parent().filter(|it| !self.is_private(it))?;
        if folder.ends_with("shims") {
            self.show(root);
        } else if folder.ends_with("bin") {
            let real_root = walk(root).0;
            for part in BESIDE_BIN.map(|name| root.join(name)) {
                if walk(&part).0.starts_with(&real_root) {
                    self.show(&part);
                }
            }
        }
        let settings = head(&root.join("pyvenv.cfg")).filter(|_| folder.ends_with("bin"))?;
        let home = settings.lines().find_map(|line| line.strip_prefix("home = "))?;
        [folder.join("python"), Path::new(home).join("python3")]
            .into_iter()
            .find(|it| it.is_symlink() || !it.starts_with(root))
    }
}

fn is_a_program(file: &Path) -> bool {
    file.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
}

fn head(file: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(Some(file).filter(|it| it.is_file())?)
        .ok()?
        .take(1024)
        .read_to_end(&mut bytes)
        .ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn interpreter(script: &Path, search: Option<&OsStr>) -> Option<PathBuf> {
    let head = head(script)?;
    let mut words = head.lines().next()?.strip_prefix("#!")?.split_whitespace();
    let name = match words.next()? {
        env if env.ends_with("/env") => {
            words.find(|it| *it != "-S" && !it.contains('=')).filter(|it| !it.contains('/'))?
        }
        program => program,
    };
    find_program(name, Path::new("/"), search.map(OsStr::to_owned))
}
