//! The files that a child sees. It starts with none, and each is at its real path.

use crate::base::paths::walk;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::base::error::{Error, Result};
use crate::base::files;
use crate::base::manifest::Manifest;
use crate::services::capability::{Folder, Protected};

const SYSTEM: &[&str] =
    &["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store"];
/// The rest of `/etc` may hold passwords.
const SETTINGS: &[&str] = &[
    "alternatives",
    "ca-certificates",
    "crypto-policies",
    "fonts",
    "ld.so.cache",
    "ld.so.conf",
    "ld.so.conf.d",
    "localtime",
    "mime.types",
    "os-release",
    "pki/ca-trust",
    "pki/tls/certs",
    "pki/tls/openssl.cnf",
    "protocols",
    "services",
    "ssl/certs",
    "ssl/openssl.cnf",
];

enum Mount {
    Read(PathBuf),
    Write(PathBuf),
    Link(PathBuf),
    /// It is inside something that is shown.
    Hidden,
}

pub struct View {
    /// A folder sorts before what is in it.
    mounts: BTreeMap<PathBuf, Mount>,
    /// The project's folder and the home folder. Only something inside one is ever shown without a grant.
    private: Vec<PathBuf>,
    /// Nothing in these is.
    secret: Vec<PathBuf>,
    /// Those that any tool of the tree writes to, and so may put a link to anywhere in.
    writable: Vec<PathBuf>,
}

impl View {
    pub fn of_the_system(
        manifest: &Manifest,
        folder: &Path,
        protected: &Protected,
    ) -> Result<Self> {
        let real = |path: &Path| walk(path).0;
        // A system account's home may be one of the system's own folders.
        let home = std::env::home_dir()
            .map(|it| real(&it))
            .filter(|it| !it.ends_with("bin") && !it.ends_with("sbin"));
        let secret =
            [Some(protected.store), protected.cache, manifest.path()].into_iter().flatten();
        let mut view = Self {
            mounts: BTreeMap::new(),
            private: Vec::new(),
            secret: Vec::new(),
            writable: Vec::new(),
        };
        for path in SYSTEM
            .iter()
            .map(PathBuf::from)
            .chain(SETTINGS.iter().map(|it| Path::new("/etc").join(it)))
        {
            view.show(&path);
        }
        view.private = home.into_iter().chain([real(folder)]).collect();
        view.secret = secret.map(real).collect();
        view.writable =
            manifest.strangers_folders().filter(|it| it.1).map(|it| real(&it.0)).collect();
        for path in view.private.iter().chain(&view.secret).cloned().collect::<Vec<_>>() {
            // Only what is there can be covered, and the store may be made later.
            if view.is_inside_what_is_shown(&path) && !path.exists() {
                files::create_private_dir(&path)
                    .map_err(|cause| Error::host(format_args!("make {}", path.display()), cause))?;
            }
            view.mounts.entry(path).or_insert(Mount::Hidden);
        }
        Ok(view)
    }

    pub fn is_private(&self, path: &Path) -> bool {
        self.private.iter().any(|it| it.starts_with(path))
    }

    /// Whether no tool can have had a say in where it leads, or in what it holds.
    pub fn is_out_of_reach(&self, path: &Path) -> bool {
        !walk(path).1.iter().any(|step| self.writable.iter().any(|it| step.starts_with(it)))
    }

    /// To be read, if it is there and may be.
    pub fn show(&mut self, path: &Path) {
        let real = walk(path).0;
        let is_secret = self.secret.iter().any(|it| real.starts_with(it));
        if real.exists()
            && self.is_out_of_reach(path)
            && !is_secret
            && !self.is_private(&real)
            && !real.starts_with("/proc")
        {
            self.add_links(path);
            self.mounts.entry(real.clone()).or_insert(Mount::Read(real));
        }
    }

    pub fn grant(&mut self, folder: &Folder) -> Result<()> {
        let real = folder.host.clone();
        if folder.write {
            std::fs::create_dir_all(&real)
                .map_err(|cause| Error::host(format_args!("make {}", real.display()), cause))?;
        }
        self.add_links(&folder.named);
        self.put(&real, &real, folder.write);
        Ok(())
    }

    pub fn put(&mut self, folder: &Path, at: &Path, is_writable: bool) {
        self.mounts.insert(
            at.to_owned(),
            if is_writable { Mount::Write } else { Mount::Read }(folder.to_owned()),
        );
    }

    fn add_links(&mut self, path: &Path) {
        for step in walk(path).1 {
            if let Ok(target) = step.read_link() {
                self.mounts.insert(step, Mount::Link(target));
            }
        }
    }

    fn around(&self, path: &Path) -> Option<&Mount> {
        path.ancestors().skip(1).find_map(|it| self.mounts.get(it))
    }

    fn is_inside_what_is_shown(&self, path: &Path) -> bool {
        matches!(self.around(path), Some(Mount::Read(_) | Mount::Write(_)))
    }

    /// Bubblewrap's arguments. `folder` is made even if nothing in it is shown.
    pub fn arguments(&self, folder: &Path) -> Vec<OsString> {
        let (mut all, mut covers) = (Vec::new(), Vec::new());
        let mut add = |flag: &str, paths: &[&Path]| {
            all.extend(
                [flag.into()].into_iter().chain(paths.iter().map(|it| it.as_os_str().to_owned())),
            );
        };
        for (path, mount) in &self.mounts {
            match (mount, self.is_inside_what_is_shown(path)) {
                (Mount::Write(from), _) => add("--bind", &[from, path]),
                (Mount::Read(from), false) => add("--ro-bind", &[from, path]),
                (Mount::Link(target), false) => add("--symlink", &[target, path]),
                (Mount::Hidden, true) if path.is_dir() => {
                    add("--tmpfs", &[path]);
                    covers.push(path);
                }
                (Mount::Hidden, true) if path.exists() => {
                    add("--ro-bind", &[Path::new("/dev/null"), path]);
                }
                _ => {}
            }
        }
        add("--dir", &[folder]);
        for path in covers {
            add("--remount-ro", &[path]);
        }
        all
    }
}
