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

#[tokio::test]
async fn behind_a_proxy_a_request_needs_its_secret_one_name_and_its_origin() {
    const SECRET: &str = "secret-of-the-sign-in-proxy";
    const PUBLIC: &str = "https://bulkhead.example.com";
    let flags = ["ui", "--user-header", "X-Email", "--origin", PUBLIC];
    let project = Project::puppet(OUTBOX);
    assert_contains(&project.cli(&flags).error(2), "BULKHEAD_PROXY_SECRET must hold");
    let project = project.with_variable("BULKHEAD_PROXY_SECRET", SECRET);
    let run = project.order(&json!([send("hi")])).stops("blocked").text("runId");
    let ui = Served::start(&project, ":", &flags);
    let approval = |headers: &[(&str, &str)]| {
        let request = form(
            &ui,
            &format!("runs/{run}"),
            &format!("call=call_1&action=approve&stay=yes&text={SECRET}"),
        );
        headers.iter().fold(request, |it, (name, value)| it.header(*name, *value))
    };
    let (secret, name, from) =
        (("bulkhead-proxy-secret", SECRET), ("x-email", "kim@example.com"), ("origin", PUBLIC));
    for refused in [
        &[name, from][..],
        &[(secret.0, "secret-of-a-mere-guesser"), name, from],
        &[secret, from],
        &[secret, (name.0, " "), from],
        &[secret, (name.0, "lee@example.com"), name, from],
        &[secret, name],
        &[secret, name, ("origin", "https://shop.example.com")],
    ] {
        assert_eq!(status(approval(refused)).await, 403, "{refused:?}");
    }
    assert_eq!(project.sent().len(), 0);
    let page = |path| ui.bare(Method::GET, path).header(secret.0, secret.1).header(name.0, name.1);
    assert_eq!((status(page("approvals")).await, status(page("playground")).await), (200, 404));

    let reply = approval(&[secret, name, from]).send().await.unwrap().text().await.unwrap();
    assert_contains(&reply, "Approved by kim@example.com");
    wait_until(|| project.runs()[0]["stopReason"] == "success");
    assert!(!project.stored_bytes().contains(SECRET));
    assert_eq!(
        project.json(&["trace", &run, "--unmask"]).data("approval_decided")[0]["by"],
        name.1
    );
}

#[tokio::test]
async fn the_playground_speaks_in_no_thread_of_a_users_own() {
    let project = Project::puppet("");
    let run =
        project.order_as(&["--user", "ana", "--thread", "playground-1"], &json!([])).text("runId");
    let ui = Served::dashboard(&project);
    let message = form(&ui, "playground", &format!("run={run}&text=[]"));
    assert_eq!(status(message.header("origin", origin(&ui))).await, 400);
    assert_eq!(project.runs().len(), 1);
}

#[tokio::test]
async fn each_list_finds_its_runs_and_a_review_names_its_person() {
    let project = Project::puppet(&format!("{SUPPORT}trusted = false\n{OUTBOX}"));
    let orders = json!([["call", "lookup_policy", { "topic": "a" }], ["write", "semantic", "project", "x"], send("hi")]);
    let run = project
        .order_as(&["--user", "ana", "--thread", "t"], &orders)
        .stops("blocked")
        .text("runId");
    project.order_as(&["--thread", "t"], &json!([])).stops("success");
    let ui = Served::start(&project, ":", &["ui", "--by", "kim"]);
    for (query, count) in [
        (format!("threadOf={run}"), 1),
        (format!("userOf={run}"), 1),
        (format!("threadOf={}", project.runs()[0]["runId"].as_str().unwrap()), 1),
        ("stopReason=running".to_owned(), 0),
        ("stopReason=failed".to_owned(), 0),
        ("tenant=default&since=yesterday".to_owned(), 2),
    ] {
        let page = ui.bare(Method::GET, &format!("runs?{query}")).send().await.unwrap();
        let html = page.error_for_status().unwrap().text().await.unwrap();
        assert_eq!(html.matches(r#"<a href="runs/"#).count(), count, "{query}");
    }
    let id = project.json(&["memory", "review"]).value()[0]["id"].as_str().unwrap().to_owned();
    let review = form(&ui, "memory/review", &format!("tenant=default&accept={id}"));
    assert_eq!(status(review.header("origin", origin(&ui))).await, 200);
    assert_eq!(project.entries()[0]["reviewedBy"], "kim");
}
