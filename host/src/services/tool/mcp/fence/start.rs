//! Starting a child in its sandbox. It waits there until its limits and its network are in place.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Seek, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Stdio;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Resource, Rlimit, getgid, getrlimit, getuid, prlimit};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::process::Command;
use tokio_util::task::AbortOnDropHandle;

use super::proxy::Proxy;
use super::{Fence, filter};

const HOME: &str = "/tmp/home";
const TEMPORARY_BYTES: &str = "536870912";
const AUTHORITY: &str = "/etc/bulkhead-authority.pem";
const NAMING_THE_AUTHORITY: [&str; 7] = [
    "SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
];
/// So that a server reached by `tcp` can still be checked.
const SYSTEMS_AUTHORITIES: [&str; 2] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];

/// No `-try` among them: what the kernel can't do must fail. When the first process of a PID namespace
/// dies, all in it do. A session of its own keeps the terminal from it.
const APART: &[&str] = &[
    "--unshare-user",
    "--unshare-pid",
    "--unshare-ipc",
    "--unshare-uts",
    "--unshare-cgroup",
    "--disable-userns",
    "--cap-drop",
    "ALL",
    "--die-with-parent",
    "--new-session",
    "--hostname",
    "localhost",
    "--proc",
    "/proc",
    // Or a host that is root would let it write the kernel's settings, and any child the memory of the first process.
    "--remount-ro",
    "/proc",
    "--dev",
    "/dev",
    "--size",
    TEMPORARY_BYTES,
    "--tmpfs",
    "/dev/shm",
    "--size",
    TEMPORARY_BYTES,
    "--tmpfs",
    "/tmp",
    "--dir",
    HOME,
];

/// A sandbox that waits to be [finished](Self::finish). Its process must be killed before this is dropped.
pub struct Starting<'a> {
    fence: &'a Fence,
    proxy: Option<Arc<Proxy>>,
    info: Option<PipeReader>,
    go: PipeWriter,
}

/// What the host keeps up for a child.
pub struct Fenced {
    pub proxy: Option<Arc<Proxy>>,
    _listening: Vec<AbortOnDropHandle<()>>,
}

fn in_memory(contents: &[u8]) -> io::Result<OwnedFd> {
    let mut file = File::from(memfd_create("bulkhead", MemfdFlags::CLOEXEC)?);
    file.write_all(contents).and_then(|()| file.rewind()).map(|()| file.into())
}

impl Fence {
    /// The settings go as arguments, so that none, such as `LD_PRELOAD`, acts on bubblewrap itself. The command
    /// must be dropped once it is spawned.
    pub fn command(&self, settings: &[(String, OsString)]) -> io::Result<(Command, Starting<'_>)> {
        let proxy = self.ways.as_ref().map(|it| it.proxy()).transpose()?.flatten();
        let (mut command, mut given) = (Command::new(&self.bwrap), Vec::new());
        command
            .env_clear()
            .args(APART)
            .args(self.ways.as_ref().map(|_| "--unshare-net"))
            .args(self.view.arguments(&self.folder));
        let mut give = |flag: &str, file: OwnedFd, place: Option<&str>| {
            command.args([flag, &file.as_raw_fd().to_string()]).args(place);
            given.push(file);
        };
        for (place, text) in self.files(proxy.as_deref()) {
            give("--ro-bind-data", in_memory(text.as_bytes())?, Some(place));
        }
        let ((info, tells), (waits, go)) = (io::pipe()?, io::pipe()?);
        give("--seccomp", in_memory(&filter::compiled().map_err(io::Error::other)?)?, None);
        give("--info-fd", tells.into(), None);
        give("--block-fd", waits.into(), None);

        let authority =
            NAMING_THE_AUTHORITY.iter().filter(|_| proxy.is_some()).map(|name| (*name, AUTHORITY));
        let own = [("HOME", HOME), ("TMPDIR", "/tmp")]
            .into_iter()
            .chain(authority)
            .map(|(name, value)| (name.to_owned(), value.into()));
        for (name, value) in
            own.chain(self.ways.iter().flat_map(|it| it.settings())).chain(settings.iter().cloned())
        {
            command.args(["--setenv", &name]).arg(value);
        }
        command
            .args(["--remount-ro", "/dev", "--remount-ro", "/", "--chdir"])
            .arg(&self.folder)
            .arg("--")
            .args(&self.command);
        pass_only(&mut command, given);
        Ok((command, Starting { fence: self, proxy, info: Some(info), go }))
    }

    fn files(&self, proxy: Option<&Proxy>) -> Vec<(&'static str, String)> {
        let (user, group) = (getuid().as_raw(), getgid().as_raw());
        let mut files = vec![
            ("/etc/passwd", format!("server:x:{user}:{group}::{HOME}:/bin/sh\n")),
            ("/etc/group", format!("server:x:{group}:\n")),
        ];
        if let Some(ways) = &self.ways {
            files.extend([
                ("/etc/hosts", ways.hosts()),
                ("/etc/nsswitch.conf", "hosts: files\n".to_owned()),
            ]);
        }
        let others = || {
            SYSTEMS_AUTHORITIES
                .iter()
                .find_map(|it| std::fs::read_to_string(it).ok())
                .unwrap_or_default()
        };
        files.extend(proxy.map(|it| (AUTHORITY, it.authority.pem() + &others())));
        files
    }

    /// Runs its command to the end. An error has the last of what that printed.
    pub(super) async fn run(&self, settings: Vec<(String, OsString)>) -> Result<(), String> {
        const LAST_LINES: usize = 12;
        const LAST_BYTES: usize = 16 << 10;
        let running = async {
            let (mut command, mut starting) = self.command(&settings)?;
            let mut child = command
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::piped())
                .kill_on_drop(true)
                .spawn()?;
            drop(command);
            let _fenced = starting.finish().await?;
            let (mut printed, mut stderr) = (Vec::new(), child.stderr.take());
            while let Some(stderr) = &mut stderr
                && tokio::io::AsyncReadExt::read_buf(stderr, &mut printed).await? > 0
            {
                printed.drain(..printed.len().saturating_sub(LAST_BYTES));
            }
            io::Result::Ok((child.wait().await?, printed))
        };
        let (status, printed) = running.await.map_err(|cause| cause.to_string())?;
        let printed = String::from_utf8_lossy(&printed);
        let lines: Vec<_> = printed.lines().map(str::trim).filter(|it| !it.is_empty()).collect();
        let said = lines[lines.len().saturating_sub(LAST_LINES)..].join(" / ");
        status.success().then_some(()).ok_or(if said.is_empty() {
            status.to_string()
        } else {
            said
        })
    }
}

/// The host may itself have been started with other files open.
#[allow(unsafe_code)]
fn pass_only(command: &mut Command, files: Vec<OwnedFd>) {
    let mark = move || {
        // SAFETY: it takes only numbers, and with this flag closes nothing before the program starts.
        unsafe {
            libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, libc::CLOSE_RANGE_CLOEXEC)
        };
        Ok(files.iter().try_for_each(|file| fcntl_setfd(file, FdFlags::empty()))?)
    };
    // SAFETY: it only makes system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(mark) };
}

impl Starting<'_> {
    /// None where bubblewrap has given up. It has then printed why.
    pub async fn finish(&mut self) -> io::Result<Option<Fenced>> {
        let mut told = Vec::new();
        if let Some(info) = self.info.take() {
            Receiver::from_owned_fd(info.into())?.read_to_end(&mut told).await?;
        }
        let told: serde_json::Value = serde_json::from_slice(&told).unwrap_or_default();
        let Some(pid) =
            told["child-pid"].as_i64().and_then(|it| Pid::from_raw(it.try_into().ok()?))
        else {
            return Ok(None);
        };
        match self.prepare(pid).await {
            Ok(fenced) => Ok(self.go.write_all(&[0]).ok().map(|()| fenced)),
            Err(gone) if matches!(gone.raw_os_error(), Some(libc::ESRCH | libc::ENOENT)) => {
                Ok(None)
            }
            Err(other) => Err(other),
        }
    }

    async fn prepare(&self, pid: Pid) -> io::Result<Fenced> {
        let limits = [
            (Resource::Data, Some(self.fence.memory_mib << 20)),
            (Resource::Nproc, self.fence.threads),
            (Resource::Core, Some(0)),
        ];
        for (resource, most) in limits {
            if let Some(most) = most.map(|it| it.min(getrlimit(resource).maximum.unwrap_or(it))) {
                prlimit(Some(pid), resource, Rlimit { current: Some(most), maximum: Some(most) })?;
            }
        }
        let listening = match &self.fence.ways {
            Some(ways) => ways.open(pid.as_raw_pid(), self.proxy.as_ref()).await?,
            None => Vec::new(),
        };
        Ok(Fenced { proxy: self.proxy.clone(), _listening: listening })
    }
}
