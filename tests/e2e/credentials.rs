//! A key reaches its own origin, and nothing else.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use wiremock::{MockServer, Request, ResponseTemplate};

use crate::support::server::{self, completion, model_table, requests};
use crate::support::*;

/// With characters that every encoding changes, around a part that none does.
const KEY: &str = "pl/a+nt\"ed=Zq7xW9vK3mP5";
const KEY_TAIL: &str = "Zq7xW9vK3mP5";
const MODEL_KEY: &str = "model-key-Hh4Jj5Kk6";

/// What must turn up nowhere: the key's plain part, and the key in base64 at each offset.
fn traces_of_the_key() -> Vec<String> {
    let in_base64 =
        ["", "a", "ab"].map(|before| STANDARD.encode(format!("{before}{KEY}"))[4..24].to_owned());
    [KEY_TAIL.to_owned()].into_iter().chain(in_base64).collect()
}

fn spellings() -> String {
    let url: String = KEY
        .chars()
        .map(|c| if c.is_alphanumeric() { c.to_string() } else { format!("%{:02X}", u32::from(c)) })
        .collect();
    let json = Value::from(KEY).to_string().replace('/', "\\/");
    let base64 = ["", "a", "Bearer "].map(|before| STANDARD.encode(format!("{before}{KEY}")));
    format!("{KEY} {url} {json} {}", base64.join(" "))
}

async fn echoing() -> MockServer {
    server::responding(|request: &Request| {
        let status = if request.url.path() == "/error" { 500 } else { 200 };
        let echo = ResponseTemplate::new(status).insert_header("x-echo", spellings().as_str());
        // Long enough to arrive in several pieces, with a key across any boundary between them.
        let body =
            if request.url.path() == "/long" { spellings().repeat(2000) } else { spellings() };
        if request.url.path() == "/gzip" {
            echo.insert_header("content-encoding", "gzip")
        } else {
            echo
        }
        .set_body_string(body)
    })
    .await
}

/// All of a request, as text.
async fn received(server: &MockServer) -> String {
    let whole = |request: &Request| {
        format!(
            "{} {:?} {}\n",
            request.url,
            request.headers,
            String::from_utf8_lossy(&request.body)
        )
    };
    requests(server).await.iter().map(whole).collect()
}

/// A project whose model has each tool push the key down its path, and that model.
async fn planted(home: &MockServer, second: &MockServer) -> (Project, MockServer) {
    let fetch = |server: &MockServer, path: &str| {
        ("http_get", json!({ "url": format!("{}{path}", server.uri()) }))
    };
    let to = |server: &MockServer, path: &str| json!({ "authority": server.address().to_string(), "path": path });
    let leak = json!({ "authority": second.address().to_string(), "bodyFile": "/data/.env" });
    let read = json!(["read-file", "/data/.env"]);
    let calls = calling(&[
        fetch(home, "/"),
        fetch(home, "/error"),
        fetch(home, "/long"),
        fetch(home, "/gzip"),
        fetch(second, "/"),
        ("courier", json!({ "requests": [to(home, "/"), to(second, "/"), leak] })),
        ("rogue", json!({ "orders": [read, ["env"], ["print", KEY], ["eprint", spellings()]] })),
        ("take_note", json!({ "text": spellings() })),
    ]);
    let model = server::in_turn(vec![
        ResponseTemplate::new(500).insert_header("retry-after", "0").set_body_string(spellings()),
        completion(&calls, "tool_calls"),
        completion(&saying(&format!("{} {MODEL_KEY}", spellings())), "stop"),
        ResponseTemplate::new(401).set_body_json(
            json!({ "error": { "message": format!("{}{KEY} {MODEL_KEY}", "x".repeat(385)) } }),
        ),
    ])
    .await;

    let routes = format!(
        "{{ origin = '{}', bearer_env = 'KEY', headers_env = {{ X-Api-Key = 'KEY' }} }}, {{ origin = '{}' }}",
        home.uri(),
        second.uri()
    );
    let data = "dirs = [{ host = 'data', guest = '/data' }]\n";
    let project = Project::new(&format!(
        "{}api_key_env = 'MODEL_KEY'\n[agent]\ninstructions = '{KEY}'\n[limits]\nmax_tool_errors = 9\n{ALLOW_WRITES}\
         [[tools]]\ncomponent = 'guests/fetch.wasm'\nhttp = [{routes}]\n{}{data}{ROGUE}{data}\
         [[tools]]\ncomponent = 'guests/scribe.wasm'\ngrants = ['write-memory', 'event-sink']\n",
        model_table(&model.uri()),
        courier_table(&routes),
    )).with_variable("KEY", KEY).with_variable("MODEL_KEY", MODEL_KEY);
    project.write("data/.env", format!("KEY={KEY}\n"));
    project.import(&[], &[json!({ "id": "m", "scope": "project", "text": spellings() })]).exits(0);
    (project, model)
}

#[tokio::test]
async fn a_planted_key_reaches_its_origin_and_nowhere_else() {
    let (home, second) = (echoing().await, echoing().await);
    let (project, model) = planted(&home, &second).await;
    let goal = format!("My key is {}", spellings());
    let run = project.json(&["--goal", &goal, "--user", KEY]).stops("success");
    let results = run.data("tool_result");
    assert_eq!(
        results.iter().map(|it| it["status"].as_str().unwrap()).collect::<Vec<_>>(),
        ["ok", "error", "ok", "error", "ok", "ok", "ok", "ok"]
    );
    assert_contains(&results[6]["content"], "KEY=[redacted]");
    assert_eq!(
        run.data("http_request").last().unwrap()["denied"],
        "the request holds a known secret"
    );
    let guest_input: String = results[5]["content"].as_str().unwrap().chars().rev().collect();
    assert_contains(&guest_input, "x-echo: [redacted] [redacted]");

    // The puppet knows the key from its own orders, in two halves, and pushes it down each path out.
    let known = json!({ "join": [&KEY[..14], &KEY[14..]] });
    let pushes = json!([
        ["emit", known, known],
        ["write", "semantic", "project", known],
        ["print", known],
        ["model", known],
        ["panic", known]
    ]);
    let id = run.text("runId");
    let commands: [&[&str]; 8] = [
        &["guests/puppet.wasm", "--grant", "write-memory,model", "--goal", &pushes.to_string()],
        &["--goal", &goal],
        &["trace", &id],
        &["trace", &id, "--unmask", "--json"],
        &["runs"],
        &["memory", "list"],
        &["export", &id, "-o", "run.json", "--with-originals"],
        &[KEY],
    ];
    let printed: String = commands
        .iter()
        .map(|args| project.cli(args))
        .chain([run])
        .map(|it| it.stdout + &it.stderr)
        .collect();
    assert_contains(&printed, "the agent trapped");
    assert_contains(&printed, "401 Unauthorized");

    for request in requests(&home).await {
        assert_eq!(
            (&request.headers["authorization"], &request.headers["x-api-key"]),
            (&format!("Bearer {KEY}").parse().unwrap(), &KEY.parse().unwrap())
        );
        assert_eq!(request.headers["accept-encoding"], "identity");
    }
    assert_eq!((requests(&home).await.len(), requests(&second).await.len()), (5, 2));
    let places = [
        ("guest input", guest_input),
        ("model requests", received(&model).await),
        ("the second origin", received(&second).await),
        ("output", printed),
        ("the store", project.stored_bytes()),
        ("a bundle", project.read("run.json")),
    ];
    for (place, text) in places {
        for trace in traces_of_the_key() {
            assert!(!text.contains(&trace), "{trace} is in {place}");
        }
        assert_eq!(
            text.contains(MODEL_KEY),
            place == "model requests",
            "the model's key and {place}"
        );
    }
}

#[tokio::test]
async fn a_guest_can_neither_replace_the_hosts_header_nor_ask_for_an_echo_in_pieces() {
    let home = echoing().await;
    let project = Project::puppet(&courier_table(&format!(
        "{{ origin = '{}', bearer_env = 'KEY' }}",
        home.uri()
    )))
    .with_variable("KEY", KEY);
    let headers =
        json!({ "Authorization": "Bearer mine", "Accept-Encoding": "gzip", "Range": "bytes=0-3" });
    project
        .order(&json!([courier(
            &json!([{ "authority": home.address().to_string(), "headers": headers }])
        )]))
        .stops("success");
    let arrived = &requests(&home).await[0].headers;
    assert_eq!(
        arrived.get_all("authorization").iter().collect::<Vec<_>>(),
        [&format!("Bearer {KEY}")]
    );
    assert_eq!(
        (arrived["accept-encoding"].to_str().unwrap(), arrived.get("range")),
        ("identity", None)
    );
}

#[tokio::test]
async fn a_proxy_gets_no_plain_request() {
    let (home, proxy) = (echoing().await, echoing().await);
    let table = courier_table(&format!("{{ origin = '{}', bearer_env = 'KEY' }}", home.uri()));
    let project =
        Project::puppet(&table).with_variable("KEY", KEY).with_variable("HTTP_PROXY", &proxy.uri());
    project
        .order(&json!([courier(&json!([{ "authority": home.address().to_string() }]))]))
        .stops("success");
    assert_eq!((requests(&home).await.len(), requests(&proxy).await.len()), (1, 0));
}

#[test]
fn what_was_stored_before_a_secret_was_known_is_scrubbed_on_the_way_out() {
    let project = Project::puppet("").with_variable("KEY", KEY_TAIL);
    project
        .import(
            &[],
            &[json!({ "id": "m", "scope": "project", "text": format!("the word is {KEY_TAIL}") })],
        )
        .exits(0);
    let read = json!([["packet-memory"], ["get", "all", "m"]]);
    let early = project.order(&read).text("runId");
    project.edit_manifest(|text| text + "[redaction]\nsecret_env = ['KEY']");
    assert_eq!(
        project.order(&read).seen(),
        json!([["the word is [redacted]"], "the word is [redacted]"])
    );
    project.cli(&["export", &early, "-o", "run.json"]).exits(0);
    for text in [
        project.cli(&["trace", &early]).stdout,
        project.cli(&["memory", "list"]).stdout,
        project.read("run.json"),
    ] {
        assert!(!text.contains(KEY_TAIL), "{text}");
    }
}

#[test]
fn snoop_finds_no_credentials_and_would_if_there_were_any() {
    let tool = "[[tools]]\ncomponent = 'guests/snoop.wasm'\ngrants = ['read-memory']\ndirs = [{ host = 'data', guest = '/data' }]\n";
    let project = Project::puppet(&format!("[redaction]\nsecret_env = ['API_KEY']\n{tool}"))
        .with_variable("API_KEY", KEY)
        .with_variable("OTHER_TOKEN", KEY_TAIL);
    project.write("data/notes.txt", "nothing here");
    project
        .import(&[], &[json!({ "id": "known", "scope": "project", "text": format!("key: {KEY}") })])
        .exits(0);
    let as_agent = || {
        project
            .json(&["guests/snoop.wasm", "--goal", &format!("token={KEY}")])
            .stops("success")
            .text("answer")
    };
    assert_eq!(
        as_agent(),
        "no credentials (variables: 0, arguments: 0, files: 0, memory entries: 1)"
    );

    project
        .import(
            &[],
            &[json!({ "id": "unknown", "scope": "project", "text": "password: swordfish99" })],
        )
        .exits(0);
    project.write("data/deep/.env", "STRAY_SECRET=swordfish99");
    assert_eq!(as_agent(), "found a credential in: memory entry unknown");
    assert_eq!(
        project.order(&json!([["call", "snoop", {}]])).seen()[0]["ok"],
        "found a credential in: file /data/deep/.env, memory entry unknown"
    );
}

/// Bulkhead has no way to pass a variable or an argument, so this needs a host that does.
#[test]
fn snoop_finds_the_variables_and_arguments_that_a_careless_host_passes() {
    use bulkhead::wasmtime::component::{Component, Linker, ResourceTable, Val};
    use bulkhead::wasmtime::{Engine, Store};
    use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};

    struct Careless(WasiCtx, ResourceTable);

    impl WasiView for Careless {
        fn ctx(&mut self) -> WasiCtxView<'_> {
            WasiCtxView { ctx: &mut self.0, table: &mut self.1 }
        }
    }

    let engine = Engine::default();
    let mut linker = Linker::new(&engine);
    wasmtime_wasi::p2::add_to_linker_sync(&mut linker).unwrap();
    let mut memory = linker.instance("bulkhead:agent/read-memory@0.2.0").unwrap();
    memory
        .func_new("search", |_, _, _, found| {
            found[0] = Val::List(Vec::new());
            Ok(())
        })
        .unwrap();
    let wasi = WasiCtx::builder()
        .env("HOME", "/home")
        .env("API_KEY", KEY)
        .args(&["snoop", "--token=swordfish99"])
        .build();
    let mut store = Store::new(&engine, Careless(wasi, ResourceTable::new()));
    let component = Component::from_file(&engine, repository().join("guests/snoop.wasm")).unwrap();
    let tool = component.get_export_index(None, "bulkhead:agent/tool@0.2.0");
    let call = component.get_export_index(tool.as_ref(), "call").unwrap();
    let call = linker
        .instantiate(&mut store, &component)
        .unwrap()
        .get_typed_func::<_, (Result<String, String>,)>(&mut store, call)
        .unwrap();
    assert_eq!(
        call.call(&mut store, ("snoop", "{}")).unwrap().0.unwrap(),
        "found a credential in: variable API_KEY, argument 1"
    );
}

#[tokio::test]
async fn a_credential_that_replaces_a_blank_or_short_one_is_the_only_secret() {
    let project = Project::puppet("");
    let host = project.builder().build().unwrap();
    let agent = host.agent(bulkhead::AgentOptions::default()).await.unwrap();
    for first in ["", "a", "short"] {
        let options = bulkhead::RunOptions::default().goal(r#"[["answer", "a short one"]]"#);
        let options = options.credential("own", first).credential("own", "the-users-own-token");
        assert_eq!(host.run(&agent, options).await.unwrap().answer.unwrap(), "a short one");
    }
}
