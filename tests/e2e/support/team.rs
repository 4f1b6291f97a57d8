//! A project whose agent has a delegate, `helper`, with its manifest beside the first.

use super::{Outcome, Project, Value, calling, json, saying};

pub const HELPER: &str =
    "[[tools]]\nagent = 'helper.toml'\nname = 'helper'\ndescription = 'Helps.'\n";
pub const PUPPET: &str = "[agent]\ncomponent = 'guests/puppet.wasm'\ngrants = ['read-memory', 'write-memory', 'event-sink', 'model']\n\
    [model]\nscript = 'script.json'\n";
pub const SCRIPTED: &str = "[model]\nscript = 'helper.json'\n";

/// Both are the puppet.
pub fn puppets(parents: &str, helpers: &str) -> Project {
    let project = Project::puppet(&format!("{HELPER}{parents}"));
    project.write("helper.toml", format!("{PUPPET}{helpers}"));
    project
}

/// Both are the built-in agent. The first delegates and says "Done.", and the helper makes these calls, one in each step.
pub fn scripted(parents: &str, helpers: &str, calls: &[(&str, Value)]) -> Project {
    let project =
        Project::scripted(&format!("{HELPER}{parents}"), &[asking("Do it."), saying("Done.")]);
    project.write("helper.toml", format!("{SCRIPTED}{helpers}"));
    script(&project, "helper.json", calls, "Helped.");
    project
}

pub fn script(project: &Project, file: &str, calls: &[(&str, Value)], answer: &str) {
    project.write(
        file,
        calls.chunks(1).map(calling).chain([saying(answer)]).collect::<Value>().to_string(),
    );
}

pub fn asking(goal: &str) -> Value {
    calling(&[("helper", json!({ "goal": goal }))])
}

/// The puppet's order to have the helper obey these.
pub fn delegate(orders: &Value) -> Value {
    json!(["call", "helper", { "goal": orders.to_string() }])
}

/// The trace of a run's last child.
pub fn child(project: &Project, parent: &Outcome) -> Outcome {
    let id = parent.value()["childRunIds"].as_array().unwrap().last().unwrap().clone();
    project.json(&["trace", id.as_str().unwrap(), "--unmask"])
}
