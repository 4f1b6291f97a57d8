//! The dashboard, short of a browser. `tests/real` has that.

use reqwest::{Method, RequestBuilder};

use crate::support::*;

const MARKUP: &str = "<img src=x onerror=alert(1)>";

async fn status(request: RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

fn form(ui: &Served, path: &str, body: &str) -> RequestBuilder {
    ui.bare(Method::POST, path)
        .header("content-type", "application/x-www-form-urlencoded")
        .body(body.to_owned())
}

fn origin(ui: &Served) -> String {
    reqwest::Url::parse(&ui.url).unwrap().origin().ascii_serialization()
}

#[tokio::test]
async fn only_its_own_pages_with_this_launchs_token_can_approve() {
    let project = Project::puppet(OUTBOX);
    let run = project.order(&json!([send("hi")])).stops("blocked").value();
    let page = format!("runs/{}", run["runId"].as_str().unwrap());
    let body =
        format!("call={}&text=&action=approve", run["waiting"][0]["callId"].as_str().unwrap());
    let (ui, mut other) = (Served::dashboard(&project), Served::dashboard(&project));
    assert!(ui.url.starts_with("http://127.0.0.1:"));
    other.url = other.url.replace(&origin(&other), &origin(&ui));

    let rebound = form(&ui, &page, &body)
        .header("host", "shop.example")
        .header("origin", "http://shop.example");
    for refused in [
        other.bare(Method::GET, &page),
        ui.bare(Method::GET, &page).header("host", "shop.example"),
        form(&other, &page, &body).header("origin", origin(&ui)),
        form(&ui, &page, &body),
        form(&ui, &page, &body).header("origin", "null"),
        form(&ui, &page, &body).header("origin", "http://127.0.0.1:1"),
        rebound,
    ] {
        assert_eq!(status(refused).await, 403);
    }
    assert_eq!(project.sent().len(), 0);
    assert_eq!(status(form(&ui, &page, &body).header("origin", origin(&ui))).await, 200);
    wait_until(|| project.runs()[0]["stopReason"] == "success");
    assert_eq!(project.sent().len(), 1);
}

#[tokio::test]
async fn text_from_a_guest_or_a_user_stays_text_on_every_page() {
    let project = Project::puppet(&format!("{SUPPORT}trusted = false\n{OUTBOX}"));
    let orders = json!([
        ["emit", "note", json!(MARKUP).to_string()],
        ["call", "lookup_policy", { "topic": MARKUP }],
        ["write", "semantic", "project", MARKUP],
        send(MARKUP),
    ]);
    let id = project
        .order_as(&["--user", MARKUP, "--label", &format!("a={MARKUP}")], &orders)
        .stops("blocked")
        .text("runId");
    let answering = json!([["answer", MARKUP]]).to_string();
    project.judge(
        &[json!({ "caseId": MARKUP, "input": answering, "expected": { "stopReason": "refused" } })],
        &[],
    );

    let ui = Served::dashboard(&project);
    let (run, wrapper, filtered) =
        (format!("runs/{id}"), format!("runs/{id}?view=wrapper"), format!("runs?thread={MARKUP}"));
    for page in ["runs", &filtered, &run, &wrapper, "approvals", "memory", "evals/1"] {
        let response = ui.bare(Method::GET, page).send().await.unwrap();
        assert_eq!(response.status(), 200, "{page}");
        assert_contains(
            response.headers()["content-security-policy"].to_str().unwrap(),
            "default-src 'none'",
        );
        let html = response.text().await.unwrap();
        assert!(html.contains("img src=x") && !html.contains("<img src=x"), "{page}: {html}");
    }
    for page in ["", "evals"] {
        assert_eq!(status(ui.bare(Method::GET, page)).await, 200);
    }
}
