//! `baseline MANIFEST STORE RUNS`: the time and memory of runs through the library, one after the
//! other, each committed before it returns. `benchmarks/run.sh` sets it beside the peers.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bulkhead::{AgentOptions, EventType, Host, Manifest, Run, RunFilter, RunOptions, RunRef};
use serde_json::json;

const WARM_UP: u32 = 20;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    let [manifest, store, runs] = &args[..] else {
        println!("benchmarks/run.sh runs this one");
        return Ok(());
    };
    let runs: u32 = runs.parse()?;
    let host = Host::builder(Manifest::load(manifest)?).store(store).build()?;
    let agent = host.agent(AgentOptions::default()).await?;
    let mut last = host.run(&agent, RunOptions::default()).await?;
    let (answer, events) = (last.answer.clone(), last.events.len());
    for _ in 1..WARM_UP {
        host.run(&agent, RunOptions::default()).await?;
    }

    let (started, mut at_a_tenth) = (Instant::now(), None);
    for done in 0..runs {
        last = host.run(&agent, RunOptions::default()).await?;
        ensure!(
            last.answer == answer && last.events.len() == events,
            "run {} went otherwise",
            last.run_id
        );
        if done == runs / 10 {
            at_a_tenth = megabytes("VmRSS:");
        }
    }
    let per_run = started.elapsed().as_secs_f64() * 1e3 / f64::from(runs);
    let (at_the_end, peak) = (megabytes("VmRSS:"), megabytes("VmHWM:"));

    // Through a connection of its own, which sees only what was committed.
    let reader = Host::builder(Manifest::default()).store(store).build()?;
    check(&reader.trace(&RunRef::Stored(last.run_id)).await?)?;
    let mut filter = RunFilter::default();
    (filter.stop_reason, filter.limit) = (last.stop_reason, Some(100));
    let mut stored = 0;
    while let page @ [.., oldest] = &reader.runs(filter.clone()).await?[..] {
        (stored, filter.before) = (stored + page.len(), Some(oldest.run_id.clone()));
    }
    ensure!(stored >= (runs + WARM_UP) as usize, "runs are missing from the store");
    println!(
        "{}",
        json!({ "runs": runs, "perRunMs": per_run, "peakMb": peak, "residentMbAtATenth": at_a_tenth, "residentMbAtTheEnd": at_the_end })
    );
    Ok(())
}

fn check(run: &Run) -> Result<()> {
    let data = |kind| {
        run.events.iter().find(|event| event.kind == kind).map(bulkhead::Event::data).context(kind)
    };
    ensure!(run.answer.is_some(), "the run has no answer: {:?}", run.why);
    ensure!(
        data(EventType::ContextBuilt)?["memoryRefs"][2].is_string(),
        "it did not read three entries"
    );
    ensure!(data(EventType::ToolResult)?["status"] == "ok", "its tool failed");
    Ok(())
}

/// Linux alone reports it.
fn megabytes(field: &str) -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib: f64 = status.split_once(field)?.1.split_whitespace().next()?.parse().ok()?;
    Some(kib / 1024.0)
}
