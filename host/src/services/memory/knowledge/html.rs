//! An HTML page as an outline: the text that a reader sees, without the site around it.

use html5gum::{DefaultEmitter, StartTag, State, Token, Tokenizer};

use super::outline::Outline;

const UNREAD: &[&str] =
    &["script", "style", "nav", "footer", "template", "svg", "noscript", "iframe", "select"];
/// Of the elements that can be `hidden`, those that always have an end tag.
const HIDEABLE: &[&str] = &["div", "section", "span", "aside", "ul", "ol", "table"];
const BLOCKS: &[&str] = &[
    "p",
    "div",
    "section",
    "article",
    "header",
    "aside",
    "ul",
    "ol",
    "dl",
    "table",
    "blockquote",
    "figure",
    "details",
    "summary",
    "hr",
];

#[derive(Default)]
struct Page {
    outline: Outline,
    text: String,
    heading: Option<u8>,
    is_preformatted: bool,
    /// The element that is being passed over, and how many of its name are open.
    unread: Option<(String, usize)>,
}

pub fn read(html: &str) -> Outline {
    let (mut emitter, mut page) = (DefaultEmitter::default(), Page::default());
    emitter.naively_switch_states(true);
    let mut tokens = Tokenizer::new_with_emitter(html, emitter);
    while let Some(Ok(token)) = tokens.next() {
        // After `<title/>` in an SVG, or `<script/>` in XHTML, it would take all the rest for raw text.
        if matches!(&token, Token::StartTag(tag) if tag.self_closing) {
            tokens.set_state(State::Data);
        }
        let text = String::from_utf8_lossy;
        match (token, &mut page.unread) {
            (Token::StartTag(tag), Some((name, open))) => {
                *open += usize::from(text(&tag.name) == *name && !tag.self_closing);
            }
            (Token::EndTag(tag), Some((name, open))) => {
                *open -= usize::from(text(&tag.name) == *name);
                page.unread.take_if(|it| it.1 == 0);
            }
            (Token::StartTag(tag), None) => page.start(&text(&tag.name), &tag),
            (Token::EndTag(tag), None) if text(&tag.name) == "main" => break,
            (Token::EndTag(tag), None) => page.end(&text(&tag.name)),
            (Token::String(words), None) => page.add(&text(&words)),
            _ => {}
        }
    }
    page.finish_block();
    page.outline
}

fn level(name: &str) -> Option<u8> {
    name.strip_prefix('h')?.parse().ok().filter(|it| (1..=6).contains(it))
}

impl Page {
    fn start(&mut self, name: &str, tag: &StartTag<()>) {
        let attribute =
            |key: &str| tag.attributes.get(key.as_bytes()).map(|it| String::from_utf8_lossy(it));
        if !tag.self_closing
            && (UNREAD.contains(&name)
                || (HIDEABLE.contains(&name) && attribute("hidden").is_some()))
        {
            self.unread = Some((name.to_owned(), 1));
            return;
        }
        match name {
            "html" => self.outline.language = attribute("lang").and_then(|it| it.parse().ok()),
            "main" => (self.outline.blocks, self.text) = Default::default(),
            "pre" => {
                self.finish_block();
                self.is_preformatted = true;
            }
            "li" => self.text.push_str("\n- "),
            "br" | "tr" | "dt" | "dd" => self.text.push('\n'),
            "td" | "th" if !self.text.ends_with('\n') => self.text.push_str(" | "),
            _ if level(name).is_some() => {
                self.finish_block();
                self.heading = level(name);
            }
            _ if BLOCKS.contains(&name)
                && self.heading.is_none()
                && !self.text.ends_with("\n- ") =>
            {
                self.finish_block();
            }
            _ => {}
        }
    }

    fn end(&mut self, name: &str) {
        if name == "title" {
            self.outline.page_title = Some(std::mem::take(&mut self.text));
        } else if name == "pre"
            || level(name).is_some()
            || (BLOCKS.contains(&name) && self.heading.is_none())
        {
            self.finish_block();
        }
    }

    fn add(&mut self, words: &str) {
        for letter in words.chars() {
            if self.is_preformatted || !letter.is_ascii_whitespace() {
                self.text.push(letter);
            } else if !self.text.is_empty() && !self.text.ends_with([' ', '\n']) {
                self.text.push(' ');
            }
        }
    }

    fn finish_block(&mut self) {
        let text = std::mem::take(&mut self.text);
        match self.heading.take() {
            Some(level) => self.outline.add_heading(level, &text),
            None => self.outline.add_text(&text),
        }
        self.is_preformatted = false;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_element_that_closes_itself_swallows_nothing() {
        for tag in ["<svg><title/><style/></svg>", r#"<script src="a.js"/>"#] {
            let page = super::read(&format!("<p>Before</p>{tag}<p>After</p><!-- unseen -->"));
            assert_eq!(page.passages("Title")[0].1, "Before\n\nAfter");
        }
    }
}
