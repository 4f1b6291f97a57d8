use wasmtime::component::ResourceTableError;
use wasmtime_wasi::I32Exit;

use crate::base::files::is_shortage;
use crate::base::manifest::{Breach, Limit, Limits};
use crate::storage::journal::Halt;

/// Wasmtime has no public type for these, so its words are all there is. Tests pin each one.
const LIMITS_KNOWN_BY_TEXT: &[(&str, Limit)] = &[
    ("fuel allocated for hostcalls", Limit::TransferBytes),
    ("store handle limit exceeded", Limit::Handles),
];

/// Why a call into a guest did not return.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The host ended it.
    #[error(transparent)]
    Halt(#[from] Halt),
    /// The host ran out of memory, address space or files. That is no fault of the guest's.
    #[error(
        "the host had no room for an instance: {0}. Each needs a few open files, and memory and address space up to memory_mb under [limits]"
    )]
    NoRoom(String),
    /// The guest ended it.
    #[error("{0}")]
    Trap(String),
}

impl From<Breach> for Fault {
    fn from(breach: Breach) -> Self {
        Self::Halt(breach.into())
    }
}

impl Fault {
    pub(super) fn new(error: wasmtime::Error, limits: &Limits) -> Self {
        let error = match error.downcast::<Halt>() {
            Ok(halt) => return halt.into(),
            Err(error) => error,
        };
        if matches!(error.downcast_ref(), Some(ResourceTableError::Full)) {
            return limits.breach(Limit::Handles).into();
        }
        if let Some(I32Exit(code)) = error.downcast_ref() {
            return Self::Trap(format!("it exited with code {code}"));
        }
        let cause = error.root_cause().to_string();
        if error.is::<wasmtime::OutOfMemory>() || is_shortage(error.as_ref()) {
            return Self::NoRoom(cause);
        }
        match LIMITS_KNOWN_BY_TEXT.iter().find(|(text, _)| cause.contains(text)) {
            Some((_, limit)) => limits.breach(*limit).into(),
            None => Self::Trap(cause),
        }
    }
}
