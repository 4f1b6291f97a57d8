//! What the calls of one conversation share at the gateway: what they have read, and their outcomes.

use std::time::Duration;

use bulkhead::{AgentOptions, CallStatus, Continuation, RunOptions, ToolSession, WaitKind};
use wiremock::ResponseTemplate;

use crate::support::api::{ask, route};
use crate::support::client::Client;
use crate::support::server::{self, Mute, rest_table};
use crate::support::*;

const NOTE: &str = r#"{"text": "x", "scope": "project"}"#;

async fn session(project: &Project) -> ToolSession {
    let (host, grants) =
        (project.builder().build().unwrap(), AgentOptions::default().grant("write-memory"));
    host.tool_session(&grants, RunOptions::default()).await.unwrap()
}

async fn quarantines(session: &ToolSession) -> bool {
    session.try_call("memory_write", NOTE).await.unwrap().content.unwrap().contains("quarantined")
}

#[tokio::test]
async fn a_threads_calls_share_their_taint_with_each_other_and_with_its_turns() {
    let page = server::responding(ResponseTemplate::new(200)).await;
    let project = Project::puppet(&rest_table("look", "GET", &page.uri()));
    let api = Served::api(&project, &[]);
    let backend = Client::with(&api, TOKEN);
    let is_quarantined = async |user: &str, thread: &str| {
        let note = json!({ "arguments": { "text": "x", "scope": "project" }, "user": user, "thread": thread });
        backend.content("memory_write", note, "ok").await.contains("quarantined")
    };
    assert!(!is_quarantined("ana", "t").await);
    backend.content("look", json!({ "user": "ana", "thread": "t" }), "ok").await;
    assert!(is_quarantined("ana", "t").await);
    assert!(!is_quarantined("ana", "u").await && !is_quarantined("bob", "t").await);

    let turn = project.order_as(
        &["--user", "ana", "--thread", "t"],
        &json!([["history"], ["write", "semantic", "project", "x"]]),
    );
    assert_eq!(turn.data("memory_write")[0]["quarantined"], true);
    assert_eq!(turn.seen()[0], json!([]));
}

#[tokio::test]
async fn a_users_calls_with_no_thread_share_their_taint_too() {
    let page = server::responding(ResponseTemplate::new(200)).await;
    let project = Project::puppet(&rest_table("look", "GET", &page.uri()));
    let api = Served::api(&project, &[]);
    let backend = Client::with(&api, TOKEN);
    let is_quarantined = async |user: &str| {
        let note = json!({ "arguments": NOTE.parse::<Value>().unwrap(), "user": user });
        backend.content("memory_write", note, "ok").await.contains("quarantined")
    };
    backend.content("look", json!({ "user": "ana" }), "ok").await;
    assert!(is_quarantined("ana").await && !is_quarantined("bob").await);
}

#[tokio::test]
async fn a_repeat_in_another_thread_is_tainted_by_the_result_that_it_gets() {
    let page = server::responding(ResponseTemplate::new(200)).await;
    let project = Project::puppet(&format!(
        "{}[policy.tools.post]\nonce = '1 day'",
        rest_table("post", "POST", &page.uri())
    ));
    let api = Served::api(&project, &[]);
    let backend = Client::with(&api, TOKEN);
    let call = |thread| backend.call("post", &json!({ "user": "ana", "thread": thread }));
    let held = ask(call("t"), 202).await;
    assert_eq!(ask(call("u"), 202).await, held);
    ask(api.post(&route(&held, "approve"), &json!({})), 200).await;
    let note = json!({ "arguments": NOTE.parse::<Value>().unwrap(), "user": "ana", "thread": "u" });
    assert_contains(&backend.content("memory_write", note, "ok").await, "quarantined");
}

#[tokio::test]
async fn a_session_is_tainted_by_a_result_however_it_gets_it() {
    let page = server::responding(ResponseTemplate::new(200)).await;
    let project = Project::puppet(&rest_table("post", "POST", &page.uri()));
    let first = session(&project).await;
    let held = first.clone().idempotency_key("k").try_call("post", "{}").await.unwrap();
    project
        .builder()
        .build()
        .unwrap()
        .proceed(&held.run_id, Continuation::approve())
        .await
        .unwrap();
    assert!(!quarantines(&first).await);
    first.outcome(&held.run_id, Duration::ZERO).await.unwrap();
    assert!(quarantines(&first).await);

    // A client that starts again has a new session, and the same key.
    let (second, third) = (session(&project).await, session(&project).await);
    assert!(!quarantines(&second).await);
    let again = second.clone().idempotency_key("k").try_call("post", "{}").await.unwrap();
    third.clone().idempotency_key("k").call("post", "{}").await.unwrap();
    assert_eq!(again.run_id, held.run_id);
    assert!(quarantines(&second).await && quarantines(&third).await);
}

#[tokio::test]
async fn a_call_whose_process_died_comes_to_a_person_with_no_server_up() {
    let mute = Mute::holding_on();
    let project =
        Project::puppet(&format!("{}{ALLOW_WRITES}", rest_table("pay", "POST", &mute.url())));
    let api = Served::api(&project, &[]);
    let _call = tokio::spawn(Client::with(&api, TOKEN).call("pay", &json!({})).send());
    while mute.requests() == 0 {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    drop(api);
    project.outlast_leases();
    let id = project.runs()[0]["runId"].as_str().unwrap().to_owned();
    let outcome = session(&project).await.outcome(&id, Duration::ZERO).await.unwrap();
    assert_eq!((outcome.status, outcome.waits_for), (CallStatus::Pending, Some(WaitKind::InDoubt)));
    assert_eq!(mute.requests(), 1);
}

#[tokio::test]
async fn a_session_under_a_token_ends_its_own_working_memory() {
    let project = Project::new("");
    let (host, grants) =
        (project.builder().build().unwrap(), AgentOptions::default().grant("write-memory"));
    let options = RunOptions::default().within(&bulkhead::TokenScope::new("acme", "ana"));
    let session = host.tool_session(&grants, options).await.unwrap();
    session
        .try_call("memory_write", r#"{"text": "x", "scope": "task", "tier": "working"}"#)
        .await
        .unwrap();
    assert_eq!(project.count("entries"), 1);
    session.end().await.unwrap();
    assert_eq!(project.count("entries"), 0);
}
