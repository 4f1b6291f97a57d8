//! Pairing expected calls with real ones.

use std::collections::{HashMap, VecDeque};

use super::arguments::{Facts, Pattern};
use super::case::Mode;

/// What no pairing could place. Both are empty exactly when the trajectory holds.
#[derive(Debug, Default)]
pub struct Mismatch {
    /// Indices of expected calls.
    pub missing: Vec<usize>,
    /// Indices of real calls that the mode does not allow.
    pub extra: Vec<usize>,
    /// For each real call, the expected one that it stands for.
    pub paired: Vec<Option<usize>>,
}

pub fn mismatch(expected: &[Pattern], actual: &[Facts], mode: Mode) -> Mismatch {
    let mut paired = vec![None; actual.len()];
    match mode {
        // Once two sequences part, what follows says nothing, so these report the first place alone.
        Mode::Exact => {
            let same = expected
                .iter()
                .zip(actual)
                .take_while(|(pattern, call)| pattern.matches(call))
                .count();
            paired.iter_mut().take(same).enumerate().for_each(|(index, pair)| *pair = Some(index));
            let at_the_parting = |length: usize| Vec::from_iter((same < length).then_some(same));
            Mismatch {
                missing: at_the_parting(expected.len()),
                extra: at_the_parting(actual.len()),
                paired,
            }
        }
        // The earliest match leaves the most for the rest, so here the first fit is the best.
        Mode::InOrder => {
            let mut next = 0;
            for (call, pair) in actual.iter().zip(&mut paired) {
                if expected.get(next).is_some_and(|pattern| pattern.matches(call)) {
                    *pair = Some(next);
                    next += 1;
                }
            }
            Mismatch {
                missing: Vec::from_iter((next < expected.len()).then_some(next)),
                extra: Vec::new(),
                paired,
            }
        }
        Mode::Unordered | Mode::Subset | Mode::Superset => {
            let pairing = Pairing::largest(expected, actual);
            let unpaired = |side: &[Option<usize>], matters: bool| {
                (0..side.len()).filter(|index| matters && side[*index].is_none()).collect()
            };
            Mismatch {
                missing: unpaired(&pairing.call_of, mode != Mode::Subset),
                extra: unpaired(&pairing.pattern_of, mode != Mode::Superset),
                paired: pairing.pattern_of,
            }
        }
    }
}

/// A maximum bipartite matching, by augmenting paths. Edges are found as they are needed, since
/// alike calls have a square number of them.
struct Pairing<'a> {
    expected: &'a [Pattern],
    actual: &'a [Facts],
    calls_with: HashMap<usize, Vec<usize>>,
    call_of: Vec<Option<usize>>,
    pattern_of: Vec<Option<usize>>,
    /// The pattern from which the search came to each call.
    reached_from: Vec<Option<usize>>,
}

impl<'a> Pairing<'a> {
    fn largest(expected: &'a [Pattern], actual: &'a [Facts]) -> Self {
        let mut calls_with = HashMap::<usize, Vec<usize>>::new();
        for (index, facts) in actual.iter().enumerate() {
            for fact in facts {
                calls_with.entry(*fact).or_default().push(index);
            }
        }
        let none = vec![None; actual.len()];
        let mut pairing = Self {
            expected,
            actual,
            calls_with,
            call_of: vec![None; expected.len()],
            pattern_of: none.clone(),
            reached_from: none,
        };
        (0..expected.len()).for_each(|pattern| pairing.place(pattern));
        pairing
    }

    /// Finds the pattern a call, moving others on if it must.
    fn place(&mut self, start: usize) {
        let (mut queue, mut reached) = (VecDeque::from([start]), Vec::new());
        while let Some(pattern) = queue.pop_front() {
            // Any match has the pattern's rarest fact.
            let with_fact = |fact| self.calls_with.get(fact).map_or(&[][..], Vec::as_slice);
            let candidates = self.expected[pattern]
                .facts
                .iter()
                .map(with_fact)
                .min_by_key(|calls| calls.len())
                .unwrap_or_default();
            let fits = |call: usize| self.expected[pattern].matches(&self.actual[call]);

            if let Some(&free) =
                candidates.iter().find(|call| self.pattern_of[**call].is_none() && fits(**call))
            {
                self.shift(pattern, free);
                // After a search that fails, these stay marked: no later one can get further from them.
                for call in reached {
                    self.reached_from[call] = None;
                }
                return;
            }
            for &call in candidates {
                if let (Some(holder), None) = (self.pattern_of[call], self.reached_from[call])
                    && fits(call)
                {
                    self.reached_from[call] = Some(pattern);
                    reached.push(call);
                    queue.push_back(holder);
                }
            }
        }
    }

    /// Gives the call to the pattern, and that pattern's old call to the one before it in the search.
    fn shift(&mut self, pattern: usize, call: usize) {
        let mut next = Some((pattern, call));
        while let Some((pattern, call)) = next {
            self.pattern_of[call] = Some(pattern);
            next = self.call_of[pattern]
                .replace(call)
                .and_then(|old| Some((self.reached_from[old]?, old)));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    use super::super::arguments::{Numbering, differences};
    use super::super::case::ArgsMode;
    use super::*;

    type JudgedCall = (&'static str, Value);

    /// The rule as the manual states it, with none of the machinery.
    fn fits(expected: &Value, actual: &Value, mode: ArgsMode) -> bool {
        match (expected, actual) {
            _ if mode == ArgsMode::Ignore => true,
            (Value::Object(expected), Value::Object(actual)) => {
                (mode == ArgsMode::Partial || expected.len() == actual.len())
                    && expected
                        .iter()
                        .all(|(key, it)| actual.get(key).is_some_and(|other| fits(it, other, mode)))
            }
            (Value::Array(expected), Value::Array(actual)) => {
                expected.len() == actual.len()
                    && expected.iter().zip(actual).all(|(a, b)| fits(a, b, mode))
            }
            (Value::Number(expected), Value::Number(actual)) => {
                expected.as_f64() == actual.as_f64()
            }
            _ => expected == actual,
        }
    }

    /// The most expected calls that can be placed, by trying every way.
    fn most_placed(
        expected: &[JudgedCall],
        actual: &[Option<&JudgedCall>],
        ordered: bool,
        args: ArgsMode,
    ) -> usize {
        let Some((first, rest)) = expected.split_first() else { return 0 };
        let places = (0..actual.len()).filter(|at| {
            actual[*at].is_some_and(|call| call.0 == first.0 && fits(&first.1, &call.1, args))
        });
        let with = places.map(|at| {
            let mut left = actual.to_vec();
            left[if ordered { 0 } else { at }..=at].fill(None);
            1 + most_placed(rest, &left, ordered, args)
        });
        with.max().unwrap_or(0).max(most_placed(rest, actual, ordered, args))
    }

    fn arguments() -> impl Strategy<Value = Value> {
        let leaf = select(vec![
            json!(1),
            json!(1.0),
            json!(true),
            json!("1"),
            json!(null),
            json!([1]),
            json!({ "0": 1 }),
            json!({}),
            json!([{ "0": 1 }]),
            json!([{}]),
        ]);
        let value = prop_oneof![3 => Just(json!(1)), 1 => leaf];
        proptest::collection::vec((select(vec!["a", "b", "c", "a/0"]), value), 0..4)
            .prop_map(Value::from_iter)
    }

    fn calls() -> impl Strategy<Value = Vec<JudgedCall>> {
        proptest::collection::vec((select(vec!["x", "x", "x", "y"]), arguments()), 0..7)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1500, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_matcher_agrees_with_brute_force(expected in calls(), actual in calls(), args in select(ArgsMode::ALL)) {
            let mut numbering = Numbering::default();
            let patterns: Vec<Pattern> = expected.iter().map(|(tool, it)| numbering.pattern(tool, Some(it), args)).collect();
            let facts: Vec<Facts> = actual.iter().map(|(tool, it)| numbering.facts(tool, Some(it))).collect();
            let all: Vec<Option<&JudgedCall>> = actual.iter().map(Some).collect();
            let (in_order, any_order) = (most_placed(&expected, &all, true, args), most_placed(&expected, &all, false, args));
            for mode in Mode::ALL {
                let holds = match mode {
                    Mode::Exact => in_order == expected.len() && in_order == actual.len(),
                    Mode::InOrder => in_order == expected.len(),
                    Mode::Unordered => any_order == expected.len() && any_order == actual.len(),
                    Mode::Subset => any_order == actual.len(),
                    Mode::Superset => any_order == expected.len(),
                };
                let found = mismatch(&patterns, &facts, *mode);
                prop_assert_eq!(found.missing.is_empty() && found.extra.is_empty(), holds, "{}", mode);
            }
            prop_assert_eq!(mismatch(&patterns, &facts, Mode::Unordered).missing.len(), expected.len() - any_order);
        }

        #[test]
        fn differences_are_shown_exactly_where_there_is_no_match(a in arguments(), b in arguments(), args in select(vec![ArgsMode::Exact, ArgsMode::Partial])) {
            prop_assert_eq!(differences(&a, &b, args).is_empty(), fits(&a, &b, args));
        }
    }

    #[test]
    fn numbers_compare_by_value_and_large_ones_stay_apart() {
        let equal = |a: &str, b: &str| {
            super::super::arguments::are_equal(&a.parse().unwrap(), &b.parse().unwrap())
        };
        assert!(
            equal("1", "1.0") && equal("-0.0", "0") && equal("1e3", "1000") && equal("0.10", "0.1")
        );
        assert!(
            !equal("true", "1")
                && !equal("9007199254740993", "9007199254740992")
                && !equal("9007199254740993", "9007199254740992.0")
        );
    }
}
