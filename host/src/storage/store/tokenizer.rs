//! Text as the words that search compares.
//!
//! The index finds an entry's words again in order to delete them, so a change here needs a
//! migration that builds the index anew.

use std::collections::HashSet;
use std::sync::LazyLock;

use rust_stemmers::{Algorithm, Stemmer};
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

const MAX_QUERY_TERMS: usize = 64;
const MAX_STEMMED_BYTES: usize = 40;

/// English words that say nothing of what a question is about.
const STOP_WORDS: &str = "a about after all also am an and any are as at be been before being both but by can could \
    d did do does doing for from had has have having he her hers him his how i if in into is it its ll m me \
    my no not of on or our re s she should so some t than that the their them then there these they this \
    those to ve was we were what when where which while who whom whose why will with would you your";

/// Every term of the text, in order.
pub fn of_text(text: &str) -> Vec<String> {
    terms(text, |_| true)
}

/// The first distinct terms, without stop words unless there is nothing else.
pub fn of_query(query: &str) -> Vec<String> {
    static STOPS: LazyLock<HashSet<&str>> =
        LazyLock::new(|| STOP_WORDS.split_whitespace().collect());
    let telling = terms(query, |word| !STOPS.contains(word));
    let mut distinct = Vec::new();
    for term in if telling.is_empty() { of_text(query) } else { telling } {
        if distinct.len() < MAX_QUERY_TERMS && !distinct.contains(&term) {
            distinct.push(term);
        }
    }
    distinct
}

fn terms(text: &str, keep: impl Fn(&str) -> bool) -> Vec<String> {
    let (stemmer, mut terms) = (Stemmer::create(Algorithm::English), Vec::new());
    for word in fold(text).split(|c: char| !c.is_alphanumeric() && !is_combining_mark(c)) {
        let mut rest = word;
        while let Some(first) = rest.chars().next() {
            let end = rest.find(|c| is_unspaced(c) != is_unspaced(first)).unwrap_or(rest.len());
            let part;
            (part, rest) = rest.split_at(end);
            if is_unspaced(first) {
                // With no spaces to go by, any two neighbours may be a word, and so may one ideograph.
                let letters: Vec<char> = part.chars().collect();
                terms.extend(letters.windows(2).map(String::from_iter));
                terms.extend(
                    letters
                        .iter()
                        .filter(|c| letters.len() == 1 || is_ideograph(**c))
                        .map(char::to_string),
                );
            } else if keep(part) {
                terms.push(if part.len() <= MAX_STEMMED_BYTES {
                    stemmer.stem(part).into_owned()
                } else {
                    part.to_owned()
                });
            }
        }
    }
    terms
}

/// Without case, accents, or the width of characters.
fn fold(text: &str) -> String {
    if text.is_ascii() {
        return text.to_ascii_lowercase();
    }
    // By way of upper case, so that `ß` is `ss`, and the two sigmas and Turkish's two `i`s are one.
    let caseless =
        |c: char| c.to_lowercase().flat_map(char::to_uppercase).flat_map(char::to_lowercase);
    text.nfkd().filter(|c| !is_optional(*c)).flat_map(caseless).map(plain_letter).nfc().collect()
}

/// What a writer may leave out of a word. The vowel signs of Indic and Thai scripts, and the voicing marks
/// of Japanese, are not among them: without those it is another word.
fn is_optional(c: char) -> bool {
    // Latin, Greek and Cyrillic; Hebrew, Arabic and Syriac; more of each; variation selectors.
    let is_accent = matches!(c, '\u{300}'..='\u{489}' | '\u{591}'..='\u{74a}' | '\u{898}'..='\u{8ff}' | '\u{1ab0}'..='\u{1aff}' | '\u{1dc0}'..='\u{1dff}' | '\u{fe00}'..='\u{fe2f}');
    // A soft hyphen, Arabic's stretching stroke, and the joiners.
    (is_accent && is_combining_mark(c))
        || matches!(c, '\u{ad}' | '\u{640}' | '\u{200d}' | '\u{2060}')
}

/// For the letters whose mark Unicode does not take apart.
fn plain_letter(c: char) -> char {
    match c {
        'ø' => 'o',
        'ł' => 'l',
        'đ' => 'd',
        'ħ' => 'h',
        // Alef with a wasla, and the Persian forms of kaf and yeh.
        '\u{671}' => '\u{627}',
        '\u{6a9}' => '\u{643}',
        '\u{6cc}' | '\u{649}' => '\u{64a}',
        other => other,
    }
}

fn is_ideograph(c: char) -> bool {
    matches!(c, '\u{3400}'..='\u{9fff}' | '\u{20000}'..='\u{323af}')
}

/// Chinese, Japanese, Thai, Lao, Burmese and Khmer, and Korean, whose words take endings.
fn is_unspaced(c: char) -> bool {
    is_ideograph(c)
        || matches!(c, '\u{e00}'..='\u{eff}' | '\u{1000}'..='\u{109f}' | '\u{1780}'..='\u{17ff}' | '\u{3005}' | '\u{3040}'..='\u{30ff}' | '\u{ac00}'..='\u{d7af}')
}
