//! What every part builds on: the manifest, errors and shared types, secrets, and the network.

pub mod attachment;
pub mod decimal;
pub mod error;
pub mod files;
pub mod json;
pub mod language;
pub mod manifest;
pub mod names;
pub mod net;
pub mod paths;
pub mod run_error;
pub mod secret;
pub mod time;
pub mod types;
