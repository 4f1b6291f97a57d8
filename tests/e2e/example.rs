//! The example project, as the README shows it.

use crate::support::*;

#[test]
fn readonly_takes_the_documented_path() {
    let run = Project::example().json(&["guests/readonly.wasm"]).stops("success");
    let path = [
        "context_built",
        "decision",
        "policy_decision",
        "tool_result",
        "context_built",
        "decision",
        "stop",
    ];
    assert_eq!(run.host_path(), path);

    let packet = &run.data("context_built")[0];
    assert_eq!(packet["runId"], run.text("runId"));
    assert_eq!(packet["toolsDisclosed"], json!(["draft_message", "lookup_policy", "send_message"]));
    assert_eq!(packet["memoryRefs"], json!(["mem_1", "mem_2"]));
    assert_eq!(packet["omittedRefs"], json!([{ "ref": "mem_3", "reason": "out_of_scope" }]));
    assert_eq!(run.data("tool_result")[0]["content"], run.text("answer"));
    assert_contains(&run.text("answer"), "Refunds are available within 30 days");
}

#[test]
fn readonly_explains_itself() {
    let run = Project::example().json(&["guests/readonly.wasm"]).stops("success");
    let own: Vec<Value> =
        run.events().into_iter().filter(|event| event["source"] == "guest").collect();
    let told: Vec<Value> =
        own.iter().map(|event| json!([event["type"], event["data"]["tool"]])).collect();
    let expected = json!([
        ["tool_selected", "lookup_policy"],
        ["alternative_rejected", "draft_message"],
        ["alternative_rejected", "send_message"],
        ["boundary_crossing", null],
    ]);
    assert_eq!(Value::from(told), expected);
    assert!(own.iter().all(|event| !event["data"]["why"].as_str().unwrap().is_empty()));
    assert_eq!(run.data("memory_read")[0]["query"], "What is the refund policy?");
}

#[test]
fn the_answer_follows_the_goal() {
    let project = Project::example();
    let answer = |goal| {
        project.json(&["guests/readonly.wasm", "--goal", goal]).stops("success").text("answer")
    };
    assert_contains(&answer("How long does SHIPPING take?"), "Orders ship within 2 business days");
    assert_contains(&answer("Can I bring my dog?"), "No policy covers that");
}

#[test]
fn what_readwrite_writes_the_next_run_reads() {
    let project = Project::example();
    let wrote =
        project.json(&["guests/readwrite.wasm", "--grant", "write-memory"]).stops("success");
    let entry = project.entries().pop().unwrap();
    assert_eq!(entry["origin"]["runId"], wrote.text("runId"));

    let read = project.json(&["guests/readonly.wasm"]).stops("success");
    assert_eq!(read.data("memory_read")[0]["entries"][0]["text"], entry["text"]);
    assert!(read.data("context_built")[0]["memoryRefs"].as_array().unwrap().contains(&entry["id"]));
}

#[test]
fn the_built_in_agent_needs_no_file_and_its_script_starts_afresh() {
    let project = Project::example();
    std::fs::remove_file(project.path("guests/agent.wasm")).unwrap();
    for args in [&[][..], &["run"]] {
        let run = project.json(args).stops("success");
        assert_eq!(run.data("tool_result")[0]["tool"], "lookup_policy");
        assert_contains(&run.text("answer"), "You can get a refund");
    }
    assert_eq!(project.entries().len(), 3, "the seed was loaded twice");
}

#[test]
fn a_stored_run_reads_back_as_it_was_printed() {
    let project = Project::example();
    let first = project.json(&["guests/readonly.wasm"]).stops("success");
    let second = project.json(&[]).stops("success");
    let id = first.text("runId");
    assert_eq!(project.json(&["trace", &id[..8]]).exits(0).value(), first.value());
    assert_eq!(project.json(&["trace", "last"]).exits(0).value(), second.value());
    let listed: Vec<Value> =
        project.runs().iter().map(|run| json!([run["runId"], run["stopReason"]])).collect();
    assert_eq!(listed, [json!([second.text("runId"), "success"]), json!([id, "success"])]);
}

#[test]
fn the_approval_example_sends_its_message_and_replays_from_a_bundle() {
    let project = Project::example();
    project.cli(&["--manifest", "examples/approval.toml"]).exits(4);
    project.cli(&["approve", "last"]).exits(0);
    assert_eq!(project.sent()[0]["to"], "ana@example.com");
    project.cli(&["export", "last", "-o", "run.json", "--with-originals"]).exits(0);
    project.cli(&["replay", "run.json"]).exits(0);
}

#[test]
fn the_timeline_is_readable() {
    let printed = Project::example().cli(&["guests/readonly.wasm"]).exits(0).stdout;
    let without_time = |line: &str| {
        line.rsplit_once(" (")
            .filter(|_| line.ends_with("s)"))
            .map_or(line, |(rest, _)| rest)
            .to_owned()
    };
    insta::assert_snapshot!(
        printed.lines().skip(1).map(without_time).collect::<Vec<_>>().join("\n")
    );
}

#[test]
fn a_component_is_compiled_once_and_a_damaged_cache_heals() {
    let project = Project::example().with_variable("BULKHEAD_CACHE_DIR", "cache");
    let compiled = || {
        let folder =
            std::fs::read_dir(project.path("cache")).unwrap().next().unwrap().unwrap().path();
        let file = std::fs::read_dir(folder).unwrap().next().unwrap().unwrap();
        (file.path(), file.metadata().unwrap().modified().unwrap())
    };
    let inspect = || project.json(&["inspect", "guests/tiers.wasm"]).exits(0).value();
    let (first, before) = (inspect(), compiled());
    assert_eq!((inspect(), compiled()), (first.clone(), before.clone()));

    std::fs::write(&before.0, "damaged").unwrap();
    assert_eq!(inspect(), first);
    assert!(std::fs::metadata(&before.0).unwrap().len() > 1000);
}
