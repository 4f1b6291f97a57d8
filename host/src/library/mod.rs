//! What a program calls: the `Host`, evals, new projects, and the export of spans.

pub mod eval;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
pub mod host;
pub mod init;
#[cfg(feature = "telemetry")]
mod telemetry;
