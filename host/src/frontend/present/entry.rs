//! An entry of memory, in a few words.

use jiff::Timestamp;

use crate::{Entry, EntryOrigin, EntryState};

pub fn state(entry: &Entry) -> &'static str {
    let has_expired = entry.expires_at.is_some_and(|at| at <= Timestamp::now());
    if entry.state == EntryState::Live && has_expired { "expired" } else { entry.state.as_str() }
}

pub fn origin(entry: &Entry) -> String {
    match &entry.origin {
        EntryOrigin::Seed => "the project's seed".to_owned(),
        EntryOrigin::Correction { of, .. } => format!("a correction of {of}"),
        EntryOrigin::Run { run_id, component, untrusted, .. } => format!(
            "run {run_id}, which had read {}untrusted content, by the component {component}",
            if *untrusted { "" } else { "no " }
        ),
        EntryOrigin::Knowledge { file, folder, .. } => format!("the file {file}, in `{folder}`"),
        _ => "an import".to_owned(),
    }
}
