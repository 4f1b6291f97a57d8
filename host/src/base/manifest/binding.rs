//! What an argument can be bound to.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use parking_lot::Mutex;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::base::error::{Error, Result, bad_input};
use crate::base::names;

const CONTEXT: &str = "run.context.";

/// A fact about a run, which the host can put in a tool's argument.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Binding {
    User,
    Tenant,
    Thread,
    Task,
    RunId,
    /// Made by [`Binding::context`].
    Context(ContextName),
}

/// Names a value of a run's [context](crate::RunOptions::context).
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ContextName(&'static str);

impl ContextName {
    pub fn as_str(self) -> &'static str {
        &self.0[CONTEXT.len()..]
    }
}

impl Binding {
    /// Every value but those of the context, in order.
    pub const ALL: &[Self] = &[Self::User, Self::Tenant, Self::Thread, Self::Task, Self::RunId];

    /// `run.context.NAME`.
    pub fn context(name: &str) -> Result<Self> {
        /// A binding is `Copy`, so each name is kept, once, for as long as the process lasts.
        static KNOWN: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        names::check_plain("a value of the context", name).map_err(Error::Input)?;
        let (whole, mut known) = (format!("{CONTEXT}{name}"), KNOWN.lock());
        let kept = known.get(whole.as_str()).copied().unwrap_or_else(|| whole.leak());
        known.insert(kept);
        Ok(Self::Context(ContextName(kept)))
    }

    /// Its name in JSON and in a manifest.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::User => "run.user",
            Self::Tenant => "run.tenant",
            Self::Thread => "run.thread",
            Self::Task => "run.task",
            Self::RunId => "run.id",
            Self::Context(name) => name.0,
        }
    }
}

impl fmt::Display for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Binding {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some((start, name)) = text.trim().split_at_checked(CONTEXT.len())
            && start.eq_ignore_ascii_case(CONTEXT)
        {
            return Self::context(name);
        }
        let known = Self::ALL.iter().find(|it| it.as_str().eq_ignore_ascii_case(text.trim()));
        known.copied().ok_or_else(|| {
            let valid = Self::ALL.iter().map(|it| it.as_str()).chain(["run.context.NAME"]);
            bad_input!("unknown binding `{text}`. {}", names::suggest(text, valid))
        })
    }
}

impl Serialize for Binding {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for Binding {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
