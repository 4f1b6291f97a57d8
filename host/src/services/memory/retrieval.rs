//! What a project's searches go by, besides its store.

use tokio::sync::OnceCell;

use super::embed::Embedder;
use super::knowledge::Folder;
use super::rerank::Reranker;
use super::server::{Server, Surroundings};
use crate::base::error::Result;
use crate::base::files;
use crate::base::types::{Scope, Tier};
use crate::storage::journal::{Observer, Progress};
use crate::storage::store::{Entry, EntryState, Expiry, Selection, Store, Synced, Viewer};

pub struct Retrieval {
    pub(super) embedder: Option<Embedder>,
    pub(super) reranker: Option<Reranker>,
    pub(super) pads_packets: bool,
    folders: Vec<Folder>,
    observer: Observer,
    followed: OnceCell<()>,
}

impl Retrieval {
    pub fn new(host: &Surroundings) -> Result<Self> {
        let memory = &host.manifest.memory;
        let server = |route, section: &Option<_>| {
            section.as_ref().map(|it| Server::new(route, it, host)).transpose()
        };
        Ok(Self {
            embedder: server("embeddings", &memory.embeddings)?.map(Embedder::new),
            reranker: server("rerank", &memory.rerank)?.map(|server| Reranker { server }),
            pads_packets: memory.recent,
            folders: Folder::all(host)?,
            observer: host.observer.clone(),
            followed: OnceCell::new(),
        })
    }

    fn servers(&self) -> impl Iterator<Item = &Server> {
        self.embedder.iter().map(|it| &it.server).chain(self.reranker.iter().map(|it| &it.server))
    }

    pub fn check_keys(&self) -> Result<()> {
        self.servers().try_for_each(Server::check_key)
    }

    /// Whether a search waits on the outside.
    pub fn has_servers(&self) -> bool {
        self.servers().next().is_some()
    }

    pub fn has_folders(&self) -> bool {
        !self.folders.is_empty()
    }

    pub(super) fn names(&self, folder: &str) -> bool {
        self.folders.iter().any(|it| it.path == folder)
    }

    /// The same of the passages, if there are folders.
    pub(super) fn passages(&self, like: &Selection) -> Option<Selection> {
        self.has_folders().then(|| like.of_folders(self.folders.iter().map(|it| it.path.as_str())))
    }

    /// The passages first, so that no entry can take one's place by having its id.
    pub(super) fn with_passages(&self, own: &Selection) -> Vec<Selection> {
        self.passages(own).into_iter().chain([own.clone()]).collect()
    }

    /// It goes by the manifest, so that `trusted = false` holds before any sync.
    pub(super) fn distrusts(&self, entry: &Entry) -> bool {
        entry
            .folder()
            .is_some_and(|path| !self.folders.iter().any(|it| it.path == path && it.is_trusted))
    }

    /// What a start does, once. Replicas may have different files for a while, so a shared store is left as it is.
    pub async fn follow_folders(&self, store: &Store) -> Result<()> {
        let follow = async {
            if store.is_shared() {
                for Folder { path, .. } in &self.folders {
                    if store.documents(path).await?.is_empty() {
                        (self.observer)(Progress::Warning(&format!(
                            "the store has no passages of `{path}`. Run `bulkhead memory sync`"
                        )));
                    }
                }
            } else if self
                .store_passages(store, true)
                .await?
                .iter()
                .any(|it| it.added + it.replaced + it.withdrawn > 0)
            {
                self.embed_passages(store, None).await;
            }
            Ok(())
        };
        self.followed.get_or_try_init(|| Box::pin(follow)).await.copied()
    }

    /// Has the store follow each folder. A `lender` may have vectors that need not be made again.
    pub async fn sync(&self, store: &Store, lender: Option<&Store>) -> Result<Vec<Synced>> {
        let synced = self.store_passages(store, false).await?;
        self.embed_passages(store, lender).await;
        Ok(synced)
    }

    /// All are read before any is stored, so that one bad file changes nothing.
    async fn store_passages(&self, store: &Store, is_a_start: bool) -> Result<Vec<Synced>> {
        let (mut changes, mut synced) = (Vec::new(), Vec::new());
        for folder in &self.folders {
            let (known, own) = (store.documents(&folder.path).await?, folder.clone());
            match files::unblock(move || own.changes(known)).await {
                // Strangers can empty their folder or flood it, and must not keep the host from starting.
                Err(error) if is_a_start && !folder.is_trusted => {
                    (self.observer)(Progress::Warning(&error.to_string()));
                }
                found => changes.push((folder, found?)),
            }
        }
        for (folder, (files, documents)) in changes {
            let mut report = store.keep_documents(&folder.path, documents).await?;
            report.files = files;
            synced.push(report);
        }
        Ok(synced)
    }

    async fn embed_passages(&self, store: &Store, lender: Option<&Store>) {
        let live = Selection {
            tenant: String::new(),
            viewer: Viewer::Operator,
            scopes: Scope::ALL.to_vec(),
            tiers: Tier::ALL.to_vec(),
            states: vec![EntryState::Live],
            expiry: Expiry::Either,
        };
        let (Some(embedder), Some(passages)) = (&self.embedder, self.passages(&live)) else {
            return;
        };
        let passages = [passages];
        let embedding = async {
            if let Some(lender) = lender {
                embedder.borrow(store, &passages, lender).await?;
            }
            embedder.embed_all(store, &passages, false).await
        };
        if let Err(cause) = embedding.await {
            embedder.server.warn(&format!("the passages are stored, but not all are embedded: {cause}. Run `bulkhead memory embed` later"));
        }
    }
}
