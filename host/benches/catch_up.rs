//! How long `bulkhead approve` takes as a run grows to 100 approvals. Each is a new process, which
//! catches up on the whole run, syncs the approval, sends a message and blocks again.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

const APPROVALS: usize = 100;
const ROUNDS: usize = 5;

fn main() -> Result<()> {
    let rounds = (0..ROUNDS).map(|_| round()).collect::<Result<Vec<_>>>()?;
    let median = |pick: &dyn Fn(&[Duration]) -> Duration| {
        let mut times: Vec<Duration> = rounds.iter().map(|times| pick(times)).collect();
        times.sort();
        times[ROUNDS / 2]
    };
    for number in [1, APPROVALS / 2, APPROVALS] {
        println!("approval {number}: {:.1?}", median(&|times| times[number - 1]));
    }
    println!("all {APPROVALS}: {:.2?}", median(&|times| times[..APPROVALS].iter().sum()));
    println!("replay of the whole run: {:.1?}", median(&|times| times[APPROVALS]));
    Ok(())
}

/// The time of each approval, and then of a replay.
fn round() -> Result<Vec<Duration>> {
    let project = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let folder = project.path();
    write_project(folder)?;
    bulkhead(folder, &["run"], 4)?;
    let mut times = Vec::new();
    for number in 1..=APPROVALS {
        let exit = if number < APPROVALS { 4 } else { 0 };
        times.push(bulkhead(
            folder,
            &["approve", "last", "--call", &format!("call_{number}")],
            exit,
        )?);
    }
    times.push(bulkhead(folder, &["replay", "last"], 0)?);
    ensure!(std::fs::read_dir(folder.join("outbox"))?.count() == APPROVALS, "not all were sent");
    Ok(times)
}

fn write_project(folder: &Path) -> Result<()> {
    let send = |number: usize| {
        let arguments = json!({ "to": "ana@example.com", "text": format!("message {number}") });
        json!({ "tool_calls": [{ "function": { "name": "send_message", "arguments": arguments } }] })
    };
    let script: Value = (0..APPROVALS).map(send).chain([json!({ "content": "done" })]).collect();
    std::fs::write(folder.join("script.json"), script.to_string())?;
    std::fs::copy(
        concat!(env!("CARGO_MANIFEST_DIR"), "/../guests/outbox.wasm"),
        folder.join("outbox.wasm"),
    )?;
    let manifest = "goal = 'Send them all.'
        model.script = 'script.json'
        limits.max_steps = 200
        [[tools]]
        component = 'outbox.wasm'
        dirs = [{ host = 'outbox', guest = '/outbox', write = true }]";
    Ok(std::fs::write(folder.join("bulkhead.toml"), manifest)?)
}

fn bulkhead(folder: &Path, args: &[&str], exit: i32) -> Result<Duration> {
    let started = Instant::now();
    let output =
        Command::new(env!("CARGO_BIN_EXE_bulkhead")).current_dir(folder).args(args).output()?;
    let took = started.elapsed();
    ensure!(output.status.code() == Some(exit), "{args:?}: {output:?}");
    Ok(took)
}
