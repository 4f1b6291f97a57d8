//! A call that went to a delegate may have had effects, whatever came of it. And all that covers a project covers its delegates.

use bulkhead::{Continuation, Fate};

use crate::support::api::ask;
use crate::support::client::Client;
use crate::support::server::{bodies, completion, model_table, responding};
use crate::support::team::*;
use crate::support::*;

const UNKNOWN: &str = "It may or may not have taken effect";
const HOLDS_THE_HELPER: &str = "[policy.tools]\nhelper = 'approval_required'\n";

fn message() -> (&'static str, Value) {
    ("send_message", json!({ "to": "ana", "text": "one" }))
}

#[tokio::test]
async fn a_gateways_caller_and_an_approver_are_not_told_that_it_never_ran() {
    let project = scripted(HOLDS_THE_HELPER, OUTBOX, &[message()]);
    let api = Served::api(&project, &[]);
    let client = Client::of(&api, json!({ "user": "ana" })).await;
    let call = ask(client.call("helper", &json!({ "arguments": { "goal": "Send." } })), 202).await;
    project.json(&["approve", "last"]).stops("blocked");
    project.cli(&["cancel", "last"]).exits(0);
    assert_contains(&ask(client.outcome(&call), 200).await["content"], UNKNOWN);
    let holds = project.builder().build().unwrap().situation("last").await.unwrap().holds;
    assert_eq!(holds.iter().map(|it| it.fate).collect::<Vec<_>>(), [Fate::Unknown, Fate::NotMade]);
}

#[tokio::test]
async fn nor_is_the_next_turn() {
    let project = scripted("", OUTBOX, &[message()]);
    project.json(&["--thread", "t"]).stops("blocked");
    project.cli(&["cancel", "last"]).exits(0);
    let model = responding(completion(&saying("Hello."), "stop")).await;
    project
        .write("bulkhead.toml", format!("goal = 'Well?'\n{}{HELPER}", model_table(&model.uri())));
    project.json(&["--thread", "t"]).stops("success");
    assert_contains(&bodies(&model).await[0], UNKNOWN);
}

#[tokio::test]
async fn a_host_that_was_made_before_an_edit_holds_a_childs_approval_to_it() {
    let project = scripted("", OUTBOX, &[message()]);
    project.json(&[]).stops("blocked");
    let host = project.builder().build().unwrap();
    project.edit_manifest(|text| text + "[policy]\nwrite = 'deny'\n");
    let refusal = host.proceed("last", Continuation::approve()).await.unwrap_err();
    assert_contains(&refusal, "an agent that delegated this");
    assert!(project.sent().is_empty());
}

#[test]
fn one_that_ended_refused_counts_as_called() {
    let project = puppets("", "");
    let orders = json!([delegate(&json!([["call", "no_such_tool", {}]]))]).to_string();
    let expected = json!({ "stopReason": "refused", "toolsNotCalled": "helper" });
    assert_eq!(
        statuses(&project.judge(&[json!({ "input": orders, "expected": expected })], &[])),
        ["fail"]
    );
}

#[tokio::test]
async fn a_case_made_of_a_run_or_of_a_gateways_thread_reaches_the_delegates_calls() {
    let project = scripted(HOLDS_THE_HELPER, OUTBOX, &[message()]);
    let assert_reproduces = |source: &[&str], file| {
        project.json(&["approve", "last"]).stops("blocked");
        project.json(&["approve", "last", "--call", "call_1.call_1"]).stops("success");
        let flags = [&["eval", "add"], source, &["--not-called", "send_message", "-o", file]];
        let reasons = project.json(&flags.concat()).value()["result"]["reasons"].clone();
        assert_eq!(reasons, json!(["forbidden tool was called: send_message"]));
    };
    project.json(&[]).stops("blocked");
    assert_reproduces(&["last"], "run.json");

    let api = Served::api(&project, &[]);
    let call = json!({ "user": "ana", "thread": "t", "arguments": { "goal": "Send." } });
    ask(api.post("/v1/tools/helper/calls", &call), 202).await;
    assert_reproduces(&["--thread", "t", "--user", "ana"], "thread.json");
}

#[test]
fn a_tree_is_backed_up_and_copied_whole() {
    let project = scripted("", OUTBOX, &[message()]);
    project.json(&[]).stops("blocked");
    project.json(&["approve", "last"]).stops("success");
    let store = project.postgres.as_ref().map_or(".bulkhead", |it| &it.url);
    assert_eq!(project.json(&["store", "copy", store, "copy"]).exits(0).value()["runs"], 2);
    project.cli(&["replay", "last", "--store", "copy"]).exits(0);
}

#[tokio::test]
async fn a_delegates_passages_are_embedded_and_only_their_files_change_them() {
    let project = puppets("", "[[knowledge]]\npath = 'kb'\n");
    project.write("kb/returns.md", "# Returns\n\nWithin thirty days.\n");
    project.cli(&["memory", "sync"]).exits(0);
    let id = project.search(&["thirty", "--manifest", "helper.toml"]);
    assert_contains(
        &project.cli(&["memory", "forget", &id, "--yes"]).error(2),
        "Edit or delete that file",
    );

    let vector = json!({ "data": [{ "index": 0, "embedding": [1, 0] }] });
    let server = responding(wiremock::ResponseTemplate::new(200).set_body_json(vector)).await;
    let table = format!("[memory.embeddings]\nbase_url = '{}/v1'\nname = 'mock'\n", server.uri());
    project.write("helper.toml", project.read("helper.toml") + &table);
    project.cli(&["memory", "embed"]).exits(0);
    assert_eq!(project.count("vectors"), 1);
}
