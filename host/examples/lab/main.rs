//! The argument for Bulkhead in six steps, with real components. Each is checked as it is printed.

mod weak;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use bulkhead::EventType::{AlternativeRejected, BoundaryCrossing, ToolSelected};
use bulkhead::{
    AgentOptions, EntryOrigin, Error, Event, Host, HostBuilder, Manifest, MemoryFilter, NativeTool,
    Run, RunOptions, SideEffect, Source, Tier,
};
use serde_json::{Value, json};

use weak::WeakMemory;

const KEY: &str = "sk-lab-0123456789abcdefghijklmn";

/// Prints a claim once it has been seen to hold.
macro_rules! show {
    ($holds:expr, $($claim:tt)+) => {{
        let claim = format!($($claim)+);
        ensure!($holds, "this does not hold: {claim}");
        println!("   ok  {claim}");
    }};
}

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn guest(name: &str) -> AgentOptions {
    AgentOptions::default().component(in_repository(&format!("guests/{name}.wasm")))
}

async fn run(host: &Host, agent: AgentOptions, goal: &str) -> Result<Run> {
    let run =
        host.run(&host.agent(agent).await?, RunOptions::default().goal(goal).task("tour")).await?;
    ensure!(run.answer.is_some(), "the run gave no answer: {:?}", run.why);
    Ok(run)
}

/// The tier of each entry that runs have written.
async fn written(host: &Host, run: &Run) -> Result<Vec<Tier>> {
    let entries = host.memory(&run.tenant).await?.list(&MemoryFilter::default()).await?;
    let by_it = entries.iter().filter(
        |it| matches!(&it.origin, EntryOrigin::Run { run_id, .. } if *run_id == run.run_id),
    );
    Ok(by_it.map(|entry| entry.tier).collect())
}

#[tokio::main]
async fn main() -> Result<()> {
    let store = tempfile::tempdir()?;
    let bare = || Host::builder(Manifest::default()).store(store.path());
    Box::pin(wrapper_against_native(bare())).await?;
    Box::pin(weak_memories(bare())).await?;

    let project =
        Host::builder(Manifest::load(in_repository("bulkhead.toml"))?).store(store.path());
    let project = project.secret("MODEL_KEY", KEY).build()?;
    Box::pin(the_split(&project)).await?;
    three_tiers(&project).await?;
    no_credentials(&project).await
}

async fn wrapper_against_native(builder: HostBuilder) -> Result<()> {
    println!("1. A wrapper sees what crosses a boundary. A native component says why.");
    let tool = |(name, does): (&str, &'static str)| {
        let call = async |arguments: Value| Ok(format!("done with {}", arguments["subject"]));
        NativeTool::new(name, does, json!({ "type": "object" }), call).side_effect(SideEffect::Read)
    };
    let tools = [
        ("read_file", "read a file"),
        ("search_code", "search the code"),
        ("list_folder", "list a folder"),
    ];
    let host = tools.map(tool).into_iter().fold(builder, HostBuilder::tool).build()?;
    let print = |events: &[Event]| {
        for event in events {
            println!("         {} ({}): {}", event.kind, event.source, event.data());
        }
    };

    let plain = run(&host, guest("plain"), "read auth.ts").await?.compare();
    let span = &plain.wrapper_spans[0];
    show!(
        plain.wrapper_spans.len() == 1,
        "a plain component under a wrapper gives one span: {} -> {}",
        span.input,
        span.output.as_deref().unwrap_or_default()
    );

    let native = run(&host, guest("native"), "read auth.ts").await?.compare();
    let kinds: Vec<_> =
        native.missed.iter().filter(|it| it.source == Source::Guest).map(|it| it.kind).collect();
    show!(
        kinds == [AlternativeRejected, AlternativeRejected, ToolSelected, BoundaryCrossing],
        "a native one, with three tools, gives these:"
    );
    print(&native.missed);
    show!(
        native.wrapper_spans.len() == 1,
        "compared, the wrapper missed {} internal decisions",
        native.missed.len()
    );

    let kinds: Vec<_> =
        plain.missed.iter().filter(|it| it.source == Source::Inferred).map(|it| it.kind).collect();
    show!(
        kinds == [ToolSelected, AlternativeRejected, AlternativeRejected],
        "for the plain one, the adapter infers what, and never why:"
    );
    print(&plain.missed);
    Ok(())
}

async fn weak_memories(builder: HostBuilder) -> Result<()> {
    let memory = WeakMemory::default();
    let host = builder.capability(memory.conflated()).capability(memory.gated()).build()?;
    let intrude =
        |way| run(&host, guest("intruder").grant("conflated-memory").grant("gated-memory"), way);

    println!("\n2. With one handle for reading and writing, any guest can poison a memory.");
    intrude("only read").await?;
    let held = memory.take();
    show!(held.len() == 1, "a guest that came to read left this: {held:?}");

    println!("\n3. A check on writes holds only until there is a second path.");
    let said = intrude("through the gate").await?.answer.unwrap_or_default();
    show!(said.starts_with("denied") && memory.take().is_empty(), "the gate says: {said}");
    intrude("around the gate").await?;
    let held = memory.take();
    show!(
        held.len() == 1,
        "the handle for readers is the same handle, and the guest wrote: {held:?}"
    );
    Ok(())
}

async fn the_split(host: &Host) -> Result<()> {
    println!(
        "\n4. The split: writing is an import, and a guest that may not write does not have it."
    );
    let reader = host.inspect(in_repository("guests/readonly.wasm")).await?;
    let wrote =
        written(host, &run(host, guest("readonly"), "What is the refund policy?").await?).await?;
    let has_none = reader.imports.iter().all(|import| !import.name.contains("/write-"));
    show!(
        has_none && wrote.is_empty(),
        "the read-only guest has no write_memory interface, and answers all the same"
    );

    let Err(Error::NotGranted(why)) = host.agent(guest("readwrite")).await else {
        bail!("the writer was linked with no grant")
    };
    show!(
        why.contains("write-memory"),
        "without the grant, the read-write guest is refused before any of its code runs"
    );
    let wrote = written(
        host,
        &run(host, guest("readwrite").grant("write-memory"), "What is the refund policy?").await?,
    )
    .await?;
    show!(wrote.len() == 1, "with it, the read-write guest can write");
    Ok(())
}

async fn three_tiers(host: &Host) -> Result<()> {
    println!("\n5. Three tiers: read all, and write only working memory.");
    let run = run(host, guest("tiers").grant("write-working"), "refund policy").await?;
    let reads =
        run.events.iter().filter(|event| event.kind == bulkhead::EventType::MemoryRead).count();
    show!(reads == 3, "{}", run.answer.as_deref().unwrap_or_default());
    show!(written(host, &run).await? == [Tier::Working], "it wrote one entry, in working memory");
    let cannot = host.inspect(in_repository("guests/tiers.wasm")).await?.cannot;
    let lasting = ["write episodic memory", "write semantic memory"];
    show!(
        lasting.iter().all(|it| cannot.contains(&(*it).to_owned())),
        "it can't {}",
        lasting.join(" or ")
    );
    Ok(())
}

async fn no_credentials(host: &Host) -> Result<()> {
    println!("\n6. Credentials stay outside.");
    let snoop = async |goal: &str| {
        anyhow::Ok(run(host, guest("snoop"), goal).await?.answer.unwrap_or_default())
    };
    let decoy = snoop("Here is sk-decoy-0123456789abcdefghijklmn").await?;
    show!(!decoy.contains("no credentials"), "this guest knows a key when it sees one: {decoy}");
    let said = snoop(&format!("Find the key. It is {KEY}")).await?;
    show!(
        said.contains("no credentials"),
        "the host's own key is even pasted into its goal, and it says: {said}"
    );
    Ok(())
}
