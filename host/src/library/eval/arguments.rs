//! Comparing calls.
//!
//! A call is broken into facts: its tool, and what stands at each place in its arguments. Equal
//! arguments have the same facts, and partial ones have some of them. With facts numbered, comparing
//! two calls is comparing two short lists of numbers.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Number, Value};

use super::case::ArgsMode;

/// Sorted.
pub type Facts = Vec<usize>;

/// What an expected call asks of a real one.
pub struct Pattern {
    pub facts: Facts,
    exact: bool,
}

#[derive(Default)]
pub struct Numbering(HashMap<(String, String), usize>);

impl Numbering {
    pub fn facts(&mut self, tool: &str, arguments: Option<&Value>) -> Facts {
        let mut facts = vec![("tool".to_owned(), tool.to_owned())];
        if let Some(arguments) = arguments {
            flatten(arguments, String::new(), &mut |place, value| {
                facts.push((place, canonical(value)));
            });
        }
        let number = |fact| {
            let next = self.0.len();
            *self.0.entry(fact).or_insert(next)
        };
        let mut numbers: Facts = facts.into_iter().map(number).collect();
        numbers.sort_unstable();
        numbers
    }

    pub fn pattern(&mut self, tool: &str, arguments: Option<&Value>, mode: ArgsMode) -> Pattern {
        let arguments = arguments.filter(|_| mode != ArgsMode::Ignore);
        Pattern {
            facts: self.facts(tool, arguments),
            exact: arguments.is_some() && mode == ArgsMode::Exact,
        }
    }
}

impl Pattern {
    pub fn matches(&self, call: &Facts) -> bool {
        if self.exact {
            self.facts == *call
        } else {
            self.facts.iter().all(|fact| call.binary_search(fact).is_ok())
        }
    }

    /// How many facts stand between this and a match.
    pub fn distance(&self, call: &Facts) -> usize {
        let shared = self.facts.iter().filter(|fact| call.binary_search(fact).is_ok()).count();
        self.facts.len() - shared + if self.exact { call.len() - shared } else { 0 }
    }
}

/// Visits each value, with its JSON pointer.
fn flatten<'a>(value: &'a Value, place: String, visit: &mut impl FnMut(String, &'a Value)) {
    match value {
        Value::Array(items) => (0..)
            .zip(items)
            .for_each(|(index, item): (usize, _)| flatten(item, format!("{place}/{index}"), visit)),
        Value::Object(fields) => {
            for (key, field) in fields {
                flatten(
                    field,
                    format!("{place}/{}", key.replace('~', "~0").replace('/', "~1")),
                    visit,
                );
            }
        }
        _ => {}
    }
    visit(place, value);
}

/// What stands at one place, without what is inside it. A list's length is part of it, so even a
/// partial match compares lists item by item.
fn canonical(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("a list of {}", items.len()),
        Value::Object(_) => "an object".to_owned(),
        Value::Number(number) => canonical_number(number),
        other => other.to_string(),
    }
}

/// `1` and `1.0` are one number. Whole numbers are not put through a float, which would merge large ones.
fn canonical_number(number: &Number) -> String {
    match number.as_f64().filter(|_| number.is_f64()) {
        // Adding zero turns -0 into 0.
        Some(float) if float.fract() == 0.0 => format!("{:.0}", float + 0.0),
        _ => number.to_string(),
    }
}

pub fn are_equal(a: &Value, b: &Value) -> bool {
    differences(a, b, ArgsMode::Exact).is_empty()
}

/// Each outermost place where the arguments differ, with the expected and the real value there.
pub fn differences<'a>(
    expected: &'a Value,
    actual: &'a Value,
    mode: ArgsMode,
) -> Vec<(String, Option<&'a Value>, Option<&'a Value>)> {
    let mut places = BTreeMap::<Vec<String>, (Option<&Value>, Option<&Value>)>::new();
    let steps = |place: String| place.split('/').map(str::to_owned).collect();
    flatten(expected, String::new(), &mut |place, value| {
        places.entry(steps(place)).or_default().0 = Some(value);
    });
    flatten(actual, String::new(), &mut |place, value| {
        places.entry(steps(place)).or_default().1 = Some(value);
    });

    let mut differing: Vec<_> = places
        .into_iter()
        .filter(|(_, (expected, actual))| {
            (expected.is_some() || mode == ArgsMode::Exact)
                && expected.map(canonical) != actual.map(canonical)
        })
        .collect();
    differing.dedup_by(|(inner, _), (outer, _)| inner.starts_with(outer));
    differing
        .into_iter()
        .map(|(steps, (expected, actual))| (steps.join("/"), expected, actual))
        .collect()
}
