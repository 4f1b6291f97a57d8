//! `[policy]`, as written.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use toml::Spanned;

use super::Either;
use crate::base::decimal::Decimal;
use crate::base::names::named_enum;
use crate::base::time::Age;
use crate::base::types::Verdict;

#[derive(Debug, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct PolicySection {
    pub read: Verdict,
    pub draft: Verdict,
    pub write: Verdict,
    pub unknown: Unknown,
    /// How long a call stays held, unless its tool's rule says otherwise.
    pub expires: Option<Age>,
    /// The name of the model that makes plans, in place of `[model]`.
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub planner: Option<Spanned<String>>,
    #[cfg_attr(test, schemars(with = "BTreeMap<String, WrittenRule>"))]
    pub tools: BTreeMap<String, Spanned<WrittenRule>>,
}

impl Default for PolicySection {
    fn default() -> Self {
        Self {
            read: Verdict::Allow,
            draft: Verdict::Allow,
            write: Verdict::ApprovalRequired,
            unknown: Unknown::Deny,
            expires: None,
            planner: None,
            tools: BTreeMap::new(),
        }
    }
}

named_enum! {
    /// What comes of a call to a tool that does not exist.
    pub enum Unknown as "rule for unknown tools" {
        /// It ends the run.
        Deny = "deny",
        /// The agent is told, and goes on.
        Error = "error",
    }
}

pub type WrittenRule = Either<Verdict, Box<RuleTable>>;

/// One tool's rule. With neither `verdict` nor `if`, the tool's class gives the verdict.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct RuleTable {
    pub verdict: Option<Verdict>,
    /// A JSON Schema over the call's arguments.
    #[serde(rename = "if")]
    pub condition: Option<Value>,
    pub then: Option<Verdict>,
    #[serde(rename = "else")]
    pub otherwise: Option<Verdict>,
    pub same: Option<Vec<String>>,
    pub once: Option<Age>,
    pub total: Option<Either<Vec<Total>, Total>>,
    pub editable: Option<Vec<String>>,
    pub expires: Option<Age>,
}

impl RuleTable {
    pub fn totals(&self) -> &[Total] {
        match &self.total {
            Some(Either::Short(several)) => several,
            Some(Either::Table(one)) => std::slice::from_ref(one),
            None => &[],
        }
    }

    pub fn has_verdict(&self) -> bool {
        self.condition.is_some() || self.verdict.or(self.then).or(self.otherwise).is_some()
    }

    pub fn has_guards(&self) -> bool {
        let Self { same, once, total, editable, expires, .. } = self;
        same.is_some()
            || once.is_some()
            || total.is_some()
            || editable.is_some()
            || expires.is_some()
    }

    /// With what `below` says where this says nothing.
    pub fn over(self, below: Self) -> Self {
        let verdict = if self.has_verdict() { self.clone() } else { below.clone() };
        Self {
            same: self.same.or(below.same),
            once: self.once.or(below.once),
            total: self.total.or(below.total),
            editable: self.editable.or(below.editable),
            expires: self.expires.or(below.expires),
            ..verdict
        }
    }
}

impl PolicySection {
    /// How far back its rules count calls.
    pub fn counts_since(&self) -> Option<Timestamp> {
        let of_rule = |rule: RuleTable| {
            let windows = rule
                .totals()
                .iter()
                .filter(|it| it.per != Per::Run)
                .map(|it| it.window.map_or(Timestamp::MIN, Age::ago));
            windows.chain(rule.once.map(Age::ago)).min()
        };
        self.tools.values().filter_map(|rule| of_rule(rule.get_ref().to_table())).min()
    }
}

impl WrittenRule {
    pub fn to_table(&self) -> RuleTable {
        match self {
            Self::Short(verdict) => RuleTable { verdict: Some(*verdict), ..RuleTable::default() },
            Self::Table(table) => RuleTable::clone(table),
        }
    }
}

/// A limit on what a tool's calls add up to.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a total, such as { per = \"user\", max = 3 }")]
pub struct Total {
    /// The argument that is added up. Absent: the calls are counted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sum: Option<String>,
    pub per: Per,
    /// Absent: for all time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<Age>,
    pub max: Decimal,
    #[serde(default)]
    pub over: Over,
}

named_enum! {
    /// Whose calls are added up together.
    #[non_exhaustive]
    pub enum Per as "`per`" {
        User = "user",
        Tenant = "tenant",
        Thread = "thread",
        Run = "run",
    }
}

named_enum! {
    /// What comes of a call that would pass a total.
    #[derive(Default)]
    pub enum Over as "`over`" {
        #[default]
        ApprovalRequired = "approval_required",
        Deny = "deny",
    }
}
