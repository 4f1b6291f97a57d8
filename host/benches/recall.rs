//! Recall at 10 on LoCoMo, through the public search.
//!
//! Usage: `cargo bench -p host --bench recall -- LOCOMO.json [EMBEDDINGS_BASE_URL [RERANK_BASE_URL]]`.
//! `BULKHEAD_STORE` may name an empty store.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use bulkhead::{Host, Manifest, MemoryFilter, Progress};
use regex::Regex;
use serde_json::{Value, json};

#[tokio::main]
async fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).filter(|it| !it.starts_with('-'));
    let Some(path) = arguments.next() else {
        println!("recall: give the path of LoCoMo's JSON");
        return Ok(());
    };
    let folder = tempfile::tempdir()?;
    let table = |(name, url)| format!("[memory.{name}]\nbase_url = '{url}'\nname = 'default'\n");
    let models: String = ["embeddings", "rerank"].into_iter().zip(arguments).map(table).collect();
    std::fs::write(folder.path().join("bulkhead.toml"), models)?;
    let host = Host::builder(Manifest::load(folder.path().join("bulkhead.toml"))?)
        .store(
            std::env::var_os("BULKHEAD_STORE")
                .map_or_else(|| folder.path().join("store"), Into::into),
        )
        // A figure for embeddings must not come from a search that fell back to words.
        .observer(|progress| assert!(!matches!(progress, Progress::Warning(_)), "{progress:?}"))
        .build()?;

    let (mut filter, evidence_id) = (MemoryFilter::default(), Regex::new(r"D:?(\d+):(\d+)")?);
    filter.limit = Some(10);
    let (mut total, mut questions) = (0.0, 0_u32);
    for sample in items(&serde_json::from_str(&std::fs::read_to_string(path)?)?) {
        let (memory, file) =
            (host.memory(text(&sample["sample_id"])).await?, folder.path().join("turns.json"));
        std::fs::write(&file, turns(&sample["conversation"])?.to_string())?;
        memory.import(file).await?;
        for question in items(&sample["qa"]).filter(|it| it["category"] != 5) {
            let listed = question["evidence"].to_string();
            let evidence: BTreeSet<String> = evidence_id
                .captures_iter(&listed)
                .map(|id| format!("D{}:{}", &id[1], id[2].trim_start_matches('0')))
                .collect();
            if !evidence.is_empty() {
                let found = memory.search(text(&question["question"]), &filter).await?;
                let hits = u32::try_from(
                    found.iter().filter(|entry| evidence.contains(&entry.id)).count(),
                )?;
                total += f64::from(hits) / f64::from(u32::try_from(evidence.len())?);
                questions += 1;
            }
        }
    }
    println!(
        "recall at 10: {:.1}, over {questions} questions",
        100.0 * total / f64::from(questions)
    );
    Ok(())
}

/// One entry for each turn, with its session as the thread.
fn turns(conversation: &Value) -> Result<Value> {
    let sessions = conversation.as_object().context("no conversation")?.iter();
    let entries = sessions.flat_map(|(session, turns)| {
        let date = text(&conversation[format!("{session}_date_time")]);
        items(turns).map(move |turn| {
            let [speaker, said, caption] = ["speaker", "text", "blip_caption"].map(|key| text(&turn[key]));
            json!({ "id": turn["dia_id"], "scope": "project", "thread": session, "text": format!("{date} {speaker}: {said} {caption}") })
        })
    });
    Ok(entries.collect())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
