//! A reranker that helps, fails or answers oddly.

use wiremock::{MockServer, Request, ResponseTemplate};

use crate::support::server::{bodies, responding};
use crate::support::*;

/// By words, `first` comes first.
fn project(server: &MockServer, rest: &str) -> Project {
    let project = Project::puppet(&format!(
        "[memory.rerank]\nbase_url = '{}/v1'\nname = 'mock'\n{rest}",
        server.uri()
    ));
    let entry = |id: &str, text: &str| json!({ "id": id, "scope": "project", "text": text });
    let mut entries = vec![];
    entries.extend((0..60).map(|it| entry(&it.to_string(), "a label among many other words")));
    entries.extend([entry("first", "a label"), entry("best", "a label, best")]);
    project.import(&[], &entries).exits(0);
    project
}

#[tokio::test]
async fn it_reads_the_best_forty_and_its_scale_makes_no_difference() {
    for (low, high) in [(-11.0, 8.0), (0.001, 0.002)] {
        let server = responding(move |request: &Request| {
            let texts = request.body_json::<Value>().unwrap()["documents"].as_array().unwrap().clone();
            let score = |(index, text): (usize, &Value)| json!({ "index": index, "relevance_score": if text.to_string().contains("best") { high } else { low } });
            ResponseTemplate::new(200).set_body_json(json!({ "results": texts.iter().enumerate().rev().map(score).collect::<Value>() }))
        })
        .await;
        let project = project(&server, "params = { truncate = true }\nquery_prefix = 'q: '");
        assert_eq!(project.search(&["label", "--limit", "2"]), "best first");
        let asked = bodies(&server).await.remove(0);
        assert_eq!((&asked["query"], &asked["truncate"]), (&json!("q: label"), &json!(true)));
        assert_eq!(asked["documents"].as_array().unwrap().len(), 40);
    }
}

#[tokio::test]
async fn a_search_goes_on_without_it_and_says_so() {
    let partial = json!({ "results": [{ "index": 1, "relevance_score": 9 }] });
    for (reply, cause) in [
        (ResponseTemplate::new(503), "503"),
        (ResponseTemplate::new(200).set_body_json(partial), "a score for each text"),
    ] {
        let server = responding(reply).await;
        let project = project(&server, "");
        let run = project.order(&json!([["search", "any", "label"]])).stops("success");
        assert_contains(&run.stderr, "search is not reranked");
        assert_contains(&run.data("memory_read")[0]["notReranked"], cause);
        assert_eq!(project.search(&["label", "--limit", "2"]), "first best");
        project.cli(&["replay", "last"]).exits(0);
    }
}
