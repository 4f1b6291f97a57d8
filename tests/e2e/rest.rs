//! Tools over a REST API, bound arguments, and policy on arguments.

use wiremock::{MockServer, ResponseTemplate};

use crate::support::server::{completion, model_table};
use crate::support::*;

const KEY: &str = "plum-orchard-4711-velvet";
const ANA: &[&str] = &["--user", "ana"];
const SMALL_REFUNDS: &str = "[policy.tools.refund]\nif = { properties = { amount = { maximum = 50 } } }\nthen = 'allow'\nelse = 'approval_required'\n";

fn tools(api: &str) -> String {
    let tool = |name, method, path| {
        format!(
            "[[tools]]\nname = '{name}'\ndescription = 'Of an order.'\nbind = {{ customer = 'run.user' }}
            request = {{ method = '{method}', url = '{api}/customers/{{customer}}/orders/{{id}}{path}', bearer_env = 'KEY' }}
            parameters = {{ type = 'object', properties = {{ id = {{ type = 'string' }}, amount = {{}} }}, required = ['id'] }}\n"
        )
    };
    tool("get_order", "GET", "") + &tool("refund", "POST", "/refund")
}

async fn shop(response: ResponseTemplate, rest: &str) -> (Project, MockServer) {
    let api = server::responding(response).await;
    (Project::puppet(&(tools(&api.uri()) + rest)).with_variable("KEY", KEY), api)
}

fn fine() -> ResponseTemplate {
    ResponseTemplate::new(200).set_body_string(format!("shipped, says {KEY}"))
}

async fn paths(api: &MockServer) -> Vec<String> {
    server::requests(api)
        .await
        .iter()
        .map(|it| it.url.as_str().replacen(&it.url.origin().ascii_serialization(), "", 1))
        .collect()
}

#[tokio::test]
async fn arguments_are_data_and_the_key_stays_with_the_host() {
    let (project, api) = shop(fine(), ALLOW_WRITES).await;
    let get = |arguments: Value| json!(["call", "get_order", arguments]);
    let orders = json!([
        get(json!({ "id": "a/b?c#d", "amount": "1&x=2" })),
        get(json!({ "id": "../../bob/orders/9" })),
        get(json!({ "id": ".." })),
        ["call", "refund", { "id": "7", "amount": 20 }],
    ]);
    let run = project.order_as(ANA, &orders).stops("success");
    assert_eq!(statuses(&run.data("tool_result")), ["ok", "error", "error", "ok"]);
    assert_eq!(
        paths(&api).await,
        ["/customers/ana/orders/a%2Fb%3Fc%23d?amount=1%26x%3D2", "/customers/ana/orders/7/refund"]
    );

    let refund = server::requests(&api).await.remove(1);
    assert_eq!(refund.body_json::<Value>().unwrap(), json!({ "amount": 20 }));
    assert_eq!(refund.headers["authorization"], format!("Bearer {KEY}"));
    assert!(refund.headers.contains_key("idempotency-key"));
    assert!(!run.stdout.contains(KEY) && !project.stored_bytes().contains(KEY));
    project.cli(&["replay", "last"]).exits(0);
    assert_eq!(paths(&api).await.len(), 2);
}

#[tokio::test]
async fn the_model_neither_sees_nor_sets_a_bound_argument() {
    let api = server::responding(fine()).await;
    let another =
        calling(&[("get_order", json!({ "id": "9", "customer": "bob", "Customer": "bob" }))]);
    let model = server::in_turn(vec![
        completion(&another, "tool_calls"),
        completion(&saying("Done."), "stop"),
        completion(&another, "tool_calls"),
    ])
    .await;
    let project =
        Project::new(&format!("goal = 'x'\n{}{}", model_table(&model.uri()), tools(&api.uri())))
            .with_variable("KEY", KEY);
    project.json(ANA).stops("success");
    assert_eq!(paths(&api).await, ["/customers/ana/orders/9"]);
    assert!(!server::bodies(&model).await[0]["tools"].to_string().contains("customer"));

    assert_contains(&project.json(&[]).stops("refused").text("why"), "run.user");
    assert_eq!(paths(&api).await.len(), 1);
}

#[test]
fn a_components_argument_is_bound_too_and_an_approval_keeps_its_value() {
    let project = Project::puppet(&format!("{OUTBOX}bind = {{ to = 'run.user' }}"));
    project.order_as(&["--user", "carl"], &json!([send("hi")])).stops("blocked");
    project.json(&["approve", "last"]).stops("success");
    assert_eq!(project.sent()[0]["to"], "carl");
}

#[tokio::test]
async fn a_small_refund_goes_out_and_any_other_is_held() {
    let (project, api) = shop(fine(), SMALL_REFUNDS).await;
    let refund = |arguments| project.order_as(ANA, &json!([["call", "refund", arguments]]));
    for amount in [json!(50.01), json!("5"), json!(null), json!([5])] {
        refund(json!({ "id": "7", "amount": amount })).stops("blocked");
    }
    refund(json!({ "id": "7" })).stops("blocked");
    assert_eq!(paths(&api).await.len(), 0);
    refund(json!({ "id": "7", "amount": 50 })).stops("success");
    assert_eq!(paths(&api).await.len(), 1);

    project.edit_manifest(|text| text.replace("maximum", "maximun"));
    assert_contains(&refund(json!({ "id": "7", "amount": 500 })).error(2), "`maximum`");
}

#[tokio::test]
async fn a_write_that_a_gateway_gave_up_on_is_in_doubt_and_is_not_sent_again() {
    let (project, api) = shop(ResponseTemplate::new(504), ALLOW_WRITES).await;
    let orders = json!([["call", "get_order", { "id": "7" }], ["call", "refund", { "id": "7" }]]);
    let run = project.order_as(ANA, &orders).stops("blocked");
    assert_eq!(run.value()["waiting"][0]["kind"], "in_doubt");
    project.json(&["resolve", "last", "--happened"]).stops("success");
    assert_eq!(paths(&api).await.iter().filter(|path| path.ends_with("refund")).count(), 1);
}

#[tokio::test]
async fn a_redirect_to_another_origin_is_not_followed() {
    let elsewhere = server::responding(fine()).await;
    let (project, _api) =
        shop(ResponseTemplate::new(307).insert_header("location", elsewhere.uri()), "").await;
    let run = project.order_as(ANA, &json!([["call", "get_order", { "id": "7" }]]));
    assert_ne!(statuses(&run.data("tool_result")), ["ok"]);
    assert_eq!(paths(&elsewhere).await.len(), 0);
}

#[test]
fn the_audit_says_who_can_reach_what_and_needs_no_key() {
    let mcp = "[[tools]]\nmcp = ['no-such-server']\nenv = ['THEIRS']\n";
    let project = Project::puppet(&format!("{}{SUPPORT}{mcp}", tools("https://shop.example")));
    let audit = project.json(&["inspect"]).exits(0).value();
    assert_eq!(audit["memoryWriters"]["semantic"], json!(["puppet.wasm"]));
    assert_eq!(audit["origins"], json!({ "https://shop.example": ["get_order", "refund"] }));
    assert_eq!(
        audit["keys"],
        json!({ "KEY": ["get_order", "refund"], "THEIRS": ["no-such-server"] })
    );
    assert_eq!(audit["unsandboxed"], json!(["no-such-server"]));
    assert_contains(&project.cli(&["inspect"]).stdout.to_lowercase(), "not sandboxed");
}

#[tokio::test]
async fn an_argument_behind_a_reference_is_not_left_unbound() {
    let project = Project::puppet("");
    let schema = json!({ "$ref": "#/$defs/query", "$defs": { "query": { "properties": { "customer": {} } } } });
    let tool = bulkhead::NativeTool::new("orders", "", schema, async |_: Value| Ok(String::new()));
    let host =
        project.builder().tool(tool.bind("customer", bulkhead::Binding::User)).build().unwrap();
    let agent = host.agent(bulkhead::AgentOptions::default()).await.unwrap();
    let refused = host.run(&agent, bulkhead::RunOptions::default().goal("[]")).await;
    assert_contains(&refused.unwrap_err(), "`customer` can't be bound in `orders`");
}

#[test]
fn a_misspelt_binding_does_not_leave_the_argument_to_the_model() {
    let inspect = |name: &str| {
        Project::puppet(&format!(
            "[[tools]]\nname = 'book'\ndescription = 'Books.'\nbind = {{ {name} = 'run.user' }}
             request = {{ method = 'POST', url = 'http://127.0.0.1/bookings' }}
             parameters.properties.employee.type = 'string'"
        ))
        .cli(&["inspect"])
    };
    for name in ["employe", "Employee", "employee_id"] {
        assert_contains(&inspect(name).error(2), "Did you mean `employee`?");
    }
    inspect("booked_by").exits(0);
}
