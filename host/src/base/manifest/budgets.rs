//! `[budgets]`: what all the runs of one user, or of one tenant, may use together.

use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::{Amount, Limit};
use crate::base::time::Age;

#[derive(Debug, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct BudgetsSection {
    #[cfg_attr(test, schemars(with = "Option<Allowance>"))]
    user: Option<Spanned<Allowance>>,
    #[cfg_attr(test, schemars(with = "Option<Allowance>"))]
    tenant: Option<Spanned<Allowance>>,
}

impl BudgetsSection {
    /// Each with the limit that it is known by.
    pub fn each(&self) -> impl Iterator<Item = (Limit, &Spanned<Allowance>)> {
        let both = [(Limit::UserBudget, &self.user), (Limit::TenantBudget, &self.tenant)];
        both.into_iter().filter_map(|(limit, allowance)| Some((limit, allowance.as_ref()?)))
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a budget, such as { runs = 500, window = \"1 day\" }")]
pub struct Allowance {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runs: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<Amount>,
    pub window: Age,
}

impl Allowance {
    pub fn check(&self, has_a_price: bool) -> Result<(), &'static str> {
        match (self.runs, self.tokens, self.cost) {
            (None, None, None) => {
                Err("this budget limits nothing. Give `runs`, `tokens` or `cost`")
            }
            (.., Some(_)) if !has_a_price => Err(
                "a budget's `cost` needs prices. Add price = { input = …, output = … } under [model]",
            ),
            _ => Ok(()),
        }
    }
}
