//! Finding and reading case files.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use super::case::Case;
use crate::base::error::{Error, Result, bad_input};
use crate::base::{files, names};

const MAX_FILE_MIB: usize = 256;

/// A case as its file has it. Parsed, it takes ten times the room.
pub struct Written {
    pub text: Box<RawValue>,
    pub file: Arc<Path>,
}

impl Written {
    pub fn parse(&self) -> Result<Filed> {
        let case = serde_json::from_str(self.text.get());
        let case = case.map_err(|cause| bad_input!("{}: {cause}", self.file.display()))?;
        Ok(Filed { case, file: self.file.clone() })
    }
}

/// What is kept of a case that was found to be one.
#[derive(Deserialize)]
#[serde(from = "Case")]
struct Outline {
    id: String,
    /// The paths of its scripts, its transcript and its history.
    named: Vec<String>,
}

impl From<Case> for Outline {
    fn from(case: Case) -> Self {
        let parts = case.parts().into_iter();
        let scripts = parts.flat_map(|it| it.script.into_iter().chain(it.scripts.values()));
        let named = scripts.chain(&case.transcript).chain(&case.history).filter_map(Value::as_str);
        Self { named: named.map(str::to_owned).collect(), id: case.id }
    }
}

/// A case, and the file that it is in.
pub struct Filed {
    pub case: Case,
    pub file: Arc<Path>,
}

impl Filed {
    pub fn error(&self, cause: impl Display) -> Error {
        error_in(&self.file, &self.case, cause)
    }

    /// Has bad input name the case.
    pub fn place(&self, error: Error) -> Error {
        match error {
            Error::Input(cause) => self.error(cause),
            other => other,
        }
    }

    /// The file that a `script` or a `transcript` names, if it names one.
    pub fn path_in(&self, value: &Value) -> Option<PathBuf> {
        Some(beside(&self.file, value.as_str()?))
    }
}

pub fn error_in(file: &Path, case: &Case, why: impl Display) -> Error {
    bad_input!("{}, case `{}`: {why}", file.display(), case.id)
}

/// The cases in these files and folders, in order. Every path must have one.
pub fn read_cases(paths: &[PathBuf]) -> Result<Vec<Written>> {
    let (mut cases, mut not_cases, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    let (mut ids, mut named) = (Vec::new(), HashSet::new());
    for path in paths {
        let mut found = Vec::new();
        collect(path, &mut HashSet::new(), &mut found)?;
        if found.is_empty() {
            return Err(bad_input!(
                "{} has no cases. Put them in .json or .jsonl files",
                path.display()
            ));
        }
        for file in found.into_iter().filter(|file| seen.insert(real(file))) {
            let file: Arc<Path> = file.into();
            let read = files::read_text(&file, MAX_FILE_MIB).and_then(|text| {
                Ok((parse_values::<Outline>(&file, &text)?, parse_values(&file, &text)?))
            });
            match read {
                Ok((outlines, _)) if outlines.is_empty() => {
                    return Err(bad_input!("{} has no cases", file.display()));
                }
                Ok((outlines, texts)) => {
                    for outline in outlines {
                        named.extend(outline.named.iter().map(|it| real(&beside(&file, it))));
                        ids.push(outline.id);
                    }
                    cases
                        .extend(texts.into_iter().map(|text| Written { text, file: file.clone() }));
                }
                Err(error) => not_cases.push((real(&file), error)),
            }
        }
    }

    // A script, a transcript or a history may lie among the cases that name it. Any other file must be cases.
    let mut errors: Vec<Error> = not_cases
        .into_iter()
        .filter(|(file, _)| !named.contains(file))
        .map(|(_, error)| error)
        .collect();
    // A case file that is wrong names nothing, so its transcripts show as wrong too.
    if errors.len() > 1 {
        return Err(Error::Input(
            errors.iter().take(20).map(Error::to_string).collect::<Vec<_>>().join("\n"),
        ));
    }
    errors.pop().map_or(Ok(()), Err)?;

    let mut files_by_id = HashMap::new();
    for (id, case) in ids.iter().zip(&cases) {
        if let Some(first) = files_by_id.insert(id, &case.file) {
            return Err(case.parse()?.error(format_args!(
                "this caseId is in {} already. Give each case its own",
                first.display()
            )));
        }
    }
    Ok(cases)
}

fn beside(file: &Path, relative: &str) -> PathBuf {
    file.parent().unwrap_or(file).join(relative)
}

fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

fn collect(path: &Path, entered: &mut HashSet<PathBuf>, found: &mut Vec<PathBuf>) -> Result<()> {
    if !path.is_dir() {
        found.push(path.to_owned());
    } else if entered.insert(real(path)) {
        let listed = path.read_dir().and_then(|items| items.map(|item| Ok(item?.path())).collect());
        let mut items: Vec<PathBuf> = listed.map_err(|cause| Error::unreadable(path, &cause))?;
        items.sort();
        for item in items {
            let is_hidden =
                item.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
            let is_json = item.extension().is_some_and(|it| {
                ["json", "jsonl", "ndjson"].iter().any(|known| it.eq_ignore_ascii_case(known))
            });
            if !is_hidden && (is_json || item.is_dir()) {
                collect(&item, entered, found)?;
            }
        }
    }
    Ok(())
}

/// One value, a JSON list of them, or JSON Lines.
pub fn read_values<T: DeserializeOwned>(file: &Path) -> Result<Vec<T>> {
    parse_values(file, &files::read_text(file, MAX_FILE_MIB)?)
}

fn parse_values<T: DeserializeOwned>(file: &Path, text: &str) -> Result<Vec<T>> {
    let values = if text.trim_start().starts_with('[') {
        serde_json::from_str(text)
    } else {
        serde_json::Deserializer::from_str(text).into_iter().collect()
    };
    values.map_err(|error| {
        let hint = if error.is_syntax() { files::pasting_hint(text, error.line()) } else { "" };
        bad_input!(
            "{}, line {}: {}{hint}",
            file.display(),
            error.line(),
            names::explain_json(&error)
        )
    })
}
