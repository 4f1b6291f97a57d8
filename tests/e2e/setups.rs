//! What many runs have in common is stored once: their tools and versions.

use crate::support::server::rest_table;
use crate::support::*;

const ADDRESS: &str = "desk@example.com";

/// Its tool's description is long, and has something to mask.
fn project() -> Project {
    let description = format!("Write to {ADDRESS}. {}", "A long manual. ".repeat(300));
    let table = format!(
        "[[tools]]\nname = 'look'\ndescription = '{description}'\nrequest = {{ method = 'GET', url = 'http://127.0.0.1:9' }}\n"
    );
    Project::puppet(&format!("{OUTBOX}{table}"))
}

#[test]
fn runs_and_eval_cases_share_one_copy_and_each_is_whole() {
    let project = project();
    for text in ["plain", "for ana@example.com"] {
        project.order(&json!([send(text)])).stops("blocked");
        project.json(&["approve", "last"]).stops("success");
        project.cli(&["export", "last", "-o", "run.json", "--with-originals"]).exits(0);
        assert_contains(&project.read("run.json"), &format!("Write to {ADDRESS}. A long manual."));
        project.cli(&["replay", "run.json"]).exits(0);
    }
    let case = json!({ "input": "[]", "expected": { "stopReason": "success" } });
    assert_eq!(statuses(&project.judge(&[case.clone(), case], &[])), ["pass"; 2]);
    project.cli(&["replay", "last"]).exits(0);

    assert_eq!((project.count("runs"), project.count("setups")), (4, 1));
    assert_eq!(project.count("records WHERE length(data) > 4000 OR length(sealed) > 4000"), 0);
    assert!(!project.stored_bytes().contains(ADDRESS));
}

#[test]
fn one_is_pruned_with_the_last_run_that_has_it() {
    let project = project();
    let first = project.order(&json!([])).text("runId");
    project.edit_manifest(|text| text + &rest_table("more", "GET", "http://127.0.0.1:9"));
    project.order(&json!([])).stops("success");
    project.cli(&["prune"]).exits(0);
    assert_eq!(project.count("setups"), 2);
    project.cli(&["runs", "delete", &first]).exits(0);
    project.cli(&["prune"]).exits(0);
    assert_eq!(project.count("setups"), 1);
    project.cli(&["replay", "last"]).exits(0);
}

#[test]
fn what_only_a_setup_has_sealed_follows_the_key() {
    const NEW: &str = "a-new-key-of-thirty-two-characters";
    let project = project();
    project.order(&json!([send("plain")])).stops("blocked");
    let project = project.with_variable("BULKHEAD_NEW_SEALING_KEY", NEW);
    assert_eq!(project.json(&["store", "rotate-key"]).exits(0).value()["resealed"], 1);
    let project = project.with_variable("BULKHEAD_SEALING_KEY", NEW);
    project.json(&["approve", "last"]).stops("success");
}

#[test]
fn a_delegates_runs_share_one_too() {
    let project = team::puppets("", OUTBOX);
    for _ in 0..2 {
        project.order(&json!([team::delegate(&json!([]))])).stops("success");
    }
    assert_eq!((project.count("runs"), project.count("setups")), (4, 2));
}
