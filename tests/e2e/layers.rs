//! The rules of `docs/architecture.md`, held against the source.

use std::path::Path;

use crate::support::repository;

/// Each may use only those after it.
const LAYERS: &str = "cli web mcp present init eval host telemetry run tool sandbox capability model \
    memory trace progress event store net secret manifest files json terms time error vocabulary names";
/// A crate, and the only modules that may name it.
const DOORS: &[(&str, &[&str])] = &[
    ("rusqlite", &["store"]),
    ("reqwest", &["net", "tool"]),
    ("wasmtime", &["sandbox", "capability"]),
    ("axum", &["web"]),
    ("clap", &["cli"]),
];

/// Without comments and unit tests.
fn code(path: &Path) -> String {
    if let Ok(files) = path.read_dir() {
        return files.map(|file| code(&file.unwrap().path())).collect();
    }
    let text = std::fs::read_to_string(path).unwrap();
    let lines = text.lines().take_while(|line| *line != "#[cfg(test)]");
    lines.filter(|line| !line.trim().starts_with("//")).flat_map(|line| [line, "\n"]).collect()
}

#[test]
fn modules_depend_one_way_and_each_door_is_in_one_place() {
    let layers: Vec<&str> = LAYERS.split_whitespace().collect();
    let host = layers.iter().position(|it| *it == "host").unwrap();
    for file in repository().join("host/src").read_dir().unwrap() {
        let path = file.unwrap().path();
        let (module, code) = (path.file_stem().unwrap().to_str().unwrap(), code(&path));
        if matches!(module, "lib" | "main") {
            continue;
        }
        let own = layers.iter().position(|it| *it == module).expect(module);
        // What a macro names is used where it is expanded.
        for after in code.replace("$crate::", "").split("crate::").skip(1) {
            let end =
                after.find(
                    |it: char| {
                        if after.starts_with('{') { it == '}' } else { !it.is_alphanumeric() }
                    },
                );
            for used in
                after[..end.unwrap()].split([',', '{']).map(str::trim).filter(|it| !it.is_empty())
            {
                // What the crate exports counts as `host`.
                let place = layers.iter().position(|it| *it == used).unwrap_or(host);
                assert!(place >= own, "{module} uses {used}");
            }
        }
        for (name, users) in DOORS.iter().filter(|(name, _)| code.contains(&format!("{name}::"))) {
            assert!(users.contains(&module), "{module} uses {name}");
        }
    }
}
