//! The commands about a project as a whole.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use serde_json::json;

use super::args::ForgetArgs;
use super::memory::listed;
use super::{App, Exit, prompt};
use crate::frontend::present::text::{self, line};
use crate::{Receipt, Result, create_project};

#[derive(Args)]
pub struct InitArgs {
    /// The folder to make
    name: PathBuf,
    /// Start a guest of your own in this language [default: none, and no toolchain is needed]
    #[arg(long, ignore_case = true)]
    lang: Option<Language>,
    /// Make that guest a tool, and not an agent. With no --lang, it is in Rust
    #[arg(long)]
    tool: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Language {
    Rust,
    #[value(alias = "py")]
    Python,
    #[value(alias = "javascript")]
    Js,
}

impl App {
    pub(super) fn init(&self, InitArgs { name, lang, tool }: &InitArgs) -> Result<()> {
        let language =
            lang.or(tool.then_some(Language::Rust)).and_then(|it| it.to_possible_value());
        let role = if *tool { "tool" } else { "agent" };
        let template = language
            .as_ref()
            .map_or("starter".to_owned(), |it| format!("{}-{role}", it.get_name()));
        let files = create_project(name, &template)?;
        let (folder, build) = (
            text::shell_word(&name.to_string_lossy()),
            language.map_or("", |_| "    ./build.sh\n"),
        );
        self.show(&json!({ "path": name.to_string_lossy(), "template": template, "files": files }), |_| {
            format!("made {folder}. Next:\n    cd {folder}\n{build}    bulkhead\n    bulkhead eval evals")
        })
    }

    pub(super) async fn forget_user(
        &self,
        ForgetArgs { user, tenant, dry_run, yes }: ForgetArgs,
    ) -> Result<()> {
        if dry_run {
            return self.show(&self.host.forget_user_dry_run(&tenant, &user).await?, receipt);
        }
        if !yes && prompt::can_ask() {
            self.screen.tell(&receipt(&self.host.forget_user_dry_run(&tenant, &user).await?));
            prompt::confirm_forgetting()?;
        }
        self.screen.waiting("forgetting");
        self.show(&self.host.forget_user(&tenant, &user).await?, receipt)
    }

    pub(super) async fn lock(&self, only_checks: bool) -> Result<Exit> {
        let locked =
            if only_checks { self.host.check_lock().await? } else { self.host.lock().await? };
        self.show(&locked, |it| {
            let file = line(&it.path.to_string_lossy());
            match (&it.difference, only_checks) {
                (None, _) => format!("{file} is up to date"),
                (Some(difference), true) => format!(
                    "{}\n{file} is not up to date. To accept this, run `bulkhead lock`",
                    text::block(difference)
                ),
                (Some(_), false) => format!(
                    "wrote {file}. Read it before you commit it\ncomponents: {}\ntools: {}",
                    it.components, it.tools
                ),
            }
        })?;
        Ok(if only_checks && locked.difference.is_some() { Exit::Stopped } else { Exit::Success })
    }

    pub(super) async fn fetch(&self) -> Result<()> {
        let fetched = self.host.fetch().await?;
        self.show(&json!({ "fetched": fetched }), |_| match &fetched[..] {
            [] => "there is nothing to fetch".to_owned(),
            all => {
                all.iter().map(|it| format!("fetched {}", line(it))).collect::<Vec<_>>().join("\n")
            }
        })
    }

    pub(super) async fn backup(&self, file: &Path) -> Result<()> {
        self.screen.waiting("copying the store");
        let (bytes, path) = (self.host.backup(file).await?, file.to_string_lossy());
        self.show(&json!({ "path": path, "bytes": bytes }), |_| {
            format!("wrote {bytes} bytes to {}\nThe sealing key is not in it. Keep a copy of that in another place.", line(&path))
        })
    }
}

fn receipt(it: &Receipt) -> String {
    if it.runs.is_empty() && it.entries.is_empty() && it.erased_runs.is_empty() && it.tokens == 0 {
        return line(&format!(
            "nothing is stored of the user {} in the tenant {}",
            it.user, it.tenant
        ));
    }
    let verb = if it.dry_run { "would forget" } else { "forgot" };
    [
        line(&format!(
            "{verb} the user {} of the tenant {}, at {}",
            it.user,
            it.tenant,
            it.at.strftime("%F %T UTC")
        )),
        format!("threads: {}", it.threads),
        format!("tokens: {}", it.tokens),
        listed("runs", &it.runs),
        listed("of those, runs that waited for a person", &it.pending_approvals),
        listed("entries", &it.entries),
        listed("others' runs that had read those, erased to their outline", &it.erased_runs),
    ]
    .join("\n")
}
