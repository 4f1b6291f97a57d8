const PREFIXES: &[&str] = &["sk-", "sk_live_", "ghp_", "github_pat_", "xoxb-", "AKIA", "AIza"];
const NAME_ENDINGS: &[&str] = &["key", "token", "secret", "password"];
const SHORTEST: usize = 8;

/// Whether the text has a well-known token, or a value under a name such as `API_KEY`.
pub fn holds_credential(text: &str) -> bool {
    let has_token =
        text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c)).any(|word| {
            word.len() >= 2 * SHORTEST && PREFIXES.iter().any(|prefix| word.starts_with(prefix))
        });
    has_token
        || text.match_indices(['=', ':']).any(|(at, _)| is_assignment(&text[..at], &text[at + 1..]))
}

fn is_assignment(before: &str, after: &str) -> bool {
    let quotes = [' ', '"', '\''];
    let name = before.trim_end_matches(quotes).as_bytes();
    let is_named = |ending: &&str| {
        name.len() >= ending.len()
            && name[name.len() - ending.len()..].eq_ignore_ascii_case(ending.as_bytes())
    };
    let value =
        || after.trim_start_matches(quotes).split(char::is_whitespace).next().unwrap_or_default();
    NAME_ENDINGS.iter().any(is_named)
        && value().len() >= SHORTEST
        && !value().starts_with("[redacted]")
}
