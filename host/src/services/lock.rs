//! `bulkhead.lock`: the components and the tools' words as they were reviewed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use similar::TextDiff;

use crate::base::error::{Result, bad_input};
use crate::base::{files, json, names};

const VERSION: u32 = 1;
const MAX_MIB: usize = 64;

/// A description can hide an instruction in characters that no editor shows.
static UNSEEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"[\p{C}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}--\n]")
        .expect("the pattern is valid")
});

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lock {
    version: u32,
    /// Each one's SHA-256, by its path or reference in the manifest.
    pub components: BTreeMap<String, String>,
    pub tools: BTreeMap<String, Pin>,
    #[serde(skip)]
    pub file: PathBuf,
}

/// What a tool that someone else describes says of itself.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pin {
    /// Its table's server or file.
    pub from: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
    /// Its lines.
    description: Vec<String>,
    parameters: Value,
}

impl Pin {
    pub fn new(from: String, description: &str, parameters: &Value) -> Self {
        let (description, mut parameters) =
            (description.split('\n').map(str::to_owned).collect(), parameters.clone());
        parameters.sort_all_objects();
        Self { from, request: None, description, parameters }
    }

    /// None if `now` says the same.
    pub fn difference(&self, now: &Self) -> Option<String> {
        let says = |it: &Self| json::to_value(&(&it.request, &it.description, &it.parameters));
        (says(self) != says(now)).then(|| difference(&readable(self), &readable(now)))
    }
}

fn readable(data: &impl Serialize) -> String {
    let escaped = |found: &Captures| {
        found[0].encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect::<Vec<_>>().concat()
    };
    UNSEEN.replace_all(&format!("{:#}\n", json::to_value(data)), escaped).into_owned()
}

/// As `diff -u` shows it.
pub fn difference(locked: &str, now: &str) -> String {
    let diff =
        TextDiff::configure().timeout(std::time::Duration::from_secs(1)).diff_lines(locked, now);
    diff.unified_diff().header("locked", "now").to_string().trim_end().to_owned()
}

impl Lock {
    pub fn new(file: PathBuf) -> Self {
        Self { version: VERSION, components: BTreeMap::new(), tools: BTreeMap::new(), file }
    }

    /// None if there is no such file. A link that leads nowhere is an error, or it would unlock all.
    pub fn read(file: &Path) -> Result<Option<Self>> {
        if file.symlink_metadata().is_err_and(|it| it.kind() == std::io::ErrorKind::NotFound) {
            return Ok(None);
        }
        let (text, name) = (files::read_text(file, MAX_MIB)?, file.display());
        // First, since a newer one may have keys that this version does not know.
        let version =
            serde_json::from_str::<Value>(&text).ok().and_then(|it| it["version"].as_u64());
        if version > Some(VERSION.into()) {
            return Err(bad_input!("{name} is from a newer version of Bulkhead. Upgrade Bulkhead"));
        }
        let lock: Self = serde_json::from_str(&text).map_err(|cause| {
            bad_input!(
                "{name}, line {}: {}. Mend it, or write it anew with `bulkhead lock`",
                cause.line(),
                names::explain_json(&cause)
            )
        })?;
        Ok(Some(Self { file: file.to_owned(), ..lock }))
    }

    pub fn text(&self) -> String {
        readable(self)
    }

    /// For a warning.
    pub fn differs(&self, tool: &str, difference: &str) -> String {
        format!(
            "the tool `{tool}` differs from {}, so it is neither offered nor called. To accept that, run `bulkhead lock`\n{difference}",
            self.file.display()
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_does_not_show_is_escaped_and_the_order_of_keys_is_no_difference() {
        let pin = |description, parameters| Pin::new(String::new(), description, &parameters);
        let hidden = pin("Größe\u{200b}\u{e0041}\u{fe0f}\u{202e}", json!({ "b": 1, "a": 2 }));
        assert!(readable(&hidden).contains(r"Größe\u200b\udb40\udc41\ufe0f\u202e"));
        assert_eq!(hidden.difference(&serde_json::from_str(&readable(&hidden)).unwrap()), None);
        assert_eq!(
            pin("a", json!({ "b": 1, "a": 2 })).difference(&pin("a", json!({ "a": 2, "b": 1 }))),
            None
        );
        assert!(pin("Größe", json!({})).difference(&hidden).is_some());
    }
}
