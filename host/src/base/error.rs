use std::fmt::Display;
use std::path::Path;

/// Why something could not be done, sorted by who can put it right.
///
/// A run that starts does not end in one of these: it ends with a [`StopReason`](crate::StopReason).
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file, a flag or a request is wrong. The message names the place, the cause and the fix.
    #[error("{0}")]
    Input(String),
    /// There is no such run.
    #[error("{0}")]
    NotFound(String),
    /// The run does not stand where the request takes it to, as when a call is decided twice.
    #[error("{0}")]
    Conflict(String),
    /// A component imports something that it was not granted. None of its code ran.
    #[error("{0}")]
    NotGranted(String),
    /// The machine or the store failed.
    #[error("{0}")]
    Host(String),
    /// There is no room for the run now. Nothing was stored, and it may be tried again.
    #[error("{0}")]
    Busy(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// The same kind of error, with its message rewritten.
    pub fn map_message(mut self, rewrite: impl FnOnce(&str) -> String) -> Self {
        let (Self::Input(message)
        | Self::NotFound(message)
        | Self::Conflict(message)
        | Self::NotGranted(message)
        | Self::Busy(message)
        | Self::Host(message)) = &mut self;
        *message = rewrite(message);
        self
    }

    pub(crate) fn unreadable(path: &Path, cause: &std::io::Error) -> Self {
        let path = path.display();
        Self::Input(match cause.kind() {
            std::io::ErrorKind::NotFound => format!("{path} does not exist. Check the path"),
            std::io::ErrorKind::InvalidData => {
                format!("{path} is not UTF-8 text. Save it as UTF-8")
            }
            _ => format!("can't read {path}: {cause}"),
        })
    }

    pub(crate) fn told_to_stop() -> Self {
        Self::Host(
            "the host was told to stop before this was stored, so nothing was changed".to_owned(),
        )
    }

    pub(crate) fn thread_is_busy() -> Self {
        Self::Busy("the thread's earlier turns took longer than timeout_s under [limits], so nothing was changed. Try again".to_owned())
    }

    pub(crate) fn host(doing: impl Display, cause: impl Display) -> Self {
        Self::Host(format!("can't {doing}: {cause:#}"))
    }
}

/// Builds an [`Error::Input`] from a format string.
macro_rules! bad_input {
    ($($message:tt)+) => { $crate::base::error::Error::Input(format!($($message)+)) };
}
pub(crate) use bad_input;

/// Builds an [`Error::Conflict`] from a format string.
macro_rules! conflict {
    ($($message:tt)+) => { $crate::base::error::Error::Conflict(format!($($message)+)) };
}
pub(crate) use conflict;
