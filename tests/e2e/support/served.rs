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
        Self::start(project, &[&["serve", "--port", "0"], flags].concat())
    }

    pub fn dashboard(project: &Project) -> Self {
        Self::start(project, &["ui"])
    }

    fn start(project: &Project, args: &[&str]) -> Self {
        let mut command = project.program(env!("CARGO_BIN_EXE_bulkhead-e2e"));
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
