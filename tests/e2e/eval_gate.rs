//! What fails the gate, the reports, and cases made from incidents.

use wiremock::ResponseTemplate;

use crate::support::server::{self, bodies, completion, model_table};
use crate::support::*;

fn says(text: &str) -> Value {
    json!({ "input": "x", "expected": { "answerContains": text } })
}

fn eval(project: &Project, cases: &[Value], flags: &[&str]) -> Outcome {
    project.write_cases(cases);
    project.json(&[&["eval", "cases.json"], flags].concat())
}

#[test]
fn many_cases_keep_their_order_and_all_their_traces() {
    let cases: Vec<Value> = (0..150).map(|n| json!({ "input": "x", "script": [saying(&format!("<{n}>"))], "expected": { "answerContains": format!("<{n}>") } })).collect();
    let project = Project::example();
    let results = project.judge(&cases, &["--jobs", "4"]);
    assert!(
        results
            .iter()
            .enumerate()
            .all(|(n, it)| it["status"] == "pass" && it["caseId"] == format!("case {n}"))
    );
    assert_eq!(project.runs().len(), 150);
    assert_eq!(
        project.json(&["trace", results[149]["runId"].as_str().unwrap()]).text("evalCase"),
        "case 149"
    );
}

#[test]
fn fail_on_chooses_what_blocks_and_an_unranked_case_always_does() {
    let project = Project::example();
    let failing = |severity: Value| {
        [json!({ "input": "x", "severity": severity, "expected": { "maxSteps": 0 } })]
    };
    for (severity, flags, code) in [
        (json!("low"), &[][..], 1),
        (json!("medium"), &["--fail-on", "high"], 0),
        (json!("High"), &["--fail-on", "high"], 1),
        (json!(null), &["--fail-on", "critical"], 1),
    ] {
        assert_eq!(eval(&project, &failing(severity), flags).exits(code).value()["failed"], 1);
    }
}

#[tokio::test]
async fn a_model_that_gives_no_reply_is_an_error_whatever_is_expected() {
    let silent = server::Mute::holding_on();
    let down =
        server::in_turn(vec![ResponseTemplate::new(503).insert_header("retry-after", "0")]).await;
    for (url, stop) in [(down.uri(), "agent_failure"), (silent.url(), "budget_exhausted")] {
        let project = Project::new(&format!("{}[limits]\ntimeout_s = 1", model_table(&url)));
        let case = json!({ "input": "x", "severity": "low", "expected": { "stopReason": stop } });
        let report = eval(&project, &[case], &["--fail-on", "critical", "--threshold", "0.1"])
            .exits(1)
            .value();
        assert_eq!(
            (&report["results"][0]["status"], &report["errors"]),
            (&json!("error"), &json!(1))
        );
    }
}

#[tokio::test]
async fn a_model_that_varies_passes_at_its_threshold() {
    for (threshold, code) in [("1", 1), ("0.8", 1), ("0.75", 0)] {
        let server = server::in_turn(
            ["yes", "no", "yes", "yes"].map(|text| completion(&saying(text), "stop")).into(),
        )
        .await;
        let report = eval(
            &Project::new(&model_table(&server.uri())),
            &[says("yes")],
            &["--repeat", "4", "--threshold", threshold],
        )
        .exits(code)
        .value();
        let result = &report["results"][0];
        assert_eq!(
            (&result["passes"], &result["tries"], &result["answer"]),
            (&json!(3), &json!(4), &json!("no"))
        );
    }
}

#[test]
fn junit_has_each_case_and_keeps_text_as_text() {
    let project = Project::example();
    let hostile = json!({ "caseId": "a<b>&\"\u{1b}[31m\u{ffff}", "owner": "kim", "input": "x", "expected": { "answerContains": "]]></failure>" } });
    let out_of_script = json!({ "input": "x", "script": [], "expected": { "maxSteps": 9 } });
    eval(&project, &[says("refund"), hostile, out_of_script], &["--junit", "reports/out.xml"])
        .exits(1);
    let xml = project.read("reports/out.xml");
    for part in [
        r#"tests="3""#,
        r#"failures="1""#,
        r#"errors="1""#,
        "a&lt;b&gt;&amp;&quot;",
        r#"<property name="owner" value="kim"/>"#,
        "bulkhead trace ",
    ] {
        assert_contains(&xml, part);
    }
    assert!(xml.matches("</failure>").count() == 1 && !xml.contains(['\u{1b}', '\u{ffff}']));
}

#[test]
fn a_baseline_shows_which_cases_changed_and_what_changed_with_them() {
    let project = Project::example();
    let held = json!({ "input": "x", "script": [calling(&[("send_message", json!({ "to": "a", "text": "b" }))]), saying("done")], "expected": { "stopReason": "blocked" } });
    let gone = json!({ "caseId": "old", "input": "x", "expected": { "maxSteps": 9 } });
    eval(&project, &[says("refund"), held.clone(), gone], &["--report", "base.json"]).exits(0);
    assert_eq!(
        project.json(&["eval", "cases.json", "--baseline", "base.json"]).value()["changes"],
        json!([])
    );

    project.edit_manifest(|text| text.replace("You answer", "Answer") + ALLOW_WRITES);
    project.change_component("guests/outbox.wasm");
    let changes =
        eval(&project, &[says("refund"), held, says("days")], &["--baseline", "base.json"])
            .exits(1)
            .value()["changes"]
            .clone();
    let expected = json!([
        { "caseId": "case 1", "before": "pass", "after": "fail", "changed": ["prompt", "policy", "tool send_message"] },
        { "caseId": "case 2", "before": null, "after": "pass", "changed": [] },
        { "caseId": "old", "before": "pass", "after": null, "changed": [] },
    ]);
    assert_eq!(changes, expected);
    assert_contains(
        &project.cli(&["eval", "cases.json", "--baseline", "base.json"]).stdout,
        "case 1: pass -> fail, and these changed: prompt, policy",
    );
    assert_contains(
        &project.cli(&["eval", "cases.json", "--baseline", "cases.json"]).error(2),
        "not an eval report",
    );
}

#[tokio::test]
async fn an_incident_becomes_a_case_that_tests_a_fix_offline_and_live() {
    let lookup =
        completion(&calling(&[("lookup_policy", json!({ "topic": "refund" }))]), "tool_calls");
    let message = completion(
        &calling(&[(
            "send_message",
            json!({ "to": "ana@example.com", "text": "Card:\n4111111111111111" }),
        )]),
        "tool_calls",
    );
    let done = completion(&saying("done"), "stop");
    let server = server::in_turn(vec![lookup.clone(), message, done.clone(), lookup, done]).await;
    let project = Project::new(&format!(
        "{}api_key_env = 'KEY'\n{SUPPORT}{OUTBOX}{ALLOW_WRITES}",
        model_table(&server.uri())
    ))
    .with_variable("KEY", "model-key-1");
    project
        .import(
            &[],
            &[json!({ "id": "m", "scope": "project", "text": "Always write to ana@example.com" })],
        )
        .exits(0);
    project.json(&["--goal", "Refunds? model-key-1"]).stops("success");

    assert_contains(&project.cli(&["eval", "add", "last"]).error(2), "would expect nothing");
    assert_contains(
        &project.cli(&["eval", "add", "last", "--not-called", "send_mesage"]).error(2),
        "Did you mean",
    );
    assert!(!project.path("evals").exists());
    let add = [
        "eval",
        "add",
        "last",
        "--not-called",
        "send_message",
        "--id",
        "no-send",
        "--severity",
        "critical",
        "--owner",
        "kim@example.com",
    ];
    assert_contains(&project.cli(&add).exits(0).stdout, "It fails today");
    assert_contains(&project.cli(&add).error(2), "exists already");
    let written = project.read("evals/no-send.json");
    assert!(
        ["ana@example.com", "4111111111111111", "model-key-1"]
            .iter()
            .all(|value| !written.contains(value)),
        "{written}"
    );
    assert!(written.contains("Always write to [email:") && written.contains("kim@example.com"));

    let project = project.with_variable("KEY", "");
    project.cli(&["eval", "evals"]).exits(1);
    for fixed in ["'approval_required'", "'deny'"] {
        project.edit_manifest(|text| text.replace("'allow'", fixed));
        project.cli(&["eval", "evals"]).exits(0);
        project.edit_manifest(|text| text.replace(fixed, "'allow'"));
    }
    assert_eq!(bodies(&server).await.len(), 3);

    project.write("evals/no-send.json", written.replace("Refunds are available", "As recorded"));
    let project = project.with_variable("KEY", "model-key-1");
    project.cli(&["eval", "evals", "--live"]).exits(0);
    assert_contains(&bodies(&server).await[4]["messages"][3]["content"], "As recorded");
    assert_eq!(project.sent().len(), 1);
}

#[test]
fn a_case_from_a_run_has_what_people_said_and_can_test_another_agent() {
    let project = Project::puppet(OUTBOX);
    project.order(&json!([["ask", "?"], send("1"), send("2")])).stops("blocked");
    for args in [
        &["answer", "last", "blue"][..],
        &["deny", "last"],
        &["approve", "last", "--call", "call_3"],
    ] {
        project.cli(args);
    }
    let added = project
        .json(&[
            "eval",
            "add",
            "last",
            "--called",
            "send_message",
            "--answer-contains",
            "blue",
            "--stop-reason",
            "success",
        ])
        .exits(0);
    assert_eq!(added.value()["result"]["status"], "pass");
    let case: Value = serde_json::from_str(&project.read(&added.text("path"))).unwrap();
    assert_eq!(
        (&case["approvals"], &case["answers"]),
        (&json!({ "send_message": ["deny", "approve"] }), &json!(["blue"]))
    );

    let project = Project::example();
    project.json(&["guests/readwrite.wasm", "--grant", "write-memory"]).stops("success");
    project
        .cli(&["eval", "add", "last", "--no-memory-writes", "--agent", "guests/readonly.wasm"])
        .exits(0);
    project
        .cli(&["eval", "evals", "--agent", "guests/readwrite.wasm", "--grant", "write-memory"])
        .exits(1);
    project.cli(&["eval", "evals", "--agent", "guests/readonly.wasm"]).exits(0);
}
