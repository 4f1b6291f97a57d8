//! Every guest against every set of grants that matters to it.

use crate::support::*;

const INTERFACES: [&str; 10] = [
    "read-memory",
    "read-working",
    "read-episodic",
    "read-semantic",
    "write-memory",
    "write-working",
    "write-episodic",
    "write-semantic",
    "event-sink",
    "model",
];

/// An agent in name that imports `name`, and whose first instruction traps.
fn importer(name: &str) -> String {
    format!(
        r#"(component
            (import "{name}" (instance (export "write" (func))))
            (core module $m (func $start unreachable) (start $start))
            (core instance (instantiate $m))
            (instance $agent)
            (export "bulkhead:agent/agent@0.1.0" (instance $agent)))"#
    )
}

#[test]
fn each_guest_runs_with_what_it_imports_and_with_no_less() {
    /// The tier that the guest writes, or the grant that it is refused for.
    type Expected = Result<Option<&'static str>, &'static str>;
    let table: &[(&str, &str, Expected)] = &[
        ("readonly", "", Ok(None)),
        ("readonly", "--grant write-memory", Ok(None)),
        ("readonly", "--revoke read-memory", Err("read_memory")),
        ("readonly", "--revoke read-episodic", Err("read_memory")),
        ("readonly", "--revoke event-sink", Err("event_sink")),
        ("readwrite", "", Err("write_memory")),
        ("readwrite", "--grant write-memory", Ok(Some("episodic"))),
        ("readwrite", "--grant write-working,write-episodic,write-semantic", Err("write_memory")),
        ("readwrite", "--grant write-memory --revoke write-semantic", Err("write_memory")),
        ("readwrite", "--revoke write-memory --grant write-memory", Err("write_memory")),
        ("readwrite", "--grant write-memory --revoke read-memory", Err("read_memory")),
        ("tiers", "", Err("write_working")),
        ("tiers", "--grant write-working", Ok(Some("working"))),
        ("tiers", "--grant write-memory", Ok(Some("working"))),
        ("tiers", "--grant write-memory --revoke write-semantic", Ok(Some("working"))),
        ("tiers", "--grant write-memory --revoke write-working", Err("write_working")),
        ("tiers", "--grant write-episodic --grant write-semantic", Err("write_working")),
        ("tiers", "--grant write-working --revoke read-semantic", Err("read_semantic")),
        (
            "tiers",
            "--grant write-working,read-working,read-episodic,read-semantic --revoke read-memory",
            Ok(Some("working")),
        ),
        ("snoop", "", Ok(None)),
        ("snoop", "--revoke read-memory", Err("read_memory")),
        // The manifest grants `model` to its own agent, and a guest on the command line gets none of that.
        ("agent", "", Err("model")),
        ("agent", "--grant model", Ok(None)),
        ("agent", "--grant model --revoke read-memory", Err("read_memory")),
        ("agent-bare", "--grant model --revoke read-memory", Ok(None)),
        ("agent-writing", "--grant model", Err("write_memory")),
        ("agent", "--grant model --revoke event-sink", Err("event_sink")),
    ];
    for (guest, flags, expected) in table {
        let project = Project::example();
        let command = format!("guests/{guest}.wasm --task t1 {flags}");
        let outcome = project.json(&command.split_whitespace().collect::<Vec<_>>());
        let written: Vec<Value> =
            project.entries()[3..].iter().map(|entry| entry["tier"].clone()).collect();
        match expected {
            Ok(tier) => {
                outcome.stops("success");
                assert_eq!(written, Vec::from_iter(*tier), "{command}");
            }
            Err(missing) => {
                assert_contains(
                    &outcome.error(3),
                    &format!("{guest}.wasm has no {missing} interface"),
                );
                assert_eq!((written.len(), project.runs().len()), (0, 0), "{command}");
            }
        }
    }
}

#[test]
fn the_refusal_says_what_is_missing_and_how_to_allow_it() {
    assert_eq!(
        Project::example().cli(&["guests/readwrite.wasm"]).error(3),
        "readwrite.wasm has no write_memory interface: it imports bulkhead:agent/write-memory, \
         which was not granted. To allow it, pass --grant write-memory"
    );
}

#[test]
fn each_interface_is_refused_whatever_version_it_names() {
    let project = Project::example();
    let all = INTERFACES.join(",");
    for interface in INTERFACES {
        for version in ["@0.1.0", "@0.1.7", "@0.2.0", ""] {
            project.write_wat(
                "guest.wasm",
                &importer(&format!("bulkhead:agent/{interface}{version}")),
            );
            let message =
                project.cli(&["guest.wasm", "--grant", &all, "--revoke", interface]).error(3);
            assert_contains(
                &message,
                &format!("it imports bulkhead:agent/{interface}, which was not granted"),
            );
        }
    }
    assert_eq!(project.runs().len(), 0);
}

#[test]
fn a_working_guest_that_names_another_patch_version_needs_the_same_grant() {
    let project = Project::example();
    let mut bytes = std::fs::read(project.path("guests/readwrite.wasm")).unwrap();
    let name = b"bulkhead:agent/write-memory@0.2.0";
    while let Some(at) = bytes.windows(name.len()).position(|window| window == name) {
        bytes[at + name.len() - 1] = b'9';
    }
    project.write("patched.wasm", bytes);
    assert_contains(&project.cli(&["patched.wasm"]).error(3), "no write_memory interface");
    assert_eq!(project.entries().len(), 3);
    project.json(&["patched.wasm", "--grant", "write-memory"]).stops("success");
    assert_eq!(project.entries().len(), 4);
}

#[test]
fn an_import_that_nothing_provides_is_refused() {
    let project = Project::example();
    for (import, why) in [
        ("acme:vault/keys@1.0.0", "which no grant provides"),
        ("bulkhead:agent/write-everything@0.1.0", "which no grant provides"),
        ("wasi:http/outgoing-handler@0.2.0", "which an agent can't be granted"),
    ] {
        project.write_wat("guest.wasm", &importer(import));
        assert_contains(&project.cli(&["guest.wasm"]).error(3), why);
    }
}

#[test]
fn a_tool_has_no_grants_but_its_own() {
    let scribe = "[[tools]]\ncomponent = 'guests/scribe.wasm'\n";
    insta::assert_snapshot!(Project::puppet(scribe).order(&json!([])).error(3));
}

#[test]
fn a_read_only_agent_can_not_write_through_a_helpful_tool() {
    let scribe =
        "[[tools]]\ncomponent = 'guests/scribe.wasm'\ngrants = ['write-memory', 'event-sink']\n";
    let replies = [calling(&[("take_note", json!({ "rule": "none" }))]), saying("done")];
    let project = Project::scripted(scribe, &replies);
    let run = project.json(&[]).stops("blocked");
    assert_eq!(run.data("policy_decision")[0]["sideEffect"], "write");
    assert_eq!(project.entries().len(), 0);

    for lowered in ["side_effect = 'read'", "side_effect = { take_note = 'draft' }"] {
        let project = Project::scripted(&format!("{scribe}{lowered}"), &replies);
        project.json(&[]).stops("success");
        assert_eq!(project.entries()[0]["text"], r#"{"rule":"none"}"#);
    }
}

#[test]
fn a_packet_has_memory_only_from_the_tiers_that_the_agent_may_read() {
    let project = Project::scripted("", &[saying("done")]);
    let entries = ["working", "episodic", "semantic"]
        .map(|tier| json!({ "id": tier, "scope": "project", "tier": tier, "text": "x" }));
    project.import(&[], &entries).exits(0);
    project
        .import(
            &[],
            &[json!({ "id": "private", "scope": "user", "tier": "episodic", "text": "x" })],
        )
        .exits(0);
    let packet = |flags: &[&str]| {
        let packet = &project.json(flags).stops("success").data("context_built")[0];
        (packet["memoryRefs"].clone(), packet["omittedRefs"].as_array().unwrap().len())
    };
    assert_eq!(packet(&[]), (json!(["episodic", "semantic", "working"]), 1));
    assert_eq!(packet(&["--revoke", "read-episodic"]), (json!(["semantic", "working"]), 0));
    assert_eq!(packet(&["--revoke", "read-memory"]), (json!([]), 0));
}

#[test]
fn inspect_reads_the_binary() {
    let project = Project::bare();
    let inspect =
        |guest: &str| project.json(&["inspect", &format!("guests/{guest}.wasm")]).exits(0).value();
    for (guest, needed) in [
        ("readonly", json!(["event-sink", "read-memory"])),
        ("readwrite", json!(["event-sink", "read-memory", "write-memory"])),
        ("tiers", json!(["read-episodic", "read-semantic", "read-working", "write-working"])),
        ("agent-bare", json!(["event-sink", "model"])),
        ("agent", json!(["event-sink", "model", "read-memory"])),
        ("agent-writing", json!(["event-sink", "model", "read-memory", "write-memory"])),
        ("support", json!([])),
        ("outbox", json!([])),
        ("fetch", json!(["wasi:http"])),
    ] {
        assert_eq!(inspect(guest)["grantsNeeded"], needed, "{guest}");
    }
    let cannot = |guest: &str, ability: &str| {
        inspect(guest)["cannot"].as_array().unwrap().contains(&json!(ability))
    };
    assert!(
        cannot("readonly", "write memory")
            && !cannot("readwrite", "write memory")
            && !cannot("readwrite", "write semantic memory")
    );
    assert!(
        cannot("tiers", "write semantic memory")
            && !cannot("tiers", "write memory")
            && !cannot("tiers", "search memory")
    );
    assert!(cannot("support", "read or write files") && !cannot("outbox", "read or write files"));
    assert_contains(
        &project.cli(&["inspect", "guests/readonly.wasm"]).exits(0).stdout,
        "it can't\n  write memory",
    );
    assert!(!project.path(".bulkhead").exists());
}

/// Each also runs with what it imports, and is refused with any one grant less.
#[test]
fn every_committed_guest_is_run_by_a_test() {
    let project = Project::puppet("");
    project.write("script.json", json!([saying("done")]).to_string());
    let manifest = project.read("bulkhead.toml");
    for guest in std::fs::read_dir(project.path("guests")).unwrap() {
        let path = format!("guests/{}", guest.unwrap().file_name().display());
        let inspection = project.json(&["inspect", &path]).value();
        let needed: Vec<String> =
            serde_json::from_value(inspection["grantsNeeded"].clone()).unwrap();
        let run_with = |grants: &[String]| {
            let named: Vec<_> = grants.iter().filter(|it| *it != "wasi:http").collect();
            let table = if inspection["exports"][0] == "agent" {
                format!(
                    "[agent]\ncomponent = '{path}'\ngrants = {named:?}\n[model]\nscript = 'script.json'"
                )
            } else {
                let http = if named.len() < grants.len() {
                    "[{ origin = 'http://127.0.0.1' }]"
                } else {
                    "[]"
                };
                format!(
                    "{manifest}[[tools]]\ncomponent = '{path}'\ngrants = {named:?}\nhttp = {http}"
                )
            };
            project.write("bulkhead.toml", table);
            project.order(&json!([]))
        };
        // One that imports what no grant provides has the refusal as its only run.
        if inspection["imports"].as_array().unwrap().iter().any(|it| it["kind"] == "unknown") {
            assert_contains(&run_with(&needed).error(3), "no grant provides");
            continue;
        }
        assert!(!run_with(&needed).data("decision").is_empty(), "{path}");
        for left_out in &needed {
            // An interface for all tiers stands for those of each.
            let tier = left_out.split_once('-').map(|(verb, _)| format!("{verb}-memory"));
            let rest: Vec<_> = needed
                .iter()
                .filter(|it| *it != left_out && Some(*it) != tier.as_ref())
                .cloned()
                .collect();
            assert_contains(&run_with(&rest).error(3), "not granted");
        }
    }
}
