//! What each released format left in `tests/fixtures` still opens and runs.

use std::path::Path;

use crate::support::*;

fn copy(from: &Path, project: &Project, to: &str) {
    for file in from.read_dir().unwrap().map(Result::unwrap) {
        let to = format!("{to}{}", file.file_name().display());
        match std::fs::read(file.path()) {
            Ok(bytes) => project.write(&to, bytes),
            Err(_) => copy(&file.path(), project, &format!("{to}/")),
        }
    }
}

/// Where the tests are given Postgres, each store is first copied there. A format that has a dump comes from that too.
fn each_format() -> Vec<Project> {
    let moved = |project: Project| {
        let Some(url) = project.postgres.as_ref().map(|it| it.url.clone()) else { return project };
        project.cli(&["store", "copy", ".bulkhead", &url]).exits(0);
        project
    };
    let restored = |project: Project| {
        let dump = std::fs::read_to_string(project.path("postgres.sql")).ok()?;
        project.postgres.as_ref()?.column(&dump);
        let key = project.read(".bulkhead/sealing.key");
        Some(project.with_variable("BULKHEAD_SEALING_KEY", &key))
    };
    let from_dumps = as_they_were().into_iter().filter_map(restored);
    as_they_were().into_iter().map(moved).chain(from_dumps).collect()
}

/// The oldest first.
fn as_they_were() -> Vec<Project> {
    let folders = (1..).map(|format| repository().join(format!("tests/fixtures/{format}")));
    let open = |folder: std::path::PathBuf| {
        let project = Project::bare();
        copy(&folder, &project, "");
        std::fs::rename(project.path("store"), project.path(".bulkhead")).unwrap();
        project
    };
    let projects: Vec<_> = folders.take_while(|path| path.is_dir()).map(open).collect();
    assert!(projects.len() >= 2);
    projects
}

/// An object may have gained keys since.
#[track_caller]
fn assert_still_has(now: &Value, then: &Value) {
    match (now, then) {
        (Value::Object(_), Value::Object(then)) => {
            then.iter().for_each(|(key, then)| assert_still_has(now.get(key).expect(key), then));
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter().zip(then).for_each(|(now, then)| assert_still_has(now, then));
        }
        _ => assert_eq!(now, then),
    }
}

#[test]
fn a_store_shows_what_it_showed_then_and_each_run_replays() {
    for project in each_format() {
        for line in project.read("printed.jsonl").lines() {
            let then: Value = line.parse().unwrap();
            let command: Vec<&str> = then["command"].as_str().unwrap().split(' ').collect();
            assert_still_has(&project.json(&command).value(), &then["printed"]);
        }
        for run in project.runs() {
            project.cli(&["replay", run["runId"].as_str().unwrap()]).exits(0);
        }
    }
}

#[test]
fn a_run_that_was_held_then_is_approved_now() {
    for project in each_format() {
        project.json(&["approve", "last", "--manifest", "bulkhead.toml"]).stops("success");
        assert_eq!(project.sent()[0]["to"], "ana@example.com");
    }
}

#[test]
fn a_store_is_not_migrated_under_a_process_of_the_earlier_release() {
    let project = as_they_were().remove(0).on_sqlite();
    project.write(".bulkhead/holders/earlier", "");
    let lock = std::fs::File::open(project.path(".bulkhead/holders/earlier")).unwrap();
    lock.lock().unwrap();
    assert_contains(&project.cli(&["runs"]).error(2), "an earlier version of Bulkhead is using");
    lock.unlock().unwrap();
    assert!(!project.runs().is_empty());
}

#[test]
fn a_bundle_replays_with_no_store() {
    for project in each_format() {
        for bundle in
            ["run.bundle", "tree.bundle"].into_iter().filter(|it| project.path(it).exists())
        {
            project.cli(&["replay", bundle, "--store", "empty"]).exits(0);
        }
    }
}

#[test]
fn a_call_that_was_held_then_is_not_held_a_second_time_now() {
    for project in each_format() {
        let held = project.json(&["trace", "last"]).text("runId");
        let again = project.json(&["--user", "ana", "--thread", "order-7"]).stops("success");
        assert_eq!(again.data("policy_decision").pop().unwrap()["withheld"]["runId"], held);
        project.json(&["approve", &held, "--manifest", "bulkhead.toml"]).stops("success");
        assert_eq!(project.sent().len(), 1);
    }
}

#[test]
fn the_built_guests_take_a_new_turn_in_a_stored_thread() {
    for project in each_format() {
        project.cli(&["cancel", "last", "--manifest", "bulkhead.toml"]).exits(0);
        let run = project.json(&["--user", "ana", "--thread", "order-7"]).stops("blocked");
        let packet = run.data("context_built").remove(0);
        assert_eq!(packet["history"]["turns"].as_array().unwrap().len(), 2);
        assert_eq!(packet["memoryRefs"], json!(["policy"]));
        project.json(&["approve", "last"]).stops("success");
    }
}

#[test]
fn a_thread_keeps_its_task_and_a_user_is_forgotten_whole() {
    for project in each_format() {
        project.json(&["--user", "ana", "--thread", "order-7"]).stops("success");
        let runs = project.json(&["runs", "--user", "ana"]).list();
        assert!(runs.iter().all(|run| run["task"] == runs[0]["task"]));
        assert_eq!(
            project.json(&["forget", "--user", "ana"]).value()["runs"].as_array().unwrap().len(),
            3
        );
        assert!(!project.stored_bytes().contains(&blake3::hash(b"ana").to_hex()[..32]));
    }
}

#[test]
fn what_format_1_indexed_or_counted_otherwise_is_put_right() {
    let project = as_they_were().remove(0).on_sqlite();
    let token = &blake3::hash("default\0straße".as_bytes()).to_hex()[..10];
    project.sqlite().execute_batch(&format!(
        "INSERT INTO entries SELECT 50, tenant, 'street', scope, tier, owner, thread, state, shelf, created_us, NULL, 'fixed', origin, 'Straße',
            (SELECT user_key FROM runs) FROM entries;
         INSERT INTO entries SELECT 51, tenant, 'fixed', scope, tier, owner, thread, state, shelf, created_us, NULL, NULL, origin, 'Weg', NULL
            FROM entries WHERE key = 50;
         INSERT INTO entry_words (rowid, terms) SELECT shelf << 32 | key, '{token}' FROM entries WHERE key = 50;
         INSERT INTO records SELECT key, 99, 1, 0, 'arguments_rejected', 0, NULL, '{{\"tool\": \"look\"}}', NULL FROM runs WHERE stop_reason = 'blocked'"
    )).unwrap();
    assert_eq!(project.search(&["STRASSE"]), "street");
    assert_eq!(project.search(&["refund"]), "policy");
    assert_eq!(project.json(&["runs", "--tool", "look"]).list().len(), 1);
    project.cli(&["memory", "forget", "street"]).exits(0);
    assert_eq!(project.json(&["forget", "--user", "ana"]).value()["entries"], json!(["fixed"]));
}

#[test]
fn a_tree_that_waited_then_goes_on_under_the_total_that_it_had() {
    for project in each_format().into_iter().filter(|it| it.path("desk.toml").exists()) {
        let held = project.json(&["runs", "--user", "bob", "--waiting"]).list().remove(0);
        let run =
            project.json(&["approve", held["runId"].as_str().unwrap(), "--manifest", "desk.toml"]);
        assert_eq!(run.stops("success").text("answer"), "I have written to you.");
        assert_eq!(project.sent()[0]["to"], "bob@example.com");
        let turn =
            project.json(&["--manifest", "desk.toml", "--user", "bob", "--thread", "order-9"]);
        assert_contains(&turn.stops("blocked").value()["waiting"][0]["why"], "from 2");
    }
}
