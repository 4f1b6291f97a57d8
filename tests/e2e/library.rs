//! The host as an embedder uses it.

use std::sync::{Arc, Mutex};

use bulkhead::wasmtime::{self, component::ComponentType, component::Lower};
use bulkhead::{
    Agent, AgentOptions, Binding, Capability, Continuation, Error, Host, NativeTool, Progress,
    RunOptions, RunRef, StopReason,
};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn many_runs_share_one_host_and_stream_their_events() {
    let project = Project::example();
    let streamed = Arc::new(Mutex::new(Vec::new()));
    let sink = streamed.clone();
    let observer = move |progress: Progress| {
        if let Progress::Event(event) = progress {
            sink.lock().unwrap().push((event.run_id.clone(), event.seq));
        }
    };
    let host = project.builder().observer(observer).build().unwrap();
    let agent = host.agent(AgentOptions::default()).await.unwrap();

    let mut runs = tokio::task::JoinSet::new();
    for number in 0..20 {
        let (host, agent) = (host.clone(), agent.clone());
        runs.spawn(async move {
            host.run(&agent, RunOptions::default().goal(format!("goal {number}"))).await.unwrap()
        });
    }
    for run in runs.join_all().await {
        assert_eq!(run.stop_reason, Some(StopReason::Success));
        let stored = host.trace(&RunRef::Stored(run.run_id.clone())).await.unwrap();
        let seen: Vec<u32> = streamed
            .lock()
            .unwrap()
            .iter()
            .filter(|(id, _)| *id == run.run_id)
            .map(|(_, seq)| *seq)
            .collect();
        assert_eq!(seen, stored.events.iter().map(|event| event.seq).collect::<Vec<_>>());
    }
    assert_eq!(host.runs(bulkhead::RunFilter::default()).await.unwrap().len(), 20);
}

/// The same guest, with its import of `write-working` renamed to one of the embedder's.
fn with_notes_guest() -> Project {
    let project = Project::example();
    let mut bytes = std::fs::read(project.path("guests/tiers.wasm")).unwrap();
    let (theirs, ours) = (b"bulkhead:agent/write-working", b"examples:notes/scratch-notes");
    while let Some(at) = bytes.windows(theirs.len()).position(|window| window == theirs) {
        bytes[at..at + ours.len()].copy_from_slice(ours);
    }
    project.write("notes.wasm", bytes);
    project
}

#[derive(ComponentType, Lower, serde::Serialize, serde::Deserialize)]
#[component(variant)]
enum WriteError {
    #[component(name = "blank")]
    Blank,
    #[component(name = "no-user")]
    NoUser,
    #[component(name = "out-of-scope")]
    OutOfScope(String),
}

/// A host whose journalled capability counts its calls, and never returns if it `hangs`.
async fn with_journalled_notes(project: &Project, hangs: bool) -> (Host, Agent, Arc<Mutex<u32>>) {
    let calls = Arc::new(Mutex::new(0));
    let counted = calls.clone();
    let capability = Capability::journalled(
        "examples:notes/scratch-notes@0.2.0",
        "keep notes",
        move |interface| {
            let counted = counted.clone();
            interface.function("write", move |_, (_,): (String,)| {
                *counted.lock().unwrap() += 1;
                async move {
                    if hangs {
                        std::future::pending::<()>().await;
                    }
                    (Ok::<_, WriteError>("note of plum-orchard-4711".to_owned()),)
                }
            })
        },
    );
    let host = project
        .builder()
        .capability(capability)
        .secret("KEY", "plum-orchard-4711")
        .build()
        .unwrap();
    let agent = host
        .agent(AgentOptions::default().component(project.path("notes.wasm")).grant("scratch-notes"))
        .await
        .unwrap();
    (host, agent, calls)
}

#[tokio::test]
async fn a_journalled_capability_is_scrubbed_and_is_not_called_in_a_replay() {
    let project = with_notes_guest();
    let (host, agent, calls) = with_journalled_notes(&project, false).await;
    let run = host.run(&agent, RunOptions::default()).await.unwrap();
    assert_eq!(
        project.json(&["trace", "last"]).data("capability_call")[0]["result"],
        json!([{ "Ok": "note of [redacted]" }])
    );
    assert!(host.replay(&RunRef::Stored(run.run_id)).await.unwrap().identical);
    assert_eq!(*calls.lock().unwrap(), 1);
}

#[tokio::test]
async fn a_journalled_capability_that_writes_starts_at_most_once() {
    let project = with_notes_guest();
    let (host, agent, calls) = with_journalled_notes(&project, true).await;
    let interrupt = async {
        while *calls.lock().unwrap() == 0 {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
        host.interrupt();
    };
    let (run, ()) = tokio::join!(host.run(&agent, RunOptions::default()), interrupt);

    let (host, _, calls) = with_journalled_notes(&project, false).await;
    let run = host.proceed(&run.unwrap().run_id, Continuation::resume()).await.unwrap();
    assert_contains(&run.why.unwrap(), "is not called twice");
    assert_eq!(*calls.lock().unwrap(), 0);
}

#[tokio::test]
async fn an_embedder_adds_a_capability_that_is_granted_like_any_other() {
    let project = with_notes_guest();

    let notes = Arc::new(Mutex::new(Vec::new()));
    let kept = notes.clone();
    let capability = Capability::new("examples:notes/scratch-notes", "keep notes", move |linker| {
        use bulkhead::wasmtime::component::Val;
        let kept = kept.clone();
        linker.instance("examples:notes/scratch-notes@0.2.0")?.func_new(
            "write",
            move |store, _, text, result| {
                kept.lock()
                    .unwrap()
                    .push((store.data().run_id().unwrap().to_owned(), text[0].clone()));
                result[0] = Val::Result(Ok(Some(Box::new(Val::String("note".into())))));
                Ok(())
            },
        )
    });
    let host = project.builder().capability(capability).build().unwrap();
    let options = AgentOptions::default().component(project.path("notes.wasm"));
    assert!(
        matches!(host.agent(options.clone()).await, Err(Error::NotGranted(message)) if message.contains("--grant scratch-notes"))
    );

    let agent = host.agent(options.grant("scratch-notes")).await.unwrap();
    let run = host.run(&agent, RunOptions::default()).await.unwrap();
    let replayed = host.replay(&RunRef::Stored(run.run_id.clone())).await;
    assert_contains(&replayed.unwrap_err(), "imports the capability `scratch-notes`");
    assert_eq!(notes.lock().unwrap().iter().map(|(id, _)| id).collect::<Vec<_>>(), [&run.run_id]);
    assert_contains(
        &project.cli(&["notes.wasm", "--grant", "scratch-notes"]).error(2),
        "unknown grant",
    );
}

#[tokio::test]
async fn a_native_tool_passes_through_the_schema_the_binding_and_policy() {
    let project = Project::puppet("");
    let calls = Arc::new(Mutex::new(Vec::new()));
    let kept = calls.clone();
    let schema =
        json!({ "type": "object", "properties": { "amount": { "type": "number" }, "to": {} } });
    let pay = NativeTool::new("pay", "Pays.", schema, move |arguments| {
        kept.lock().unwrap().push(arguments);
        async { Ok("paid".to_owned()) }
    });
    let host = project.builder().tool(pay.bind("to", Binding::User)).build().unwrap();
    let agent = host.agent(AgentOptions::default()).await.unwrap();
    let goal = json!([["call", "pay", { "amount": "all" }], ["call", "pay", { "amount": 5, "to": "bob" }]]);
    let run =
        host.run(&agent, RunOptions::default().user("ana").goal(goal.to_string())).await.unwrap();
    assert_eq!((run.stop_reason, calls.lock().unwrap().len()), (Some(StopReason::Blocked), 0));

    let run = host.proceed(&run.run_id, Continuation::approve()).await.unwrap();
    assert_contains(&run.answer.unwrap(), "paid");
    assert_eq!(*calls.lock().unwrap(), [json!({ "amount": 5, "to": "ana" })]);
    project.cli(&["replay", "last"]).exits(0);
}

#[tokio::test]
async fn a_run_of_which_nothing_could_be_stored_is_an_error() {
    let project = Project::example().on_sqlite();
    let host = project.builder().build().unwrap();
    let agent = host.agent(AgentOptions::default()).await.unwrap();
    host.run(&agent, RunOptions::default()).await.unwrap();

    let fault =
        "CREATE TRIGGER fault BEFORE INSERT ON records BEGIN SELECT RAISE(FAIL, 'no room'); END";
    project.sqlite().execute_batch(fault).unwrap();
    let outcome = host.run(&agent, RunOptions::default()).await;
    assert!(matches!(outcome, Err(Error::Host(why)) if why.contains("no room")));
    assert_eq!(project.runs().len(), 1);
}

#[tokio::test]
async fn a_users_run_is_stored_before_its_agent_starts_so_that_forgetting_finds_it() {
    let (project, found) = (with_notes_guest().on_sqlite(), Arc::new(Mutex::new(Vec::new())));
    // This kind of capability makes no commit, so it sees just what was stored before the agent started.
    let (file, seen) = (project.path(".bulkhead/bulkhead.db"), found.clone());
    let capability = Capability::new("examples:notes/scratch-notes", "keep notes", move |linker| {
        let (file, seen) = (file.clone(), seen.clone());
        linker.instance("examples:notes/scratch-notes@0.2.0")?.func_wrap(
            "write",
            move |_, _: (String,)| {
                let sql = "SELECT user, records FROM runs";
                let run =
                    rusqlite::Connection::open(&file)?.query_row(sql, [], |row| row.try_into());
                seen.lock().unwrap().push(run.ok());
                Ok((Ok::<_, WriteError>(String::new()),))
            },
        )
    });
    let host = project.builder().capability(capability).build().unwrap();
    let options =
        AgentOptions::default().component(project.path("notes.wasm")).grant("scratch-notes");
    let agent = host.agent(options).await.unwrap();
    host.run(&agent, RunOptions::default().user("ana")).await.unwrap();
    assert_eq!(*found.lock().unwrap(), [Some(("ana".to_owned(), 1_u32))]);
}
