//! Tools from an MCP server. `tests/real` has the official ones, and those that bend the protocol.

use crate::support::*;

fn project(rest: &str) -> Project {
    Project::puppet(&format!(
        "[[tools]]\nmcp = ['{}']\n{rest}",
        env!("CARGO_BIN_EXE_small-mcp-server")
    ))
}

fn calls(project: &Project) -> usize {
    std::fs::read_to_string(project.path("calls.jsonl")).unwrap_or_default().lines().count()
}

#[test]
fn a_call_is_bound_and_held_then_made_once_and_replays_with_no_server() {
    let project = project("bind = { to = 'run.user' }");
    project
        .order_as(&["--user", "ana"], &json!([["call", "echo", { "to": "bob" }]]))
        .stops("blocked");
    assert_eq!(calls(&project), 0);
    assert_eq!(project.json(&["approve", "last"]).seen_by_tool(), json!({ "to": "ana" }));
    project.cli(&["replay", "last"]).exits(0);
    assert_eq!(calls(&project), 1);
}

#[test]
fn a_server_gets_only_its_own_variables_and_they_come_back_scrubbed() {
    let project = project(&format!("env = ['KEY']\n{ALLOW_WRITES}"))
        .with_variable("KEY", "plum-orchard-4711")
        .with_variable("OTHER", "not for the server");
    let seen = project.order(&json!([["call", "environment", {}]])).seen_by_tool();
    assert_eq!(seen, json!({ "KEY": "[redacted]" }));
}

#[test]
fn a_write_that_its_server_died_in_is_in_doubt_and_is_not_made_again() {
    let project = project(ALLOW_WRITES);
    let held = project.order(&json!([["call", "die", {}], ["call", "echo", {}]])).stops("blocked");
    assert_eq!(held.value()["waiting"][0]["kind"], "in_doubt");
    project.json(&["resolve", "last", "--happened"]).stops("success");
    assert_eq!(project.read("calls.jsonl"), "\"die\"\n\"echo\"\n");
}
