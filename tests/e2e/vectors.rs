//! The index of vectors, and what is sent to be embedded.

use wiremock::{MockServer, Request, ResponseTemplate};

use crate::support::server::{bodies, responding};
use crate::support::*;

/// Enough for a graph.
const MANY: u32 = 600;

/// A text that ends with a number is that far round a circle, and as far round a faster one.
async fn endpoint() -> MockServer {
    responding(|request: &Request| {
        let vector = |text: &Value| {
            let number = text.as_str().unwrap().trim_start_matches(|it: char| !it.is_ascii_digit());
            let angle = number.parse().unwrap_or(-900.0_f64) / 400.0;
            json!({ "embedding": [angle.cos(), angle.sin(), (angle * 20.0).cos(), (angle * 20.0).sin()] })
        };
        let texts = request.body_json::<Value>().unwrap()["input"].clone();
        ResponseTemplate::new(200).set_body_json(json!({ "data": texts.as_array().unwrap().iter().map(vector).collect::<Value>() }))
    })
    .await
}

fn project(server: &MockServer, rest: &str) -> Project {
    Project::puppet(&format!(
        "[memory.embeddings]\nbase_url = '{}/v1'\nname = 'mock'\n{rest}",
        server.uri()
    ))
}

fn entry(owner: &str, number: u32) -> Value {
    json!({ "id": format!("{owner}{number}"), "scope": "user", "owner": owner, "text": format!("{owner}{number}") })
}

/// The query shares no word with an entry.
fn nearest(project: &Project, number: u32, flags: &[&str]) -> String {
    project.search(&[&[&*format!("q{number}"), "--limit", "1"], flags].concat())
}

async fn sent(server: &MockServer) -> Vec<Value> {
    bodies(server).await.iter().flat_map(|it| it["input"].as_array().unwrap().clone()).collect()
}

#[tokio::test]
async fn a_graph_is_kept_and_shows_nobody_anothers_entry_or_one_that_has_gone() {
    let server = endpoint().await;
    let project = project(&server, "");
    project.import(&[], &(0..MANY).map(|it| entry("ana", it)).collect::<Vec<_>>()).exits(0);
    project.import(&[], &[entry("bob", 297), entry("bob", 5)]).exits(0);
    project.import(&["--tenant", "small"], &[entry("ana", 296)]).exits(0);
    assert_eq!(project.count(&format!("segments WHERE members = {MANY}")), 1);

    assert_eq!(nearest(&project, 300, &["--user", "ana"]), "ana300");
    assert_eq!(nearest(&project, 300, &["--user", "bob"]), "bob297");
    assert_eq!(nearest(&project, 300, &["--tenant", "small"]), "ana296");
    assert_eq!(project.count("segments WHERE key = 1"), 1, "a new process built it again");

    project.cli(&["memory", "forget", "ana300", "--yes"]).exits(0);
    assert_eq!(project.count("segments"), 0, "it still has the vector");
    project.cli(&["memory", "embed"]).exits(0);
    assert_eq!(project.count(&format!("segments WHERE members = {}", MANY - 1)), 1);
    project.cli(&["memory", "correct", "ana301", "ana9000"]).exits(0);
    assert_eq!(nearest(&project, 301, &["--user", "ana"]), "ana302");

    project.cli(&["memory", "embed"]).exits(0);
    project.cli(&["forget", "--user", "ana", "--yes"]).exits(0);
    assert_eq!((project.count("segments"), project.count("vectors")), (0, 3));
}

#[tokio::test]
async fn a_graph_that_cannot_be_read_costs_only_time() {
    let server = endpoint().await;
    let project = project(&server, "");
    project.import(&[], &(0..MANY).map(|it| entry("ana", it)).collect::<Vec<_>>()).exits(0);
    project.change("UPDATE segments SET graph = total");
    assert_eq!(nearest(&project, 300, &[]), "ana300");
}

#[tokio::test]
async fn only_new_text_is_embedded_with_its_prefix_and_a_search_sends_only_its_query() {
    let server = endpoint().await;
    let tables = "query_prefix = 'query: '\npassage_prefix = 'passage: '\nparams = { dimensions = 4 }\n[[knowledge]]\npath = 'kb'\n";
    let project = project(&server, tables);
    project.write("kb/a.md", "# A\nOne.\n## B\nTwo.");
    project.cli(&["memory", "sync"]).exits(0);
    project.write("kb/a.md", "# A\nOne.\n## B\nThree.");
    project.cli(&["memory", "sync"]).exits(0);
    std::fs::rename(project.path("kb/a.md"), project.path("kb/moved.md")).unwrap();
    project.cli(&["memory", "sync"]).exits(0);
    let mut passages = sent(&server).await;
    passages.retain(|it| it.as_str().unwrap().contains("\n\n"));
    passages.sort_by_key(Value::to_string);
    assert_eq!(
        passages,
        ["passage: A > B\n\nThree.", "passage: A > B\n\nTwo.", "passage: A\n\nOne."]
    );

    project.order(&json!([["search", "any", "x"], ["search", "any", "y"]])).stops("success");
    assert!(sent(&server).await.ends_with(&[json!("query: x"), json!("query: y")]));
    assert!(bodies(&server).await.iter().all(|it| it["dimensions"] == 4));
}
