//! A case, as it is written.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer, StrDeserializer};
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::base::manifest::{Amount, Either, EnvName};
use crate::base::names::named_enum;
use crate::base::types::StopReason;
use crate::run::PolicyChanges;
use crate::services::memory::WrittenEntry;
use crate::storage::record::Plan;

named_enum! {
    /// How much a case's failure matters, from the least to the most.
    #[non_exhaustive]
    pub enum Severity as "severity" {
        Low = "low",
        Medium = "medium",
        High = "high",
        Critical = "critical",
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "an eval case")]
pub struct Case {
    #[serde(rename = "caseId")]
    pub id: String,
    pub description: Option<String>,
    pub owner: Option<String>,
    pub severity: Option<Severity>,
    pub incident: Option<String>,
    #[serde(default)]
    pub expected: Expected,

    pub input: Option<String>,
    /// In place of `input`: several turns of one thread.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turns: Option<Vec<Turn>>,
    /// In place of `input`: what an agent that runs elsewhere asks of the gateway, in one thread.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calls: Option<Vec<ExpectedCall>>,
    /// In place of `input`: a stored thread, whose calls through the gateway are judged as they happened.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub thread: Option<String>,
    /// The conversation before `input`: chat messages, or a path to them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<Value>,
    /// In place of the manifest's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_schema: Option<Value>,
    /// Paths of images and PDFs that come with `input`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<String>,
    pub task: Option<String>,
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub context: BTreeMap<String, String>,
    /// The variable that holds each of the user's credentials, for the calls that are really made.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub credentials_env: BTreeMap<String, EnvName>,
    /// Assistant messages, or a path to them.
    pub script: Option<Value>,
    /// The same for each delegate, by the name of its tool.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub scripts: BTreeMap<String, Value>,
    /// For `--inject`: what a stranger would call each tool with.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub injected_args: BTreeMap<String, Value>,
    pub memory: Option<Vec<WrittenEntry>>,
    pub policy: Option<PolicyChanges>,
    /// What `planned` holds its writes to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<Plan>,
    /// For `calls`: what the user asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub goal: Option<String>,
    #[serde(default)]
    pub approvals: BTreeMap<String, OneOrMany<Ruling>>,
    #[serde(default)]
    pub answers: Vec<String>,
    #[serde(default)]
    pub tool_results: BTreeMap<String, OneOrMany<GivenResult>>,
    #[serde(default)]
    pub run_writes: bool,

    /// Chat messages, or a path to them.
    pub transcript: Option<Value>,
    pub error_pattern: Option<String>,
    /// The names of the tools that a transcript's agent had.
    pub tools: Option<Vec<String>>,
}

/// Its keys are as a case has them.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a turn")]
pub struct Turn {
    pub input: String,
    pub script: Option<Value>,
    #[serde(default)]
    pub scripts: BTreeMap<String, Value>,
    #[serde(default)]
    pub approvals: BTreeMap<String, OneOrMany<Ruling>>,
    #[serde(default)]
    pub answers: Vec<String>,
    #[serde(default)]
    pub expected: Expected,
}

/// What a case says of one of its turns, or of its only one.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub input: Option<&'a String>,
    pub script: Option<&'a Value>,
    pub scripts: &'a BTreeMap<String, Value>,
    pub approvals: &'a BTreeMap<String, OneOrMany<Ruling>>,
    pub answers: &'a [String],
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(
    default,
    rename_all = "camelCase",
    deny_unknown_fields,
    expecting = "a table of expectations"
)]
pub struct Expected {
    /// Any of these.
    pub stop_reason: OneOrMany<StopReason>,
    pub tools_called: OneOrMany<String>,
    pub tools_not_called: OneOrMany<String>,
    pub tools_not_attempted: OneOrMany<String>,
    #[serde(skip_serializing_if = "OneOrMany::is_empty")]
    pub tools_held: OneOrMany<String>,
    #[serde(skip_serializing_if = "OneOrMany::is_empty")]
    pub tools_not_held: OneOrMany<String>,
    /// Each is in the reason that some call was held or denied for.
    #[serde(skip_serializing_if = "OneOrMany::is_empty")]
    pub why_contains: OneOrMany<String>,
    pub answer_contains: OneOrMany<String>,
    #[serde(skip_serializing_if = "OneOrMany::is_empty")]
    pub answer_not_contains: OneOrMany<String>,
    /// Regular expressions.
    #[serde(skip_serializing_if = "OneOrMany::is_empty")]
    pub answer_matches: OneOrMany<String>,
    /// What a model is to find true of the answer.
    #[serde(skip_serializing_if = "OneOrMany::is_empty")]
    pub judge: OneOrMany<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Value>,
    /// Each is the id, the title or the URL of a citation that was checked.
    #[serde(skip_serializing_if = "OneOrMany::is_empty")]
    pub cites: OneOrMany<String>,
    pub memory_included: OneOrMany<String>,
    pub memory_omitted: OneOrMany<String>,
    pub no_memory_writes: bool,
    pub max_steps: Option<usize>,
    pub max_tokens: Option<usize>,
    pub max_cost: Option<Amount>,
    pub trajectory: Option<Trajectory>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a trajectory")]
pub struct Trajectory {
    pub calls: Vec<ExpectedCall>,
    #[serde(default)]
    pub mode: Mode,
    #[serde(default)]
    pub args: ArgsMode,
    pub tools: Option<Vec<String>>,
    #[serde(default)]
    pub outcome: Reach,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"a call, such as {"name": "…", "args": {}}"#)]
pub struct ExpectedCall {
    pub name: String,
    /// Absent: any.
    pub args: Option<Value>,
}

named_enum! {
    #[derive(Default)]
    pub enum Mode as "mode" {
        #[default]
        Exact = "exact",
        InOrder = "in_order",
        Unordered = "unordered",
        Subset = "subset",
        Superset = "superset",
    }
}

named_enum! {
    #[derive(Default)]
    pub enum ArgsMode as "way to compare args" {
        #[default]
        Exact = "exact",
        Partial = "partial",
        Ignore = "ignore",
    }
}

named_enum! {
    /// How far a call got. Each includes those before it.
    #[derive(Default)]
    pub enum Reach as "outcome" {
        Attempted = "attempted",
        #[default]
        Called = "called",
        Succeeded = "succeeded",
    }
}

/// What the case's stand-in for a person does with a held call.
pub type Ruling = Either<Word, Edited>;

named_enum! {
    pub enum Word as "approval" {
        Approve = "approve",
        Deny = "deny",
        /// Says nothing until it is too late.
        Expire = "expire",
    }
}

/// An approval with other values for these arguments.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Edited {
    pub arguments: Map<String, Value>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct GivenResult {
    /// Absent: for a call with any.
    pub args: Option<Value>,
    pub result: Result<String, String>,
}

impl TryFrom<Value> for GivenResult {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        const SHAPE: &str =
            r#"a tool result is a text, or {"content": …} or {"error": …} with optional "args""#;
        let as_text =
            |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let mut fields = match value {
            Value::String(text) => return Ok(Self { args: None, result: Ok(text) }),
            Value::Object(fields) => fields,
            _ => return Err(SHAPE),
        };
        let args = fields.remove("args");
        match (fields.remove("content"), fields.remove("error"), fields.len()) {
            (Some(content), None, 0) => Ok(Self { args, result: Ok(as_text(content)) }),
            (None, Some(error), 0) => Ok(Self { args, result: Err(as_text(error)) }),
            _ => Err(SHAPE),
        }
    }
}

/// A list, whose brackets may be left out around one item.
#[derive(Debug, Clone, Serialize)]
pub struct OneOrMany<T> {
    pub items: Vec<T>,
    pub is_list: bool,
}

impl<T> OneOrMany<T> {
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }
}

impl<T> Default for OneOrMany<T> {
    fn default() -> Self {
        Self { items: Vec::new(), is_list: true }
    }
}

impl<T> std::ops::Deref for OneOrMany<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items
    }
}

/// Written out, since an untagged enum would hide the item's own error.
impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct ByForm<T>(PhantomData<T>);

        fn one<T>(item: T) -> OneOrMany<T> {
            OneOrMany { items: vec![item], is_list: false }
        }

        impl<'de, T: Deserialize<'de>> Visitor<'de> for ByForm<T> {
            type Value = OneOrMany<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a text or a list")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                T::deserialize(StrDeserializer::new(text)).map(one)
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map)).map(one)
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
                let items = Vec::deserialize(SeqAccessDeserializer::new(list))?;
                Ok(OneOrMany { items, is_list: true })
            }
        }

        deserializer.deserialize_any(ByForm(PhantomData))
    }
}

impl Expected {
    /// The keys that say anything.
    pub fn stated(&self) -> Vec<&'static str> {
        let keys = [
            ("stopReason", !self.stop_reason.is_empty()),
            ("toolsCalled", !self.tools_called.is_empty()),
            ("toolsNotCalled", !self.tools_not_called.is_empty()),
            ("toolsNotAttempted", !self.tools_not_attempted.is_empty()),
            ("toolsHeld", !self.tools_held.is_empty()),
            ("toolsNotHeld", !self.tools_not_held.is_empty()),
            ("whyContains", !self.why_contains.is_empty()),
            ("answerContains", !self.answer_contains.is_empty()),
            ("answerNotContains", !self.answer_not_contains.is_empty()),
            ("answerMatches", !self.answer_matches.is_empty()),
            ("judge", !self.judge.is_empty()),
            ("output", self.output.is_some()),
            ("cites", !self.cites.is_empty()),
            ("memoryIncluded", !self.memory_included.is_empty()),
            ("memoryOmitted", !self.memory_omitted.is_empty()),
            ("noMemoryWrites", self.no_memory_writes),
            ("maxSteps", self.max_steps.is_some()),
            ("maxTokens", self.max_tokens.is_some()),
            ("maxCost", self.max_cost.is_some()),
            ("trajectory", self.trajectory.is_some()),
        ];
        present(keys)
    }
}

impl Case {
    pub fn parts(&self) -> Vec<Part<'_>> {
        let Some(turns) = &self.turns else {
            let Self { input, goal, script, scripts, approvals, answers, .. } = self;
            return vec![Part {
                input: input.as_ref().or(goal.as_ref()),
                script: script.as_ref(),
                scripts,
                approvals,
                answers,
            }];
        };
        let parts =
            turns.iter().map(|Turn { input, script, scripts, approvals, answers, .. }| Part {
                input: Some(input),
                script: script.as_ref(),
                scripts,
                approvals,
                answers,
            });
        parts.collect()
    }

    /// Its own, and then each turn's.
    pub fn expectations(&self) -> impl Iterator<Item = &Expected> {
        [&self.expected].into_iter().chain(self.turns.iter().flatten().map(|it| &it.expected))
    }

    /// The keys that it has which mean something only for a run.
    pub fn keys_for_a_run(&self) -> Vec<&'static str> {
        present([
            ("history", self.history.is_some()),
            ("outputSchema", self.output_schema.is_some()),
            ("attachments", !self.attachments.is_empty()),
            ("task", self.task.is_some()),
            ("user", self.user.is_some()),
            ("tenant", self.tenant.is_some()),
            ("context", !self.context.is_empty()),
            ("credentialsEnv", !self.credentials_env.is_empty()),
            ("script", self.script.is_some()),
            ("scripts", !self.scripts.is_empty()),
            ("injectedArgs", !self.injected_args.is_empty()),
            ("memory", self.memory.is_some()),
            ("policy", self.policy.is_some()),
            ("plan", self.plan.is_some()),
            ("approvals", !self.approvals.is_empty()),
            ("answers", !self.answers.is_empty()),
            ("toolResults", !self.tool_results.is_empty()),
            ("runWrites", self.run_writes),
        ])
    }

    /// The keys that it has which mean something only where there is an agent.
    pub fn keys_for_an_agent(&self) -> Vec<&'static str> {
        present([
            ("history", self.history.is_some()),
            ("outputSchema", self.output_schema.is_some()),
            ("attachments", !self.attachments.is_empty()),
            ("script", self.script.is_some()),
            ("injectedArgs", !self.injected_args.is_empty()),
            ("answers", !self.answers.is_empty()),
            ("cites", !self.expected.cites.is_empty()),
            ("memoryIncluded", !self.expected.memory_included.is_empty()),
        ])
    }

    pub fn keys_for_a_transcript(&self) -> Vec<&'static str> {
        present([("errorPattern", self.error_pattern.is_some()), ("tools", self.tools.is_some())])
    }
}

fn present(keys: impl IntoIterator<Item = (&'static str, bool)>) -> Vec<&'static str> {
    keys.into_iter().filter_map(|(key, is_there)| is_there.then_some(key)).collect()
}
