//! What the host keeps for one instance.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use wasmtime::component::ResourceTable;
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};
use wasmtime_wasi_http::{WasiHttpCtx, WasiHttpCtxView, WasiHttpView};

use super::attachments::Shelf;
use super::clock::Clock;
use super::http::HttpGate;
use super::limiter::Limiter;
use super::output::Output;
use super::{Folder, Routes, wasi};
use crate::base::error::{Error, Result};
use crate::base::manifest::Limits;
use crate::base::secret::RunCredentials;
use crate::base::types::Tier;
use crate::services::memory::{Reader, Retrieval};
use crate::services::model::{Conversation, Model};
use crate::storage::journal::{Halt, Journal};
use crate::storage::record::{History, Identity, Parent};
use crate::storage::store::{Account, Store};

/// The most that one set of HTTP headers may hold. A guest can have as many sets as handles.
const MAX_HEADER_BYTES: usize = 64 << 10;

/// What the instances of one run share. It outlives them, so a trap loses no part of the trace.
pub struct RunContext {
    pub journal: Journal,
    pub identity: Identity,
    pub credentials: RunCredentials,
    /// A replay has none.
    pub outside: Option<Outside>,
    pub conversation: Mutex<Conversation>,
    pub attachments: Mutex<Shelf>,
}

/// What becomes of the agent's own writes to memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OwnWrites {
    Allowed,
    Quarantined,
    Denied,
}

pub struct Outside {
    pub store: Store,
    pub model: Option<Arc<Model>>,
    pub planner: Option<Arc<Model>>,
    pub retrieval: Arc<Retrieval>,
    /// Absent where the manifest has no budgets.
    pub account: Option<Account>,
    pub own_writes: OwnWrites,
    /// Whether the run was resumed after its thread had gone on, so that it writes nothing without a person.
    pub is_overtaken: bool,
    /// Turns that an eval case gives in place of a stored thread's.
    pub given_turns: Option<History>,
    /// Set for a child.
    pub(crate) parent: Option<Box<Parent>>,
}

impl RunContext {
    pub fn new(journal: Journal, identity: Identity, outside: Option<Outside>) -> Self {
        let (credentials, conversation, attachments) = Default::default();
        Self { journal, identity, credentials, outside, conversation, attachments }
    }

    pub async fn reader(&self, tiers: &[Tier]) -> Result<Reader<'_>> {
        let Outside { store, retrieval, .. } = self.outside()?;
        // A search will wait on the outside.
        if retrieval.has_servers() {
            self.journal.commit().await?;
        }
        // They are only a help, so the run keeps at least half of its time for the rest.
        let (now, deadline) = (Instant::now(), self.journal.budget.deadline());
        let until = now + deadline.saturating_duration_since(now) / 2;
        Ok(Reader::new(store, retrieval, until, &self.identity, tiers))
    }

    /// Before each model call. What the run itself has used counts once it is committed.
    pub async fn check_budgets(&self) -> Result<(), Halt> {
        let Outside { store, account: Some(account), .. } = self.outside()? else { return Ok(()) };
        self.journal.commit().await?;
        store.overrun(account.clone()).await?.map_or(Ok(()), |it| Err(it.breach.into()))
    }

    pub fn outside(&self) -> Result<&Outside> {
        self.outside
            .as_ref()
            .ok_or_else(|| Error::Host("a replay can't reach the outside".to_owned()))
    }
}

/// Who is calling an import.
#[derive(Clone)]
pub struct Caller {
    pub run: Arc<RunContext>,
    /// The number of the tool call, or 0 for the agent.
    pub call: u32,
    /// The component's digest.
    pub component: Arc<str>,
    /// Whether this guest may have untrusted content that the journal knows nothing of yet.
    pub untrusted: bool,
}

impl Caller {
    /// The `component` of the host's own tools for memory.
    pub const HOSTS_OWN: &str = "memory_write";

    /// What bounds a child's tool components, whose grants are not narrowed as its agent's are.
    pub(super) fn ceiling(&self) -> Option<&Parent> {
        self.run
            .outside
            .as_ref()?
            .parent
            .as_deref()
            .filter(|_| self.call != 0 && *self.component != *Self::HOSTS_OWN)
    }
}

/// What an instance can reach besides its `bulkhead:agent` imports.
pub enum Reach<'a> {
    /// A tool that is describing itself: nothing.
    Nothing,
    /// Clocks and random numbers that are the same on every pass through the run.
    Agent {
        caller: Caller,
        seed: [u8; 32],
    },
    Tool {
        caller: Caller,
        folders: &'a [Folder],
        routes: &'a Arc<Routes>,
    },
}

/// The data of a guest's `wasmtime::Store`. An embedder's own capability links against this type.
pub struct GuestState {
    wasi: WasiCtx,
    pub(super) table: ResourceTable,
    http_settings: WasiHttpCtx,
    caller: Option<Caller>,
    pub(super) clock: Option<Clock>,
    pub(crate) http: HttpGate,
    pub(crate) output: Output,
    pub(crate) limiter: Limiter,
}

impl GuestState {
    pub(crate) fn new(reach: Reach<'_>, limits: &Limits) -> wasmtime::Result<Self> {
        let output = Output::new(limits.max_output_bytes);
        let mut wasi = wasi::inert(&output);
        let (caller, clock, http) = match reach {
            Reach::Nothing => (None, None, HttpGate::closed()),
            Reach::Agent { caller, seed } => {
                let clock = Clock::new(caller.run.clone());
                wasi::make_repeatable(&mut wasi, &clock, seed);
                (Some(caller), Some(clock), HttpGate::closed())
            }
            Reach::Tool { caller, folders, routes } => {
                folders.iter().try_for_each(|folder| folder.open_in(&mut wasi))?;
                (Some(caller.clone()), None, HttpGate::open(caller, routes.clone()))
            }
        };
        let mut table = ResourceTable::new();
        table.set_max_capacity(limits.max_handles);
        let mut http_settings = WasiHttpCtx::new();
        http_settings.set_field_size_limit(MAX_HEADER_BYTES);
        Ok(Self {
            wasi: wasi.build(),
            table,
            http_settings,
            caller,
            clock,
            http,
            output,
            limiter: Limiter::new(limits),
        })
    }

    /// The run that this instance serves. None while a tool describes itself.
    pub fn run_id(&self) -> Option<&str> {
        self.caller.as_ref().map(|caller| caller.run.journal.run_id.as_str())
    }

    /// That run's tenant.
    pub fn tenant(&self) -> Option<&str> {
        self.caller.as_ref().map(|caller| caller.run.identity.tenant.as_str())
    }

    /// That run's user, if it has one.
    pub fn user(&self) -> Option<&str> {
        self.caller.as_ref()?.run.identity.user.as_deref()
    }

    /// The caller of an import, if the run has room for the event that the call will be.
    pub(super) fn admit(&self) -> wasmtime::Result<Caller> {
        let Some(caller) = self.caller.clone() else {
            wasmtime::bail!(
                "it called an import in `describe`, which runs before any policy and reaches nothing"
            );
        };
        caller.run.journal.budget.admit_event().map_err(Halt::from)?;
        Ok(caller)
    }
}

impl WasiView for GuestState {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.table }
    }
}

impl WasiHttpView for GuestState {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        WasiHttpCtxView {
            hooks: &mut self.http,
            table: &mut self.table,
            ctx: &mut self.http_settings,
        }
    }
}
