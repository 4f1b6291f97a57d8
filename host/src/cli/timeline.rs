//! A run's events, as a person reads them.

use console::{Style, style};
use serde_json::Value;

use super::text;
use crate::{Event, EventType, Run, Source};

const LABEL_WIDTH: usize = 9;
/// A longer value is cut. `--json` has all of it.
const VALUE_CHARS: usize = 300;

#[derive(Default)]
pub struct Timeline {
    run_id: String,
    step: u32,
}

/// A stored run, from its start.
pub fn whole(run: &Run) -> String {
    let mut timeline = Timeline::default();
    let grants = if run.grants.is_empty() { "nothing".to_owned() } else { run.grants.join(", ") };
    let mut lines: Vec<String> = timeline.begin(&run.run_id).into_iter().collect();
    lines.push(row("started", &run.started_at.strftime("%F %T UTC").to_string()));
    lines.push(row("agent", &text::line(&format!("{}, granted {grants}", run.agent))));
    lines.extend(run.eval_case.iter().map(|case| row("eval case", &text::line(case))));
    for (index, event) in run.events.iter().enumerate() {
        if event.kind == EventType::Stop && index + 1 < run.events.len() {
            lines.push(row("stopped", &field(&event.data()["stopReason"])));
        }
        lines.extend(timeline.event(event));
    }
    lines.join("\n") + "\n"
}

impl Timeline {
    pub fn begin(&mut self, run_id: &str) -> Option<String> {
        let is_new = self.run_id != run_id;
        run_id.clone_into(&mut self.run_id);
        is_new.then(|| style(format!("run {run_id}")).bold().to_string())
    }

    pub fn event(&mut self, event: &Event) -> Option<String> {
        let data = event.data();
        let (label, mut details) = describe(event.kind, &data)?;
        if let (Some(millis), Some(first)) = (event.duration_ms, details.first_mut()) {
            let took = if millis < 1000.0 {
                format!(" ({millis:.1} ms)")
            } else {
                format!(" ({:.1} s)", millis / 1000.0)
            };
            first.push_str(&style(took).dim().to_string());
        }

        let mut lines = Vec::new();
        if event.kind == EventType::ContextBuilt && event.step == 1 {
            lines.push(row("goal", &field(&data["goal"])));
        }
        if std::mem::replace(&mut self.step, event.step) != event.step {
            lines.push(format!("\n{}", style(format!("step {}", event.step)).bold()));
        }
        let tone = if event.source == Source::Guest { Style::new().dim() } else { Style::new() };
        let labels = [label].into_iter().chain(std::iter::repeat(""));
        lines.extend(
            labels
                .zip(details)
                .map(|(label, detail)| row(label, &tone.apply_to(detail).to_string())),
        );
        Some(lines.join("\n"))
    }
}

fn row(label: &str, detail: &str) -> String {
    format!("  {} {detail}", style(format!("{label:LABEL_WIDTH$}")).cyan())
}

/// A value from an event, safe to print.
fn field(value: &Value) -> String {
    match value {
        Value::String(text) => text::brief(text, VALUE_CHARS),
        other => text::brief(&other.to_string(), VALUE_CHARS),
    }
}

fn each(list: &Value, show: impl Fn(&Value) -> String) -> Vec<String> {
    list.as_array().into_iter().flatten().map(show).collect()
}

fn listed(list: &Value, show: impl Fn(&Value) -> String) -> String {
    Some(each(list, show).join(", "))
        .filter(|text| !text.is_empty())
        .unwrap_or_else(|| "none".to_owned())
}

/// A label, and one or more lines.
fn describe(kind: EventType, data: &Value) -> Option<(&'static str, Vec<String>)> {
    let get = |key: &str| field(&data[key]);
    let optional = |before: &str, key: &str| {
        if data[key].is_null() { String::new() } else { format!("{before}{}", get(key)) }
    };
    let person = |said: &str| {
        format!("{} {said}{}{}", get("callId"), optional(" by ", "by"), optional(": ", "reason"))
    };
    let guest = |subject: &str| format!("{kind} {}: {}", get(subject), get("why"));
    let (label, line) = match kind {
        EventType::Stop | EventType::RunStarted | EventType::MemoryRecalled => return None,
        EventType::ContextBuilt => return Some(("context", packet(data))),
        EventType::Decision => return Some(("decision", decision(data))),
        EventType::ArgumentsRejected => ("schema", format!("rejected {}", get("tool"))),
        EventType::PolicyDecision => ("policy", format!("{}: {}", get("verdict"), get("why"))),
        EventType::ToolStarted => ("tool", format!("started {}", get("tool"))),
        EventType::ToolInDoubt => ("tool", format!("{} is in doubt: {}", get("tool"), get("why"))),
        EventType::ToolResult => {
            let stand_in = if data["standIn"] == true { "a stand-in for " } else { "" };
            (
                "result",
                format!("{} from {stand_in}{}: {}", get("status"), get("tool"), get("content")),
            )
        }
        EventType::MemoryRead => {
            let found = listed(&data["entries"], |entry| field(&entry["id"]));
            (
                "memory",
                format!(
                    "{} \"{}{}\" found {found}",
                    get("operation"),
                    optional("", "query"),
                    optional("", "id")
                ),
            )
        }
        EventType::MemoryWrite if data["id"].is_null() => {
            ("memory", format!("write refused: {}", get("refused")))
        }
        EventType::MemoryWrite => (
            "memory",
            format!("wrote {} ({}, {}): {}", get("id"), get("scope"), get("tier"), get("text")),
        ),
        EventType::ModelCall if data["reply"].is_null() => {
            ("model", format!("failed: {}", field(&data["error"]["message"])))
        }
        EventType::ModelCall => {
            let tokens = |key: &str| field(&data["usage"][key]);
            let about = if data["usage"]["estimated"] == true { "about " } else { "" };
            (
                "model",
                format!(
                    "{}: {about}{} tokens in, {} out",
                    get("model"),
                    tokens("inputTokens"),
                    tokens("outputTokens")
                ),
            )
        }
        EventType::HttpRequest => {
            let answered = if data["status"].is_null() {
                String::new()
            } else {
                format!("{}, {} bytes", get("status"), get("responseBytes"))
            };
            (
                "http",
                format!(
                    "{} {}{}: {answered}{}{}",
                    get("method"),
                    get("origin"),
                    get("path"),
                    optional("denied, ", "denied"),
                    optional("", "error")
                ),
            )
        }
        EventType::OutputCaptured => (
            "output",
            format!("{}{}: {}", get("stream"), optional(", cut at ", "limit"), get("text")),
        ),
        EventType::ApprovalDecided => {
            ("person", person(if data["approved"] == true { "approved" } else { "denied" }))
        }
        EventType::DoubtResolved => (
            "person",
            person(if data["happened"] == true {
                "found to have happened"
            } else {
                "found not to have happened"
            }),
        ),
        EventType::QuestionAnswered => {
            ("person", format!("{}: {}", person("answered"), get("text")))
        }
        EventType::Resumed => ("person", format!("resumed{}", optional(" by ", "by"))),
        EventType::ToolSelected | EventType::AlternativeRejected => ("guest", guest("tool")),
        EventType::TranscriptMessage => {
            ("inferred", format!("{}: {}", get("role"), get("content")))
        }
        EventType::TranscriptCall => {
            let result = if data["status"].is_null() {
                "no result".to_owned()
            } else {
                format!("{}: {}", get("status"), get("content"))
            };
            return Some((
                "inferred",
                vec![format!("call {} {}", get("tool"), get("arguments")), result],
            ));
        }
        EventType::ContextPruned => ("guest", guest("what")),
        EventType::BoundaryCrossing => ("guest", guest("boundary")),
        EventType::Custom => ("guest", guest("name") + &optional(" ", "payload")),
    };
    Some((label, vec![line]))
}

fn packet(data: &Value) -> Vec<String> {
    let mut lines = vec![
        format!("tools: {}", listed(&data["toolsDisclosed"], field)),
        format!("memory: {}", listed(&data["memoryRefs"], field)),
    ];
    let omitted = each(&data["omittedRefs"], |it| {
        format!("{} ({})", field(&it["ref"]), field(&it["reason"]))
    });
    if !omitted.is_empty() {
        lines.push(format!(
            "left out: {}{}",
            omitted.join(", "),
            if data["moreOmitted"] == true { ", and more" } else { "" }
        ));
    }
    lines.extend(each(&data["observations"], |it| format!("observed: {}", field(&it["summary"]))));
    lines
}

fn decision(data: &Value) -> Vec<String> {
    let call = |call: &Value| {
        format!(
            "call {} {}",
            field(&call["tool"]),
            field(call.get("unparsed").unwrap_or(&call["arguments"]))
        )
    };
    match data["kind"].as_str() {
        Some("call") if data["calls"].get(0).is_some() => each(&data["calls"], call),
        Some("ask") => vec![format!("ask a person: {}", field(&data["question"]))],
        Some("stop") => vec![format!("stop with {}", field(&data["stopReason"]))],
        _ => vec![field(&data["kind"])],
    }
}
