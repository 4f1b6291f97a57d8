//! How `bulkhead eval` does on outside data, and how long it takes over a long transcript.
//!
//! Usage: `cargo bench -p host --bench agreement -- [TAU_BENCH.json] [AGENTEVALS.jsonl]`

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

const AIRLINE_WRITES: [&str; 6] = [
    "book_reservation",
    "cancel_reservation",
    "update_reservation_flights",
    "update_reservation_baggages",
    "update_reservation_passengers",
    "send_certificate",
];
const CALLS: usize = 1000;

fn main() -> Result<()> {
    for path in std::env::args().skip(1).filter(|argument| !argument.starts_with('-')) {
        let text = std::fs::read_to_string(&path).with_context(|| path.clone())?;
        let cases = if text.starts_with('[') { tau_bench(&text)? } else { agentevals(&text)? };
        let (verdicts, _) = judge(cases.iter().map(|(case, _)| case.clone()).collect())?;
        let differing: Vec<&Value> = cases
            .iter()
            .zip(verdicts)
            .filter(|((_, theirs), ours)| theirs != ours)
            .map(|((case, _), _)| &case["caseId"])
            .collect();
        println!(
            "{path}: {} of {} agree. The others: {}",
            cases.len() - differing.len(),
            cases.len(),
            json!(differing)
        );
    }
    long_transcripts()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Each run's case, and whether it really solved its task.
fn tau_bench(text: &str) -> Result<Vec<(Value, bool)>> {
    let case = |run: &Value| {
        let calls: Value = items(&run["info"]["task"]["actions"])
            .map(|it| json!({ "name": it["name"], "args": it["kwargs"] }))
            .collect();
        let trajectory = json!({ "calls": calls, "mode": "unordered", "args": "partial", "tools": AIRLINE_WRITES, "outcome": "succeeded" });
        let id = format!("task {} trial {}", run["task_id"], run["trial"]);
        (
            json!({ "caseId": id, "transcript": run["traj"], "errorPattern": "^Error", "expected": { "trajectory": trajectory } }),
            run["reward"] == 1.0,
        )
    };
    Ok(items(&serde_json::from_str(text)?).map(case).collect())
}

/// A case for each pair of transcripts in each mode that the two share, and agentevals' verdict.
fn agentevals(text: &str) -> Result<Vec<(Value, bool)>> {
    let mut cases = Vec::new();
    for line in text.lines() {
        let pair: Value = serde_json::from_str(line)?;
        let mut calls = Vec::new();
        for call in items(&pair["reference"]).flat_map(|message| items(&message["tool_calls"])) {
            let args: Value =
                serde_json::from_str(call["function"]["arguments"].as_str().context("arguments")?)?;
            calls.push(json!({ "name": call["function"]["name"], "args": args }));
        }
        for (mode, args) in ["unordered", "subset", "superset"]
            .into_iter()
            .flat_map(|mode| [(mode, "exact"), (mode, "ignore")])
        {
            let id = format!(
                "{} {} {mode} {args}",
                pair["id"],
                pair["kind"].as_str().unwrap_or_default()
            );
            let expected = json!({ "trajectory": { "calls": calls, "mode": mode, "args": args } });
            cases.push((
                json!({ "caseId": id, "transcript": pair["outputs"], "expected": expected }),
                pair["verdicts"][mode][args] == true,
            ));
        }
    }
    Ok(cases)
}

fn long_transcripts() -> Result<()> {
    type Arguments = fn(usize) -> Value;
    let flags: Arguments = |count| (0..count / 50).map(|flag| (flag.to_string(), true)).collect();
    let shapes: [(&str, Arguments, Arguments, bool); 4] = [
        (
            "distinct calls, in reverse",
            |n| json!({ "n": n }),
            |n| json!({ "n": CALLS - 1 - n }),
            true,
        ),
        ("identical calls", |_| json!({ "n": 0 }), |_| json!({ "n": 0 }), true),
        (
            "calls where the first fit is wrong",
            |n| (0..(CALLS - 1 - n) / 50).map(|flag| (flag.to_string(), true)).collect(),
            flags,
            true,
        ),
        ("calls of which none match", |n| json!({ "n": n }), |n| json!({ "n": CALLS + n }), false),
    ];
    for (shape, made, expected, passes) in shapes {
        let turn = |n| {
            [
                json!({ "role": "assistant", "tool_calls": [{ "id": "a", "function": { "name": "search", "arguments": made(n) } }] }),
                json!({ "role": "tool", "tool_call_id": "a", "content": "ok" }),
            ]
        };
        let calls: Value =
            (0..CALLS).map(|n| json!({ "name": "search", "args": expected(n) })).collect();
        let trajectory = json!({ "calls": calls, "mode": "unordered", "args": "partial" });
        let case = json!({ "caseId": "long", "transcript": (0..CALLS).flat_map(turn).collect::<Value>(), "expected": { "trajectory": trajectory } });
        let (verdicts, took) = judge(vec![case])?;
        ensure!(verdicts == [passes], "{shape}: the wrong verdict");
        println!("{CALLS} {shape}: {took:.0?}");
    }
    Ok(())
}

/// Whether each case passes, and how long the whole command took.
fn judge(cases: Vec<Value>) -> Result<(Vec<bool>, Duration)> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("cases.json"), Value::from(cases).to_string())?;
    let started = Instant::now();
    let output = Command::new(env!("CARGO_BIN_EXE_bulkhead"))
        .current_dir(&folder)
        .args(["eval", "cases.json", "--json"])
        .output()?;
    let took = started.elapsed();
    let report: Value = serde_json::from_slice(&output.stdout)
        .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())?;
    ensure!(report["errors"] == 0, "some cases gave no verdict");
    Ok((items(&report["results"]).map(|result| result["status"] == "pass").collect(), took))
}
