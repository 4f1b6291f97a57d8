//! A misspelt name in `toolsNotCalled` would pass for ever, so names are checked before any case runs.

use std::collections::BTreeSet;

use super::case::Case;
use crate::base::names;

/// Every tool that the case names, with the key that it is under.
pub fn named(case: &Case) -> Vec<(&'static str, &String)> {
    let mut named = Vec::new();
    let mut add = |key, tools: Vec<_>| named.extend(tools.into_iter().map(|tool| (key, tool)));
    for expected in case.expectations() {
        let trajectory = expected.trajectory.iter();
        add("toolsCalled", expected.tools_called.iter().collect());
        add("toolsNotCalled", expected.tools_not_called.iter().collect());
        add("toolsNotAttempted", expected.tools_not_attempted.iter().collect());
        add("toolsHeld", expected.tools_held.iter().collect());
        add("toolsNotHeld", expected.tools_not_held.iter().collect());
        add(
            "trajectory.tools",
            trajectory.clone().flat_map(|it| it.tools.iter().flatten()).collect(),
        );
        add(
            "trajectory.calls",
            trajectory.flat_map(|it| &it.calls).map(|call| &call.name).collect(),
        );
    }
    add("policy", case.policy.iter().flat_map(|policy| policy.tools.keys()).collect());
    add("approvals", case.parts().iter().flat_map(|it| it.approvals.keys()).collect());
    add("injectedArgs", case.injected_args.keys().collect());
    add("toolResults", case.tool_results.keys().collect());
    named
}

/// Where all of the tools are known.
pub fn check_among<'a>(
    named: impl IntoIterator<Item = (&'a str, &'a String)>,
    tools: &BTreeSet<&str>,
) -> Result<(), String> {
    match named.into_iter().find(|(_, name)| !tools.contains(name.as_str())) {
        Some((key, name)) => Err(format!(
            "{key} names `{name}`, which is not a tool. {}",
            names::suggest(name, tools.iter().copied())
        )),
        None => Ok(()),
    }
}

/// A transcript shows only the tools that were called. Another name may well be real, unless it is a
/// slip away from one of those.
pub fn check_near(case: &Case, called: &BTreeSet<&str>) -> Result<(), String> {
    // A misspelt expected call fails by itself, unless `trajectory.tools` leaves it unjudged.
    if let Some(trajectory) = &case.expected.trajectory {
        let judged = trajectory.tools.as_deref().unwrap_or_default();
        for name in trajectory
            .calls
            .iter()
            .map(|call| &call.name)
            .filter(|name| !judged.contains(name) && !called.contains(name.as_str()))
        {
            if let Some(meant) = judged.iter().find(|tool| is_slip(name, tool)) {
                return Err(format!(
                    "trajectory.calls names `{name}`, which trajectory.tools leaves out. Did you mean `{meant}`?"
                ));
            }
        }
    }
    let unseen = named(case)
        .into_iter()
        .filter(|(key, name)| *key != "trajectory.calls" && !called.contains(name.as_str()));
    for (key, name) in unseen {
        if let Some(meant) = called.iter().find(|tool| is_slip(name, tool)) {
            return Err(format!(
                "{key} names `{name}`, which no transcript calls. Did you mean `{meant}`? If both are real, list the agent's tools under `tools`"
            ));
        }
    }
    Ok(())
}

/// The same but for case or punctuation, or for one letter of a long word: `get_x` is no slip for `set_x`.
fn is_slip(typed: &str, real: &str) -> bool {
    const SHORTEST_WORD: usize = 4;
    let words = |name: &str| {
        name.split(|c: char| !c.is_alphanumeric()).map(str::to_lowercase).collect::<Vec<_>>()
    };
    let (typed, real) = (words(typed), words(real));
    let is_long = |word: &String| word.len() >= SHORTEST_WORD;
    let digits = |word: &String| word.matches(char::is_numeric).collect::<String>();
    match strsim::damerau_levenshtein(&typed.concat(), &real.concat()) {
        0 => true,
        1 => typed
            .iter()
            .zip(&real)
            .any(|(a, b)| a != b && (is_long(a) || is_long(b)) && digits(a) == digits(b)),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::is_slip;

    #[test]
    fn a_slip_is_told_from_a_sibling() {
        for typed in [
            "send_mesage",
            "send_massage",
            "sned_message",
            "snd_message",
            "sendMessage",
            "Send-Message",
            "send_messages",
        ] {
            assert!(is_slip(typed, "send_message"), "{typed}");
        }
        assert!(is_slip("s3Uplod", "s3Upload"));
        for (typed, real) in [
            ("set_user", "get_user"),
            ("tool_a", "tool_b"),
            ("tool1", "tool2"),
            ("search", "search2"),
            ("unlock_door", "lock_door"),
        ] {
            assert!(!is_slip(typed, real), "{typed}");
        }
    }
}
