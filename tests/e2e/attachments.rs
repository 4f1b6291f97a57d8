//! Images and PDFs.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use wiremock::ResponseTemplate;

use crate::support::api::ask;
use crate::support::client::assert_is_a;
use crate::support::providers::{APIS, answering, calls, keys, says};
use crate::support::server::{bodies, in_turn, model_table, responding, rest_table};
use crate::support::*;

const PHOTO: &[u8] = b"\x89PNG\r\n\x1a\n a customer's own photo";
const INVOICE: &[u8] = b"%PDF-1.7 a customer's own invoice";

fn has(request: &Value, file: &[u8]) -> bool {
    request.to_string().contains(&STANDARD.encode(file))
}

#[tokio::test]
async fn they_are_sealed_outlast_an_approval_and_a_turn_and_go_with_their_user() {
    for api in APIS {
        let send = calls(api, "send_message", &json!({ "to": "ana", "text": "Hi." }), "s");
        let model = in_turn(vec![send, says(api, "Sent.")]).await;
        let project = Project::new(&format!("{OUTBOX}[model]\n{}", keys(api, &model)));
        std::fs::create_dir_all(project.path("outbox")).unwrap();
        project.write("photo.jpg", PHOTO);
        project.write("invoice.pdf", INVOICE);
        let turn = |more: &[&str]| {
            project.json(
                &[&["run", "--user", "ana", "--thread", "t", "--goal", "Look."], more].concat(),
            )
        };
        let run = turn(&["--attach", "photo.jpg", "--attach", "invoice.pdf"]).stops("blocked");
        assert_eq!(run.value()["attachments"][0]["mediaType"], "image/png");
        project.json(&["approve", "last"]).stops("success");
        project.cli(&["export", "last", "--with-originals", "-o", "run.bundle"]).exits(0);
        project.cli(&["replay", "run.bundle"]).exits(0);
        turn(&[]).stops("success");
        project.cli(&["replay", "last"]).exits(0);

        assert!(bodies(&model).await.iter().all(|it| has(it, PHOTO) && has(it, INVOICE)), "{api}");
        assert!(!project.stored_bytes().contains(&STANDARD.encode(PHOTO)));
        let stored =
            || project.count("records WHERE type = 'attachment_stored' AND sealed IS NOT NULL");
        assert_eq!(stored(), 2);
        project.cli(&["forget", "--user", "ana"]).exits(0);
        assert_eq!(stored(), 0);
    }
}

#[tokio::test]
async fn a_tools_image_reaches_the_model_in_this_turn_and_the_next() {
    for api in APIS {
        let camera = responding(ResponseTemplate::new(200).set_body_raw(PHOTO, "image/png")).await;
        let model =
            in_turn(vec![calls(api, "look", &json!({}), "s"), says(api, "A parcel.")]).await;
        let project = Project::new(&format!(
            "{}[model]\n{}",
            rest_table("look", "GET", &camera.uri()),
            keys(api, &model)
        ));
        let turn = || project.json(&["run", "--thread", "t", "--goal", "Look."]).stops("success");
        assert_eq!(
            turn().data("tool_result")[0]["content"],
            format!("[image/png: {} bytes, attached]", PHOTO.len())
        );
        project.cli(&["replay", "last"]).exits(0);
        turn();
        let seen: Vec<_> = bodies(&model).await.iter().map(|it| has(it, PHOTO)).collect();
        assert_eq!(seen, [false, true, true], "{api}");
    }
}

#[tokio::test]
async fn each_is_sent_once_and_tools_files_push_out_neither_the_users_nor_a_signature_unseen() {
    let camera = responding(|request: &wiremock::Request| {
        ResponseTemplate::new(200).set_body_raw(
            [b"GIF89a", request.url.query().unwrap().as_bytes()].concat(),
            "image/gif",
        )
    })
    .await;
    let looks = [0, 0]
        .into_iter()
        .chain(1..20)
        .map(|it| calls("anthropic", "look", &json!({ "at": it }), "signed"));
    let model = in_turn(looks.chain([says("anthropic", "Seen.")]).collect()).await;
    let tool = rest_table("look", "GET", &camera.uri());
    let project = Project::new(&format!(
        "{tool}[limits]\nmax_steps = 30\n[model]\n{}",
        keys("anthropic", &model)
    ));
    project.write("photo.png", PHOTO);
    project.json(&["run", "--goal", "Look.", "--attach", "photo.png"]).stops("success");
    let asked = bodies(&model).await;
    let count = |at: usize, text| asked[at].to_string().matches(text).count();
    assert_eq!([2, 20, 21].map(|at| count(at, "base64")), [2, 20, 20]);
    assert_eq!([20, 21].map(|at| count(at, "signed")), [20, 1]);
    assert!(has(&asked[21], PHOTO));
}

#[tokio::test]
async fn a_component_returns_one_as_a_data_url() {
    let url = format!("data:image/png;base64,{}", STANDARD.encode(PHOTO));
    let page = responding(ResponseTemplate::new(200).set_body_string(url)).await;
    let project = Project::puppet(&format!(
        "[[tools]]\ncomponent = 'guests/fetch.wasm'\nhttp = [{{ origin = '{}' }}]",
        page.uri()
    ));
    let run = project.order(&json!([["call", "http_get", { "url": page.uri() }]])).stops("success");
    assert_eq!(run.data("tool_result")[0]["attachments"][0]["bytes"], PHOTO.len());
}

#[tokio::test]
async fn a_model_that_reads_only_text_goes_on_without_a_tools_file_but_not_without_the_users() {
    let camera = responding(ResponseTemplate::new(200).set_body_raw(PHOTO, "image/png")).await;
    let model =
        responding(|request: &wiremock::Request| match request.body_json::<Value>().unwrap() {
            body if has(&body, PHOTO) => ResponseTemplate::new(400),
            body if body["messages"][2].is_null() => calls("chat", "look", &json!({}), "s"),
            _ => says("chat", "I can't see it."),
        })
        .await;
    let project =
        Project::new(&(rest_table("look", "GET", &camera.uri()) + &model_table(&model.uri())));
    project.write("photo.png", PHOTO);
    project.json(&["run", "--goal", "Look."]).stops("success");
    project.json(&["run", "--goal", "Look.", "--attach", "photo.png"]).stops("agent_failure");
}

#[tokio::test]
async fn a_run_with_one_is_tainted_and_a_guest_can_name_only_those_that_it_was_given() {
    let model = answering(&["Seen."]).await;
    let project = Project::puppet(&model_table(&model.uri()));
    project.write("photo.png", PHOTO);
    let write = json!([["write", "semantic", "project", "A fact."]]);
    let run =
        project.order_as(&["--attach", "photo.png", "--user", "ana"], &write).stops("success");
    assert_eq!(run.data("memory_write")[0]["quarantined"], true);
    let show = json!([["model-with", run.value()["attachments"][0]["id"]]]);
    project.order_as(&["--attach", "photo.png"], &show).stops("success");
    project.order_as(&["--user", "bob"], &show).stops("success");
    let asked = bodies(&model).await;
    assert!(has(&asked[0], PHOTO) && !has(&asked[1], PHOTO));
}

#[tokio::test]
async fn one_that_holds_a_known_key_is_not_sent() {
    let model = answering(&["Seen."]).await;
    let project = Project::new(&format!("{}api_key_env = 'KEY'", model_table(&model.uri())))
        .with_variable("KEY", "the-models-own-key");
    project.write("leak.pdf", b"%PDF-1.7 the-models-own-key");
    project.json(&["run", "--goal", "Read.", "--attach", "leak.pdf"]).stops("success");
    let asked = bodies(&model).await[0].to_string();
    assert!(asked.contains("not available") && !asked.contains("base64"), "{asked}");
}

#[tokio::test]
async fn each_route_takes_them_in_its_own_form_and_within_limits() {
    let model = answering(&["Seen."]).await;
    let project = Project::new(&model_table(&model.uri()));
    let served = Served::api(&project, &[]);
    let of_size = |mib: usize| STANDARD.encode([PHOTO, &vec![0; mib << 20]].concat());
    let run = |media_type: &str, data: &str, times| {
        served.post("/v1/runs", &json!({ "goal": "Look.", "attachments": vec![json!({ "mediaType": media_type, "data": data }); times] }))
    };
    assert_is_a(&served, "Run", &ask(run("image/png", &of_size(2), 1), 200).await).await;
    for (request, words) in [
        (run("image/png", &of_size(10), 1), "limit of 10 MiB"),
        (run("image/png", &of_size(0), 21), "at most 20"),
        (run("application/pdf", &of_size(0), 1), "its data is image/png"),
        (run("image/png", &STANDARD.encode("<svg/>"), 1), "`attachments[0]`"),
        (run("image/png", &format!("{}/photo.png", model.uri()), 1), "fetches no URL"),
    ] {
        assert_contains(&ask(request, 400).await, words);
    }

    let url = format!("data:image/png;base64,{}", of_size(0));
    let photo = json!({ "role": "user", "content": [{ "type": "image_url", "image_url": { "url": url } }] });
    let later = json!([photo, { "role": "assistant", "content": "Seen." }, { "role": "user", "content": "And?" }]);
    for messages in [json!([photo]), later] {
        ask(served.post("/v1/chat/completions", &json!({ "messages": messages })), 200).await;
    }
    let parts = json!([{ "type": "file", "mediaType": "image/png", "url": url }]);
    let chat = json!({ "id": "t", "messages": [{ "role": "user", "parts": parts }] });
    assert_contains(
        &served.post("/v1/ui/chat", &chat).send().await.unwrap().text().await.unwrap(),
        "Seen.",
    );
    let asked = bodies(&model).await;
    assert!(asked.len() == 4 && asked[1..].iter().all(|it| has(&it["messages"][1], PHOTO)));
}

#[test]
fn an_agent_that_could_not_see_one_is_not_started() {
    let project = Project::scripted("", &[saying("Seen.")]);
    project.write("photo.png", PHOTO);
    project.write("notes.txt", "Hello");
    let old = repository().join("tests/fixtures/1/agent.wasm");
    let run = |file| {
        project
            .cli(&[
                "run",
                old.to_str().unwrap(),
                "--grant",
                "model",
                "--goal",
                "Hi.",
                "--attach",
                file,
            ])
            .error(2)
    };
    assert_contains(&run("photo.png"), "bulkhead:agent@0.2.0");
    assert_contains(&run("notes.txt"), "notes.txt can't be attached");
}
