//! Whose tools change when an MCP server's list does.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bulkhead::{AgentOptions, TokenScope};
use wiremock::{MockServer, Request, ResponseTemplate};

use crate::support::client::Client;
use crate::support::server::responding;
use crate::support::team::puppets;
use crate::support::*;

/// `tools` gives the names that a request may see, or none while the server is down.
async fn server(
    tools: impl Fn(&Request) -> Option<Vec<&'static str>> + Send + Sync + 'static,
) -> MockServer {
    responding(move |request: &Request| {
        let (Some(names), Ok(asked)) = (tools(request), request.body_json::<Value>()) else {
            return ResponseTemplate::new(if request.method == "POST" { 503 } else { 405 });
        };
        let tool = |name| json!({ "name": name, "description": "Looks.", "inputSchema": { "type": "object" } });
        let (key, answer) = match asked["method"].as_str().unwrap() {
            _ if asked["id"].is_null() => return ResponseTemplate::new(202),
            "initialize" => ("result", json!({ "protocolVersion": "2025-06-18", "capabilities": { "tools": {} }, "serverInfo": { "name": "mock", "version": "1" } })),
            "tools/list" => ("result", json!({ "tools": names.into_iter().map(tool).collect::<Value>() })),
            "tools/call" => ("result", json!({ "content": [{ "type": "text", "text": "Seen." }] })),
            _ => ("error", json!({ "code": -32601, "message": "no such method" })),
        };
        ResponseTemplate::new(200).set_body_json(json!({ "jsonrpc": "2.0", "id": asked["id"], key: answer }))
    })
    .await
}

#[tokio::test]
async fn a_user_who_is_shown_fewer_takes_none_from_the_rest() {
    let mcp = server(|request| {
        let is_a_guest = request
            .headers
            .get("authorization")
            .is_some_and(|it| it == "Bearer a-guests-own-token");
        Some(if is_a_guest { vec!["look"] } else { vec!["look", "audit"] })
    })
    .await;
    let table = format!(
        "[[tools]]\nmcp = {{ url = '{}', bearer_run = 'own' }}\nside_effect = 'read'\n",
        mcp.uri()
    );
    let project = Project::new(&table);
    project.cli(&["lock"]).exits(0);
    let api = Served::api(&project, &[]);
    let guest =
        Client::of(&api, json!({ "user": "bob", "credentials": { "own": "a-guests-own-token" } }))
            .await;
    guest.content("look", json!({}), "ok").await;
    assert_contains(&guest.content("audit", json!({}), "error").await, "audit");
    assert!(Client::with(&api, TOKEN).tool_names().await.contains(&json!("audit")));
}

#[tokio::test]
async fn a_parent_learns_of_its_delegates_server_once_that_is_up() {
    let is_up = Arc::new(AtomicBool::new(false));
    let own = is_up.clone();
    let mcp = server(move |_| own.load(Ordering::SeqCst).then(|| vec!["look"])).await;
    let project = puppets("", &format!("[[tools]]\nmcp = {{ url = '{}' }}\n", mcp.uri()));
    let host = project.builder().servers_may_be_down().build().unwrap();
    let token = async |tool: &str| {
        let gateway = host.gateway(&AgentOptions::default()).await?;
        let mut scope = TokenScope::new("default", "ana");
        scope.tools = Some(vec![tool.to_owned()]);
        gateway.make_token(&scope, Duration::from_mins(1)).await
    };
    // While it is down, any name may be one of its tools.
    token("lokk").await.unwrap();
    is_up.store(true, Ordering::SeqCst);
    assert_eq!(host.retry_servers().await, 0);
    token("look").await.unwrap();
    assert!(token("lokk").await.is_err());
}

#[test]
fn inspect_rules_on_a_read_that_has_targets_as_a_run_does() {
    let table = "[[tools]]\nmcp = ['true']\nside_effect = 'read'\nonly = ['get_page']\n[flow.get_page]\ntargets = ['url']\n";
    let audit = Project::new(table).json(&["inspect"]).exits(0).value();
    let rule =
        audit["rules"]["tools"].as_array().unwrap().iter().find(|it| it["name"] == "get_page");
    assert_eq!(rule.unwrap()["verdict"], "approval_required");
}
