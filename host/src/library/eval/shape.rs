//! Whether a case's keys go together, and whether it checks anything.

use regex::Regex;

use super::case::{Case, Expected, OneOrMany};
use crate::base::types::StopReason;

const MAX_TURNS: usize = 200;
const ONE_SUBJECT: &str =
    "a case takes exactly one of `input`, `turns`, `calls`, `thread` and `transcript`";

/// What a transcript can't show.
const NEEDS_A_RUN: &[&str] = &[
    "cites",
    "memoryIncluded",
    "memoryOmitted",
    "noMemoryWrites",
    "maxTokens",
    "maxCost",
    "toolsHeld",
    "toolsNotHeld",
    "whyContains",
];

/// Refuses a case that could pass while it checks nothing.
pub fn check(case: &Case) -> Result<(), String> {
    const RUN: &str = "an input, which is run";
    let (expected, stated) = (&case.expected, case.expected.stated());
    let of_transcript = case.keys_for_a_transcript().first().map(|key| (*key, "a transcript"));
    let of_agent = case.keys_for_an_agent().first().map(|key| (*key, RUN));
    if case.goal.is_some() && case.calls.is_none() {
        return Err(
            "`goal` is only for a case with `calls`. A run's goal is its `input`".to_owned()
        );
    }
    let misplaced = match (&case.input, &case.calls, &case.thread, &case.transcript) {
        (None, None, None, None) if let Some(turns) = &case.turns => {
            let of_one = ["history", "attachments", "script", "scripts", "approvals", "answers"];
            if let Some(key) = case.keys_for_a_run().into_iter().find(|it| of_one.contains(it)) {
                return Err(format!(
                    "{key} is not for a case with `turns`. Each turn has its own script, scripts, approvals and answers"
                ));
            } else if !(1..=MAX_TURNS).contains(&turns.len()) {
                return Err(format!("`turns` must have 1 to {MAX_TURNS} turns"));
            }
            of_transcript
        }
        _ if case.turns.is_some() => return Err(ONE_SUBJECT.to_owned()),
        (Some(_), None, None, None) => of_transcript,
        (None, Some(calls), None, None) if calls.is_empty() => {
            return Err("`calls` is empty".to_owned());
        }
        (None, Some(_), None, None) => of_transcript.or(of_agent),
        (None, None, Some(_), None) => {
            let of_run =
                case.keys_for_a_run().into_iter().find(|key| !["user", "tenant"].contains(key));
            of_transcript.or(of_agent).or(of_run.map(|key| (key, RUN)))
        }
        (None, None, None, Some(_)) => {
            let unseen = stated.iter().copied().filter(|key| NEEDS_A_RUN.contains(key));
            let other_stop = expected
                .stop_reason
                .iter()
                .any(|reason| *reason != StopReason::Success)
                .then_some("a stopReason other than success");
            case.keys_for_a_run()
                .into_iter()
                .chain(unseen)
                .chain(other_stop)
                .next()
                .map(|key| (key, RUN))
        }
        _ => return Err(ONE_SUBJECT.to_owned()),
    };
    let is_blank = |text: &String| text.trim().is_empty();
    let problem = if let Some((key, subject)) = misplaced {
        &format!("{key} is only for a case with {subject}. Take it out")
    } else if [&case.id]
        .into_iter()
        .chain(case.parts().iter().filter_map(|it| it.input))
        .chain(&case.task)
        .chain(&case.user)
        .chain(&case.tenant)
        .chain(case.expectations().flat_map(|it| &*it.why_contains))
        .chain(case.parts().iter().flat_map(|it| it.answers))
        .any(is_blank)
    {
        "`caseId`, `input`, `task`, `user`, `tenant`, `answers` and `whyContains` must not be blank"
    } else if case.expectations().all(|it| it.stated().is_empty()) {
        "`expected` is empty, so the case would check nothing"
    } else if case.tool_results.values().any(OneOrMany::is_empty) {
        "`toolResults` has an empty list. Give a result, or leave the tool out"
    } else {
        return case.expectations().try_for_each(check_expected);
    };
    Err(problem.to_owned())
}

fn check_expected(expected: &Expected) -> Result<(), String> {
    for (key, texts) in [
        ("answerContains", &expected.answer_contains),
        ("answerNotContains", &expected.answer_not_contains),
        ("answerMatches", &expected.answer_matches),
        ("judge", &expected.judge),
    ] {
        if texts.iter().any(|it| it.trim().is_empty()) {
            return Err(format!("`{key}` has a blank text, which says nothing of an answer"));
        }
    }
    if expected.trajectory.as_ref().is_some_and(|it| it.tools.as_ref().is_some_and(Vec::is_empty)) {
        return Err("`trajectory.tools` is empty, so no call would be judged".to_owned());
    }
    let check = |pattern: &String| {
        Regex::new(pattern)
            .map(drop)
            .map_err(|cause| format!("`answerMatches` is not valid: {cause}"))
    };
    expected.answer_matches.iter().try_for_each(check)
}
