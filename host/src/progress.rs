//! What a host tells its front end while it works.

use std::sync::Arc;

use crate::event::Event;

/// One thing that has just happened, or is about to take time.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// A run has started or is being continued, and the store knows it.
    #[non_exhaustive]
    Run { run_id: &'a str },
    /// A run has recorded this event. Its data is masked.
    Event(&'a Event),
    /// A piece of the model's text, without known secrets. Only a run's own observer gets these. A
    /// new `reply` starts the text afresh, and the last reply of a run is its answer.
    #[non_exhaustive]
    Text { run_id: &'a str, reply: u32, text: &'a str },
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

pub fn nobody() -> Observer {
    Arc::new(|_| ())
}

/// One run's own observer, if it has one.
#[derive(Clone, Default)]
pub struct Follower {
    pub observer: Option<Observer>,
    /// Whether it takes the model's text as it comes, for which the model is asked for a stream.
    pub wants_text: bool,
}

impl Follower {
    pub fn new(observer: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(observer)), wants_text: true }
    }
}

impl std::fmt::Debug for Follower {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.observer.is_some() { "an observer" } else { "none" })
    }
}
