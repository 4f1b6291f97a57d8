//! `bulkhead memory`.

use std::io::BufWriter;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use serde_json::json;

use super::running::login_name;
use super::{App, prompt};
use crate::frontend::present::entry;
use crate::frontend::present::text::{self, counted, line};
use crate::{
    Entry, Forget, Forgotten, Memory, MemoryFilter, Provenance, Result, Scope, Synced, Tier,
};

const RESULTS_SHOWN: usize = 10;

#[derive(Subcommand)]
pub enum MemoryCommand {
    /// Import entries from JSON Lines or a JSON array, all or nothing
    Import {
        file: PathBuf,
        /// Let an entry replace the one that has its id
        #[arg(long)]
        replace: bool,
    },
    /// Read the [[knowledge]] folders, and store what has changed
    Sync,
    /// Print every entry with all of its fields, as JSON Lines
    Export(Narrow),
    /// List entries
    List {
        #[command(flatten)]
        shown: Shown,
    },
    /// Search entries, the best match first
    Search {
        /// Plain text, with no operators
        #[arg(allow_hyphen_values = true)]
        query: String,
        #[command(flatten)]
        shown: Shown,
    },
    /// List quarantined entries, or decide on some
    Review {
        /// Let runs see this entry
        #[arg(long, value_name = "ID")]
        accept: Vec<String>,
        /// Withdraw this entry
        #[arg(long, value_name = "ID")]
        reject: Vec<String>,
        /// Who decides [default: your login name]
        #[arg(long, value_name = "NAME")]
        by: Option<String>,
    },
    /// Supersede an entry with a new text, and keep its history
    Correct {
        id: String,
        #[arg(allow_hyphen_values = true)]
        text: String,
    },
    /// Show where an entry came from, and which runs read it
    Why { id: String },
    /// Withdraw the entries that a run wrote
    Rollback {
        /// A run's id, the start of one, or `last`
        run: String,
    },
    /// Delete entries for good, and erase the runs that read or wrote them
    Forget {
        #[arg(required_unless_present = "user", conflicts_with = "user")]
        id: Option<String>,
        /// Every entry of this user's. `bulkhead forget` also erases their runs and threads
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
        /// Only say what would go
        #[arg(long)]
        dry_run: bool,
        /// Don't ask first on a terminal
        #[arg(short, long)]
        yes: bool,
    },
    /// Embed the entries that have no vector yet
    Embed,
    /// Delete a task's working memory
    EndTask { task: String },
}

#[derive(Args)]
pub struct Narrow {
    /// project, task or user
    #[arg(long)]
    scope: Option<Scope>,
    /// working, episodic or semantic
    #[arg(long)]
    tier: Option<Tier>,
    /// Only what this task could see
    #[arg(long, value_name = "NAME")]
    task: Option<String>,
    /// Only what this user could see
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

#[derive(Args)]
pub struct Shown {
    #[command(flatten)]
    narrow: Narrow,
    /// Also expired, quarantined, superseded and withdrawn entries
    #[arg(long)]
    all: bool,
    /// [default: 10 for a search, all for a list]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
}

impl From<Narrow> for MemoryFilter {
    fn from(Narrow { scope, tier, task, user }: Narrow) -> Self {
        let mut filter = Self::default();
        (filter.scope, filter.tier, filter.task, filter.user) = (scope, tier, task, user);
        filter
    }
}

impl Shown {
    fn filter(self, default_limit: Option<usize>) -> MemoryFilter {
        let mut filter = MemoryFilter::from(self.narrow);
        (filter.all, filter.limit) = (self.all, self.limit.or(default_limit));
        filter
    }
}

impl App {
    pub(super) async fn memory(&self, command: MemoryCommand, tenant: &str) -> Result<()> {
        let memory = self.host.memory(tenant).await?;
        let entries = match command {
            MemoryCommand::List { shown } => memory.list(&shown.filter(None)).await?,
            MemoryCommand::Search { query, shown } => {
                memory.search(&query, &shown.filter(Some(RESULTS_SHOWN))).await?
            }
            MemoryCommand::Review { accept, reject, .. }
                if accept.is_empty() && reject.is_empty() =>
            {
                let how = "\n\nDecide with --accept ID or --reject ID. `bulkhead memory why ID` shows the run that wrote one.";
                return self.show(&memory.quarantined().await?, |it| {
                    table(it) + if it.is_empty() { "" } else { how }
                });
            }
            MemoryCommand::Review { accept, reject, by } => {
                memory.review_by(by.or_else(login_name).as_deref(), &accept, &reject).await?
            }
            MemoryCommand::Correct { id, text } => {
                return self.show(&memory.correct(&id, &text).await?, |it| {
                    table(std::slice::from_ref(it))
                });
            }
            MemoryCommand::Why { id } => return self.show(&memory.why(&id).await?, provenance),
            MemoryCommand::Import { file, replace } => {
                return self.import(&memory, &file, replace).await;
            }
            MemoryCommand::Export(narrow) => {
                return memory
                    .export(&narrow.into(), self.common.json, BufWriter::new(std::io::stdout()))
                    .await
                    .map(drop);
            }
            MemoryCommand::Rollback { run } => {
                let rollback = self.host.rollback(&run).await?;
                return self.show(&rollback, |it| {
                    format!(
                        "{}\n\n{}",
                        table(&it.withdrawn),
                        listed("runs that had read them", &it.read_by)
                    )
                });
            }
            MemoryCommand::Forget { id, user, dry_run, yes } => {
                let what = id.map_or_else(|| Forget::User(user.unwrap_or_default()), Forget::Entry);
                return self.forget(&memory, what, dry_run, yes).await;
            }
            MemoryCommand::Sync => {
                let of_folder =
                    |Synced { path, files, added, replaced, withdrawn, .. }: &Synced| {
                        let files = counted(*files, "file", "files");
                        line(&format!(
                            "{path}: {files}; passages: {added} added, {replaced} replaced, {withdrawn} withdrawn"
                        ))
                    };
                return self.show(&memory.sync().await?, |all| {
                    all.iter().map(of_folder).collect::<Vec<_>>().join("\n")
                });
            }
            MemoryCommand::Embed => {
                let embedded = memory.embed().await?;
                return self.show(&json!({ "embedded": embedded }), |_| {
                    format!("embedded {}", counted(embedded, "entry", "entries"))
                });
            }
            MemoryCommand::EndTask { task } => {
                let deleted = memory.end_task(&task).await?;
                return self.show(&json!({ "deleted": deleted }), |_| {
                    format!("deleted {} of working memory", counted(deleted, "entry", "entries"))
                });
            }
        };
        self.show(&entries, |entries| table(entries))
    }

    async fn import(&self, memory: &Memory, file: &Path, replace: bool) -> Result<()> {
        let report = if replace {
            memory.import_replacing(file).await?
        } else {
            memory.import(file).await?
        };
        if let Some(first) = &report.first_ownerless {
            let some =
                counted(report.ownerless, "task or user entry has", "task or user entries have");
            self.screen.warn(&format!("{some} no owner, and so can be seen by the whole tenant. The first is `{first}`. Give each an `owner`"));
        }
        self.show(&report, |it| {
            format!("{} added, {} replaced, {} unchanged", it.added, it.replaced, it.unchanged)
        })
    }

    async fn forget(&self, memory: &Memory, what: Forget, dry_run: bool, yes: bool) -> Result<()> {
        if dry_run {
            return self.show(&memory.forget_dry_run(what).await?, forgotten);
        }
        if !yes && prompt::can_ask() {
            self.screen.tell(&forgotten(&memory.forget_dry_run(what.clone()).await?));
            prompt::confirm_forgetting()?;
        }
        self.screen.waiting("forgetting");
        self.show(&memory.forget(what).await?, forgotten)
    }
}

pub(super) fn listed(title: &str, ids: &[String]) -> String {
    ids.iter().fold(format!("{title}: {}", ids.len()), |text, id| text + "\n  " + &line(id))
}

fn forgotten(it: &Forgotten) -> String {
    let verb = if it.dry_run { "that would be " } else { "" };
    let mut out = vec![
        listed(&format!("entries {verb}forgotten"), &it.entries),
        listed(&format!("runs {verb}erased to their outline"), &it.erased_runs),
    ];
    out.extend(
        (!it.ended_runs.is_empty())
            .then(|| listed(&format!("of those, unfinished runs {verb}ended"), &it.ended_runs)),
    );
    out.extend(it.dry_run.then(|| {
        "If an entry is only wrong, `bulkhead memory correct` keeps the traces, as expiry does."
            .to_owned()
    }));
    out.join("\n")
}

fn provenance(it: &Provenance) -> String {
    let mut out = vec![
        table(std::slice::from_ref(&it.entry)),
        String::new(),
        format!("made: {}", it.entry.created_at),
        line(&format!("from: {}", entry::origin(&it.entry))),
    ];
    out.extend(it.entry.reviewed_by.iter().map(|name| line(&format!("reviewed by: {name}"))));
    out.extend(it.entry.superseded_by.iter().map(|id| line(&format!("superseded by: {id}"))));
    out.push(listed("runs that read it", &it.read_by));
    out.extend((!it.history.is_empty()).then(|| format!("\nearlier:\n{}", table(&it.history))));
    out.join("\n")
}

fn table(entries: &[Entry]) -> String {
    if entries.is_empty() {
        return "no entries".to_owned();
    }
    let row = |entry: &Entry| {
        [
            &entry.id,
            entry.scope.as_str(),
            entry.tier.as_str(),
            entry.owner.as_deref().unwrap_or("-"),
            entry::state(entry),
            &entry.text,
        ]
        .map(str::to_owned)
    };
    text::table(["ID", "SCOPE", "TIER", "OWNER", "STATE", "TEXT"], entries.iter().map(row))
}
