//! Generated from the WIT.
#![allow(clippy::pedantic)]

mod all_imports {
    wasmtime::component::bindgen!({ world: "all-imports", imports: { default: async | trappable } });
}

mod is_agent {
    wasmtime::component::bindgen!({
        world: "is-agent",
        exports: { default: async },
        with: { "bulkhead:agent/types": super::imports::types },
    });
}

mod is_tool {
    wasmtime::component::bindgen!({
        world: "is-tool",
        exports: { default: async },
        with: { "bulkhead:agent/types": super::imports::types },
    });
}

pub use all_imports::bulkhead::agent as imports;
pub use is_agent::exports::bulkhead::agent::agent;
pub use is_agent::{IsAgent, IsAgentPre};
pub use is_tool::IsToolPre;

use crate::base::attachment::AttachmentRef;
use crate::base::types::{Scope, SideEffect, Tier, ToolSpec, ToolStatus};
use crate::storage::record::{Finish, Note};
use imports::types;

/// Converts both ways between a WIT enum and the host's, which have the same cases.
macro_rules! same_cases {
    ($wit:ty, $ours:ty: $($case:ident),+) => {
        impl From<$wit> for $ours {
            fn from(value: $wit) -> Self {
                match value { $(<$wit>::$case => Self::$case,)+ }
            }
        }

        impl From<$ours> for $wit {
            fn from(value: $ours) -> Self {
                match value { $(<$ours>::$case => Self::$case,)+ }
            }
        }
    };
}

same_cases!(types::Scope, Scope: Project, Task, User);
same_cases!(types::Tier, Tier: Working, Episodic, Semantic);
same_cases!(types::SideEffect, SideEffect: Read, Draft, Write);
same_cases!(agent::Status, ToolStatus: Ok, Refused, Error);
same_cases!(imports::model::Finish, Finish: Complete, Length, Filtered);

impl From<Note> for types::Entry {
    fn from(Note { id, scope, tier, text, created_at, .. }: Note) -> Self {
        Self {
            id,
            scope: scope.into(),
            tier: tier.into(),
            text,
            created_at: created_at.to_string(),
        }
    }
}

impl From<&AttachmentRef> for types::Attachment {
    fn from(it: &AttachmentRef) -> Self {
        Self { id: it.id.clone(), media_type: it.media_type.clone(), bytes: it.bytes }
    }
}

impl From<&ToolSpec> for types::ToolSpec {
    fn from(spec: &ToolSpec) -> Self {
        Self {
            name: spec.name.clone(),
            description: spec.description.clone(),
            parameters: spec.parameters.to_string(),
            side_effect: spec.side_effect.into(),
        }
    }
}
