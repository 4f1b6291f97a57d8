//! `baseline MANIFEST STORE RUNS [USER]`: the time and memory of runs through the library, one after
//! the other, each committed before it returns. `benchmarks/run.sh` sets it beside the peers.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bulkhead::{AgentOptions, EventType, Host, Manifest, Run, RunFilter, RunOptions, RunRef};
use serde_json::json;

const WARM_UP: u32 = 20;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    let [manifest, store, runs, user @ ..] = &args[..] else {
        println!("benchmarks/run.sh runs this one");
        return Ok(());
    };
    let runs: u32 = runs.parse()?;
    let options = user.iter().fold(RunOptions::default(), RunOptions::user);
    let host = Host::builder(Manifest::load(manifest)?).store(store).build()?;
    let agent = host.agent(AgentOptions::default()).await?;
    let mut last = host.run(&agent, options.clone()).await?;
    let (answer, events) = (last.answer.clone(), last.events.len());
    for _ in 1..WARM_UP {
        host.run(&agent, options.clone()).await?;
    }

    // Filled now, so that it adds nothing to the memory that is measured later.
    let (mut times, mut at_a_tenth) = (vec![f32::NAN; runs as usize], None);
    for (done, time) in (0..).zip(&mut times) {
        let started = Instant::now();
        last = host.run(&agent, options.clone()).await?;
        *time = started.elapsed().as_secs_f32() * 1e3;
        ensure!(
            last.answer == answer && last.events.len() == events,
            "run {} went otherwise",
            last.run_id
        );
        if done == runs / 10 {
            at_a_tenth = megabytes("VmRSS:");
        }
    }
    let (at_the_end, peak) = (megabytes("VmRSS:"), megabytes("VmHWM:"));
    times.sort_unstable_by(f32::total_cmp);
    let median = times.get(times.len() / 2).context("RUNS is 0")?;
    let mean = times.iter().copied().map(f64::from).sum::<f64>() / f64::from(runs);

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
        json!({ "runs": runs, "perRunMs": median, "meanMs": mean, "peakMb": peak, "residentMbAtATenth": at_a_tenth, "residentMbAtTheEnd": at_the_end })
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
