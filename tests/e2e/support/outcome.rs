use std::process::Child;

use serde_json::Value;

const PATH_EVENTS: &[&str] =
    &["context_built", "decision", "policy_decision", "tool_result", "stop"];

/// What a command printed, and how it ended.
#[derive(Debug)]
pub struct Outcome {
    /// Absent where a signal killed it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let outcome = Self {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        };
        assert!(!outcome.stderr.contains("panicked"), "{outcome:?}");
        outcome
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        let tail = |text: &str| {
            text[text.floor_char_boundary(text.len().saturating_sub(1500))..].to_owned()
        };
        assert_eq!(
            self.code,
            Some(code),
            "\nstdout: {}\nstderr: {}",
            tail(&self.stdout),
            tail(&self.stderr)
        );
        self
    }

    /// The message of a command that refused, and printed no result.
    #[track_caller]
    pub fn error(self, code: i32) -> String {
        let this = self.exits(code);
        assert_eq!(this.stdout, "");
        this.stderr
            .split_once("error: ")
            .map_or(&*this.stderr, |(_, message)| message)
            .trim()
            .to_owned()
    }

    #[track_caller]
    pub fn stops(self, reason: &str) -> Self {
        assert_eq!(self.value()["stopReason"], reason, "{}", self.value()["why"]);
        self.exits(match reason {
            "success" => 0,
            "blocked" => 4,
            _ => 1,
        })
    }

    #[track_caller]
    pub fn value(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    pub fn list(&self) -> Vec<Value> {
        self.value().as_array().unwrap().clone()
    }

    pub fn text(&self, key: &str) -> String {
        self.value()[key].as_str().unwrap_or_else(|| panic!("no {key} in {self:?}")).to_owned()
    }

    pub fn events(&self) -> Vec<Value> {
        self.value()["events"].as_array().unwrap().clone()
    }

    /// The data of each event of this type.
    pub fn data(&self, kind: &str) -> Vec<Value> {
        self.events()
            .into_iter()
            .filter(|event| event["type"] == kind)
            .map(|event| event["data"].clone())
            .collect()
    }

    pub fn host_path(&self) -> Vec<String> {
        let kinds = self
            .events()
            .into_iter()
            .filter(|event| event["source"] == "host")
            .map(|event| event["type"].as_str().unwrap().to_owned());
        kinds.filter(|kind| PATH_EVENTS.contains(&kind.as_str())).collect()
    }

    /// What the puppet saw, in a run that succeeded.
    #[track_caller]
    pub fn seen(self) -> Value {
        serde_json::from_str(&self.stops("success").text("answer")).unwrap()
    }

    /// What the first tool that the puppet called saw.
    #[track_caller]
    pub fn seen_by_tool(self) -> Value {
        let seen = self.seen();
        serde_json::from_str(seen[0]["ok"].as_str().unwrap_or_else(|| panic!("{seen}"))).unwrap()
    }
}
