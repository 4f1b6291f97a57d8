//! `[memory]` and `[[knowledge]]`, as written.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};
use toml::Spanned;

use super::limits::Seconds;
use super::sections::EnvName;
use crate::base::language::Language;
use crate::base::types::Scope;

#[derive(Debug, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct MemorySection {
    pub seed: Option<PathBuf>,
    pub scopes: Vec<Scope>,
    pub packet_entries: u16,
    pub packet_tokens: usize,
    /// Whether the newest entries fill what room a packet has left.
    pub recent: bool,
    pub language: Option<Language>,
    pub embeddings: Option<SearchModelSection>,
    pub rerank: Option<SearchModelSection>,
}

impl Default for MemorySection {
    fn default() -> Self {
        Self {
            seed: None,
            scopes: vec![Scope::Project, Scope::Task],
            packet_entries: 20,
            packet_tokens: 2000,
            recent: true,
            language: None,
            embeddings: None,
            rerank: None,
        }
    }
}

/// A model that helps a search.
#[derive(Debug, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct SearchModelSection {
    #[cfg_attr(test, schemars(with = "String"))]
    pub base_url: Spanned<String>,
    pub name: String,
    pub api_key_env: Option<EnvName>,
    pub timeout_s: Option<Seconds>,
    #[serde(default)]
    pub params: Map<String, Value>,
    #[serde(default)]
    pub query_prefix: String,
    #[serde(default)]
    pub passage_prefix: String,
}

#[derive(Debug, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct KnowledgeSection {
    /// A folder, a file or a pattern.
    pub path: String,
    pub language: Option<Language>,
    pub url: Option<String>,
    pub trusted: Option<bool>,
}

impl KnowledgeSection {
    pub fn is_trusted(&self) -> bool {
        self.trusted != Some(false)
    }

    /// The folder, and whether files in the folders below it can match.
    pub fn reach(&self, base: &Path) -> (PathBuf, bool) {
        let (folder, pattern) = self.split(base);
        (folder, pattern.contains('/') || pattern.contains("**"))
    }

    /// The folder, and the pattern of the files in it. `base` is what `path` is relative to.
    pub fn split(&self, base: &Path) -> (PathBuf, &str) {
        let is_a_file = base.join(&self.path).is_file().then_some(self.path.len());
        match self.path.find(['*', '?', '[', '{']).or(is_a_file) {
            Some(at) => {
                let (folder, pattern) =
                    self.path.split_at(self.path[..at].rfind('/').map_or(0, |it| it + 1));
                (base.join(if folder.is_empty() { "." } else { folder }), pattern)
            }
            None => (base.join(&self.path), "**"),
        }
    }
}
