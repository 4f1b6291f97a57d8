//! A host that runs one component often uses its memory again. No run can tell.

use bulkhead::{AgentOptions, Limit, Run, RunOptions, StopReason};
use tokio::sync::Barrier;

use crate::support::*;

/// More than come before the pool is used, and than it has slots.
const RUNS: usize = 60;

fn source(name: &str) -> String {
    std::fs::read_to_string(repository().join(format!("tests/guests/wat/{name}.wat"))).unwrap()
}

async fn runs_of(wat: &str, limits: &str) -> Vec<Run> {
    let project =
        Project::new(&format!("goal = 'x'\n[agent]\ncomponent = 'guest.wasm'\n[limits]\n{limits}"));
    project.write_wat("guest.wasm", wat);
    let host = project.builder().build().unwrap();
    let agent = host.agent(AgentOptions::default()).await.unwrap();
    let mut runs = Vec::new();
    for _ in 0..RUNS {
        runs.push(host.run(&agent, RunOptions::default()).await.unwrap());
    }
    runs
}

#[tokio::test]
async fn no_run_finds_what_an_earlier_one_left_in_memory() {
    let stains = source("agent").replace("unreachable", &source("stain"));
    for run in runs_of(&stains, "").await {
        assert_contains(&run.why.unwrap(), "unreachable");
    }
}

#[tokio::test]
async fn limits_are_the_same_in_every_run() {
    for (guest, limits, limit) in [
        ("growing-table", "", Limit::TableElements),
        ("growing-table", "max_table_elements = 200000\ncpu_s = 1", Limit::TableElements),
        ("many-memories", "", Limit::Memory),
        ("spinning-start", "cpu_s = 0.001", Limit::Cpu),
    ] {
        for run in runs_of(&source("agent").replace(";; MISCHIEF", &source(guest)), limits).await {
            assert_eq!(run.limit, Some(limit), "{guest} with {limits}");
        }
    }
}

#[tokio::test]
async fn more_runs_than_the_pool_has_slots_go_on_at_once() {
    let all_there = std::sync::Arc::new(Barrier::new(RUNS));
    let meet = bulkhead::NativeTool::new("meet", "", json!({}), move |_: Value| {
        let all_there = all_there.clone();
        async move { Ok(all_there.wait().await.is_leader().to_string()) }
    });
    let project = Project::puppet("");
    let host =
        project.builder().tool(meet.side_effect(bulkhead::SideEffect::Read)).build().unwrap();
    let agent = host.agent(AgentOptions::default()).await.unwrap();

    let start = |_| {
        let (host, agent) = (host.clone(), agent.clone());
        let options = RunOptions::default().goal(json!([["call", "meet", {}]]).to_string());
        async move { host.run(&agent, options).await.unwrap() }
    };
    for run in (0..RUNS).map(start).collect::<tokio::task::JoinSet<_>>().join_all().await {
        assert_eq!(run.stop_reason, Some(StopReason::Success), "{:?}", run.why);
    }
}

#[test]
fn the_cache_drops_its_own_files_after_a_month_of_no_use() {
    let project = Project::bare().with_variable("BULKHEAD_CACHE_DIR", "cache");
    let (folder, name) = ("a".repeat(16), "b".repeat(64));
    let files = [
        (format!("cache/{folder}/{name}.cwasm"), 31),
        (format!("cache/{folder}/{name}.json"), 29),
        (format!("cache/{folder}/notes.json"), 31),
        (format!("cache/{folder}/{name}.jpg"), 31),
        (format!("cache/mine/{name}.json"), 31),
    ];
    for (path, days) in &files {
        project.write(path, "");
        let then = std::time::SystemTime::now() - std::time::Duration::from_hours(days * 24);
        let times = std::fs::FileTimes::new().set_accessed(then).set_modified(then);
        std::fs::File::open(project.path(path)).unwrap().set_times(times).unwrap();
    }
    #[cfg(unix)]
    std::os::unix::fs::symlink("mine", project.path("cache/cccccccccccccccc")).unwrap();
    project.write_wat("new.wasm", "(component)");
    project.cli(&["inspect", "new.wasm"]).exits(0);
    assert_eq!(
        files.map(|(path, _)| project.path(&path).exists()),
        [false, true, true, true, true]
    );
}
