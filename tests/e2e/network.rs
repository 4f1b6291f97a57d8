//! Where a tool's requests can go. Every address here is a server that the test has started.

use wiremock::{MockServer, Request, ResponseTemplate};

use crate::support::server::{self, Mute, requests};
use crate::support::*;

async fn hello() -> MockServer {
    server::responding(ResponseTemplate::new(200).set_body_string("hello")).await
}

fn fetch_table(origins: &[&MockServer]) -> String {
    let routes: Vec<String> =
        origins.iter().map(|server| format!("{{ origin = '{}' }}", server.uri())).collect();
    format!("[[tools]]\ncomponent = 'guests/fetch.wasm'\nhttp = [{}]\n", routes.join(", "))
}

fn get(url: &str) -> Value {
    json!(["call", "http_get", { "url": url }])
}

#[tokio::test]
async fn fetch_reaches_its_origin_alone_and_each_request_is_an_event() {
    let (granted, other) = (hello().await, hello().await);
    let run = Project::puppet(&fetch_table(&[&granted]))
        .order(&json!([get(&format!("{}/a?b=c", granted.uri())), get(&other.uri())]));
    let events = run.data("http_request");
    let sent = json!({ "method": "GET", "origin": granted.uri(), "path": "/a?b=c", "status": 200, "requestBytes": 0, "responseBytes": 5 });
    assert_eq!(events[0], sent);
    assert_eq!(
        (&events[1]["origin"], &events[1]["denied"]),
        (&json!(other.uri()), &json!("this origin is not granted"))
    );
    let seen = run.seen();
    assert_eq!(seen[0]["ok"], "hello");
    assert_contains(&seen[1]["error"], "does not allow");
    assert_eq!(requests(&other).await.len(), 0);
}

#[test]
fn with_no_origin_there_is_no_import() {
    let message =
        Project::puppet("[[tools]]\ncomponent = 'guests/fetch.wasm'").order(&json!([])).error(3);
    assert_contains(&message, "fetch.wasm has no wasi:http interface");
    assert_contains(&message, "add http = [");
}

#[tokio::test]
async fn the_parsed_url_decides_and_nothing_else_of_it_is_sent() {
    let (granted, other) = (hello().await, hello().await);
    let (port, other_address) = (granted.address().port(), other.address().to_string());
    let project =
        Project::puppet(&courier_table(&format!("{{ origin = 'HTTP://LocalHost:{port}/' }}")));
    let home = format!("localhost:{port}");
    let seen = project
        .order(&json!([courier(&json!([
            { "authority": format!("LOCALHOST.:{port}") },
            { "authority": format!("someone:password@{home}") },
            { "authority": home, "headers": { "Host": other_address } },
            { "authority": home, "path": format!("//{other_address}/") },
            { "authority": format!("{home}@{other_address}") },
            { "authority": other_address, "headers": { "Host": home } },
            { "authority": granted.address().to_string() },
            { "authority": home, "method": "POST" },
        ]))]))
        .seen_by_tool();

    let seen = seen.as_array().unwrap();
    assert!(seen[..4].iter().all(|it| it["status"] == 200), "{seen:?}");
    assert!(
        seen[4..].iter().all(|it| it["error"].to_string().contains("HttpRequestDenied")),
        "{seen:?}"
    );
    let arrived = requests(&granted).await;
    assert_eq!((arrived.len(), requests(&other).await.len()), (4, 0));
    assert!(
        arrived.iter().all(|request| request.headers["host"] == home
            && !request.headers.contains_key("authorization"))
    );
}

#[tokio::test]
async fn a_redirect_is_never_followed_to_another_origin_even_a_granted_one() {
    let other = hello().await;
    let away = other.uri();
    let first = server::responding(move |request: &Request| match request.url.path() {
        "/away" => ResponseTemplate::new(302).insert_header("location", away.as_str()),
        "/docs/old" => ResponseTemplate::new(301).insert_header("location", "new"),
        "/loop" => ResponseTemplate::new(302).insert_header("location", "/loop"),
        path => ResponseTemplate::new(200).set_body_string(path),
    })
    .await;
    let orders = ["/away", "/docs/old", "/loop"].map(|path| get(&format!("{}{path}", first.uri())));
    let seen = Project::puppet(&fetch_table(&[&first, &other])).order(&json!(orders)).seen();
    assert_contains(&seen[0]["error"], "was not followed");
    assert_eq!(seen[1]["ok"], "/docs/new");
    assert_contains(&seen[2]["error"], "redirects more than");
    assert_eq!(requests(&other).await.len(), 0);
}

#[tokio::test]
async fn a_method_that_can_write_makes_the_tool_a_write() {
    let server = hello().await;
    let table =
        courier_table(&format!("{{ origin = '{}', methods = ['get', 'POST'] }}", server.uri()));
    let post = json!([courier(
        &json!([{ "authority": server.address().to_string(), "method": "POST", "body": repeated("x", 200_000) }])
    )]);
    Project::puppet(&table).order(&post).stops("blocked");
    assert_eq!(requests(&server).await.len(), 0);

    let run = Project::puppet(&format!("{table}{ALLOW_WRITES}")).order(&post).stops("success");
    assert_eq!(run.data("http_request")[0]["requestBytes"], 200_000);
    assert_eq!(requests(&server).await[0].body.len(), 200_000);
}

#[test]
fn raw_sockets_never_open() {
    let listening = Mute::hanging_up();
    let by_name = listening.authority.replace("127.0.0.1", "localhost");
    let orders = json!([
        ["tcp", listening.authority],
        ["resolve", by_name],
        ["listen", "127.0.0.1:0"],
        ["udp", "127.0.0.1:0"]
    ]);
    let project = Project::puppet(&format!("{ROGUE}http = [{{ origin = '{}' }}]", listening.url()));
    for seen in
        [project.order(&orders).seen(), project.order(&json!([rogue(&orders)])).seen_by_tool()]
    {
        assert!(seen.as_array().unwrap().iter().all(|it| it["error"].is_string()), "{seen}");
    }
    assert_eq!(listening.requests(), 0);
}

#[tokio::test]
async fn requests_and_their_bytes_are_limited() {
    let server =
        server::responding(ResponseTemplate::new(200).set_body_string("x".repeat(600))).await;
    let request = json!({ "authority": server.address().to_string() });
    let large = json!({ "authority": server.address().to_string(), "body": repeated("x", 2000) });
    for (limits, requests, limit) in [
        ("max_http_requests = 2", json!([request, request, request]), "max_http_requests"),
        ("max_http_bytes = 1000", json!([request, request]), "max_http_bytes"),
        ("max_http_bytes = 1000", json!([large]), "max_http_bytes"),
    ] {
        let project = Project::puppet(&format!(
            "{}[limits]\n{limits}",
            courier_table(&format!("{{ origin = '{}' }}", server.uri()))
        ));
        assert_eq!(
            project.order(&json!([courier(&requests)])).stops("success").data("tool_result")[0]["limit"],
            limit
        );
    }
    assert_eq!(requests(&server).await.len(), 4);
}

#[test]
fn a_request_that_is_never_answered_is_an_event_too() {
    let silent = Mute::holding_on();
    let project = Project::puppet(&format!(
        "{}[limits]\ntool_timeout_s = 1",
        courier_table(&format!("{{ origin = '{}' }}", silent.url()))
    ));
    let run = project
        .order(&json!([courier(&json!([{ "authority": silent.authority }]))]))
        .stops("success");
    assert_eq!(run.data("tool_result")[0]["limit"], "tool_timeout_s");
    assert_eq!(run.data("http_request")[0]["error"], "the call ended before the response came");
}

#[test]
fn a_grant_that_would_not_mean_what_it_says_is_refused() {
    let messages = [
        "origin = 'api.example'",
        "origin = 'https://*.example'",
        "origin = 'https://api.example/v1'",
        "origin = 'https://me:pw@api.example'",
        "origin = 'https://api.example', methods = ['TRACE']",
        "origin = 'https://api.example', methods = []",
        "origin = 'https://api.example', bearer_env = 'UNSET_TOKEN'",
        "origin = 'https://api.example', headers_env = { Host = 'SET' }",
        "origin = 'https://api.example', bearer_env = 'SET', headers_env = { Authorization = 'SET' }",
    ].map(|route| {
        let project = Project::puppet(&courier_table(&format!("{{ {route} }}"))).with_variable("SET", "some-value");
        let message = project.order(&json!([])).error(2);
        assert_eq!(project.runs().len(), 0);
        format!("{route}\n=> {message}\n")
    });
    insta::assert_snapshot!(messages.join("\n"));
}

#[test]
fn a_request_can_not_be_used_to_keep_large_texts_in_the_host() {
    let listening = Mute::hanging_up();
    let (long, home) = ("x".repeat(40_000), &listening.authority);
    let requests = json!([{ "authority": home, "method": long }, { "authority": format!("{long}@{home}") }, { "authority": home, "path": format!("/{long}") }]);
    let project = Project::puppet(&courier_table(&format!("{{ origin = '{}' }}", listening.url())));
    assert_eq!(
        project.order(&json!([courier(&requests)])).seen_by_tool(),
        json!(vec![json!({ "error": "the request is not valid" }); 3])
    );
}
