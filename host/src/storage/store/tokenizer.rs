//! Text as the words that search compares.
//!
//! The index finds an entry's words again in order to delete them, so a change here needs a
//! migration that builds the index anew.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use snowball_stemmers_rs::Stemmer;
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use crate::base::language::Language;

const MAX_QUERY_TERMS: usize = 64;
const MAX_STEMMED_BYTES: usize = 64;
/// One stop word may as well be another language's noun, as German `hat` is.
const STOP_WORDS_THAT_TELL: usize = 2;

/// English words that say nothing of what a question is about.
const ENGLISH_STOP_WORDS: &str = "a about after all also am an and any are as at be been before being both but by can could \
    d did do does doing for from had has have having he her hers him his how i if in into is it its ll m me \
    my no not of on or our re s she should so some t than that the their them then there these they this \
    those to ve was we were what when where which while who whom whose why will with would you your";

/// A word of a query, as the entries of one language have it.
#[derive(Clone, PartialEq)]
pub struct Term {
    pub language: Language,
    pub stem: String,
}

/// Every term of the text.
pub fn of_text(text: &str, language: Language) -> Vec<String> {
    terms(text, language, |_| true)
}

/// The first distinct terms in each of these languages. Stop words count only if there is nothing else.
pub fn of_query(query: &str, languages: &[Language]) -> Vec<Term> {
    let (folded, lists) =
        (fold(query), languages.iter().map(|it| stop_words(*it)).collect::<Vec<_>>());
    // Its own stop words say nothing in any language: `was die` must not find an English obituary.
    let known = |list: &HashSet<String>| words(&folded).filter(|it| list.contains(*it)).count();
    let its_own =
        lists.iter().max_by_key(|it| known(it)).filter(|it| known(it) >= STOP_WORDS_THAT_TELL);
    let in_each = |keep: &dyn Fn(&HashSet<String>, &str) -> bool| {
        let of_language = |(&language, list): (&Language, &Arc<_>)| {
            let mut seen = HashSet::new();
            let stems = terms(query, language, |word| keep(list, word)).into_iter();
            let distinct = stems.filter(move |it| seen.insert(it.clone())).take(MAX_QUERY_TERMS);
            distinct.map(move |stem| Term { language, stem })
        };
        languages.iter().zip(&lists).flat_map(of_language).collect::<Vec<_>>()
    };
    let telling =
        in_each(&|list, word| !list.contains(word) && its_own.is_none_or(|it| !it.contains(word)));
    if telling.is_empty() { in_each(&|_, _| true) } else { telling }
}

fn stop_words(language: Language) -> Arc<HashSet<String>> {
    static FOLDED: Mutex<BTreeMap<Language, Arc<HashSet<String>>>> = Mutex::new(BTreeMap::new());
    let read = || match language {
        Language::ENGLISH => ENGLISH_STOP_WORDS.split_whitespace().map(fold).collect(),
        other => {
            stop_words::lookup(other.code()).into_iter().flatten().map(|it| fold(it)).collect()
        }
    };
    FOLDED.lock().entry(language).or_insert_with(|| Arc::new(read())).clone()
}

/// Where a script has no spaces, each stretch of it is one.
fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && !is_combining_mark(c)).flat_map(|mut rest| {
        std::iter::from_fn(move || {
            let first = rest.chars().next()?;
            let end = rest.find(|c| is_unspaced(c) != is_unspaced(first)).unwrap_or(rest.len());
            let part;
            (part, rest) = rest.split_at(end);
            Some(part)
        })
    })
}

fn terms(text: &str, language: Language, keep: impl Fn(&str) -> bool) -> Vec<String> {
    let (stemmer, mut terms) = (language.stemming().map(Stemmer::create), Vec::new());
    let stem = |word: &str| match &stemmer {
        Some(stemmer) if word.len() <= MAX_STEMMED_BYTES => stemmer.stem(word).into_owned(),
        _ => word.to_owned(),
    };
    for word in words(&fold(text)) {
        if word.starts_with(is_unspaced) {
            // With no spaces to go by, any two neighbours may be a word, and so may one ideograph.
            let letters: Vec<char> = word.chars().collect();
            terms.extend(letters.windows(2).map(String::from_iter));
            terms.extend(
                letters
                    .iter()
                    .filter(|c| letters.len() == 1 || is_ideograph(**c))
                    .map(char::to_string),
            );
        } else if keep(word) {
            terms.push(stem(word));
        }
    }
    // A stemmer knows endings by their accents, which people may not type. So such a word has both stems.
    if language != Language::ENGLISH && !text.is_ascii() {
        for word in words(&text.nfkc().collect::<String>().to_lowercase()) {
            let plain = fold(word);
            if plain != word && !word.starts_with(is_unspaced) && keep(&plain) {
                terms.extend(Some(fold(&stem(word))).filter(|it| *it != stem(&plain)));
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
