//! What a run uses: the sandbox and its capabilities, tools, models and memory.

pub mod capability;
pub mod lock;
pub mod memory;
pub mod model;
pub mod registry;
pub mod sandbox;
pub mod tool;
