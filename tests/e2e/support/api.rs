//! Requests to `serve`.

use reqwest::RequestBuilder;

use super::server::{HeldModel, model_table};
use super::{Project, Served, Value, json};

pub async fn ask(request: RequestBuilder, status: u16) -> Value {
    let response = request.send().await.unwrap();
    let (got, body) = (response.status(), response.text().await.unwrap());
    assert_eq!(got, status, "{body}");
    serde_json::from_str(&body).unwrap()
}

/// Each server-sent event's name and data.
pub async fn streamed(request: RequestBuilder) -> Vec<(String, Value)> {
    let text =
        request.header("accept", "text/event-stream").send().await.unwrap().text().await.unwrap();
    let event = |block: &str| {
        let field = |name| block.lines().find_map(|line| line.strip_prefix(name));
        Some((field("event: ")?.to_owned(), field("data: ")?.parse().unwrap()))
    };
    text.split("\n\n").filter_map(event).collect()
}

pub async fn begin(api: &Served, body: &Value) -> String {
    let accepted = ask(api.post("/v1/runs", body).header("prefer", "respond-async"), 202).await;
    format!("/v1/runs/{}", accepted["runId"].as_str().unwrap())
}

pub async fn at_its_stop(api: &Served, run: &str) -> Value {
    streamed(api.get(&format!("{run}/events"))).await.pop().unwrap().1
}

pub fn orders(orders: &Value) -> Value {
    json!({ "goal": orders.to_string() })
}

pub fn on(model: &HeldModel) -> Project {
    Project::new(&model_table(&model.url))
}

pub fn route(run: &Value, action: &str) -> String {
    format!("/v1/runs/{}/{action}", run["runId"].as_str().unwrap())
}

/// Asks again and again. The deadline only keeps a broken test from hanging.
pub async fn until(request: RequestBuilder, holds: impl Fn(u16, &Value) -> bool) -> Value {
    let started = std::time::Instant::now();
    loop {
        let response = request.try_clone().unwrap().send().await.unwrap();
        let (status, body) = (response.status().as_u16(), response.json().await.unwrap());
        if holds(status, &body) {
            return body;
        }
        assert!(started.elapsed().as_secs() < 120, "gave up waiting: {body}");
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
}

pub async fn until_it_is(api: &Served, run: &str, stop_reason: &str) -> Value {
    until(api.get(run), |_, run| run["stopReason"] == stop_reason).await
}

pub fn path_of(run: &Value) -> String {
    format!("/v1/runs/{}", run["runId"].as_str().unwrap())
}
