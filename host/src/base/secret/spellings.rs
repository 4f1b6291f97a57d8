//! Finding a set of secrets in text, in the spellings that they come back in.
//!
//! A pattern for a whole token of a few kilobytes takes far longer to compile than a run takes. So one pattern finds
//! the start of any secret, and the rest is followed from there, a character at a time.

use std::collections::HashMap;
use std::fmt::Write;
use std::ops::Range;
use std::sync::{LazyLock, OnceLock};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use parking_lot::Mutex;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::meta::Regex;
use regex_automata::nfa::thompson;
use regex_automata::util::{start, syntax};
use regex_automata::{Anchored, Input, MatchKind};

pub(super) const START_BYTES: usize = 12;
/// Those of four rounds of JSON. With no bound, a long row of them would be searched again from each.
const BACKSLASHES: &str = r"\\{1,16}";
/// Of one character.
const LONGEST_ESCAPE: usize = 42;
const LINE_BREAKS: [&[u8]; 4] = [b"\n", b"\r\n", br"\n", br"\r\n"];

pub(super) struct SecretSet {
    /// Each secret as text, and inside base64.
    forms: Vec<Form>,
    lowercase: Vec<String>,
    starts: String,
    regex: OnceLock<Regex>,
    /// Can say whether a text may end inside a start. None where there are too many for one.
    automaton: OnceLock<Option<(DFA, Mutex<Cache>)>>,
}

struct Form {
    text: String,
    is_base64: bool,
}

struct Miss {
    /// Whether more text could still make it a match.
    may_be_cut: bool,
}

impl SecretSet {
    pub fn new(secrets: &[&str]) -> Option<Self> {
        let starts =
            secrets.iter().flat_map(|it| forms(&it[..it.floor_char_boundary(START_BYTES)]));
        (!secrets.is_empty()).then(|| Self {
            forms: secrets.iter().flat_map(|it| forms(it)).collect(),
            lowercase: secrets.iter().map(|secret| secret.to_ascii_lowercase()).collect(),
            starts: starts.map(|it| it.pattern()).collect::<Vec<_>>().join("|"),
            regex: OnceLock::new(),
            automaton: OnceLock::new(),
        })
    }

    pub fn warm_up(&self) {
        self.regex();
    }

    fn regex(&self) -> &Regex {
        self.regex.get_or_init(|| compile(&self.starts))
    }

    fn next_start(&self, bytes: &[u8], from: usize) -> Option<usize> {
        Some(self.regex().find(Input::new(bytes).range(from..))?.start())
    }

    /// One secret may start with another, so the longest counts.
    pub fn spans(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        let (mut spans, mut from) = (Vec::new(), 0);
        while let Some(start) = self.next_start(bytes, from) {
            let end = self.forms.iter().filter_map(|it| it.follow(bytes, start).ok()).max();
            spans.extend(end.map(|end| start..end));
            from = end.unwrap_or(start + 1);
        }
        spans
    }

    pub fn is_in_lowercase(&self, text: &str) -> bool {
        self.lowercase.iter().any(|secret| text.contains(secret))
    }

    /// The first place from which the rest of the bytes may be the start of a secret.
    pub fn may_start_at(&self, bytes: &[u8]) -> Option<usize> {
        let Some((automaton, cache)) = self.automaton() else { return Some(0) };
        let is_cut_off = |start: &usize| {
            self.forms
                .iter()
                .any(|it| matches!(it.follow(bytes, *start), Err(Miss { may_be_cut: true })))
        };
        let begun =
            std::iter::successors(self.next_start(bytes, 0), |at| self.next_start(bytes, at + 1))
                .find(is_cut_off);
        let mut cache = cache.lock();
        (0..begun.unwrap_or(bytes.len()))
            .find(|at| could_go_on(automaton, &mut cache, &bytes[*at..]))
            .or(begun)
    }

    fn automaton(&self) -> Option<&(DFA, Mutex<Cache>)> {
        let build = || {
            let automaton = DFA::builder()
                .configure(DFA::config().match_kind(MatchKind::All).skip_cache_capacity_check(true))
                .syntax(over_bytes())
                .thompson(thompson::Config::new().utf8(false))
                .build(&self.starts)
                .ok()?;
            let cache = automaton.create_cache().into();
            Some((automaton, cache))
        };
        self.automaton.get_or_init(build).as_ref()
    }
}

impl Form {
    fn pattern_of(&self, character: char) -> String {
        if self.is_base64 { base64_symbol(character) } else { escapable(character) }
    }

    fn pattern(&self) -> String {
        let each: Vec<_> = self.text.chars().map(|it| self.pattern_of(it)).collect();
        each.join(if self.is_base64 { r"(?:\r?\n|(?:\\r)?\\n)?" } else { "" })
    }

    /// Where it ends if it starts here. A character may start its own escape, so several
    /// places are followed at once.
    fn follow(&self, bytes: &[u8], start: usize) -> Result<usize, Miss> {
        let (mut places, mut next, mut may_be_cut) = (vec![start], Vec::new(), false);
        for (index, character) in self.text.char_indices() {
            for &place in &places {
                may_be_cut |= may_be_cut_at(&bytes[place..]);
                let breaks = LINE_BREAKS
                    .iter()
                    .filter(|it| self.is_base64 && index > 0 && bytes[place..].starts_with(it));
                for at in breaks.map(|it| place + it.len()).chain([place]) {
                    self.each_length(character, &bytes[at..], |length| next.push(at + length));
                }
            }
            next.sort_unstable();
            next.dedup();
            if next.is_empty() {
                return Err(Miss { may_be_cut });
            }
            places.clear();
            std::mem::swap(&mut places, &mut next);
        }
        Ok(places[places.len() - 1])
    }

    /// Of the spellings of this character that the bytes start with.
    fn each_length(&self, character: char, bytes: &[u8], mut found: impl FnMut(usize)) {
        static ESCAPES: LazyLock<Mutex<HashMap<(char, bool), Regex>>> =
            LazyLock::new(Mutex::default);
        let is_itself = bytes.starts_with(character.encode_utf8(&mut [0; 4]).as_bytes());
        let longest = match bytes.first() {
            Some(b'%' | b'\\' | b'&') => LONGEST_ESCAPE.min(bytes.len()),
            Some(b'+' | b'-' | b'_') if !is_itself => 1,
            _ => return is_itself.then(|| character.len_utf8()).into_iter().for_each(found),
        };
        let mut known = ESCAPES.lock();
        let spelling = known
            .entry((character, self.is_base64))
            .or_insert_with(|| compile(&format!("^(?:{})", self.pattern_of(character))));
        // The longest reading comes first. Only a character that starts its own escape has more.
        let mut room = longest;
        while let Some(length) = spelling.find(&bytes[..room]).map(|it| it.end()) {
            found(length);
            room = if is_itself { length - 1 } else { 0 };
        }
    }
}

/// Whether the text may end inside the next character's spelling, or a line break before it.
fn may_be_cut_at(rest: &[u8]) -> bool {
    rest.len() < LONGEST_ESCAPE && rest.first().is_none_or(|it| b"%\\&\r\n".contains(it))
}

fn compile(pattern: &str) -> Regex {
    // With so many spellings, a prefilter takes long to build and skips nothing faster.
    let config = Regex::config().auto_prefilter(false).utf8_empty(false).nfa_size_limit(None);
    let built = Regex::builder().configure(config).syntax(over_bytes()).build(pattern);
    // The regex crate's own error would quote the pattern.
    built.unwrap_or_else(|_| unreachable!("each character of a secret is escaped"))
}

/// Whether these bytes may be the start of a secret. In doubt, yes.
fn could_go_on(automaton: &DFA, cache: &mut Cache, bytes: &[u8]) -> bool {
    let Ok(mut state) = automaton.start_state(cache, &start::Config::new().anchored(Anchored::Yes))
    else {
        return true;
    };
    for byte in bytes {
        match automaton.next_state(cache, state, *byte) {
            Ok(next) if next.is_dead() => return false,
            Ok(next) => state = next,
            Err(_) => return true,
        }
    }
    true
}

fn over_bytes() -> syntax::Config {
    syntax::Config::new().unicode(false).utf8(false)
}

/// The secret as text, and inside base64 at each of the three possible offsets.
fn forms(secret: &str) -> Vec<Form> {
    let in_base64 = |offset: usize| {
        let encoded = STANDARD_NO_PAD.encode([&[0; 2][..offset], secret.as_bytes()].concat());
        // The characters at either end also depend on the bytes around the secret.
        let text = encoded[(offset * 8).div_ceil(6)..(offset + secret.len()) * 8 / 6].to_owned();
        Form { text, is_base64: true }
    };
    (0..3).map(in_base64).chain([Form { text: secret.to_owned(), is_base64: false }]).collect()
}

fn base64_symbol(symbol: char) -> String {
    match symbol {
        '+' => format!("(?:-|{})", escapable('+')),
        '/' => format!("(?:_|{})", escapable('/')),
        other => other.to_string(),
    }
}

/// One character as itself, URL-encoded, JSON-escaped or as an HTML entity. Encoders disagree on
/// which characters they escape, so each character has the choice.
fn escapable(character: char) -> String {
    let (mut itself, mut url, mut json) = (String::new(), String::new(), String::new());
    for byte in character.encode_utf8(&mut [0; 4]).bytes() {
        let _ = write!(itself, r"\x{byte:02x}");
        let _ = write!(url, "%(?:25)?{byte:02x}");
    }
    for unit in character.encode_utf16(&mut [0; 2]) {
        let _ = write!(json, r"{BACKSLASHES}u{unit:04x}");
    }
    let in_json = match character {
        '"' | '/' => format!("|{BACKSLASHES}{character}"),
        '\n' | '\r' | '\t' => {
            format!("|{BACKSLASHES}{}", &character.escape_default().to_string()[1..])
        }
        _ => String::new(),
    };
    let short = match character {
        '"' => "|&quot;",
        '\\' => r"|\\{2,4}",
        ' ' => r"|\+",
        '&' => "|&amp;",
        '<' => "|&lt;",
        '>' => "|&gt;",
        _ => "",
    };
    let code = u32::from(character);
    let html = if character.is_ascii_alphanumeric() {
        String::new()
    } else {
        format!("|&#0{{0,8}}{code};|&#x0{{0,8}}{code:x};")
    };
    // Escapes first: where the character starts its own escape, the longer reading must win.
    format!("(?:(?i:{url}|{json}{html}){in_json}{short}|{itself})")
}
