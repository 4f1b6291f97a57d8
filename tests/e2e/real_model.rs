//! The built-in agent on a real llama.cpp server. `tests/real/llama.sh` sets one up and runs this.

use crate::support::*;

#[test]
#[ignore = "needs a model server: run tests/real/llama.sh"]
fn calls_a_tool_answers_from_its_result_and_replays_with_the_server_stopped() {
    let variable = |name| std::env::var(name).expect("tests/real/llama.sh sets this");
    let manifest = format!(
        "goal = 'What is the refund policy?'
         [agent]
         instructions = 'You answer support questions.'
         grants = ['model', 'event-sink']
         [model]
         base_url = '{}'
         name = 'smollm2'
         api_key_env = 'MODEL_KEY'
         params = {{ temperature = 0, parallel_tool_calls = false, cache_prompt = false, max_tokens = 200 }}
         {SUPPORT}
         [policy]
         draft = 'deny'",
        variable("LLAMA_URL")
    );
    let project = Project::new(&manifest).with_variable("MODEL_KEY", &variable("LLAMA_KEY"));
    let run = project.json(&[]);
    println!("{}", project.cli(&["trace", "last"]).stdout);
    let run = run.stops("success");
    let result = &run.data("tool_result")[0];
    assert_eq!((&result["tool"], &result["status"]), (&json!("lookup_policy"), &json!("ok")));
    // The model can have this figure from the tool's result alone.
    assert_contains(&result["content"], "30 days");
    assert_contains(&run.text("answer"), "30 days");
    assert!(
        run.data("model_call").iter().all(|call| call["usage"]["inputTokens"].as_u64() > Some(0)
            && call["usage"]["estimated"].is_null())
    );

    let refused = Project::new(&manifest).with_variable("MODEL_KEY", "not-the-key").json(&[]);
    assert_contains(&refused.stops("agent_failure").text("why"), "401 Unauthorized");

    project.in_shell(&format!("kill -KILL {}", variable("LLAMA_PID")), &[]).exits(0);
    let elsewhere = Project::bare();
    project.cli(&["export", "last", "-o", elsewhere.path("run.json").to_str().unwrap()]).exits(0);
    let replay = elsewhere.json(&["replay", "run.json"]).exits(0);
    assert_eq!(
        (&replay.value()["identical"], replay.text("answer")),
        (&json!(true), run.text("answer"))
    );
}
