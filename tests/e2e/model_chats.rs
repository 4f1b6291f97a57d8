//! What goes to a model as a chat grows, and what is made of the way that its replies end.

use wiremock::{MockServer, Request, ResponseTemplate};

use crate::support::server::{self, bodies, completion, model_table, responding, rest_table};
use crate::support::*;

fn project(model: &MockServer, rest: &str) -> Project {
    Project::new(&format!("goal = 'Go.'\n{}{rest}", model_table(&model.uri())))
}

fn done() -> ResponseTemplate {
    completion(&saying("done"), "stop")
}

fn refusal(message: &str) -> ResponseTemplate {
    ResponseTemplate::new(400).set_body_json(json!({ "error": { "message": message } }))
}

fn lookup(fields: &Value) -> Value {
    let mut message = calling(&[("lookup_policy", json!({ "topic": "refund" }))]);
    message.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    message
}

fn messages(request: &Request) -> Vec<Value> {
    request.body_json::<Value>().unwrap()["messages"].as_array().unwrap().clone()
}

#[tokio::test]
async fn only_a_finish_reason_that_is_known_to_mean_so_makes_an_answer() {
    for (reason, stop, requests) in [
        ("STOP", "success", 1),
        ("end_turn", "success", 1),
        ("MAX_TOKENS", "budget_exhausted", 1),
        ("content_filter: RECITATION", "agent_failure", 1),
        ("repetition", "agent_failure", 1),
        ("insufficient_system_resource", "agent_failure", 3),
    ] {
        let model = responding(completion(&saying("Your refund is"), reason)).await;
        let run = project(&model, "").json(&[]).stops(stop);
        assert_eq!(
            (bodies(&model).await.len(), &run.value()["usage"]["outputTokens"]),
            (requests, &json!(7 * requests)),
            "{reason}"
        );
    }
}

#[tokio::test]
async fn thinking_tokens_count_wherever_the_server_puts_them() {
    for usage in [
        json!({ "prompt_tokens": 20, "completion_tokens": 400, "total_tokens": 9020 }),
        json!({ "prompt_tokens": 20, "completion_tokens": 400, "completion_tokens_details": { "reasoning_tokens": 8600 } }),
        json!({ "prompt_tokens": 20, "completion_tokens": 9000, "total_tokens": 9020, "completion_tokens_details": { "reasoning_tokens": 8600 } }),
    ] {
        let body = json!({ "choices": [{ "message": saying("hi") }], "usage": usage });
        let model = responding(ResponseTemplate::new(200).set_body_json(body)).await;
        let run =
            project(&model, "[limits]\nmax_tokens = 1000").json(&[]).stops("budget_exhausted");
        let usage = &run.value()["usage"];
        assert_eq!([&usage["inputTokens"], &usage["outputTokens"]], [20, 9000]);
    }
}

#[tokio::test]
async fn later_turns_give_a_model_its_own_reasoning_back_and_no_other_model() {
    let model = responding(|request: &Request| {
        let chat = messages(request);
        let reasoning = json!({ "reasoning_content": format!("thought {}", chat.len()) });
        let mut answer = reasoning.clone();
        answer["content"] = "done".into();
        completion(
            &if chat.last().unwrap()["role"] == "tool" { answer } else { lookup(&reasoning) },
            "stop",
        )
    })
    .await;
    let project = project(&model, SUPPORT);
    let last_reasoning = async || {
        project.json(&["--thread", "t"]).stops("success");
        let chat = messages(&server::requests(&model).await.pop().unwrap());
        chat.iter()
            .filter_map(|it| Some(it["reasoning_content"].as_str()?[8..].to_owned()))
            .collect::<Vec<_>>()
            .join(" ")
    };
    for expected in ["2", "2 4 6", "2 4 6 8 10"] {
        assert_eq!(last_reasoning().await, expected);
    }
    project.cli(&["replay", "last"]).exits(0);
    project.edit_manifest(|text| text.replace("'mock'", "'other'"));
    assert_eq!(last_reasoning().await, "14");
}

#[tokio::test]
async fn a_field_that_the_server_names_in_a_refusal_is_taken_out_or_put_in() {
    for (message, key, sent) in [
        ("property 'mood' is unsupported", "mood", Value::Null),
        (
            "The `reasoning_content` in the thinking mode must be passed back to the API.",
            "reasoning_content",
            json!(""),
        ),
    ] {
        let first = completion(&lookup(&json!({ "mood": "fine" })), "tool_calls");
        let model = server::in_turn(vec![first, refusal(message), done()]).await;
        project(&model, SUPPORT).json(&[]).stops("success");
        assert_eq!(bodies(&model).await[2]["messages"][2][key], sent);
    }
}

#[tokio::test]
async fn a_signature_goes_back_only_after_what_it_was_signed_over_even_across_an_approval() {
    let step = |number: usize| {
        let mut reply = calling(&[("send_message", json!({ "to": "ana", "text": "hi" }))]);
        reply["content"] = "x".repeat(1500).into();
        reply["reasoning_details"] = json!([{ "signature": format!("claude{number}") }]);
        reply["extra_content"] = json!({ "google": { "thought_signature": "gemini" } });
        completion(&reply, "tool_calls")
    };
    let model = server::in_turn((1..=4).map(step).chain([done()]).collect()).await;
    let project = project(&model, &format!("[agent]\ncontext_tokens = 1200\n{OUTBOX}"));
    project.json(&[]).stops("blocked");
    for number in 1..=4 {
        project.json(&["approve", "last", "--call", &format!("call_{number}")]);
    }
    let signatures = |body: &Value| {
        let all =
            body["messages"].as_array().unwrap().iter().filter(|it| it["role"] == "assistant");
        let each = all.inspect(|it| assert!(it["extra_content"].is_object()));
        each.map(|it| it["reasoning_details"][0]["signature"].as_str().unwrap_or("-"))
            .collect::<Vec<_>>()
            .join(" ")
    };
    let sent: Vec<String> = bodies(&model).await.iter().map(signatures).collect();
    assert_eq!(sent, ["", "claude1", "claude1 claude2", "-", "- claude4"]);
}

#[tokio::test]
async fn a_large_result_is_cut_with_a_note_and_again_if_the_server_still_refuses_it() {
    let api = responding(ResponseTemplate::new(200).set_body_string("row ".repeat(150_000))).await;
    for (window, requests) in [(128_000, 2), (20_000, 3)] {
        let model = responding(move |request: &Request| match messages(request).len() {
            _ if request.body.len() > window => {
                refusal("This model's maximum context length is exceeded.")
            }
            2 => completion(&calling(&[("rows", json!({}))]), "tool_calls"),
            _ => done(),
        })
        .await;
        let project = project(&model, &rest_table("rows", "GET", &api.uri()));
        assert_contains(
            &project.json(&[]).stops("success").data("context_pruned")[0],
            "results cut: 1",
        );
        let sent = bodies(&model).await;
        assert_eq!(sent.len(), requests);
        assert_contains(
            &sent[requests - 1]["messages"][3]["content"],
            "the start of a result of 600000 bytes",
        );
        project.cli(&["replay", "last"]).exits(0);
    }
    let model = responding(refusal("prompt is too long")).await;
    assert_contains(
        &project(&model, "").json(&[]).stops("agent_failure").text("why"),
        "the chat is too long",
    );
}

#[tokio::test]
async fn the_tools_schemas_count_against_the_budget() {
    let api = responding(ResponseTemplate::new(200).set_body_string("x".repeat(2500))).await;
    for (description, is_cut) in [(10, false), (2000, true)] {
        let model = server::in_turn(vec![
            completion(&calling(&[("rows", json!({}))]), "tool_calls"),
            done(),
        ])
        .await;
        let table =
            rest_table("rows", "GET", &api.uri()).replace("A tool.", &"d".repeat(description));
        let run = project(&model, &format!("[agent]\ncontext_tokens = 1000\n{table}")).json(&[]);
        assert_eq!(!run.data("context_pruned").is_empty(), is_cut);
    }
}

#[tokio::test]
async fn a_misspelt_tool_is_an_error_where_policy_says_so_and_its_name_goes_back_valid() {
    let misspelt = completion(&calling(&[("functions.lookup_policy", json!({}))]), "tool_calls");
    let model = server::in_turn(vec![misspelt.clone(), misspelt, done()]).await;
    let project = project(
        &model,
        &format!(
            "{SUPPORT}{}[policy]\ntools.draft_message = 'deny'\n",
            rest_table("bare", "GET", "http://127.0.0.1")
        ),
    );
    project.json(&["--thread", "t"]).stops("refused");
    project.edit_manifest(|text| text + "unknown = 'error'");
    project.json(&["--thread", "t"]).stops("success");

    let last = bodies(&model).await.pop().unwrap();
    let chat = last["messages"].as_array().unwrap();
    let names: Vec<_> =
        chat.iter().filter_map(|it| it["tool_calls"][0]["function"]["name"].as_str()).collect();
    assert_eq!(names, ["functions_lookup_policy"; 2]);
    let told = chat.last().unwrap()["content"].as_str().unwrap();
    assert!(told.contains("there is no tool named") && !told.contains("draft_message"), "{told}");
    assert_eq!(last["tools"][0]["function"]["parameters"]["type"], "object");
    assert_eq!(project.runs()[0]["tools"], json!([]));
}

#[test]
fn a_rule_on_a_memory_tool_holds_for_the_built_in_agent() {
    let replies = [calling(&[("memory_write", json!({ "text": "A fact." }))]), saying("done")];
    let with = |rule: &str| Project::scripted(&format!("[policy.tools]\n{rule}"), &replies);
    let run = |project: &Project| project.json(&["--grant", "write-memory"]);

    let denying = with("memory_write = 'deny'");
    run(&denying).stops("refused");
    // The same guest as a file keeps its import, and that is refused too.
    denying.json(&["guests/agent-writing.wasm", "--grant", "write-memory,model"]).stops("success");
    assert_eq!(denying.entries().len(), 0);

    let holding = with("memory_write = 'approval_required'");
    run(&holding).stops("blocked");
    assert_eq!(holding.entries().len(), 0);
    holding.json(&["approve", "last"]).stops("success");
    assert_eq!(holding.entries().len(), 1);
    holding.cli(&["replay", "last"]).exits(0);

    let other = with("memory_search = 'deny'");
    assert_eq!(
        run(&other).stops("success").data("context_built")[0]["toolsDisclosed"],
        json!(["memory_get", "memory_write"])
    );
    assert_eq!(other.entries().len(), 1);
}
