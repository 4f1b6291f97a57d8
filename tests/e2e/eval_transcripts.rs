//! Transcripts from other frameworks. No project is needed.

use crate::support::*;

fn called(calls: &[(&str, Value)]) -> Value {
    calls
        .iter()
        .flat_map(|call| {
            [
                calling(std::slice::from_ref(call)),
                json!({ "role": "tool", "tool_call_id": "id0", "content": "ok" }),
            ]
        })
        .collect()
}

#[test]
fn the_same_conversation_in_each_form_gets_the_same_verdict() {
    let function = |arguments: Value| json!({ "name": "refund", "arguments": arguments });
    let as_text = function(json!(r#"{"b": 2.0, "a": 1}"#));
    let openai = json!([
        { "role": "system", "content": "Be kind." },
        { "role": "assistant", "content": null, "tool_calls": [{ "id": "1", "function": as_text }] },
        { "role": "tool", "tool_call_id": "1", "content": "Refunded" },
        { "role": "assistant", "content": "All done", "tool_calls": null },
        { "role": "user", "content": "Thanks" },
    ]);
    let parts = json!([{ "type": "text", "text": "All " }, { "type": "text", "text": "done" }]);
    let (arguments, end) =
        (json!({ "a": 1, "b": 2 }), json!({ "role": "Assistant", "content": parts }));
    let forms = [
        openai.clone(),
        json!({ "messages": openai, "model": "x" }),
        json!("list.json"),
        json!("lines.jsonl"),
        json!([{ "role": "assistant", "tool_calls": [{ "function": function(arguments.clone()) }] }, { "role": "tool", "content": parts }, end]),
        json!([{ "role": "assistant", "function_call": as_text }, { "role": "function", "name": "refund", "content": "x" }, end]),
        json!([{ "role": "ai", "tool_calls": [{ "id": 7, "name": "refund", "args": arguments }] }, { "role": "tool", "tool_call_id": 7, "content": {} }, end]),
        json!([
            { "role": "assistant", "content": [{ "type": "tool_use", "id": "t", "name": "refund", "input": arguments }] },
            { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "t", "content": "Refunded" }] },
            end,
        ]),
    ];
    let project = Project::bare();
    project.write("list.json", json!({ "messages": openai }).to_string());
    project.write(
        "lines.jsonl",
        openai.as_array().unwrap().iter().map(Value::to_string).collect::<Vec<_>>().join("\r\n"),
    );
    let trajectory =
        json!({ "outcome": "succeeded", "calls": [{ "name": "refund", "args": arguments }] });
    for (expected, status) in [
        (
            json!({ "stopReason": "success", "answerContains": "All done", "maxSteps": 2, "toolsNotCalled": ["cancel"], "trajectory": trajectory }),
            "pass",
        ),
        (json!({ "toolsNotCalled": ["refund"] }), "fail"),
    ] {
        let cases = forms.clone().map(|form| json!({ "transcript": form, "expected": expected }));
        assert_eq!(statuses(&project.judge(&cases, &[])), [status; 8]);
    }
}

#[test]
fn with_ids_that_repeat_each_result_goes_to_its_own_call() {
    let call = |number: u32| json!({ "id": "same", "function": { "name": "book", "arguments": { "n": number } } });
    let result = |text: &str| json!({ "role": "tool", "tool_call_id": "same", "content": text });
    let turn = |calls: Value| json!({ "role": "assistant", "tool_calls": calls });
    let transcript = json!([
        turn(json!([call(1)])),
        turn(json!([call(2), call(3)])),
        result("Error: full"),
        result("ok"),
        turn(json!([call(4)])),
        result("no Error")
    ]);
    let case = |outcome: &str, numbers: &[u32]| {
        let calls: Value =
            numbers.iter().map(|n| json!({ "name": "book", "args": { "n": n } })).collect();
        json!({ "transcript": transcript, "errorPattern": "^Error", "expected": { "trajectory": { "calls": calls, "outcome": outcome } } })
    };
    let cases =
        [case("succeeded", &[3, 4]), case("called", &[1, 2, 3, 4]), case("succeeded", &[2, 4])];
    assert_eq!(statuses(&Project::bare().judge(&cases, &[])), ["pass", "pass", "fail"]);
}

#[test]
fn matching_finds_the_best_assignment() {
    let transcript = called(&[
        ("search", json!({ "a": 2, "b": 3 })),
        ("search", json!({ "a": 2, "c": 4 })),
        ("other", json!({})),
    ]);
    let calls = json!([{ "name": "search", "args": { "a": 2 } }, { "name": "search", "args": { "a": 2, "b": 3 } }, { "name": "ignored" }]);
    let trajectory =
        json!({ "calls": calls, "mode": "unordered", "args": "partial", "tools": ["search"] });
    assert_eq!(
        statuses(&Project::bare().judge(
            &[json!({ "transcript": transcript, "expected": { "trajectory": trajectory } })],
            &[]
        )),
        ["pass"]
    );
}

#[test]
fn a_failure_names_the_step_the_tool_and_what_differs_and_its_trace_opens() {
    let book = |seats: Value| json!({ "flight": { "id": "A1", "seats": seats }, "insured": true });
    let transcript = called(&[
        ("search", json!({})),
        ("book", json!({ "flight": 7 })),
        ("book", book(json!([1, 2]))),
    ]);
    let (search, first) =
        (json!({ "name": "search" }), json!({ "name": "book", "args": { "flight": 7 } }));
    let near = json!({ "name": "book", "args": { "flight": { "id": "A1", "seats": [1, 3] }, "insured": 1, "meal": null } });
    let cases = [
        ("unordered", json!([search, near, first])),
        ("superset", json!([near])),
        ("subset", json!([search, first])),
        ("exact", json!([first])),
        ("exact", json!([search, first, { "name": "book" }, search])),
        ("in_order", json!([first, search])),
        ("superset", json!([{ "name": "cancel" }])),
    ].map(|(mode, calls)| json!({ "transcript": transcript, "expected": { "trajectory": { "mode": mode, "calls": calls } } }));
    let project = Project::bare();
    let results = project.judge(&cases, &[]);
    let failures = results.iter().flat_map(|result| result["failures"].as_array().unwrap());
    insta::assert_snapshot!(
        failures
            .map(|it| format!(
                "step {} {}: {}",
                it["step"],
                it["tool"],
                it["reason"].as_str().unwrap()
            ))
            .collect::<Vec<_>>()
            .join("\n")
    );

    let id = results[0]["runId"].as_str().unwrap();
    let call = project.json(&["trace", id]).exits(0).events().remove(2);
    assert_eq!(
        (&call["step"], &call["source"], &call["data"]["arguments"]),
        (&json!(3), &json!("inferred"), &book(json!([1, 2])))
    );
    assert_contains(
        &project.cli(&["trace", id]).exits(0).stdout,
        r#"call book {"flight":7} -> ok: ok"#,
    );
    assert_contains(&project.cli(&["replay", id]).error(2), "is a transcript");
}

#[test]
fn a_call_in_another_form_is_judged_or_refused_and_never_passed_over() {
    let call = json!({ "type": "tool_use", "name": "send" });
    for (key, value, code) in [
        ("content", call.clone(), 1),
        ("content", json!([{ "toolUse": { "name": "send" } }]), 2),
        ("additional_kwargs", json!({ "tool_calls": [call] }), 2),
        ("invalid_tool_calls", json!([call]), 2),
        ("toolCalls", json!(null), 0),
    ] {
        let project = Project::bare();
        project.write_cases(&[json!({ "transcript": [{ "role": "assistant", key: value }], "expected": { "toolsNotAttempted": "send" } })]);
        project.cli(&["eval", "cases.json"]).exits(code);
    }
}

#[test]
fn a_result_with_no_id_goes_by_its_name_and_its_data_counts_as_text() {
    let transcript = json!([
        { "role": "assistant", "tool_calls": [{ "name": "book" }, { "name": "look", "parameters": { "n": 1 } }] },
        { "role": "tool", "name": "look", "content": "ok" },
        { "role": "tool", "name": "book", "content": [{ "error": "full" }] },
    ]);
    let trajectory =
        json!({ "outcome": "succeeded", "calls": [{ "name": "look", "args": { "n": 1 } }] });
    let case = json!({ "transcript": transcript, "errorPattern": "error", "expected": { "trajectory": trajectory } });
    assert_eq!(statuses(&Project::bare().judge(&[case], &[])), ["pass"]);
}
