//! Conversations.

use crate::support::server::{completion, model_table};
use crate::support::*;

const ANA: &[&str] = &["--user", "ana", "--thread", "t"];

/// The length of each earlier turn's goal, its results and how it stopped.
fn history(project: &Project, flags: &[&str]) -> Vec<Value> {
    project.order_as(flags, &json!([["history"]])).seen()[0].as_array().unwrap().clone()
}

fn roles_and_texts(body: &Value) -> Vec<String> {
    let messages = body["messages"].as_array().unwrap().iter().filter(|it| it["role"] != "system");
    messages
        .map(|it| {
            format!("{}: {}", it["role"].as_str().unwrap(), it["content"].as_str().unwrap_or("-"))
        })
        .collect()
}

#[tokio::test]
async fn the_model_gets_earlier_turns_and_their_results_in_order() {
    let model = server::in_turn(vec![
        completion(&calling(&[("lookup_policy", json!({ "topic": "refunds" }))]), "tool_calls"),
        completion(&saying("30 days."), "stop"),
        completion(&saying("Yes."), "stop"),
    ])
    .await;
    let project = Project::new(&format!("{}{SUPPORT}", model_table(&model.uri())));
    let first = project.json(&[ANA, &["--goal", "Refunds?"]].concat()).stops("success");
    project.json(&[ANA, &["--goal", "Sure?"]].concat()).stops("success");

    let result = format!("tool: {}", first.data("tool_result")[0]["content"].as_str().unwrap());
    let expected =
        ["user: Refunds?", "assistant: -", &result, "assistant: 30 days.", "user: Sure?"];
    assert_eq!(roles_and_texts(&server::bodies(&model).await[2]), expected);
    project.cli(&["runs", "delete", &first.text("runId")]).exits(0);
    project.cli(&["replay", "last"]).exits(0);
}

#[test]
fn a_thread_belongs_to_its_tenant_and_user() {
    let project = Project::puppet("");
    project.order_as(ANA, &json!([["write", "working", "task", "a note of the thread"]])).seen();
    for stranger in [
        &["--user", "bob", "--thread", "t"][..],
        &["--thread", "t"],
        &["--user", "ana", "--thread", "t", "--tenant", "other"],
        &["--user", "ana", "--thread", "u"],
        &["--user", "ana"],
    ] {
        let seen =
            project.order_as(stranger, &json!([["history"], ["search", "working", "note"]])).seen();
        assert_eq!(seen, json!([[], []]), "{stranger:?}");
    }
    assert_eq!(history(&project, ANA).len(), 1);
    assert_eq!(
        project.order_as(ANA, &json!([["search", "working", "note"]])).seen()[0][0],
        "a note of the thread"
    );
}

#[test]
fn the_oldest_turns_go_first_and_the_packet_says_so() {
    let project = Project::puppet("");
    project.edit_manifest(|text| text.replace("[agent]", "[agent]\ncontext_tokens = 1200"));
    let goals = [1000, 1001, 1002].map(|length| json!([["answer", "ok", "x".repeat(length)]]));
    let ids = goals.each_ref().map(|goal| project.order_as(ANA, goal).text("runId"));
    let run = project.order_as(ANA, &json!([["history"]]));
    let outline = run.data("context_built")[0]["history"].clone();
    assert_eq!((&outline["turns"], &outline["prunedTurns"]), (&json!(ids[1..]), &json!(1)));
    let turn = |goal: &Value| json!([goal.to_string().len(), [], "success"]);
    assert_eq!(run.seen()[0], json!([turn(&goals[1]), turn(&goals[2])]));
}

#[test]
fn untrusted_content_in_an_earlier_turn_counts_even_once_that_turn_is_pruned() {
    let project = Project::puppet(&format!("{SUPPORT}trusted = false\n"));
    project.edit_manifest(|text| text.replace("[agent]", "[agent]\ncontext_tokens = 1200"));
    let read =
        json!([["call", "lookup_policy", { "topic": "refunds" }], ["answer", "x".repeat(3000)]]);
    project.order_as(ANA, &read).stops("success");
    let remember = |text: &str| json!([["history"], ["write", "semantic", "project", text]]);
    assert_eq!(project.order_as(ANA, &remember("tainted")).seen()[0], json!([]));
    project.order_as(&["--user", "ana", "--thread", "u"], &remember("clean")).seen();
    let held = project.json(&["memory", "review"]).exits(0).list();
    assert_eq!(held.iter().map(|it| &it["text"]).collect::<Vec<_>>(), ["tainted"]);
}

#[test]
fn a_new_turn_goes_on_while_an_earlier_one_waits() {
    let project = Project::puppet(OUTBOX);
    let held = project.order_as(ANA, &json!([send("hi")])).stops("blocked").text("runId");
    assert_eq!(history(&project, ANA)[0][2], "blocked");
    project.json(&["approve", &held]).stops("success");
    assert_eq!(history(&project, ANA)[0][2], "success");
    assert_eq!(project.sent().len(), 1);
}

#[test]
fn chat_takes_a_line_for_each_turn() {
    let project = Project::puppet("");
    let lines = r#"printf '[["answer", "Hello.\\u001b[2J"]]\r\n\n[["history"]]\n' | "$@""#;
    let chat = project.in_shell(lines, &[&["chat"], ANA].concat()).exits(0);
    assert_contains(&chat.stdout, "agent> Hello.");
    assert_contains(&chat.stdout, r#"[],"success"]"#);
    assert!(!chat.stdout.contains('\x1b'));
    assert_eq!(history(&project, ANA).len(), 2);
    project.in_shell(r#"printf '[["stop", "no"]]\n[]\n' | "$@""#, &["chat"]).exits(1);
    project.in_shell(r#"printf '[["ask", "Which?"]]\n[]\n' | "$@""#, &["chat"]).exits(4);
}

#[tokio::test]
async fn an_eval_case_gives_its_history_as_messages() {
    let model = server::in_turn(vec![completion(&saying("Order 7."), "stop")]).await;
    let project = Project::new(&model_table(&model.uri()));
    let history = json!([{ "role": "user", "content": "It is order 7." }, saying("Noted.")]);
    let case = json!({ "input": "Which order?", "history": history, "expected": { "stopReason": "success" } });
    assert_eq!(project.judge(&[case], &[])[0]["status"], "pass");
    let expected = ["user: It is order 7.", "assistant: Noted.", "user: Which order?"];
    assert_eq!(roles_and_texts(&server::bodies(&model).await[0]), expected);
}

#[test]
fn a_history_may_lie_among_the_cases_that_name_it() {
    let project = Project::puppet("");
    let earlier =
        json!([{ "role": "user", "content": "Hi." }, { "role": "assistant", "content": "Hello." }]);
    let case = json!({ "caseId": "a", "input": "[]", "history": "earlier.json", "expected": { "stopReason": "success" } });
    project.write("evals/earlier.json", earlier.to_string());
    project.write("evals/case.json", case.to_string());
    assert_eq!(project.json(&["eval", "evals"]).exits(0).value()["passed"], 1);
}

#[test]
fn a_message_of_a_history_with_its_text_under_another_key_is_an_error() {
    let project = Project::puppet("");
    let asked = json!({ "role": "user", "content": "Hello" });
    for role in ["user", "assistant", "tool"] {
        let history = json!([asked, { "role": role, "text": "Room red" }]);
        project.write_cases(&[
            json!({ "input": "[]", "history": history, "expected": { "stopReason": "success" } }),
        ]);
        assert_contains(
            &project.cli(&["eval", "cases.json"]).error(2),
            "in message 2, there is no `content`",
        );
    }
}
