//! New projects. `tests/real` builds those that need a toolchain.

use crate::support::*;

#[test]
fn a_new_project_runs_and_passes_its_evals_with_no_toolchain() {
    let project = Project::bare();
    project.cli(&["init", "demo"]).exits(0);
    project.in_shell(r#"cd demo && "$@""#, &["--json"]).stops("success");
    project.in_shell(r#"cd demo && "$@""#, &["eval", "evals"]).exits(0);
}

#[test]
fn a_new_project_tells_its_model_of_a_misspelt_tool() {
    let project = Project::bare();
    project.cli(&["init", "demo"]).exits(0);
    let replies = json!([calling(&[("no_such_tool", json!({}))]), saying("done")]);
    project.write("demo/replies.json", replies.to_string());
    let run = project.json(&["--manifest", "demo/bulkhead.toml"]).stops("success");
    assert_eq!(statuses(&run.data("tool_result")), ["error"]);
}

#[test]
fn init_overwrites_nothing() {
    let project = Project::bare();
    project.write("demo/bulkhead.toml", "mine");
    assert_contains(&project.cli(&["init", "demo"]).error(2), "demo/bulkhead.toml");
    assert_eq!(project.read("demo/bulkhead.toml"), "mine");
    assert!(!project.path("demo/evals").exists());

    project.write("repository/.gitignore", "mine");
    project.cli(&["init", "repository"]).exits(0);
    let ignored = project.read("repository/.gitignore");
    assert!(ignored.starts_with("mine\n") && ignored.contains(".bulkhead"), "{ignored}");
}

#[test]
fn each_template_has_its_wit_its_eval_and_its_build_command() {
    let project = Project::bare();
    for language in ["rust", "python", "js"] {
        for (role, flags) in [("agent", &[][..]), ("tool", &["--tool"])] {
            let name = format!("{language}-{role}");
            project.cli(&[&["init", "--lang", language, &name], flags].concat()).exits(0);
            for part in ["bulkhead.toml", "build.sh", "evals", "guest", ".gitignore"] {
                assert!(project.path(&format!("{name}/{part}")).exists(), "{name}/{part}");
            }
            let wit = std::fs::read_to_string(repository().join("wit/agent.wit")).unwrap();
            let folder = if language == "rust" { "wit" } else { "wit/deps/bulkhead" };
            assert_eq!(project.read(&format!("{name}/{folder}/agent.wit")), wit);
        }
    }
}

#[test]
fn the_manifests_schema_is_printed_beside_a_broken_manifest_too() {
    let schema = Project::new("not toml").cli(&["schema"]).exits(0).value();
    assert!(schema["properties"]["policy"].is_object());
}
