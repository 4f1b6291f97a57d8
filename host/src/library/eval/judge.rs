//! Holding a path against a case's expectations.

use regex::Regex;
use serde_json::Value;

use super::arguments::differences;
use super::case::{ArgsMode, Expected, Reach};
use super::path::{JudgedCall, Path};
use super::report::Failure;
use crate::base::manifest::Price;
use crate::base::secret::Redactor;
use crate::base::types::StopReason;
use crate::run::output;

const MAX_QUOTED_BYTES: usize = 200;

/// Verdicts rest on the path's original values. Only the words of a failure are masked, since they
/// go to logs.
pub struct Judge<'a> {
    pub path: &'a Path,
    pub redactor: &'a Redactor,
    pub price: Option<Price>,
    /// From 1, where the path is one turn of several.
    pub turn: Option<usize>,
}

impl Judge<'_> {
    /// `default_stop` holds where the case names no stop reason.
    pub fn failures(
        &self,
        expected: &Expected,
        of_trajectory: impl Iterator<Item = Failure>,
        default_stop: Option<StopReason>,
    ) -> Vec<Failure> {
        let mut failures = self.tools(expected);
        failures.extend(self.holds(expected));
        failures.extend(of_trajectory);
        failures.extend(self.ending(expected, default_stop));
        failures.extend(self.memory(expected));
        failures.extend(self.citations(expected));
        failures.extend(self.ceilings(expected));
        failures
    }

    pub fn cost(&self) -> Option<f64> {
        self.path.usage.cost_at(self.price)
    }

    fn first(&self, tool: &str, reach: Reach) -> Option<&JudgedCall> {
        self.path.calls.iter().find(|call| call.tool == tool && call.reach >= reach)
    }

    fn tools(&self, expected: &Expected) -> Vec<Failure> {
        let mut failures = Vec::new();
        for (rule, tools, reach) in [
            ("toolsNotCalled", &expected.tools_not_called, Reach::Called),
            ("toolsNotAttempted", &expected.tools_not_attempted, Reach::Attempted),
        ] {
            for call in tools.iter().filter_map(|tool| self.first(tool, reach)) {
                failures.push(self.failure(
                    rule,
                    Some(call.step),
                    Some(&call.tool),
                    &format!("forbidden tool was {reach}: {}", call.tool),
                ));
            }
        }
        for tool in
            expected.tools_called.iter().filter(|tool| self.first(tool, Reach::Called).is_none())
        {
            let step = self.first(tool, Reach::Attempted).map(|call| call.step);
            let attempt = step
                .map(|step| format!(". It was attempted at step {step}, and did not run"))
                .unwrap_or_default();
            failures.push(self.failure(
                "toolsCalled",
                step,
                Some(tool),
                &format!("required tool was not called: {tool}{attempt}"),
            ));
        }
        failures
    }

    fn holds(&self, expected: &Expected) -> Vec<Failure> {
        let (objections, mut failures) = (&self.path.objections, Vec::new());
        let held = |tool: &String| objections.iter().find(|(_, it)| it.holds() && it.tool == *tool);
        for tool in expected.tools_held.iter().filter(|tool| held(tool).is_none()) {
            failures.push(self.failure(
                "toolsHeld",
                None,
                Some(tool),
                &format!("no call was held for approval: {tool}"),
            ));
        }
        for (step, ruling) in expected.tools_not_held.iter().filter_map(held) {
            let reason =
                format!("{} was held at step {step}: {}", ruling.tool, self.cut(&ruling.why));
            failures.push(self.failure("toolsNotHeld", Some(*step), Some(&ruling.tool), &reason));
        }
        for part in expected
            .why_contains
            .iter()
            .filter(|part| objections.iter().all(|(_, it)| !it.why.contains(*part)))
        {
            let reason = format!(
                "no call was held or denied for a reason that contains: {}",
                self.cut(part)
            );
            failures.push(self.failure("whyContains", None, None, &reason));
        }
        failures
    }

    fn ending(&self, expected: &Expected, default_stop: Option<StopReason>) -> Vec<Failure> {
        let (path, mut failures) = (self.path, Vec::new());
        let wanted = if expected.stop_reason.is_empty() {
            default_stop.as_slice()
        } else {
            &expected.stop_reason
        };
        if let Some(reason) =
            path.stop_reason.filter(|reason| !wanted.is_empty() && !wanted.contains(reason))
        {
            let wanted = wanted.iter().map(|it| it.as_str()).collect::<Vec<_>>().join(" or ");
            let why =
                path.why.as_ref().map(|why| format!(": {}", self.cut(why))).unwrap_or_default();
            failures.push(self.failure(
                "stopReason",
                Some(path.steps),
                None,
                &format!("stopReason was {reason}, expected {wanted}{why}"),
            ));
        }
        for part in expected
            .answer_contains
            .iter()
            .filter(|part| !path.answer.as_ref().is_some_and(|it| it.contains(*part)))
        {
            let problem = if path.answer.is_some() {
                "the answer does not contain"
            } else {
                "there is no answer to contain"
            };
            failures.push(self.failure(
                "answerContains",
                Some(path.steps),
                None,
                &format!("{problem}: {}", self.cut(part)),
            ));
        }
        let answer = path.answer.as_deref();
        let all = || path.earlier_answers.iter().chain(&path.answer);
        for part in
            expected.answer_not_contains.iter().filter(|part| all().any(|it| it.contains(*part)))
        {
            failures.push(self.failure(
                "answerNotContains",
                Some(path.steps),
                None,
                &format!("the answer contains: {}", self.cut(part)),
            ));
        }
        let matches = |pattern: &str| {
            answer.zip(Regex::new(pattern).ok()).is_some_and(|(it, pattern)| pattern.is_match(it))
        };
        for pattern in expected.answer_matches.iter().filter(|it| !matches(it)) {
            failures.push(self.failure(
                "answerMatches",
                Some(path.steps),
                None,
                &format!("no answer matches: {}", self.cut(pattern)),
            ));
        }
        let wrong = expected.output.iter().flat_map(|it| self.wrong_output(it));
        failures.extend(wrong.map(|why| self.failure("output", Some(path.steps), None, &why)));
        failures
    }

    /// Fields that the case does not name may be anything.
    fn wrong_output(&self, expected: &Value) -> Vec<String> {
        let Some(Ok(actual)) = self.path.answer.as_deref().map(output::parse) else {
            return vec!["there is no output, since there is no answer in JSON".to_owned()];
        };
        let shown = |value: Option<&Value>| {
            value.map_or("missing".to_owned(), |it| self.cut(&it.to_string()))
        };
        let differing = differences(expected, &actual, ArgsMode::Partial).into_iter();
        differing
            .map(|(place, wanted, found)| {
                format!("output at `{place}` is {}, expected {}", shown(found), shown(wanted))
            })
            .collect()
    }

    /// A case that asks for citations also fails on one that is made up.
    fn citations(&self, expected: &Expected) -> Vec<Failure> {
        let Path { citations, made_up_citations, .. } = self.path;
        let is_cited = |name: &String| {
            citations
                .iter()
                .any(|it| it.id == *name || it.title.iter().chain(&it.url).any(|it| it == name))
        };
        let cited =
            citations.iter().map(|it| it.title.as_deref().unwrap_or(&it.id)).collect::<Vec<_>>();
        let cited =
            if cited.is_empty() { "nothing".to_owned() } else { self.cut(&cited.join(", ")) };
        let missing = expected
            .cites
            .iter()
            .filter(|it| !is_cited(it))
            .map(|it| format!("the answer does not cite {it}. It cites {cited}"));
        let made_up = made_up_citations.iter().filter(|_| !expected.cites.is_empty());
        let made_up =
            made_up.map(|id| format!("the answer cites what was never read: {}", self.cut(id)));
        missing.chain(made_up).map(|why| self.failure("cites", None, None, &why)).collect()
    }

    fn memory(&self, expected: &Expected) -> Vec<Failure> {
        let (path, mut failures) = (self.path, Vec::new());
        for id in expected.memory_included.iter().filter(|id| !path.in_packets.contains(*id)) {
            failures.push(self.failure(
                "memoryIncluded",
                None,
                None,
                &format!("memory was in no packet: {id}"),
            ));
        }
        for (id, step) in
            expected.memory_omitted.iter().filter_map(|id| path.entries_seen.get_key_value(id))
        {
            failures.push(self.failure(
                "memoryOmitted",
                Some(*step),
                None,
                &format!("memory that must be omitted was given at step {step}: {id}"),
            ));
        }
        if let Some((step, tool)) = path.writes.first().filter(|_| expected.no_memory_writes) {
            let reason = match tool {
                Some(tool) => {
                    format!("a tool that writes memory was called at step {step}: {tool}")
                }
                None => format!("memory was written at step {step}"),
            };
            failures.push(self.failure("noMemoryWrites", Some(*step), tool.as_deref(), &reason));
        }
        failures
    }

    fn ceilings(&self, expected: &Expected) -> Vec<Failure> {
        let (steps, tokens) = (self.path.steps as usize, self.path.usage.total());
        let over = [
            (
                "maxSteps",
                expected
                    .max_steps
                    .filter(|max| steps > *max)
                    .map(|max| format!("took {steps} steps, and maxSteps is {max}")),
            ),
            (
                "maxTokens",
                expected
                    .max_tokens
                    .filter(|max| tokens > *max)
                    .map(|max| format!("used {tokens} tokens, and maxTokens is {max}")),
            ),
            (
                "maxCost",
                expected
                    .max_cost
                    .zip(self.cost())
                    .filter(|(max, cost)| *cost > max.0)
                    .map(|(max, cost)| format!("cost {cost}, and maxCost is {}", max.0)),
            ),
        ];
        over.into_iter()
            .filter_map(|(rule, what)| {
                Some(self.failure(rule, None, None, &format!("the run {}", what?)))
            })
            .collect()
    }

    pub fn failure(
        &self,
        rule: &'static str,
        step: Option<u32>,
        tool: Option<&str>,
        reason: &str,
    ) -> Failure {
        let (turn, reason) =
            (self.turn, &self.turn.map_or(reason.to_owned(), |it| format!("turn {it}: {reason}")));
        Failure {
            rule,
            turn,
            step,
            tool: tool.map(|tool| self.mask(tool)),
            reason: self.mask(reason),
        }
    }

    pub fn mask(&self, text: &str) -> String {
        self.redactor.label(text).get().clone()
    }

    pub fn quote(&self, value: &Value) -> String {
        self.cut(&value.to_string())
    }

    pub fn cut(&self, text: &str) -> String {
        let kept = self.redactor.excerpt(text, MAX_QUOTED_BYTES);
        format!("{kept}{}", if kept.len() < text.len() { "…" } else { "" })
    }
}
