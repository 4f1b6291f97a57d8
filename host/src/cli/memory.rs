//! `bulkhead memory`.

use serde_json::json;

use super::App;
use super::args::{MemoryCommand, Narrow};
use super::text::{self, counted};
use crate::{Entry, MemoryFilter, Result};

const RESULTS_SHOWN: usize = 10;

impl App {
    pub(super) async fn memory(&self, command: MemoryCommand, tenant: &str) -> Result<()> {
        let memory = self.host.memory(tenant).await?;
        match command {
            MemoryCommand::List(narrow) => {
                self.show(&memory.list(&narrow.into()).await?, |entries| table(entries))
            }
            MemoryCommand::Search { query, narrow } => {
                let filter =
                    Narrow { limit: narrow.limit.or(Some(RESULTS_SHOWN)), ..narrow }.into();
                self.show(&memory.search(&query, &filter).await?, |entries| table(entries))
            }
            MemoryCommand::EndTask { task } => {
                let deleted = memory.end_task(&task).await?;
                self.show(&json!({ "deleted": deleted }), |_| {
                    format!("deleted {} of working memory", counted(deleted, "entry", "entries"))
                })
            }
            MemoryCommand::Import { file, replace } => {
                self.screen.waiting(&format!("importing {}", file.display()));
                let report = if replace {
                    memory.import_replacing(&file).await?
                } else {
                    memory.import(&file).await?
                };
                if let Some(first) = &report.first_ownerless {
                    self.screen.warn(&format!(
                        "{} no owner, and so can be seen by the whole tenant. The first is `{first}`. Give each an `owner`",
                        counted(report.ownerless, "task or user entry has", "task or user entries have"),
                    ));
                }
                self.show(&report, |it| {
                    format!(
                        "{} added, {} replaced, {} unchanged",
                        it.added, it.replaced, it.unchanged
                    )
                })
            }
        }
    }
}

impl From<Narrow> for MemoryFilter {
    fn from(Narrow { scope, tier, task, user, limit }: Narrow) -> Self {
        Self { scope, tier, task, user, limit }
    }
}

fn table(entries: &[Entry]) -> String {
    if entries.is_empty() {
        return "no entries".to_owned();
    }
    let now = jiff::Timestamp::now();
    let row = |entry: &Entry| {
        let expired = if entry.expires_at.is_some_and(|at| at <= now) { "(expired) " } else { "" };
        let owner = entry.owner.clone().unwrap_or_else(|| "-".to_owned());
        [
            entry.id.clone(),
            entry.scope.to_string(),
            entry.tier.to_string(),
            owner,
            format!("{expired}{}", entry.text),
        ]
    };
    text::table(["ID", "SCOPE", "TIER", "OWNER", "TEXT"], entries.iter().map(row))
}
