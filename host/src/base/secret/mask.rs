//! Finds sensitive text by its form. Nothing here guesses by entropy, which would destroy ids and
//! hashes.

use std::ops::Range;
use std::sync::LazyLock;

use aho_corasick::packed::Searcher;
use regex::Regex;

use crate::base::error::Result;
use crate::base::manifest::Manifest;

/// How each kind of token can start, and the pattern of its rest.
const TOKEN_FORMATS: &[(&[&str], &str)] = &[
    (&["sk-"], "[A-Za-z0-9_-]{20,}"),
    (&["sk_live_", "sk_test_", "rk_live_", "rk_test_"], "[A-Za-z0-9]{16,}"),
    (&["ghp_", "gho_", "ghu_", "ghs_", "ghr_", "hf_", "npm_", "gsk_"], "[A-Za-z0-9]{30,}"),
    (&["github_pat_"], "[A-Za-z0-9_]{22,}"),
    (&["glpat-"], "[A-Za-z0-9_.-]{20,}"),
    (&["xoxa-", "xoxb-", "xoxe-", "xoxp-", "xoxr-", "xoxs-"], "[A-Za-z0-9-]{10,}"),
    (&["AKIA", "ASIA"], "[A-Z0-9]{16}"),
    (&["AIza"], "[A-Za-z0-9_-]{35}"),
    (&["ya29."], "[A-Za-z0-9_.-]{19,}[A-Za-z0-9_-]"),
    (&["GOCSPX-"], "[A-Za-z0-9_-]{20,}"),
    (&["1//0"], "[A-Za-z0-9_-]{30,}"),
    (&["eyJ"], r"[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]*"),
    (&["bulkhead_user_"], "[0-9a-f]{64}"),
    (&["Bearer "], "[A-Za-z0-9._~+/=-]{20,}"),
];
/// A private key or an address has one of these, or an `@`.
const OTHER_SIGNS: &[&str] = &["-----BEGIN ", "%40", "u0040"];
const PRIVATE_KEY: &str =
    r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\z)";
/// A word may also start right after an escape, in JSON or a URL that is held as text.
const WORD_START: &str = r"(?:(?-u:\b)|\\[nrt]|%[0-9A-Fa-f]{2}|_)";
/// ASCII and the accented Latin, Greek and Cyrillic letters. Scripts that are written without
/// spaces are left out, or an address would take its sentence with it.
const LETTER: &str = r"A-Za-z\u{C0}-\u{24F}\u{370}-\u{4FF}";

fn built_in(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a built-in pattern is valid")
}

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let formats = TOKEN_FORMATS
        .iter()
        .map(|(starts, rest)| format!("(?:{}){rest}", starts.join("|").replace('.', r"\.")));
    built_in(&format!("{WORD_START}({})|({PRIVATE_KEY})", formats.collect::<Vec<_>>().join("|")))
});
/// Absent on a processor that can't search for many words at once.
static SIGNS: LazyLock<Option<Searcher>> = LazyLock::new(|| {
    Searcher::new(TOKEN_FORMATS.iter().flat_map(|(starts, _)| *starts).chain(OTHER_SIGNS))
});
static EMAIL: LazyLock<Regex> = LazyLock::new(|| {
    // In a plan's patterns, a dot has a backslash before it.
    let local = format!(r"[{LETTER}0-9_](?:[{LETTER}0-9._%+'-]|\\[.+])*");
    built_in(&format!(r"{local}(?:@|%40|\\u0040)(?:[{LETTER}0-9-]+\\?\.)+[{LETTER}]{{2,}}"))
});
static DIGITS: LazyLock<Regex> = LazyLock::new(|| built_in(r"[0-9](?:[ -]?[0-9]){12,}"));

/// Sensitive text, and the name of the rule that found it.
pub struct Finding<'a> {
    pub kind: &'a str,
    pub span: Range<usize>,
}

#[derive(Default)]
pub struct Masker {
    own_patterns: Vec<(String, Regex)>,
}

impl Masker {
    pub fn new(manifest: &Manifest) -> Result<Self> {
        let mut own_patterns = Vec::new();
        // What one agent of a tree reads can end up in another's trace.
        for one in manifest.tree() {
            for (name, pattern) in &one.redaction.patterns {
                let wrong = |error| {
                    one.error_at(
                        pattern.span(),
                        format!("the pattern `{name}` is not valid: {error}"),
                    )
                };
                own_patterns.push((name.clone(), Regex::new(pattern.get_ref()).map_err(wrong)?));
            }
        }
        Ok(Self { own_patterns })
    }

    /// False only if no string or number in this JSON text has anything to mask. The built-in signs
    /// have no character that JSON escapes, and a user's own pattern may.
    pub fn may_find_in_json(&self, text: &str) -> bool {
        !self.own_patterns.is_empty() || may_have_a_sign(text) || has_many_digits(text)
    }

    /// In order. Findings that overlap are joined, so that no part of either stays in view.
    pub fn find(&self, text: &str) -> Vec<Finding<'_>> {
        let has_a_sign = may_have_a_sign(text);
        let tokens = has_a_sign.then(|| TOKEN.captures_iter(text)).into_iter().flatten();
        let tokens = tokens.filter_map(|found| found.get(1).or(found.get(2)));
        let emails = has_a_sign.then(|| EMAIL.find_iter(text)).into_iter().flatten();
        let emails = emails.filter(|it| !is_a_file_name(it.as_str()));
        let digits = has_many_digits(text).then(|| DIGITS.find_iter(text)).into_iter().flatten();
        let cards = digits.flat_map(|digits| cards_in(text, digits.range()));
        let own = self.own_patterns.iter().flat_map(|(kind, pattern)| {
            pattern
                .find_iter(text)
                .filter(|it| !it.is_empty())
                .map(|it| Finding { kind, span: it.range() })
        });
        let mut findings: Vec<Finding> = own
            .chain(tokens.map(|it| Finding { kind: "token", span: it.range() }))
            .chain(emails.map(|it| Finding { kind: "email", span: after_escape(text, it.range()) }))
            .chain(cards.map(|span| Finding { kind: "card", span }))
            .collect();
        findings.sort_by_key(|finding| finding.span.start);
        findings.dedup_by(|next, kept| {
            let overlaps = next.span.start < kept.span.end;
            if overlaps {
                kept.span.end = kept.span.end.max(next.span.end);
            }
            overlaps
        });
        findings
    }
}

/// Text with no sign has no token and no address. Most processes then compile neither pattern.
fn may_have_a_sign(text: &str) -> bool {
    text.contains('@') || SIGNS.as_ref().is_none_or(|signs| signs.find(text).is_some())
}

/// Whether thirteen digits follow each other, with nothing between them but spaces and hyphens, and are
/// not the middle of a hash.
fn has_many_digits(text: &str) -> bool {
    const LEAST: usize = 13;
    let (bytes, mut at) = (text.as_bytes(), LEAST - 1);
    let is_part = |byte: &&u8| matches!(byte, b'0'..=b'9' | b' ' | b'-');
    // Any such stretch has a byte at one of these places.
    while at < bytes.len() {
        let length = bytes[at..].iter().take_while(is_part).count();
        if length > 0 {
            let start = at - bytes[..at].iter().rev().take_while(is_part).count();
            let stretch = &bytes[start..at + length];
            let is_in_a_word = bytes.get(at + length).is_some_and(u8::is_ascii_alphabetic)
                && stretch.iter().all(u8::is_ascii_digit);
            if !is_in_a_word && stretch.iter().filter(|it| it.is_ascii_digit()).count() >= LEAST {
                return true;
            }
        }
        at += length + LEAST;
    }
    false
}

/// Such as `logo@2x.png`. None of these endings is a top-level domain. A file that is named after an
/// address, as `ana@example.com.png` is, has a word before its ending, and still counts as one.
fn is_a_file_name(address: &str) -> bool {
    const ENDINGS: &[&str] = &[
        "png", "jpg", "jpeg", "gif", "svg", "webp", "avif", "heic", "ico", "pdf", "css", "js",
        "mjs", "json", "tgz", "wasm",
    ];
    let mut labels =
        address.rsplit_once('@').map_or(address, |(_, domain)| domain).split('.').skip(1);
    let has_the_ending = address
        .rsplit('.')
        .next()
        .is_some_and(|last| ENDINGS.iter().any(|it| it.eq_ignore_ascii_case(last)));
    let is_a_word =
        |label: &&str| label.len() >= 2 && label.chars().take(2).all(char::is_alphabetic);
    has_the_ending && labels.by_ref().filter(is_a_word).count() == 1 && address.contains('@')
}

/// In JSON that is held as text, the `n` of a `\n` before an address is no part of it.
fn after_escape(text: &str, span: Range<usize>) -> Range<usize> {
    let is_escape =
        text[..span.start].ends_with('\\') && text[span.clone()].starts_with(['n', 'r', 't']);
    span.start + usize::from(is_escape)..span.end
}

/// The card numbers in a run of digit groups. The run may hold more, such as a date after the card.
fn cards_in(text: &str, run: Range<usize>) -> Vec<Range<usize>> {
    let mut groups = Vec::new();
    let mut start = run.start;
    for group in text[run.clone()].split([' ', '-']) {
        groups.push(start..start + group.len());
        start += group.len() + 1;
    }
    // Digits that are part of a hash, an id or a fraction are no card.
    let continues_a_word = match text.as_bytes()[..run.start] {
        [] | [.., b'\\', b'n' | b'r' | b't'] => false,
        [.., b'0'..=b'9', b'.'] => true,
        [.., last] => last.is_ascii_alphabetic(),
    };
    if text.as_bytes().get(run.end).is_some_and(u8::is_ascii_alphabetic) {
        groups.pop();
    }
    let groups = groups.get(usize::from(continues_a_word)..).unwrap_or_default();

    let candidates = (0..groups.len()).flat_map(|first| {
        let printed_on_a_card = groups[first..].iter().take(5).take_while(|group| group.len() >= 3);
        printed_on_a_card.map(move |last| groups[first].start..last.end)
    });
    candidates.filter(|span| span.len() < 24 && is_card(&text[span.clone()])).collect()
}

/// A length and first digits that a card network uses, and a Luhn check digit.
fn is_card(text: &str) -> bool {
    let digits: Vec<u32> = text.chars().filter_map(|c| c.to_digit(10)).collect();
    let issued = matches!(
        (&digits[..], digits.len()),
        ([4, ..], 13) | ([3..=6, ..] | [2, 2..=7, ..], 14..=19)
    );
    let weigh = |(place, digit): (usize, &u32)| {
        if place % 2 == 0 { *digit } else { digit * 2 % 10 + digit / 5 }
    };
    issued && digits.iter().rev().enumerate().map(weigh).sum::<u32>() % 10 == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(text: &str) -> Vec<String> {
        let masker = Masker::default();
        masker.find(text).into_iter().map(|it| format!("{}={}", it.kind, &text[it.span])).collect()
    }

    #[test]
    fn finds_each_kind_as_people_write_it() {
        let token = format!("ghp_{}", "a1B2".repeat(9));
        let users = format!("bulkhead_user_{}", "0a".repeat(32));
        let key = "-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY-----";
        for (text, expected) in [
            (
                "write to 'Ana.O'Neil+x@mail.example.co.uk'.",
                "email=Ana.O'Neil+x@mail.example.co.uk",
            ),
            ("请联系josé@münchen.example谢谢", "email=josé@münchen.example"),
            ("?to=ana%40example.com&x=1", "email=ana%40example.com"),
            (r"To:\nana@example.com", "email=ana@example.com"),
            (&users, &format!("token={users}")),
            ("4111111111111111", "card=4111111111111111"),
            ("Bearer: ya29.a0AfH6SMB-x_1234567890.abcd.", "token=ya29.a0AfH6SMB-x_1234567890.abcd"),
            ("ana@example.com.png", "email=ana@example.com.png"),
            ("ana@163.com", "email=ana@163.com"),
            ("card 4111 1111 1111 1111 123 12/29", "card=4111 1111 1111 1111"),
            ("qty 2 3782-822463-10005.", "card=3782-822463-10005"),
            (r"line\n5555555555554444", "card=5555555555554444"),
            (&format!(r"line\n{token}"), &format!("token={token}")),
            (&format!("key:{key}!"), &format!("token={key}")),
        ] {
            assert_eq!(found(text), [expected], "{text}");
            assert!(Masker::default().may_find_in_json(&serde_json::json!([text]).to_string()));
        }
    }

    #[test]
    fn a_card_is_found_at_any_place_in_a_text() {
        for (card, padding) in ["4222222222222", "4111 1111 1111 1111"]
            .into_iter()
            .flat_map(|card| (0..30).map(move |it| (card, it)))
        {
            for before in [".", "1x,"] {
                let text = format!("{}:{card}", before.repeat(padding));
                assert_eq!(found(&text), [format!("card={card}")], "{text}");
            }
        }
    }

    #[test]
    fn leaves_ids_hashes_and_numbers_alone() {
        for text in [
            "4111111111111112",
            "af4111111111111111c0ffee",
            "0.4111111111111111",
            "1766691759000",
            "logo@2x.png",
            "icons/Cart@1.5x.JPG",
            "react@18.2.0.tgz",
            "550e8400-e29b-41d4-a716-446655440000",
            "bulkhead:agent/write-memory@0.1.0",
            "task-0123456789abcdef0123456789",
            "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855",
        ] {
            assert_eq!(found(text), [""; 0], "{text}");
        }
    }
}
