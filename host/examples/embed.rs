//! Embeds the host, adds a tool in Rust, and streams a run's events.

use bulkhead::{AgentOptions, Host, Manifest, NativeTool, Progress, RunOptions, SideEffect};
use serde_json::{Value, json};

#[tokio::main]
async fn main() -> bulkhead::Result<()> {
    let schema = json!({ "type": "object", "properties": { "city": { "type": "string" } } });
    let weather = NativeTool::new(
        "weather",
        "Today's weather in a city.",
        schema,
        async |arguments: Value| Ok(format!("Rain in {}, 14 degrees.", arguments["city"])),
    );

    let manifest = Manifest::load(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/embed.toml"))?;
    let host = Host::builder(manifest).tool(weather.side_effect(SideEffect::Read)).build()?;
    let agent = host.agent(AgentOptions::default()).await?;

    let options =
        RunOptions::default().goal("Do I need an umbrella in Lisbon?").observer(|progress| {
            match progress {
                Progress::Event(event) => println!("step {}: {}", event.step, event.kind),
                Progress::Text { text, .. } => println!("the model says: {text}"),
                _ => {}
            }
        });
    let run = host.run(&agent, options).await?;
    println!("answer: {}", run.answer.or(run.why).unwrap_or_default());
    Ok(())
}
