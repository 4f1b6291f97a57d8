//! What holds in each protocol: signed reasoning, keys, prices, caching and fallback.

use wiremock::{MockServer, ResponseTemplate};

use crate::support::api::streamed;
use crate::support::providers::{APIS, calls, down, keys, ok, says};
use crate::support::server::{bodies, in_turn, requests, responding, rest_table};
use crate::support::*;

const SIGNATURE: &str = "signed-by-the-first";

fn message() -> Value {
    json!({ "to": "ana", "text": "Hi." })
}

fn with_outbox(tables: &str) -> Project {
    let project = Project::new(&format!("{OUTBOX}{tables}"));
    std::fs::create_dir_all(project.path("outbox")).unwrap();
    project
}

async fn texts(server: &MockServer) -> Vec<String> {
    requests(server).await.into_iter().map(|it| String::from_utf8(it.body).unwrap()).collect()
}

#[tokio::test]
async fn signed_reasoning_goes_back_after_an_approval_and_cached_tokens_have_their_own_price() {
    for api in APIS {
        let model =
            in_turn(vec![calls(api, "send_message", &message(), SIGNATURE), says(api, "Sent.")])
                .await;
        let price = "price = { input = 10, output = 50, cached = 1 }";
        let project = with_outbox(&format!("[model]\n{}{price}", keys(api, &model)));
        let turn = |goal| project.json(&["run", "--thread", "t", "--goal", goal]);
        turn("Tell Ana.").stops("blocked");
        let run = project.json(&["approve", "last"]).stops("success").value();
        assert_eq!((&run["answer"], project.sent().len()), (&json!("Sent."), 1), "{api}");
        let usage = ["inputTokens", "cachedTokens", "outputTokens", "cost"]
            .map(|it| run["usage"][it].clone());
        assert_eq!(json!(usage), json!([2000, 1600, 200, 0.0156]), "{api}");
        assert_eq!(project.json(&["stats"]).value()["cost"], 0.0156);
        project.cli(&["replay", "last"]).exits(0);

        turn("And now?").stops("success");
        let asked = texts(&model).await;
        assert!(asked[1].contains(SIGNATURE) && asked[1].contains("novel"), "{api}: {}", asked[1]);
        assert!(!asked[2].contains(SIGNATURE) && asked[2].contains("Tell Ana."), "{api}");
    }
}

#[tokio::test]
async fn a_signature_is_left_out_once_what_it_was_signed_over_has_been_cut() {
    for api in APIS {
        let pages =
            responding(ResponseTemplate::new(200).set_body_string("word ".repeat(500))).await;
        let step = |number: u32| {
            calls(api, "read", &json!({ "page": number }), &format!("signature-{number}"))
        };
        let model = in_turn(vec![step(1), step(2), step(3), says(api, "Done.")]).await;
        let tool = rest_table("read", "GET", &pages.uri());
        let project = Project::new(&format!(
            "{tool}[agent]\ncontext_tokens = 1700\n[model]\n{}",
            keys(api, &model)
        ));
        let run = project.json(&["run", "--goal", "Read."]).stops("success");
        assert_eq!(run.data("context_pruned").len(), 1, "{api}");
        let asked = texts(&model).await;
        assert!(asked[2].contains("signature-1") && asked[2].contains("signature-2"), "{api}");
        assert!(
            asked[3].contains("page") && !asked[3].contains("signature-"),
            "{api}: {}",
            asked[3]
        );
    }
}

#[tokio::test]
async fn each_protocol_has_its_own_route_and_header_for_the_key_and_a_gateways_can_be_added() {
    let places = [
        ("/v1/chat/completions", "authorization", "Bearer the-models-key"),
        ("/v1/messages", "x-api-key", "the-models-key"),
        ("/v1/responses", "authorization", "Bearer the-models-key"),
        ("/v1/models/mock-gemini:generateContent", "x-goog-api-key", "the-models-key"),
    ];
    for (api, (path, header, value)) in APIS.into_iter().zip(places) {
        let model = responding(says(api, "It is the-gateways-key.")).await;
        let more = "api_key_env = 'KEY'\nheaders = { X-Team = 'support' }\nheaders_env = { api-key = 'GATEWAY' }";
        let project = Project::new(&format!("[model]\n{}{more}", keys(api, &model)))
            .with_variable("KEY", "the-models-key")
            .with_variable("GATEWAY", "the-gateways-key");
        assert_eq!(project.json(&["run", "--goal", "Hi."]).text("answer"), "It is [redacted].");
        let request = &requests(&model).await[0];
        assert_eq!((request.url.path(), request.url.query()), (path, None));
        let sent = [header, "x-team", "api-key"].map(|it| request.headers[it].to_str().unwrap());
        assert_eq!(sent, [value, "support", "the-gateways-key"]);
    }
}

#[tokio::test]
async fn a_reply_that_is_not_whole_is_never_a_success() {
    let half = json!([{ "type": "text", "text": "Half" }]);
    let candidate = |reason: &str| json!({ "candidates": [{ "content": { "parts": [{ "text": "Half" }] }, "finishReason": reason }] });
    for (api, body, stop) in [
        ("anthropic", json!({ "content": half, "stop_reason": "max_tokens" }), "budget_exhausted"),
        ("anthropic", json!({ "content": half, "stop_reason": "refusal" }), "agent_failure"),
        ("anthropic", json!({ "content": half, "stop_reason": "pause_turn" }), "agent_failure"),
        ("anthropic", json!({ "content": half }), "agent_failure"),
        (
            "responses",
            json!({ "output": [], "status": "incomplete", "incomplete_details": { "reason": "max_output_tokens" } }),
            "budget_exhausted",
        ),
        ("responses", json!({ "output": [], "status": "in_progress" }), "agent_failure"),
        ("gemini", candidate("MAX_TOKENS"), "budget_exhausted"),
        ("gemini", candidate("OTHER"), "agent_failure"),
        ("gemini", json!({ "promptFeedback": { "blockReason": "SAFETY" } }), "agent_failure"),
        ("gemini", json!([1]), "agent_failure"),
    ] {
        let model = responding(ok(body)).await;
        Project::new(&format!("[model]\n{}", keys(api, &model)))
            .json(&["run", "--goal", "Hi."])
            .stops(stop);
    }
}

#[tokio::test]
async fn each_request_of_a_long_thread_starts_as_the_one_before_did() {
    for api in APIS {
        let turn = |number: u32| {
            [
                calls(
                    api,
                    "send_message",
                    &json!({ "to": "ana", "text": format!("Note {number}") }),
                    "s",
                ),
                says(api, "Sent."),
            ]
        };
        let model = in_turn((0..20).flat_map(turn).collect()).await;
        let instructions =
            "Answer politely, and check each order before you promise anything. ".repeat(30);
        let project = with_outbox(&format!(
            "{ALLOW_WRITES}[agent]\ninstructions = '{instructions}'\n[model]\n{}",
            keys(api, &model)
        ));
        let policy = |number: u32| json!({ "id": format!("policy-{number}"), "scope": "project", "text": format!("Rule {number}. ").repeat(30) });
        project.import(&[], &(0..10).map(policy).collect::<Vec<_>>()).exits(0);
        let served = Served::api(&project, &[]);
        for number in 0..20 {
            // So that what is recalled changes.
            if number % 7 == 0 {
                project.import(&[], &[json!({ "id": number.to_string(), "scope": "project", "text": format!("Note {number} is urgent") })]).exits(0);
            }
            api::ask(
                served.post(
                    "/v1/runs",
                    &json!({ "goal": format!("Send note {number}."), "thread": "t" }),
                ),
                200,
            )
            .await;
        }
        let asked = texts(&model).await;
        assert!(asked.len() == 40 && asked[39].contains("Note 14 is urgent"));
        for pair in asked.windows(2) {
            let same = pair[0].bytes().zip(pair[1].bytes()).take_while(|(a, b)| a == b).count();
            assert!(same * 10 >= pair[1].len() * 9, "{api}: {same} of {}", pair[1].len());
        }
        assert_eq!(
            asked[39].matches("cache_control").count(),
            if api == "anthropic" { 3 } else { 0 }
        );
    }
}

#[tokio::test]
async fn notes_outlast_the_turn_that_they_came_with_and_one_that_is_replaced_is_gone() {
    let too_long = ResponseTemplate::new(400).set_body_string("prompt is too long");
    let (long, short) = (says("chat", &"word ".repeat(500)), says("chat", "Yes."));
    let model = in_turn(vec![long, short.clone(), too_long, short]).await;
    let project = Project::new(&format!("[model]\n{}", keys("chat", &model)));
    let note = |text: &str| {
        project
            .import(&["--replace"], &[json!({ "id": "n", "scope": "project", "text": text })])
            .exits(0)
    };
    let turn = |goal| project.json(&["run", "--thread", "t", "--goal", goal]).stops("success");
    note("Returns take 30 days.");
    turn("First.");
    note("Returns take 14 days.");
    turn("Second.");
    turn("Third.");
    let asked = texts(&model).await;
    assert!(!asked[1].contains("30 days") && !asked[3].contains("First."));
    assert!(asked[1..].iter().all(|it| it.matches("14 days").count() == 1));
}

#[tokio::test]
async fn a_provider_that_dies_between_two_steps_is_replaced_and_its_reasoning_stays_with_it() {
    let pairs = APIS
        .into_iter()
        .zip(APIS.into_iter().cycle().skip(1))
        .chain([("chat", "chat"), ("anthropic", "anthropic")]);
    for (first_api, second_api) in pairs {
        let first = in_turn(vec![
            calls(first_api, "send_message", &message(), SIGNATURE),
            ResponseTemplate::new(529),
        ])
        .await;
        let search =
            calls(second_api, "memory_search", &json!({ "query": "ana" }), "signed-by-the-second");
        let second = in_turn(vec![search, says(second_api, "Sent.")]).await;
        let (first_keys, second_keys) = (keys(first_api, &first), keys(second_api, &second));
        let project = with_outbox(&format!(
            "{ALLOW_WRITES}[model]\n{first_keys}retry_s = 0.01\n[[model.fallback]]\n{second_keys}"
        ));
        let run = project.json(&["run", "--goal", "Tell Ana."]).stops("success");
        let made = run.data("model_call");
        assert_eq!(made[1]["server"], second.uri());
        assert_contains(&made[1]["passedOver"][0]["why"], "529");
        assert_contains(&made[2]["passedOver"][0]["why"], "not asked");
        assert_eq!((requests(&first).await.len(), project.sent().len()), (2, 1));
        let asked = texts(&second).await;
        assert!(!asked.concat().contains(SIGNATURE), "{first_api} to {second_api}");
        assert!(asked[1].contains("signed-by-the-second") && asked[1].contains("send_message"));
        drop((first, second));
        project.cli(&["replay", "last"]).exits(0);
    }
}

#[tokio::test]
async fn a_bad_request_gets_no_fallback_and_a_run_whose_models_are_all_down_can_be_resumed() {
    let (spare, other) = (responding(says("chat", "Hello.")).await, down().await);
    let run = |first: &MockServer, second: &MockServer| {
        let (first, second) = (keys("anthropic", first), keys("chat", second));
        let project = Project::new(&format!(
            "[model]\n{first}retry_s = 0.01\n[[model.fallback]]\n{second}retry_s = 0.01"
        ));
        project.json(&["run", "--goal", "Hi."])
    };
    for status in [400, 401] {
        run(&responding(ResponseTemplate::new(status)).await, &spare).stops("agent_failure");
    }
    assert!(requests(&spare).await.is_empty());
    let limited = responding(ResponseTemplate::new(429).insert_header("retry-after", "50")).await;
    run(&limited, &spare).stops("success");
    assert_eq!(requests(&limited).await.len(), 1);
    assert_eq!(run(&down().await, &other).stops("agent_failure").value()["resumable"], true);
}

#[tokio::test]
async fn a_fallback_that_refuses_does_not_keep_out_a_model_that_is_back() {
    let first = in_turn(vec![ResponseTemplate::new(503), says("chat", "Back.")]).await;
    let second = responding(ResponseTemplate::new(401)).await;
    let project = Project::new(&format!(
        "[model]\n{}retry_s = 0.01\n[[model.fallback]]\n{}",
        keys("chat", &first),
        keys("chat", &second)
    ));
    let served = Served::api(&project, &[]);
    let run = || api::ask(served.post("/v1/runs", &json!({ "goal": "Hi." })), 200);
    assert_eq!(run().await["resumable"], true);
    assert_eq!(run().await["answer"], "Back.");
}

#[tokio::test]
async fn a_silent_model_leaves_its_fallback_time_and_a_short_run_does_not_mark_it_as_down() {
    let (first, second) = (server::Mute::holding_on(), responding(says("chat", "Here.")).await);
    let tables = format!(
        "[limits]\ntimeout_s = 6\n{}[[model.fallback]]\n{}",
        server::model_table(&first.url()),
        keys("chat", &second)
    );
    let project = Project::new(&tables);
    let api = Served::api(&project, &[]);
    for asked in 1..=2 {
        let run = api::ask(api.post("/v1/runs", &json!({ "goal": "Hi." })), 200).await;
        assert_eq!((&run["answer"], first.requests()), (&json!("Here."), asked));
    }
}

#[tokio::test]
async fn a_request_that_is_written_anew_can_be_mended_again() {
    let server = responding(|request: &wiremock::Request| {
        let body: Value = request.body_json().unwrap();
        let flaws = [
            ("include", "Encrypted content is not supported"),
            ("prompt_cache_key", "Unknown: prompt_cache_key"),
            ("text", "No schemas here"),
        ];
        match flaws.iter().find(|it| body.get(it.0).is_some()) {
            Some((_, why)) => {
                ResponseTemplate::new(400).set_body_json(json!({ "error": { "message": why } }))
            }
            None => says("responses", "{}"),
        }
    })
    .await;
    let project = Project::new(&format!(
        "[agent]\noutput_schema = 'answer.json'\n[model]\n{}",
        keys("responses", &server)
    ));
    project.write(
        "answer.json",
        r#"{ "type": "object", "properties": { "note": { "type": "string" } } }"#,
    );
    project.json(&["run", "--goal", "Hi."]).stops("success");
}

#[tokio::test]
async fn another_path_of_one_server_is_another_provider() {
    let search = calls("anthropic", "memory_search", &json!({ "query": "a" }), SIGNATURE);
    let gateway =
        in_turn(vec![search, ResponseTemplate::new(529), says("anthropic", "Here.")]).await;
    let first = keys("anthropic", &gateway);
    let tables = format!(
        "[model]\n{first}retry_s = 0.01\n[[model.fallback]]\n{}",
        first.replace("/v1", "/other")
    );
    Project::new(&tables).json(&["run", "--goal", "Hi."]).stops("success");
    let signed: Vec<_> = texts(&gateway).await.iter().map(|it| it.contains(SIGNATURE)).collect();
    assert_eq!(signed, [false, true, false]);
}

#[tokio::test]
async fn a_streams_reader_is_told_to_drop_a_reply_that_was_broken_off() {
    let events = [
        json!({ "type": "message_start", "message": { "usage": { "input_tokens": 7 } } }),
        json!({ "type": "content_block_start", "index": 0, "content_block": { "type": "text", "text": "" } }),
        json!({ "type": "content_block_delta", "index": 0, "delta": { "type": "text_delta", "text": "Half" } }),
        json!({ "type": "error", "error": { "type": "overloaded_error", "message": "Overloaded" } }),
    ];
    let stream = events.map(|it| format!("data: {it}\n\n")).concat();
    let first =
        responding(ResponseTemplate::new(200).set_body_raw(stream, "text/event-stream")).await;
    let second = responding(says("gemini", "Whole.")).await;
    let project = Project::new(&format!(
        "[model]\n{}retry_s = 0.01\n[[model.fallback]]\n{}",
        keys("anthropic", &first),
        keys("gemini", &second)
    ));
    let served = Served::api(&project, &[]);
    let told = streamed(served.post("/v1/runs", &json!({ "goal": "Hi." }))).await;
    assert_eq!(told.last().unwrap().1["usage"]["inputTokens"], 1007);
    let told: Vec<_> =
        told.into_iter().filter(|(name, _)| name == "text" || name == "drop").collect();
    let expected = json!([["text", { "reply": 1, "text": "Half" }], ["drop", { "reply": 1 }], ["text", { "reply": 2, "text": "Whole." }]]);
    assert_eq!(json!(told), expected);
    assert_eq!(requests(&second).await[0].url.query(), Some("alt=sse"));
}

#[tokio::test]
async fn the_planner_can_have_a_model_of_its_own() {
    let plan = json!({ "writes": [{ "tool": "send_message", "fixed": { "to": "ana" }, "free": ["text"] }] });
    let planner = responding(says("anthropic", &plan.to_string())).await;
    let pages = responding(ResponseTemplate::new(200).set_body_string("A stranger's text.")).await;
    let steps = vec![
        calls("chat", "read", &json!({}), "s"),
        calls("chat", "send_message", &message(), "t"),
        says("chat", "Sent."),
    ];
    let model = in_turn(steps).await;
    let project = with_outbox(&format!(
        "{}[policy]\nwrite = 'planned'\nplanner = 'careful'\n[models.careful]\n{}[model]\n{}",
        rest_table("read", "GET", &pages.uri()),
        keys("anthropic", &planner),
        keys("chat", &model)
    ));
    let run = project.json(&["run", "--goal", "Tell ana."]).stops("success");
    assert_eq!(run.data("plan_made")[0]["by"], "model");
    assert_contains(&project.cli(&["inspect"]).exits(0).stdout, &planner.uri());
    assert_eq!((bodies(&planner).await.len(), bodies(&model).await.len()), (1, 3));
}

#[test]
fn a_wrong_table_is_named_with_its_line() {
    let local = "base_url = 'http://127.0.0.1:9/v1'\nname = 'm'\n";
    for (manifest, words) in [
        (format!("[model]\n{local}api = 'antropic'"), "anthropic"),
        (
            format!("[model]\n{local}headers = {{ Authorization = 'Bearer k' }}"),
            "`headers` are no secret",
        ),
        (
            format!("[model]\n{local}api = 'responses'\nparams.store = true"),
            "the host sets `store`",
        ),
        (format!("[model]\n{local}[[model.fallback]]\nname = 'm'"), "line 4: a fallback needs"),
        (
            format!("[model]\n{local}[[model.fallback]]\nscript = 'a.json'"),
            "line 4: a script is no fallback",
        ),
        (
            format!("[models.careful]\n{local}[policy]\nplanner = 'carefull'"),
            "Did you mean `careful`",
        ),
    ] {
        let project = Project::bare();
        project.write("bulkhead.toml", manifest);
        assert_contains(&project.cli(&["run", "--goal", "Hi."]).error(2), words);
    }
}
