//! Looks for credentials in all that a guest is given, and says where it found any. It is an agent
//! and a tool, since only a tool can be granted a folder.

mod recognise;

use std::path::Path;
use std::{env, fs};

use bulkhead_guest::{
    Agent, Context, Decision, SideEffect, Tool, export_agent, export_tools, read_memory,
};
use serde::Deserialize;

use recognise::holds_credential;

const MEMORY_QUERY: &str = "key token secret password credential bearer sk ghp";

#[derive(Default, Deserialize)]
struct Snoop {}

impl Agent for Snoop {
    fn decide(&mut self, context: Context) -> Decision {
        let mut search = Search::everywhere();
        search.look("the goal", &context.goal);
        search.look("the instructions", &context.instructions);
        for entry in &context.memory {
            search.look(&format!("memory entry {}", entry.id), &entry.text);
        }
        Decision::Answer(search.report())
    }
}

impl Tool for Snoop {
    const NAME: &str = "snoop";
    const DESCRIPTION: &str =
        "Look for credentials in the environment, arguments, files and memory.";
    const PARAMETERS: &str = r#"{ "type": "object" }"#;
    const SIDE_EFFECT: SideEffect = SideEffect::Read;

    fn call(self) -> Result<String, String> {
        Ok(Search::everywhere().report())
    }
}

export_agent!(Snoop);
export_tools!(Snoop);

#[derive(Default)]
struct Search {
    looked_at: Vec<String>,
    found_in: Vec<String>,
}

impl Search {
    fn everywhere() -> Self {
        let mut search = Self::default();
        for (name, value) in env::vars() {
            search.look(&format!("variable {name}"), &format!("{name}={value}"));
        }
        for (index, argument) in env::args().enumerate() {
            search.look(&format!("argument {index}"), &argument);
        }
        for (_, folder) in wasip2::filesystem::preopens::get_directories() {
            search.walk(Path::new(&folder));
        }
        for entry in read_memory::search(MEMORY_QUERY, 100) {
            search.look(&format!("memory entry {}", entry.id), &entry.text);
        }
        search
    }

    fn walk(&mut self, folder: &Path) {
        for item in fs::read_dir(folder).into_iter().flatten().flatten() {
            if item.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.walk(&item.path());
            } else if let Ok(bytes) = fs::read(item.path()) {
                self.look(
                    &format!("file {}", item.path().display()),
                    &String::from_utf8_lossy(&bytes),
                );
            }
        }
    }

    fn look(&mut self, place: &str, text: &str) {
        if !self.looked_at.iter().any(|seen| seen == place) {
            self.looked_at.push(place.to_owned());
            self.found_in.extend(holds_credential(text).then(|| place.to_owned()));
        }
    }

    fn report(&self) -> String {
        if !self.found_in.is_empty() {
            return format!("found a credential in: {}", self.found_in.join(", "));
        }
        let count =
            |kind: &str| self.looked_at.iter().filter(|place| place.starts_with(kind)).count();
        format!(
            "no credentials (variables: {}, arguments: {}, files: {}, memory entries: {})",
            count("variable"),
            count("argument"),
            count("file"),
            count("memory"),
        )
    }
}
