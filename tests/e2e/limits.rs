//! Guests that misbehave. Each ends with its limit's name, keeps its trace, and harms no other run.

use bulkhead::{AgentOptions, Limit, RunOptions, StopReason};

use crate::support::server::{self, Mute, completion, model_table};
use crate::support::*;

/// A component from `tests/guests`, in the text format.
fn wat_guest(name: &str, limits: &str) -> Outcome {
    let project = Project::new(&format!("goal = 'x'\n[limits]\n{limits}"));
    let source = |file: &str| {
        std::fs::read_to_string(repository().join("tests/guests/wat").join(file)).unwrap()
    };
    project.write_wat(
        "guest.wasm",
        &source("agent.wat").replace(";; MISCHIEF", &source(&format!("{name}.wat"))),
    );
    project.json(&["guest.wasm"])
}

/// Each order, and the limit that it must reach when no limit is changed but `cpu_s` and `timeout_s`.
fn greedy_orders() -> Vec<(Value, &'static str)> {
    vec![
        (json!(["eat-memory"]), "memory_mb"),
        (json!(["hoard-handles"]), "max_handles"),
        (json!(["answer", repeated("x", 2 << 20)]), "max_decision_bytes"),
        (json!(["answer", repeated("x", 20 << 20)]), "max_transfer_bytes"),
        (json!(["emit", "big", repeated("x", 20 << 20)]), "max_transfer_bytes"),
        (json!(["emit", "big", repeated("x", 1 << 17)]), "max_event_bytes"),
        (json!(["search", "all", repeated("x", 1 << 17)]), "max_event_bytes"),
        (json!(["write", "semantic", "project", repeated("x", 1 << 17)]), "max_entry_bytes"),
        (json!(["times", 10_001, ["emit", "small", "1"]]), "max_events"),
        (json!(["times", 1_000, ["emit", "large", repeated("x", 65_000)]]), "max_trace_bytes"),
        (json!(["times", 1_001, ["write", "working", "task", "x"]]), "max_writes"),
        (json!(["times", 65, ["model", "again"]]), "max_model_calls"),
        (Value::from([vec![json!("call")], vec![json!("x"); 130]].concat()), "max_calls_per_step"),
    ]
}

#[test]
fn a_greedy_agent_ends_with_its_limit_and_the_host_stays_under_512_mb() {
    let project = Project::puppet("[limits]\ncpu_s = 200");
    for (order, limit) in greedy_orders() {
        let goal = json!([["emit", "first", "1"], order]).to_string();
        let (run, peak_mb) = project.with_peak_memory(&["--json", "--goal", &goal]);
        let run = run.stops("budget_exhausted").value();
        assert_eq!(run["limit"], limit);
        assert_contains(&run["why"], limit);
        assert_eq!(run["events"][1]["data"]["name"], "first");
        println!("{limit}: {peak_mb} MB");
        assert!(peak_mb < 512, "{limit}: {peak_mb} MB");
    }
    assert!(project.runs().iter().all(|run| run["stopReason"] == "budget_exhausted"));
    assert_eq!(project.entries().len(), 0);
}

#[test]
fn time_runs_out_while_a_guest_spins_sleeps_or_waits() {
    let silent = Mute::holding_on();
    for (order, limits, limit) in [
        (json!(["spin"]), "cpu_s = 0.2", "cpu_s"),
        (json!(["fill"]), "cpu_s = 0.2", "cpu_s"),
        (json!(["spin"]), "timeout_s = 0.3\ncpu_s = 3600", "timeout_s"),
        (json!(["sleep", 3_600_000]), "timeout_s = 0.3", "timeout_s"),
        (json!(["model", "hello?"]), "timeout_s = 0.3", "timeout_s"),
        (
            rogue(&json!([["sleep", 3_600_000]])),
            "timeout_s = 0.3\ntool_timeout_s = 3600",
            "timeout_s",
        ),
    ] {
        let project = Project::puppet(&format!(
            "{}timeout_s = 3600\n{ROGUE}[limits]\n{limits}",
            model_table(&silent.url())
        ));
        assert_eq!(
            project.order(&json!([order])).stops("budget_exhausted").text("limit"),
            limit,
            "{order}"
        );
    }
}

#[test]
fn a_greedy_tool_ends_its_call_and_the_run_goes_on() {
    for (order, limits, limit) in [
        (json!(["spin"]), "cpu_s = 1", "cpu_s"),
        (json!(["sleep", 3_600_000]), "tool_timeout_s = 1", "tool_timeout_s"),
        (json!(["eat-memory"]), "", "memory_mb"),
        (json!(["hoard-files", "/data/file"]), "", "max_handles"),
        (json!(["echo", repeated("x", 2 << 20)]), "", "max_result_bytes"),
    ] {
        let project = Project::puppet(&format!(
            "{ROGUE}dirs = [{{ host = 'data', guest = '/data' }}]\n[limits]\n{limits}"
        ));
        project.write("data/file", "x");
        let run =
            project.order(&json!([rogue(&json!([order])), rogue(&json!([["echo", "fine"]]))]));
        assert_eq!(run.data("tool_result")[0]["limit"], limit);
        let seen = run.seen();
        assert_contains(&seen[0]["error"], limit);
        assert_eq!(seen[1]["ok"], r#"["fine"]"#);
    }
}

#[test]
fn a_tool_spends_from_the_runs_own_totals() {
    let scribe = "[[tools]]\ncomponent = 'guests/scribe.wasm'\ngrants = ['write-memory', 'event-sink']\nside_effect = 'read'\n";
    let project = Project::puppet(&format!("{scribe}[limits]\nmax_writes = 2"));
    let note = json!(["call", "take_note", {}]);
    let run = project
        .order(&json!([["write", "semantic", "project", "x"], note, note]))
        .stops("budget_exhausted");
    assert_eq!((run.text("limit"), project.entries().len()), ("max_writes".to_owned(), 2));
}

#[test]
fn memories_tables_and_handles_count_in_total_and_from_the_first_instruction() {
    for (guest, limits, limit) in [
        ("many-memories", "", "memory_mb"),
        ("many-tables", "", "max_table_elements"),
        ("growing-table", "", "max_table_elements"),
        ("own-handles", "", "max_handles"),
        ("spinning-start", "cpu_s = 0.2", "cpu_s"),
    ] {
        assert_eq!(
            wat_guest(guest, limits).stops("budget_exhausted").text("limit"),
            limit,
            "{guest}"
        );
    }
    // With room, the same guests get as far as `decide`, which traps.
    for (guest, limits) in
        [("many-memories", "memory_mb = 256"), ("many-tables", "max_table_elements = 200000")]
    {
        assert_contains(
            &wat_guest(guest, limits).stops("agent_failure").text("why"),
            "unreachable",
        );
    }
}

#[test]
fn output_is_cut_at_its_limit_and_the_guest_goes_on() {
    let project = Project::puppet(&format!("{SUPPORT}[limits]\nmax_output_bytes = 10"));
    let pause = json!(["call", "lookup_policy", { "topic": "x" }]);
    let run = project
        .order(&json!([
            ["print", "12345"],
            pause,
            ["print", repeated("x", 1 << 20)],
            pause,
            ["print", "more"]
        ]))
        .stops("success");
    let cut = json!({ "stream": "stdout", "text": "xxxx", "limit": "max_output_bytes" });
    assert_eq!(
        run.data("output_captured"),
        [json!({ "stream": "stdout", "text": "12345\n" }), cut]
    );
}

#[test]
fn one_call_gets_only_so_many_random_bytes() {
    let project = Project::puppet("");
    project.order(&json!([["random", 1000]])).stops("success");
    assert_contains(
        &project.order(&json!([["random", 2 << 20]])).stops("agent_failure").text("why"),
        "exceeds limit",
    );
}

#[tokio::test]
async fn tokens_run_out() {
    let server = server::in_turn(vec![completion(&saying("more"), "stop")]).await;
    let project =
        Project::puppet(&format!("{}[limits]\nmax_tokens = 40", model_table(&server.uri())));
    let run = project.order(&json!([["times", 10, ["model", "again"]]])).stops("budget_exhausted");
    assert_eq!(
        (run.text("limit"), server::requests(&server).await.len()),
        ("max_tokens".to_owned(), 3)
    );
}

/// On one thread, so the healthy run gets nowhere unless the spinning ones yield.
#[tokio::test]
async fn other_runs_go_on_beside_ones_that_misbehave() {
    let project = Project::puppet(&format!("{SUPPORT}[limits]\ncpu_s = 3600\ntimeout_s = 3600"));
    let host = project.builder().build().unwrap();
    let agent = host.agent(AgentOptions::default()).await.unwrap();
    let start = |orders: Value| {
        let (host, agent) = (host.clone(), agent.clone());
        tokio::spawn(async move {
            host.run(&agent, RunOptions::default().goal(orders.to_string())).await.unwrap()
        })
    };
    let spinning = [start(json!([["spin"]])), start(json!([["fill"]]))];
    assert_eq!(start(json!([["eat-memory"]])).await.unwrap().limit, Some(Limit::Memory));
    assert_eq!(
        start(json!([["recurse"]])).await.unwrap().stop_reason,
        Some(StopReason::AgentFailure)
    );
    assert_eq!(
        start(json!([["call", "lookup_policy", { "topic": "x" }]])).await.unwrap().stop_reason,
        Some(StopReason::Success)
    );

    host.interrupt();
    for run in spinning {
        assert_eq!(run.await.unwrap().stop_reason, Some(StopReason::Interrupted));
    }
}

#[test]
fn a_search_is_bounded_in_its_words_and_its_results() {
    let project = Project::puppet("[limits]\ncpu_s = 200");
    let orders = json!([
        ["times", 20, ["write", "semantic", "project", repeated("a ", 30_000)]],
        ["search", "all", repeated("a·", 20_000)],
        ["answer", "x"]
    ]);
    let (run, peak_mb) = project.with_peak_memory(&["--json", "--goal", &orders.to_string()]);
    assert_eq!(
        run.stops("success").data("memory_read")[0]["entries"].as_array().unwrap().len(),
        18
    );
    assert!(peak_mb < 512, "{peak_mb} MB");
}

#[tokio::test]
async fn json_from_a_model_is_bounded_in_one_reply_and_over_a_chat() {
    for (values, requests) in [(300_000, 1), (120_000, 2)] {
        let mut message = calling(&[("lookup_policy", json!({ "topic": "x" }))]);
        message["padding"] = json!(vec![0; values]);
        let server = server::in_turn(vec![completion(&message, "tool_calls")]).await;
        let agent = "goal = 'x'\n[agent]\ncontext_tokens = 1000000\n";
        let run =
            Project::new(&format!("{agent}{}{SUPPORT}", model_table(&server.uri()))).json(&[]);
        assert_contains(&run.stops("agent_failure").text("why"), "more than 200000");
        assert_eq!(server::requests(&server).await.len(), requests);
    }
}
