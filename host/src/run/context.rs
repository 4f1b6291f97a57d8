//! The values that a backend gives one run, and the instructions that name them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::{Captures, Regex};

use crate::base::error::{Error, Result, bad_input};
use crate::base::names;

const MAX_VALUES: usize = 64;
const MAX_VALUE_KIB: usize = 8;

static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\{\{ *context\.([A-Za-z0-9_-]+) *\}\}").expect("the pattern is valid")
});

pub fn check(context: &BTreeMap<String, String>) -> Result<()> {
    if context.len() > MAX_VALUES {
        return Err(bad_input!("the context can have at most {MAX_VALUES} values"));
    }
    for (name, value) in context {
        names::check_plain("a value of the context", name).map_err(Error::Input)?;
        if value.len() > MAX_VALUE_KIB << 10 {
            return Err(bad_input!(
                "`{name}` in the context is longer than the limit of {MAX_VALUE_KIB} KiB"
            ));
        }
    }
    Ok(())
}

/// The names of the values that these instructions give to the model.
pub fn named_in(instructions: &str) -> Vec<&str> {
    // Most have none, and are spared compiling the pattern.
    if !instructions.contains("{{") {
        return Vec::new();
    }
    PLACEHOLDER.captures_iter(instructions).filter_map(|it| Some(it.get(1)?.as_str())).collect()
}

/// In one pass, so that a value can't name another. A run of store format 1 keeps its text as it was.
pub fn fill(instructions: &str, context: &BTreeMap<String, String>) -> String {
    if context.is_empty() {
        return instructions.to_owned();
    }
    let value =
        |found: &Captures| context.get(&found[1]).map_or(&found[0], String::as_str).to_owned();
    PLACEHOLDER.replace_all(instructions, value).into_owned()
}
