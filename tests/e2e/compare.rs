//! What a wrapper sees, what a guest says of itself, and what the host infers.

use crate::support::server::{completion, model_table};
use crate::support::*;

/// The source, type and tool of each decision that the wrapper missed.
fn missed(project: &Project) -> Vec<String> {
    let comparison = project.json(&["compare", "last"]).exits(0).value();
    assert_eq!(comparison["wrapperSpans"].as_array().unwrap().len(), 1);
    assert_eq!(comparison["nativeEvents"], project.json(&["trace", "last"]).value()["events"]);
    let missed = comparison["missed"].as_array().unwrap();
    let last_line = format!("the wrapper missed {} internal decisions", missed.len());
    assert_contains(project.cli(&["compare", "last"]).stdout.lines().last().unwrap(), &last_line);
    let line = |it: &Value| {
        format!("{} {} {}", it["source"], it["type"], it["data"]["tool"]).replace('"', "")
    };
    missed.iter().map(line).collect()
}

#[test]
fn a_silent_guests_choices_are_inferred_and_a_native_guests_are_its_own() {
    let tool = |name| {
        format!(
            "[[tools]]\nname = '{name}'\ndescription = 'x'\nrequest = {{ method = 'GET', url = 'https://files.example' }}\n"
        )
    };
    let held = "[policy]\nread = 'approval_required'";
    let project = Project::new(&format!(
        "goal = 'read auth.ts'\n{}{}{held}",
        tool("read_file"),
        tool("write_file")
    ));
    project.json(&["guests/plain.wasm"]);
    assert_eq!(
        missed(&project),
        ["inferred tool_selected read_file", "inferred alternative_rejected write_file"]
    );
    assert_contains(&project.cli(&["trace", "last"]).stdout, "inferred");
    project.cli(&["replay", "last"]).exits(0);

    project.json(&["guests/native.wasm"]);
    let native = missed(&project);
    assert!(native.len() == 3 && native.iter().all(|it| it.starts_with("guest ")), "{native:?}");
}

#[test]
fn the_command_cannot_grant_the_weak_memories_of_the_tour() {
    let project = Project::example();
    project.cli(&["guests/intruder.wasm", "--grant", "write-memory"]).error(3);
}

#[test]
fn the_built_in_agent_gives_the_models_reasons() {
    let mut reply = calling(&[("lookup_policy", json!({ "topic": "refunds" }))]);
    reply["reasoning_content"] = json!("It is a question, so send_message won't do.");
    let run = Project::scripted(&format!("{SUPPORT}{OUTBOX}"), &[reply.clone(), saying("Done.")])
        .json(&[]);
    let said = |tool| json!({ "tool": tool, "why": reply["reasoning_content"] });
    assert_eq!(run.data("tool_selected"), [said("lookup_policy")]);
    assert_eq!(run.data("alternative_rejected")[0], said("send_message"));
}

#[tokio::test]
async fn the_built_in_agent_says_when_it_shortens_a_long_chat() {
    let mut replies: Vec<_> = (0..6)
        .map(|step| {
            calling(&[(
                "lookup_policy",
                json!({ "topic": format!("{step} {}", "x".repeat(1500)) }),
            )])
        })
        .map(|reply| completion(&reply, "tool_calls"))
        .collect();
    replies.push(completion(&saying("Done."), "stop"));
    let model = server::in_turn(replies).await;
    let agent = "goal = 'The goal.'\n[agent]\ncontext_tokens = 2000\n";
    let run = Project::new(&format!("{agent}{}{SUPPORT}", model_table(&model.uri())))
        .json(&[])
        .stops("success");
    assert!(!run.data("context_pruned").is_empty());
    let last = server::bodies(&model).await.pop().unwrap()["messages"].to_string();
    assert!(
        last.len() < 4 * 2000 + 1000 && last.contains("The goal.") && last.contains("5 xxx"),
        "{}",
        last.len()
    );
}
