//! Markdown as an outline. Its paragraphs, lists, tables and code stay as they are written.

use std::ops::Range;

use pulldown_cmark::{Event, Options, Parser, Tag};

use super::html;
use super::outline::Outline;

pub fn read(text: &str) -> Outline {
    let text = &without_comments(text);
    let (mut outline, mut words, mut depth, mut opening) =
        (Outline::default(), String::new(), 0, None);
    for (event, range) in parse(text) {
        match event {
            Event::Start(tag) => {
                depth += 1;
                opening.get_or_insert(tag);
            }
            Event::End(_) if depth > 1 => depth -= 1,
            Event::End(_) => {
                match opening.take() {
                    Some(Tag::Heading { level, .. }) => outline.add_heading(level as u8, &words),
                    Some(Tag::HtmlBlock) => outline.blocks.extend(html::read(&text[range]).blocks),
                    _ => outline.add_text(&text[range]),
                }
                (depth, words) = (0, String::new());
            }
            Event::Text(it) | Event::Code(it) => words.push_str(&it),
            Event::SoftBreak | Event::HardBreak => words.push(' '),
            _ => {}
        }
    }
    outline
}

fn parse(text: &str) -> impl Iterator<Item = (Event<'_>, Range<usize>)> {
    let options =
        Options::ENABLE_TABLES | Options::ENABLE_FOOTNOTES | Options::ENABLE_HEADING_ATTRIBUTES;
    Parser::new_ext(text, options).into_offset_iter()
}

/// A reader of the page does not see them, so an answer must not quote them.
fn without_comments(text: &str) -> String {
    let (mut kept, mut done) = (String::new(), 0);
    for (event, range) in parse(text) {
        while matches!(event, Event::InlineHtml(_) | Event::Start(Tag::HtmlBlock))
            && let Some(markup) = text.get(range.start.max(done)..range.end)
            && let Some(start) = markup.find("<!--")
        {
            let from = range.end - markup.len();
            kept.push_str(&text[done..from + start]);
            done =
                markup[start + 2..].find("-->").map_or(range.end, |end| from + start + 2 + end + 3);
        }
    }
    kept + &text[done..]
}
