//! `serve` or `ui`, for as long as a test holds it.

use std::io::BufReader;
use std::process::{Child, Command, Stdio};

use reqwest::{Client, Method, RequestBuilder};
use serde_json::Value;

use super::Project;

pub const TOKEN: &str = "the-backends-own-token";

pub struct Served {
    child: Child,
    pub url: String,
}

impl Served {
    pub fn api(project: &Project, flags: &[&str]) -> Self {
        Self::api_after(project, ":", flags)
    }

    /// In a shell that has first run `setting`, such as a `ulimit`.
    pub fn api_after(project: &Project, setting: &str, flags: &[&str]) -> Self {
        // Many tests kill a server, and then wait for the next one to take over.
        let lease: &[_] = if flags.contains(&"--lease") { &[] } else { &["--lease", "5"] };
        Self::start(project, setting, &[&["serve", "--port", "0"], lease, flags].concat())
    }

    pub fn dashboard(project: &Project) -> Self {
        Self::start(project, ":", &["ui"])
    }

    pub fn start(project: &Project, setting: &str, args: &[&str]) -> Self {
        let mut command = project.program("/bin/sh");
        command.args([
            "-c",
            &format!(r#"{setting}; exec "$@""#),
            "sh",
            env!("CARGO_BIN_EXE_bulkhead-e2e"),
        ]);
        command.args(args).arg("--json").env("BULKHEAD_TOKEN", TOKEN).stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        let output =
            serde_json::Deserializer::from_reader(BufReader::new(child.stdout.as_mut().unwrap()));
        let said: Value = output.into_iter().next().expect("it did not start").unwrap();
        Self { child, url: said["url"].as_str().unwrap().to_owned() }
    }

    /// With no token.
    pub fn bare(&self, method: Method, path: &str) -> RequestBuilder {
        Client::builder().no_proxy().build().unwrap().request(method, format!("{}{path}", self.url))
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.bare(Method::GET, path).bearer_auth(TOKEN)
    }

    pub fn post(&self, path: &str, body: &Value) -> RequestBuilder {
        self.bare(Method::POST, path).bearer_auth(TOKEN).json(body)
    }

    pub fn connect(&self) -> std::net::TcpStream {
        std::net::TcpStream::connect(self.url.trim_start_matches("http://")).unwrap()
    }

    /// A limit on the size of files fails a write just as a full disk does, and needs no root.
    #[cfg(target_os = "linux")]
    pub fn limit_files_to(&self, bytes: Option<u64>) {
        use rustix::process::{Pid, Resource, Rlimit, prlimit};
        let limit = Rlimit { current: bytes, maximum: None };
        prlimit(Some(Pid::from_child(&self.child)), Resource::Fsize, limit).unwrap();
    }

    pub fn terminate(&self) {
        let kill = format!("kill -TERM {}", self.child.id());
        assert!(Command::new("/bin/sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn exit_code(mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
