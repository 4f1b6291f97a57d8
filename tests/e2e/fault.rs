//! Kills the host at seeded points of a run that sends messages and writes memory, and resumes it.
#![cfg(unix)]

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::time::Duration;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::support::*;

const MESSAGES: usize = 4;

#[test]
fn twenty_kills() {
    kill_and_resume(20, false);
}

#[test]
fn twenty_kills_of_a_tree() {
    kill_and_resume(20, true);
}

#[test]
#[ignore = "takes a few minutes"]
fn two_hundred_kills() {
    kill_and_resume(100, false);
    kill_and_resume(100, true);
}

fn kill_and_resume(kills: usize, delegates: bool) {
    let tools = format!("{OUTBOX}{ALLOW_WRITES}");
    let (project, orders) = (team::puppets(&tools, &tools), |round| orders(round, delegates));
    let mut random = ChaCha8Rng::seed_from_u64(5);
    let lines = project.cli(&["--goal", &orders(0)]).exits(0).stdout.lines().count();
    let mut found = BTreeMap::<String, usize>::new();

    for round in 1.. {
        // A line of the timeline picks the step, and a short delay picks a point inside it.
        let (line, delay) = (
            random.random_range(1..lines - 3),
            Duration::from_micros(random.random_range(0..12_000)),
        );
        let mut child = project.spawn(&["--goal", &orders(round)]);
        let mut timeline = BufReader::new(child.stdout.take().unwrap()).lines();
        assert_eq!(timeline.by_ref().take(line).count(), line);
        std::thread::sleep(delay);
        child.kill().unwrap();
        child.wait().unwrap();
        project.outlast_leases();

        let stored = project.json(&["trace", "last"]).exits(0);
        if stored.value()["stopReason"] == "success" {
            continue;
        }
        assert_eq!(stored.value()["stopReason"], "interrupted");
        let sent =
            |text: &Value| project.sent().iter().filter(|message| message["text"] == *text).count();
        let texts: Vec<Value> =
            (0..MESSAGES).map(|number| json!(format!("{round}/{number}"))).collect();
        assert!(
            texts.iter().map(sent).sum::<usize>() <= in_the_tree(&project, &stored, "tool_started"),
            "round {round}: an effect came before its record"
        );

        let mut run = project.json(&["resume", "last"]);
        let mut lost = None;
        let mut state = format!(
            "after {}",
            stored.events().last().map_or("the start", |event| event["type"].as_str().unwrap())
        );
        if let Some(doubt) = run.value()["waiting"].get(0) {
            let text = &doubt["arguments"]["text"];
            lost = (sent(text) == 0).then(|| text.clone());
            state = format!("in doubt, and {}", if lost.is_some() { "not sent" } else { "sent" });
            run = project.json(&[
                "resolve",
                "last",
                if lost.is_some() { "--not-happened" } else { "--happened" },
            ]);
        }
        let run = run.stops("success");

        assert_eq!(
            run.events()[..stored.events().len()],
            stored.events(),
            "round {round}: a stored event changed"
        );
        let entries = project.entries();
        for text in &texts {
            assert_eq!(
                sent(text),
                usize::from(lost.as_ref() != Some(text)),
                "round {round}: message {text}"
            );
            assert_eq!(
                entries.iter().filter(|entry| entry["text"] == *text).count(),
                1,
                "round {round}: entry {text}"
            );
        }
        assert_eq!(in_the_tree(&project, &run, "model_call"), 3);
        if project.postgres.is_none() {
            let database = project.sqlite();
            assert_eq!(
                database
                    .query_row("PRAGMA integrity_check", [], |row| row.get::<_, String>(0))
                    .unwrap(),
                "ok"
            );
            database
                .execute("INSERT INTO entry_words (entry_words) VALUES ('integrity-check')", [])
                .unwrap();
        }
        project.cli(&["replay", "last"]).exits(0);

        *found.entry(state).or_default() += 1;
        if found.values().sum::<usize>() == kills {
            break;
        }
    }
    println!("where the kills landed: {found:#?}");
}

fn in_the_tree(project: &Project, run: &Outcome, kind: &str) -> usize {
    project.count(&format!(
        "records JOIN runs ON key = run WHERE type = '{kind}' AND '{}' IN (id, root)",
        run.text("runId")
    )) as usize
}

/// Where it `delegates`, each of the two middle steps is a child's.
fn orders(round: usize, delegates: bool) -> String {
    let step = |number: usize| {
        let text = format!("{round}/{number}");
        let ask = if number < 3 { json!(["model", "x"]) } else { json!(["now"]) };
        let step = vec![ask, json!(["write", "episodic", "project", text]), send(&text)];
        if delegates && [1, 2].contains(&number) {
            vec![team::delegate(&step.into())]
        } else {
            step
        }
    };
    (0..MESSAGES).flat_map(step).collect::<Value>().to_string()
}
