//! Import and search with a million entries, how search with embeddings grows, and syncing a large folder.
//!
//! Usage: `cargo bench -p host --bench scale -- [words] [vectors] [folder]`. With none, it does all three.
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
const CLUSTERS: u64 = 100;

#[tokio::main]
async fn main() -> Result<()> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let parts = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect::<Vec<_>>();
    let wants = |part: &str| parts.is_empty() || parts.iter().any(|it| it == part);
    if wants("words") {
        by_words(folder.path()).await?;
    }
    if wants("vectors") {
        by_vectors(folder.path()).await?;
    }
    if wants("folder") {
        sync(folder.path()).await?;
    }
    Ok(())
}

async fn by_words(folder: &Path) -> Result<()> {
    let host = open(&folder.join("lexical"), "")?;
    let small = import(&host, folder, "small", 1000, 20).await?;
    search("1,000 entries, alone", &small, 1000, 300).await?;
    let large = import(&host, folder, "large", 1_000_000, 20).await?;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    println!(
        "peak memory: {}",
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or("unknown").trim()
    );
    search("1,000,000 entries", &large, 1_000_000, 300).await?;
    search("1,000 entries, beside those", &small, 1000, 300).await
}

async fn by_vectors(folder: &Path) -> Result<()> {
    let manifest =
        format!("[memory.embeddings]\nbase_url = '{}'\nname = 'random'", serve_vectors()?);
    let host = open(&folder.join("embedded"), &manifest)?;
    for size in [1000, 10_000, 100_000] {
        let memory = import(&host, folder, &size.to_string(), size, 20).await?;
        search(&format!("{size} entries, with embeddings"), &memory, size, 200).await?;
    }
    let anew = open(&folder.join("embedded"), &manifest)?.memory("100000").await?;
    search("100000 entries, the first of a new host", &anew, 100_000, 1).await?;
    for size in [100_000, 1000] {
        let memory = import(&host, folder, &format!("{size} apart"), size, 1).await?;
        against_exact(&memory, size).await?;
    }
    Ok(())
}

/// No entry has a neighbour or a word of these queries, so the order is the vectors' alone.
async fn against_exact(memory: &Memory, size: u64) -> Result<()> {
    let unit = |text: &str| {
        let numbers = vector(text).into_iter().map(f32::from).collect::<Vec<_>>();
        let length = numbers.iter().map(|it| it * it).sum::<f32>().sqrt();
        numbers.into_iter().map(|it| it / length).collect::<Vec<_>>()
    };
    let all = (0..size)
        .map(|entry| (entry.to_string(), unit(&words(entry).join(" "))))
        .collect::<Vec<_>>();
    let (mut filter, mut found) = (MemoryFilter::default(), 0);
    filter.limit = Some(10);
    for query in (0..100).map(|it| format!("q{it}")) {
        let asked = unit(&query);
        let cosine = |other: &[f32]| other.iter().zip(&asked).map(|(a, b)| a * b).sum::<f32>();
        let mut exact = all.iter().map(|(id, other)| (id, cosine(other))).collect::<Vec<_>>();
        exact.select_nth_unstable_by(10, |a, b| b.1.total_cmp(&a.1));
        let results = memory.search(&query, &filter).await?;
        found +=
            results.iter().filter(|it| exact[..10].iter().any(|(id, _)| **id == it.id)).count();
    }
    println!("of the exact top tens of 100 queries in {size} entries, found {found} of 1000");
    Ok(())
}

async fn sync(folder: &Path) -> Result<()> {
    for file in 0..10_000_u64 {
        let path = folder.join(format!("kb/{}/{file}.md", file / 100));
        let paragraph = |part: u64| words(file * 15 + part).join(" ");
        let section = |it: u64| {
            format!(
                "## Part {it}\n\n{}\n\n",
                (it * 5..it * 5 + 5).map(paragraph).collect::<Vec<_>>().join("\n\n")
            )
        };
        std::fs::create_dir_all(path.parent().context("no folder")?)?;
        std::fs::write(path, (0..3).map(section).collect::<String>())?;
    }
    for title in ["new", "unchanged", "unchanged", "unchanged"] {
        let started = Instant::now();
        let memory =
            open(&folder.join("synced"), "[[knowledge]]\npath = 'kb'")?.memory("any").await?;
        let added = memory.sync().await?[0].added;
        println!(
            "sync of 10,000 {title} files, in a new host: {:.1?}; {added} passages added",
            started.elapsed()
        );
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

async fn import(
    host: &Host,
    folder: &Path,
    tenant: &str,
    size: u64,
    in_a_thread: u64,
) -> Result<Memory> {
    let path = folder.join("entries.jsonl");
    let mut file = BufWriter::new(File::create(&path)?);
    for entry in 0..size {
        let (id, thread) = (entry.to_string(), (entry / in_a_thread).to_string());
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

/// The centre of a cluster, and as much noise again. A text's first six words choose the cluster.
fn vector(text: &str) -> Vec<i16> {
    let seeded = |text: &str| ChaCha8Rng::from_seed(blake3::hash(text.as_bytes()).into());
    let start = text.split(' ').take(6).collect::<Vec<_>>().join("+");
    let mut centre = ChaCha8Rng::seed_from_u64(seeded(&start).random_range(0..CLUSTERS));
    let mut noise = seeded(text);
    (0..DIMENSIONS)
        .map(|_| i16::from(centre.random::<i8>()) + i16::from(noise.random::<i8>()))
        .collect()
}

/// An endpoint on loopback that makes vectors up, so that the times are the host's.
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
        let vector =
            |text: &Value| json!({ "embedding": vector(text.as_str().unwrap_or_default()) });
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
