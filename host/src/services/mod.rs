//! What a run uses: the sandbox and its capabilities, tools, models and memory.

pub mod capability;
pub mod memory;
pub mod model;
pub mod sandbox;
pub mod tool;
