//! Each command's result, as a person reads it.

use console::{Alignment, pad_str, style};

use super::args::Common;
use crate::frontend::present::text::{self, counted, line, lines};
use crate::{Exported, Happening, Inspection, Pruned, Replay, Run, StopReason, WaitKind, Waiting};

const SIDE_WIDTH: usize = 58;
const SIDE_LINES: usize = 60;

/// How a run stands. With `common`, also the commands that go on with it.
pub fn outcome(run: &Run, common: Option<&Common>) -> String {
    let mut out = vec![String::new()];
    let command = |verb: &str, rest: &str| {
        common
            .map(|common| format!("    bulkhead {verb} {}{rest}{}", run.run_id, common.as_flags()))
    };
    for waiting in &run.waiting {
        out.extend(held(waiting));
        let call = format!(" --call {}", text::shell_word(&waiting.call_id));
        let hold = waiting.hold.map(|number| format!(" --hold {number}")).unwrap_or_default();
        let choices: &[(&str, &str)] = match waiting.kind {
            WaitKind::Approval => &[("approve", &hold), ("deny", " --reason TEXT")],
            WaitKind::Question => &[("answer", " TEXT")],
            WaitKind::InDoubt => &[("resolve", " --happened"), ("resolve", " --not-happened")],
            _ => &[],
        };
        out.extend(
            choices.iter().filter_map(|(verb, rest)| command(verb, &format!("{call}{rest}"))),
        );
        out.push(String::new());
    }

    out.extend(
        run.answer
            .iter()
            .map(|answer| format!("{} {}", style("final answer:").bold(), lines(answer))),
    );
    out.extend(sources(run));
    let reason = match run.stop_reason {
        None => style("none yet, as the run is going on"),
        Some(reason @ StopReason::Success) => style(reason.as_str()).green(),
        Some(reason @ (StopReason::Blocked | StopReason::Interrupted)) => {
            style(reason.as_str()).yellow()
        }
        Some(reason) => style(reason.as_str()).red(),
    };
    out.push(format!("{} {reason}", style("stopReason:").bold()));
    out.extend(
        run.why
            .iter()
            .filter(|_| run.waiting.is_empty())
            .map(|why| format!("{} {}", style("why:").bold(), text::brief(why, 2000))),
    );
    if run.resumable || run.stop_reason == Some(StopReason::Interrupted) {
        out.extend(command("resume", "").map(|command| format!("to go on:\n{command}")));
    }
    out.join("\n")
}

/// Nothing here is cut: a person decides on exactly this.
fn held(waiting: &Waiting) -> Vec<String> {
    let title = match waiting.kind {
        WaitKind::Approval => "waits for approval",
        WaitKind::Question => "waits for an answer",
        WaitKind::InDoubt => "may or may not have happened. Find out, and say which",
        _ => "waits",
    };
    let mut out =
        vec![style(format!("{} {title}", line(&waiting.call_id))).yellow().bold().to_string()];
    out.extend(waiting.tool.iter().map(|tool| format!("  tool:      {}", line(tool))));
    out.extend(
        waiting
            .arguments
            .iter()
            .map(|arguments| format!("  arguments: {}", text::json(&arguments.to_string()))),
    );
    out.push(match &waiting.question {
        Some(question) => format!("  question:  {}", lines(question)),
        None => format!("  why:       {}", line(&waiting.why)),
    });
    out.extend(waiting.expires_at.map(|at| format!("  expires:   {}", at.strftime("%F %T UTC"))));
    out.extend((!waiting.editable.is_empty()).then(|| {
        format!("  editable:  {}, with --set NAME=VALUE", line(&waiting.editable.join(", ")))
    }));
    out.iter().map(|it| text::revealed(it)).collect()
}

pub fn inspection(it: &Inspection) -> String {
    let or_none = |items: Vec<&str>| {
        if items.is_empty() { "none".to_owned() } else { line(&items.join(", ")) }
    };
    let mut out = vec![
        style(line(&it.name)).bold().to_string(),
        format!("  digest:        {}", it.digest),
        format!(
            "  exports:       {}",
            or_none(it.exports.iter().map(|role| role.as_str()).collect())
        ),
        format!(
            "  grants needed: {}",
            or_none(it.grants_needed.iter().map(String::as_str).collect())
        ),
        format!("\n{}", style("imports").bold()),
    ];
    let width = it.imports.iter().map(|import| import.name.len()).max().unwrap_or(0).min(60);
    out.extend(it.imports.iter().map(|import| {
        let need = match (&import.grant, import.kind) {
            (Some(grant), _) => format!("needs {grant}"),
            (None, "types") => "types only".to_owned(),
            (None, "inert") if import.name.starts_with("wasi:filesystem/") => {
                "no folders, but for a tool's `dirs`".to_owned()
            }
            (None, "inert") => "inert".to_owned(),
            (None, _) => "no grant provides this, so the component can't run".to_owned(),
        };
        format!("  {:width$}  {need}", line(&import.name))
    }));
    out.push(format!("\n{}", style("whatever it is granted, it can't").bold()));
    out.extend(it.cannot.iter().map(|ability| format!("  {}", line(ability))));
    out.join("\n")
}

pub fn pruned(it: &Pruned) -> String {
    let (runs, entries) =
        (counted(it.runs, "run", "runs"), counted(it.entries, "entry", "entries"));
    let kept = counted(it.kept_waiting, "older run that waits", "older runs that wait");
    let kept =
        if it.kept_waiting == 0 { String::new() } else { format!(", and not {kept} for a person") };
    format!("{} {runs} and {entries}{kept}", if it.dry_run { "would delete" } else { "deleted" })
}

pub fn exported(it: &Exported) -> String {
    let wrote = format!("wrote run {} to {}", it.run_id, line(&it.path.to_string_lossy()));
    let masked = counted(it.masked_records, "record has", "records have");
    match (it.masked_records, it.replayable) {
        (0, _) => wrote,
        (_, true) => format!(
            "{wrote}\n{masked} masks, and the bundle holds what is behind them, in the clear. Share it with care."
        ),
        (_, false) => format!(
            "{wrote}\n{masked} masks, so the bundle can be traced but not replayed. For that, pass --with-originals."
        ),
    }
}

pub fn replay(it: &Replay) -> String {
    [it].into_iter().chain(&it.children).map(one_replay).collect::<Vec<_>>().join("\n\n")
}

fn one_replay(it: &Replay) -> String {
    let Some(divergence) = &it.divergence else {
        let steps = counted(it.steps as usize, "step", "steps");
        let answer = it
            .answer
            .as_ref()
            .map(|answer| format!("final answer: {}\n", lines(answer)))
            .unwrap_or_default();
        let reason = it.stop_reason.map_or("none yet", StopReason::as_str);
        return format!(
            "{answer}stopReason: {reason}\nreplay of run {}: {}, over {steps}",
            it.run_id,
            style("identical").green()
        );
    };
    let (left, right) = (
        side("recorded", divergence.recorded.as_ref()),
        side("replayed", Some(&divergence.replayed)),
    );
    let mut out = vec![format!(
        "replay of run {}: {} at step {}\n",
        it.run_id,
        style("diverged").red(),
        divergence.step
    )];
    for index in 0..left.len().max(right.len()) {
        let [recorded, replayed] =
            [&left, &right].map(|side| side.get(index).map_or("", String::as_str));
        let differs = index > 1 && recorded != replayed;
        out.push(format!(
            "{} {} {replayed}",
            pad_str(recorded, SIDE_WIDTH, Alignment::Left, None),
            if differs { "≠" } else { "|" }
        ));
    }
    out.join("\n")
}

fn side(title: &str, happening: Option<&Happening>) -> Vec<String> {
    let body =
        happening.map_or("(nothing more)".to_owned(), |it| format!("{}\n{:#}", it.kind, it.data));
    let mut out = vec![title.to_owned(), "-".repeat(SIDE_WIDTH)];
    for text in body.lines() {
        let characters: Vec<char> = line(text).chars().collect();
        out.extend(characters.chunks(SIDE_WIDTH).map(String::from_iter));
    }
    if out.len() > SIDE_LINES {
        out.truncate(SIDE_LINES);
        out.push("… (--json has the rest)".to_owned());
    }
    out
}

/// A line for each citation.
pub fn sources(run: &Run) -> impl Iterator<Item = String> {
    let checked = run.citations.iter().map(|it| {
        let known = it.title.iter().chain(&it.url).map(String::as_str).collect::<Vec<_>>();
        format!(
            "[^{}] {}",
            it.id,
            if known.is_empty() { "from memory".to_owned() } else { known.join(", ") }
        )
    });
    let made_up = run
        .made_up_citations
        .iter()
        .map(|id| format!("[^{id}] is made up: no such entry was read"));
    checked.chain(made_up).map(|it| format!("  {}", text::line(&it)))
}
