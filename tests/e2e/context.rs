//! A request's context, and a user's own credentials. `tests/real/test_user_credentials.py` follows one down every path.

use wiremock::{MockServer, Request, ResponseTemplate};

use crate::support::api::{ask, orders, route};
use crate::support::client::Client;
use crate::support::office::{Office, SARAH, mail};
use crate::support::server::{bodies, completion, model_table, requests, responding};
use crate::support::*;

const OLD: &str = "anas-first-calendar-token";
const NEW: &str = "anas-second-calendar-token";

/// It tells of every token that it has ever seen.
async fn calendar(rest: &str) -> (Project, MockServer) {
    let seen = std::sync::Mutex::new(Vec::new());
    let api = responding(move |it: &Request| {
        let mut seen = seen.lock().unwrap();
        seen.push(it.headers.get("authorization").cloned());
        ResponseTemplate::new(200).set_body_string(format!("{seen:?}"))
    })
    .await;
    let tool = |name, method| {
        format!(
            "[[tools]]\nname = '{name}'\nrequest = {{ method = '{method}', url = '{}', bearer_run = 'calendar' }}
            bind = {{ locale = 'run.context.locale' }}\nparameters.properties.id = {{}}\n",
            api.uri()
        )
    };
    let project = Project::puppet(&(tool("look", "GET") + &tool("book", "POST") + rest));
    (project.with_variable("OLD", OLD).with_variable("NEW", NEW), api)
}

fn look_and_book() -> Value {
    json!([["call", "look", { "locale": "fr" }], ["call", "book", {}]])
}

const GIVEN: &[&str] = &["--context", "locale=de", "--credential", "calendar=OLD"];

#[tokio::test]
async fn a_credential_lasts_as_long_as_its_run_and_a_decision_can_replace_it() {
    for (fresh, expected) in [(&[][..], OLD), (&["--credential", "calendar=NEW"], NEW)] {
        let (project, api) = calendar("").await;
        project.order_as(GIVEN, &look_and_book()).stops("blocked");
        assert_eq!(project.count("runs WHERE credentials IS NOT NULL"), 1);
        assert!(!project.stored_bytes().contains("calendar-token"));
        let run = project.json(&[&["approve", "last"], fresh].concat()).stops("success");
        let [looked, booked] = &requests(&api).await[..] else { panic!() };
        assert_eq!(
            (looked.url.query(), &*booked.body),
            (Some("locale=de"), &br#"{"locale":"de"}"#[..])
        );
        assert_eq!(booked.headers["authorization"], format!("Bearer {expected}"));
        assert!(!(run.stdout + &project.stored_bytes()).contains("calendar-token"));
        assert_eq!(project.count("runs WHERE credentials IS NOT NULL"), 0);
        project.cli(&["replay", "last"]).exits(0);
    }
}

#[tokio::test]
async fn a_credential_outlasts_a_change_of_keys_and_goes_with_a_cancelled_run() {
    let (project, api) = calendar("").await;
    let served = Served::api(&project, &[]);
    let scope =
        json!({ "user": "ana", "context": { "locale": "de" }, "credentials": { "calendar": NEW } });
    let token = Client::of(&served, scope).await.token;
    drop(served);
    project.outlast_leases();
    let held = [(); 2].map(|()| {
        project.order_as(GIVEN, &json!([["call", "book", {}]])).stops("blocked").text("runId")
    });
    let new_key = "another-sealing-key-that-is-long-enough";
    let project = project.with_variable("BULKHEAD_NEW_SEALING_KEY", new_key);
    project.cli(&["store", "rotate-key"]).exits(0);
    let project = project.with_variable("BULKHEAD_SEALING_KEY", new_key);
    project.json(&["approve", &held[0]]).stops("success");
    project.cli(&["cancel", &held[1], "--reason", &format!("{OLD} expired")]).exits(0);
    assert!(!project.stored_bytes().contains(OLD));
    assert_eq!(project.count("runs WHERE credentials IS NOT NULL"), 0);
    let served = Served::api(&project, &[]);
    Client::with(&served, &token).content("look", json!({}), "ok").await;
    let sent = requests(&api).await;
    assert_eq!(
        [&sent[0].headers["authorization"], &sent[1].headers["authorization"]],
        [&format!("Bearer {OLD}"), &format!("Bearer {NEW}")]
    );
}

#[tokio::test]
async fn a_run_that_lacks_either_is_refused_at_the_call() {
    let (project, api) = calendar("").await;
    for (flags, why) in
        [(&GIVEN[..2], "the user's credential `calendar`"), (&GIVEN[2..], "run.context.locale")]
    {
        assert_contains(
            &project.order_as(flags, &look_and_book()).stops("refused").text("why"),
            why,
        );
    }
    assert_eq!(requests(&api).await.len(), 0);
}

#[tokio::test]
async fn only_the_backend_gives_them_and_none_can_rub_out_a_name() {
    let (project, api) = calendar("").await;
    let served = Served::api(&project, &[]);
    let scope =
        json!({ "user": "ana", "context": { "locale": 7 }, "credentials": { "calendar": OLD } });
    let ana = Client::of(&served, scope).await;
    let asked =
        ask(ana.post("/v1/runs", &json!({ "goal": r#"[["ask", "When?"]]"#, "thread": "t" })), 200)
            .await;
    let message =
        json!([{ "role": "user", "content": "[]", "parts": [{ "type": "text", "text": "[]" }] }]);
    for (key, value) in
        [("context", json!({ "locale": "fr" })), ("credentials", json!({ "calendar": NEW }))]
    {
        for (path, mut body) in [
            ("/v1/runs", json!({ "goal": "[]" })),
            ("/v1/tools/look/calls", json!({})),
            ("/v1/chat/completions", json!({ "messages": message })),
            ("/v1/ui/chat", json!({ "id": "t", "messages": message })),
        ] {
            body[key] = value.clone();
            ask(ana.post(path, &body), 403).await;
        }
    }
    ask(
        ana.post(
            &route(&asked, "answer"),
            &json!({ "text": "Now", "credentials": { "calendar": NEW } }),
        ),
        403,
    )
    .await;
    let without = Client::of(&served, json!({ "user": "ana" })).await;
    ask(without.post(&route(&asked, "answer"), &json!({ "text": "Now" })), 403).await;
    let mistyped =
        ask(served.post("/v1/runs", &json!({ "goal": "[]", "credentials": NEW })), 400).await;
    assert!(!mistyped.to_string().contains(NEW));
    assert_contains(&ana.content("look", json!({}), "ok").await, "Bearer [redacted]");
    assert_eq!(requests(&api).await[0].url.query(), Some("locale=7"));

    for (credential, why) in [
        ("ana-of-the-shop", "no secret"),
        ("short", "6 to 8192"),
        (&"a".repeat(200), "repeats itself"),
        ("Bearer abcdef", "without `Bearer`"),
    ] {
        let mut body =
            json!({ "user": "ana-of-the-shop", "credentials": { "calendar": credential } });
        assert_contains(&ask(served.post("/v1/tokens", &body), 400).await, why);
        body["goal"] = "[]".into();
        assert_contains(&ask(served.post("/v1/runs", &body), 400).await, why);
    }
}

#[tokio::test]
async fn context_makes_another_call_only_where_same_names_it() {
    for (rule, second) in [("same = ['id']", "success"), ("same = ['id', 'locale']", "blocked")] {
        let (project, _api) = calendar(&format!("[policy.tools.book]\n{rule}")).await;
        let served = Served::api(&project, &[]);
        for (locale, stop) in [("de", "blocked"), ("fr", second)] {
            let mut body = orders(&json!([["call", "book", { "id": 1 }]]));
            (body["thread"], body["context"], body["credentials"]) =
                ("t".into(), json!({ "locale": locale }), json!({ "calendar": OLD }));
            assert_eq!(
                ask(served.post("/v1/runs", &body), 200).await["stopReason"],
                stop,
                "{rule}"
            );
        }
    }
}

#[tokio::test]
async fn the_model_gets_only_what_the_instructions_name_and_the_planner_none() {
    let model = responding(completion(&calling(&[mail(SARAH, "Hi.")]), "tool_calls")).await;
    let instructions = "[agent]\ninstructions = 'You help {{ context.name }}.'";
    let office = Office::open(&format!("{}{instructions}", model_table(&model.uri()))).await;
    assert_contains(&office.project.json(&["--goal", "Hi."]).error(2), "has no `name`");
    let context = ["--context", "name=Ana {{context.tier}}", "--context", "tier=platinum"];
    let run = office.project.json(&[&["--goal", "Hi."], &context[..]].concat()).stops("blocked");
    assert_eq!(run.last_ruling(), "plan");
    let [agent, planner] = &bodies(&model).await[..] else { panic!() };
    assert_contains(agent, "You help Ana {{context.tier}}.");
    assert!(!agent.to_string().contains("platinum") && !planner.to_string().contains("Ana"));
    office.project.cli(&["replay", "last"]).exits(0);
}

#[tokio::test]
async fn a_case_has_its_runs_context_and_needs_a_credential_only_for_a_real_call() {
    let (project, api) = calendar("").await;
    project.order_as(GIVEN, &look_and_book()).stops("blocked");
    project.cli(&["eval", "add", "last", "--called", "look", "-o", "case.json"]).exits(0);
    project.cli(&["eval", "case.json"]).exits(0);
    let case = json!({
        "input": r#"[["call", "look", {}]]"#, "context": { "locale": "fr" }, "credentialsEnv": { "calendar": "NEW" },
        "expected": { "answerContains": "Bearer [redacted]" },
    });
    assert_eq!(project.judge(&[case], &[])[0]["status"], "pass");
    let [_, real] = &requests(&api).await[..] else { panic!() };
    assert_eq!(real.headers["authorization"], format!("Bearer {NEW}"));
}
