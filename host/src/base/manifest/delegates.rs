//! The manifests of the agents that a manifest has as tools, and of theirs in turn: its *tree*.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::Manifest;
use crate::base::error::Result;

/// How many agents may stand below the first, one under another.
const MAX_DEPTH: usize = 4;
const MAX_DELEGATES: usize = 100;

/// What no tool of a tree may be able to change, whichever of its manifests names it.
#[derive(Debug)]
pub(super) struct ReliedOn {
    pub files: Vec<PathBuf>,
    pub documents: Vec<(PathBuf, bool)>,
    pub strangers_folders: Vec<(PathBuf, bool)>,
}

impl Manifest {
    /// Itself first.
    pub(crate) fn tree(&self) -> Vec<&Self> {
        [self].into_iter().chain(self.delegates.values().flat_map(|it| it.tree())).collect()
    }

    pub(crate) fn has_servers(&self) -> bool {
        self.tree().iter().flat_map(|it| it.tool_tables()).any(|it| it.mcp.is_some())
    }

    pub(super) fn with_its_tree(self) -> Result<Self> {
        let whole = self.with_delegates(&[], &mut 0)?;
        if !whole.delegates.is_empty() {
            whole.check_documents()?;
            let tree = whole.tree();
            let folders = tree.iter().flat_map(|one| {
                one.tool_tables().flat_map(|it| &it.dirs).map(|it| one.resolve(&it.get_ref().host))
            });
            let relied_on = Arc::new(ReliedOn {
                files: tree.iter().flat_map(|it| it.trusted_files()).chain(folders).collect(),
                strangers_folders: tree.iter().flat_map(|it| it.strangers_folders()).collect(),
                documents: tree.iter().flat_map(|it| it.trusted_documents()).collect(),
            });
            for one in tree {
                one.of_its_tree.get_or_init(|| relied_on.clone());
            }
        }
        Ok(whole)
    }

    /// `above` has the real path of each manifest that leads to this one.
    fn with_delegates(mut self, above: &[Option<PathBuf>], count: &mut usize) -> Result<Self> {
        let line = [above, &[self.location().and_then(|it| it.canonicalize().ok())]].concat();
        for table in &self.tools {
            let (Some(file), Some(name)) = (&table.get_ref().agent, &table.get_ref().name) else {
                continue;
            };
            let (file, wrong) =
                (self.resolve(file), |cause| Err(self.error_at(table.span(), cause)));
            *count += 1;
            if file.canonicalize().is_ok_and(|it| line.contains(&Some(it))) {
                return wrong(format!(
                    "{} would delegate to itself. To give a conversation back, a delegate calls `hand_back`",
                    file.display()
                ));
            } else if line.len() > MAX_DEPTH {
                return wrong(format!("delegates can be at most {MAX_DEPTH} deep"));
            } else if *count > MAX_DELEGATES {
                return wrong(format!(
                    "a project can have at most {MAX_DELEGATES} delegates in all"
                ));
            } else if self.flow.contains_key(name) {
                return wrong(format!(
                    "`{name}` is an agent, whose words vouch for nothing. Take [flow.{name}] out"
                ));
            } else if !file.is_file() {
                return wrong(format!(
                    "`agent` names {}, which is no file. Name the agent's manifest",
                    file.display()
                ));
            }
            let delegate = Self::load_alone(&file)?.with_delegates(&line, count)?;
            self.delegates.insert(name.clone(), Arc::new(delegate));
        }
        Ok(self)
    }

    /// The store knows a folder by its `path`, so two with one would each withdraw the other's passages.
    fn check_documents(&self) -> Result<()> {
        let mut folders = HashMap::new();
        for one in self.tree() {
            for table in &one.knowledge {
                let it = table.get_ref();
                let own = (
                    it.split(&one.folder).0.canonicalize().ok(),
                    it.language.or(one.memory.language),
                    &it.url,
                    it.is_trusted(),
                );
                if *folders.entry(&it.path).or_insert_with(|| own.clone()) != own {
                    let cause = "another agent has a [[knowledge]] table with this `path`, for another folder or with other keys. Give the two different paths";
                    return Err(one.error_at(table.span(), cause));
                }
            }
        }
        Ok(())
    }
}
