//! Holding an answer's citations against what was read.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

use crate::base::error::Result;
use crate::base::types::{EventType, StopReason};
use crate::services::capability::RunContext;
use crate::storage::journal;
use crate::storage::record::{Citation, MemoryRead, Note, Recall, Record, Stop};

const MAX_CITATIONS: usize = 200;

/// The distinct ids that the answer cites. In code, `[^a-z]` is something else.
fn cited(answer: &str) -> Vec<&str> {
    static MARKS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?s)```.*?```|`[^`\n]*`|\[\^([^\[\]\n]+)\]").expect("the pattern is fixed")
    });
    if !answer.contains("[^") {
        return Vec::new();
    }
    let marks = MARKS.captures_iter(answer).filter_map(|it| it.get(1));
    // Models also write `[^a, ^b]`.
    let each =
        marks.flat_map(|it| it.as_str().split('^')).map(|it| it.trim_matches([' ', ',', ';']));
    let mut ids = Vec::new();
    for id in each.filter(|it| !it.is_empty()) {
        if ids.len() < MAX_CITATIONS && !ids.contains(&id) {
            ids.push(id);
        }
    }
    ids
}

fn citation(Note { id, title, url, .. }: Note) -> Citation {
    Citation { id, title, url }
}

/// The stop of a run that has answered. A replay has no store to ask, and compares no citations.
pub async fn success(run: &RunContext, answer: &str) -> Result<Stop> {
    let (mut stop, ids, journal) = (Stop::plain(StopReason::Success), cited(answer), &run.journal);
    if ids.is_empty() || journal.is_replay() {
        return Ok(stop);
    }
    let (mut reads, mut read) = (journal.rows(), HashMap::<String, Citation>::new());
    reads.retain(|it| {
        matches!(
            it.kind,
            EventType::MemoryRecalled | EventType::MemoryRead | EventType::ChildStopped
        )
    });
    for line in journal::originals(&journal.run_id, &reads, &journal.redactor)? {
        let more = match line.record()? {
            Record::MemoryRecalled(Recall { found, .. })
            | Record::MemoryRead(MemoryRead { found, .. }) => {
                found.entries.into_iter().map(citation).collect()
            }
            Record::ChildStopped(child) => child.citations,
            _ => Vec::new(),
        };
        read.extend(more.into_iter().map(|it| (it.id.clone(), it)));
    }
    let unknown = ids
        .iter()
        .filter(|it| !read.contains_key(**it))
        .map(|it| (*it).to_owned())
        .collect::<Vec<_>>();
    if !unknown.is_empty() && run.identity.thread.is_some() {
        let (store, identity) = (&run.outside()?.store, &run.identity);
        let earlier = store
            .read_in_thread((&journal.run_id, &identity.tenant), identity.owner(), unknown)
            .await?;
        read.extend(earlier.into_iter().map(|it| (it.id.clone(), citation(it.into()))));
    }
    for id in ids {
        match read.remove(id) {
            Some(citation) => stop.citations.push(citation),
            None => stop.made_up_citations.push(id.to_owned()),
        }
    }
    Ok(stop)
}
