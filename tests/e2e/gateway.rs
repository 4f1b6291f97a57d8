//! Tools over HTTP, for an agent that runs elsewhere.

use crate::support::api::{ask, orders, route};
use crate::support::client::{Client, assert_is_a};
use crate::support::server::{HeldModel, Mute, bodies, rest_table};
use crate::support::shop::Shop;
use crate::support::*;

const MCP_SERVER: &str = env!("CARGO_BIN_EXE_small-mcp-server");

fn refund(id: &str) -> Value {
    json!({ "arguments": { "id": id, "amount": 120 }, "user": "ana", "thread": "t" })
}

#[tokio::test]
async fn with_no_model_every_kind_of_tool_is_offered_but_for_what_is_bound_or_denied() {
    let project = Project::new(&format!(
        "{SUPPORT}[[tools]]\nmcp = ['{MCP_SERVER}']\nbind = {{ to = 'run.user' }}\nside_effect = 'read'\n[policy.tools]\ndie = 'deny'"
    ));
    let api = Served::api(&project, &[]);
    let backend = Client::with(&api, TOKEN);
    let listed = ask(backend.get("/v1/tools"), 200).await;
    assert_is_a(&api, "Tools", &listed).await;
    assert_eq!(
        backend.tool_names().await,
        ["draft_message", "echo", "environment", "lookup_policy", "memory_get", "memory_search"]
    );
    assert_eq!(listed["tools"][1]["parameters"]["properties"], json!({}));

    let echoed =
        ask(backend.call("echo", &json!({ "arguments": { "to": "bob" }, "user": "ana" })), 200)
            .await;
    assert_eq!(
        echoed,
        json!({ "runId": echoed["runId"], "status": "ok", "content": r#"{"to":"ana"}"# })
    );
    assert_is_a(&api, "CallOutcome", &echoed).await;
    assert_contains(
        &project.read("meta.json"),
        &format!(r#""bulkhead/idempotencyKey":"{}"#, echoed["runId"].as_str().unwrap()),
    );
    project.cli(&["replay", "last"]).exits(0);
    assert_contains(
        &backend.content("lookup_policy", json!({ "arguments": { "topic": 7 } }), "error").await,
        "schema",
    );
    for tool in ["die", "memory_write", "nothing"] {
        backend.content(tool, json!({ "user": "ana" }), "refused").await;
    }
    ask(backend.call("echo", &json!({ "args": {} })), 400).await;
    assert_contains(&ask(api.post("/v1/runs", &json!({ "goal": "Hi." })), 400).await, "[model]");
    assert!(
        Client::with(&Served::api(&project, &["--grant", "write-memory"]), TOKEN)
            .tool_names()
            .await
            .contains(&json!("memory_write"))
    );
}

#[tokio::test]
async fn a_held_call_is_one_call_however_it_is_repeated_and_its_outcome_outlasts_the_server() {
    let shop = Shop::open("editable = ['amount']").await;
    let api = Served::api(&shop.project, &[]);
    let backend = Client::with(&api, TOKEN);
    let keyed =
        |key: &str, id: &str| backend.call("refund", &refund(id)).header("idempotency-key", key);
    let held = ask(keyed("one", "A"), 202).await;
    assert_eq!(held, json!({ "runId": held["runId"], "callId": "call_1", "status": "pending" }));
    assert_is_a(&api, "PendingCall", &held).await;
    for again in [
        keyed("one", "A"),
        keyed("two", "A"),
        backend.call("refund", &refund("A")),
        backend.outcome(&held),
    ] {
        assert_eq!(ask(again, 202).await, held);
    }
    ask(keyed("one", "B"), 409).await;
    // A later call of its thread has not overtaken it.
    backend
        .content(
            "memory_search",
            json!({ "arguments": { "query": "x" }, "user": "ana", "thread": "t" }),
            "ok",
        )
        .await;

    let waiting = tokio::spawn(ask(backend.outcome(&held).header("prefer", "wait=300"), 200));
    let id = held["runId"].as_str().unwrap();
    tokio::task::yield_now().await;
    shop.project.json(&["approve", id, "--set", "amount=80"]).stops("success");
    let done = waiting.await.unwrap();
    assert_contains(&done["content"], "changed from 120 to 80");
    drop(api);

    let api = Served::api(&shop.project, &[]);
    for key in ["one", "two"] {
        assert_eq!(
            ask(
                Client::with(&api, TOKEN)
                    .call("refund", &refund("A"))
                    .header("idempotency-key", key),
                200
            )
            .await,
            done
        );
    }
    assert_eq!(shop.paid().await, [80]);
    shop.assert_every_run_replays();
}

#[tokio::test]
async fn with_no_thread_a_users_repeat_still_finds_the_call_that_waits() {
    let shop = Shop::open("").await;
    let api = Served::api(&shop.project, &[]);
    let call = |user| {
        ask(
            Client::with(&api, TOKEN)
                .call("refund", &json!({ "arguments": { "id": "A" }, "user": user })),
            202,
        )
    };
    assert_eq!(call("ana").await, call("ana").await);
    assert_ne!(call("ana").await, call("bob").await);
}

#[tokio::test]
async fn a_call_that_never_runs_says_why() {
    let shop = Shop::open("").await;
    let api = Served::api(&shop.project, &[]);
    let backend = Client::with(&api, TOKEN);
    for (action, told) in
        [("deny", "A person denied this call"), ("cancel", "This call was cancelled")]
    {
        let held = ask(backend.call("refund", &refund("A")), 202).await;
        ask(api.post(&route(&held, action), &json!({ "reason": "it was used" })), 200).await;
        let outcome = ask(backend.outcome(&held), 200).await;
        assert_eq!(outcome["status"], "refused");
        assert!(
            [told, "it was used"]
                .iter()
                .all(|part| outcome["content"].as_str().unwrap().contains(part)),
            "{outcome}"
        );
    }
    let shop = Shop::open("expires = '1 second'").await;
    let api = Served::api(&shop.project, &[]);
    let expired = ask(
        Client::with(&api, TOKEN).call("refund", &refund("A")).header("prefer", "wait=300"),
        200,
    )
    .await;
    assert_contains(&expired["content"], "expired");
}

#[tokio::test]
async fn what_a_model_reads_of_a_fault_has_nothing_for_the_operator() {
    let rude = Mute::hanging_up();
    let project = Project::new(&format!(
        "{ROGUE}side_effect = 'read'\n{}[[tools]]\nmcp = ['{MCP_SERVER}']\nside_effect = 'read'\n[limits]\ntool_timeout_s = 2\nmax_tool_errors = 0",
        rest_table("look", "GET", &rude.url())
    ));
    let api = Served::api(&project, &[]);
    let failed = "The tool could not be reached, or failed before it gave a result.";
    for (tool, arguments, told) in [
        ("die", json!({}), failed),
        ("look", json!({}), failed),
        ("rogue", json!({ "orders": [["trap"]] }), failed),
        (
            "rogue",
            json!({ "orders": [["sleep", 3_600_000]] }),
            "The tool took too long, and gave no result.",
        ),
        ("rogue", json!({ "orders": [["fail", "no such order"]] }), "no such order"),
    ] {
        assert_eq!(
            Client::with(&api, TOKEN)
                .content(tool, json!({ "arguments": arguments }), "error")
                .await,
            told
        );
    }
    let first = project.runs().pop().unwrap();
    assert_contains(
        &project.json(&["trace", first["runId"].as_str().unwrap()]).text("why"),
        "small-mcp-server",
    );
}

#[tokio::test]
async fn a_threads_calls_run_at_once_and_go_on_when_their_client_leaves() {
    let slow = HeldModel::start();
    let project =
        Project::puppet(&format!("{}{ALLOW_WRITES}", rest_table("pay", "POST", &slow.url)));
    let api = Served::api(&project, &[]);
    let call = |n: u32| {
        Client::with(&api, TOKEN)
            .call("pay", &json!({ "arguments": { "n": n }, "thread": "t" }))
            .header("idempotency-key", n)
    };
    let calls: Vec<_> = (0..3).map(|n| tokio::spawn(call(n).send())).collect();
    while slow.requests() < 3 {
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    }
    let mut turn = orders(&json!([]));
    turn["thread"] = "t".into();
    ask(api.post("/v1/runs", &turn), 200).await;
    calls.iter().for_each(tokio::task::JoinHandle::abort);
    slow.release();
    for n in 0..3 {
        assert_eq!(ask(call(n), 200).await["status"], "ok");
    }
    assert_eq!(slow.requests(), 3);
}

#[tokio::test]
async fn over_mcp_a_held_call_is_pending_and_only_its_user_gets_its_outcome() {
    let shop = Shop::with_tool("bind = { customer = 'run.user' }", "").await;
    let api = Served::api(&shop.project, &[]);
    let (ana, backend) =
        (Client::of(&api, json!({ "user": "ana" })).await, Client::with(&api, TOKEN));
    let call = json!({ "name": "refund", "arguments": { "id": "A" }, "_meta": { "bulkhead/idempotencyKey": "one" } });
    let held = ana.mcp("/mcp?user=bob", call.clone()).await;
    assert_eq!(
        (&held["isError"], &held["structuredContent"]["status"]),
        (&json!(true), &json!("pending"))
    );
    assert!(!held["content"].to_string().contains("bulkhead"));
    ask(api.post(&route(&held["structuredContent"], "approve"), &json!({})), 200).await;

    let status = json!({ "name": "call_status", "arguments": { "runId": held["structuredContent"]["runId"] } });
    assert_eq!(ana.mcp("/mcp", status.clone()).await["content"][0]["text"], "paid");
    assert_eq!(ana.mcp("/mcp", call).await["content"][0]["text"], "paid");
    assert_eq!(backend.mcp("/mcp?user=ana", status.clone()).await["isError"], false);
    assert_eq!(
        backend.mcp("/mcp?user=bob", status).await["content"][0]["text"],
        "there is no such run or call"
    );
    assert_eq!(bodies(&shop.api).await, [json!({ "id": "A", "customer": "ana" })]);
    let huge = ana.mcp("/mcp", json!({ "name": "refund", "arguments": { "id": [1e22] } })).await;
    assert_contains(&huge["content"], "Send it as text");
    ask(api.bare(reqwest::Method::POST, "/mcp"), 401).await;
    ask(backend.post("/mcp?usr=ana", &json!({})), 400).await;
}

#[tokio::test]
async fn a_threads_calls_are_judged_as_they_were_or_made_into_a_case_that_tests_the_policy() {
    let shop = Shop::open("verdict = 'allow'").await;
    let api = Served::api(&shop.project, &[]);
    let backend = Client::with(&api, TOKEN);
    for id in ["A", "B"] {
        backend.content("refund", refund(id), "ok").await;
    }
    backend.content("refund", json!({ "user": "bob", "thread": "t" }), "ok").await;
    let metrics = api.get("/metrics").send().await.unwrap().text().await.unwrap();
    assert_contains(&metrics, r#"bulkhead_runs_total{stop_reason="success"} 3"#);
    let made = |ids: &[&str]| {
        let calls: Vec<_> = ids
            .iter()
            .map(|id| json!({ "name": "refund", "args": { "id": id, "amount": 120 } }))
            .collect();
        json!({ "thread": "t", "user": "ana", "expected": { "trajectory": { "calls": calls } } })
    };
    let results = shop.project.judge(&[made(&["A", "B"]), made(&["B", "A"]), made(&["A"])], &[]);
    assert_eq!(statuses(&results), ["pass", "fail", "fail"]);
    for (case, why) in [
        (json!({ "thread": "t" }), "more than one user"),
        (json!({ "thread": "u" }), "no call through the gateway"),
    ] {
        let mut case = case;
        case["expected"] = json!({ "toolsNotCalled": "refund" });
        shop.project.write_cases(&[case]);
        assert_contains(&shop.project.cli(&["eval", "cases.json"]).error(2), why);
    }

    shop.project
        .write_cases(&[json!({ "thread": "t", "user": "ana", "expected": { "maxCost": 1 } })]);
    assert_contains(&shop.project.cli(&["eval", "cases.json"]).error(2), "needs prices");

    let added = shop.project.json(&[
        "eval",
        "add",
        "--thread",
        "t",
        "--user",
        "ana",
        "--held",
        "refund",
        "-o",
        "case.json",
    ]);
    assert_eq!(added.value()["result"]["status"], "fail");
    shop.project
        .edit_manifest(|text| text + "total = { sum = 'amount', per = 'thread', max = 200 }");
    let result =
        shop.project.json(&["eval", "case.json", "--store", "fresh"]).exits(0).value()["results"]
            [0]
        .clone();
    assert_eq!((&result["stopReason"], &result["steps"]), (&json!("blocked"), &json!(2)));
    shop.project.cli(&["replay", result["runId"].as_str().unwrap(), "--store", "fresh"]).exits(0);
    assert_eq!(shop.paid().await.len(), 3);
}
