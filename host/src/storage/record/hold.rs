//! Why a call is held, or is not made.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Number;

use crate::base::manifest::Per;

/// The terms on which a call waits for approval.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Hold {
    /// An approval overrides these, and no others.
    pub reasons: Vec<HoldReason>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub totals: Vec<TotalSoFar>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub editable: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Timestamp>,
    /// Whether its tool has a rule that may hold it again after an approval.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_recur: bool,
    /// A digest of each of its tool's settings, to say later which has changed.
    pub settings: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "rule", rename_all = "snake_case", rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum HoldReason {
    /// The verdict is `approval_required`.
    Verdict,
    /// A later turn of its thread has begun.
    Overtaken,
    /// The same call ran, or may have, at this time.
    Once { ran_at: Timestamp },
    /// It would pass the total that these words describe.
    Total { total: String },
    /// This argument is not an amount that can be added up.
    Amount { argument: String },
}

/// Where one of a held call's totals stands. The call itself is not in it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct TotalSoFar {
    /// Absent where calls are counted.
    pub sum: Option<String>,
    pub per: Per,
    pub window: Option<String>,
    pub max: Number,
    pub so_far: Number,
}

impl TotalSoFar {
    /// Such as "the count of calls for this user in 1 day".
    pub fn name(&self) -> String {
        let what = self
            .sum
            .as_ref()
            .map_or("the count of calls".to_owned(), |name| format!("the total of `{name}`"));
        let window = self.window.as_ref().map(|window| format!(" in {window}")).unwrap_or_default();
        format!("{what} for this {}{window}", self.per)
    }
}

/// Why a call was not made, where that is no fault of the agent's.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum Withheld {
    /// The same call is held, under way or in doubt. Another user's is not named.
    #[non_exhaustive]
    Repeat {
        run_id: Option<String>,
        call_id: Option<String>,
    },
    Expired,
}
