//! Text from users, guests and models stays text: it can't move the cursor, change colours, reorder
//! what is around it, or start a line of its own.

use std::fmt::Write;
use std::io;
use std::sync::LazyLock;

use console::{Alignment, measure_text_width, pad_str};
use regex::{Captures, Regex};

/// Control characters, and the invisible ones that break lines, reorder text or hide it.
fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}' | '\u{e0000}'..='\u{e007f}')
}

/// All on one line.
pub fn line(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_active(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

/// With its line breaks. Later lines are marked, so that none passes for the host's own.
pub fn lines(text: &str) -> String {
    block(text).replace('\n', "\n  | ")
}

/// With its line breaks, for a place that has a frame of its own.
pub fn block(text: &str) -> String {
    text.lines().map(|it| line(&it.replace('\t', "    "))).collect::<Vec<_>>().join("\n")
}

/// Also spells out the harmless characters that have no shape, such as a joiner or a soft hyphen. It is for text that a
/// person decides on, since it breaks up emoji and some scripts.
pub fn revealed(safe: &str) -> String {
    static SHAPELESS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"[\p{Default_Ignorable_Code_Point}\p{Format}\u{2800}]")
            .expect("a valid pattern")
    });
    SHAPELESS.replace_all(safe, |it: &Captures| it[0].escape_unicode().to_string()).into_owned()
}

/// On one line, and cut short if it is long.
pub fn brief(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((cut, _)) => line(&text[..cut]) + "…",
        None => line(text),
    }
}

/// The same JSON, with escapes for the characters that JSON allows and a terminal acts on.
pub fn json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if c.is_ascii_control() && c.is_ascii_whitespace() {
            safe.push(' ');
        } else if is_active(c) {
            for unit in c.encode_utf16(&mut [0; 2]) {
                let _ = write!(safe, "\\u{unit:04x}");
            }
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Writes JSON as [`json`] would rewrite it.
pub struct SafeJson;

impl serde_json::ser::Formatter for SafeJson {
    fn write_string_fragment<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        part: &str,
    ) -> io::Result<()> {
        if part.bytes().all(|it| it == b' ' || it.is_ascii_graphic()) {
            return out.write_all(part.as_bytes());
        }
        out.write_all(json(part).as_bytes())
    }

    fn write_raw_fragment<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        part: &str,
    ) -> io::Result<()> {
        self.write_string_fragment(out, part)
    }
}

/// One argument of a command that a person may paste into a shell.
pub fn shell_word(word: &str) -> String {
    let word = line(word);
    let is_plain =
        !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "_-./:=+@".contains(c));
    if is_plain { word } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

pub fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> = [header.map(String::from)]
        .into_iter()
        .chain(rows.map(|row| row.map(|cell| line(&cell))))
        .collect();
    let width =
        |column: usize| rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0);
    let widths: [usize; N] =
        std::array::from_fn(|column| if column + 1 < N { width(column) } else { 0 });
    let padded = |row: &[String; N]| {
        row.iter()
            .zip(widths)
            .map(|(cell, width)| pad_str(cell, width, Alignment::Left, None))
            .collect::<Vec<_>>()
            .join("  ")
    };
    rows.iter().map(padded).collect::<Vec<_>>().join("\n")
}
