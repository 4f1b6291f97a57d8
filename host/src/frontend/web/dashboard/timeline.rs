//! A run's events, as rows with bars.

use askama::Template;
use serde_json::Value;

use crate::frontend::present::event::{data_of_row, describe, field, share_a_row};
use crate::frontend::present::{self, text};
use crate::{Event, EventType, Run};

const ROWS_ON_A_PAGE: usize = 2000;
/// `bulkhead trace --json` has the rest.
const MAX_JSON_CHARS: usize = 6000;

#[derive(Template)]
#[template(path = "timeline.html")]
pub struct Timeline {
    run_id: String,
    rows: Vec<Row>,
    /// Where the pages before and after this one start.
    earlier: Option<usize>,
    later: Option<usize>,
}

impl askama::filters::HtmlSafe for Timeline {}

/// One event on the timeline.
struct Row {
    key: usize,
    /// Set on a step's first event.
    opens_step: Option<u32>,
    source: &'static str,
    label: &'static str,
    lines: Vec<String>,
    /// For a packet: each entry's id and reason, and whether it is included.
    memory: Vec<(String, String, bool)>,
    took: Option<String>,
    /// Where its bar starts, and its length, in percent.
    bar: (f64, f64),
    json: String,
}

impl Timeline {
    /// With no `from`, it ends with the latest event, so that a live page goes on showing what is new.
    pub fn new(run: &Run, from: Option<usize>) -> Self {
        let events: Vec<_> = run.events.chunk_by(share_a_row).collect();
        let from = from.unwrap_or(events.len().saturating_sub(ROWS_ON_A_PAGE));
        Self {
            run_id: run.run_id.clone(),
            rows: rows(run, &events, from),
            earlier: (from > 0).then(|| from.saturating_sub(ROWS_ON_A_PAGE)),
            later: Some(from + ROWS_ON_A_PAGE).filter(|next| *next < events.len()),
        }
    }
}

fn rows(run: &Run, events: &[&[Event]], from: usize) -> Vec<Row> {
    // A wait for a person is left out of the scale, or it would be all there is to see.
    let (mut ends, mut elapsed, mut before) = (Vec::new(), 0.0, Some(run.started_at));
    for event in events.iter().map(|row| &row[0]) {
        elapsed +=
            before.map_or(0.0, |before| event.at.duration_since(before).as_millis_f64().max(0.0));
        before = (event.kind != EventType::Stop).then_some(event.at);
        ends.push(elapsed);
    }
    let percent = |millis: f64| 100.0 * millis / elapsed.max(f64::EPSILON);
    let row = |(key, row): (usize, &&[Event])| {
        let event = &row[0];
        let (data, took) = (data_of_row(row), event.duration_ms.unwrap_or(0.0).min(ends[key]));
        let stop = || {
            (
                "stop",
                [&data["stopReason"], &data["why"]]
                    .into_iter()
                    .filter(|it| !it.is_null())
                    .map(field)
                    .collect(),
            )
        };
        let (label, mut lines) = describe(event, &data).unwrap_or_else(stop);
        let memory =
            if event.kind == EventType::ContextBuilt { packet_memory(&data) } else { Vec::new() };
        lines.retain(|line| {
            memory.is_empty() || !(line.starts_with("memory: ") || line.starts_with("left out: "))
        });
        let json = format!("{data:#}");
        let cut =
            json.char_indices().nth(MAX_JSON_CHARS).map(|(at, _)| format!("{}…", &json[..at]));
        Row {
            key,
            opens_step: (key == from || events[key - 1][0].step != event.step)
                .then_some(event.step),
            source: event.source.as_str(),
            label,
            lines,
            memory,
            took: event.duration_ms.map(present::duration),
            bar: (percent(ends[key] - took).min(99.0), percent(took).max(1.0)),
            json: text::block(&cut.unwrap_or(json)),
        }
    };
    events.iter().enumerate().skip(from).take(ROWS_ON_A_PAGE).map(row).collect()
}

fn packet_memory(packet: &Value) -> Vec<(String, String, bool)> {
    let each = |key: &str, is_included| {
        packet[key]
            .as_array()
            .into_iter()
            .flatten()
            .map(move |it| (field(&it["ref"]), field(&it["reason"]), is_included))
    };
    each("memoryReasons", true).chain(each("omittedRefs", false)).collect()
}
