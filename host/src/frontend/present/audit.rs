//! What a whole project can reach, as a person reads it.

use std::collections::BTreeMap;
use std::fmt::Display;

use console::style;
use serde_json::{Map, Value};

use super::text::line;
use crate::{Audit, Party, Rules, ToolRule};

fn joined(items: impl IntoIterator<Item = impl Display>) -> String {
    line(&items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", "))
}

/// One part of it. All is safe to print.
pub struct Block {
    pub title: String,
    /// What follows the title on its line.
    pub aside: Option<String>,
    pub rows: Vec<String>,
}

pub fn blocks(it: &Audit) -> Vec<Block> {
    fn who(title: &str, by_stake: &BTreeMap<impl Display, Vec<String>>) -> Block {
        let row = |(stake, names): (_, &Vec<String>)| {
            format!(
                "{}: {}",
                joined([stake]),
                if names.is_empty() { "nobody".to_owned() } else { joined(names) }
            )
        };
        let rows = if by_stake.is_empty() {
            vec!["nobody".to_owned()]
        } else {
            by_stake.iter().map(row).collect()
        };
        Block { title: title.to_owned(), aside: None, rows }
    }
    let stakes = [
        who("who can write memory", &it.memory_writers),
        who("who can reach an origin", &it.origins),
        who("who can use a key", &it.keys),
    ];
    it.parties.iter().map(party).chain(stakes).chain(rules(&it.rules)).collect()
}

pub fn as_text(it: &Audit) -> String {
    let block = |Block { title, aside, rows }| {
        let aside = aside.map(|it| format!(" ({it})")).unwrap_or_default();
        format!("{}{aside}\n  {}", style(title).bold(), rows.join("\n  "))
    };
    let mut blocks: Vec<String> = blocks(it).into_iter().map(block).collect();
    blocks.extend((!it.unsandboxed.is_empty()).then(|| {
        format!(
            "{} {}\nTo confine one, give its table sandbox = true",
            style("not sandboxed, and so not bound by these lists:").yellow().bold(),
            joined(&it.unsandboxed)
        )
    }));
    blocks.join("\n\n")
}

fn party(it: &Party) -> Block {
    let limits = it.sandbox.iter().flat_map(|it| {
        let threads = it.max_threads.map_or("no limit on processes here".to_owned(), |most| {
            format!("{most} processes and threads")
        });
        [format!("{} MiB for each process", it.max_memory_mib), threads]
    });
    let facts = [
        ("sandboxed", joined(limits)),
        ("addresses, unread", joined(&it.tcp)),
        ("holds in the clear", joined(&it.holds)),
        (
            "not sandboxed",
            joined(
                it.unsandboxed
                    .then_some("it runs as you, can reach all that you can, and holds its keys"),
            ),
        ),
        ("can't run without", joined(&it.ungranted)),
        ("reads memory", joined(&it.reads)),
        ("writes memory", joined(&it.writes)),
        (
            "origins",
            joined(
                it.origins
                    .iter()
                    .map(|(origin, methods)| format!("{origin} ({})", methods.join(" "))),
            ),
        ),
        ("folders", joined(&it.folders)),
        ("keys", joined(&it.keys)),
        (
            "the user's credentials",
            joined(
                it.credentials
                    .iter()
                    .map(|(name, origins)| format!("{name} (to {})", origins.join(" "))),
            ),
        ),
        ("bound", joined(it.bound.iter().map(|(name, binding)| format!("{name} = {binding}")))),
    ];
    let mut rows: Vec<String> = facts
        .iter()
        .filter(|(_, text)| !text.is_empty())
        .map(|(label, text)| format!("{label}: {text}"))
        .collect();
    if rows.is_empty() {
        rows.push("no memory, origin, folder or key".to_owned());
    }
    Block { title: line(&it.name), aside: Some(it.kind.to_owned()), rows }
}

fn rules(it: &Rules) -> impl Iterator<Item = Block> {
    fn keys<'a>(table: &'a Map<String, Value>, indent: &'a str) -> impl Iterator<Item = String> {
        table.iter().map(move |(key, value)| line(&format!("{indent}{key}: {}", plain(value))))
    }
    let tool = |it: &ToolRule| {
        let class = it.side_effect.map(|class| format!(" ({class})")).unwrap_or_default();
        let verdict = match it.verdict {
            Some(verdict) => verdict.as_str(),
            None if it.rule.contains_key("if") => "by its arguments",
            None => "by its class",
        };
        let head = line(&format!("{}{class}: {verdict}", it.name));
        [head].into_iter().chain(keys(&it.rule, "  ")).collect::<Vec<_>>()
    };
    let blocks: [(_, Vec<_>); 5] = [
        ("policy", keys(&it.policy, "").collect()),
        ("each tool's verdict", it.tools.iter().flat_map(tool).collect()),
        ("warnings", it.warnings.iter().map(|it| line(it)).collect()),
        ("budgets", keys(&it.budgets, "").collect()),
        ("webhooks", it.webhooks.iter().flat_map(|it| keys(it, "")).collect()),
    ];
    let blocks = blocks.into_iter().filter(|(_, rows)| !rows.is_empty());
    blocks.map(|(title, rows)| Block { title: title.to_owned(), aside: None, rows })
}

/// Much as a manifest has it.
fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => format!("[{}]", joined(items.iter().map(plain))),
        Value::Object(fields) => format!(
            "{{ {} }}",
            joined(fields.iter().map(|(key, it)| format!("{key} = {}", plain(it))))
        ),
        other => other.to_string(),
    }
}
