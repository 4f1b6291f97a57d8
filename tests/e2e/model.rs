//! The built-in agent against servers that bend the protocol.

use wiremock::{MockServer, ResponseTemplate};

use crate::support::server::{self, Mute, bodies, completion, model_table};
use crate::support::*;

fn project(url: &str, model_keys: &str) -> Project {
    Project::new(&format!("goal = 'Refunds?'\n{}{model_keys}\n{SUPPORT}", model_table(url)))
}

async fn run_on(responses: Vec<ResponseTemplate>) -> (Outcome, MockServer) {
    let server = server::in_turn(responses).await;
    (project(&server.uri(), "").json(&[]), server)
}

fn done() -> ResponseTemplate {
    completion(&saying("done"), "stop")
}

fn lookup(id: &Value, arguments: &Value) -> Value {
    json!({ "id": id, "type": "function", "function": { "name": "lookup_policy", "arguments": arguments } })
}

fn with_calls(calls: &[Value]) -> Value {
    json!({ "role": "assistant", "content": null, "tool_calls": calls })
}

#[tokio::test]
async fn the_request_has_the_packet_the_tools_the_params_and_the_key() {
    let server = server::in_turn(vec![
        completion(&calling(&[("lookup_policy", json!({ "topic": "refund" }))]), "tool_calls"),
        done(),
    ])
    .await;
    let keys = "api_key_env = 'KEY'\nparams = { temperature = 0, seed = 7 }\n[agent]\ninstructions = 'Be brief.'";
    let project = project(&server.uri(), keys).with_variable("KEY", "model-key-1\n");
    project
        .import(&[], &[json!({ "id": "m", "scope": "project", "text": "Remember me." })])
        .exits(0);
    let run = project.json(&[]).stops("success");

    let request = &server::requests(&server).await[0];
    assert_eq!(
        (request.url.path(), request.headers["authorization"].to_str().unwrap()),
        ("/v1/chat/completions", "Bearer model-key-1")
    );
    let last = bodies(&server).await.pop().unwrap();
    assert_eq!(
        (&last["model"], &last["temperature"], &last["seed"]),
        (&json!("mock"), &json!(0), &json!(7))
    );
    assert_eq!(last["tools"][1]["function"]["parameters"]["required"], json!(["topic"]));
    assert_eq!(last["messages"][0]["content"], "Be brief.");
    let goal = "Refunds?\n\nNotes from memory, for reference. Where you use one, cite it with its mark, as [^ID]:\n- [^m] \"Remember me.\"";
    assert_eq!(last["messages"][1], json!({ "role": "user", "content": goal }));
    assert_eq!(
        last["messages"][3],
        json!({ "role": "tool", "tool_call_id": "id0", "content": run.data("tool_result")[0]["content"] })
    );

    assert_eq!(run.value()["usage"], json!({ "inputTokens": 22, "outputTokens": 14 }));
    for call in run.events().iter().filter(|event| event["type"] == "model_call") {
        assert_eq!(call["data"]["usage"], json!({ "inputTokens": 11, "outputTokens": 7 }));
        assert!(call["durationMs"].is_f64());
    }
    assert!(
        !project.stored_bytes().contains("Notes from memory, for reference:\\n- "),
        "a request is stored as a digest"
    );
}

#[tokio::test]
async fn the_calls_decide_and_not_the_finish_reason() {
    let call = calling(&[("lookup_policy", json!({ "topic": "refund" }))]);
    for none in [json!([]), json!(null)] {
        let answer = json!({ "role": "assistant", "content": "done", "tool_calls": none });
        let (run, _) =
            run_on(vec![completion(&call, "stop"), completion(&answer, "tool_calls")]).await;
        assert_eq!(run.data("tool_result")[0]["status"], "ok");
        assert_eq!(run.stops("success").text("answer"), "done");
    }
    run_on(vec![completion(&with_calls(&[]), "tool_calls")]).await.0.stops("invalid_decision");
}

#[tokio::test]
async fn call_ids_are_made_unique_and_each_result_keeps_its_call() {
    let topics = ["refund", "shipping", "warranty", "privacy", "cancel"];
    let ids = [json!("same"), json!("same"), json!(""), json!(null), json!("call00002")];
    let mut calls: Vec<Value> = ids
        .iter()
        .zip(topics)
        .map(|(id, topic)| lookup(id, &json!(json!({ "topic": topic }).to_string())))
        .collect();
    calls[3].as_object_mut().unwrap().remove("id");
    let (run, server) = run_on(vec![
        completion(&with_calls(&calls), "tool_calls"),
        completion(&with_calls(&calls[..1]), "tool_calls"),
        done(),
    ])
    .await;
    run.stops("success");

    let messages = bodies(&server).await.pop().unwrap()["messages"].as_array().unwrap().clone();
    let echoed: Vec<&Value> = messages
        .iter()
        .filter_map(|it| it["tool_calls"].as_array())
        .flatten()
        .map(|call| &call["id"])
        .collect();
    let results: Vec<&Value> = messages.iter().filter(|it| it["role"] == "tool").collect();
    assert_eq!(echoed, results.iter().map(|it| &it["tool_call_id"]).collect::<Vec<_>>());
    assert_eq!(
        echoed
            .iter()
            .filter_map(|id| id.as_str().filter(|id| !id.is_empty()))
            .collect::<std::collections::HashSet<_>>()
            .len(),
        6
    );
    assert_eq!(echoed[0], "same");
    assert_contains(&results[1]["content"], "Orders ship");
}

#[tokio::test]
async fn arguments_come_as_an_object_as_nothing_or_broken() {
    for (arguments, echoed, told) in [
        (json!({ "topic": "refund" }), r#"{"topic":"refund"}"#, "Refunds are available"),
        (json!(""), "{}", "Error: the arguments do not fit"),
        (json!(null), "{}", "Error: the arguments do not fit"),
        (json!("{\"topic\": \"ref"), "{}", "Error: the arguments are not valid JSON"),
    ] {
        let first = with_calls(&[lookup(&json!("a"), &arguments)]);
        let again = with_calls(&[lookup(&json!("b"), &json!({ "topic": "warranty" }))]);
        let (run, server) = run_on(vec![
            completion(&first, "tool_calls"),
            completion(&again, "tool_calls"),
            done(),
        ])
        .await;
        assert_eq!(run.stops("success").data("tool_result")[1]["status"], "ok");
        let messages = &bodies(&server).await[1]["messages"];
        assert_eq!(messages[2]["tool_calls"][0]["function"]["arguments"], echoed);
        assert_contains(&messages[3]["content"], told);
    }
}

#[tokio::test]
async fn fields_that_we_do_not_know_go_back_unchanged() {
    let message = json!({
        "role": "assistant",
        "content": null,
        "reasoning_content": "Hmm.",
        "reasoning_details": [{ "type": "encrypted", "data": "AAAA", "weight": 0.1 }],
        "tool_calls": [{
            "id": "a",
            "type": "function",
            "extra_content": { "google": { "thought_signature": "c2ln" } },
            "function": { "name": "lookup_policy", "arguments": "{ \"topic\":  \"refund\" }", "namespace": "x" },
        }],
    });
    let (run, server) = run_on(vec![completion(&message, "tool_calls"), done()]).await;
    run.stops("success");
    assert_eq!(bodies(&server).await[1]["messages"][2], message);
}

#[tokio::test]
async fn content_in_parts_is_joined_and_missing_usage_is_estimated() {
    let content = json!([{ "type": "thinking", "thinking": [] }, { "type": "text", "text": "do" }, { "type": "text", "text": "ne" }]);
    let (run, _) = run_on(vec![
        ResponseTemplate::new(200)
            .set_body_json(json!({ "choices": [{ "message": { "content": content } }] })),
    ])
    .await;
    assert_eq!(run.value()["usage"]["estimated"], true);
    assert_eq!(run.stops("success").text("answer"), "done");
}

#[tokio::test]
async fn a_reply_that_was_cut_off_is_no_answer() {
    let (run, _) = run_on(vec![completion(&saying("Refunds are"), "length")]).await;
    assert_contains(&run.stops("budget_exhausted").text("why"), "cut off");

    let (run, _) =
        run_on(vec![completion(&with_calls(&[lookup(&json!("a"), &json!(""))]), "length"), done()])
            .await;
    assert_contains(&run.stops("success").data("tool_result")[0]["content"], "not valid JSON");
}

#[tokio::test]
async fn busy_servers_are_retried_for_a_while() {
    let busy = |status: u16, after: &str| {
        ResponseTemplate::new(status).insert_header("retry-after", after)
    };
    let in_body = ResponseTemplate::new(200)
        .insert_header("retry-after", "0")
        .set_body_json(json!({ "error": { "code": 502, "message": "upstream" } }));
    let (run, _) =
        run_on(vec![busy(429, "0"), busy(503, "Sun, 06 Nov 1994 08:49:37 GMT"), in_body, done()])
            .await;
    assert_eq!(run.stops("success").data("model_call")[0]["attempts"], 4);

    let server =
        server::responding(busy(502, "0").set_body_string("<html><body>Bad gateway</body></html>"))
            .await;
    let run = project(&server.uri(), "retry_s = 0.1").json(&[]);
    assert_contains(
        &run.stops("agent_failure").text("why"),
        "502 Bad Gateway: an HTML page (tried 4 times)",
    );
    assert_eq!(bodies(&server).await.len(), 4);
}

#[tokio::test]
async fn no_retry_comes_before_retry_after() {
    let server = server::in_turn(vec![
        ResponseTemplate::new(429).insert_header("retry-after", "50"),
        done(),
    ])
    .await;
    let run = project(&server.uri(), "[limits]\ntimeout_s = 2").json(&[]).stops("budget_exhausted");
    assert_eq!((run.text("limit"), bodies(&server).await.len()), ("timeout_s".to_owned(), 1));

    let (run, server) =
        run_on(vec![ResponseTemplate::new(429).insert_header("retry-after", "3600"), done()]).await;
    assert_contains(&run.stops("agent_failure").text("why"), "a wait of 3600 s");
    assert_eq!(bodies(&server).await.len(), 1);
}

#[tokio::test]
async fn what_a_retry_can_not_mend_fails_at_once_with_its_cause() {
    let json = |status: u16, body: Value| ResponseTemplate::new(status).set_body_json(body);
    for (response, why) in [
        (
            json(401, json!({ "error": { "message": "Invalid API key" } })),
            "401 Unauthorized: Invalid API key (name the key's variable",
        ),
        (json(400, json!([{ "error": { "message": "too long" } }])), "400 Bad Request: too long"),
        (json(404, json!({ "error": "no such model" })), "no such model (check `base_url`"),
        (
            ResponseTemplate::new(307).insert_header("location", "/elsewhere"),
            "307 Temporary Redirect",
        ),
        (
            ResponseTemplate::new(200).set_body_string("<!DOCTYPE html><title>Sign in</title>"),
            "not JSON, but an HTML page",
        ),
        (ResponseTemplate::new(200), "not JSON, but empty"),
        (ResponseTemplate::new(200).set_body_string("x".repeat(5 << 20)), "too large"),
        (json(200, json!({ "choices": [] })), "no choices"),
        (json(200, json!("text")), "no choices"),
        (completion(&saying("x"), "content_filter"), "withheld"),
    ] {
        let (run, server) = run_on(vec![response]).await;
        assert_contains(&run.stops("agent_failure").text("why"), why);
        assert_eq!(bodies(&server).await.len(), 1, "{why}");
    }
}

#[test]
fn a_server_that_never_answers_or_hangs_up_ends_the_run() {
    let silent = Mute::holding_on();
    let run = project(&silent.url(), "timeout_s = 3").json(&[]).stops("agent_failure");
    assert_contains(&run.text("why"), "did not answer within 3 s");
    assert_contains(&run.stderr, "waiting for the model mock (");
    assert_eq!(silent.requests(), 1);

    let rude = Mute::hanging_up();
    assert_contains(
        &project(&rude.url(), "retry_s = 0.1").json(&[]).stops("agent_failure").text("why"),
        "unreachable",
    );
    assert_eq!(rude.requests(), 1);
}

#[test]
fn a_script_that_runs_out_fails_the_agent() {
    let run = Project::scripted(SUPPORT, &[calling(&[("lookup_policy", json!({ "topic": "x" }))])])
        .json(&[]);
    assert_contains(&run.stops("agent_failure").text("why"), "script has run out");
}
