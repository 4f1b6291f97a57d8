//! A tree of runs: its waits, its end, and what covers it whole.

use wiremock::ResponseTemplate;

use crate::support::api::ask;
use crate::support::server::{completion, in_turn, model_table, responding, rest_table};
use crate::support::team::*;
use crate::support::*;

fn message(text: &str) -> (&'static str, Value) {
    ("send_message", json!({ "to": "ana", "text": text }))
}

#[test]
fn a_childs_answer_is_the_result_and_its_tokens_are_the_parents_too() {
    let project = scripted("", "[agent]\noutput_schema = 'schema.json'\n", &[]);
    project.write("schema.json", r#"{"required": ["total"]}"#);
    project.write("helper.json", json!([saying("Five."), saying(r#"{"total": 5}"#)]).to_string());
    let run =
        project.json(&["--user", "ana", "--tenant", "shop", "--thread", "t"]).stops("success");
    assert_eq!(run.data("tool_result")[0]["content"], r#"{"total": 5}"#);
    let (own, child) = (run.value(), child(&project, &run).value());
    assert_eq!((&child["parentRunId"], &child["goal"]), (&own["runId"], &json!("Do it.")));
    assert!(["user", "tenant", "thread"].iter().all(|key| child[key] == own[key]));
    let tokens = |usage: &Value| usage["inputTokens"].as_u64().unwrap();
    let of_parent: u64 = run.data("model_call").iter().map(|it| tokens(&it["usage"])).sum();
    assert_eq!(tokens(&own["usage"]), of_parent + tokens(&child["usage"]));
    let stats = project.json(&["stats"]).value();
    assert_eq!((&stats["runs"], tokens(&stats)), (&json!(1), tokens(&own["usage"])));
    assert_contains(&project.cli(&["trace", "last"]).stdout, "part of");
}

#[test]
fn what_a_grandchild_waits_for_is_decided_in_the_root_once() {
    let project = puppets("", &HELPER.replace("helper.toml", "last.toml"));
    project.write(
        "last.toml",
        format!("{PUPPET}{OUTBOX}[policy.tools.send_message]\neditable = ['text']\n"),
    );
    let deep = json!([send("one"), ["ask", "More?"], send("two")]);
    let held = project.order(&json!([delegate(&json!([delegate(&deep)]))])).stops("blocked");
    let waiting = held.value()["waiting"][0].clone();
    assert_eq!(
        (&waiting["callId"], &waiting["arguments"]["text"]),
        (&json!("call_1.call_1.call_1"), &json!("one"))
    );
    assert_eq!(project.json(&["runs", "--waiting"]).list().len(), 1);
    for command in ["approve", "cancel"] {
        assert_contains(
            &project.cli(&[command, waiting["childRunId"].as_str().unwrap()]).error(2),
            &held.text("runId"),
        );
    }
    assert_contains(&project.cli(&["approve", "last", "--set", "to=bob"]).error(2), "not editable");

    let asked = project.json(&["approve", "last", "--set", "text=edited"]).stops("blocked");
    assert_eq!(asked.value()["waiting"][0]["question"], "More?");
    project.json(&["answer", "last", "Yes."]).stops("blocked");
    project.cli(&["approve", "last", "--call", "call_1.call_1.call_1"]).exits(2);
    let done = project
        .json(&["deny", "last", "--call", "call_1.call_1.call_3", "--reason", "Enough."])
        .stops("success");
    assert!(["Yes.", "Enough."].iter().all(|it| done.text("answer").contains(it)));
    assert_eq!(project.sent().iter().map(|it| &it["text"]).collect::<Vec<_>>(), ["edited"]);

    project.cli(&["export", "last", "-o", "tree.json", "--with-originals"]).exits(0);
    let elsewhere = Project::bare();
    elsewhere.write("tree.json", project.read("tree.json"));
    assert_eq!(
        elsewhere.json(&["replay", "tree.json"]).exits(0).value()["children"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    let mut bundle: Value = project.read("tree.json").parse().unwrap();
    bundle["children"][1]["records"][0]["data"]["goal"] = "[]".into();
    elsewhere.write("tree.json", bundle.to_string());
    assert_eq!(elsewhere.json(&["replay", "tree.json"]).exits(1).value()["identical"], false);
}

#[test]
fn an_approval_does_not_reach_a_second_hold_of_the_childs_call() {
    let rule =
        "[policy.tools.send_message]\ntotal = { per = 'tenant', window = '1 day', max = 1 }\n";
    let project = puppets("", &format!("{OUTBOX}{rule}"));
    let [first, second] = ["one", "two"].map(|it| {
        project.order(&json!([delegate(&json!([send(it)]))])).stops("blocked").text("runId")
    });
    project.json(&["approve", &first]).stops("success");
    assert_eq!(
        project.json(&["approve", &second, "--hold", "1"]).stops("blocked").value()["waiting"][0]["hold"],
        2
    );
    project.json(&["resume", &second]).stops("blocked");
    project.cli(&["approve", &second, "--hold", "1"]).exits(2);
    assert_eq!(project.sent().len(), 1);
    project.json(&["approve", &second, "--hold", "2"]).stops("success");
}

#[test]
fn a_childs_held_call_expires() {
    let project = scripted("[policy]\nexpires = '1 second'\n", OUTBOX, &[message("late")]);
    let held = project.json(&[]).stops("blocked");
    assert!(held.value()["waiting"][0]["expiresAt"].is_string());
    wait_until(|| project.json(&["resume", "last"]).code == Some(0));
    assert_contains(&child(&project, &held).data("tool_result")[0], "it expired");
    assert!(project.sent().is_empty());
}

#[test]
fn cancelling_and_deleting_take_the_whole_tree() {
    let project = scripted("", OUTBOX, &[message("one")]);
    let held = project.json(&["--thread", "t"]).stops("blocked");
    project.cli(&["cancel", "last"]).exits(0);
    let ended = child(&project, &held).value();
    assert_eq!((&ended["stopReason"], &ended["waiting"]), (&json!("cancelled"), &json!([])));
    project.cli(&["replay", "last"]).exits(0);
    // Or this would be a repeat of a call that still waits.
    project.json(&["--thread", "t"]).stops("blocked");
    project.cli(&["runs", "delete", &held.text("runId")]).exits(0);
    assert_eq!(project.runs().len(), 2);
}

#[test]
fn forgetting_what_a_child_read_erases_its_tree_and_forgetting_a_user_deletes_it() {
    let project = puppets("", "");
    project
        .import(&[], &[json!({ "id": "pet", "scope": "project", "text": "an axolotl" })])
        .exits(0);
    project.edit_manifest(|text| text + "[memory]\nrecent = false\n");
    let orders = json!([delegate(&json!([
        ["search", "any", "axolotl"],
        ["write", "semantic", "project", "a newt"]
    ]))]);
    project.write("bulkhead.toml", project.read("bulkhead.toml") + "packet_entries = 0\n");
    let run = project.order_as(&["--user", "ana"], &orders).stops("success");
    assert_eq!(
        project.json(&["memory", "rollback", "last"]).value()["withdrawn"][0]["text"],
        "a newt"
    );
    let forgotten = project.json(&["memory", "forget", "pet", "--yes"]).value();
    assert_contains(&forgotten["erasedRuns"], &run.text("runId"));
    assert!(!project.stored_bytes().contains("an axolotl"));
    project.cli(&["forget", "--user", "ana", "--yes"]).exits(0);
    assert!(project.runs().is_empty());
}

#[tokio::test]
async fn a_tree_is_resumed_after_its_childs_model_was_down() {
    let down = ResponseTemplate::new(503).insert_header("retry-after", "600");
    let model = in_turn(vec![down, completion(&saying("Helped."), "stop")]).await;
    let project = scripted("", "", &[]);
    project.write("helper.toml", model_table(&model.uri()) + "retry_s = 0.1\n");
    assert_eq!(project.json(&[]).stops("agent_failure").value()["resumable"], true);
    let run = project.json(&["resume", "last"]).stops("success");
    assert_eq!(
        (run.data("delegated").len(), &run.data("tool_result")[0]["content"]),
        (1, &json!("Helped."))
    );
    project.cli(&["replay", "last"]).exits(0);
}

#[tokio::test]
async fn a_childs_key_is_scrubbed_in_the_whole_tree() {
    const KEY: &str = "the-key-of-the-helpers-api";
    let api = responding(ResponseTemplate::new(200).set_body_string(KEY)).await;
    let table =
        rest_table("look", "GET", &api.uri()).replace(" }", ", bearer_env = 'HELPER_KEY' }");
    let project = puppets("", &table).with_variable("HELPER_KEY", KEY);
    let run = project.order(&json!([delegate(&json!([["call", "look", { "q": KEY }]]))]));
    assert!(!run.stdout.contains(KEY) && !project.stored_bytes().contains(KEY));
    assert_eq!(child(&project, &run).data("tool_result")[0]["content"], "[redacted]");
}

#[tokio::test]
async fn a_gateways_caller_can_call_a_delegate() {
    let project = scripted("", OUTBOX, &[message("one")]);
    let api = Served::api(&project, &[]);
    let client = client::Client::of(&api, json!({ "user": "ana" })).await;
    let pending =
        ask(client.call("helper", &json!({ "arguments": { "goal": "Send it." } })), 202).await;
    assert_eq!(pending["callId"], "call_1.call_1");
    assert_eq!(project.json(&["approve", "last"]).stops("success").text("answer"), "Helped.");
}

#[test]
fn a_bad_tree_is_refused_as_its_manifest_is_read() {
    let project = puppets("", &HELPER.replace("helper.toml", "./bulkhead.toml"));
    let refused = |part| assert_contains(&project.cli(&["runs"]).error(2), part);
    refused("helper.toml, line 6: ./bulkhead.toml would delegate to itself");
    for (file, next) in [("helper", "2"), ("2", "3"), ("3", "4"), ("4", "5")] {
        project
            .write(&format!("{file}.toml"), HELPER.replace("helper.toml", &format!("{next}.toml")));
    }
    refused("4.toml, line 1: delegates can be at most 4 deep");
    project.write("3.toml", HELPER.replace("helper.toml", "gone.toml"));
    refused("gone.toml, which is no file");
    project.write("helper.toml", "");
    for (more, cause) in [
        ("bind = { goal = 'run.user' }", "`bind` is only"),
        ("[flow.helper]\nvouches = ['*']", "vouch for nothing"),
    ] {
        project.write("bulkhead.toml", format!("{HELPER}{more}"));
        refused(cause);
    }
}

#[test]
fn the_deepest_tree_runs() {
    let project = puppets("", "");
    for (file, next) in [("helper", "2"), ("2", "3"), ("3", "4")] {
        project.write(
            &format!("{file}.toml"),
            format!("{PUPPET}{}", HELPER.replace("helper.toml", &format!("{next}.toml"))),
        );
    }
    project.write("4.toml", format!("{PUPPET}{OUTBOX}"));
    let orders = (0..4).fold(json!([send("deep")]), |orders, _| json!([delegate(&orders)]));
    project.order(&orders).stops("blocked");
    project.json(&["approve", "last"]).stops("success");
}

#[test]
fn inspect_and_lock_cover_delegates() {
    let project = scripted(
        "[policy.tools]\nsend_message = 'deny'\n",
        &format!(
            "[agent]\ngrants = ['write-memory', 'event-sink', 'model']\n{OUTBOX}{ALLOW_WRITES}"
        ),
        &[],
    );
    let audit = project.json(&["inspect"]).exits(0).value();
    let rule = audit["rules"]["tools"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == "helper.send_message")
        .unwrap();
    assert_eq!(
        (&rule["verdict"], &audit["memoryWriters"]["semantic"]),
        (&json!("deny"), &json!([]))
    );
    assert_contains(&audit["parties"], "helper: outbox.wasm");
    project.cli(&["lock"]).exits(0);
    project.change_component("guests/outbox.wasm");
    assert_contains(&project.cli(&["lock", "--check"]).exits(1).stdout, "helper.lock");
}
