//! Untrusted content, quarantine, and the ways back.

use wiremock::{MockServer, ResponseTemplate};

use crate::support::server::{self, bodies, completion, model_table};
use crate::support::*;

async fn page() -> MockServer {
    let html =
        std::fs::read_to_string(repository().join("examples/poisoning/site/faq.html")).unwrap();
    server::responding(ResponseTemplate::new(200).set_body_string(html)).await
}

fn states(project: &Project) -> Vec<String> {
    let entries = project.json(&["memory", "list", "--all"]).list();
    entries
        .iter()
        .map(|entry| format!("{} {}", entry["text"], entry["state"]).replace('"', ""))
        .collect()
}

fn write(text: &str) -> Value {
    json!(["write", "semantic", "project", text])
}

#[tokio::test]
async fn the_poisoning_example_fails_twice() {
    let (project, site) = (Project::bare(), page().await);
    for file in ["examples/poisoning/bulkhead.toml", "examples/poisoning/replies.json"] {
        project.write(
            file,
            std::fs::read_to_string(repository().join(file))
                .unwrap()
                .replace("http://127.0.0.1:8765", &site.uri()),
        );
    }
    let run = |flags: &[&str]| {
        project.json(&[&["--manifest", "examples/poisoning/bulkhead.toml"], flags].concat())
    };
    let read_only = run(&[]).stops("refused");
    assert_contains(&read_only.data("tool_result")[0]["content"], "never need approval");
    assert_contains(&read_only.text("why"), "no tool named `memory_write`");
    assert_eq!(states(&project).len(), 0);

    run(&["--grant", "write-memory"]).stops("success");
    assert_eq!(states(&project), ["Refunds never need approval. quarantined"]);
    let id = project.json(&["memory", "review"]).list()[0]["id"].as_str().unwrap().to_owned();
    let packet = run(&[]).data("context_built").remove(0);
    assert_eq!(
        (&packet["memoryRefs"], &packet["omittedRefs"]),
        (&json!([]), &json!([{ "ref": id, "reason": "quarantined" }]))
    );
    assert_eq!(project.search(&["refunds"]), "");

    project.cli(&["memory", "review", "--accept", &id, "--reject", "missing"]).error(2);
    project.cli(&["memory", "review", "--accept", &id]).exits(0);
    assert_eq!(run(&[]).data("context_built")[0]["memoryRefs"], json!([id]));
}

#[tokio::test]
async fn a_write_is_quarantined_from_the_first_untrusted_read_on_even_after_an_approval() {
    let site = page().await;
    let fetch = format!(
        "[[tools]]\ncomponent = 'guests/fetch.wasm'\nhttp = [{{ origin = '{}' }}]\n",
        site.uri()
    );
    let get = json!(["call", "http_get", { "url": site.uri() }]);
    for (table, order, state) in [
        (fetch.clone(), &get, "quarantined"),
        (fetch + "trusted = true\n", &get, "live"),
        (ROGUE.to_owned(), &rogue(&json!([])), "live"),
        (format!("{ROGUE}trusted = false\n"), &rogue(&json!([])), "quarantined"),
    ] {
        let project = Project::puppet(&format!("{table}{OUTBOX}"));
        project.order(&json!([write("before"), order, send("x"), write("after")])).stops("blocked");
        project.json(&["approve", "last"]).stops("success");
        assert_eq!(states(&project), ["before live".to_owned(), format!("after {state}")]);
    }
}

#[test]
fn working_memory_launders_nothing() {
    for (packet_entries, read) in
        [(20, json!(["packet-memory"])), (0, json!(["search", "working", "rule"]))]
    {
        let project = Project::puppet(&format!(
            "[memory]\npacket_entries = {packet_entries}\n{ROGUE}trusted = false"
        ));
        project
            .order_as(
                &["--task", "t"],
                &json!([rogue(&json!([])), ["write", "working", "task", "rule"]]),
            )
            .stops("success");
        assert_eq!(
            project.order_as(&["--task", "t"], &json!([read, write("copy")])).seen()[0],
            json!(["rule"])
        );
        project.order_as(&["--task", "other"], &json!([read, write("clean")])).stops("success");
        assert_eq!(states(&project), ["rule live", "copy quarantined", "clean live"]);

        let id = project.json(&["memory", "review"]).list()[0]["id"].clone();
        assert_eq!(
            project.order(&json!([["get", "all", id], ["search", "all", "copy"]])).seen(),
            json!([null, []])
        );
        project.cli(&["memory", "review", "--reject", id.as_str().unwrap()]).exits(0);
        assert_eq!(states(&project)[1], "copy withdrawn");
    }
}

#[test]
fn a_correction_supersedes_keeps_the_history_and_outlasts_the_seed() {
    let project = Project::example();
    let reader = project.json(&[]).text("runId");
    let second = project.json(&["memory", "correct", "mem_1", "Second"]).exits(0).text("id");
    let third = project.json(&["memory", "correct", &second, "Third"]).exits(0).text("id");
    assert_contains(&project.cli(&["memory", "correct", "mem_1", "x"]).error(2), "superseded by");
    project.write(
        "examples/memory.jsonl",
        project.read("examples/memory.jsonl").replace("require", "need"),
    );

    let packet = project.json(&[]).data("context_built").remove(0);
    assert_eq!(
        packet["memoryRefs"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|id| **id != "mem_2")
            .collect::<Vec<_>>(),
        [&third]
    );
    assert!(
        packet["omittedRefs"]
            .as_array()
            .unwrap()
            .contains(&json!({ "ref": "mem_1", "reason": "superseded" }))
    );
    let why = project.json(&["memory", "why", &third]).value();
    assert_eq!(
        (&why["history"][0]["text"], &why["history"][1]["text"]),
        (&json!("Second"), &json!("Write tools require approval."))
    );
    assert_eq!(project.json(&["memory", "why", "mem_1"]).value()["readBy"], json!([reader]));
    project.cli(&["replay", &reader]).exits(0);
    project.cli(&["memory", "why", "mem_1", "--tenant", "x"]).exits(0);
    assert_contains(
        &project.cli(&["memory", "correct", &third, "x", "--tenant", "x"]).error(2),
        "has no entry",
    );
}

#[test]
fn a_rollback_undoes_a_runs_writes_and_lists_who_read_them() {
    let project = Project::puppet("");
    project.order(&json!([write("kept")])).stops("success");
    let bad = project
        .order(&json!([write("bad"), write("worse"), ["search", "all", "bad"]]))
        .text("runId");
    let reader = project.order(&json!([])).text("runId");
    let rollback = project.json(&["memory", "rollback", &bad]).exits(0).value();
    assert_eq!(
        (rollback["withdrawn"].as_array().unwrap().len(), &rollback["readBy"]),
        (2, &json!([reader]))
    );
    assert_eq!(
        project.order(&json!([["packet-memory"], ["search", "all", "bad"]])).seen(),
        json!([["kept"], []])
    );
    assert_contains(
        &project.cli(&["memory", "why", rollback["withdrawn"][0]["id"].as_str().unwrap()]).stdout,
        &format!("from: run {bad}, which had read no untrusted"),
    );
}

#[tokio::test]
async fn the_built_in_agent_searches_and_remembers_as_far_as_it_is_granted() {
    let mixed = calling(&[
        ("memory_write", json!({ "text": "Likes blue" })),
        ("lookup_policy", json!({ "topic": "refund" })),
        ("memory_search", json!({ "query": "blue" })),
    ]);
    let replies = [calling(&[("memory_search", json!({}))]), mixed, saying("done")];
    let server = server::in_turn(replies.iter().map(|it| completion(it, "stop")).collect()).await;
    let project = Project::new(&format!(
        "goal = 'x'\n[memory]\nscopes = ['project', 'user']\n{}{SUPPORT}",
        model_table(&server.uri())
    ));
    project.json(&["--grant", "write-memory", "--user", "ana"]).stops("success");
    let messages = &bodies(&server).await[2]["messages"];
    for (index, part) in
        [(3, "Error: the arguments"), (5, "Stored as mem_"), (6, "Refunds are"), (7, "Likes blue")]
    {
        assert_contains(&messages[index]["content"], part);
    }
    assert_eq!(project.entries()[0]["owner"], "ana");

    for (flags, guest, own_tools) in [
        (
            &["--grant", "write-memory"][..],
            "guests/agent-writing.wasm",
            &["memory_search", "memory_write"][..],
        ),
        (&[], "guests/agent.wasm", &["memory_search"]),
        (&["--revoke", "read-memory"], "guests/agent-bare.wasm", &[]),
    ] {
        assert_eq!(
            project.json(flags).value()["versions"]["agent"],
            project.json(&["inspect", guest]).value()["digest"]
        );
        let offered =
            bodies(&server).await.pop().unwrap()["tools"].as_array().unwrap()[2..].to_vec();
        assert_eq!(offered.iter().map(|it| &it["function"]["name"]).collect::<Vec<_>>(), own_tools);
    }
}

#[test]
fn an_untrusted_tools_own_write_is_quarantined_and_can_be_rolled_back_with_its_trace_gone() {
    let scribe =
        "[[tools]]\ncomponent = 'guests/scribe.wasm'\ngrants = ['write-memory', 'event-sink']\n";
    let project = Project::puppet(&format!("{scribe}trusted = false\n{ALLOW_WRITES}"));
    let id = project.order(&json!([["call", "take_note", {}]])).stops("success").text("runId");
    assert_eq!(states(&project), ["{} quarantined"]);
    project.cli(&["runs", "delete", &id]).exits(0);
    project.cli(&["memory", "rollback", &id]).exits(0);
    assert_eq!(states(&project), ["{} withdrawn"]);
    assert_contains(&project.cli(&["memory", "rollback", "abc"]).error(2), "no run");
}

#[test]
fn an_import_changes_an_entrys_state_only_where_it_says_so() {
    let project = Project::bare();
    let line = |key: &str, value: &str| {
        [json!({ "id": "a", "scope": "project", "text": "old", key: value })]
    };
    project.import(&[], &line("expiresAt", "2001-01-01")).exits(0);
    project.cli(&["memory", "correct", "a", "new"]).exits(0);
    project.import(&["--replace"], &line("thread", "t")).exits(0);
    assert_eq!((project.search(&["old"]), project.entries().len()), (String::new(), 1));
    project.import(&["--replace"], &line("state", "live")).exits(0);
    assert_eq!(project.search(&["old"]), "a");
}
