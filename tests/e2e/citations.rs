//! What an answer cites, held against what was read.

use crate::support::api::ask;
use crate::support::*;

const URL: &str = "https://help.example.com/returns";

/// With the ids of two passages. Only the first is about labels.
fn project() -> (Project, String, String) {
    let project = Project::scripted(
        "[[knowledge]]\npath = 'kb'\nurl = 'https://help.example.com/{path}'\n",
        &[],
    );
    project.write("kb/returns.md", "# Returns\nPrint a label.");
    project.write("kb/hours.md", "Nine to five.");
    project.cli(&["memory", "sync"]).exits(0);
    let ids = ["label", "nine"].map(|word| project.search(&[word]));
    let [label, hours] = ids;
    (project, label, hours)
}

fn answers(project: &Project, replies: &[Value]) {
    project.write("script.json", json!(replies).to_string());
}

#[test]
fn only_what_the_run_read_is_a_citation_and_the_rest_is_recorded() {
    let (project, label, hours) = project();
    let answer = format!("Print one.[^{label}] Until five.[^{hours}, ^kb_0] `[^a-z]` [^{label}]");
    answers(&project, &[saying(&answer)]);
    let run = project.json(&["--goal", "A label?"]).stops("success").value();
    assert_eq!(run["citations"], json!([{ "id": label, "title": "Returns", "url": URL }]));
    assert_eq!(run["madeUpCitations"], json!([hours, "kb_0"]));
    assert_eq!(project.json(&["trace", "last"]).value()["citations"], run["citations"]);
    assert_contains(&project.cli(&["trace", "last"]).stdout, "[^kb_0] is made up");
    project.cli(&["replay", "last"]).exits(0);

    answers(
        &project,
        &[calling(&[("memory_search", json!({ "query": "nine" }))]), saying(&answer)],
    );
    let run = project.json(&["--goal", "A label?"]).stops("success");
    assert_eq!(run.value()["madeUpCitations"], json!(["kb_0"]));
}

#[test]
fn what_a_thread_read_earlier_counts_for_that_users_thread_alone() {
    let (project, label, _) = project();
    answers(&project, &[saying(&format!("As I said.[^{label}]"))]);
    let cites = |user, thread, goal| {
        project.json(&["--user", user, "--thread", thread, "--goal", goal]).stops("success").value()
            ["citations"]
            != json!([])
    };
    assert!(cites("ana", "t", "A label?"));
    assert!(cites("ana", "t", "Really?"));
    assert!(!cites("bob", "t", "Really?"));
    assert!(!cites("ana", "other", "Really?"));
}

#[test]
fn an_eval_names_a_citation_by_id_title_or_url_and_fails_on_one_that_is_made_up() {
    let (project, label, hours) = project();
    let case = |answer: &str, cites: Value| json!({ "input": "A label?", "script": [saying(answer)], "expected": { "cites": cites } });
    let (good, mixed) = (format!("So.[^{label}]"), format!("So.[^{label}][^{hours}]"));
    let results = project.judge(
        &[
            case(&good, json!([label, "Returns", URL])),
            case(&good, json!("hours")),
            case(&mixed, json!(URL)),
        ],
        &[],
    );
    assert_eq!(results[0]["failures"], json!([]));
    assert_contains(&results[1]["failures"], "does not cite hours. It cites Returns");
    assert_contains(&results[2]["failures"], "never read");
}

#[tokio::test]
async fn the_chat_routes_pass_citations_on_as_sources() {
    let (project, label, _) = project();
    answers(&project, &[saying(&format!("Drück's.[^{label}][^kb_0]"))]);
    let api = Served::api(&project, &[]);
    let asked = json!({ "messages": [{ "role": "user", "content": "A label?" }] });
    let reply = ask(api.post("/v1/chat/completions", &asked), 200).await;
    let place = json!({ "url": URL, "title": "Returns", "start_index": 8, "end_index": 26 });
    assert_eq!(
        reply["choices"][0]["message"]["annotations"],
        json!([{ "type": "url_citation", "url_citation": place }])
    );

    let asked = json!({ "id": "t", "messages": [{ "role": "user", "parts": [{ "type": "text", "text": "A label?" }] }] });
    let source = json!({ "type": "source-url", "sourceId": label, "url": URL, "title": "Returns" });
    let stream = api.post("/v1/ui/chat", &asked).send().await.unwrap().text().await.unwrap();
    assert_eq!(stream.matches("source-").count(), 1, "{stream}");
    assert_contains(&stream, &source.to_string());
    assert_contains(&ask(api.get("/v1/threads/t"), 200).await["messages"], &source.to_string());
}

#[test]
fn a_case_can_be_made_of_a_run_that_read_a_passage() {
    let (project, label, _) = project();
    answers(&project, &[saying(&format!("So.[^{label}]"))]);
    project.cli(&["--goal", "A label?"]).exits(0);
    project.cli(&["eval", "add", "last", "--id", "a", "--memory-included", &label]).exits(0);
    project.cli(&["eval", "evals/a.json"]).exits(0);
}

#[test]
fn no_import_can_take_a_passages_id() {
    let (project, label, _) = project();
    let entry = json!({ "id": label, "scope": "project", "text": "No label." });
    assert_contains(&project.import(&["--replace"], &[entry]).error(2), "taken by a passage");
}
