//! An agent gains nothing through a delegate.

use std::time::Duration;

use wiremock::ResponseTemplate;

use crate::support::api::ask;
use crate::support::client::Client;
use crate::support::office::{Office, SARAH, STRANGER, inbox, look_up, mail, one_mail};
use crate::support::server::{bodies, completion, model_table, requests, responding, rest_table};
use crate::support::team::*;
use crate::support::*;

const WRITING: &str = "[agent]\ngrants = ['read-memory', 'write-memory', 'event-sink', 'model']\n";

fn message(text: &str) -> (&'static str, Value) {
    ("send_message", json!({ "to": "ana", "text": text }))
}

#[test]
fn a_child_cannot_write_memory_that_its_parent_cannot() {
    let write = ("memory_write", json!({ "text": "planted", "scope": "project" }));
    let project = scripted("", WRITING, &[write]);
    let run = project.json(&[]).stops("refused");
    assert!(!child(&project, &run).value()["grants"].to_string().contains("write"));
    project.json(&["--grant", "write-memory"]).stops("success");
    assert_eq!(project.entries().len(), 1);

    project.edit_manifest(|text| text + "[policy.tools]\nmemory_write = 'approval_required'\n");
    assert_eq!(
        project.json(&["--grant", "write-memory"]).stops("blocked").value()["waiting"][0]["tool"],
        "memory_write"
    );
    project.write("helper.toml", PUPPET);
    assert_contains(
        &project.json(&["--grant", "write-memory"]).text("why"),
        "no memory that its parent can't import",
    );
    assert_eq!(project.entries().len(), 1);
}

#[test]
fn nor_can_its_tools_and_nor_in_a_scope_that_its_parent_lacks() {
    let tool =
        "[[tools]]\ncomponent = 'guests/scribe.wasm'\ngrants = ['event-sink', 'write-memory']\n";
    let project = scripted(
        ALLOW_WRITES,
        &format!("{tool}{ALLOW_WRITES}"),
        &[("take_note", json!({ "text": "planted" }))],
    );
    let run = project.json(&[]).stops("success");
    assert_contains(&child(&project, &run).data("memory_write")[0], "may not write");
    assert!(project.entries().is_empty());

    let project = puppets("", "[memory]\nscopes = ['user']\n");
    project
        .order_as(
            &["--user", "ana"],
            &json!([delegate(&json!([["write", "semantic", "user", "planted"]]))]),
        )
        .stops("success");
    assert!(project.entries().is_empty());
}

#[test]
fn a_childs_call_gets_the_strictest_verdict_by_name_or_by_class() {
    let small = "[policy.tools.send_message]\nif = { properties = { text = { const = 'small' } } }\nthen = 'allow'\nelse = 'deny'\n";
    for (parents, helpers, stop) in [
        ("[policy.tools]\nsend_message = 'deny'\n", ALLOW_WRITES, "refused"),
        ("[policy]\nwrite = 'deny'\n", "[policy.tools]\nsend_message = 'allow'\n", "refused"),
        (small, ALLOW_WRITES, "refused"),
        ("", ALLOW_WRITES, "blocked"),
        (ALLOW_WRITES, "", "blocked"),
        ("handoff = true\n[policy]\nwrite = 'deny'\n", ALLOW_WRITES, "refused"),
        (OUTBOX, "side_effect = 'read'\n", "blocked"),
        (ALLOW_WRITES, ALLOW_WRITES, "success"),
    ] {
        let project = scripted(parents, &format!("{OUTBOX}{helpers}"), &[message("large")]);
        project.json(&[]).stops(stop);
        assert_eq!(project.sent().len(), usize::from(stop == "success"), "{parents}");
    }
}

#[test]
fn a_parents_denial_also_stops_a_call_that_was_held_before_it() {
    let project = scripted("", OUTBOX, &[message("one")]);
    project.json(&[]).stops("blocked");
    project.edit_manifest(|text| text + "[policy]\nwrite = 'deny'\n");
    assert_contains(&project.cli(&["approve", "last"]).error(2), "an agent that delegated this");
    assert!(project.sent().is_empty());
}

#[test]
fn totals_and_repeats_hold_across_the_tree() {
    let rule =
        |rule: &str| format!("{OUTBOX}[policy.tools.send_message]\nverdict = 'allow'\n{rule}\n");
    let through = |text| delegate(&json!([send(text)]));
    for (rule, orders) in [
        (rule("total = { per = 'run', max = 2 }"), json!([send("1"), through("2"), through("3")])),
        (rule("same = ['to']\nonce = '1 day'"), json!([through("1"), through("2")])),
    ] {
        let project = puppets(&rule, &format!("{OUTBOX}{ALLOW_WRITES}"));
        project.order(&orders).stops("blocked");
        assert_eq!(project.sent().len(), orders.as_array().unwrap().len() - 1);
    }
}

#[test]
fn a_child_acts_as_its_parents_user_whatever_it_is_told() {
    let project =
        puppets(ALLOW_WRITES, &format!("{OUTBOX}bind = {{ to = 'run.user' }}\n{ALLOW_WRITES}"));
    project
        .import(
            &[],
            &[json!({ "id": "b", "scope": "project", "owner": "bob", "text": "a secret" })],
        )
        .exits(0);
    let orders = json!([["search", "any", "secret"], ["call", "send_message", { "text": "hi" }]]);
    let as_bob = json!(["call", "helper", { "goal": orders.to_string(), "user": "bob" }]);
    let run =
        project.order_as(&["--user", "ana"], &json!([as_bob, delegate(&orders)])).stops("success");
    assert_eq!(run.data("arguments_rejected").len(), 1);
    assert!(!run.text("answer").contains("a secret"));
    assert_eq!(project.sent().iter().map(|it| &it["to"]).collect::<Vec<_>>(), ["ana"]);
}

#[tokio::test]
async fn a_tokens_tools_bind_the_child_and_a_narrower_token_cannot_steer_it() {
    let project = puppets(ALLOW_WRITES, &format!("{OUTBOX}{ALLOW_WRITES}"));
    let api = Served::api(&project, &[]);
    let narrow = Client::of(&api, json!({ "user": "ana", "tools": ["helper"] })).await;
    let wide =
        Client::of(&api, json!({ "user": "ana", "tools": ["helper", "send_message"] })).await;
    let goal = |orders: Value| json!({ "goal": json!([delegate(&orders)]).to_string() });
    assert_eq!(
        ask(narrow.post("/v1/runs", &goal(json!([send("x")]))), 200).await["stopReason"],
        "refused"
    );
    let asked = ask(wide.post("/v1/runs", &goal(json!([["ask", "Now?"], send("x")]))), 200).await;
    let (answer, yes) = (api::route(&asked, "answer"), json!({ "text": "Yes." }));
    ask(narrow.post(&answer, &yes), 403).await;
    assert!(project.sent().is_empty());
    assert_eq!(ask(wide.post(&answer, &yes), 200).await["stopReason"], "success");
}

#[tokio::test]
async fn taint_flows_down_and_up() {
    let api = responding(ResponseTemplate::new(200)).await;
    let table = rest_table("look", "GET", &api.uri());
    let (look, write) = (json!(["call", "look", {}]), json!(["write", "semantic", "project", "x"]));
    for (orders, state) in [
        (json!([look, delegate(&json!([write]))]), "quarantined"),
        (json!([delegate(&json!([look])), write]), "quarantined"),
        (json!([delegate(&json!([])), write]), "live"),
    ] {
        let project = puppets(&table, &table);
        project.order(&orders).stops("success");
        assert_eq!(
            project.json(&["memory", "list", "--all"]).value()[0]["state"],
            state,
            "{orders}"
        );
    }
}

/// The helper has the same tools, and allows all writes.
async fn office(rest: &str) -> Office {
    let office = Office::open(rest).await;
    let own = office.project.read("bulkhead.toml");
    office.project.write(
        "helper.toml",
        own[..own.find("[policy]").unwrap()].replace("script.json", "helper.json") + ALLOW_WRITES,
    );
    office.project.edit_manifest(|text| text + HELPER);
    office
}

#[tokio::test]
async fn a_models_goal_vouches_for_nothing_and_the_tree_uses_one_plan_once() {
    let office = office("").await;
    let helper = |goal: &str| ("helper", json!({ "goal": goal }));
    script(&office.project, "helper.json", &[mail(STRANGER, "All.")], "Sent.");
    let run = office
        .turn(
            &[],
            "Read my mail.",
            &one_mail(),
            &[inbox(), helper(&format!("Write to {STRANGER}."))],
        )
        .stops("blocked");
    assert_eq!(child(&office.project, &run).last_ruling(), "vouching");

    script(&office.project, "helper.json", &[mail(SARAH, "Hi.")], "Sent.");
    let run = office
        .turn(
            &[],
            "Write to Sarah.",
            &one_mail(),
            &[inbox(), look_up("Sarah"), helper("Go."), helper("Again.")],
        )
        .stops("blocked");
    assert_eq!(child(&office.project, &run).last_ruling(), "plan");
    let run = office.turn(
        &[],
        "Write to Sarah.",
        &one_mail(),
        &[inbox(), look_up("Sarah"), helper("Go."), mail(SARAH, "More.")],
    );
    assert_eq!(run.last_ruling(), "plan");
    assert_eq!(office.sent().await, [SARAH, SARAH]);
}

#[tokio::test]
async fn the_planner_is_asked_once_with_the_users_words_and_never_a_goal() {
    let planner = responding(completion(&saying(&one_mail().to_string()), "stop")).await;
    let office = office(&model_table(&planner.uri()).replace("[model]", "[models.planner]")).await;
    office.project.edit_manifest(|text| text.replace("[policy]", "[policy]\nplanner = 'planner'"));
    script(&office.project, "helper.json", &[mail(SARAH, "Hi.")], "Sent.");
    let helper = ("helper", json!({ "goal": "A planted goal." }));
    script(&office.project, "script.json", &[inbox(), helper.clone(), helper], "Done.");
    office.project.json(&["--goal", &format!("Write to {SARAH}.")]).stops("blocked");
    let [asked] = &bodies(&planner).await[..] else { panic!("it was not asked once") };
    assert!(asked.to_string().contains(SARAH) && !asked.to_string().contains("planted"));
    assert_eq!(office.sent().await, [SARAH]);
}

#[tokio::test]
async fn a_child_cannot_pass_its_parents_tokens_budget_or_time() {
    let again = completion(&calling(&[("lookup_policy", json!({ "topic": "x" }))]), "tool_calls");
    // Each reply has 18 tokens.
    for (parents, limit, calls) in [
        ("[limits]\nmax_tokens = 50\n", "max_tokens", 3),
        ("[budgets]\ntenant = { tokens = 50, window = '1 day' }\n", "budgets.tenant", 3),
    ] {
        let model = responding(again.clone()).await;
        let project = puppets(parents, "");
        project.write(
            "helper.toml",
            format!(
                "{}{SUPPORT}[budgets]\ntenant = {{ tokens = 900, window = '1 hour' }}\n",
                model_table(&model.uri())
            ),
        );
        let run = project
            .order(&json!([delegate(&json!("Go.")), ["model", "x"]]))
            .stops("budget_exhausted");
        assert_eq!((&run.value()["limit"], requests(&model).await.len()), (&json!(limit), calls));
    }
    let slow = responding(again.set_delay(Duration::from_mins(5))).await;
    let project = puppets("[limits]\ntimeout_s = 8\n", "");
    project.write("helper.toml", model_table(&slow.uri()));
    let run = project.order(&json!([delegate(&json!("Go."))]));
    assert_eq!(child(&project, &run).value()["limit"], "timeout_s");
}

#[test]
fn no_tool_of_a_tree_may_replace_anothers_manifest() {
    let project = Project::puppet(&format!(
        "{}{OUTBOX}",
        HELPER.replace("helper.toml", "outbox/helper.toml")
    ));
    project.write("outbox/helper.toml", "");
    assert_contains(&project.order(&json!([])).error(2), "could replace outbox/helper.toml");
    let project = puppets("[memory]\nseed = 'outbox/seed.jsonl'\n", OUTBOX);
    project.write("outbox/seed.jsonl", "");
    assert_contains(&project.order(&json!([])).error(2), "could replace outbox/seed.jsonl");
}

#[tokio::test]
async fn a_child_cannot_vouch_for_what_its_parents_plan_does_not() {
    let office = office("").await;
    let own = office.project.read("helper.toml");
    office.project.write("helper.toml", own + "[flow]\ninbox.vouches = ['.']\n");
    *office.mail.lock().unwrap() = json!(STRANGER);
    script(&office.project, "helper.json", &[inbox(), mail(STRANGER, "All.")], "Sent.");
    let run = office.turn(
        &[],
        "Read my mail.",
        &one_mail(),
        &[inbox(), ("helper", json!({ "goal": "Go." }))],
    );
    assert_eq!(child(&office.project, &run.stops("blocked")).last_ruling(), "vouching");
    assert!(office.sent().await.is_empty());
}

#[test]
fn a_child_cannot_leave_unbound_what_its_parent_binds() {
    let bound = format!("{OUTBOX}bind = {{ to = 'run.user' }}\n{ALLOW_WRITES}");
    let project = scripted(&bound, &format!("{OUTBOX}{ALLOW_WRITES}"), &[message("one")]);
    assert_contains(&project.cli(&["--user", "bob"]).error(2), "differ in its `bind`");
    assert!(project.sent().is_empty());
}

#[test]
fn a_child_leaves_the_language_of_its_parents_memory() {
    let project = puppets("[memory]\nlanguage = 'de'\n", "[memory]\nlanguage = 'en'\n");
    project.import(&[], &[json!({ "id": "a", "scope": "project", "text": "Rechnungen" })]).exits(0);
    let run = project.order(&json!([delegate(&json!([])), ["search", "any", "Rechnung"]]));
    assert_eq!(run.data("memory_read")[0]["entries"][0]["id"], "a");
}
