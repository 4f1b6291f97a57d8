//! Following a stored run reads only what is new.

use bulkhead::{Event, News, Said, Tail, TokenScope};

use crate::support::*;

async fn to_the_stop(tail: &mut Tail, events: &mut Vec<Event>) {
    while let News::More(more) = tail.events(0, 500).await.unwrap() {
        events.extend(more);
    }
}

fn lookups(count: usize) -> Vec<Value> {
    vec![json!(["call", "lookup_policy", { "topic": "refunds" }]); count]
}

#[tokio::test]
async fn page_by_page_and_across_an_approval_the_events_are_those_of_the_trace() {
    let project = Project::puppet(&format!("{SUPPORT}{OUTBOX}"));
    let orders = [lookups(3), vec![send("to ana@example.com")], lookups(2)].concat();
    let id = project.order(&orders.into()).stops("blocked").text("runId");
    let (host, mut events) = (project.builder().build().unwrap(), Vec::new());
    let mut tail = host.tail(&id[..12].to_uppercase());
    to_the_stop(&mut tail, &mut events).await;
    project.json(&["approve", &id]).stops("success");
    to_the_stop(&mut tail, &mut events).await;
    let trace = project.json(&["trace", &id]).events();
    assert!(trace.iter().any(|it| it["source"] == "inferred"));
    assert_eq!(json!(events), json!(trace));

    // A reader that joins late gets the inferred ones too.
    let seen = events.iter().rfind(|it| json!(it)["type"] == "tool_selected").unwrap().seq - 1;
    let News::More(rest) = host.tail(&id).events(seen, 1 << 20).await.unwrap() else { panic!() };
    assert_eq!(json!(rest), json!(events[events.partition_point(|it| it.seq <= seen)..]));
}

#[tokio::test]
async fn what_was_read_is_not_read_again() {
    let project = Project::puppet(&format!("{SUPPORT}{OUTBOX}"));
    let orders = [lookups(1), vec![send("one")]].concat();
    let id = project.order(&orders.into()).stops("blocked").text("runId");
    let host = project.builder().build().unwrap();
    let (mut of_events, mut of_a_chat) = (host.tail(&id), host.tail(&id));
    to_the_stop(&mut of_events, &mut Vec::new()).await;
    of_a_chat.said().await.unwrap();
    let read = project.count("records");
    project.json(&["approve", &id]).stops("success");

    project.change(&format!("UPDATE records SET data = 'damaged' WHERE seq < {read}"));
    assert!(host.tail(&id).events(0, 500).await.is_err());
    assert!(
        matches!(of_events.events(0, 500).await.unwrap(), News::More(new) if new[0].seq == read)
    );
    let News::More(said) = of_a_chat.said().await.unwrap() else { panic!() };
    assert!(matches!(said[0].1, Said::Decided { approved: true, .. }));
}

#[tokio::test]
async fn a_token_gets_only_its_users_run_and_none_of_its_events() {
    let project = Project::puppet("");
    let id = project.order_as(&["--user", "ana"], &json!([])).stops("success").text("runId");
    let host = project.builder().build().unwrap();
    let tail = |user: &str| host.tail(&id).within(&TokenScope::new("default", user));
    assert!(matches!(tail("ana").said().await, Ok(News::More(said)) if !said.is_empty()));
    assert!(tail("bob").said().await.is_err());
    assert!(tail("ana").events(0, 500).await.is_err());
}
