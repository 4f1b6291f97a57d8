//! Numbers and text arrive as they were meant.

use wiremock::ResponseTemplate;

use crate::support::server::{model_table, requests, responding, rest_table};
use crate::support::*;

fn lookup_table(url: &str) -> String {
    rest_table("look", "GET", &format!("{url}/orders/{{id}}"))
        + "parameters.properties = { id.type = 'integer', amount.type = 'number' }\n"
}

#[tokio::test]
async fn a_number_reaches_the_api_with_its_value_or_goes_back_as_an_error() {
    let api = responding(ResponseTemplate::new(200)).await;
    let project = Project::puppet(&lookup_table(&api.uri()));
    let look = |arguments: &str| json!(["call", "look", arguments]);
    let run = project.order(&json!([
        look(r#"{"id": 5.0, "amount": 19.90}"#),
        look(r#"{"id": 1e3, "amount": 0.00000001}"#),
        look(r#"{"id": 2, "amount": 0.10000000000000001}"#),
        look(r#"{"id": 1, "amount": 1.000000000000000001}"#),
    ]));
    assert_eq!(statuses(&run.data("tool_result")), ["ok", "ok", "ok", "error"]);
    let sent: Vec<_> = requests(&api)
        .await
        .iter()
        .map(|it| format!("{}?{}", it.url.path(), it.url.query().unwrap()))
        .collect();
    assert_eq!(
        sent,
        ["/orders/5?amount=19.9", "/orders/1000?amount=0.00000001", "/orders/2?amount=0.1"]
    );
    project.cli(&["replay", "last"]).exits(0);
}

#[tokio::test]
async fn so_it_does_where_the_model_gives_an_object_and_the_run_is_found_by_that_tool() {
    let api = responding(ResponseTemplate::new(200)).await;
    let call =
        r#"{"function": {"name": "look", "arguments": {"id": 1, "amount": 1.000000000000000001}}}"#;
    let body = format!(r#"{{"choices": [{{"message": {{"tool_calls": [{call}]}}}}]}}"#);
    let model = responding(ResponseTemplate::new(200).set_body_string(body)).await;
    let project = Project::new(&(model_table(&model.uri()) + &lookup_table(&api.uri())));
    assert_contains(
        &project.json(&["--goal", "Look."]).stops("tool_failure").text("why"),
        "1.000000000000000001",
    );
    assert_eq!(requests(&api).await.len(), 0);
    assert_eq!(project.json(&["runs", "--tool", "look"]).list().len(), 1);
}

#[tokio::test]
async fn a_body_is_read_in_its_charset_or_described_by_both_kinds_of_tool() {
    for (kind, body, expected) in [
        ("text/plain; charset=iso-8859-1", &b"Gr\xf6\xdfe"[..], "Größe"),
        ("image/bmp", b"\x89BMP\0", "[image/bmp: 5 bytes, not shown]"),
    ] {
        let api = responding(ResponseTemplate::new(200).set_body_raw(body, kind)).await;
        let fetch = format!(
            "[[tools]]\ncomponent = 'guests/fetch.wasm'\nhttp = [{{ origin = '{}' }}]\n",
            api.uri()
        );
        let project = Project::puppet(&(fetch + &rest_table("look", "GET", &api.uri())));
        let seen =
            project.order(&json!([["call", "look", {}, "http_get", { "url": api.uri() }]])).seen();
        assert_eq!(seen, json!([{ "ok": expected }, { "ok": expected }]));
    }
}

#[tokio::test]
async fn a_key_that_is_echoed_in_another_charset_is_still_scrubbed() {
    const KEY: &str = "plum-orchard-4711-velvet";
    let body: Vec<u8> = KEY.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let api =
        responding(ResponseTemplate::new(200).set_body_raw(body, "text/plain; charset=utf-16le"))
            .await;
    let table = rest_table("look", "GET", &api.uri()).replace("' }", "', bearer_env = 'KEY' }");
    let seen = Project::puppet(&table)
        .with_variable("KEY", KEY)
        .order(&json!([["call", "look", {}]]))
        .seen();
    assert_eq!(seen, json!([{ "ok": "[redacted]" }]));
}

#[test]
fn search_ignores_case_and_optional_marks_in_any_script_and_keeps_those_that_make_a_word() {
    let pairs = [
        ("كَتَبَ رسالة", "كتب"),
        ("שָׁלוֹם עולם", "שלום"),
        ("Η οδός έκλεισε", "ΟΔΟΣ"),
        ("Die Straße ist zu", "STRASSE"),
        ("Işık kapalı", "ışık"),
        ("Łódź", "lodz"),
        ("ЁЛКА", "елка"),
        ("काम", "काम"),
        ("कम", "कम"),
    ];
    let project = Project::bare();
    let entry = |(id, (text, _)): (usize, &(&str, &str))| json!({ "id": id.to_string(), "scope": "project", "text": text });
    project.import(&[], &pairs.iter().enumerate().map(entry).collect::<Vec<_>>()).exits(0);
    for (id, (_, query)) in pairs.iter().enumerate() {
        assert_eq!(project.search(&[query]), id.to_string(), "{query}");
    }
}
