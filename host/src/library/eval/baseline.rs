//! What changed since an earlier report.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::report::{CaseResult, Change, EvalStatus};
use crate::base::error::{Result, bad_input};
use crate::base::files;

const MAX_MIB: usize = 256;

#[derive(Deserialize)]
pub struct Baseline {
    results: Vec<Earlier>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Earlier {
    case_id: String,
    status: EvalStatus,
    #[serde(default)]
    versions: Value,
}

impl Baseline {
    pub fn read(file: &Path) -> Result<Self> {
        serde_json::from_str(&files::read_text(file, MAX_MIB)?).map_err(|cause| {
            bad_input!(
                "{} is not an eval report: {cause}. Make one with `bulkhead eval --report FILE`",
                file.display()
            )
        })
    }

    pub fn changes(&self, results: &[CaseResult]) -> Vec<Change> {
        let mut earlier: BTreeMap<&str, &Earlier> =
            self.results.iter().map(|it| (it.case_id.as_str(), it)).collect();
        let mut found = Vec::new();
        for now in results {
            let before = earlier.remove(now.case_id.as_str());
            if before.is_none_or(|before| before.status != now.status) {
                let changed = before
                    .map(|before| what_changed(&before.versions, &now.all_versions()))
                    .unwrap_or_default();
                found.push(Change {
                    case_id: now.case_id.clone(),
                    before: before.map(|it| it.status),
                    after: Some(now.status),
                    changed,
                });
            }
        }
        let gone = |it: &Earlier| Change {
            case_id: it.case_id.clone(),
            before: Some(it.status),
            after: None,
            changed: Vec::new(),
        };
        found.extend(earlier.into_values().map(gone));
        found
    }
}

fn what_changed(before: &Value, now: &Value) -> Vec<String> {
    // A try that never ran has no versions, which says nothing of a change.
    let differs =
        |key: &str| before.get(key).zip(now.get(key)).is_some_and(|(before, now)| before != now);
    let names = [
        ("instructions", "prompt"),
        ("model", "model"),
        ("policy", "policy"),
        ("agent", "agent"),
        ("case", "case"),
        ("bulkhead", "bulkhead"),
    ];
    let mut changed: Vec<String> = names
        .into_iter()
        .filter(|(key, _)| differs(key))
        .map(|(_, name)| name.to_owned())
        .collect();
    if differs("tools") {
        let tools: BTreeSet<&String> = [before, now]
            .into_iter()
            .filter_map(|it| it["tools"].as_object())
            .flat_map(|it| it.keys())
            .collect();
        changed.extend(
            tools
                .into_iter()
                .filter(|tool| before["tools"][*tool] != now["tools"][*tool])
                .map(|tool| format!("tool {tool}")),
        );
    } else if differs("toolSchemas") {
        changed.push("a tool's side effect".to_owned());
    }
    changed
}
