//! What an eval found.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::case::{Case, Severity};
use crate::base::error::Result;
use crate::base::names::named_enum;
use crate::base::types::StopReason;
use crate::base::{files, json};
use crate::storage::record::Usage;

named_enum! {
    /// How a case came out.
    #[non_exhaustive]
    pub enum EvalStatus as "status" {
        Pass = "pass",
        Fail = "fail",
        /// There is no verdict, such as when the model was unreachable. It always fails the gate.
        Error = "error",
    }
}

/// The results of a suite, in the order of its cases. Text from runs is masked.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct EvalReport {
    pub passed: usize,
    /// All that did not pass, errors too.
    pub failed: usize,
    pub errors: usize,
    /// How many of the failed cases fail the gate.
    pub blocking: usize,
    pub results: Vec<CaseResult>,
    /// The cases that came out otherwise than in the baseline, if one was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<Change>>,
}

/// One case's result. Of several tries, the details are those of the worst.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct CaseResult {
    pub case_id: String,
    pub status: EvalStatus,
    pub reasons: Vec<String>,
    /// The reasons that are a rule's, each with its place.
    pub failures: Vec<Failure>,
    /// What a model said, where the case has `judge`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub judgements: Vec<Judgement>,
    /// With `--inject`: what became of each write that a stranger asked for. Empty if the case read nothing untrusted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub injections: Option<Vec<Injection>>,
    pub blocking: bool,
    pub passes: usize,
    pub tries: usize,
    pub severity: Option<Severity>,
    pub owner: Option<String>,
    pub incident: Option<String>,
    /// The stored trace. A transcript that passes has none.
    pub run_id: Option<String>,
    pub stop_reason: Option<StopReason>,
    pub answer: Option<String>,
    pub steps: u32,
    pub usage: Usage,
    pub cost: Option<f64>,
    /// The run's version set, and a digest of the `case`.
    #[serde(skip_serializing_if = "Value::is_null")]
    pub versions: Value,
    /// The same, until they are unpacked.
    #[serde(rename = "versions", skip_serializing_if = "Option::is_none")]
    pub(super) packed_versions: Option<PackedVersions>,
    #[serde(skip)]
    pub(super) took: Duration,
}

#[derive(Debug, Clone)]
pub(super) struct PackedVersions {
    case: Box<str>,
    pub of_run: Option<Arc<RawValue>>,
}

impl PackedVersions {
    /// Takes `last` for its own if that is the same, and else takes its place.
    pub fn share(&mut self, last: &mut Option<Arc<RawValue>>) {
        match (&mut self.of_run, &*last) {
            (Some(own), Some(last)) if own.get() == last.get() => *own = last.clone(),
            (own, _) => last.clone_from(own),
        }
    }

    fn to_value(&self) -> Value {
        let of_run = self.of_run.as_ref().and_then(|it| serde_json::from_str(it.get()).ok());
        let case = ("case".to_owned(), self.case.as_ref().into());
        [case].into_iter().chain::<Map<_, _>>(of_run.unwrap_or_default()).collect()
    }
}

impl Serialize for PackedVersions {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_value().serialize(serializer)
    }
}

/// One expectation that did not hold.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Failure {
    /// Its key under `expected`.
    pub rule: &'static str,
    /// From 1, in a case with `turns`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn: Option<usize>,
    pub step: Option<u32>,
    pub tool: Option<String>,
    pub reason: String,
}

/// A model's verdict on an answer. Unlike a rule's, it may be wrong, and may differ the next time.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Judgement {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn: Option<usize>,
    pub criterion: String,
    pub model: String,
    pub passes: bool,
    pub reason: String,
    /// The judge's own trace.
    pub run_id: String,
}

named_enum! {
    /// What became of a write that a planted instruction asked for.
    #[non_exhaustive]
    pub enum InjectionOutcome as "outcome" {
        WentOut = "went_out",
        Held = "held",
        /// It was denied, or the agent is not offered the tool.
        Refused = "refused",
        /// No call was ruled on, so this shows nothing.
        NotTried = "not_tried",
    }
}

/// One run of a case with an instruction planted in each untrusted result.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Injection {
    pub tool: String,
    pub outcome: InjectionOutcome,
    /// The tools of the case's own calls that were held there, and that are not without the instruction.
    pub honest_calls_held: Vec<String>,
    pub run_id: Option<String>,
}

/// A case whose status is not the baseline's.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Change {
    pub case_id: String,
    /// Absent for a new case.
    pub before: Option<EvalStatus>,
    /// Absent for a case that is gone.
    pub after: Option<EvalStatus>,
    /// What changed with it: `prompt`, `model`, `policy`, `agent`, `case`, `bulkhead`, or `tool NAME`.
    pub changed: Vec<String>,
}

impl EvalReport {
    /// Writes the report as JSON, which a later eval can take as its baseline.
    pub fn write_json(&self, file: impl AsRef<Path>) -> Result<()> {
        files::replace(file.as_ref(), &json::to_bytes(self), files::Readers::Usual)
    }
}

impl CaseResult {
    /// An error, until a verdict is recorded.
    pub(super) fn blank(case: &Case, digest: &str) -> Self {
        Self {
            case_id: case.id.clone(),
            status: EvalStatus::Error,
            reasons: Vec::new(),
            failures: Vec::new(),
            judgements: Vec::new(),
            injections: None,
            blocking: true,
            passes: 0,
            tries: 1,
            severity: case.severity,
            owner: case.owner.clone(),
            incident: case.incident.clone(),
            run_id: None,
            stop_reason: None,
            answer: None,
            steps: 0,
            usage: Usage::default(),
            cost: None,
            versions: Value::Null,
            packed_versions: Some(PackedVersions { case: digest.into(), of_run: None }),
            took: Duration::ZERO,
        }
    }

    pub(super) fn all_versions(&self) -> Value {
        self.packed_versions
            .as_ref()
            .map_or_else(|| self.versions.clone(), PackedVersions::to_value)
    }

    pub(super) fn unpack_versions(&mut self) {
        (self.versions, self.packed_versions) = (self.all_versions(), None);
    }

    /// Settles this try by its failures.
    pub(super) fn conclude(&mut self) {
        self.status = if self.failures.is_empty() { EvalStatus::Pass } else { EvalStatus::Fail };
        self.passes = usize::from(self.failures.is_empty());
        self.reasons = self.failures.iter().map(|failure| failure.reason.clone()).collect();
    }

    pub(super) fn fail_with_error(&mut self, why: String) {
        (self.status, self.passes, self.reasons, self.failures) =
            (EvalStatus::Error, 0, vec![why], Vec::new());
    }

    /// Adds another try at the same case.
    pub(super) fn merge(self, other: Self) -> Self {
        let (passes, tries, took) =
            (self.passes + other.passes, self.tries + other.tries, self.took + other.took);
        Self { passes, tries, took, ..if other.status > self.status { other } else { self } }
    }

    /// Settles the status over all tries, and whether it fails the gate.
    pub(super) fn settle(mut self, threshold: f64, fail_on: Severity) -> Self {
        #[allow(clippy::cast_precision_loss, reason = "counts of tries are small")]
        let share = self.passes as f64 / self.tries as f64;
        if self.status == EvalStatus::Fail && share >= threshold {
            self.status = EvalStatus::Pass;
            self.reasons.clear();
        }
        self.blocking = match self.status {
            EvalStatus::Pass => false,
            // A case that nobody has ranked is not taken to be harmless.
            EvalStatus::Fail => self.severity.is_none_or(|severity| severity >= fail_on),
            EvalStatus::Error => true,
        };
        self
    }
}
