//! A manifest that is put together in code. It takes the keys of `bulkhead.toml`, and passes the same checks.

use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::{Value, json};

use super::Manifest;
use crate::base::error::{Result, bad_input};
use crate::base::types::Verdict;

/// Makes a [`Manifest`] with no file.
///
/// ```
/// let manifest = bulkhead::Manifest::builder()
///     .instructions("You answer support questions.")
///     .model("http://127.0.0.1:8080/v1", "your-model")
///     .set("limits.max_steps", 8)
///     .build()?;
/// # Ok::<(), bulkhead::Error>(())
/// ```
#[derive(Debug)]
pub struct ManifestBuilder {
    keys: Result<Value>,
    folder: PathBuf,
}

impl Manifest {
    pub fn builder() -> ManifestBuilder {
        ManifestBuilder { keys: Ok(json!({})), folder: PathBuf::new() }
    }
}

impl ManifestBuilder {
    /// Sets any key of `docs/reference/manifest.md`, by its dotted path.
    pub fn set(self, key: &str, value: impl Serialize) -> Self {
        self.change(key.split('.'), value, |place, value| *place = value)
    }

    pub fn goal(self, goal: impl Into<String>) -> Self {
        self.set("goal", goal.into())
    }

    pub fn instructions(self, instructions: impl Into<String>) -> Self {
        self.set("agent.instructions", instructions.into())
    }

    /// An endpoint that speaks OpenAI's chat API. For its key, set `model.api_key_env`.
    pub fn model(self, base_url: &str, name: &str) -> Self {
        self.set("model.base_url", base_url).set("model.name", name)
    }

    /// Adds one `[[tools]]` table.
    pub fn tool(self, table: impl Serialize) -> Self {
        self.change(["tools"], table, |place, table| match place {
            Value::Array(tables) => tables.push(table),
            _ => *place = json!([table]),
        })
    }

    /// The policy for one tool.
    pub fn verdict(self, tool: &str, verdict: Verdict) -> Self {
        self.change(["policy", "tools", tool], verdict, |place, value| *place = value)
    }

    /// The folder that its paths are relative to. Default: the working directory.
    pub fn folder(self, folder: impl AsRef<Path>) -> Self {
        Self { folder: folder.as_ref().to_owned(), ..self }
    }

    pub fn build(self) -> Result<Manifest> {
        let text = toml::to_string(&self.keys?).map_err(|cause| {
            bad_input!("the manifest has a value that TOML lacks, such as a null: {cause}")
        })?;
        Manifest { folder: self.folder, ..Manifest::parse(text, None)? }.with_its_tree()
    }

    fn change<'a>(
        self,
        path: impl IntoIterator<Item = &'a str>,
        value: impl Serialize,
        put: impl FnOnce(&mut Value, Value),
    ) -> Self {
        let change = |mut keys: Value| {
            let mut place = &mut keys;
            for key in path {
                if !place.is_object() && !place.is_null() {
                    return Err(bad_input!(
                        "`{key}` can't be set, since what it is under is not a table"
                    ));
                }
                place = &mut place[key];
            }
            put(
                place,
                serde_json::to_value(value)
                    .map_err(|cause| bad_input!("a value of the manifest is not valid: {cause}"))?,
            );
            Ok(keys)
        };
        Self { keys: self.keys.and_then(change), ..self }
    }
}
