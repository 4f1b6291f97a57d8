//! A run's events, as a person reads them.

use console::{Style, style};
use serde_json::Value;

use crate::frontend::present::event::{data_of_row, describe, field, share_a_row};
use crate::frontend::present::{self, text};
use crate::{Comparison, Event, EventType, Run, Source};

const LABEL_WIDTH: usize = 9;

#[derive(Default)]
pub struct Timeline {
    run_id: String,
    step: u32,
    /// The events of a row that may yet get more.
    open_row: Vec<Event>,
}

/// A stored run, from its start.
pub fn whole(run: &Run) -> String {
    let mut timeline = Timeline::default();
    let grants = if run.grants.is_empty() { "nothing".to_owned() } else { run.grants.join(", ") };
    let mut lines: Vec<String> = timeline.begin(&run.run_id).into_iter().collect();
    lines.push(row("started", &run.started_at.strftime("%F %T UTC").to_string()));
    if !run.erased {
        lines.push(row("agent", &text::line(&format!("{}, granted {grants}", run.agent))));
    }
    lines.extend(run.parent_run_id.iter().map(|id| row("part of", &text::line(id))));
    lines.extend(run.eval_case.iter().map(|case| row("eval case", &text::line(case))));
    for (index, event) in run.events.iter().enumerate() {
        if event.kind == EventType::Stop && index + 1 < run.events.len() {
            lines.extend(timeline.end_row());
            lines.push(row("stopped", &field(&event.data()["stopReason"])));
        }
        lines.extend(timeline.event(event));
    }
    lines.extend(timeline.end_row());
    lines.join("\n") + "\n"
}

/// The run as a wrapper records it, and then as the host does.
pub fn compared(run: &Run, comparison: &Comparison) -> String {
    let mut lines = vec![style("what a wrapper sees").bold().underlined().to_string()];
    for span in &comparison.wrapper_spans {
        lines.push(row(
            "span",
            &format!("{} ({})", text::line(&span.name), present::duration(span.duration_ms)),
        ));
        lines.push(row("input", &field(&span.input.as_str().into())));
        lines.push(row("output", &field(&span.output.as_deref().unwrap_or("none").into())));
    }
    lines.push(format!("\n{}", style("what the trace has").bold().underlined()));
    lines.push(whole(run));
    lines.extend(present::drift_warning(comparison).map(str::to_owned));
    lines.push(style(present::missed(comparison)).bold().to_string());
    let of_a_delegate = |id: &String| {
        format!("That leaves out a delegate's own: bulkhead compare {}", text::line(id))
    };
    lines.extend(run.child_run_ids.iter().map(of_a_delegate));
    lines.join("\n")
}

impl Timeline {
    pub fn begin(&mut self, run_id: &str) -> Option<String> {
        let is_new = self.run_id != run_id;
        run_id.clone_into(&mut self.run_id);
        self.step *= u32::from(!is_new);
        is_new.then(|| style(format!("run {run_id}")).bold().to_string())
    }

    pub fn event(&mut self, event: &Event) -> Option<String> {
        let goes_on = self.open_row.last().is_some_and(|last| share_a_row(last, event));
        let mut lines = Vec::from_iter((!goes_on).then(|| self.end_row()).flatten());
        if event.kind == EventType::AlternativeRejected {
            self.open_row.push(event.clone());
        } else {
            lines.extend(self.lines(event, &event.data()));
        }
        (!lines.is_empty()).then(|| lines.join("\n"))
    }

    fn end_row(&mut self) -> Option<String> {
        let row = std::mem::take(&mut self.open_row);
        self.lines(row.first()?, &data_of_row(&row))
    }

    fn lines(&mut self, event: &Event, data: &Value) -> Option<String> {
        let (label, mut details) = describe(event, data)?;
        if let (Some(millis), Some(first)) = (event.duration_ms, details.first_mut()) {
            let took = format!(" ({})", present::duration(millis));
            first.push_str(&style(took).dim().to_string());
        }

        // A parent goes on after its child.
        let mut lines: Vec<_> =
            self.begin(&event.run_id).map(|it| format!("\n{it}")).into_iter().collect();
        if event.kind == EventType::ContextBuilt && event.step == 1 && data["goal"].is_string() {
            lines.push(row("goal", &field(&data["goal"])));
        }
        if std::mem::replace(&mut self.step, event.step) != event.step {
            lines.push(format!("\n{}", style(format!("step {}", event.step)).bold()));
        }
        let tone = if event.source == Source::Host { Style::new() } else { Style::new().dim() };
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
