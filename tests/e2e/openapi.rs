//! Tools from an `OpenAPI` file. `tests/real/test_openapi_files.py` has public ones.

use wiremock::{MockServer, ResponseTemplate};

use crate::support::api::ask;
use crate::support::server::{requests, responding};
use crate::support::*;

const FILE: &str = include_str!("openapi.yaml");
const ANA: &[&str] = &["--user", "ana"];

async fn shop(table: &str) -> (Project, MockServer) {
    let api =
        responding(ResponseTemplate::new(200).set_body_json(json!({ "id": 7, "more": 1 }))).await;
    let table = table.replace("API", &api.uri());
    let project = Project::puppet(&format!(
        "[[tools]]\nopenapi = 'shop.yaml'\nbind.customer = 'run.user'\nrequest.headers.api-version = '2'\n{table}"
    ));
    project.write("shop.yaml", FILE.replace("PORT", &api.address().port().to_string()));
    (project, api)
}

#[tokio::test]
async fn each_argument_goes_where_the_file_says() {
    let (project, api) =
        shop(&format!("prefix = 's_'\npick.s_orders_get = ['id']\n{ALLOW_WRITES}")).await;
    let deep = json!([{ "parts": [{ "parts": [{ "note": null }] }] }]);
    let orders = json!([
        ["call", "s_orders_get", { "id": 7, "tags": ["a,b", "c"], "country": "NO", "filter": { "size": 2 }, "X-Trace": 5 }],
        ["call", "s_update", { "id": 7, "body_id": "new", "Customer": "bob", "amount": 1, "parts": deep }],
        ["call", "s_refund", { "id": 7, "metadata": { "a": "b" }, "to": ["x", "y"] }],
        ["call", "s_either", { "id": 7, "body": [1] }],
    ]);
    let seen = project.order_as(ANA, &orders).seen();
    assert_eq!(
        (&seen[0]["ok"], &seen[1]["ok"]),
        (&json!(r#"{"id":7}"#), &json!(r#"{"id":7,"more":1}"#))
    );
    let [get, update, refund, either] = &requests(&api).await[..] else { panic!("{seen}") };
    assert_eq!(
        (get.url.path(), get.url.query()),
        ("/v9/customers/ana/orders/7", Some("tags=a%2Cb,c&country=NO&size=2"))
    );
    assert_eq!([&get.headers["x-trace"], &get.headers["api-version"]], ["5", "2"]);
    assert_eq!(
        update.body_json::<Value>().unwrap(),
        json!({ "id": "new", "Customer": "ana", "amount": 1, "parts": deep })
    );
    assert_eq!((&*refund.body, &*either.body), (&b"metadata%5Ba%5D=b&to=x&to=y"[..], &b"[1]"[..]));
    assert!(
        !get.headers.contains_key("idempotency-key")
            && refund.headers.contains_key("idempotency-key")
    );
    project.cli(&["replay", "last"]).exits(0);
}

#[tokio::test]
async fn the_schema_and_the_binding_hold_at_every_depth() {
    let (project, api) = shop(ALLOW_WRITES).await;
    for (tool, arguments) in [
        ("update", json!({ "id": 7, "amount": 0 })),
        ("update", json!({ "id": 7, "amount": 1, "created": "now" })),
        (
            "update",
            json!({ "id": 7, "amount": 1, "parts": [{ "parts": [{ "parts": [{ "note": 1 }] }] }] }),
        ),
        ("orders_get", json!({ "id": 7, "filter": { "customer": "bob" } })),
        ("orders_get", json!({ "id": 7, "filter": { "Country[]": "US" } })),
        ("orders_get", json!({ "id": 7, "filter": { "[tags]": "x" } })),
        ("orders_get", json!({ "id": 7, "filter": { "k".repeat(10_000): vec![1; 1000] } })),
        ("either", json!({ "id": 7, "body": { "customer": "bob" } })),
        ("refund", json!({ "id": 7, "metadata": { "order": [{ "customer": "bob" }] } })),
    ] {
        let run = project.order_as(ANA, &json!([["call", tool, arguments]]));
        assert_eq!(statuses(&run.data("tool_result")), ["error"], "{arguments}");
    }
    assert_eq!(requests(&api).await.len(), 0);
}

#[tokio::test]
async fn a_write_is_held_and_its_approval_is_for_the_file_as_it_was() {
    let (project, api) = shop("request.url = 'API/other/'\nonly = ['update']").await;
    project.order_as(ANA, &json!([["call", "update", { "id": 7, "amount": 1 }]])).stops("blocked");
    let file = project.read("shop.yaml");
    project.write("shop.yaml", file.replace("/orders/", "/accounts/"));
    assert_contains(&project.cli(&["approve", "last"]).error(2), "has changed");
    project.write(
        "shop.yaml",
        format!("\u{feff}{}", file.replace("One order.", "Another.").replace('\n', "\r\n")),
    );
    project.json(&["approve", "last"]).stops("success");
    assert_eq!(requests(&api).await[0].url.path(), "/other/customers/ana/orders/7");
}

#[tokio::test]
async fn an_operation_that_can_not_be_offered_stops_nothing_unless_it_is_asked_for() {
    let (project, _api) = shop("").await;
    let warned = project.order(&json!([])).stops("success").stderr;
    assert_contains(&warned, "GET /loose of shop.yaml is left out: it has no `operationId`");
    let served = Served::api(&project, &[]);
    let tools = ask(served.get("/v1/tools"), 200).await["tools"].to_string();
    assert!(
        tools.contains("One order.")
            && !["upload", "unwanted", "ustomer"].iter().any(|it| tools.contains(it)),
        "{tools}"
    );
    for (id, why) in [
        ("upload", "multipart/form-data"),
        ("hidden", "`customer` is bound"),
        ("elsewhere", "another file"),
        ("refnud", "`refund`?"),
    ] {
        let (project, _api) = shop(&format!("only = ['update', '{id}']")).await;
        assert_contains(&project.order(&json!([])).error(2), why);
        assert!(id == "refnud" || warned.contains(why), "{warned}");
    }
}

#[tokio::test]
async fn a_file_that_can_not_be_read_is_named_with_the_cause() {
    let (project, _api) = shop("").await;
    let laughs = (1..30)
        .map(|it| format!("a{it}: &a{it} [*a{0}, *a{0}, *a{0}]", it - 1))
        .collect::<Vec<_>>()
        .join("\n");
    for (text, why) in [
        ("swagger: '2.0'", "is Swagger 2"),
        ("", "is not OpenAPI 3.0 or 3.1"),
        ("openapi: 3.1\npaths: [\n", "line 2"),
        ("openapi: 3.1\nservers: [{ url: /v1 }]", "needs `request = { url"),
        (&format!("a0: &a0 x\n{laughs}"), "is not YAML"),
    ] {
        project.write("shop.yaml", text);
        let error = project.order(&json!([])).error(2);
        assert!(error.contains("shop.yaml") && error.contains(why), "{error}");
    }
}

#[tokio::test]
async fn no_tool_may_write_to_the_file_and_inspect_shows_its_origin() {
    let (project, api) = shop("request.bearer_run = 'calendar'").await;
    assert_eq!(
        project.json(&["inspect"]).exits(0).value()["parties"][1]["credentials"],
        json!({ "calendar": [api.uri()] })
    );
    project.write("outbox/shop.yaml", project.read("shop.yaml"));
    project.edit_manifest(|it| it.replace("shop.yaml", "outbox/shop.yaml") + "\n" + OUTBOX);
    assert_contains(&project.order(&json!([])).error(2), "shop.yaml");
}

#[tokio::test]
async fn a_rule_on_a_name_that_an_operation_has_twice_must_cover_both() {
    let (project, _api) = shop("only = ['update']\n[policy.tools.update]\nsame = ['id']").await;
    assert_contains(&project.order(&json!([])).error(2), "don't cover the second, `body_id`");
    project.edit_manifest(|it| it.replace("['id']", "['id', 'body_id']"));
    project.order(&json!([])).stops("success");
}
