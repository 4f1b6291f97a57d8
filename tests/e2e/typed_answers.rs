//! Answers that must fit a schema.

use wiremock::ResponseTemplate;

use crate::support::api::ask;
use crate::support::client::{Client, assert_is_a};
use crate::support::providers::{APIS, answering, keys, says};
use crate::support::server::{bodies, in_turn, model_table};
use crate::support::*;

const RIGHT: &str = r#"{"refund": 20, "mood": "calm"}"#;
const WRONG: &str = r#"{"refund": 500}"#;

fn schema() -> Value {
    json!({ "type": "object", "required": ["refund"], "properties": { "refund": { "type": "integer", "maximum": 50 } } })
}

fn typed(tables: &str) -> Project {
    let project = Project::new(&format!("{tables}[agent]\noutput_schema = 'answer.json'\n"));
    project.write("answer.json", format!("\u{feff}{}\r\n", schema()));
    project
}

#[tokio::test]
async fn a_wrong_answer_is_given_back_with_the_reason_and_the_provider_gets_the_schema() {
    let places = [
        "/response_format/json_schema/schema",
        "/output_config/format/schema",
        "/text/format/schema",
        "/generationConfig/responseJsonSchema",
    ];
    for (api, place) in APIS.into_iter().zip(places) {
        let fenced = format!("```json\n{RIGHT}\n```");
        let model = in_turn(["Sure!", WRONG, &fenced].map(|it| says(api, it)).into()).await;
        let project = typed(&format!("[model]\n{}", keys(api, &model)));
        let run = project.json(&["run", "--goal", "Decide."]).stops("success");
        assert_eq!(run.value()["output"], json!({ "refund": 20, "mood": "calm" }));
        assert_eq!((run.text("answer"), run.data("answer_rejected").len()), (RIGHT.to_owned(), 2));
        let asked = bodies(&model).await;
        assert_eq!(asked[0].pointer(place).unwrap()["required"], json!(["refund"]), "{api}");
        for words in ["Sure!", "it is not JSON", "maximum of 50"] {
            assert_contains(&asked[2], words);
        }
        project.cli(&["replay", "last"]).exits(0);
    }
}

#[tokio::test]
async fn a_third_wrong_answer_ends_the_run_whatever_the_agent() {
    for agent in [None, Some(repository().join("tests/fixtures/1/agent.wasm"))] {
        let model = answering(&[
            WRONG,
            "",
            r#"{"refund": 1, "id": 123456789012345678901234567890}"#,
            RIGHT,
        ])
        .await;
        let project = typed(&model_table(&model.uri()));
        let own = agent.iter().flat_map(|it| [it.to_str().unwrap(), "--grant", "model"]);
        let args: Vec<_> = ["run", "--goal", "Decide."].into_iter().chain(own).collect();
        let run = project.json(&args).stops("invalid_decision").value();
        assert!(run["answer"].is_null() && run.get("output").is_none());
        let asked = bodies(&model).await;
        assert_eq!(asked.len(), 3);
        assert_contains(&asked[0]["messages"][0], "maximum");
    }
}

#[tokio::test]
async fn a_provider_that_refuses_the_schema_is_asked_without_it() {
    let model = in_turn(vec![ResponseTemplate::new(400), says("chat", RIGHT)]).await;
    typed(&model_table(&model.uri())).json(&["run", "--goal", "Decide."]).stops("success");
    let asked = bodies(&model).await;
    assert!(asked[0].get("response_format").is_some() && asked[1].get("response_format").is_none());
}

#[tokio::test]
async fn a_server_that_would_hold_calls_to_the_schema_too_is_not_given_it() {
    let model = in_turn(
        [WRONG, WRONG, RIGHT]
            .map(|it| says("chat", it).insert_header("server", "llama.cpp"))
            .into(),
    )
    .await;
    let run =
        typed(&model_table(&model.uri())).json(&["run", "--goal", "Decide."]).stops("success");
    let given: Vec<_> =
        bodies(&model).await.iter().map(|it| it.get("response_format").is_some()).collect();
    assert_eq!((given, run.data("answer_rejected").len()), (vec![true, false, false], 1));
}

#[tokio::test]
async fn a_request_can_bring_a_schema_but_a_users_token_cant() {
    let model = answering(&[WRONG]).await;
    let project = typed(&model_table(&model.uri()));
    let served = Served::api(&project, &[]);
    let loose = json!({ "goal": "Decide.", "outputSchema": { "type": "object" } });
    let run = ask(served.post("/v1/runs", &loose), 200).await;
    assert_eq!(run["output"]["refund"], 500);
    assert_is_a(&served, "Run", &run).await;
    ask(Client::of(&served, json!({ "user": "ana" })).await.post("/v1/runs", &loose), 403).await;
    ask(served.post("/v1/runs", &json!({ "goal": "Decide.", "outputSchema": { "type": 7 } })), 400)
        .await;
    project.write("answer.json", "{\n\"type\" }");
    assert_contains(
        &project.cli(&["run", "--goal", "Hi."]).error(2),
        "answer.json: expected `:` at line 2",
    );
}

#[test]
fn an_eval_matches_on_the_fields_that_it_names() {
    let case = |refund: u32| json!({ "input": "Decide.", "script": [saying(RIGHT)], "expected": { "output": { "refund": refund } } });
    let results = typed("").judge(&[case(20), case(30)], &[]);
    assert_eq!([&results[0]["status"], &results[1]["status"]], ["pass", "fail"]);
    assert_contains(&results[1], "is 20, expected 30");
}
