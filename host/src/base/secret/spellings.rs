//! Finding a set of secrets in text, in the spellings that they come back in.

use std::fmt::Write;
use std::ops::Range;
use std::sync::OnceLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use parking_lot::Mutex;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::meta::Regex;
use regex_automata::nfa::thompson;
use regex_automata::util::{start, syntax};
use regex_automata::{Anchored, MatchKind};

/// How much of each secret is looked for first.
const START_BYTES: usize = 12;

/// The pattern for a long token takes far longer to compile than a run takes. So that waits until a text has the
/// start of one, which few ever do.
pub(super) struct SecretSet {
    starts: Pattern,
    whole: Pattern,
    lowercase: Vec<String>,
}

struct Pattern {
    secrets: Vec<String>,
    regex: OnceLock<Regex>,
    /// Can say whether a text may be the start of a match. None where the secrets are too long for one.
    automaton: OnceLock<Option<(DFA, Mutex<Cache>)>>,
}

impl SecretSet {
    pub fn new(mut secrets: Vec<&str>) -> Option<Self> {
        // The first alternative wins, and one secret may start with another.
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        let pattern = |bytes| Pattern {
            secrets: secrets.iter().map(|it| it[..it.floor_char_boundary(bytes)].into()).collect(),
            regex: OnceLock::new(),
            automaton: OnceLock::new(),
        };
        (!secrets.is_empty()).then(|| Self {
            starts: pattern(START_BYTES),
            whole: pattern(usize::MAX),
            lowercase: secrets.iter().map(|secret| secret.to_ascii_lowercase()).collect(),
        })
    }

    pub fn warm_up(&self) {
        self.starts.regex();
    }

    /// None where no start is in the bytes, so that the short pattern says all that the long one would.
    fn whole_for(&self, bytes: &[u8]) -> Option<&Pattern> {
        let is_needed = self.whole.regex.get().is_some() || self.starts.regex().is_match(bytes);
        is_needed.then_some(&self.whole)
    }

    pub fn spans(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        let found = self.whole_for(bytes).into_iter().flat_map(|it| it.regex().find_iter(bytes));
        found.map(|it| it.range()).collect()
    }

    pub fn is_in_lowercase(&self, text: &str) -> bool {
        self.lowercase.iter().any(|secret| text.contains(secret))
    }

    /// The first place from which the rest of the bytes may be the start of a secret.
    pub fn may_start_at(&self, bytes: &[u8]) -> Option<usize> {
        let Some((automaton, cache)) = self.whole_for(bytes).unwrap_or(&self.starts).automaton()
        else {
            return Some(0);
        };
        let mut cache = cache.lock();
        (0..bytes.len()).find(|at| could_go_on(automaton, &mut cache, &bytes[*at..]))
    }
}

impl Pattern {
    fn source(&self) -> String {
        self.secrets.iter().flat_map(|it| spellings(it)).collect::<Vec<_>>().join("|")
    }

    fn regex(&self) -> &Regex {
        self.regex.get_or_init(|| {
            // With so many spellings, a prefilter takes long to build and skips nothing faster.
            let config =
                Regex::config().auto_prefilter(false).utf8_empty(false).nfa_size_limit(None);
            let built =
                Regex::builder().configure(config).syntax(over_bytes()).build(&self.source());
            // The regex crate's own error would quote the pattern.
            built.unwrap_or_else(|_| unreachable!("each character of a secret is escaped"))
        })
    }

    fn automaton(&self) -> Option<&(DFA, Mutex<Cache>)> {
        let build = || {
            let automaton = DFA::builder()
                .configure(DFA::config().match_kind(MatchKind::All).skip_cache_capacity_check(true))
                .syntax(over_bytes())
                .thompson(thompson::Config::new().utf8(false))
                .build(&self.source())
                .ok()?;
            let cache = automaton.create_cache().into();
            Some((automaton, cache))
        };
        self.automaton.get_or_init(build).as_ref()
    }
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

/// Patterns for the secret as text, and inside base64 at each of the three possible offsets.
fn spellings(secret: &str) -> Vec<String> {
    let mut patterns = vec![secret.chars().map(escapable).collect::<String>()];
    for offset in 0..3 {
        let encoded = STANDARD_NO_PAD.encode([&[0; 2][..offset], secret.as_bytes()].concat());
        // The characters at either end also depend on the bytes around the secret.
        let own = &encoded[(offset * 8).div_ceil(6)..(offset + secret.len()) * 8 / 6];
        let symbols: Vec<String> = own.chars().map(base64_symbol).collect();
        patterns.push(symbols.join(r"(?:\r?\n|(?:\\r)?\\n)?"));
    }
    patterns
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
        let _ = write!(json, r"\\+u{unit:04x}");
    }
    let short = match character {
        '"' => r#"|\\+"|&quot;"#,
        '\\' => r"|\\{2,4}",
        '/' => r"|\\+/",
        '\n' => r"|\\+n",
        '\r' => r"|\\+r",
        '\t' => r"|\\+t",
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
        format!("|&#0*{code};|&#x0*{code:x};")
    };
    // Escapes first: where the character starts its own escape, the longer reading must win.
    format!("(?:(?i:{url}|{json}{html}){short}|{itself})")
}
