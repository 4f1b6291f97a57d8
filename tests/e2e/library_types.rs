//! What an embedder can build and match on in Rust, with no files and no strings.

use std::sync::{Arc, Mutex};

use bulkhead::record::{Decision, Response};
use bulkhead::{
    Agent, AgentOptions, CallInfo, Continuation, Error, Host, Manifest, NativeTool, Record, Run,
    RunError, RunOptions, RunRef, StopReason, ToolStatus, Verdict, WaitKind,
};

use crate::support::*;

/// The puppet, with a native tool `pay` that is held for approval.
async fn paying(project: &Project) -> (Host, Agent, Arc<Mutex<Vec<CallInfo>>>) {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let kept = calls.clone();
    let pay = NativeTool::with_call_info("pay", "Pays.", json!({}), move |_, call| {
        kept.lock().unwrap().push(call);
        async { Ok("paid".to_owned()) }
    });
    let host = project.builder().tool(pay).build().unwrap();
    let agent = host.agent(AgentOptions::default()).await.unwrap();
    (host, agent, calls)
}

async fn held(host: &Host, agent: &Agent, tenant: &str) -> Run {
    let goal = json!([["call", "pay", {}], ["call", "pay", {}]]).to_string();
    let options = RunOptions::default().tenant(tenant).user("ana").thread("t").goal(goal);
    host.try_run(agent, options).await.unwrap()
}

#[tokio::test]
async fn a_native_tool_knows_whose_call_it_is_and_its_key() {
    let project = Project::puppet("");
    let (host, agent, calls) = paying(&project).await;
    let id = held(&host, &agent, "acme").await.run_id;
    for call in ["call_1", "call_2"] {
        host.proceed(&id, Continuation::approve().call(call)).await.unwrap();
    }
    let second = calls.lock().unwrap().remove(1);
    assert_eq!(
        json!([
            second.run_id,
            second.tenant,
            second.user,
            second.thread,
            second.call_id,
            second.idempotency_key
        ]),
        json!([id, "acme", "ana", "t", "call_2", format!("{id}-2")])
    );
}

#[tokio::test]
async fn another_tenants_run_is_not_there() {
    let project = Project::puppet("");
    let (host, agent, calls) = paying(&project).await;
    // The list of runs has such a name only masked.
    let id = held(&host, &agent, "one@example.com").await.run_id;
    for word in [Continuation::approve(), Continuation::cancel(), Continuation::resume()] {
        for (run, tenant) in [(&*id, "two@example.com"), ("last", "one@example.com"), (&id, "")] {
            let refused = host.try_proceed(run, word.clone().tenant(tenant)).await;
            assert!(matches!(refused, Err(RunError::NoSuchRun { .. })), "{refused:?}");
        }
    }
    assert_eq!(calls.lock().unwrap().len(), 0);
    host.try_proceed(&id, Continuation::approve().tenant("one@example.com")).await.unwrap();
    assert_eq!(calls.lock().unwrap().len(), 1);
}

#[tokio::test]
async fn a_refusal_has_a_variant_and_no_advice_for_the_command_line() {
    let project = Project::puppet("");
    let (host, agent, _) = paying(&project).await;
    let id = held(&host, &agent, "acme").await.run_id;
    host.proceed(&id, Continuation::approve()).await.unwrap();
    let say = async |word| host.try_proceed(&id, word).await.unwrap_err();
    let refusals = [
        host.try_agent(AgentOptions::default().revoke("model")).await.err().unwrap(),
        host.try_run(&agent, RunOptions::default()).await.unwrap_err(),
        say(Continuation::approve()).await,
        say(Continuation::approve().call("call_1")).await,
        say(Continuation::approve().call("call_9")).await,
        say(Continuation::answer("Yes.")).await,
    ];
    let [
        RunError::NotGranted { grants, .. },
        RunError::NoGoal,
        RunError::CallNotNamed { waiting, .. },
        RunError::AlreadyDecided { .. },
        RunError::NoSuchCall { .. },
        RunError::WaitsForSomethingElse { .. },
    ] = &refusals
    else {
        panic!("{refusals:?}")
    };
    assert_eq!(
        (&grants[..], &waiting[..]),
        (&["model".to_owned()][..], &[("call_2".to_owned(), WaitKind::Approval)][..])
    );
    for text in refusals.iter().map(RunError::to_string) {
        assert!(!text.contains("--") && !text.contains("`bulkhead"), "{text}");
    }
    assert!(
        matches!(refusals[3].clone().into(), Error::Conflict(why) if why.contains("`bulkhead approve`"))
    );
}

#[tokio::test]
async fn events_are_typed() {
    let project = Project::puppet("");
    let (host, agent, _) = paying(&project).await;
    let id = held(&host, &agent, "acme").await.run_id;
    let run = host.proceed(&id, Continuation::deny().by("bo")).await.unwrap();
    let records: Vec<Record> = run.events.iter().map(|it| it.record().unwrap()).collect();
    let has = |is_it: fn(&Record) -> bool| records.iter().any(is_it);
    assert!(has(
        |it| matches!(it, Record::Decision(Decision::Call { calls }) if calls[0].tool == "pay")
    ));
    assert!(has(
        |it| matches!(it, Record::Ruling(it) if it.verdict == Some(Verdict::ApprovalRequired))
    ));
    assert!(has(
        |it| matches!(it, Record::WaitEnded(it) if matches!(it.response, Response::Approval { approved: false, .. }))
    ));
    assert!(has(|it| matches!(it, Record::ToolResult(it) if it.status == ToolStatus::Refused)));
}

#[tokio::test]
async fn each_record_of_the_released_bundle_is_written_again_as_it_was() {
    let host = Project::new("").builder().build().unwrap();
    let bundle = RunRef::Bundle(repository().join("tests/fixtures/1/run.bundle"));
    let events = host.trace(&bundle).await.unwrap().events;
    assert!(events.len() > 10);
    for event in events {
        let record = event.record().unwrap();
        assert_eq!(
            (record.kind(), json!(record).to_string()),
            (event.kind, event.data().to_string())
        );
    }
}

#[tokio::test]
async fn a_manifest_is_built_in_code_and_checked_as_a_file_is() {
    let project = Project::bare();
    project.write(
        "script.json",
        json!([calling(&[("send_message", json!({ "to": "a", "text": "b" }))]), saying("done")])
            .to_string(),
    );
    let outbox = json!({ "component": "guests/outbox.wasm", "dirs": [{ "host": "outbox", "guest": "/outbox", "write": true }] });
    let manifest = Manifest::builder()
        .folder(project.path(""))
        .goal("Send.")
        .set("model.script", "script.json");
    let manifest = manifest.tool(outbox).verdict("send_message", Verdict::Allow).build().unwrap();
    let host = project.builder_of(manifest).build().unwrap();
    let agent = host.agent(AgentOptions::default()).await.unwrap();
    let run = host.run(&agent, RunOptions::default()).await.unwrap();
    assert_eq!((run.stop_reason, project.sent().len()), (Some(StopReason::Success), 1));

    for (wrong, cause) in [
        (Manifest::builder().set("limits.max_step", 1), "Did you mean `max_steps`?"),
        (Manifest::builder().goal("Go.").set("goal.inner", 1), "not a table"),
        (Manifest::builder().set("goal", ()), "such as a null"),
    ] {
        assert_contains(&wrong.build().unwrap_err(), cause);
    }
}
