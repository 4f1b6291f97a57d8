//! Amounts that add up as people expect: 0.1 and 0.2 make 0.3.

use std::fmt;

use bigdecimal::{BigDecimal, Signed};
use serde::{Deserialize, Serialize};
use serde_json::Number;

/// Zero or more. It comes from a JSON number, so it has a few hundred digits at most.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(try_from = "Number", into = "Number")]
pub struct Decimal(BigDecimal);

impl Decimal {
    pub fn one() -> Self {
        Self(1.into())
    }

    pub fn add(&mut self, more: &Self, times: u32) {
        self.0 += &more.0 * times;
    }

    /// The same text for `120`, `120.0` and `1.2e2`, and another for any other value.
    pub fn spelling(number: &Number) -> String {
        let exact = number.to_string().parse::<BigDecimal>();
        exact.map_or_else(|_| number.to_string(), |it| it.normalized().to_scientific_notation())
    }
}

impl TryFrom<Number> for Decimal {
    type Error = &'static str;

    fn try_from(number: Number) -> Result<Self, Self::Error> {
        let exact = number.to_string().parse::<BigDecimal>().ok();
        exact.filter(|it| !it.is_negative()).map(Self).ok_or("an amount must be 0 or more")
    }
}

/// For showing. A sum with more digits than a JSON number keeps is rounded.
impl From<Decimal> for Number {
    fn from(decimal: Decimal) -> Self {
        decimal.to_string().parse().unwrap_or(u64::MAX.into())
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.normalized().to_plain_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn number(text: &str) -> Number {
        text.parse().unwrap()
    }

    #[test]
    fn a_number_has_one_spelling() {
        for (one, other, are_same) in [
            ("120", "120.0", true),
            ("120", "1.2e2", true),
            ("0", "-0.0", true),
            ("120", "12", false),
            ("120", "-120", false),
            ("9007199254740993", "9007199254740992", false),
        ] {
            let [one, other] = [one, other].map(|it| Decimal::spelling(&number(it)));
            assert_eq!(one == other, are_same, "{one} {other}");
        }
    }

    #[test]
    fn a_tiny_amount_is_not_lost_beside_a_huge_one() {
        let [huge, tiny] = ["1e300", "1e-300"].map(|it| Decimal::try_from(number(it)).unwrap());
        let mut sum = huge.clone();
        sum.add(&tiny, 1);
        assert!(sum > huge);
    }
}
