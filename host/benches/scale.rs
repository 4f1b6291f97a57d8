//! Import and search with a million entries, and how search with embeddings grows.
//!
//! An entry is 20 words from a vocabulary of 50,000, with Zipf's frequencies, in a thread of 20. A
//! query is 6 of an entry's words, however common.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bulkhead::{Host, Manifest, Memory, MemoryFilter, Progress};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

const DIMENSIONS: usize = 384;

#[tokio::main]
async fn main() -> Result<()> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let host = open(&folder.path().join("lexical"), "")?;
    let small = import(&host, folder.path(), "small", 1000).await?;
    search("1,000 entries, alone", &small, 1000, 300).await?;
    let large = import(&host, folder.path(), "large", 1_000_000).await?;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    println!(
        "peak memory: {}",
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or("unknown").trim()
    );
    search("1,000,000 entries", &large, 1_000_000, 300).await?;
    search("1,000 entries, beside those", &small, 1000, 300).await?;

    let manifest =
        format!("[memory.embeddings]\nbase_url = '{}'\nname = 'random'", serve_vectors()?);
    let host = open(&folder.path().join("embedded"), &manifest)?;
    for size in [1000, 10_000, 100_000] {
        let memory = import(&host, folder.path(), &size.to_string(), size).await?;
        search(&format!("{size} entries, with embeddings"), &memory, size, 40).await?;
    }
    Ok(())
}

fn open(store: &Path, manifest: &str) -> Result<Host> {
    std::fs::write(store.with_extension("toml"), manifest)?;
    let builder = Host::builder(Manifest::load(store.with_extension("toml"))?).store(store);
    Ok(builder.observer(|it| assert!(!matches!(it, Progress::Warning(_)), "{it:?}")).build()?)
}

fn words(entry: u64) -> Vec<String> {
    let mut random = ChaCha8Rng::seed_from_u64(entry);
    (0..20).map(|_| format!("w{:.0}", 50_000_f64.powf(random.random()))).collect()
}

async fn import(host: &Host, folder: &Path, tenant: &str, size: u64) -> Result<Memory> {
    let path = folder.join("entries.jsonl");
    let mut file = BufWriter::new(File::create(&path)?);
    for entry in 0..size {
        let (id, thread) = (entry.to_string(), (entry / 20).to_string());
        writeln!(
            file,
            "{}",
            json!({ "id": id, "scope": "project", "thread": thread, "text": words(entry).join(" ") })
        )?;
    }
    file.flush()?;
    let (memory, started) = (host.memory(tenant).await?, Instant::now());
    ensure!(memory.import(path).await?.added as u64 == size, "not all were added");
    println!("import of {size}: {:.1?}", started.elapsed());
    Ok(memory)
}

async fn search(title: &str, memory: &Memory, size: u64, queries: u64) -> Result<()> {
    let (mut filter, mut times, mut found) = (MemoryFilter::default(), Vec::new(), 0);
    filter.limit = Some(10);
    for entry in (0..queries).map(|query| query * size / queries) {
        let (query, started) = (words(entry)[..6].join(" "), Instant::now());
        let results = memory.search(&query, &filter).await?;
        times.push(started.elapsed());
        found += u32::from(results.iter().any(|it| it.id == entry.to_string()));
    }
    times.sort();
    let (median, p95) = (times[times.len() / 2], times[times.len() * 95 / 100]);
    println!(
        "search in {title}: median {median:.1?}, p95 {p95:.1?}; found its entry {found} times in {queries}"
    );
    Ok(())
}

/// An endpoint on loopback that gives each text a random vector of its own, so that the times are the host's.
fn serve_vectors() -> Result<String> {
    fn answer(mut stream: std::net::TcpStream) -> Result<()> {
        let mut reader = BufReader::new(&stream);
        let headers: Vec<String> = reader
            .by_ref()
            .lines()
            .map_while(|line| line.ok().filter(|it| !it.is_empty()))
            .collect();
        let length = headers
            .iter()
            .find_map(|it| it.strip_prefix("content-length: "))
            .context("no length")?;
        let request: Value = serde_json::from_reader(reader.take(length.parse()?))?;
        let vector = |text: &Value| {
            let mut random =
                ChaCha8Rng::from_seed(blake3::hash(text.to_string().as_bytes()).into());
            json!({ "embedding": (0..DIMENSIONS).map(|_| random.random::<i8>()).collect::<Value>() })
        };
        let data: Value =
            request["input"].as_array().context("no input")?.iter().map(vector).collect();
        Ok(stream.write_all(
            format!("HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{}", json!({ "data": data }))
                .as_bytes(),
        )?)
    }

    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://{}", listener.local_addr()?);
    std::thread::spawn(move || listener.incoming().try_for_each(|stream| answer(stream?)));
    Ok(url)
}
