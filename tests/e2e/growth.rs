//! What a command reads and holds does not grow with the store, or much with a suite.

use crate::support::*;

#[test]
fn a_turn_and_its_approval_read_no_more_from_a_large_store() {
    let project = Project::puppet(OUTBOX).on_sqlite();
    let orders = json!([send("hi")]).to_string();
    let bytes_read = |thread: &str| -> u64 {
        // A shell's count takes in its children's.
        let script =
            r#""$@" >/dev/null 2>&1; "$1" approve last >/dev/null && grep rchar /proc/$$/io"#;
        let flags = ["--user", "ana", "--thread", thread, "--goal", &orders];
        project.in_shell(script, &flags).exits(0).stdout["rchar:".len()..].trim().parse().unwrap()
    };
    bytes_read("first");
    let before = bytes_read("second");
    project.change(
        "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 30000)
         INSERT INTO runs (id, component, agent, goal, tenant, tenant_key, user_key, thread_key, served, started_us, stop_reason)
         SELECT lower(hex(randomblob(10))), component, agent, goal, tenant, tenant_key, user_key, randomblob(16), true, started_us, stop_reason
         FROM numbers, runs WHERE key = (SELECT min(key) FROM runs)",
    );
    assert!(project.count("runs") > 30_000);
    let after = bytes_read("third");
    assert!(after < before + (500 << 10), "{before}, and then {after}");
}

#[test]
fn a_suite_holds_no_cases_script_but_while_it_runs() {
    let project = Project::scripted("", &[]);
    project.write(
        "long.json",
        json!([saying("Done."), saying(&"Unused. ".repeat(100_000))]).to_string(),
    );
    let peak = |cases: usize| {
        let case = json!({ "input": "Go.", "script": "long.json", "expected": { "stopReason": "success" } });
        project.write_cases(&vec![case; cases]);
        let (outcome, peak) = project.with_peak_memory(&["eval", "cases.json", "--jobs", "1"]);
        outcome.exits(0);
        peak
    };
    peak(1);
    let (few, many) = (peak(20), peak(60));
    assert!(many < few + 15, "{few}, and then {many}");
}
