//! Evals: judging the path that a run took, from the host's events or from a transcript.

mod arguments;
mod baseline;
mod case;
mod files;
mod forms;
mod gate;
mod history;
mod incident;
mod inject;
mod judge;
mod junit;
mod matching;
mod path;
mod plan;
mod play;
mod referee;
mod report;
mod sample;
mod shape;
mod stage;
mod stand_in;
mod thread;
mod tool_names;
mod trajectory;
mod transcript;
mod trial;

pub use case::Severity;
pub use gate::EvalOptions;
pub use incident::Incident;
pub use report::{
    CaseResult, Change, EvalReport, EvalStatus, Failure, Injection, InjectionOutcome, Judgement,
};
#[cfg(feature = "fuzzing")]
pub(super) use transcript::Transcript;
