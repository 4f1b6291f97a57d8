//! One event in a few words, safe to print.

use serde_json::Value;

use super::text;
use crate::{Event, EventType, Source};

/// A longer value is cut. The event's JSON has all of it.
const VALUE_CHARS: usize = 300;

/// A value from an event, safe to print.
pub fn field(value: &Value) -> String {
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

/// An event's data, with each field safe to print.
struct Fields<'a>(&'a Value);

impl Fields<'_> {
    /// Fills each `{key}` of the template. A part in `[` and `]` is left out unless its key is there.
    fn fill(&self, template: &str) -> String {
        let fill_part = |(index, part): (usize, &str)| {
            let mut filled = String::new();
            for (index_in_part, piece) in part.split(['{', '}']).enumerate() {
                match self.0.pointer(&format!("/{piece}")).filter(|value| !value.is_null()) {
                    _ if index_in_part % 2 == 0 => filled.push_str(piece),
                    Some(value) => filled.push_str(&field(value)),
                    None if index % 2 == 1 => return String::new(),
                    None => {}
                }
            }
            filled
        };
        template.split(['[', ']']).enumerate().map(fill_part).collect()
    }
}

/// A label, and one or more lines. None for a stop, which each front end shows in its own way.
pub fn describe(event: &Event, data: &Value) -> Option<(&'static str, Vec<String>)> {
    let (label, lines) = describe_kind(event.kind, data)?;
    Some((if event.source == Source::Inferred { "inferred" } else { label }, lines))
}

/// Alternatives that are passed over for one reason would repeat for each tool at each step, so they share a row.
pub fn share_a_row(one: &Event, next: &Event) -> bool {
    [one, next].iter().all(|it| it.kind == EventType::AlternativeRejected)
        && (one.source, &one.data()["why"]) == (next.source, &next.data()["why"])
}

/// The data of a row's first event, with the tools of them all.
pub fn data_of_row(row: &[Event]) -> Value {
    let mut data = row[0].data();
    if row.len() > 1 && data["tool"].is_string() {
        data["tool"] =
            row.iter().map(|it| field(&it.data()["tool"])).collect::<Vec<_>>().join(", ").into();
    }
    data
}

fn describe_kind(kind: EventType, data: &Value) -> Option<(&'static str, Vec<String>)> {
    use EventType as E;
    let fields = Fields(data);
    let (label, template) = match kind {
        E::Stop | E::RunStarted | E::MemoryRecalled | E::HistoryRecalled => return None,
        _ if data["erased"] == true => {
            return Some((
                "erased",
                vec![format!("{kind}{}", fields.fill("[ {kind}][ {tool}][ {verdict}][ {status}]"))],
            ));
        }
        E::ContextBuilt => return Some(("context", packet(data))),
        E::Decision => return Some(("decision", decision(data))),
        E::MemoryRead => {
            let found = listed(&data["entries"], |entry| field(&entry["id"]));
            return Some((
                "memory",
                vec![fields.fill("{operation} \"{query}{id}\" found ") + &found],
            ));
        }
        E::ArgumentsRejected => ("schema", "rejected {tool}"),
        E::PolicyDecision => ("policy", "{verdict}: {why}"),
        E::PlanMade => ("plan", "by {by}[, as {why}]: {plan}"),
        E::AnswerRejected => ("schema", "rejected the answer, as {why}"),
        E::Delegated if data["handoff"] == true => {
            ("agent", "handed over to {tool}, in run {childRunId}")
        }
        E::Delegated => ("agent", "asked {tool}, in run {childRunId}"),
        E::ChildStopped => ("agent", "{tool} stopped with {stopReason}"),
        E::ToolStarted => ("tool", "started {tool}"),
        E::ToolInDoubt => ("tool", "{tool} is in doubt: {why}"),
        E::ToolResult if data["standIn"] == true => {
            ("result", "{status} in place of {tool}: {content}")
        }
        E::ToolResult => ("result", "{status} from {tool}: {content}"),
        E::MemoryWrite if data["quarantined"] == true => {
            ("memory", "quarantined {id} ({scope}, {tier}): {text}")
        }
        E::MemoryWrite => ("memory", "[wrote {id} ({scope}, {tier}): {text}][refused: {refused}]"),
        E::ModelCall if data["reply"].is_null() => ("model", "failed: {error/message}"),
        E::ModelCall if data["usage"]["estimated"] == true => (
            "model",
            "{model}[, in place of {passedOver/0/model}]: about {usage/inputTokens} tokens in, {usage/outputTokens} out",
        ),
        E::ModelCall => (
            "model",
            "{model}[, in place of {passedOver/0/model}]: {usage/inputTokens} tokens in[ ({usage/cachedTokens} cached)], {usage/outputTokens} out",
        ),
        E::HttpSending => ("http", "{method} {origin}{path}, {requestBytes} bytes"),
        E::HttpRequest => (
            "http",
            "[{status}, {responseBytes} bytes][denied {method} {origin}{path}: {denied}]{error}",
        ),
        E::OutputCaptured => ("output", "{stream}[, cut at {limit}]: {text}"),
        E::ApprovalDecided if data["approved"] == true => (
            "person",
            "{callId} approved[ by {by}][, with {arguments}][, though {accepted/why}][: {reason}]",
        ),
        E::ApprovalDecided if data["expired"] == true => {
            ("person", "{callId} left to expire[ by {by}]")
        }
        E::ApprovalDecided => ("person", "{callId} denied[ by {by}][: {reason}]"),
        E::DoubtResolved if data["happened"] == true => {
            ("person", "{callId} happened[, says {by}][: {reason}]")
        }
        E::DoubtResolved => ("person", "{callId} did not happen[, says {by}][: {reason}]"),
        E::QuestionAnswered => ("person", "{callId} answered[ by {by}]: {text}"),
        E::Resumed => ("person", "resumed[ by {by}]"),
        E::CapabilityStarted => ("import", "{capability} {function} starts"),
        E::CapabilityCall => ("import", "{capability} {function} {arguments}: {result}"),
        E::ToolSelected => ("guest", "tool_selected {tool}: {why}"),
        E::AlternativeRejected => ("guest", "alternative_rejected {tool}: {why}"),
        E::ContextPruned => ("guest", "context_pruned {what}: {why}"),
        E::BoundaryCrossing => ("guest", "boundary_crossing {boundary}: {why}"),
        E::Custom => ("guest", "custom {name}: {why}[ {payload}]"),
        E::TranscriptMessage => ("inferred", "{role}: {content}"),
        E::TranscriptCall => ("inferred", "call {tool} {arguments}[ -> {status}: {content}]"),
        _ => (kind.as_str(), ""),
    };
    Some((label, vec![fields.fill(template)]))
}

fn packet(data: &Value) -> Vec<String> {
    let because = |it: &Value| Fields(it).fill("{ref} ({reason})");
    let mut lines = vec![
        format!("tools: {}", listed(&data["toolsDisclosed"], field)),
        format!("memory: {}", listed(&data["memoryReasons"], because)),
    ];
    let omitted = each(&data["omittedRefs"], because);
    lines.extend((!omitted.is_empty()).then(|| format!("left out: {}", omitted.join(", "))));
    let notes = [
        Fields(data).fill("[left out in all: {omittedCounts}]"),
        data["history"]["turns"].as_array().map_or_else(String::new, |turns| {
            let pruned = Fields(&data["history"])
                .fill("left out: {prunedTurns} turns, {prunedResults} results");
            format!("earlier turns: {} ({pruned})", turns.len())
        }),
        Fields(data).fill("[by words alone: {lexicalOnly}]"),
        Fields(data).fill("[not reranked: {notReranked}]"),
    ];
    lines.extend(notes.into_iter().filter(|note| !note.is_empty()));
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
