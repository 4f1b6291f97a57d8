//! Wording that the terminal and the dashboard share.

pub mod audit;
pub mod entry;
pub mod event;
pub mod text;

use crate::{Comparison, Source};
use text::counted;

pub fn duration(millis: f64) -> String {
    match millis {
        ..1e3 => format!("{millis:.1} ms"),
        ..12e4 => format!("{:.1} s", millis / 1e3),
        ..72e5 => format!("{:.0} min", millis / 6e4),
        _ => format!("{:.1} h", millis / 36e5),
    }
}

/// With enough places to show a cost of one call.
pub fn amount(cost: f64) -> String {
    if cost > 0.0 && cost < 1.0 { format!("{cost:.4}") } else { format!("{cost:.2}") }
}

pub fn missed(comparison: &Comparison) -> String {
    format!(
        "the wrapper missed {}",
        counted(comparison.missed.len(), "internal decision", "internal decisions")
    )
}

pub fn drift_warning(comparison: &Comparison) -> Option<&'static str> {
    let is_inferred = comparison.missed.iter().any(|event| event.source == Source::Inferred);
    is_inferred.then_some("The agent emitted nothing, so its decisions are inferred, and can drift from what it really did.")
}

/// For a model, or the holder of a user's token. Other messages have paths and commands that are the operator's.
#[cfg(feature = "servers")]
pub fn for_outsider(error: &crate::RunError) -> String {
    use crate::{Error, RunError};
    match error {
        RunError::NoSuchRun { .. } | RunError::Other(Error::NotFound(_)) => {
            "there is no such run or call"
        }
        RunError::OverBudget { .. } => "the budget is used up for now. Try again later",
        RunError::TooManyRuns | RunError::Other(Error::Busy(_)) => {
            "the server is busy. Try again shortly"
        }
        RunError::Other(Error::Input(why)) if !why.contains(".toml") => why,
        RunError::Other(_) => "the server could not do this",
        other => return other.to_string(),
    }
    .to_owned()
}
