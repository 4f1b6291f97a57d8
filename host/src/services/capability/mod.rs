//! What a guest can be granted: one row of the table, and one small module, for each import.

mod attachments;
pub mod bindings;
mod clock;
mod events;
mod folders;
mod grants;
mod http;
mod http_setters;
mod journalled;
mod limiter;
mod memory;
mod model;
mod output;
pub mod released;
mod routes;
mod state;
mod wasi;

use std::sync::Arc;

use wasmtime::component::{HasSelf, Linker};

pub use folders::{Folder, Protected};
pub use grants::Grants;
pub use http::{HttpGate, Traffic};
pub use journalled::{CallInfo, JournalledInterface};
pub use memory::{read as read_memory, write as write_memory};
pub use routes::{Route, Routes, grantable_method};
pub use state::{Caller, GuestState, Outside, OwnWrites, Reach, RunContext};
pub use wasi::{is_inert, link_inert};

use crate::base::error::{Result, bad_input};
use crate::base::names;
use crate::base::types::Tier;

/// Granted by `http = […]` in a tool's table, and never by name.
pub const HTTP: &str = "wasi:http";

/// It is given the capability as it was finally set up.
type Link = Arc<dyn Fn(&Capability, &mut Linker<GuestState>) -> wasmtime::Result<()> + Send + Sync>;

/// One thing that can be granted: a name, the interfaces that it stands for, and how to link them.
#[derive(Clone)]
pub struct Capability {
    pub(crate) name: String,
    pub(crate) interfaces: Vec<String>,
    pub(crate) ability: String,
    pub(crate) implies: Vec<String>,
    pub(crate) writes: bool,
    pub(crate) reads: Option<Tier>,
    /// Whether its calls pass through the journal.
    pub(crate) is_journalled: bool,
    pub(crate) link: Link,
}

impl Capability {
    /// A capability for `interface`, such as `acme:billing/refunds`, with no version. Its grant has
    /// the interface's own name: `refunds`. `ability` completes "it can …" in an inspection.
    ///
    /// Its calls do not pass through the journal. So a run whose agent imports it can't be replayed, and
    /// when such a run is continued, its calls are made again. For an agent, prefer
    /// [`journalled`](Self::journalled). Tools have no such need.
    pub fn new(
        interface: &str,
        ability: &str,
        link: impl Fn(&mut Linker<GuestState>) -> wasmtime::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: interface.rsplit('/').next().unwrap_or(interface).to_owned(),
            interfaces: vec![interface.to_owned()],
            ability: ability.to_owned(),
            implies: Vec::new(),
            writes: true,
            reads: None,
            is_journalled: false,
            link: Arc::new(move |_, linker| link(linker)),
        }
    }

    /// One of the host's own, which see to the journal themselves.
    fn built_in(
        interface: &str,
        ability: &str,
        link: impl Fn(&mut Linker<GuestState>) -> wasmtime::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { is_journalled: true, ..Self::new(interface, ability, link) }
    }

    /// Says that it changes nothing. Otherwise, a tool that holds it counts as `write`.
    pub fn read_only(self) -> Self {
        Self { writes: false, ..self }
    }

    fn reading(self, tier: Tier) -> Self {
        Self { reads: Some(tier), ..self.read_only() }
    }

    fn implying_tiers(self, verb: &str) -> Self {
        Self { implies: Tier::ALL.iter().map(|tier| format!("{verb}-{tier}")).collect(), ..self }
    }
}

/// The table that grants resolve against.
#[derive(Clone)]
pub struct Capabilities(Vec<Capability>);

impl Default for Capabilities {
    fn default() -> Self {
        macro_rules! row {
            ($module:ident, $ability:literal) => {
                row!($module, $ability, |linker: &mut Linker<GuestState>| {
                    let name = stringify!($module).replace('_', "-");
                    let mut unchanged =
                        linker.instance(&format!("bulkhead:agent/{name}@{}", released::VERSION))?;
                    bindings::imports::$module::add_to_linker_instance::<_, HasSelf<_>>(
                        &mut unchanged,
                        |state| state,
                    )
                })
            };
            ($module:ident, $ability:literal, $link_released:expr) => {
                Capability::built_in(
                    &format!("bulkhead:agent/{}", stringify!($module).replace('_', "-")),
                    $ability,
                    |linker| {
                        bindings::imports::$module::add_to_linker::<_, HasSelf<_>>(
                            linker,
                            |state| state,
                        )?;
                        $link_released(linker)
                    },
                )
            };
        }
        let http = Capability::built_in(HTTP, "make HTTP requests", http_setters::link);
        let http_interfaces = ["types", "outgoing-handler"].map(|name| format!("{HTTP}/{name}"));
        Self(vec![
            row!(read_memory, "search memory").read_only().implying_tiers("read"),
            row!(read_working, "search working memory").reading(Tier::Working),
            row!(read_episodic, "search episodic memory").reading(Tier::Episodic),
            row!(read_semantic, "search semantic memory").reading(Tier::Semantic),
            row!(write_memory, "write memory").implying_tiers("write"),
            row!(write_working, "write working memory"),
            row!(write_episodic, "write episodic memory"),
            row!(write_semantic, "write semantic memory"),
            row!(event_sink, "emit events").read_only(),
            row!(model, "call the model", released::link_model).read_only(),
            // Whether it writes depends on the methods that a tool is given.
            Capability { interfaces: http_interfaces.into(), ..http.read_only() },
        ])
    }
}

impl Capabilities {
    pub fn add(&mut self, new: Capability) -> Result<()> {
        let is_taken =
            |interface: &String| self.providing(interface).is_some() || is_inert(interface);
        if self.iter().any(|known| known.name == new.name) || new.interfaces.iter().any(is_taken) {
            return Err(bad_input!(
                "there is a capability named `{}` already. Give the interface another name",
                new.name
            ));
        }
        self.0.push(new);
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Capability> {
        self.0.iter()
    }

    /// `interface` has no version: imports match across patch versions, so a version must not decide.
    pub fn providing(&self, interface: &str) -> Option<&Capability> {
        self.iter().find(|capability| capability.interfaces.iter().any(|it| it == interface))
    }

    /// The capability that a user means by this grant.
    pub fn named(&self, name: &str) -> Result<&Capability> {
        if name == HTTP {
            return Err(bad_input!(
                r#"{HTTP} is granted to a tool by origin, with http = [{{ origin = "https://…" }}] in its table"#
            ));
        }
        let grantable = || self.iter().filter(|capability| capability.name != HTTP);
        grantable().find(|capability| capability.name.eq_ignore_ascii_case(name.trim())).ok_or_else(
            || {
                bad_input!(
                    "unknown grant `{name}`. {}",
                    names::suggest(name, grantable().map(|it| it.name.as_str()))
                )
            },
        )
    }
}
