//! A store that is full, locked or removed is noticed, and what is acknowledged is true.

use crate::support::api::*;
use crate::support::server::HeldModel;
use crate::support::*;

#[cfg(target_os = "linux")]
#[tokio::test]
async fn after_a_full_disk_the_run_and_its_thread_go_on_with_no_restart() {
    let model = HeldModel::start();
    let project = on(&model).on_sqlite();
    let api = Served::api_after(&project, "trap '' XFSZ", &[]);
    let turn = json!({ "goal": "Hello.", "user": "ana", "thread": "t" });
    let first = tokio::spawn(ask(api.post("/v1/runs", &turn), 200));
    until(api.get("/v1/runs"), |_, _| model.requests() == 1).await;
    api.limit_files_to(Some(1));
    model.release();
    let first = first.await.unwrap();
    assert_eq!(first["stopReason"], "interrupted");
    ask(api.get("/healthz"), 503).await;

    api.limit_files_to(None);
    until(api.get("/healthz"), |status, _| status == 200).await;
    until_it_is(&api, &path_of(&first), "success").await;
    assert_eq!(ask(api.post("/v1/runs", &turn), 200).await["stopReason"], "success");
}

#[tokio::test]
async fn a_removed_store_acknowledges_nothing() {
    for file in [".bulkhead/bulkhead.db", ".bulkhead/bulkhead.db-wal"] {
        let project = Project::puppet("").on_sqlite();
        let api = Served::api(&project, &[]);
        ask(api.post("/v1/runs", &orders(&json!([]))), 200).await;
        std::fs::remove_file(project.path(file)).unwrap();
        assert_contains(&ask(api.post("/v1/runs", &orders(&json!([]))), 503).await, "removed");
        ask(api.get("/healthz"), 503).await;
    }
}

#[tokio::test]
async fn a_locked_store_is_read_as_usual_and_holds_no_run_past_its_time() {
    let project = Project::puppet("[limits]\ntimeout_s = 2").on_sqlite();
    let api = Served::api(&project, &[]);
    let run = ask(api.post("/v1/runs", &orders(&json!([]))), 200).await;
    let other = project.sqlite();
    other.execute_batch("BEGIN IMMEDIATE").unwrap();
    // Not before the lock is let go, if it waited behind the write.
    let reads = async {
        ask(api.get("/healthz"), 503).await;
        assert_eq!(ask(api.get(&path_of(&run)), 200).await, run);
    };
    let (refused, ()) = tokio::join!(ask(api.post("/v1/runs", &orders(&json!([]))), 503), reads);
    assert_contains(&refused, "locked");
    assert_eq!(project.runs().len(), 1);

    drop(other);
    until(api.get("/healthz"), |status, _| status == 200).await;
    assert_eq!(project.runs().len(), 1);
}

#[tokio::test]
async fn an_approval_that_is_answered_with_an_error_is_not_stored() {
    let project = Project::puppet(OUTBOX).on_sqlite();
    let api = Served::api(&project, &["--drain", "0"]);
    let run = ask(api.post("/v1/runs", &orders(&json!([send("hi")]))), 200).await;
    let other = project.sqlite();
    other.execute_batch("BEGIN IMMEDIATE").unwrap();
    let stop = async {
        // It has waited behind the approval.
        ask(api.get("/healthz"), 503).await;
        api.terminate();
    };
    tokio::join!(ask(api.post(&route(&run, "approve"), &json!({})), 503), stop);
    drop(other);
    api.exit_code();
    assert_eq!(project.json(&["trace", "last"]).data("approval_decided").len(), 0);
}

/// Only root can make a file that is another user's. For anyone else there is nothing to test.
#[cfg(target_os = "linux")]
#[test]
fn what_a_killed_root_process_left_holds_up_no_turn_of_the_stores_own_user() {
    use std::os::unix::fs::{MetadataExt, chown};
    use std::os::unix::process::CommandExt;

    const NOBODY: u32 = 65534;
    if !rustix::process::geteuid().is_root() {
        return;
    }
    let model = HeldModel::start();
    let project = on(&model).on_sqlite();
    std::fs::copy(env!("CARGO_BIN_EXE_bulkhead-e2e"), project.path("bulkhead")).unwrap();
    std::fs::create_dir(project.path(".bulkhead")).unwrap();
    for folder in ["", ".bulkhead"] {
        chown(project.path(folder), Some(NOBODY), Some(NOBODY)).unwrap();
    }
    let turn = ["--json", "--goal", "Hello.", "--thread", "t"];
    let mut as_root = project.spawn(&turn);
    wait_until(|| model.requests() == 1);
    as_root.kill().and_then(|()| as_root.wait()).unwrap();
    for file in project.path(".bulkhead/holders").read_dir().unwrap().map(|it| it.unwrap().path()) {
        assert_eq!(file.metadata().unwrap().uid(), NOBODY);
        // As the first release left it.
        chown(file, Some(0), Some(0)).unwrap();
    }

    model.release();
    let mut as_owner = project.program("./bulkhead");
    as_owner.args(turn).uid(NOBODY).gid(NOBODY).env("BULKHEAD_CACHE_DIR", "cache");
    Outcome::of(as_owner.spawn().unwrap()).stops("success");
}

#[test]
fn a_command_that_expects_a_store_says_when_it_makes_one() {
    let project = Project::puppet("");
    let list = || project.cli(&["memory", "list", "--store", "mistyped"]).exits(0).stderr;
    assert_contains(&list(), "there is no store in mistyped");
    assert_eq!(list(), "");
}

#[tokio::test]
async fn a_call_over_mcp_that_the_store_fails_is_in_the_log() {
    let project = Project::new(SUPPORT).on_sqlite();
    let api = Served::api_after(&project, "exec 2>log.txt", &[]);
    std::fs::remove_file(project.path(".bulkhead/bulkhead.db")).unwrap();
    let call = json!({ "name": "lookup_policy", "arguments": { "topic": "refunds" } });
    assert_eq!(client::Client::with(&api, TOKEN).mcp("/mcp?user=ana", call).await["isError"], true);
    wait_until(|| project.read("log.txt").contains("a request failed"));
}
