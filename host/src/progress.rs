//! What a host tells its front end while it works.

use std::sync::Arc;

use crate::trace::Event;

/// One thing that has just happened, or is about to take time.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// A run has started, or is being continued.
    #[non_exhaustive]
    Run { run_id: &'a str },
    /// A run has recorded this event. Its data is masked.
    Event(&'a Event),
    /// A wait has begun, such as "compiling agent.wasm". It lasts until the next report.
    Waiting(&'a str),
    /// This much of a long piece of work is done, such as "evaluating".
    #[non_exhaustive]
    Counted { what: &'a str, done: usize, total: usize },
    /// The operator should know this, though the work goes on.
    Warning(&'a str),
}

/// Called on the thread that is doing the work, so it should return quickly.
pub type Observer = Arc<dyn Fn(Progress<'_>) + Send + Sync>;
