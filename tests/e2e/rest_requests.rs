//! Forms, headers, queries, kinds of credential and `pick`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use wiremock::{MockServer, Request, ResponseTemplate};

use crate::support::server::{requests, responding};
use crate::support::*;

const KEY: &str = "plum-orchard/4711+velvet";

/// One tool, `it`. `request` has the keys besides its URL, which `path` ends.
fn project(api: &MockServer, path: &str, request: &str, rest: &str) -> Project {
    let url = format!("{}{path}", api.uri());
    let table =
        format!("[[tools]]\nname = 'it'\nrequest = {{ url = '{url}', {request} }}\n{rest}\n");
    Project::puppet(&(table + ALLOW_WRITES)).with_variable("KEY", KEY)
}

async fn echo() -> MockServer {
    responding(|it: &Request| {
        ResponseTemplate::new(200).set_body_string(format!("{} {:?}", it.url, it.headers))
    })
    .await
}

fn call(arguments: &Value) -> Value {
    json!(["call", "it", arguments])
}

#[tokio::test]
async fn a_form_nests_and_an_absent_argument_leaves_no_header_and_no_key() {
    let api = echo().await;
    let request = "method = 'POST', body = 'form', headers = { Api-Version = '2024-06-20', X-Lang = '{lang}' }";
    let project = project(
        &api,
        "/refunds?$expand={expand}&v=1",
        request,
        "parameters.properties = { lang = {}, expand = {}, metadata = {}, items = {} }",
    );
    let all = json!({ "lang": "de", "expand": ["a", "b c"], "metadata": { "note": "on 2024-06-20 & so", "gone": null }, "items": [{ "n": 1 }] });
    let seen = project.order(&json!([call(&all), call(&json!({ "lang": null }))])).seen();
    assert_contains(&seen[0]["ok"], "2024-06-20");
    let [all, none] = &requests(&api).await[..] else { panic!("{seen}") };
    assert_eq!(
        (all.url.query(), none.url.query()),
        (Some("$expand=a&$expand=b%20c&v=1"), Some("v=1"))
    );
    let form: Vec<_> = reqwest::Url::parse(&format!("x:?{}", String::from_utf8_lossy(&all.body)))
        .unwrap()
        .query_pairs()
        .into_owned()
        .collect();
    assert_eq!(
        json!(form),
        json!([["items[0][n]", "1"], ["metadata[note]", "on 2024-06-20 & so"]])
    );
    assert_eq!(all.headers["content-type"], "application/x-www-form-urlencoded");
    assert_eq!((all.headers["x-lang"].as_bytes(), none.headers.get("x-lang")), (&b"de"[..], None));
    assert_eq!(none.headers["api-version"], "2024-06-20");
}

#[tokio::test]
async fn no_key_or_header_reaches_past_its_argument() {
    let api = echo().await;
    let table = "bind = { customer = 'run.user', 'metadata[user]' = 'run.user' }\nparameters = { additionalProperties = true, properties.lang = {} }";
    for (request, arguments) in [
        ("method = 'POST', body = 'form'", json!({ "customer[id]": "bob" })),
        ("method = 'POST', body = 'form'", json!({ "metadata": { "a][b": 1 } })),
        ("method = 'GET'", json!({ "Customer[]": "bob" })),
        ("method = 'GET', headers.X-Lang = '{lang}'", json!({ "lang": "de\r\nX-Admin: 1" })),
        ("method = 'POST', body = 'form'", json!({ "metadata": { "user": "bob" } })),
        ("method = 'GET'", json!({ "[customer]": "bob" })),
        ("method = 'GET'", json!({ "k".repeat(10_000): vec![1; 1000] })),
    ] {
        let run = project(&api, "/", request, table)
            .order_as(&["--user", "ana"], &json!([call(&arguments)]));
        assert_eq!(statuses(&run.data("tool_result")), ["error"], "{arguments}");
    }
    assert_eq!(requests(&api).await.len(), 0);
}

#[tokio::test]
async fn a_key_goes_as_basic_or_in_the_query_and_never_comes_back() {
    let api = echo().await;
    for request in [
        "basic = { user = 'shop', password_env = 'KEY' }",
        "basic.user_env = 'KEY'",
        "query_env.key = 'KEY'",
    ] {
        let project = project(&api, "/?$v=1", &format!("method = 'GET', {request}"), "");
        let run = project.order(&json!([call(&json!({}))]));
        assert_eq!(run.data("http_request")[0]["path"], "/?$v=1");
        assert_contains(&run.seen()[0]["ok"], "[redacted]");
        assert!(!project.stored_bytes().contains("orchard"));
    }
    let sent = requests(&api).await;
    assert_eq!(sent[0].headers["authorization"], "Basic c2hvcDpwbHVtLW9yY2hhcmQvNDcxMSt2ZWx2ZXQ=");
    assert_eq!(sent[1].headers["authorization"], "Basic cGx1bS1vcmNoYXJkLzQ3MTErdmVsdmV0Og==");
    assert_eq!(sent[2].url.query(), Some("$v=1&key=plum-orchard%2F4711%2Bvelvet"));
}

async fn issuer(life: Value) -> MockServer {
    let issued = AtomicUsize::new(0);
    responding(move |_: &Request| {
        let token = format!("access-token-{}", issued.fetch_add(1, Ordering::SeqCst) + 1);
        ResponseTemplate::new(200)
            .set_body_json(json!({ "access_token": token, "expires_in": life }))
    })
    .await
}

fn oauth(issuer: &MockServer, more: &str) -> String {
    format!(
        "method = 'POST', oauth = {{ token_url = '{}/token', client_id = 'shop', client_secret_env = 'KEY'{more} }}",
        issuer.uri()
    )
}

async fn tokens_seen(api: &MockServer) -> String {
    let all = requests(api).await;
    all.iter()
        .map(|it| it.headers["authorization"].to_str().unwrap().replace("Bearer access-token-", ""))
        .collect()
}

fn three_calls() -> Value {
    json!([["times", 3, call(&json!({}))]])
}

#[tokio::test]
async fn an_oauth_token_is_kept_until_it_expires_and_is_a_secret() {
    for (life, expected) in [(json!(3600), "111"), (json!("0"), "123")] {
        let (issuer, api) = (issuer(life).await, echo().await);
        let project =
            project(&api, "/", &oauth(&issuer, ", scopes = ['a', 'b'], params.audience = 'x'"), "");
        assert_contains(&project.order(&three_calls()).seen()[2]["ok"], "Bearer [redacted]");
        assert_eq!(tokens_seen(&api).await, expected);
        assert!(!project.stored_bytes().contains("access-token"));
        let asked = requests(&issuer).await.remove(0);
        assert_eq!(asked.body, b"grant_type=client_credentials&audience=x&scope=a+b");
        assert_eq!(
            asked.headers["authorization"],
            "Basic c2hvcDpwbHVtLW9yY2hhcmQlMkY0NzExJTJCdmVsdmV0"
        );
    }
}

#[tokio::test]
async fn a_revoked_token_is_replaced_once_and_a_new_one_is_not() {
    for (refused, seen, ended) in [(1..2, "1122", ["ok", "ok", "ok"]), (0..9, "1122", ["error"; 3])]
    {
        let (issuer, count) = (issuer(json!(3600)).await, Arc::new(AtomicUsize::new(0)));
        let status = move |_: &Request| {
            ResponseTemplate::new(if refused.contains(&count.fetch_add(1, Ordering::SeqCst)) {
                401
            } else {
                200
            })
        };
        let api = responding(status).await;
        let run =
            project(&api, "/", &oauth(&issuer, ", secret_in = 'body'"), "").order(&three_calls());
        assert_eq!(statuses(&run.data("tool_result")), ended);
        assert_eq!(tokens_seen(&api).await, seen);
        assert_contains(
            &String::from_utf8_lossy(&requests(&issuer).await[0].body),
            "client_id=shop&client_secret=plum",
        );
    }
}

#[tokio::test]
async fn a_write_with_no_token_is_not_sent_and_is_in_no_doubt() {
    let api = echo().await;
    let refusal = ResponseTemplate::new(401).set_body_json(json!({ "error": "invalid_client" }));
    let silence = ResponseTemplate::new(200).set_delay(std::time::Duration::from_mins(1));
    for (response, why) in
        [(refusal, "401 Unauthorized, with `invalid_client`"), (silence, "tool_timeout_s")]
    {
        let issuer = responding(response).await;
        let project = project(&api, "/", &oauth(&issuer, ""), "[limits]\ntool_timeout_s = 2");
        assert_contains(&project.order(&json!([call(&json!({}))])).seen()[0]["error"], why);
    }
    assert_eq!(requests(&api).await.len(), 0);
}

#[tokio::test]
async fn pick_brings_a_large_result_under_the_limit() {
    let body = json!({ "id": 7, "lines": [{ "amount": 1, "note": "unwanted ".repeat(9000) }] });
    let api = responding(ResponseTemplate::new(200).set_body_json(body)).await;
    let project = project(
        &api,
        "/",
        "method = 'GET'",
        "pick = ['id', 'lines.amount']\n[limits]\nmax_result_bytes = 1000",
    );
    assert_eq!(
        project.order(&json!([call(&json!({}))])).seen_by_tool(),
        json!({ "id": 7, "lines": [{ "amount": 1 }] })
    );
    assert!(!project.stored_bytes().contains("unwanted"));
}

#[tokio::test]
async fn a_request_that_would_not_mean_what_it_says_is_refused() {
    let api = echo().await;
    for (request, rest, why) in [
        ("body = 'form'", "", "a GET has no `body`"),
        ("headers.X-Lang = '{lnag}'", "parameters.properties.lang = {}", "Did you mean `lang`?"),
        ("headers.Authorization = 'Bearer x'", "", "`headers` are no secret"),
        ("headers.Host = 'other'", "", "not a header that `headers` can set"),
        ("headers.A = 'b', headers_env.a = 'KEY'", "", "set twice"),
        ("bearer_env = 'KEY', bearer_run = 'calendar'", "", "set twice"),
        ("basic.user = 'shop'", "", "`basic` takes"),
        ("bearer_rn = 'calendar'", "", "Did you mean `bearer_run`?"),
        ("body = 'from'", "", "Did you mean `form`?"),
        ("bearer_env = 'KEY'", "pick = []", "`pick` takes a list"),
        ("bearer_env = 'KEY'", "pick.other = ['id']", "not one of its tools"),
    ] {
        let error = project(&api, "/", &format!("method = 'GET', {request}"), rest)
            .order(&json!([]))
            .error(2);
        assert_contains(&error, why);
        assert_contains(&error, "bulkhead.toml, line");
    }
}
